//! Nodes that start with an empty directory, and read their snapshot in place.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use pagewake::internals::{self, Tuning};
use pagewake::{ErrorKind, Store};

use crate::support::{
    Contents, Paused, Place, SMALL, Twin, assert_refused, files_in, fill, number, series, text,
};

const DATA_BYTES: u64 = 2 << 20;
const SECOND: Duration = Duration::from_secs(1);

/// A store whose machine has been lost, with a snapshot and a tail that touches pages all over.
fn lost(journal_mode: &str) -> (Place, Twin) {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.small().retain(Duration::ZERO).open().unwrap();
    let db = store.connect().unwrap();
    let pragmas = format!("PRAGMA journal_mode = {journal_mode}; PRAGMA wal_autocheckpoint = 50");
    db.execute_batch(&pragmas).unwrap();
    twin.run(&db, &fill(4000));
    store.snapshot().unwrap();
    for turn in 0..30 {
        let change = format!("substr(body, {turn}) || 'turn {turn}'");
        twin.run(
            &db,
            &format!("UPDATE t SET body = {change} WHERE id % 211 = {turn} % 7"),
        );
    }
    twin.run(&db, "DELETE FROM t WHERE id BETWEEN 3000 AND 3500");
    internals::crash(&store);
    place.lose_directory();
    (place, twin)
}

fn open_paused(place: &Place) -> (Store, Arc<Paused>) {
    let (builder, paused) = Paused::beneath(place.small());
    (builder.open().unwrap(), paused)
}

fn unfetched(store: &Store) -> u64 {
    store.status().unwrap().unfetched_bytes
}

fn without_packs<T>(place: &Place, work: impl FnOnce() -> T) -> T {
    let (packs, aside) = (place.path("log/snapshots/files"), place.path("aside"));
    fs::rename(&packs, &aside).unwrap();
    let outcome = work();
    fs::rename(aside, packs).unwrap();
    outcome
}

#[test]
fn a_cold_primary_reads_and_commits_first_and_fetches_the_rest_later() {
    for mode in ["DELETE", "WAL", "PERSIST"] {
        let (place, twin) = lost(mode);
        let (store, paused) = open_paused(&place);
        let db = store.connect().unwrap();
        // The second takes free pages, which SQLite overwrites without reading them.
        twin.run(&db, "UPDATE t SET body = 'changed' WHERE id = 2000");
        twin.run(
            &db,
            "INSERT INTO t SELECT id + 5000, body FROM t WHERE id < 300",
        );
        assert_eq!(Contents::of(&db), twin.contents());
        assert!(unfetched(&store) >= DATA_BYTES);

        paused.run_after(Duration::ZERO);
        assert_eq!(unfetched(&store), 0);
        store.close().unwrap();
        let store = place.small().open().unwrap();
        let found = without_packs(&place, || Contents::of(&store.connect().unwrap()));
        assert_eq!(found, twin.contents());
        assert_eq!(files_in(&place.path("log/snapshots/pins")).len(), 0);
        place.builder().verify().unwrap();
    }
}

#[test]
fn a_page_that_cannot_be_fetched_is_an_error_until_it_can() {
    let (place, twin) = lost("DELETE");
    let (store, paused) = open_paused(&place);
    let db = store.connect().unwrap();
    store.snapshot().and(store.snapshot()).unwrap();
    let sum = "SELECT sum(length(body)) FROM t";
    without_packs(&place, || {
        let read = db.query_row(sum, [], |row| row.get::<_, i64>(0));
        assert_refused(read, ErrorKind::Damaged, ".pack is missing");
        paused.run_after(SECOND);
        store.check().unwrap();
    });
    assert!(unfetched(&store) > 0);
    assert_eq!(number(&db, sum), number(&twin.0, sum));
    paused.run_after(60 * SECOND);
    assert_eq!(unfetched(&store), 0);
}

#[test]
fn a_partial_directory_goes_on_from_where_it_was_killed() {
    for snapshots in [0, 2] {
        let (place, twin) = lost("WAL");
        let (store, paused) = open_paused(&place);
        twin.run(
            &store.connect().unwrap(),
            "UPDATE t SET body = 'new' WHERE id % 500 = 0",
        );
        (0..snapshots).for_each(|_| _ = store.snapshot().unwrap());
        while unfetched(&store) > DATA_BYTES * 3 / 4 {
            assert!(paused.step());
        }
        let left = unfetched(&store);
        internals::crash(&store);
        place.builder().verify().unwrap();

        let (store, paused) = open_paused(&place);
        assert!((1..=left).contains(&unfetched(&store)));
        assert_eq!(Contents::of(&store.connect().unwrap()), twin.contents());
        paused.run_after(Duration::ZERO);
        assert_eq!(unfetched(&store), 0);
        assert!(place.builder().verify().unwrap().page_directory);
    }
}

#[test]
fn a_standby_without_a_pin_turns_to_a_newer_snapshot_when_its_own_is_swept() {
    let (place, twin) = lost("DELETE");
    let store = place.small().open().unwrap();
    let (builder, _never_pins) = Paused::beneath(internals::tune(place.node("standby"), SMALL));
    let standby = builder.open_standby().unwrap();
    let first_pack = files_in(&place.path("log/snapshots/files")).remove(0);
    let db = store.connect().unwrap();
    for turn in 0..3 {
        twin.run(
            &db,
            &format!("UPDATE t SET body = body || {turn} WHERE id < 2000"),
        );
        crate::support::wait_until(|| unfetched(&store) == 0);
        store.snapshot().unwrap();
        internals::catch_up(&standby).unwrap();
    }
    assert!(!first_pack.exists());
    store.close().unwrap();
    let store = standby.promote().unwrap();
    assert!(unfetched(&store) > 0);
    assert_eq!(Contents::of(&store.connect().unwrap()), twin.contents());
}

#[test]
fn the_past_is_read_in_place_for_as_long_as_its_pin_is_renewed() {
    let (place, twin) = lost("DELETE");
    let (store, primary) = open_paused(&place);
    primary.run_after(Duration::ZERO);
    let (builder, reader) = Paused::beneath(place.small());
    let past = builder.open_at(store.position()).unwrap();
    let first_pack = files_in(&place.path("log/snapshots/files")).remove(0);
    let rewrite = |minutes: u32| {
        primary.run_after(minutes * 60 * SECOND);
        let db = store.connect().unwrap();
        db.execute_batch("UPDATE t SET body = hex(randomblob(20)); VACUUM")
            .unwrap();
        store.snapshot().and(store.snapshot()).unwrap();
    };
    for _ in 0..3 {
        reader.run_after(40 * 60 * SECOND);
        rewrite(40);
    }
    assert!(store.status().unwrap().horizon > past.position());
    assert_eq!(Contents::of(&past.connect().unwrap()), twin.contents());
    assert!(past.status().unwrap().unfetched_bytes >= DATA_BYTES);

    rewrite(61);
    assert!(!first_pack.exists());
}

#[test]
fn a_tail_that_has_aged_gets_a_snapshot() {
    let place = Place::new();
    let (builder, paused) = Paused::beneath(place.tuned(Tuning::default()).0);
    let store = builder.open().unwrap();
    let snapshots = || store.status().unwrap().snapshots.len();
    store.connect().unwrap().execute_batch(&fill(4000)).unwrap();
    paused.run_after(290 * SECOND);
    assert_eq!(snapshots(), 0);
    paused.run_after(20 * SECOND);
    assert_eq!(snapshots(), 1);
    store
        .connect()
        .unwrap()
        .execute_batch("DELETE FROM t WHERE id = 1")
        .unwrap();
    paused.run_after(3600 * SECOND);
    assert_eq!(snapshots(), 1);
}

#[test]
fn snapshots_are_compressed_and_their_packs_stay_few() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.small().retain(Duration::ZERO).open().unwrap();
    let db = store.connect().unwrap();
    twin.run(
        &db,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, name, email, price)",
    );
    for _ in 0..40 {
        let row = "NULL, 'Customer ' || n, printf('user%d@example.com', n * 7919), n * 0.25";
        twin.run(
            &db,
            &format!("INSERT INTO t SELECT {row} FROM {}", series(1000)),
        );
        store.snapshot().unwrap();
        assert!(files_in(&place.path("log/snapshots/files")).len() <= 14);
    }
    let status = store.status().unwrap();
    assert!(
        status.snapshot_bytes * 2 < status.databases[0].1,
        "{status:?}"
    );
    place.assert_everywhere(&store, &twin.contents());
}

#[test]
fn a_block_that_was_cut_off_does_not_come_back_from_an_older_pack() {
    let place = Place::new();
    let store = place.small().open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch(&format!("PRAGMA auto_vacuum = FULL; {}", fill(4000)))
        .unwrap();
    for change in [
        "DELETE FROM t WHERE id > 3500",
        // Its pages are zeros, which a record leaves out.
        "PRAGMA auto_vacuum = INCREMENTAL; BEGIN; INSERT INTO t VALUES (0, zeroblob(200000));
         DELETE FROM t WHERE id = 0; COMMIT",
        "SELECT 1",
    ] {
        store.snapshot().unwrap();
        db.execute_batch(&format!("PRAGMA secure_delete = ON; {change}"))
            .unwrap();
    }
    assert_eq!(text(&db, "PRAGMA integrity_check"), "ok");
    assert_eq!(place.builder().verify().unwrap().snapshots, 3);
}

fn flip_a_bit_in_the_middle(pack: &std::path::Path) {
    let mut bytes = fs::read(pack).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(pack, bytes).unwrap();
}

fn largest_pack(place: &Place) -> std::path::PathBuf {
    let packs = files_in(&place.path("log/snapshots/files")).into_iter();
    (packs.max_by_key(|pack| pack.metadata().unwrap().len())).unwrap()
}

#[test]
fn a_commit_that_shortens_its_file_to_an_unfetched_block_succeeds() {
    let place = Place::new();
    let store = place.small().retain(Duration::ZERO).open().unwrap();
    let schema = "PRAGMA page_size = 1024; PRAGMA auto_vacuum = INCREMENTAL;
        CREATE TABLE k (n); CREATE TABLE t AS SELECT randomblob(2000000) AS body;
        CREATE TABLE gone AS SELECT randomblob(900000); DROP TABLE gone";
    store.connect().unwrap().execute_batch(schema).unwrap();
    store.snapshot().and(store.snapshot()).unwrap();
    store.close().unwrap();
    place.lose_directory();

    let (store, _never_fills) = open_paused(&place);
    let db = store.connect().unwrap();
    // With another database, SQLite uses a journal, and truncates after deleting it.
    db.execute_batch("ATTACH 'other.db' AS o; CREATE TABLE o.q (n)")
        .unwrap();
    db.execute_batch("BEGIN; INSERT INTO k VALUES (1)").unwrap();
    let mut vacuum = db.prepare("PRAGMA incremental_vacuum(501)").unwrap();
    vacuum.query_map([], |_| Ok(())).unwrap().for_each(drop);
    without_packs(&place, || db.execute_batch("COMMIT").unwrap());
    let pages = number(&db, "PRAGMA page_count") as u64;
    let file = place.path("exported.db");
    store.export("main.db", &file).unwrap();
    assert!(
        file.metadata().unwrap().len() > pages * 1024,
        "the block was at hand"
    );
    assert_eq!(number(&db, "SELECT count(*) FROM k"), 1);
    db.execute_batch("INSERT INTO k VALUES (zeroblob(600000))")
        .unwrap();
    assert_eq!(text(&db, "PRAGMA integrity_check"), "ok");
    place.builder().verify().unwrap();
}

#[test]
fn an_outdated_directory_stays_for_salvage_until_its_successor_is_whole() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.small().open().unwrap();
    twin.run(&store.connect().unwrap(), &fill(4000));
    store.snapshot().and(store.close()).unwrap();
    let other = internals::tune(place.node("other"), SMALL).open().unwrap();
    crate::support::wait_until(|| unfetched(&other) == 0);
    for id in 1..=4 {
        let change = format!("DELETE FROM t WHERE id = {id}");
        twin.run(&other.connect().unwrap(), &change);
        other.snapshot().unwrap();
    }
    other.close().unwrap();
    let directories = || fs::read_dir(place.path("store/pages")).unwrap().count();
    let pack = largest_pack(&place);

    for _ in 0..2 {
        open_paused(&place).0.close().unwrap();
        assert_eq!(directories(), 2);
    }
    flip_a_bit_in_the_middle(&pack);
    let saved = || Store::builder(place.path("saved"));
    place.builder().salvage(saved()).unwrap();
    assert_eq!(
        Contents::of(&saved().open().unwrap().connect().unwrap()),
        twin.contents()
    );

    flip_a_bit_in_the_middle(&pack);
    let (_store, paused) = open_paused(&place);
    paused.run_after(Duration::ZERO);
    assert_eq!(directories(), 1);
}

#[test]
fn a_damaged_frame_fails_only_the_reads_that_need_it() {
    let place = Place::new();
    let store = place
        .tuned(Tuning::default())
        .0
        .retain(Duration::ZERO)
        .open()
        .unwrap();
    let tables = "CREATE TABLE a AS SELECT randomblob(400000) AS body;
        CREATE TABLE b AS SELECT randomblob(2000000) AS body";
    store.connect().unwrap().execute_batch(tables).unwrap();
    store.snapshot().and(store.snapshot()).unwrap();
    place
        .small()
        .branch(Store::builder(place.path("trial")), None)
        .unwrap();
    let mut bytes = fs::read(largest_pack(&place)).unwrap();
    bytes[500_000] ^= 1;
    fs::write(largest_pack(&place), bytes).unwrap();

    // Unlike its parent, a branch has no log from which to rebuild the frame.
    let trial = internals::tune(Store::builder(place.path("trial")), SMALL);
    let reader = trial.open_at(pagewake::Position::new(1)).unwrap();
    let db = reader.connect().unwrap();
    assert_eq!(number(&db, "SELECT length(hex(body)) FROM a"), 800_000);
    let read = db.query_row("SELECT hex(body) FROM b", [], |_| Ok(()));
    assert_refused(read, ErrorKind::Damaged, "fails its check");
}

#[test]
fn closing_leaves_nothing_of_the_filling_behind() {
    let (place, _) = lost("DELETE");
    open_paused(&place).0.close().unwrap();
    for pause in 0..20 {
        let store = place.small().open().unwrap();
        std::thread::sleep(Duration::from_millis(pause));
        store.close().unwrap();
        let scratch = fs::read_dir(place.path("store/scratch"));
        assert_eq!(scratch.map_or(0, Iterator::count), 0);
    }
}
