//! The simulator's checks can fail: they catch each fault that `faults.patch` plants.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use pagewake_simulator::{Script, Step};

/// The seeds that `simulator.rs` runs without a fault.
const SEEDS: &str = "60";

fn simulate(fault: Option<&str>, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_simulate"));
    command.envs(fault.map(|fault| (format!("PLANT_{fault}"), "1")));
    command.args(arguments).output().unwrap()
}

#[test]
fn the_same_seeds_catch_each_planted_fault() {
    let hooks = include_str!("../faults.patch").split("\"PLANT_").skip(1);
    let faults = BTreeSet::from_iter(hooks.filter_map(|rest| rest.split('"').next()));
    assert_eq!(faults.len(), 12);
    for fault in faults {
        let output = simulate(Some(fault), &["--seeds", SEEDS, "--no-shrink"]);
        let report = String::from_utf8_lossy(&output.stderr);
        assert!(
            report.contains("Replay it with --seed"),
            "{fault} was missed: {report}"
        );
        assert_eq!(output.status.code(), Some(1));
        println!("{fault}: {}", report.lines().next().unwrap());
    }
}

#[test]
fn a_failure_shrinks_to_a_short_script_that_replays_it() {
    let output = simulate(Some("HALF_RECORD"), &["--seeds", "5"]);
    let text = String::from_utf8(output.stdout).unwrap();
    let steps: Vec<Step> = text.parse::<Script>().unwrap().steps;
    assert!(steps.len() <= 4, "{text}");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let replay = ["--script", file.path().to_str().unwrap()];
    assert!(!simulate(Some("HALF_RECORD"), &replay).status.success());
    assert!(simulate(None, &replay).status.success());
}

#[test]
fn the_reference_file_system_catches_a_cursor_apart_from_its_rows() {
    let planted = simulate(Some("CURSOR_APART"), &["--reference", "--seeds", "12"]);
    assert!(String::from_utf8_lossy(&planted.stderr).contains("exactly once"));
}
