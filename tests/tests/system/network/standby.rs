//! What a standby reads, and what it takes over, whatever SQLite does on the primary.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use pagewake::rusqlite;
use pagewake_tests::compare::sqlite3;

use super::failover::{HOUR, PATIENCE};
use super::place::{Place, scenarios, text};
use super::session;

scenarios! {
    everywhere: [a_record_above_the_message_limit],
    nats: [
        whole_commits_in_every_journal_mode,
        page_sizes_change_under_a_standby,
        past_one_gibibyte_and_back,
    ],
}

fn whole_commits_in_every_journal_mode(place: &Place) {
    const SPREAD: &str = "SELECT max(round) - min(round) FROM t";
    let store = place.node("first").open().unwrap();
    let db = store.connect().unwrap();
    // Each update spills from the cache, and takes more than one message.
    db.execute_batch(
        "PRAGMA cache_size = 2; CREATE TABLE t (round, padding);
         WITH n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 600) INSERT INTO t SELECT 0, NULL FROM n",
    )
    .unwrap();
    let standby = place.node("second").open_standby().unwrap();
    let (kept, pinned) = (standby.connect().unwrap(), standby.connect().unwrap());
    pinned.execute_batch("BEGIN").unwrap();
    assert_eq!(text(&pinned, "SELECT max(round) FROM t"), "0");
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let reader = standby.connect().unwrap();
            while !is_done.load(Ordering::Relaxed) && standby.check().is_ok() {
                assert_eq!(text(&reader, SPREAD), "0");
            }
        });
        // Ends the reader even if an assertion fails.
        let _done = SetOnDrop(&is_done);
        let modes = ["DELETE", "TRUNCATE", "PERSIST", "MEMORY", "WAL", "OFF"];
        for (round, mode) in (1..).zip(modes) {
            db.execute_batch(&format!(
                "PRAGMA journal_mode = {mode}; UPDATE t SET round = {round}, padding = randomblob(8000)"
            ))
            .unwrap();
            standby.wait_for(store.position(), PATIENCE).unwrap();
            assert_eq!(
                text(&kept, "SELECT min(round) FROM t"),
                round.to_string(),
                "{mode}"
            );
        }
    });
    assert_eq!(
        text(&pinned, "SELECT max(round) || count(padding) FROM t"),
        "00"
    );
    let refusal = kept.execute("DELETE FROM t", []).unwrap_err();
    assert_eq!(
        refusal.sqlite_error_code(),
        Some(rusqlite::ErrorCode::ReadOnly)
    );
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn page_sizes_change_under_a_standby(place: &Place) {
    const CONTENTS: &str = "SELECT group_concat(v, '' ORDER BY v) FROM t";
    let store = place.node("first").open().unwrap();
    let (db, plain) = (
        store.connect().unwrap(),
        rusqlite::Connection::open_in_memory().unwrap(),
    );
    let on_both = |sql: &str| {
        db.execute_batch(sql)
            .and_then(|()| plain.execute_batch(sql))
            .unwrap();
        plain
            .query_row(CONTENTS, [], |row| row.get::<_, String>(0))
            .unwrap()
    };
    let mut expected =
        on_both("CREATE TABLE t (v); CREATE INDEX by_v ON t (v); INSERT INTO t VALUES ('')");
    let standby = place.node("second").open_standby().unwrap();
    let kept = standby.connect().unwrap();
    for size in [512, 1024, 2048, 8192, 16384, 32768, 65536, 4096, 65536, 512] {
        expected = on_both(&format!(
            "PRAGMA page_size = {size}; VACUUM; INSERT INTO t VALUES (printf('%*d', 9000, {size}))"
        ));
        standby.wait_for(store.position(), PATIENCE).unwrap();
        assert!(text(&kept, CONTENTS) == expected, "{size}");
        assert_eq!(
            text(&kept, "SELECT * FROM pragma_page_size"),
            size.to_string()
        );
        assert_eq!(text(&kept, "SELECT * FROM pragma_integrity_check"), "ok");
    }
    drop(db);
    store.close().unwrap();
    let second = standby.promote().unwrap();
    assert!(text(&second.connect().unwrap(), CONTENTS) == expected);
    place.assert_restores(CONTENTS, &expected);
}

/// Without a journal the transaction is one record, which has to travel in parts.
fn a_record_above_the_message_limit(place: &Place) {
    const DIGEST: &str =
        "SELECT length(b) || hex(substr(b, 4200000, 8)) || hex(substr(b, -8)) FROM t";
    let store = place.node("first").lease(HOUR).open().unwrap();
    let standby = place.node("second").open_standby().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch(
        "PRAGMA journal_mode = OFF; CREATE TABLE t AS SELECT randomblob(9000000) AS b",
    )
    .unwrap();
    let expected = text(&db, DIGEST);
    let largest = place
        .node("cold")
        .entries()
        .unwrap()
        .map(|entry| entry.unwrap().bytes)
        .max();
    assert!(largest > Some(9_000_000));
    standby.wait_for(store.position(), PATIENCE).unwrap();
    assert_eq!(text(&standby.connect().unwrap(), DIGEST), expected);
    // Its table file is above the size of one part of an upload.
    store.snapshot().unwrap();
    place.assert_restores(DIGEST, &expected);
}

/// One transaction of 1.1 GB, mostly zeros so that the log stays small.
fn past_one_gibibyte_and_back(place: &Place) {
    const DIGEST: &str = "SELECT count(*), sum(id), sum(length(zeros)), sum(tail = id) FROM t";
    const GROWN: &str = "1100|605550|1100000000|1100";
    const MEMORY_BYTES: u64 = 500 << 20;
    let (url, small) = (place.url(), ["--cache", "16MiB"]);
    let (first, mut to_first) = session::start(place, "first", &url, &small);
    to_first
        .ask("CREATE TABLE t (id INTEGER PRIMARY KEY, tail, zeros); SELECT 1")
        .unwrap();
    let grow = "WITH n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 1100)
        INSERT INTO t SELECT i, i, zeroblob(1000000) FROM n; SELECT 1";
    to_first.ask(grow).unwrap();
    assert!(first.peak_bytes() < MEMORY_BYTES, "{}", first.peak_bytes());
    drop(first);
    std::fs::remove_dir_all(place.path("first")).unwrap();

    let second = place
        .node("second")
        .open_standby()
        .unwrap()
        .promote()
        .unwrap();
    let file = place.path("large.db");
    assert!(second.export("main.db", &file).unwrap() > 1 << 30);
    assert_eq!(
        sqlite3(&file, &format!("PRAGMA integrity_check; {DIGEST}")),
        format!("ok\n{GROWN}\n")
    );
    std::fs::remove_file(&file).unwrap();
    let db = second.connect().unwrap();
    db.execute_batch("CREATE TABLE kept AS SELECT * FROM t WHERE id > 1098; DROP TABLE t; ALTER TABLE kept RENAME TO t; VACUUM").unwrap();
    let rows = "SELECT group_concat(tail || ':' || length(zeros)) FROM t";
    assert!(second.export("main.db", &file).unwrap() < 3 << 20);
    assert_eq!(
        sqlite3(&file, &format!("PRAGMA integrity_check; {rows}")),
        "ok\n1099:1000000,1100:1000000\n"
    );
}
