//! A directory that is opened twice. The second `Store` is a client, as one in another process is.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use pagewake::rusqlite::{self, Connection as Plain};
use pagewake::{Connection, ErrorKind, Key, Role, Store, internals};

use crate::support::{Contents, Place, assert_refused, fill, number, series, text};

const COUNT: &str = "SELECT count(*) FROM t";

fn pair(place: &Place, sql: &str) -> (Store, Store, Connection) {
    let (owner, client) = (place.open(), place.open());
    let db = client.connect().unwrap();
    db.execute_batch(sql).unwrap();
    (owner, client, db)
}

fn is_locked(outcome: rusqlite::Result<()>) -> bool {
    outcome.is_err_and(|error| error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseBusy))
}

#[test]
fn a_client_has_the_whole_api() {
    let place = Place::new();
    let (owner, client, mut db) = pair(&place, &fill(3000));
    client.check().unwrap();
    let txn = db.begin().unwrap();
    txn.set_checkpoint("queue", "17").unwrap();
    let position = txn.commit().unwrap();
    assert_eq!([client.position(), owner.position()], [position; 2]);
    assert_eq!(db.checkpoint("queue").unwrap().unwrap(), b"17");
    assert_eq!(client.counters().commits, owner.counters().commits);

    let taken = client.snapshot().unwrap();
    let status = client.status().unwrap();
    assert_eq!((status.role, status.snapshots[0].0), (Role::Primary, taken));

    let file = place.path("copy.db");
    client.export("main.db", &file).unwrap();
    assert_eq!(
        Contents::of(&Plain::open(&file).unwrap()),
        Contents::of(&db)
    );
    client.import("other.db", &file).unwrap();
    assert_refused(
        client.import("other.db", &file),
        ErrorKind::Config,
        "never overwritten",
    );
    let other = client.connect_to("other.db").unwrap();
    assert_eq!(Contents::of(&other), Contents::of(&db));
    for store in [&owner, &client] {
        assert_refused(store.remove_database("other.db"), ErrorKind::Busy, "in use");
    }
    drop(other);
    client.remove_database("other.db").unwrap();
    assert_eq!(owner.status().unwrap().databases.len(), 1);

    client.close().unwrap();
    assert_refused(
        db.execute_batch("DELETE FROM t"),
        ErrorKind::Closed,
        "closed",
    );
    assert_eq!(number(&owner.connect().unwrap(), COUNT), 3000);
}

#[test]
fn a_held_commit_is_seen_by_its_own_connection_alone() {
    let place = Place::new();
    let (owner, client, mut db) = pair(&place, "CREATE TABLE t (n)");
    let stranger = place.open().connect().unwrap();
    let txn = db.begin().unwrap();
    txn.execute("INSERT INTO t VALUES (1)", []).unwrap();
    let (commit, hold) = txn.start_commit_held().unwrap();
    let txn = db.begin().unwrap();
    txn.execute("INSERT INTO t VALUES (2)", []).unwrap();
    let later = txn.start_commit().unwrap();
    // The stranger does not wait for the log, and reads what that holds.
    assert_eq!([number(&db, COUNT), number(&stranger, COUNT)], [2, 0]);
    assert!(owner.position() < commit.position());

    hold.release();
    assert_eq!(
        futures::executor::block_on(later.clone()).unwrap(),
        later.position()
    );
    commit.wait().unwrap();
    client.barrier().wait().unwrap();
    assert_eq!(number(&stranger, COUNT), 2);
}

#[test]
fn an_error_that_rests_on_a_commit_waits_for_it() {
    let place = Place::new();
    let (owner, _, _) = pair(&place, "CREATE TABLE t (n UNIQUE)");
    let impatient = place.builder().commit_timeout(Duration::from_millis(50));
    let db = impatient.open().unwrap().connect().unwrap();
    let mut own = owner.connect().unwrap();
    let txn = own.begin().unwrap();
    txn.execute("INSERT INTO t VALUES (1)", []).unwrap();
    let (commit, hold) = txn.start_commit_held().unwrap();
    for sql in [
        "INSERT INTO t VALUES (1)",
        "BEGIN; INSERT INTO t VALUES (1)",
    ] {
        assert_refused(
            db.execute_batch(sql),
            ErrorKind::Unavailable,
            "still waiting",
        );
    }
    hold.release();
    commit.wait().unwrap();
    assert_refused(
        db.execute_batch("INSERT INTO t VALUES (1)"),
        ErrorKind::Sql,
        "UNIQUE",
    );
}

#[test]
fn a_client_succeeds_an_owner_that_closes_and_loses_no_pipelined_commit() {
    let place = Place::new();
    let (owner, client, mut db) = pair(&place, "CREATE TABLE t (n)");
    let third = place.open().connect().unwrap();
    let txn = db.begin().unwrap();
    txn.execute("INSERT INTO t VALUES (1)", []).unwrap();
    let commit = txn.start_commit().unwrap();
    owner.close().unwrap();
    commit.wait().unwrap();
    client.barrier().wait().unwrap();
    db.execute_batch("INSERT INTO t VALUES (2)").unwrap();
    third.execute_batch("INSERT INTO t VALUES (3)").unwrap();
    client.close().unwrap();
    assert_eq!(number(&third, COUNT), 3);
    drop(third);
    assert!(!place.path("store/socket").exists());
    assert_eq!(
        number(
            &place.node("other").open().unwrap().connect().unwrap(),
            COUNT
        ),
        3
    );
}

#[test]
fn what_is_in_flight_when_the_owner_dies_gets_an_honest_error() {
    let place = Place::new();
    let (owner, client, mut db) = pair(&place, "CREATE TABLE t (n)");
    let unfinished = place.open().connect().unwrap();
    let txn = db.begin().unwrap();
    txn.execute("INSERT INTO t VALUES (1)", []).unwrap();
    let (commit, hold) = txn.start_commit_held().unwrap();
    unfinished
        .execute_batch("BEGIN; INSERT INTO t VALUES (2)")
        .unwrap();
    internals::crash(&owner);
    hold.release();

    assert_refused(
        unfinished.execute_batch("COMMIT"),
        ErrorKind::Unavailable,
        "Nothing was changed",
    );
    assert_refused(commit.wait(), ErrorKind::OutcomeUnknown, "may or may not");
    assert_refused(
        client.barrier().wait(),
        ErrorKind::OutcomeUnknown,
        "may or may not",
    );
    // The connection must not go on as if its commit stood.
    let next = "INSERT INTO t VALUES (3)";
    assert_refused(
        db.execute_batch(next),
        ErrorKind::OutcomeUnknown,
        "may or may not",
    );
    db.execute_batch(next).unwrap();
    assert_eq!(text(&unfinished, "SELECT group_concat(n) FROM t"), "3");
}

#[test]
fn a_writer_that_is_paused_blocks_writers_but_no_reader_nor_the_closing() {
    for mode in ["DELETE", "WAL"] {
        let place = Place::new();
        let schema = format!("PRAGMA journal_mode = {mode}; CREATE TABLE t (n)");
        let (owner, client, paused) = pair(&place, &schema);
        let others = [&owner, &client].map(|store| store.connect().unwrap());
        paused
            .execute_batch("BEGIN; INSERT INTO t VALUES (1)")
            .unwrap();
        for db in &others {
            db.busy_timeout(Duration::from_millis(20)).unwrap();
            assert!(is_locked(db.execute_batch("INSERT INTO t VALUES (2)")));
            assert_eq!(number(db, COUNT), 0);
        }
        owner.close().unwrap();
        others[1].execute_batch("INSERT INTO t VALUES (2)").unwrap();
        assert!(paused.execute_batch("COMMIT").is_err());
        assert_eq!(number(&paused, "SELECT sum(n) FROM t"), 2);
    }
}

#[test]
fn a_reader_keeps_its_version_and_cannot_write_on_it() {
    for mode in ["DELETE", "WAL"] {
        let place = Place::new();
        let schema = format!("PRAGMA journal_mode = {mode}; {}", fill(2000));
        let (owner, client, writer) = pair(&place, &schema);
        let reader = client.connect().unwrap();
        reader
            .execute_batch("BEGIN; SELECT * FROM t LIMIT 1")
            .unwrap();
        writer
            .execute_batch("DELETE FROM t WHERE id > 10; VACUUM")
            .unwrap();
        owner.snapshot().unwrap();
        assert_eq!(
            number(&reader, "SELECT sum(length(body)) FROM t"),
            1_000_000
        );
        assert!(is_locked(reader.execute_batch("DELETE FROM t")));
        reader.execute_batch("ROLLBACK").unwrap();
        assert_eq!(number(&reader, COUNT), 10);
    }
}

/// Enough frames for several regions of the index, and then for checkpoints.
#[test]
fn a_client_commits_through_the_wal_that_the_owner_is_reading() {
    let place = Place::new();
    let schema = format!(
        "PRAGMA page_size = 512; PRAGMA journal_mode = WAL; {}",
        fill(10)
    );
    let (owner, _client, db) = pair(&place, &schema);
    let own = owner.connect().unwrap();
    own.execute_batch("BEGIN; SELECT * FROM t").unwrap();
    let grow = format!(
        "INSERT INTO t (body) SELECT printf('%0500d', n) FROM {}",
        series(3000)
    );
    for _ in 0..3 {
        db.execute_batch(&grow).unwrap();
    }
    assert_eq!(number(&own, COUNT), 10);
    own.execute_batch("COMMIT").unwrap();
    assert_eq!(Contents::of(&own), Contents::of(&db));
    db.execute_batch("DELETE FROM t WHERE id % 100 = 0")
        .unwrap();
    let frames = |row: &rusqlite::Row<'_>| row.get::<_, i64>(1);
    assert_eq!(
        own.query_row("PRAGMA wal_checkpoint", [], frames).unwrap(),
        0
    );
    db.execute_batch("DELETE FROM t WHERE id % 100 = 1")
        .unwrap();
    assert_eq!(Contents::of(&own), Contents::of(&db));

    assert!(db.execute_batch("PRAGMA journal_mode = DELETE").is_err());
    drop(own);
    assert_eq!(text(&db, "PRAGMA journal_mode = DELETE"), "delete");
    assert_eq!(
        text(&owner.connect().unwrap(), "PRAGMA journal_mode"),
        "delete"
    );
    place.assert_everywhere(&owner, &Contents::of(&db));
}

#[test]
fn a_large_commit_is_whole_or_absent_at_every_position() {
    for page_size in [1024, 16_384] {
        let place = Place::new();
        let schema = format!("PRAGMA page_size = {page_size}; {}", fill(12_000));
        let (owner, _client, db) = pair(&place, &schema);
        let (before, start) = (Contents::of(&db), owner.position());
        db.execute_batch("UPDATE t SET body = body || printf('%0300d', id)")
            .unwrap();
        let end = owner.position();
        assert!(end.get() > start.get() + 2);
        for last in start.get() + 1..=end.get() {
            let (other, _owner) = place.cut_at(pagewake::Position::new(last));
            let found = other.open().connect().unwrap();
            let expected = if last == end.get() {
                &Contents::of(&db)
            } else {
                &before
            };
            assert_eq!(&Contents::of(&found), expected, "at {last}");
            found.busy_timeout(Duration::ZERO).unwrap();
            found.execute_batch("DELETE FROM t WHERE id = 1").unwrap();
        }
    }
}

#[test]
fn attached_databases_are_read_and_written_as_one() {
    let place = Place::new();
    let attach = "ATTACH 'other.db' AS o;";
    let schema = "CREATE TABLE t AS SELECT 0 AS n; CREATE TABLE o.u AS SELECT 0 AS n";
    let (owner, client, _) = pair(&place, &[attach, schema].concat());
    std::thread::scope(|scope| {
        for store in [&owner, &client, &client, &client] {
            scope.spawn(move || {
                let db = store.connect().unwrap();
                db.execute_batch(attach).unwrap();
                for _ in 0..25 {
                    db.execute_batch(
                        "BEGIN IMMEDIATE; UPDATE t SET n = n + 1; UPDATE u SET n = n - 1; COMMIT",
                    )
                    .unwrap();
                    assert_eq!(number(&db, "SELECT t.n + u.n FROM t, u"), 0);
                }
            });
        }
    });
    assert_eq!(number(&client.connect().unwrap(), "SELECT n FROM t"), 100);
}

#[test]
fn a_client_must_agree_on_the_key_and_the_settings() {
    let (place, key) = (Place::new(), Key::generate());
    let right = place.builder().key(key.clone());
    let _owner = right.clone().open().unwrap();
    for (builder, words) in [
        (place.builder(), "no key was given"),
        (place.builder().key(Key::generate()), "wrong key"),
        (right.clone().log(place.url("other")), "another log"),
        (right.clone().snapshots(place.url("shelf")), "snapshots"),
        (right.clone().lease(Duration::from_secs(9)), "another lease"),
    ] {
        assert_refused(builder.open(), ErrorKind::Config, words);
    }
    let new = Key::generate();
    right.clone().rekey(&new).unwrap();
    right.key(new).open().unwrap().check().unwrap();
}

#[test]
fn a_path_may_be_longer_than_a_sockets_address() {
    let place = Place::new();
    let builder = Store::builder(place.path(&"long/".repeat(60)));
    let (owner, client) = (builder.clone().open().unwrap(), builder.open().unwrap());
    client.connect().unwrap().execute_batch(&fill(3)).unwrap();
    assert_eq!(number(&owner.connect().unwrap(), COUNT), 3);
}

#[test]
fn an_owner_of_another_version_is_named() {
    let place = Place::new();
    fs::create_dir(place.path("store")).unwrap();
    let listener = UnixListener::bind(place.path("store/socket")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| listener.accept().unwrap().0.write_all(b"pagewake\xff\x00"));
        assert_refused(
            place.builder().open(),
            ErrorKind::Config,
            "speaks protocol 255",
        );
    });
}

#[test]
fn a_message_that_is_too_long_or_makes_no_sense_ends_only_its_session() {
    let place = Place::new();
    let (_owner, _client, db) = pair(&place, &fill(3));
    for message in [&[0xff; 8][..], b"\x02\0\0\0\0\0\0\0{}"] {
        let mut stream = UnixStream::connect(place.path("store/socket")).unwrap();
        stream.write_all(message).unwrap();
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).unwrap();
        assert_eq!(answer.len(), "pagewake".len() + 2);
    }
    db.execute_batch("DELETE FROM t").unwrap();
}
