//! What each fuzz target does with its input. A finding is a panic.
//!
//! The fuzzer cannot guess a checksum, so each format is also tried with its checksums made right.

#![forbid(unsafe_code)]

mod formats;
mod log;
mod texts;

use pagewake_etl_drivers::fuzzing::{mysql, postgresql};
use pagewake_simulator::Script;

pub type Target = fn(&[u8]);

/// Each has a directory of that name in `seeds`.
pub const TARGETS: &[(&str, Target)] = &[
    ("binder", binder),
    ("chain", log::chain),
    ("checkpoint", texts::checkpoint),
    ("delta", formats::delta),
    ("envelope", formats::envelope),
    ("job_file", job_file),
    ("manifest", formats::manifest),
    ("message", message),
    ("mysql_json", mysql::json),
    ("mysql_rows", mysql::rows),
    ("mysql_text", mysql::text),
    ("pack", formats::pack),
    ("pgoutput", postgresql::pgoutput),
    ("record", log::record),
    ("script", texts::script),
    ("segment", log::segment),
    ("sql_crash", sql_crash),
    ("url", texts::url),
];

/// SQL with crash points: the input picks the simulator's steps.
fn sql_crash(input: &[u8]) {
    let script = Script::from_bytes(input);
    if let Err(failure) = pagewake_simulator::run(&script) {
        panic!("{failure:#}\n{script}");
    }
}

/// The frames between a store's processes. What is read must be written and read again unchanged.
fn message(input: &[u8]) {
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
fn job_file(input: &[u8]) {
    if let Err(error) = pagewake_etl::internals::parse_job(input) {
        assert_eq!(error.kind(), pagewake_etl::ErrorKind::Config, "{error}");
    }
}

/// Each dialect's parameter binder, and the statement step's references.
fn binder(input: &[u8]) {
    pagewake_etl::internals::parse_sql(&String::from_utf8_lossy(input));
}
