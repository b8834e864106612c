//! SQLite's own features, and the cases in which systems like this one have failed.

use std::thread;

use pagewake::rusqlite::backup::Backup;
use pagewake::{Cache, Position, Store, internals};

use crate::support::{Contents, Place, Twin, fill, number, series, text};

#[test]
fn an_index_built_without_syncs_is_whole_or_absent_wherever_the_log_is_cut() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.small().open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch("PRAGMA synchronous = OFF; PRAGMA cache_size = 2")
        .unwrap();
    twin.run(&db, &fill(300));
    let (first, before) = (store.position().get(), twin.contents());
    twin.run(&db, "CREATE INDEX by_body ON t (body DESC)");
    let last = store.position().get();

    for position in first..=last {
        let (_place, recovered) = place.cut_at(Position::new(position));
        let expected = if position == last {
            twin.contents()
        } else {
            before.clone()
        };
        assert_eq!(
            Contents::of(&recovered.connect().unwrap()),
            expected,
            "at {position}"
        );
    }
}

#[test]
fn a_thousand_inserts_into_fts5_survive_reopening_on_the_way() {
    let (place, twin) = (Place::new(), Twin::new());
    let mut store = place.open();
    twin.run(
        &store.connect().unwrap(),
        "CREATE VIRTUAL TABLE notes USING fts5 (body)",
    );
    for round in 0..4 {
        let db = store.connect().unwrap();
        for n in 0..250 {
            twin.run(
                &db,
                &format!("INSERT INTO notes VALUES ('note {n} of round{round}')"),
            );
        }
        store = match round % 2 {
            0 => place.lose_machine(&store),
            _ => store.close().map(|()| place.open()).unwrap(),
        };
    }
    assert_eq!(
        number(
            &store.connect().unwrap(),
            "SELECT count(*) FROM notes('round2')"
        ),
        250
    );
    place.assert_everywhere(&store, &twin.contents());
}

#[test]
fn every_page_size_up_and_down_under_a_standby() {
    let (place, twin) = (Place::new(), Twin::new());
    let store = place.small().open().unwrap();
    let db = store.connect().unwrap();
    twin.run(&db, &fill(300));
    let standby = place.standby();
    let reader = standby.connect().unwrap();
    for bytes in (0..8).chain((0..7).rev()).map(|shift| 512 << shift) {
        db.execute_batch(&format!("PRAGMA page_size = {bytes}; VACUUM"))
            .unwrap();
        twin.run(&db, &format!("INSERT INTO t VALUES (NULL, {bytes})"));
        internals::catch_up(&standby).unwrap();
        assert_eq!(Contents::of(&reader), twin.contents());
        assert_eq!(number(&reader, "PRAGMA page_size"), bytes);
    }
    drop((reader, standby));
    place.assert_everywhere(&store, &twin.contents());
}

#[test]
fn spilled_transactions_that_fail_or_roll_back_leave_nothing() {
    for mode in ["DELETE", "TRUNCATE", "PERSIST", "MEMORY", "WAL"] {
        let (place, twin) = (Place::new(), Twin::new());
        let store = place.small().open().unwrap();
        let db = store.connect().unwrap();
        db.execute_batch(&format!(
            "PRAGMA journal_mode = {mode}; PRAGMA cache_size = 2"
        ))
        .unwrap();
        twin.run(
            &db,
            &fill(500).replace("body TEXT", "body TEXT CHECK (body <> 'bad')"),
        );

        let failing = db.execute("UPDATE t SET body = iif(id = 500, 'bad', body || body)", []);
        assert!(failing.unwrap_err().to_string().contains("CHECK"));
        twin.run(&db, "BEGIN; DELETE FROM t WHERE id < 9; SAVEPOINT s; UPDATE t SET body = body || body; ROLLBACK TO s; COMMIT");

        place.assert_everywhere(&store, &twin.contents());
    }
}

#[test]
fn a_standbys_transaction_keeps_its_view_while_commits_and_snapshots_go_by() {
    for pragma in [
        "journal_mode = DELETE",
        "journal_mode = WAL",
        "locking_mode = EXCLUSIVE",
    ] {
        let place = Place::new();
        let store = place.small().open().unwrap();
        let db = store.connect().unwrap();
        db.execute_batch(&format!("PRAGMA {pragma}; {}", fill(4000)))
            .unwrap();
        let standby = place.standby();
        let reader = standby.connect().unwrap();
        reader
            .execute_batch("PRAGMA cache_size = 2; PRAGMA temp_store = FILE")
            .unwrap();
        let mut scan = reader.prepare("SELECT length(body) FROM t").unwrap();
        let mut lengths = scan.query_map([], |row| row.get::<_, i64>(0)).unwrap();
        assert_eq!(lengths.next().unwrap().unwrap(), 500);

        for _ in 0..3 {
            db.execute("UPDATE t SET body = body || 'x'", []).unwrap();
            store.snapshot().unwrap();
        }
        internals::catch_up(&standby).unwrap();

        assert_eq!(lengths.map(Result::unwrap).sum::<i64>(), 500 * 3999);
        let sorted =
            "SELECT sum(length(body)) FROM (SELECT body FROM t ORDER BY body DESC LIMIT 3000)";
        assert_eq!(number(&reader, sorted), 503 * 3000);
    }
}

#[test]
fn threads_move_money_without_making_any() {
    for mode in ["DELETE", "WAL"] {
        let place = Place::new();
        let store = place.small().open().unwrap();
        let accounts = format!(
            "PRAGMA journal_mode = {mode}; CREATE TABLE a AS SELECT n AS id, 100 AS balance, 0 AS moves FROM {}",
            series(8)
        );
        store.connect().unwrap().execute_batch(&accounts).unwrap();
        thread::scope(|scope| {
            for from in 1..=6 {
                let mut db = store.connect().unwrap();
                scope.spawn(move || {
                    for turn in 0..100 {
                        let txn = db.begin().unwrap();
                        txn.execute(
                            "UPDATE a SET balance = balance - 1, moves = moves + 1 WHERE id = ?1",
                            [from],
                        )
                        .unwrap();
                        txn.execute(
                            "UPDATE a SET balance = balance + 1 WHERE id = ?1",
                            [turn % 8 + 1],
                        )
                        .unwrap();
                        txn.commit().unwrap();
                        assert_eq!(number(&db, "SELECT sum(balance) FROM a"), 800);
                    }
                });
            }
        });
        let db = place.lose_machine(&store).connect().unwrap();
        assert_eq!(
            text(&db, "SELECT sum(balance) || ' ' || sum(moves) FROM a"),
            "800 600"
        );
    }
}

#[test]
fn the_backup_api_copies_in_and_out() {
    let (place, twin, mut copy) = (Place::new(), Twin::new(), Twin::new());
    twin.0.execute_batch(&fill(2000)).unwrap();
    let store = place.small().open().unwrap();
    let mut db = store.connect().unwrap();

    Backup::new(&twin.0, &mut db)
        .unwrap()
        .run_to_completion(40, Default::default(), None)
        .unwrap();
    Backup::new(&db, &mut copy.0).unwrap().step(-1).unwrap();

    assert_eq!(copy.contents(), twin.contents());
    place.assert_everywhere(&store, &twin.contents());
}

#[test]
fn stores_that_share_a_cache_keep_their_pages_apart() {
    let (place, cache) = (Place::new(), Cache::new(1 << 20));
    let open = |n: i64| {
        Store::builder(place.path(&n.to_string()))
            .cache(cache.clone())
            .open()
            .unwrap()
    };
    for n in 0..12 {
        open(n)
            .connect()
            .unwrap()
            .execute_batch(&format!("CREATE TABLE t AS SELECT {n} AS n"))
            .unwrap();
    }
    let stores: Vec<_> = (0..12).map(open).collect();
    for (n, store) in (0..).zip(&stores).cycle().take(24) {
        assert_eq!(number(&store.connect().unwrap(), "SELECT n FROM t"), n);
    }
}
