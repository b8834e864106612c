//! Runs each function of `scenarios.py` in Debian's Python.

use std::process::Command;

use pagewake_tests::network::Nats;

use super::library;
use crate::command::{PAGEWAKE, Sandbox};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/extension");

pub fn command(sandbox: &Sandbox, arguments: &[&str]) -> Command {
    script(sandbox, "scenarios.py", arguments)
}

pub fn script(sandbox: &Sandbox, name: &str, arguments: &[&str]) -> Command {
    let mut python = sandbox.program("/usr/bin/python3", &[&format!("{SCRIPTS}/{name}")]);
    python.env("EXTENSION", library()).env("PAGEWAKE", PAGEWAKE);
    python.env("PYTHONDONTWRITEBYTECODE", "1").args(arguments);
    python
}

#[track_caller]
fn run(arguments: &[&str]) {
    assert_passed(command(&Sandbox::new(), arguments));
}

#[track_caller]
pub fn assert_passed(mut python: Command) {
    let output = python.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}: {errors}", output.status);
    assert!(
        !errors.contains("hunter2") && !errors.contains("panicked"),
        "{errors}"
    );
}

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {$(
        #[test]
        fn $name() {
            run(&[stringify!($name)]);
        }
    )*};
}

scenarios! {
    commits_survive_sigkill_and_the_loss_of_the_directory,
    an_exit_amid_commits_loses_none_and_does_not_crash,
    a_forked_child_goes_on_but_not_with_its_parents_transaction,
    a_child_forked_before_any_open_can_open,
    a_failed_open_names_its_cause_and_makes_nothing,
    pragmas_give_position_status_and_snapshot,
    a_reader_follows_a_primary_in_another_process,
    connections_share_a_store_and_must_agree_on_its_settings,
    attach_lands_in_the_store_of_its_connection,
    a_transaction_cannot_span_a_store_and_anything_else,
    threads_open_write_and_close_at_once,
    it_is_still_sqlite,
    vacuum_into_says_how_to_get_a_plain_file,
    a_limit_on_file_size_that_is_lifted_stops_nothing,
}

#[test]
fn a_takeover_fences_the_old_primary() {
    let nats = Nats::single();
    run(&["a_takeover_fences_the_old_primary", &nats.url("extension")]);
}

#[test]
#[cfg_attr(not(can_mount), ignore = "this user cannot mount with unshare")]
fn a_disk_that_fills_and_is_freed_stops_nothing() {
    let sandbox = Sandbox::new();
    for log in ["disk/log", "log"] {
        let python = command(
            &sandbox,
            &["a_disk_that_fills_and_is_freed_stops_nothing", log],
        );
        let mut inside = sandbox.with_own_mounts(
            "mkdir -p disk && mount -t tmpfs -o size=500m none disk && exec \"$@\"",
        );
        inside.arg(python.get_program()).args(python.get_args());
        inside.envs(
            python
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        assert_passed(inside);
    }
}
