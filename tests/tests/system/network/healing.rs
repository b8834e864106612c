//! Stores whose server stops, fills up, loses its tail or turns unsafe.

use std::fs::{self, File};
use std::process::Child;
use std::thread;
use std::time::Duration;

use pagewake::internals::crash;
use pagewake::{Error, ErrorKind, Store, rusqlite};
use pagewake_tests::network::{Nats, eventually, signal};
use serde_json::json;

use super::failover::HOUR;
use super::place::{Kind, Place, text};
use crate::command::Sandbox;
use crate::extension::python;

pub const COUNT: &str = "SELECT count(*) FROM t";
/// `make outage` sets this, and the programs then run with the default timeout.
const OUTAGE_SECONDS: &str = "PAGEWAKE_OUTAGE_SECONDS";
const JOB: &str = "
systems: { source: { path: source.db } }
pipes:
  - name: events
    poll_interval: 0.05
    source: { type: sql, system: source, table: events, blacklist: [id], updated_column: n }
    sink: { table: t, load: append }
";

pub fn run(store: &Store, sql: &str) -> Result<(), Error> {
    Ok(store.connect()?.execute_batch(sql)?)
}

/// Neither program ends by itself if the test fails.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn on(nats: &Nats) -> Place {
    Place::new(Kind::Nats, "log", &nats.ports)
}

#[test]
fn a_python_program_and_a_polling_job_outlast_a_stop_of_all_servers() {
    let (outage, timeout) = match std::env::var(OUTAGE_SECONDS) {
        Ok(seconds) => (Duration::from_secs(seconds.parse().unwrap()), "30s"),
        Err(_) => (Duration::ZERO, "2s"),
    };
    let (mut nats, sandbox) = (Nats::cluster(), Sandbox::new());
    let [app_log, job_log] = ["app", "job"].map(|name| nats.url(name));
    for (store, log) in [("app", &app_log), ("job", &job_log)] {
        sandbox.ok(&["sql", store, "--log", log, "CREATE TABLE t (n INTEGER)"]);
    }
    let source = rusqlite::Connection::open(sandbox.path("source.db")).unwrap();
    (source.execute_batch(
        "PRAGMA journal_mode = WAL; CREATE TABLE events (id INTEGER PRIMARY KEY, n INTEGER)",
    ))
    .unwrap();
    fs::write(sandbox.path("job.yaml"), JOB).unwrap();
    let file = |name| File::create(sandbox.path(name)).unwrap();
    let read = |name| fs::read_to_string(sandbox.path(name)).unwrap();
    let mut app = python::command(&sandbox, &["count_through_outages", "app", timeout]);
    let app = app.stdout(file("app.out")).stderr(file("app.err"));
    let mut app = Running(app.spawn().unwrap());
    let mut job = sandbox.command(&[
        "run",
        "job.yaml",
        "--store",
        "job",
        "--commit-timeout",
        timeout,
    ]);
    let mut job = Running(job.stderr(file("job.err")).spawn().unwrap());

    let add_event = || {
        source
            .execute("INSERT INTO events (n) SELECT count(*) + 1 FROM events", [])
            .unwrap()
    };
    let counted = || {
        read("app.out")
            .lines()
            .filter(|line| line.starts_with("ok"))
            .count()
    };
    let summary = |log: &str| {
        let sql = "SELECT count(*), count(DISTINCT n), max(n) FROM t";
        let output = sandbox.run(&["sql", "cold", "--read-only", "--log", log, sql], b"");
        String::from_utf8(output.stdout).unwrap()
    };
    let await_both = || {
        let goal = counted() + 10;
        for _ in 0..10 {
            add_event();
        }
        eventually("the program", || (counted() >= goal).then_some(()));
        let rows = source.last_insert_rowid();
        eventually("the job", || {
            (summary(&job_log) == format!("{rows}|{rows}|{rows}\n")).then_some(())
        });
    };
    await_both();

    add_event();
    nats.kill_all();
    let stopped = std::time::Instant::now();
    while stopped.elapsed() < outage {
        add_event();
        thread::sleep(Duration::from_secs(1));
    }
    eventually("both to meet the outage", || {
        add_event();
        (read("app.out").contains("failed") && read("job.err").contains("the log")).then_some(())
    });
    nats.restart_all();
    await_both();

    File::create(sandbox.path("stop")).unwrap();
    signal(&job.0, "TERM");
    assert!(app.0.wait().unwrap().success(), "{}", read("app.err"));
    assert!(job.0.wait().unwrap().success(), "{}", read("job.err"));
    let (rows, failed) = (counted(), read("app.out").matches("failed").count());
    assert_eq!(summary(&app_log), format!("{rows}|{rows}|{rows}\n"));
    println!(
        "after {outage:?}: {rows} commits and {failed} failed calls; the job has {} rows",
        source.last_insert_rowid()
    );
}

#[test]
fn a_call_ends_at_its_timeout_though_the_server_says_nothing() {
    let nats = Nats::single();
    let place = on(&nats);
    run(&place.node("first").open().unwrap(), "CREATE TABLE t (n)").unwrap();
    let builder = place
        .node("first")
        .lease(HOUR)
        .commit_timeout(Duration::from_millis(700));
    let store = eventually("a prompt server", || builder.clone().open().ok());
    let db = store.connect().unwrap();
    nats.signal(0, "STOP");

    // The client's own timeouts are longer, and have other words.
    let commit = Error::from(db.execute("INSERT INTO t VALUES (1)", []).unwrap_err());
    assert_eq!(commit.kind(), ErrorKind::OutcomeUnknown);
    for error in [commit, store.status().unwrap_err()] {
        assert!(
            error.to_string().contains("did not answer in time"),
            "{error}"
        );
    }

    nats.signal(0, "CONT");
    eventually("the commit", || store.check().ok());
    assert_eq!(text(&db, COUNT), "1");
    place.assert_restores(COUNT, "1");
}

#[test]
fn a_primary_whose_lease_has_lapsed_answers_no_read() {
    let nats = Nats::single();
    let place = on(&nats);
    let (proxy, url) = place.proxy();
    let builder = place
        .node("first")
        .log(url)
        .commit_timeout(Duration::from_secs(2));
    let old = builder.open().unwrap();
    let db = old.connect().unwrap();
    eventually("a table", || {
        db.execute_batch("CREATE TABLE IF NOT EXISTS t (n)").ok()
    });
    let read = || db.query_row(COUNT, [], |_| Ok(())).map_err(Error::from);
    let assert_lapsed = || {
        let raw = (*db).query_row(COUNT, [], |_| Ok(())).map_err(Error::from);
        for error in [old.check(), raw, read()].map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(error.to_string().contains("lease has lapsed"), "{error}");
        }
    };

    proxy.set_down(true);
    eventually("the lease to lapse", || old.check().err());
    assert_lapsed();
    proxy.set_down(false);
    eventually("health, with no call made", || old.check().ok());
    eventually("a read", || read().ok());

    proxy.set_down(true);
    let new = place
        .node("second")
        .open_standby()
        .unwrap()
        .promote()
        .unwrap();
    assert!(old.check().is_err());
    run(&new, "INSERT INTO t VALUES (1)").unwrap();
    assert_lapsed();
    proxy.set_down(false);
    eventually("the fence", || {
        (read().unwrap_err().kind() == ErrorKind::Fenced).then_some(())
    });
}

#[test]
fn a_store_trims_its_way_past_a_quota() {
    let nats = Nats::single();
    let place = on(&nats);
    let store = place.node("first").open().unwrap();
    run(&store, "CREATE TABLE t AS SELECT 0 AS n, NULL AS body").unwrap();
    nats.update_stream("log", json!({ "max_bytes": 1 << 20, "discard": "new" }));

    for _ in 0..40 {
        run(&store, "UPDATE t SET n = n + 1, body = randomblob(100000)").unwrap();
    }

    assert!(store.status().unwrap().log_bytes <= 1 << 20);
    place.assert_restores("SELECT n FROM t", "40");
}

#[test]
fn a_quota_that_leaves_no_room_is_named_until_it_is_raised() {
    let nats = Nats::single();
    let place = on(&nats);
    let store = place.node("first").lease(HOUR).open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch("CREATE TABLE t (n)").unwrap();
    nats.set_account_quota(Some(100_000));
    let insert = || {
        db.execute("INSERT INTO t VALUES (randomblob(60000))", [])
            .map_err(Error::from)
    };

    let (rows, queued) = (0..9)
        .find_map(|rows| Some((rows, insert().err()?)))
        .unwrap();

    assert_eq!(queued.kind(), ErrorKind::OutcomeUnknown);
    assert!(
        queued.to_string().starts_with("the log is full"),
        "{queued}"
    );
    assert_eq!(insert().unwrap_err().kind(), ErrorKind::Full);
    nats.set_account_quota(None);
    insert().unwrap();
    place.assert_restores(COUNT, &(rows + 2).to_string());
}

#[test]
fn a_server_that_has_lost_its_tail_is_noticed_and_the_node_keeps_what_it_had() {
    let mut nats = Nats::single();
    let place = on(&nats);
    let store = place.node("first").lease(HOUR).open().unwrap();
    run(&store, "CREATE TABLE t (n)").unwrap();
    store.snapshot().unwrap();
    let kept = store.position();
    nats.back_up();
    (0..20).for_each(|_| run(&store, "INSERT INTO t VALUES (1)").unwrap());
    let acknowledged = store.position();
    crash(&store);
    nats.restore_backup();

    let error = place.node("first").takeover(true).open().unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Damaged);
    for words in [
        &format!("position {acknowledged}"),
        &format!("position {kept}"),
        "pagewake salvage",
    ] {
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn writes_are_suspended_and_a_snapshot_is_taken_while_the_stream_could_expire() {
    let nats = Nats::single();
    let place = on(&nats);
    let store = place.node("first").open().unwrap();
    run(&store, "CREATE TABLE t AS SELECT 1 AS n").unwrap();
    let suspension = || {
        store
            .check()
            .err()
            .filter(|error| error.to_string().contains("max_age"))
    };

    nats.update_stream("log", json!({ "max_age": HOUR.as_nanos() as u64 }));

    eventually("the suspension", suspension);
    let refusal = run(&store, "INSERT INTO t VALUES (2)").unwrap_err();
    assert!(refusal.to_string().contains("max_age"), "{refusal}");
    eventually("a snapshot", || store.status().unwrap().snapshots.pop());
    assert_eq!(text(&store.connect().unwrap(), COUNT), "1");
    nats.update_stream("log", json!({ "max_age": 0 }));
    eventually("a write", || run(&store, "INSERT INTO t VALUES (2)").ok());
    place.assert_restores(COUNT, "2");
}

/// Counts the requests between renewals, at a lease that is short enough to watch.
pub fn an_idle_primary_on_s3_makes_few_requests(place: &Place) {
    const RENEWALS: usize = 5;
    let (proxy, url) = place.proxy();
    let store = place
        .node("first")
        .log(&url)
        .lease(Duration::from_secs(16))
        .open()
        .unwrap();
    let log = super::open(&place.url());
    let await_renewal = || {
        let seen = log.lease().unwrap().get().unwrap();
        eventually("a renewal", || {
            (log.lease().unwrap().get().unwrap() != seen).then_some(())
        });
    };
    await_renewal();
    let requests = proxy.requests_during(|| (0..RENEWALS).for_each(|_| await_renewal()));
    store.close().unwrap();

    // From one renewal to the same one of the next lease.
    let periods = requests.split("PUT /").skip(1).take(4);
    let per_lease: usize = periods.map(|sent| sent.matches(" HTTP/1.1").count()).sum();
    let leases_a_day = 86_400 / log.default_lease().as_secs() as usize;
    assert!(
        (5_000..=12_000).contains(&(per_lease * leases_a_day)),
        "{requests}"
    );
}
