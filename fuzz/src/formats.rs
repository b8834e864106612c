//! Manifests and page deltas.

use std::path::{Component, Path};

use pagewake::internals::{decode_manifest, delta};

const BLOCK_BYTES: usize = 4096;

pub fn manifest(input: &[u8]) {
    let sealed = [&crc32fast::hash(input).to_le_bytes()[..], input].concat();
    for manifest in [input, &sealed]
        .into_iter()
        .flat_map(|bytes| decode_manifest("fuzzed", bytes))
    {
        for name in manifest
            .files
            .iter()
            .flat_map(|file| [&file.name, &file.object])
        {
            let parts: Vec<_> = Path::new(name).components().collect();
            assert!(
                matches!(parts[..], [Component::Normal(_)]),
                "{name:?} leaves its directory"
            );
        }
    }
}

/// The input is edits, sound or not. Whatever block they leave must round-trip, both ways.
pub fn delta(input: &[u8]) {
    let used = 64 * usize::from(input.last().copied().unwrap_or(0) % 65);
    let old: [u8; BLOCK_BYTES] =
        std::array::from_fn(|at| if at < used { (at * at / 7) as u8 } else { 0 });
    let mut new = old;
    let _ = delta::apply(&old, input, &mut new);
    for (from, to) in [(&old, &new), (&new, &old)] {
        let (edits, mut rebuilt) = (delta::diff(from, to), *from);
        assert_eq!(delta::apply(from, &edits, &mut rebuilt), Some(()));
        assert!(rebuilt == *to && edits.is_empty() == (from == to));
    }
}
