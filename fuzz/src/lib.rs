//! What each fuzz target does with its input. A finding is a panic.
//!
//! The fuzzer cannot guess a checksum, so each format is also tried with its checksums made right.

#![forbid(unsafe_code)]

mod formats;
mod log;

pub use formats::{delta, manifest, pack};
pub use log::{chain, record, segment};
use pagewake_simulator::Script;

/// SQL with crash points: the input picks the simulator's steps.
pub fn sql_crash(input: &[u8]) {
    let script = Script::from_bytes(input);
    if let Err(failure) = pagewake_simulator::run(&script) {
        panic!("{failure:#}\n{script}");
    }
}

/// The frames between a store's processes. What is read must be written and read again unchanged.
pub fn message(input: &[u8]) {
    use pagewake_client::channel::{read_frame, write_frame};
    use pagewake_client::protocol::{Reply, Request};
    macro_rules! check {
        ($kind:ty, $frame:expr) => {
            let (mut read, mut once, mut twice) = (Vec::new(), Vec::new(), Vec::new());
            if let Ok((message, at)) = read_frame::<$kind>($frame, &mut read) {
                write_frame(&mut once, &message, &read[at..]).unwrap();
                let (again, at) = read_frame::<$kind>(&once[..], &mut read).unwrap();
                write_frame(&mut twice, &again, &read[at..]).unwrap();
                // JSON does not keep every fraction exactly.
                assert!(once == twice || once[8..].starts_with(br#"{"Json""#));
            }
        };
    }
    let framed = [&(input.len() as u32).to_le_bytes(), &[0; 4], input].concat();
    for frame in [input, &framed] {
        check!(Request, frame);
        check!(Reply, frame);
    }
}

/// Job files and step files.
pub fn job_file(input: &[u8]) {
    if let Err(error) = pagewake_etl::internals::parse_job(input) {
        assert_eq!(error.kind(), pagewake_etl::ErrorKind::Config, "{error}");
    }
}

/// Each dialect's parameter binder, and the statement step's references.
pub fn binder(input: &[u8]) {
    pagewake_etl::internals::parse_sql(&String::from_utf8_lossy(input));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An input that once failed joins the seeds, and is a test from then on.
    #[test]
    fn every_seed_passes_its_target() {
        type Target = fn(&[u8]);
        let targets: [(&str, Target); _] = [
            ("message", message),
            ("record", record),
            ("segment", segment),
            ("manifest", manifest),
            ("pack", pack),
            ("delta", delta),
            ("chain", chain),
            ("sql_crash", sql_crash),
            ("job_file", job_file),
            ("binder", binder),
        ];
        for (name, target) in targets {
            let directory = format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
            for seed in std::fs::read_dir(directory).unwrap() {
                target(&std::fs::read(seed.unwrap().path()).unwrap());
            }
        }
    }
}
