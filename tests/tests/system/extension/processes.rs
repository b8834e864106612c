//! Runs `processes.py` and `history.py`: several processes on one store.

use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use pagewake_tests::network::{Nats, Proxy};

use super::python::{assert_passed, script};
use crate::command::Sandbox;

#[track_caller]
fn run(arguments: &[&str]) {
    assert_passed(script(&Sandbox::new(), "processes.py", arguments));
}

macro_rules! scenarios {
    ($($name:ident),* ; on NATS: $($networked:ident),*) => {
        $(#[test]
        fn $name() {
            run(&[stringify!($name)]);
        })*
        $(#[test]
        fn $networked() {
            let nats = Nats::single();
            run(&[stringify!($networked), &nats.url("processes")]);
        })*
    };
}

scenarios! {
    a_connection_per_request_opens_nothing_and_logs_nothing,
    an_idle_owner_ends_and_the_next_connection_starts_another,
    workers_that_start_at_once_and_are_recycled_lose_no_request,
    a_writer_waits_for_as_long_as_its_busy_timeout,
    commands_work_beside_an_application_and_may_be_the_owner,
    a_deleted_or_copied_directory_is_another_store,
    a_missing_or_unfit_command_is_named,
    the_command_is_found_beside_the_library,
    a_key_is_checked_for_each_process_and_shown_nowhere,
    a_commit_after_a_savepoint_rolled_back_over_spilled_pages_is_kept,
    a_forked_child_cannot_touch_its_parents_large_transaction,
    a_reader_moves_to_an_owner_that_starts_after_it,
    exclusive_locking_mode_is_accepted_and_has_no_effect,
    too_many_connections_are_refused_and_stop_no_commit,
    confirm_fails_if_what_was_read_may_be_lost,
    at_reads_the_past_beside_a_live_owner;
    on NATS:
    a_takeover_outlasts_linger,
    a_promoted_standby_is_succeeded_without_waiting_for_its_lease,
    a_standby_reads_its_primarys_writes_and_is_promoted,
    two_nodes_that_ask_to_take_over_do_not_keep_fencing_each_other,
    a_killed_owner_is_succeeded_without_waiting_for_its_lease
}

#[test]
#[cfg_attr(not(is_root), ignore = "only root can act as another user")]
fn only_those_who_may_write_the_directory_get_in() {
    run(&["only_those_who_may_write_the_directory_get_in"]);
}

#[test]
fn writers_share_appends_and_take_fair_turns() {
    let nats = Nats::single();
    let proxy = Proxy::to(nats.ports[0]);
    proxy.set_delay(Duration::from_millis(10));
    let log = Nats::url_at(&[proxy.port], "turns");
    run(&["writers_share_appends_and_take_fair_turns", &log]);
    for mode in ["delete", "wal"] {
        let info = (nats.client()).api(
            &format!("STREAM.INFO.turns-{mode}"),
            serde_json::Value::Null,
        );
        let appends = info["state"]["last_seq"].as_u64().unwrap();
        assert!(appends < 120, "240 commits took {appends} appends");
    }
}

#[test]
fn a_silent_log_holds_up_no_reader_and_shows_nobody_a_commit() {
    let (nats, sandbox) = (Nats::single(), Sandbox::new());
    let name = "a_silent_log_holds_up_no_reader_and_shows_nobody_a_commit";
    let mut python = script(&sandbox, "processes.py", &[name, &nats.url("silent")]);
    let mut python = python.spawn().unwrap();
    for request in BufReader::new(python.stdout.take().unwrap()).lines() {
        nats.signal(0, &request.unwrap());
        writeln!(python.stdin.as_mut().unwrap()).unwrap();
    }
    let output = python.wait_with_output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// `PAGEWAKE_HISTORY_SEEDS=100..200` runs other seeds.
#[test]
fn the_history_is_serializable_whoever_is_killed() {
    let seeds = std::env::var("PAGEWAKE_HISTORY_SEEDS").unwrap_or("0..4".into());
    let (first, end) = seeds.split_once("..").expect("seeds such as 100..200");
    assert_passed(script(&Sandbox::new(), "history.py", &[first, end]));
}

#[test]
fn two_runs_of_one_job_at_once_deliver_each_row_once() {
    const ROWS: &str = "100000";
    let sandbox = Sandbox::new();
    let source = rusqlite::Connection::open(sandbox.path("source.db")).unwrap();
    (source.execute_batch(&format!(
        "CREATE TABLE events (id INTEGER PRIMARY KEY, n INTEGER);
         WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT {ROWS})
         INSERT INTO events SELECT n, n FROM s"
    )))
    .unwrap();
    let job = "
systems:
  source: { path: source.db }
pipes:
  - name: events
    source: { type: sql, system: source, table: events, blacklist: [id], updated_column: n }
    sink: { table: t, load: append }
";
    std::fs::write(sandbox.path("job.yaml"), job).unwrap();
    let arguments = ["run", "job.yaml", "--store", "s"];
    let runs = [(); 2].map(|()| sandbox.command(&arguments).spawn().unwrap());
    for output in runs.map(|run| run.wait_with_output().unwrap()) {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() || errors.contains("cursor"),
            "{errors}"
        );
    }
    sandbox.ok(&arguments);
    let counts = sandbox.ok(&["sql", "s", "SELECT count(*), count(DISTINCT n) FROM t"]);
    assert_eq!(counts, format!("{ROWS}|{ROWS}\n"));
}
