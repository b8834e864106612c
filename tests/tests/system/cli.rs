//! The store's own commands, as a user runs them.

mod comfort;
mod crashtest;
mod full_disk;
mod limits;

use std::fs;
use std::process::Child;

use pagewake_tests::compare::sqlite3;
use serde_json::{Value, json};

use crate::command::{Sandbox, converse};

const TABLE: &str = "CREATE TABLE t (a, b); INSERT INTO t VALUES (1, 'x,\"y\"'), (NULL, 2.5)";

fn status(sandbox: &Sandbox, store: &str) -> Value {
    serde_json::from_str(&sandbox.ok(&["status", store, "--json"])).unwrap()
}

/// A `sql` command that has run `sql` and waits for more.
fn live_writer(sandbox: &Sandbox, arguments: &[&str], sql: &str) -> Child {
    let mut child = sandbox.command(arguments).spawn().unwrap();
    converse(&mut child, sql);
    child
}

#[test]
fn sql_prints_each_format() {
    let sandbox = Sandbox::new();
    sandbox.ok(&["sql", "s", TABLE]);
    assert_eq!(
        sandbox.ok(&["sql", "s", "-- rows\nSELECT * FROM t"]),
        "1|x,\"y\"\n|2.5\n"
    );
    assert_eq!(
        sandbox.ok(&["sql", "s", "--csv", "SELECT * FROM t"]),
        "a,b\n1,\"x,\"\"y\"\"\"\n,2.5\n"
    );
    let rows: Value =
        serde_json::from_str(&sandbox.ok(&["sql", "s", "SELECT * FROM t", "--json"])).unwrap();
    assert_eq!(
        rows,
        json!([{"a": 1, "b": "x,\"y\""}, {"a": null, "b": 2.5}])
    );
    sandbox.fails(&["sql", "s", "--jsno"], 2, "no such option");
}

#[test]
fn a_script_stops_at_its_first_error() {
    let sandbox = Sandbox::new();
    let script = "\u{feff}CREATE TABLE t (a);\r\nINSERT INTO t VALUES (1);\r\nINSERT INTO u VALUES (2);\r\nDROP TABLE t;";
    let output = sandbox.run(&["sql", "s"], script.as_bytes());
    assert_eq!(
        String::from_utf8_lossy(&output.stderr),
        "error: line 3: no such table: u\n"
    );
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(sandbox.ok(&["sql", "s", "SELECT * FROM t"]), "1\n");
}

#[test]
fn an_acknowledged_commit_survives_sigkill_and_the_loss_of_the_directory() {
    for mode in ["DELETE", "TRUNCATE", "PERSIST", "MEMORY", "WAL", "OFF"] {
        let sandbox = Sandbox::new();
        let spill = "PRAGMA cache_size = 2; BEGIN; INSERT INTO t VALUES (zeroblob(9000000), 0)";
        let sql = format!("PRAGMA journal_mode = {mode}; {TABLE}; {spill}");
        let mut writer = live_writer(&sandbox, &["sql", "s", "--log", "file://log"], &sql);
        writer.kill().unwrap();
        writer.wait().unwrap();
        fs::remove_dir_all(sandbox.path("s")).unwrap();
        let check = "SELECT count(*) FROM t; PRAGMA integrity_check";
        assert_eq!(
            sandbox.ok(&["sql", "r", "--log", "file://log", "--read-only", check]),
            "2\nok\n",
            "{mode}"
        );
        assert_eq!(
            sandbox.ok(&["sql", "s", "--log", "file://log", check]),
            "2\nok\n",
            "{mode}"
        );
        assert_eq!(
            sandbox.ok(&["sql", "s", check]),
            "2\nok\n",
            "the store remembers its log"
        );
    }
}

#[test]
fn a_live_writer_can_be_read_but_only_joined_in_its_own_directory() {
    let sandbox = Sandbox::new();
    let mut writer = live_writer(&sandbox, &["sql", "s", "--log", "file://log"], TABLE);
    let holder = format!("already open for writes by process {}", writer.id());
    assert_eq!(sandbox.ok(&["sql", "s", "SELECT 1"]), "1\n");
    sandbox.fails(
        &["sql", "other", "--log", "file://log", "SELECT 1"],
        1,
        &holder,
    );
    sandbox.fails(
        &[
            "sql",
            "other",
            "--log",
            "file://log",
            "--takeover",
            "SELECT 1",
        ],
        1,
        "file log cannot be taken",
    );
    sandbox.fails(&["sql", "s", "--read-only", "DELETE FROM t"], 1, "readonly");
    assert_eq!(
        sandbox.ok(&["sql", "s", "--read-only", "SELECT count(*) FROM t"]),
        "2\n"
    );
    assert!(
        status(&sandbox, "s")["primary"]
            .as_str()
            .unwrap()
            .contains(&writer.id().to_string())
    );
    assert!(sandbox.ok(&["verify", "s"]).starts_with("ok"));
    sandbox.ok(&["export", "s", "live.db"]);
    assert_eq!(
        sqlite3(&sandbox.path("live.db"), "SELECT count(*) FROM t"),
        "2\n"
    );

    let arguments = [
        "sql",
        "standby",
        "--log",
        "file://log",
        "--standby",
        "SELECT count(*) FROM t",
    ];
    let standby = sandbox.command(&arguments).spawn().unwrap();
    writer.kill().unwrap();
    writer.wait().unwrap();
    assert_eq!(standby.wait_with_output().unwrap().stdout, b"2\n");
}

#[test]
fn import_and_export_are_page_exact_and_never_overwrite() {
    let sandbox = Sandbox::new();
    let rows =
        "CREATE TABLE t (a); INSERT INTO t SELECT randomblob(900) FROM generate_series(1, 9000)";
    sqlite3(
        &sandbox.path("in.db"),
        &format!("PRAGMA page_size = 1024; {rows}"),
    );
    sandbox.ok(&["import", "in.db", "s", "--db", "copy.db"]);
    sandbox.ok(&["export", "s", "out.db", "--db", "copy.db"]);
    assert!(fs::read(sandbox.path("in.db")).unwrap() == fs::read(sandbox.path("out.db")).unwrap());
    sandbox.fails(
        &["import", "in.db", "s", "--db", "copy.db"],
        2,
        "never overwritten",
    );
    sandbox.fails(&["export", "s", "in.db"], 2, "never overwritten");
    sandbox.fails(
        &["export", "s", "new.db", "--db", "typo.db"],
        2,
        "no database \"typo.db\"",
    );
    sandbox.ok(&["remove", "s", "--db", "copy.db"]);
    assert_eq!(status(&sandbox, "s")["databases"], json!([]));
}

#[test]
fn import_takes_the_commits_that_are_still_in_a_wal() {
    let sandbox = Sandbox::new();
    let source = pagewake::rusqlite::Connection::open(sandbox.path("in.db")).unwrap();
    source
        .execute_batch(&format!("PRAGMA journal_mode = WAL; {TABLE}"))
        .unwrap();
    sandbox.ok(&["import", "in.db", "s"]);
    assert_eq!(sandbox.ok(&["sql", "s", "SELECT count(*) FROM t"]), "2\n");
}

#[test]
fn bad_input_is_named_and_changes_nothing() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("papers")).unwrap();
    fs::write(
        sandbox.path("papers/thesis.txt"),
        "not a database, though long enough to have a header",
    )
    .unwrap();
    sandbox.fails(
        &["import", "missing.db", "new"],
        2,
        "cannot import missing.db: No such file",
    );
    sandbox.fails(&["import", "papers/thesis.txt", "new"], 2, "not a database");
    sandbox.fails(&["sql", "papers", "SELECT 1"], 2, "is not a Pagewake store");
    sandbox.fails(
        &["sql", "papers/thesis.txt", "SELECT 1"],
        2,
        "a store is a directory",
    );
    sandbox.fails(
        &["sql", "new", "--log", "ftp://me:secret@x", "SELECT 1"],
        2,
        "unknown kind of log \"ftp://\"",
    );
    for command in ["status", "log", "verify", "snapshot"] {
        sandbox.fails(&[command, "new"], 2, "there is no store at new");
    }
    assert!(!sandbox.path("new").exists());
    assert_eq!(fs::read_dir(sandbox.path("papers")).unwrap().count(), 1);

    sandbox.ok(&["sql", "a", "--log", "file://log-a", TABLE]);
    sandbox.ok(&["sql", "b", "--log", "file://log-b", "SELECT 1"]);
    sandbox.fails(
        &["sql", "a", "--log", "file://log-b", "SELECT 1"],
        2,
        "belongs to another log",
    );
    sandbox.fails(
        &["sql", "a", "--log", "file://log-c", "SELECT 1"],
        2,
        "is empty or missing",
    );
    assert!(!sandbox.path("log-c").exists());
    for name in ["../evil.db", "/tmp/evil.db", "sub/evil.db"] {
        sandbox.fails(
            &["sql", "a", &format!("ATTACH '{name}' AS e")],
            2,
            "leads outside the store",
        );
        sandbox.fails(
            &["sql", "a", "--db", name, "SELECT 1"],
            2,
            "leads outside the store",
        );
    }
    sandbox.fails(
        &["sql", "a", "ATTACH 'main.db-wal' AS e"],
        2,
        "journal files",
    );
    assert_eq!(sandbox.ok(&["sql", "a", "SELECT count(*) FROM t"]), "2\n");
}

#[test]
fn restore_takes_a_position_or_a_time_from_the_log_listing() {
    let sandbox = Sandbox::new();
    sandbox.ok(&["sql", "s", &format!("{TABLE}; DELETE FROM t")]);
    let listing = sandbox.ok(&["log", "s", "--json"]);
    let records: Vec<Value> = listing
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let kinds: Vec<_> = records
        .iter()
        .map(|record| record["kind"].as_str().unwrap())
        .collect();
    assert_eq!(kinds, ["handoff", "commit", "commit", "commit", "close"]);
    for (new, at) in [
        ("by-position", "3"),
        ("by-time", records[2]["time"].as_str().unwrap()),
    ] {
        sandbox.ok(&["restore", "s", new, "--at", at]);
        assert_eq!(sandbox.ok(&["sql", new, "SELECT count(*) FROM t"]), "2\n");
        assert_ne!(
            status(&sandbox, new)["store"],
            status(&sandbox, "s")["store"]
        );
        sandbox.fails(&["restore", "s", new, "--at", at], 2, "never overwritten");
    }
    for at in [
        "0",
        "6",
        "2001-01-01T00:00:00Z",
        "2999-01-01T00:00:00+01:00",
    ] {
        sandbox.fails(
            &["restore", "s", "new", "--at", at],
            2,
            "what can be restored is positions 1 (",
        );
    }
    sandbox.fails(
        &["restore", "s", "new", "--at", "2026-01-01 12:00"],
        2,
        "with its zone",
    );
    sandbox.ok(&["snapshot", "s", "--retain", "0s"]);
    sandbox.ok(&["snapshot", "s"]);
    assert_eq!(status(&sandbox, "s")["horizon"], 6);
    sandbox.fails(
        &["restore", "s", "new", "--at", "3"],
        2,
        "what can be restored is positions 6 (",
    );
    assert!(!sandbox.path("new").exists());
}
