//! A primary whose successor has deleted the snapshot that it was still fetching.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pagewake::{ErrorKind, Store, internals};
use pagewake_recoverylog::{Environment, Machine, Task};
use pagewake_tests::network::Nats;

use super::cold::{ROWS, load};
use super::failover::HOUR;
use super::healing::run;
use super::place::{Kind, Place};
use super::session;

/// Runs no background task. A primary then does not pin its snapshot, does not fill its page
/// directory, and looks for a successor only when a read fails.
struct Stalled;

impl Environment for Stalled {
    fn now(&self) -> SystemTime {
        Machine.now()
    }

    fn uptime(&self) -> Duration {
        Machine.uptime()
    }

    fn sleep(&self, duration: Duration) {
        Machine.sleep(duration);
    }

    fn random(&self) -> u64 {
        Machine.random()
    }

    fn spawn(&self, _: Task) {}

    fn spawn_after(&self, _: Duration, _: Task) {}
}

/// A primary that has fetched only a few pages of its snapshot.
fn cold_primary(place: &Place) -> Store {
    load(place);
    let old = internals::with_environment(place.node("old").lease(HOUR), Arc::new(Stalled));
    old.open().unwrap()
}

fn replace_and_sweep(place: &Place, old: &Store) {
    let successor = place.node("lost").takeover(true).open().unwrap();
    for sql in ["DROP TABLE t; VACUUM", "CREATE TABLE u (n)", "DROP TABLE u"] {
        run(&successor, sql).unwrap();
        successor.snapshot().unwrap();
    }
    old.check().expect("it has not noticed its successor yet");
}

#[test]
fn a_client_of_a_replaced_primary_is_told_of_the_fence_and_not_of_damage() {
    let nats = Nats::single();
    let place = Place::new(Kind::Nats, "swept", &nats.ports);
    let old = cold_primary(&place);
    let (mut process, mut client) = session::start(&place, "old", &place.url(), &[]);
    assert_eq!(client.ask("SELECT min(id) FROM t").unwrap(), "1");

    replace_and_sweep(&place, &old);
    assert_eq!(client.ask(ROWS), None);
    process.assert_ends(3, "fenced");
}

#[test]
fn an_export_from_a_replaced_primary_reports_the_fence_and_not_damage() {
    let nats = Nats::single();
    let place = Place::new(Kind::Nats, "swept", &nats.ports);
    let old = cold_primary(&place);
    replace_and_sweep(&place, &old);

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("copy.db");
    let failure = old.export("main.db", &file).unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Fenced, "{failure}");
    assert!(!file.exists());
}
