//! What SQLite's writes become in the log, and what recovery makes of them.

use pagewake::{EntryKind, ErrorKind, Position, internals};

use crate::support::{
    Contents, Place, Twin, assert_refused, fill, has_batch_atomic, number, series, text,
};

/// What the records after `position` do to files.
fn operations_after(place: &Place, position: Position) -> Vec<String> {
    let entries = place.builder().entries().unwrap().map(Result::unwrap);
    let later = entries.filter(|entry| entry.position > position);
    later.flat_map(|entry| entry.operations).collect()
}

fn any_starts_with(operations: &[String], start: &str) -> bool {
    operations.iter().any(|found| found.starts_with(start))
}

#[test]
fn an_ordinary_commit_uses_the_batch_and_opens_no_journal() {
    let place = Place::new();
    let store = place.open();
    let db = store.connect().unwrap();
    db.execute_batch(&fill(100)).unwrap();
    let (before, position) = (store.counters(), store.position());

    db.execute("INSERT INTO t (body) VALUES ('one more')", [])
        .unwrap();

    let after = store.counters();
    let used = (
        after.batches - before.batches,
        after.journals_opened - before.journals_opened,
    );
    assert_eq!(used, if has_batch_atomic() { (1, 0) } else { (0, 1) });
    assert_eq!(store.status().unwrap().batch_atomic, has_batch_atomic());
    assert_eq!(after.commits - before.commits, 1);
    // Either way the log gets one record, of edits to the database alone.
    assert_eq!(store.position(), position.next());
    assert_eq!(
        operations_after(&place, position),
        ["write main.db (2 blocks)"]
    );
    assert!(after.log_bytes - before.log_bytes < 300);
}

#[test]
fn a_journal_that_is_born_and_retired_in_one_record_is_not_logged() {
    for mode in ["DELETE", "TRUNCATE", "PERSIST"] {
        let place = Place::new();
        let store = place.open();
        let db = store.connect().unwrap();
        let pragmas = format!("PRAGMA journal_mode = {mode}; PRAGMA cache_size = 2");
        db.execute_batch(&pragmas).unwrap();
        db.execute_batch(&fill(500)).unwrap();
        db.execute("UPDATE t SET body = 'spilled'", []).unwrap();

        assert!(store.counters().journals_opened > 0);
        let operations = operations_after(&place, Position::new(1));
        assert!(!operations.concat().contains("journal"), "{operations:?}");
    }
}

#[test]
fn recovery_rolls_back_a_recorded_hot_journal() {
    for mode in ["DELETE", "TRUNCATE", "PERSIST"] {
        let (place, twin) = (Place::new(), Twin::new());
        let store = place.small().open().unwrap();
        let db = store.connect().unwrap();
        let pragmas = format!("PRAGMA journal_mode = {mode}; PRAGMA cache_size = 2");
        db.execute_batch(&pragmas).unwrap();
        twin.run(&db, &fill(500));
        let committed = store.position();

        db.execute_batch("BEGIN; UPDATE t SET body = body || body")
            .unwrap();
        let torn = store.barrier().wait().unwrap();

        let operations = operations_after(&place, committed);
        assert!(any_starts_with(&operations, "create main.db-journal"));
        assert!(any_starts_with(&operations, "write main.db ("));
        let recovered = place.lose_machine(&store);
        assert_eq!(
            Contents::of(&place.standby().connect().unwrap()),
            twin.contents()
        );
        assert_eq!(Contents::of(&recovered.connect().unwrap()), twin.contents());
        recovered.barrier().wait().unwrap();
        let rollback = operations_after(&place, torn);
        assert!(any_starts_with(&rollback, "delete main.db-journal"));
    }
}

#[test]
fn recovery_reads_a_recorded_wal_up_to_its_last_commit() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.small().open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA cache_size = 2")
        .unwrap();
    let empty = store.position();
    twin.run(&db, &fill(500));
    twin.run(&db, "DELETE FROM t WHERE id % 3 = 0");
    let committed = store.position();

    db.execute_batch("BEGIN; UPDATE t SET body = 'never committed'")
        .unwrap();
    assert!(store.barrier().wait().unwrap() > committed);

    let operations = operations_after(&place, empty);
    assert!(operations.iter().all(|done| done.contains("main.db-wal")));
    let db = place.lose_machine(&store).connect().unwrap();
    assert_eq!(text(&db, "PRAGMA journal_mode"), "wal");
    assert_eq!(Contents::of(&db), twin.contents());
}

#[test]
fn temporary_files_are_never_logged() {
    let place = Place::new();
    let store = place.small().open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch(&fill(3000)).unwrap();
    let before = store.counters().log_bytes;

    db.execute_batch(
        "PRAGMA temp_store = FILE; PRAGMA cache_size = 2; PRAGMA temp.cache_size = 2;
         CREATE TEMP TABLE copy AS SELECT * FROM t;
         CREATE INDEX temp.by_body ON copy (body DESC);
         ATTACH '' AS nameless; PRAGMA nameless.cache_size = 2;
         CREATE TABLE nameless.copy AS SELECT DISTINCT body FROM t ORDER BY 1 DESC;
         BEGIN; UPDATE temp.copy SET body = 'x'; SAVEPOINT s; DELETE FROM temp.copy; ROLLBACK TO s; COMMIT",
    )
    .unwrap();

    assert_eq!(number(&db, "SELECT count(*) FROM temp.copy"), 3000);
    assert_eq!(number(&db, "SELECT count(*) FROM nameless.copy"), 3000);
    store.barrier().wait().unwrap();
    assert_eq!(store.counters().log_bytes, before);
}

#[test]
fn a_transaction_too_large_for_a_batch_is_written_with_a_journal() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.small().uncovered_bytes(64 << 10).open().unwrap();
    let db = store.connect().unwrap();
    twin.run(&db, &fill(1));
    let before = store.counters();

    let insert = format!(
        "INSERT INTO t SELECT NULL, zeroblob(900) FROM {}",
        series(500)
    );
    twin.run(&db, &insert);

    assert_eq!(store.counters().batches, before.batches);
    assert_eq!(store.counters().journals_opened, before.journals_opened + 1);
    place.assert_everywhere(&store, &twin.contents());
}

#[test]
fn a_transaction_without_a_journal_is_refused_past_its_limit() {
    for (mode, locking) in [
        ("MEMORY", "NORMAL"),
        ("MEMORY", "EXCLUSIVE"),
        ("OFF", "NORMAL"),
    ] {
        let (place, twin) = (Place::new(), Twin::new());
        let store = place.small().uncovered_bytes(64 << 10).open().unwrap();
        let db = store.connect().unwrap();
        twin.run(&db, &fill(500));
        let pragmas = format!(
            "PRAGMA journal_mode = {mode}; PRAGMA locking_mode = {locking}; PRAGMA cache_size = 2"
        );
        db.execute_batch(&pragmas).unwrap();

        let refused = db.execute("UPDATE t SET body = replace(body, '0', 'x')", []);

        assert_refused(refused, ErrorKind::Sql, "at most 65536 bytes");
        twin.run(&db, "UPDATE t SET body = 'small' WHERE id IN (1, 400)");
        drop(db);
        place.assert_everywhere(&store, &twin.contents());
    }
}

#[test]
fn an_idle_store_adds_nothing_to_its_log() {
    let place = Place::new();
    let lease = std::time::Duration::from_millis(50);
    let store = place.builder().lease(lease).open().unwrap();
    let mut db = store.connect().unwrap();
    db.execute_batch(&fill(10)).unwrap();
    let before = store.status().unwrap();

    let standby = place.standby();
    // Not a wait for anything: this is the idleness, several leases of it.
    std::thread::sleep(lease * 5);
    assert_eq!(number(&db, "SELECT count(*) FROM t"), 10);
    db.begin().unwrap().commit().unwrap();
    db.execute("DELETE FROM t WHERE id < 0", []).unwrap();
    db.execute_batch("BEGIN; DELETE FROM t; ROLLBACK").unwrap();
    internals::catch_up(&standby).unwrap();

    assert_eq!(store.barrier().wait().unwrap(), before.position);
    assert_eq!(store.status().unwrap().log_bytes, before.log_bytes);
}

#[test]
fn the_log_lists_each_life_of_a_store() {
    use EntryKind::{Close, Commit, Handoff, Snapshot};
    let place = Place::new();
    let store = place.open();
    let db = store.connect().unwrap();
    db.execute_batch("CREATE TABLE t (n)").unwrap();
    store.snapshot().unwrap();
    place.lose_machine(&store).close().unwrap();

    let entries: Vec<_> = place.builder().entries().unwrap().flatten().collect();

    let kinds: Vec<_> = entries.iter().map(|entry| entry.kind).collect();
    assert_eq!(kinds, [Handoff, Commit, Snapshot, Handoff, Close]);
    assert_eq!(entries[0].writer, entries[2].writer);
    assert_ne!(entries[2].writer, entries[3].writer);
    assert!(entries.is_sorted_by_key(|entry| entry.time));
}
