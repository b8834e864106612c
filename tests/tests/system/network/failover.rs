//! Fencing, the lease and takeover, through the library.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, mpsc};
use std::thread;
use std::time::Duration;

use pagewake::internals::crash;
use pagewake::{EntryKind, Error, ErrorKind, Progress, Store};
use pagewake_tests::network::eventually;

use super::place::{Place, scenarios, text};

scenarios! {
    everywhere: [
        a_fenced_primary_acknowledges_nothing,
        a_busy_primary_holds_nobody_up,
        one_of_several_standbys_wins,
        a_standby_that_trimming_has_passed_takes_over,
        a_restore_outlives_a_trim,
        an_idle_log_does_not_grow,
        opening_rides_out_a_lost_answer,
    ],
    nats: [
        a_standby_that_is_far_behind_takes_over,
        an_idle_primary_learns_that_it_is_fenced,
        commits_wait_out_an_outage_in_bounded_memory,
    ],
}

/// A lease that never lapses, however slow the machine.
pub const HOUR: Duration = Duration::from_secs(3600);
const SHORT: Duration = Duration::from_millis(200);
pub const PATIENCE: Duration = Duration::from_secs(90);
const VALUES: &str = "SELECT group_concat(n ORDER BY n) FROM t";

fn run(store: &Store, sql: &str) {
    store.connect().unwrap().execute_batch(sql).unwrap();
}

fn found(place: &Place, lease: Duration) -> Store {
    let store = place
        .node("first")
        .lease(lease)
        .retain(Duration::ZERO)
        .open()
        .unwrap();
    run(&store, "CREATE TABLE t (n); INSERT INTO t VALUES (1)");
    store
}

/// Leaves nothing of the present log and snapshots.
fn trim_all(store: &Store) {
    let position = store.position();
    store.snapshot().unwrap();
    run(store, "PRAGMA user_version = 1");
    store.snapshot().unwrap();
    store.snapshot().unwrap();
    assert!(store.status().unwrap().horizon > position);
}

fn a_fenced_primary_acknowledges_nothing(place: &Place) {
    const RETURNING: &str = "INSERT INTO t VALUES (-1) RETURNING n";
    type Attempt = fn(&Store) -> Result<(), Error>;
    let attempts: [Attempt; 4] = [
        |store| Ok(store.connect()?.query_row(RETURNING, [], |_| Ok(()))?),
        |store| {
            let db = store.connect()?;
            let mut statement = db.prepare(RETURNING)?;
            Ok(statement
                .query_map([], |_| Ok(()))?
                .collect::<Result<(), _>>()?)
        },
        |store| {
            let mut db = store.connect()?;
            let txn = db.begin()?;
            txn.execute("INSERT INTO t VALUES (-1)", [])?;
            txn.start_commit()?.wait().map(drop)
        },
        |store| store.snapshot().map(drop),
    ];
    let mut old = found(place, HOUR);
    for (round, attempt) in attempts.into_iter().enumerate() {
        let node = place.node(&format!("node{}", round % 2));
        let new = node.lease(HOUR).takeover(true).open().unwrap();
        assert_eq!(attempt(&old).unwrap_err().kind(), ErrorKind::Fenced);
        let read = old
            .connect()
            .and_then(|db| Ok(db.query_row(VALUES, [], |_| Ok(()))?));
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Fenced);
        assert_eq!(old.close().unwrap_err().kind(), ErrorKind::Fenced);
        run(&new, "INSERT INTO t SELECT max(n) + 1 FROM t");
        old = new;
    }
    place.assert_restores(VALUES, "1,2,3,4,5");
}

/// Its successor leaves nothing in the lease, as one does that is killed at once.
fn an_idle_primary_learns_that_it_is_fenced(place: &Place) {
    let old = found(place, Duration::from_secs(4));
    let _new = super::recorder(&super::writer(&place.url()), HOUR);
    eventually("the news", || {
        old.check()
            .err()
            .filter(|error| error.kind() == ErrorKind::Fenced)
    });
}

/// The others are further from the log, so the primary appends more often than they can ask.
fn a_busy_primary_holds_nobody_up(place: &Place) {
    found(place, HOUR).close().unwrap();
    let (near, url) = place.proxy();
    near.set_delay(Duration::from_millis(3));
    let old = place.node("first").log(url).lease(HOUR).open().unwrap();
    let writer = thread::spawn(move || {
        let db = old.connect().unwrap();
        let mut inserts = (2..).map(|n| (n, db.execute("INSERT INTO t VALUES (?1)", [n])));
        inserts
            .find_map(|(n, outcome)| Some((n, Error::from(outcome.err()?))))
            .unwrap()
    });
    let (far, url) = place.proxy();
    far.set_delay(Duration::from_millis(20));
    let node = place.node("second").log(url);
    let others = thread::spawn(move || {
        node.clone().open_read_only().unwrap().status().unwrap();
        assert!(node.clone().entries().unwrap().map(Result::unwrap).count() > 2);
        let refusal = node.clone().open().unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Busy);
        assert!(
            refusal
                .to_string()
                .contains(&format!("process {}", std::process::id()))
        );
        node.takeover(true).open().unwrap()
    });
    eventually("a takeover", || others.is_finished().then_some(()));
    let new = others.join().unwrap();
    let (refused, error): (i64, _) = writer.join().unwrap();
    assert_eq!(error.kind(), ErrorKind::Fenced);
    let count = text(&new.connect().unwrap(), "SELECT count(*) FROM t");
    assert_eq!(count, (refused - 1).to_string());
}

fn one_of_several_standbys_wins(place: &Place) {
    let first = found(place, SHORT);
    let standbys =
        ["a", "b", "c", "d"].map(|node| place.node(node).lease(HOUR).open_standby().unwrap());
    crash(&first);
    let (sender, outcomes) = mpsc::channel();
    for (index, standby) in standbys.iter().cloned().enumerate() {
        let sender = sender.clone();
        thread::spawn(move || sender.send((index, standby.promote())));
    }
    let mut waiting: Vec<_> = standbys.into_iter().map(Some).collect();
    // The first round follows a death, and the second a clean close.
    let mut winner: Option<Store> = None;
    for (handoffs, values) in [(2, "1,2"), (3, "1,2,3")] {
        winner.take().map(Store::close).transpose().unwrap();
        let (index, store) = outcomes.recv_timeout(PATIENCE).unwrap();
        let store = winner.insert(store.unwrap());
        waiting[index] = None;
        run(store, "INSERT INTO t SELECT max(n) + 1 FROM t");
        for loser in waiting.iter().flatten() {
            loser.wait_for(store.position(), PATIENCE).unwrap();
            assert_eq!(text(&loser.connect().unwrap(), VALUES), values);
        }
        let entries = place.node("cold").entries().unwrap().map(Result::unwrap);
        assert_eq!(
            entries
                .filter(|entry| entry.kind == EntryKind::Handoff)
                .count(),
            handoffs
        );
    }
    for loser in waiting.into_iter().flatten() {
        loser.close().unwrap();
        let (_, outcome) = outcomes.recv_timeout(PATIENCE).unwrap();
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Closed);
    }
    winner.unwrap().close().unwrap();
}

/// The standby is cut off while `work` runs, and is told to take over before it is back.
fn take_over_after(place: &Place, work: impl FnOnce(&Store)) {
    const DIGEST: &str = "SELECT count(*) || ' ' || sum(n) FROM t";
    let (first, (proxy, url)) = (found(place, SHORT), place.proxy());
    let standby = place.node("second").log(url).open_standby().unwrap();
    let kept = standby.connect().unwrap();
    proxy.set_down(true);
    work(&first);
    let expected = text(&first.connect().unwrap(), DIGEST);
    crash(&first);
    let behind = standby.wait_for(first.position(), SHORT).unwrap_err();
    assert_eq!(behind.kind(), ErrorKind::Unavailable);
    assert!(standby.lag() >= SHORT);
    assert_eq!(text(&kept, VALUES), "1");
    let promotion = thread::spawn(|| standby.promote());
    proxy.set_down(false);
    let second = promotion.join().unwrap().unwrap();
    assert_eq!(text(&second.connect().unwrap(), DIGEST), expected);
    run(&second, "INSERT INTO t VALUES (-7)");
    second.snapshot().unwrap();
    place.assert_restores(DIGEST, &text(&second.connect().unwrap(), DIGEST));
}

fn a_standby_that_is_far_behind_takes_over(place: &Place) {
    take_over_after(place, |store| {
        let db = store.connect().unwrap();
        for n in 0..1000 {
            db.execute("INSERT INTO t VALUES (?1)", [n]).unwrap();
        }
    });
}

fn a_standby_that_trimming_has_passed_takes_over(place: &Place) {
    take_over_after(place, |store| {
        run(store, "INSERT INTO t VALUES (2)");
        trim_all(store);
        run(store, "INSERT INTO t VALUES (3)");
    });
}

fn a_restore_outlives_a_trim(place: &Place) {
    let store = found(place, HOUR);
    store.snapshot().unwrap();
    for (node, while_fetching, values) in [("early", true, "1,2"), ("late", false, "1,2,3")] {
        let (once, primary) = (Once::new(), store.clone());
        let restoring = place.node(node).on_progress(move |progress| {
            if matches!(progress, Progress::Fetching { .. }) == while_fetching {
                once.call_once(|| {
                    run(&primary, "INSERT INTO t SELECT max(n) + 1 FROM t");
                    trim_all(&primary);
                });
            }
        });
        let standby = restoring.open_standby().unwrap();
        standby.wait_for(store.position(), PATIENCE).unwrap();
        assert_eq!(text(&standby.connect().unwrap(), VALUES), values);
    }
}

fn an_idle_log_does_not_grow(place: &Place) {
    // A lease that lapses is won back by an append.
    let store = found(place, Duration::from_secs(10));
    let _standby = place.node("second").open_standby().unwrap();
    let (log, before) = (super::open(&place.url()), store.status().unwrap());
    let lease = || log.lease().unwrap().get().unwrap();
    for _ in 0..3 {
        let seen = lease();
        eventually("a renewal", || (lease() != seen).then_some(()));
    }
    let after = store.status().unwrap();
    assert_eq!(
        (after.position, after.log_bytes),
        (before.position, before.log_bytes)
    );
}

fn opening_rides_out_a_lost_answer(place: &Place) {
    found(place, HOUR).close().unwrap();
    let (proxy, url) = place.proxy();
    let node = place.node("second").log(url);
    proxy.lose_answer_to(&place.read_request());
    node.clone().open_read_only().unwrap();
    proxy.lose_answer_to(&place.append_request());
    run(&node.open().unwrap(), "INSERT INTO t VALUES (2)");
    assert_eq!(proxy.lost_answers(), 2);
    place.assert_restores(VALUES, "1,2");
}

fn commits_wait_out_an_outage_in_bounded_memory(place: &Place) {
    const LIMIT: u64 = 256 << 10;
    let (proxy, url) = place.proxy();
    let node = place.node("first").log(url).commit_timeout(PATIENCE);
    let store = node.unacknowledged_bytes(LIMIT as usize).open().unwrap();
    run(&store, "CREATE TABLE t (n)");
    proxy.set_down(true);
    let is_queued = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut db = store.connect().unwrap();
            for _ in 0..200 {
                let txn = db.begin().unwrap();
                txn.execute("INSERT INTO t VALUES (randomblob(10000))", [])
                    .unwrap();
                drop(txn.start_commit().unwrap());
                assert!(store.counters().unacknowledged_bytes < LIMIT + 20_000);
            }
            is_queued.store(true, Ordering::Relaxed);
            store.barrier().wait().unwrap();
        });
        eventually("a full queue", || {
            (store.counters().unacknowledged_bytes >= LIMIT).then_some(())
        });
        assert!(!is_queued.load(Ordering::Relaxed));
        proxy.set_down(false);
    });
    place.assert_restores("SELECT count(*) FROM t", "200");
}
