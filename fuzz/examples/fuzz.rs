//! libFuzzer, on the target that `PAGEWAKE_FUZZ_TARGET` names. `scripts/fuzz` builds and runs it.

#![no_main]

use std::sync::LazyLock;

use pagewake_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("PAGEWAKE_FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(known, _)| *known == name);
    found.expect("PAGEWAKE_FUZZ_TARGET names a target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
