//! Network logs, against real servers.

mod bank;
mod cold;
mod commands;
mod encryption;
mod failover;
mod healing;
mod links;
mod nats_access;
mod nats_log;
mod nats_loss;
mod nats_partition;
mod nats_sync;
mod nats_upgrade;
mod place;
mod s3_faults;
pub mod s3_log;
mod session;
mod standby;
mod succession;
mod swept;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pagewake_proto::record::Body;
use pagewake_proto::{Changes, Handoff};
use pagewake_recoverylog::{
    Appended, Backend, Bookmark, Location, LogError, Machine, Player, Recorder, RecorderOptions,
    Slot,
};
use pagewake_tests::network::{Minio, Proxy, Seaweed, eventually};

pub fn stores_on_seaweedfs() {
    // It answers slowly, so the scenarios mostly wait.
    stores_on_s3(Seaweed::start().port, usize::MAX);
}

pub fn stores_on_minio() {
    // It answers at once, so more scenarios would only starve each other of the processor.
    stores_on_s3(Minio::start().port, 4);
}

fn stores_on_s3(port: u16, at_once: usize) {
    let others: &[place::Scenario] = &[
        (
            "secrets",
            commands::s3_credentials_reach_neither_output_nor_disk,
        ),
        ("bank", bank::on_s3),
        ("idle", healing::an_idle_primary_on_s3_makes_few_requests),
    ];
    let scenarios = [
        failover::ON_S3,
        standby::ON_S3,
        cold::ON_S3,
        commands::ON_S3,
        encryption::ON_S3,
        others,
    ];
    place::run_on_s3(port, at_once, scenarios.concat());
}

fn try_open(url: &str) -> Result<Arc<dyn Backend>, LogError> {
    Location::parse(url)?.open_log()
}

fn open(url: &str) -> Arc<dyn Backend> {
    try_open(url).unwrap()
}

fn try_writer(url: &str) -> Result<Arc<dyn Backend>, LogError> {
    let backend = try_open(url)?;
    backend.prepare_to_write("a test")?;
    Ok(backend)
}

fn writer(url: &str) -> Arc<dyn Backend> {
    try_writer(url).unwrap()
}

/// Opening `url` for writes must fail, name `cause`, and show no password.
#[track_caller]
fn failure(url: &str, cause: &str) -> LogError {
    let error = try_writer(url).err().expect("the log was opened");
    let text = error.to_string();
    assert!(text.contains(cause) && !text.contains("hunter2"), "{text}");
    error
}

#[track_caller]
fn assert_refused(url: &str, cause: &str) {
    let error = failure(url, cause);
    assert!(matches!(error, LogError::Refused(_)), "{error:?}");
}

/// The first outcome that is not a passing failure.
#[track_caller]
fn settled<T>(mut call: impl FnMut() -> Result<T, LogError>) -> Result<T, LogError> {
    eventually("an answer", || match call() {
        Err(LogError::Unavailable(cause)) => {
            println!("trying again: {cause}");
            None
        }
        outcome => Some(outcome),
    })
}

#[track_caller]
fn assert_damaged<T: std::fmt::Debug>(outcome: Result<T, LogError>, cause: &str) {
    let is_named = matches!(&outcome, Err(LogError::Damaged { what, .. }) if what.contains(cause));
    assert!(is_named, "{outcome:?}");
}

/// Fills each of these slots with its own number.
fn fill(backend: &dyn Backend, slots: impl IntoIterator<Item = u64>) {
    for number in slots {
        let bytes = Bytes::from(number.to_string());
        // A try that timed out may have filled it.
        if settled(|| backend.append(Slot(number), bytes.clone())).unwrap() == Appended::Taken {
            let found = settled(|| backend.read(Slot(number), Duration::ZERO));
            assert_eq!(found.unwrap().first(), Some(&bytes));
        }
    }
}

/// The numbers that [`fill`] wrote, from a slot to the head.
fn numbers(backend: &dyn Backend, from: u64) -> Result<Vec<u64>, LogError> {
    let mut numbers = Vec::new();
    loop {
        let slots = backend.read(Slot(from + numbers.len() as u64), Duration::ZERO)?;
        if slots.is_empty() {
            return Ok(numbers);
        }
        let number = |slot: &Bytes| str::from_utf8(slot).unwrap().parse::<u64>().unwrap();
        numbers.extend(slots.iter().map(number));
    }
}

/// Reads to the head, through any passing failure.
fn head(backend: &Arc<dyn Backend>) -> Bookmark {
    let mut player = Player::new(backend.clone(), Bookmark::default());
    eventually("the head", || {
        loop {
            match player.play(Duration::ZERO) {
                Ok(Some(_)) => {}
                Ok(None) => return Some(player.tip()),
                Err(LogError::Unavailable(_)) => return None,
                Err(error) => panic!("{error}"),
            }
        }
    })
}

fn recorder(backend: &Arc<dyn Backend>, timeout: Duration) -> Arc<Recorder> {
    let options = RecorderOptions {
        environment: Arc::new(Machine),
        unacknowledged_bytes: 1 << 20,
        timeout,
    };
    let taken = Recorder::take_over(backend.clone(), head(backend), Handoff::default(), options);
    taken.unwrap().unwrap()
}

fn commit(recorder: &Arc<Recorder>) -> Result<(), LogError> {
    let position = recorder.push(Body::Changes(Changes::default()))?;
    recorder.wait(position).map(drop)
}

/// `url` goes through `proxy`, where an append is a request that contains `append`.
fn lost_answers_are_settled_and_an_outage_is_reported(url: &str, proxy: &Proxy, append: &str) {
    let backend = writer(url);
    let patient = recorder(&backend, Duration::from_secs(60));
    for round in 1..=3 {
        proxy.lose_answer_to(append);
        commit(&patient).unwrap();
        assert_eq!(proxy.lost_answers(), round);
        proxy.cut();
        commit(&patient).unwrap();
    }
    assert_eq!(head(&backend).slot, Slot(7));

    let hasty = recorder(&backend, Duration::from_secs(1));
    proxy.set_down(true);
    let outcome = commit(&hasty);
    assert!(matches!(outcome, Err(LogError::Queued(_))), "{outcome:?}");
    proxy.set_down(false);
    eventually("the queued commit", || {
        hasty.wait(hasty.last_position()).ok()
    });
    assert_eq!(head(&backend).chain.position, hasty.last_position());
    assert_eq!(commit(&patient), Err(LogError::Fenced));
}
