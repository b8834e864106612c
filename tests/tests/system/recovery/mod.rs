//! What operators and accidents do to a store's files, and how the data is got back.

mod copies;
mod damage;
mod past;
mod quota;
mod restores;
mod transfers;

use std::process::Child;

use serde_json::Value;

use crate::command::{PAGEWAKE, Sandbox, converse};

const CREATE: &str = "CREATE TABLE t (n); INSERT INTO t VALUES (1)";
const VALUES: &str = "SELECT group_concat(n) FROM t";

/// Runs a script, in which `pagewake` is the command under test.
#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) {
    let script = format!("pagewake() {{ \"$0\" \"$@\"; }}\n{script}");
    let output = sandbox.program("sh", &["-ec", &script, PAGEWAKE]).output();
    let output = output.unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{script}: {errors}");
}

fn status(sandbox: &Sandbox, store: &str) -> Value {
    sandbox.ok(&["status", store, "--json"]).parse().unwrap()
}

/// A `sql` command that has run `sql` and waits for more.
fn live_writer(sandbox: &Sandbox, arguments: &[&str], sql: &str) -> Child {
    let mut child = sandbox.command(arguments).spawn().unwrap();
    converse(&mut child, sql);
    child
}

/// The store gives these values with its page directory, and from log and snapshots alone.
#[track_caller]
fn assert_whole(sandbox: &Sandbox, store: &str, values: &str) {
    sandbox.ok(&["verify", store]);
    for _ in 0..2 {
        assert_eq!(sandbox.ok(&["sql", store, VALUES]).trim(), values);
        std::fs::remove_dir_all(sandbox.path(store).join("pages")).unwrap();
    }
}
