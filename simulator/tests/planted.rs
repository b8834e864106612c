//! The simulator's checks can fail: they catch each fault that `faults.patch` plants.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use pagewake_simulator::{Script, Step};

/// The seeds that `simulator/main.rs` runs without a fault.
const SEEDS: &str = "60";

/// The faults for the simulation of several nodes, each with the check that is meant to catch it.
const OF_SEVERAL_NODES: [(&str, &str); 11] = [
    ("READ_AFTER_LEASE", "lease"),
    ("EARLY_TAKEOVER", "stale"),
    ("WHOLE_LEASE_TRUSTED", "lease"),
    ("QUEUED_AS_REFUSED", "doubled"),
    ("FENCED_BY_ITSELF", "refused"),
    ("OLD_PAGES_AFTER_TRIM", "prefix"),
    ("HALF_RETENTION", "retention"),
    ("APPEND_WITHOUT_DEADLINE", "timeout"),
    ("LATE_TAKEOVER", "progress"),
    ("FOLLOWING_GIVEN_UP", "progress"),
    ("PROMOTION_GIVEN_UP", "healing"),
];
const OF_BOTH: [(&str, &str); 2] = [("SKIP_FENCE", "lost"), ("PINNED_PACK_SWEPT", "pin")];
const CLUSTER_SEEDS: u64 = 40;

fn simulate(fault: Option<&str>, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_simulate"));
    command.envs(fault.map(|fault| (format!("PLANT_{fault}"), "1")));
    command.args(arguments).output().unwrap()
}

#[test]
fn the_same_seeds_catch_each_planted_fault() {
    let hooks = include_str!("../faults.patch").split("\"PLANT_").skip(1);
    let mut faults = BTreeSet::from_iter(hooks.filter_map(|rest| rest.split('"').next()));
    faults.retain(|fault| OF_SEVERAL_NODES.iter().all(|(other, _)| fault != other));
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
fn each_check_of_several_nodes_catches_its_planted_fault() {
    for (fault, check) in OF_SEVERAL_NODES.into_iter().chain(OF_BOTH) {
        // With some seeds, another check is the first to notice.
        let caught = (0..CLUSTER_SEEDS).find_map(|seed| {
            let output = simulate(Some(fault), &["--cluster", "--seed", &seed.to_string()]);
            let report = String::from_utf8_lossy(&output.stderr);
            let line = report.lines().find(|line| line.starts_with("seed "))?;
            line.contains(&format!(": {check}: "))
                .then(|| line.to_string())
        });
        let line = caught.unwrap_or_else(|| panic!("the check \"{check}\" missed {fault}"));
        println!("{fault}: {line}");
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
