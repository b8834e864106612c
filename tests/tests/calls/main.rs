//! A fault on each call that a store makes to its backend.
//!
//! One scenario is run without a fault, to list its calls. It is then run once for each call and
//! each fault. Every run must keep each acknowledged commit exactly once and no refused one, give
//! only errors of a fitting kind, and leave a store that verifies and takes commits.

mod disk;
mod fault;
mod ledger;
mod nats;
mod place;
mod proxy;
mod s3;
mod scenario;
mod sweep;
mod wrappers;

use std::process::Command;
use std::{env, thread};

use pagewake_tests::network::{Minio, Nats, Seaweed};

use crate::fault::Fault::{self, *};
use crate::fault::{Case, Phase};
use crate::place::Setting;
use crate::sweep::Sweep;

const ON_THE_WIRE: &[Fault] = &[Fail, Refuse, LoseAnswer, Delay, Repeat, RepeatLate, Quota];
const IN_THE_PROCESS: &[Fault] = &[Fail, Panic];
/// No phase writes more than this before its next call.
const MAX_FREE_PAGES: u64 = 32;

#[test]
fn requests_to_nats() {
    let sweep = Sweep::new(Setting::NatsRequests(Nats::single()));
    let once_failed = [Case::new(Quota, Phase::Close, "publish log", 1)];
    sweep.run(sweep.cases(ON_THE_WIRE), &once_failed);
}

#[test]
fn requests_to_s3() {
    // A branch remembers its parent's URL without the key.
    let key = format!("AWS_ACCESS_KEY_ID={}", Seaweed::KEY);
    let secret = format!("AWS_SECRET_ACCESS_KEY={}", Seaweed::SECRET);
    // Loading them would take most of each run's time.
    let no_certificates = ["AWS_DISABLE_SYSTEM_CERTIFICATES=true", "AWS_CA_BUNDLE="];
    run_under(
        &[&["env", &key, &secret][..], &no_certificates].concat(),
        || {
            let sweep = Sweep::new(Setting::S3Requests(Minio::start()));
            let once_failed = [Case::new(Repeat, Phase::Create, "put probe", 4)];
            sweep.run(sweep.cases(ON_THE_WIRE), &once_failed);
        },
    );
}

#[test]
fn calls_to_a_file_log() {
    let sweep = Sweep::new(Setting::FileCalls);
    let once_failed = [
        Case::new(Panic, Phase::Standby, "get files", 3),
        Case::new(Panic, Phase::Sweep, "get files", 2),
    ];
    sweep.run(sweep.cases(IN_THE_PROCESS), &once_failed);
}

#[test]
fn calls_to_a_nats_log() {
    let sweep = Sweep::new(Setting::NatsCalls(Nats::single()));
    sweep.run(sweep.cases(&[Panic]), &[]);
}

#[test]
#[cfg_attr(not(can_mount), ignore = "this user cannot mount with unshare")]
fn writes_to_a_full_disk() {
    run_under(&["unshare", "--map-root-user", "--mount"], || {
        let sweep = Sweep::new(Setting::SmallDisk);
        let mut cases = sweep.cases(&[FullDisk(0)]);
        // RocksDB's writes pass no wrapper, so each phase also starts with room for a few of them.
        let mut starts = cases.clone();
        starts.dedup_by_key(|case| case.call.phase);
        for fault in (1..=MAX_FREE_PAGES).map(FullDisk) {
            cases.extend(starts.iter().cloned().map(|case| Case { fault, ..case }));
        }
        sweep.run(cases, &[]);
    });
}

/// Runs the current test again as an argument of `command`, and there runs `body`.
fn run_under(command: &[&str], body: impl FnOnce()) {
    const MARK: &str = "PAGEWAKE_TEST_IS_CHILD";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let output = Command::new(command[0])
        .args(&command[1..])
        .arg(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(MARK, "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    println!("{printed}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && printed.contains(" 1 passed"));
}
