//! From the `sqlite3` shell.

use std::fs;
use std::io::Write;

use pagewake_tests::network::eventually;

use super::{finish, shell};
use crate::command::{Sandbox, converse};

const OPEN: &str = ".open file:s/main.db?vfs=pagewake&log=file://log";
const CHECK: &str = "SELECT count(*), sum(a) FROM t; PRAGMA integrity_check";
const ROWS: &str = "CREATE TABLE t (a, b); INSERT INTO t VALUES (1, 'x'); INSERT INTO t VALUES (2, zeroblob(50000))";
/// Large enough to reach the log before its end.
const UNFINISHED: &str =
    "PRAGMA cache_size = 2; BEGIN; UPDATE t SET a = 9; INSERT INTO t VALUES (4, zeroblob(5000000))";

#[test]
fn commits_survive_sigkill_and_the_loss_of_the_directory() {
    for mode in ["DELETE", "TRUNCATE", "PERSIST", "MEMORY", "OFF", "WAL"] {
        let sandbox = Sandbox::new();
        let mut writer = shell(&sandbox, OPEN);
        let sql = format!("PRAGMA journal_mode = {mode}; {ROWS}; {UNFINISHED}");
        assert_eq!(converse(&mut writer, &sql).trim(), mode.to_lowercase());
        writer.kill().unwrap();
        writer.wait().unwrap();
        // Its owner may still be adding files.
        eventually("its removal", || fs::remove_dir_all(sandbox.path("s")).ok());

        let mut heir = shell(&sandbox, OPEN);
        assert_eq!(converse(&mut heir, CHECK), "2|3\nok\n", "{mode}");
        converse(&mut heir, "INSERT INTO t VALUES (10, NULL)");
        finish(heir);
        assert_eq!(sandbox.ok(&["sql", "s", CHECK]), "3|13\nok\n", "{mode}");
        assert!(sandbox.ok(&["verify", "s"]).starts_with("ok"), "{mode}");
    }
}

#[test]
fn no_error_stems_from_a_commit_that_is_then_lost() {
    let sandbox = Sandbox::new();
    let store = pagewake::Store::builder(sandbox.path("s")).open().unwrap();
    let mut client = shell(&sandbox, ".open file:s/main.db?vfs=pagewake");
    converse(&mut client, "CREATE TABLE t (n UNIQUE)");
    let mut connection = store.connect().unwrap();
    let txn = connection.begin().unwrap();
    txn.execute("INSERT INTO t VALUES (1)", []).unwrap();
    let held = txn.start_commit_held().unwrap();
    writeln!(client.stdin.as_mut().unwrap(), "INSERT INTO t VALUES (1);").unwrap();
    std::thread::sleep(std::time::Duration::from_millis(300));
    drop((held, connection, store));
    let output = client.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!errors.contains("UNIQUE"), "{errors}");
    let rows = sandbox.ok(&["sql", "s", "SELECT count(*) FROM t"]);
    assert_eq!(rows == "1\n", errors.is_empty(), "{rows}: {errors}");
}

#[test]
fn no_journal_reaches_the_log() {
    let sandbox = Sandbox::new();
    let mut writer = shell(&sandbox, OPEN);
    converse(&mut writer, ROWS);
    finish(writer);
    let listing = sandbox.ok(&["log", "s"]);
    assert_eq!(listing.matches("commit").count(), 3, "{listing}");
    assert!(!listing.contains("journal"), "{listing}");
}

#[test]
fn an_exit_without_closing_hands_the_store_on() {
    for mode in ["DELETE", "WAL"] {
        let sandbox = Sandbox::new();
        let mut writer = shell(&sandbox, OPEN);
        converse(
            &mut writer,
            &format!("PRAGMA journal_mode = {mode}; {ROWS}; {UNFINISHED}"),
        );
        // With a status, `.exit` calls exit() on the spot.
        writeln!(writer.stdin.as_mut().unwrap(), ".exit 7").unwrap();
        let output = writer.wait_with_output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        assert_eq!(output.status.code(), Some(7));
        assert!(
            sandbox
                .ok(&["status", "s", "--json"])
                .contains("\"primary\":null")
        );
        assert_eq!(sandbox.ok(&["sql", "s", CHECK]), "2|3\nok\n", "{mode}");
    }
}

#[test]
fn a_failed_open_says_why_and_a_reader_is_let_in() {
    let sandbox = Sandbox::new();
    let mut writer = sandbox
        .command(&["sql", "s", "--log", "file://log"])
        .spawn()
        .unwrap();
    converse(&mut writer, ROWS);
    let elsewhere = OPEN.replace("file:s/", "file:other/");
    let refused = shell(&sandbox, &elsewhere).wait_with_output().unwrap();
    let message = String::from_utf8_lossy(&refused.stderr);
    let cause = format!("already open for writes by process {}", writer.id());
    assert!(message.contains(&cause), "{message}");

    let mut reader = shell(&sandbox, ".open --readonly file:s/main.db?vfs=pagewake");
    assert_eq!(converse(&mut reader, CHECK), "2|3\nok\n");
    finish(reader);
    finish(writer);
}

#[test]
fn a_mapping_size_has_writers_and_readers_read_in_place() {
    let sandbox = Sandbox::new();
    let mut writer = shell(&sandbox, OPEN);
    converse(
        &mut writer,
        "CREATE TABLE t AS SELECT zeroblob(3000) AS b FROM generate_series(1, 200)",
    );
    finish(writer);
    for open in [OPEN, ".open --readonly file:s/main.db?vfs=pagewake"] {
        let misses_with = |bytes: u8| {
            let mut reader = shell(&sandbox, open);
            let scan =
                format!("PRAGMA mmap_size = {bytes};\n.stats on\nSELECT sum(length(b)) FROM t");
            let printed = converse(&mut reader, &scan);
            finish(reader);
            assert!(
                printed.starts_with(&format!("{bytes}\n600000\n")),
                "{printed}"
            );
            let misses = (printed.lines()).find_map(|line| line.strip_prefix("Page cache misses:"));
            misses.unwrap().trim().parse::<u32>().unwrap()
        };
        // A page for each row, and the root.
        assert_eq!(misses_with(0) - misses_with(1), 201, "{open}");
    }
}
