//! What a tap promises: after a run that succeeds, the copy is what the source was at one moment.

use std::fs;
use std::sync::{Arc, Mutex};

use pagewake::Store;
use pagewake::rusqlite::Connection;
use pagewake_etl::{Event, Job, RunOptions, Stop};
use pagewake_tests::compare::sqlite3;
use pagewake_tests::databases::{Database, Engine};
use pagewake_tests::network::{eventually, signal};

use super::{Site, on_each_engine, on_each_engine_and_mysql};
use crate::command::converse;

pub const CURSOR: &[&str] = &["--cursor", "at"];

on_each_engine_and_mysql!(
    a_cursor_misses_nothing,
    a_cursor_reads_only_the_ranges_that_changed,
    parents_and_children_are_of_one_moment,
    a_resumed_copy_is_of_one_moment,
);
on_each_engine!(
    a_cursor_doubles_no_row_of_a_table_without_a_key,
    a_poll_that_finds_nothing_logs_nothing
);

fn a_cursor_misses_nothing(engine: Engine) {
    let time = engine.pick(["TEXT", "timestamp", "DATETIME"]);
    let tables = [("numbered", "INTEGER"), ("named", "VARCHAR(9)")];
    let each = |sql: &str| {
        tables
            .map(|(name, key)| sql.replace("$t", name).replace("$key", key))
            .join(";")
    };
    let site = Site::new(engine, &each(&format!(
        "CREATE TABLE $t (id $key PRIMARY KEY, v INT, at {time});
         INSERT INTO $t VALUES ('1', 0, '2024-01-01 00:00:00'), ('2', 0, '2024-06-01 00:00:00'), ('3', 0, '2099-01-01 00:00:00')"
    )));
    let sync = |change: &str| {
        site.db.run(&each(change));
        site.sync(&[CURSOR, &["--fetch-size", "2"]].concat());
        site.assert_same(&each("SELECT id, v FROM $t ORDER BY id"));
    };
    // SQLite has one writer at a time, so there a row can only be late in its value.
    let late = each("INSERT INTO $t VALUES ('0', 0, '2024-02-01 00:00:00')");
    let (early, commit) = if engine == Engine::Sqlite {
        ("SELECT 1".to_owned(), &*late)
    } else {
        (format!("BEGIN; {late}"), "COMMIT")
    };
    let mut slow = site.db.shell().spawn().unwrap();
    converse(&mut slow, &early);
    sync("SELECT 1");
    converse(&mut slow, commit);
    assert!(slow.wait().unwrap().success());
    sync("INSERT INTO $t VALUES ('4', 0, '2024-07-01 00:00:00'), ('5', 0, NULL)");
    sync("DELETE FROM $t WHERE id = '2'; INSERT INTO $t VALUES ('6', 0, NULL)");
    sync("UPDATE $t SET v = -1 WHERE id = '1'; DELETE FROM $t WHERE id = '6'");
    site.store(&each("DELETE FROM $t WHERE id = '3'"));
    sync("SELECT 1");
    sync("DELETE FROM $t");
}

#[test]
fn a_cursor_on_text_with_mixed_offsets_misses_nothing_and_keeps_the_spelling() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, at TIMESTAMP); INSERT INTO t VALUES (1, '2024-01-01T12:00:00+09:00')",
    );
    site.sync(CURSOR);
    site.db
        .run("INSERT INTO t VALUES (2, '2024-01-01T08:00:00-05:00'), (3, '2024-01-01 14:00Z')");
    site.sync(CURSOR);
    site.assert_same("SELECT * FROM t");
}

fn a_cursor_reads_only_the_ranges_that_changed(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE t (a INT, b VARCHAR(9), at INT, PRIMARY KEY (a, b)); CREATE TABLE u (id INTEGER PRIMARY KEY, at INT)",
    );
    let series = site.db.series(3000);
    site.db.run(&format!("INSERT INTO t SELECT n % 7, 'k' || n, 0 FROM {series}; INSERT INTO u SELECT n, 0 FROM {series}"));
    assert_eq!(
        [site.sync(CURSOR), site.sync(CURSOR)],
        ["6000 rows read, 6000 written", "0 rows read, 0 written"]
    );
    site.db
        .run("UPDATE t SET at = 1 WHERE b = 'k1700'; DELETE FROM u WHERE id = 1000");
    assert_eq!(
        [site.sync(CURSOR), site.sync(CURSOR)],
        [
            "999 rows read, 1 written, 1 deleted",
            "0 rows read, 0 written"
        ]
    );
    assert_eq!(site.sync(&[]), "0 rows read, 0 written");
    site.store("UPDATE u SET at = 7 WHERE id = 1");
    assert_eq!(site.sync(&[]), "5999 rows read, 1 written");
    site.assert_same("SELECT count(*), sum(at) FROM t; SELECT count(*), sum(id), sum(at) FROM u");
}

fn a_cursor_doubles_no_row_of_a_table_without_a_key(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE t (v INT, at INT); INSERT INTO t VALUES (1, 1), (1, 1), (2, 2)",
    );
    for options in [CURSOR, &[CURSOR, &["--no-verify"]].concat()] {
        site.sync(options);
        site.db
            .run("UPDATE t SET v = v + 1, at = at + 5 WHERE v > 1");
        site.sync(options);
        site.assert_same("SELECT * FROM t ORDER BY 1");
    }
}

fn family(engine: Engine) -> Site {
    let site = Site::new(
        engine,
        "CREATE TABLE a_parent (id INTEGER PRIMARY KEY, v INT); CREATE TABLE b_child (id INTEGER PRIMARY KEY, parent INT)",
    );
    site.db.run(&format!("INSERT INTO a_parent SELECT 2 * n, 0 FROM {}; INSERT INTO b_child SELECT id, id FROM a_parent", site.db.series(300)));
    site.pipe("type: tap, system: db, fetch_size: 5, ranges: 12", "");
    site
}

const CHANGE_FAMILY: &str = "BEGIN; UPDATE a_parent SET v = 1; INSERT INTO a_parent VALUES (1, 1), (999, 1); INSERT INTO b_child VALUES (1, 1), (999, 999);
    DELETE FROM b_child WHERE id = 4; DELETE FROM a_parent WHERE id = 4; COMMIT";
const FAMILY: &str =
    "SELECT count(*), sum(id), sum(v) FROM a_parent; SELECT count(*), sum(parent) FROM b_child";

fn parents_and_children_are_of_one_moment(engine: Engine) {
    for journal in engine.pick([
        &["PRAGMA journal_mode = DELETE", "PRAGMA journal_mode = WAL"][..],
        &["SELECT 1"],
        &["SELECT 1"],
    ]) {
        let site = family(engine);
        site.db.run(journal);
        let before = site.db.run(FAMILY);
        let mut writer = site.db.shell().spawn().unwrap();
        site.run_with(move || {
            converse(&mut writer, CHANGE_FAMILY);
            assert!(writer.wait().unwrap().success());
        });
        let (copy, after) = (site.store(FAMILY), site.db.run(FAMILY));
        assert!(
            before != after && (copy == before || copy == after),
            "{copy}"
        );
    }
}

fn a_resumed_copy_is_of_one_moment(engine: Engine) {
    let site = family(engine);
    site.run_batches(80);
    assert_eq!(site.tables(), "a_parent,b_child");
    site.db.run(CHANGE_FAMILY);
    site.run();
    site.assert_same(FAMILY);
}

#[test]
fn a_tap_of_the_store_is_of_one_moment() {
    let site = family(Engine::Sqlite);
    site.run();
    let (before, out) = (site.store(FAMILY), Database::new(Engine::Postgresql));
    site.job(&format!("  out: {{ database_url: '{}' }}\npipes: [{{ name: out, source: {{ type: tap, system: store, fetch_size: 5 }}, sink: {{ system: out }} }}]", out.url()));
    let store = Store::builder(site.sandbox.path("s")).open().unwrap();
    let writer = Mutex::new(Some(store.connect().unwrap()));
    let options = RunOptions::default().observer(move |_| {
        writer
            .lock()
            .unwrap()
            .take()
            .into_iter()
            .for_each(|writer| writer.execute_batch(CHANGE_FAMILY).unwrap());
    });
    Job::load(site.sandbox.path("job.yaml"))
        .unwrap()
        .run(&store, &options)
        .unwrap();
    assert_eq!(out.run(FAMILY), before);
}

fn a_poll_that_finds_nothing_logs_nothing(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, at INT); INSERT INTO t VALUES (1, 1), (2, 2); CREATE TABLE u (id INTEGER PRIMARY KEY); CREATE INDEX by_at ON t (at)",
    );
    for source in [
        "type: tap",
        "type: tap, cursor: at",
        "type: sql, table: t",
        "type: sql, table: t, updated_column: at",
    ] {
        site.job(&format!("pipes: [{{ name: p, poll_interval: 0.01, source: {{ system: db, fetch_size: 1, {source} }} }}]"));
        let store = Store::builder(site.sandbox.path("s")).open().unwrap();
        let (stop, positions) = (Stop::default(), Arc::new(Mutex::new(Vec::new())));
        let (watched, seen) = (store.clone(), positions.clone());
        let options = RunOptions::default()
            .stop(stop.clone())
            .observer(move |event| {
                if let Event::Started { table: "t", .. } = event {
                    let mut seen = seen.lock().unwrap();
                    seen.push(watched.position());
                    if seen.len() == 5 {
                        stop.request();
                    }
                }
            });
        Job::load(site.sandbox.path("job.yaml"))
            .unwrap()
            .run(&store, &options)
            .unwrap();
        let positions = positions.lock().unwrap();
        assert_eq!(positions[2], positions[4], "{source}");
        store.close().unwrap();
    }
}

#[test]
fn a_parent_keeps_its_row_where_a_child_table_repeats_the_key() {
    let site = Site::new(
        Engine::Postgresql,
        "CREATE TABLE parent (id int PRIMARY KEY, v text); CREATE TABLE child () INHERITS (parent);
         INSERT INTO parent VALUES (1, 'own'); INSERT INTO child VALUES (2, 'inherited')",
    );
    site.sync(&[]);
    site.db.run("INSERT INTO child VALUES (1, 'inherited')");
    site.sync(&[]);
    site.assert_same("SELECT * FROM parent ORDER BY 1, 2; SELECT * FROM child ORDER BY 1");
}

#[test]
fn two_taps_do_not_overwrite_each_other() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 'first')",
    );
    sqlite3(
        &site.sandbox.path("other.db"),
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 'second')",
    );
    let tap = |system| format!("{{ name: {system}, source: {{ type: tap, system: {system} }} }}");
    site.job(&format!(
        "  other: {{ path: other.db }}\npipes: [{}, {}]",
        tap("db"),
        tap("other")
    ));
    site.fails(2, "each would overwrite the other's rows");
    site.sync(&[]);
    site.job(&format!(
        "  other: {{ path: other.db }}\npipes: [{}]",
        tap("other")
    ));
    site.fails(2, "pipe \"sync\" keeps a copy from");
    assert_eq!(site.store("SELECT v FROM t"), "first");
}

#[test]
fn a_file_with_its_own_collation_and_module_is_copied() {
    let site = Site::new(Engine::Sqlite, "SELECT 1");
    let application = Connection::open(site.db.path()).unwrap();
    application
        .create_collation("backwards", |a, b| b.cmp(a))
        .unwrap();
    application.execute_batch(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT COLLATE backwards UNIQUE, at); CREATE INDEX by_at ON t (at COLLATE \"backwards\");
         CREATE TABLE u (name TEXT COLLATE backwards PRIMARY KEY) WITHOUT ROWID;
         INSERT INTO t VALUES (1, 'a', 'x'), (2, 'b', 'y'), (3, 'c', 'z'); INSERT INTO u SELECT name FROM t;
         CREATE TABLE vectors_data (v); INSERT INTO vectors_data VALUES (7); PRAGMA writable_schema = ON;
         INSERT INTO sqlite_master VALUES ('table', 'vectors', 'vectors', 0, 'CREATE VIRTUAL TABLE vectors USING nonesuch (v)')",
    ).unwrap();
    drop(application);
    site.pipe("type: tap, system: db, fetch_size: 1, cursor: at", "");
    let warnings = site.warnings();
    assert!(
        warnings.contains("collation \"backwards\"")
            && warnings.contains("no such module: nonesuch"),
        "{warnings}"
    );
    assert_eq!(site.run(), "3 rows read, 0 written");
    site.sandbox.ok(&["export", "s", "copy.db"]);
    let contents = "PRAGMA integrity_check; SELECT group_concat(name) FROM t; SELECT group_concat(name) FROM u; SELECT * FROM vectors_data";
    assert_eq!(
        sqlite3(&site.sandbox.path("copy.db"), contents),
        "ok\na,b,c\na,b,c\n7\n"
    );
    fs::remove_dir_all(site.sandbox.path("s")).unwrap();
    site.pipe(
        "type: sql, system: db, query: \"SELECT * FROM t WHERE name > 'b'\", primary_key: id",
        "",
    );
    site.fails(2, "by the collation \"backwards\"");
}

/// To a snapshot that is older than the `TRUNCATE`, the table looks empty.
#[test]
fn a_table_that_is_reloaded_as_a_run_begins_is_not_taken_for_empty() {
    let reload = "INSERT INTO t VALUES (1), (2), (3)";
    let site = Site::new(
        Engine::Postgresql,
        &format!("CREATE TABLE t (id int PRIMARY KEY); {reload}"),
    );
    site.job("pipes: [{ name: p, poll_interval: 0.05, source: { type: tap, system: db } }]");
    site.run();
    let last_run = site.pipes()[0]["last_run"].clone();
    let job = site.sandbox.command(&["run", "job.yaml"]).spawn().unwrap();
    eventually("a poll", || {
        (site.pipes()[0]["last_run"] != last_run).then_some(())
    });
    let mut loader = site.db.shell().spawn().unwrap();
    converse(&mut loader, &format!("BEGIN; TRUNCATE t; {reload}, (4)"));
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    eventually("the job to wait", || {
        (site.db.run(waiting) == "1").then_some(())
    });
    converse(&mut loader, "COMMIT");
    eventually("the new row", || {
        (site.pipes()[0]["rows"].as_u64() > Some(3)).then_some(())
    });
    signal(&job, "TERM");
    let totals = String::from_utf8(job.wait_with_output().unwrap().stdout).unwrap();
    assert!(
        totals.ends_with(" 1 written; stopped on request\n"),
        "{totals}"
    );
    assert!(loader.wait().unwrap().success());
}

#[test]
fn mysql_values_that_are_not_utf8_are_copied() {
    let site = Site::new(
        Engine::Mysql8,
        "CREATE TABLE t (id BINARY(2) PRIMARY KEY, l VARCHAR(9) CHARACTER SET latin1, w VARCHAR(9) CHARACTER SET utf16, b BIT(8));
         INSERT INTO t VALUES (x'ff11', 'é', 'è', 200)",
    );
    site.sync(&[]);
    assert_eq!(site.store("SELECT hex(id), l, w, b FROM t"), "FF11|é|è|200");
}

#[test]
fn postgresql_arrays_keep_their_bounds_dimensions_and_nulls() {
    let site = Site::new(
        Engine::Postgresql,
        r#"CREATE TABLE t (id int PRIMARY KEY, n int[], b jsonb[], j json[]);
           INSERT INTO t VALUES (1, '[0:1]={1,2}', ARRAY['null'::jsonb, NULL], ARRAY[' 1 '::json]),
               (2, '[1:1][10:11]={{1,2}}', '{{1,2},{3,4}}', '[2:2]={1}'),
               (3, '{1,NULL}', ARRAY['[1]'::jsonb, NULL], '{}'), (4, NULL, NULL, NULL)"#,
    );
    site.pipe("type: sql, system: db, table: t", "system: db, table: copy");
    site.run();
    assert_eq!(
        site.db.run("TABLE copy ORDER BY id"),
        site.db.run("TABLE t ORDER BY id")
    );
    site.sync(&["--table", "t"]);
    assert_eq!(
        site.store("SELECT n FROM t WHERE id IN (1, 3)"),
        "\"[0:1]={1,2}\"\n[1,null]"
    );
}
