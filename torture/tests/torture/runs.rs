//! Runs of the real thing.

use std::process::Command;

use pagewake_torture::cluster::Backend;
use pagewake_torture::faults::schedule;

/// Whether it passed, what it printed, and its report.
fn torture(arguments: &[&str]) -> (bool, String, String) {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_torture"));
    let command = command.args(arguments).arg("--output");
    let output = command.arg(directory.path()).output().unwrap();
    let read = |name| std::fs::read_to_string(directory.path().join(name)).unwrap_or_default();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let printed = printed + &read("seed-0.log") + &read("seed-1.log");
    (output.status.success(), printed, read("report.html"))
}

#[test]
fn a_short_run_on_nats_and_minio_passes() {
    let (has_passed, printed, report) = torture(&["directed", "short"]);
    assert!(has_passed, "{printed}");
    for missing in [" 0  elections", " 0  takeovers"] {
        assert!(!printed.contains(missing), "{printed}");
    }
    assert!(report.contains("PASSED"));
    assert_eq!(report.matches("</svg>").count(), 2);
}

#[test]
fn a_run_that_did_nothing_fails() {
    let (has_passed, printed, _) = torture(&["random", "--faults=0", "--backends=minio"]);
    assert!(!has_passed);
    assert!(printed.contains("too few rounds"), "{printed}");
}

#[test]
fn a_seed_decides_the_schedule() {
    let drawn = |seed| format!("{:?}", schedule::random(seed, Backend::UpgradedNats));
    assert!(drawn(1) == drawn(1));
    assert!(drawn(1) != drawn(2));
}
