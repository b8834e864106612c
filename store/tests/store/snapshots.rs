//! Snapshots, the horizon and restores.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use pagewake::internals::{self, Tuning};
use pagewake::{ErrorKind, Position, Progress, RestorePoint, Store};

use crate::support::{
    Contents, Place, SMALL, Twin, assert_refused, files_in, fill, number, series, wait_until,
};

fn restored(place: &Place, at: impl Into<RestorePoint>) -> pagewake::Result<Contents> {
    let target = Place::new();
    place.builder().restore(target.path("copy"), at)?;
    Ok(Contents::of(
        &*Store::builder(target.path("copy")).open()?.connect()?,
    ))
}

#[test]
fn the_log_and_snapshots_stay_bounded_while_the_data_is_rewritten() {
    const DATA_BYTES: u64 = 1 << 20;
    for mode in ["DELETE", "WAL", "PERSIST", "TRUNCATE"] {
        let place = Place::new();
        let store = place
            .tuned(Tuning {
                snapshot_tail_bytes: 512 << 10,
                ..SMALL
            })
            .0
            .retain(Duration::ZERO)
            .open()
            .unwrap();
        let db = store.connect().unwrap();
        db.execute_batch(&format!(
            "PRAGMA journal_mode = {mode}; PRAGMA wal_autocheckpoint = 60;
             CREATE TABLE t AS SELECT n, randomblob(4000) AS body FROM {}",
            series(256)
        ))
        .unwrap();
        for turn in 0.. {
            db.execute(
                "UPDATE t SET body = randomblob(4000) WHERE n % 8 = ?1",
                [turn % 8],
            )
            .unwrap();
            if store.counters().log_bytes > 30 * DATA_BYTES {
                break;
            }
        }
        // With nothing asked of it, the store comes to rest within its bound.
        wait_until(|| {
            store
                .status()
                .is_ok_and(|status| status.log_bytes + status.snapshot_bytes < 15 * DATA_BYTES)
        });
        assert!(store.status().unwrap().horizon > Position::new(1));
        place.assert_everywhere(&store, &Contents::of(&db));
    }
}

#[test]
fn the_default_history_fills_its_budget_and_an_explicit_one_exceeds_it() {
    for retain in [None, Some(Duration::from_secs(86_400))] {
        let place = Place::new();
        let (builder, _) = place.tuned(Tuning {
            snapshot_tail_bytes: 256 << 10,
            ..SMALL
        });
        let store = retain
            .into_iter()
            .fold(builder, |builder, period| builder.retain(period));
        let store = store.open().unwrap();
        let db = store.connect().unwrap();
        db.execute_batch("CREATE TABLE t AS SELECT x'' AS body")
            .unwrap();
        while store.counters().log_bytes < 12 << 20 {
            let update = "UPDATE t SET body = randomblob(100000);";
            db.execute_batch(&update.repeat(8)).unwrap();
            // History is given up from snapshot to snapshot, and those in the background may lag.
            store.snapshot().unwrap();
        }

        let status = store.status().unwrap();
        assert_eq!(status.retain, Duration::from_secs(86_400));
        if retain.is_some() {
            assert_eq!(
                (status.horizon.get(), status.retain_budget_bytes),
                (1, None)
            );
            continue;
        }
        let stored = status.log_bytes + status.snapshot_bytes;
        assert_eq!(status.retain_budget_bytes, Some(8 << 20));
        assert!((4 << 20..8 << 20).contains(&stored), "{status:?}");
        restored(&place, status.horizon).unwrap();
        place.builder().verify().unwrap();
    }
}

#[test]
fn every_commit_inside_the_horizon_is_restored_by_position_and_by_time() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place
        .small()
        .retain(Duration::from_secs(3600))
        .open()
        .unwrap();
    let db = store.connect().unwrap();
    twin.run(&db, &fill(60));
    let mut history = vec![(store.position(), SystemTime::now(), twin.contents())];
    for turn in 1..=14 {
        let mode = if turn % 6 < 3 { "DELETE" } else { "WAL" };
        db.execute_batch(&format!(
            "PRAGMA journal_mode = {mode}; PRAGMA cache_size = 2"
        ))
        .unwrap();
        twin.run(
            &db,
            &format!("UPDATE t SET body = printf('%0500d', id * {turn}) WHERE id % 5 = {turn} % 5"),
        );
        history.push((store.position(), SystemTime::now(), twin.contents()));
        if turn % 2 == 0 {
            store.snapshot().unwrap();
        }
    }
    assert_eq!(store.status().unwrap().snapshots.len(), 7);

    for (index, (_, time, contents)) in history.iter().enumerate() {
        assert_eq!(
            &restored(&place, *time).unwrap(),
            contents,
            "commit {index}"
        );
    }
    for position in (history[0].0.get()..=store.position().get()).map(Position::new) {
        let (.., expected) = history.iter().rfind(|(at, ..)| *at <= position).unwrap();
        assert_eq!(
            &restored(&place, position).unwrap(),
            expected,
            "at {position}"
        );
    }
}

#[test]
fn what_is_outside_the_horizon_is_refused_with_the_range() {
    let place = Place::new();
    let store = place.small().retain(Duration::ZERO).open().unwrap();
    let db = store.connect().unwrap();
    let long_ago = SystemTime::now();
    for table in ["a", "b", "c"] {
        db.execute_batch(&format!("CREATE TABLE {table} (n)"))
            .unwrap();
        store.snapshot().unwrap();
    }
    let (horizon, head) = (store.status().unwrap().horizon, store.position());
    let tomorrow = SystemTime::now() + Duration::from_secs(86_400);
    for at in [
        RestorePoint::from(Position::new(horizon.get() - 1)),
        head.next().into(),
        long_ago.into(),
        tomorrow.into(),
    ] {
        assert_refused(
            restored(&place, at),
            ErrorKind::Config,
            &format!("positions {horizon} ("),
        );
        assert_refused(
            restored(&place, at),
            ErrorKind::Config,
            &format!("to {head} ("),
        );
    }
    restored(&place, horizon).unwrap();
    assert_refused(
        place.builder().restore(place.path("log"), head),
        ErrorKind::Config,
        "never overwritten",
    );
}

#[test]
fn a_restored_store_is_independent_and_can_be_lost_and_restored_again() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.open();
    let db = store.connect().unwrap();
    twin.run(&db, &fill(100));
    let position = store.position();
    db.execute("DELETE FROM t", []).unwrap();
    let copy = || Store::builder(place.path("copy"));
    place
        .builder()
        .restore(place.path("copy"), position)
        .unwrap();

    let restored = copy().open().unwrap();
    twin.run(&restored.connect().unwrap(), "DELETE FROM t WHERE id > 50");
    internals::crash(&restored);
    fs::remove_dir_all(place.path("copy/pages")).unwrap();
    copy()
        .restore(place.path("again"), restored.position())
        .unwrap();

    for directory in ["copy", "again"] {
        let store = Store::builder(place.path(directory)).open().unwrap();
        assert_eq!(Contents::of(&store.connect().unwrap()), twin.contents());
    }
    assert_eq!(number(&db, "SELECT count(*) FROM t"), 0);
}

#[test]
fn readers_find_whole_commits_while_snapshots_and_trims_race_heavy_writes() {
    let place = Place::new();
    let store = place.small().retain(Duration::ZERO).open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch(&format!(
        "PRAGMA cache_size = 2; CREATE TABLE t AS SELECT 0 AS n, zeroblob(3000) AS body FROM {}",
        series(100)
    ))
    .unwrap();
    let (is_done, commits) = (&AtomicBool::new(false), &AtomicU64::new(0));
    let running = || !is_done.load(Ordering::Relaxed);
    thread::scope(|scope| {
        scope.spawn(move || {
            while running() && commits.load(Ordering::Relaxed) < 2000 {
                db.execute("UPDATE t SET n = n + 1, body = randomblob(3000)", [])
                    .unwrap();
                commits.fetch_add(1, Ordering::Relaxed);
                thread::sleep(Duration::from_millis(20));
            }
        });
        scope.spawn(|| {
            while running() {
                store.snapshot().unwrap();
                thread::sleep(Duration::from_millis(100));
            }
        });
        let read = scope.spawn(|| {
            while commits.load(Ordering::Relaxed) < 60 {
                let acknowledged = commits.load(Ordering::Relaxed) as i64;
                let reader = internals::tune(place.node("elsewhere"), SMALL)
                    .open_read_only()
                    .unwrap();
                let db = reader.connect().unwrap();
                assert_eq!(number(&db, "SELECT count(DISTINCT n) FROM t"), 1);
                assert!(number(&db, "SELECT min(n) FROM t") >= acknowledged);
            }
        });
        let outcome = read.join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    place.builder().verify().unwrap();
}

#[test]
fn a_current_directory_replays_only_its_missing_tail() {
    let place = Place::new();
    let store = place.open();
    let db = store.connect().unwrap();
    db.execute_batch(&fill(2000)).unwrap();
    store.snapshot().unwrap();
    db.execute("DELETE FROM t WHERE id = 1", []).unwrap();
    internals::crash(&store);

    let bytes = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
    let seen = bytes.clone();
    let builder = place.builder().on_progress(move |progress| match progress {
        Progress::Fetching { done_bytes, .. } => seen[0].store(done_bytes, Ordering::Relaxed),
        Progress::Replaying { done_bytes, .. } => seen[1].store(done_bytes, Ordering::Relaxed),
        _ => {}
    });
    let open = || {
        let store = builder.clone().open().unwrap();
        assert_eq!(
            number(&store.connect().unwrap(), "SELECT count(*) FROM t"),
            1999
        );
        bytes.each_ref().map(|count| count.load(Ordering::Relaxed))
    };
    assert!(matches!(open(), [0, 1..2000]));
    place.lose_directory();
    assert!(matches!(open(), [1_000_000..2_000_000, 1..2000]));
}

#[test]
fn a_pack_is_written_once_and_leftovers_are_collected() {
    let place = Place::new();
    let store = place
        .builder()
        .snapshots(place.url("shelf"))
        .open()
        .unwrap();
    let db = store.connect().unwrap();
    db.execute_batch(&fill(4000)).unwrap();
    store.snapshot().unwrap();
    let first = store.status().unwrap().snapshot_bytes;
    let folder = files_in(&place.path("shelf"))[0]
        .parent()
        .unwrap()
        .to_owned();
    let leftovers = ["unlisted.pack", "half-written#1"].map(|name| folder.join(name));
    leftovers
        .iter()
        .for_each(|file| fs::write(file, "left by a crash").unwrap());

    db.execute("DELETE FROM t WHERE id = 1", []).unwrap();
    store.snapshot().unwrap();

    assert!(store.status().unwrap().snapshot_bytes < first + first / 3);
    assert!(!leftovers.iter().any(|file| file.exists()));
    // The log remembers where its snapshots are.
    place.assert_everywhere(&store, &Contents::of(&db));
}
