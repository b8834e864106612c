//! The simulation at a size for every change, and the proof that its checks can fail.

use std::ops::Range;
use std::process::{Command, Output};

use pagewake_recoverylog::planted::{Fault, VARIABLE};
use pagewake_simulator::{Script, Step, reference, run};

const SEEDS: Range<u64> = 0..60;

fn simulate(fault: Option<Fault>, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_simulate"));
    command.envs(fault.map(|fault| (VARIABLE, format!("{fault:?}"))));
    command.args(arguments).output().unwrap()
}

fn run_seeds(seeds: impl Iterator<Item = u64>) {
    let mut cycles = 0;
    for seed in seeds {
        let tally = run(&Script::generate(seed));
        cycles += tally
            .unwrap_or_else(|failure| panic!("seed {seed}: {failure:#}"))
            .cycles();
    }
    assert!(cycles > 200, "only {cycles} cycles");
}

#[test]
fn even_seeds_keep_every_promise() {
    run_seeds(SEEDS.step_by(2));
}

#[test]
fn odd_seeds_keep_every_promise() {
    run_seeds(SEEDS.skip(1).step_by(2));
}

#[test]
fn the_same_seeds_catch_each_planted_fault() {
    for fault in Fault::ALL {
        let output = simulate(
            Some(fault),
            &["--seeds", &SEEDS.end.to_string(), "--no-shrink"],
        );
        let report = String::from_utf8_lossy(&output.stderr);
        assert!(
            report.contains("Replay it with --seed"),
            "{fault:?} was missed: {report}"
        );
        assert_eq!(output.status.code(), Some(1));
        println!("{fault:?}: {}", report.lines().next().unwrap());
    }
}

#[test]
fn a_failure_shrinks_to_a_short_script_that_replays_it() {
    let output = simulate(Some(Fault::HalfRecord), &["--seeds", "5"]);
    let text = String::from_utf8(output.stdout).unwrap();
    let steps: Vec<Step> = text.parse::<Script>().unwrap().steps;
    assert!(steps.len() <= 4, "{text}");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let replay = ["--script", file.path().to_str().unwrap()];
    assert!(!simulate(Some(Fault::HalfRecord), &replay).status.success());
    assert!(simulate(None, &replay).status.success());
}

#[test]
fn every_page_equals_plain_sqlites_on_the_reference_file_system() {
    for seed in 0..12 {
        reference::compare_pages(seed).unwrap_or_else(|failure| panic!("seed {seed}: {failure:#}"));
    }
}

#[test]
fn a_sqlite_file_sink_gets_each_row_once_through_power_cuts() {
    for seed in 0..12 {
        let tally = reference::append_through_power_cuts(seed);
        assert_ne!(
            tally.unwrap(),
            Default::default(),
            "seed {seed} met no power cut"
        );
    }
    let planted = simulate(Some(Fault::CursorApart), &["--reference", "--seeds", "12"]);
    assert!(String::from_utf8_lossy(&planted.stderr).contains("exactly once"));
}
