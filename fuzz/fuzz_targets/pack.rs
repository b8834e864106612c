#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| pagewake_fuzz::pack(input));
