//! A store whose log fails, and then works again.

use std::sync::Arc;
use std::time::Duration;

use pagewake::internals::{self, Tuning};
use pagewake::{Connection, ErrorKind, Store};
use pagewake_recoverylog::LogError;
use pagewake_vfs::{File, FileSystem, OpenRequest};

use crate::support::{
    FaultyLog, Hurried, Place, SMALL, assert_refused, number, series, text, wait_until,
};

const COUNT: &str = "SELECT count(*) FROM t";
const TIMEOUT: Duration = Duration::from_secs(30);
const MODES: [&str; 7] = [
    "journal_mode = DELETE",
    "journal_mode = PERSIST",
    "journal_mode = MEMORY",
    "journal_mode = WAL",
    "locking_mode = EXCLUSIVE",
    "locking_mode = EXCLUSIVE; PRAGMA journal_mode = MEMORY",
    "locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL",
];

struct Rig {
    db: Connection,
    store: Store,
    log: Arc<FaultyLog>,
    clock: Arc<Hurried>,
    place: Place,
}

impl Rig {
    fn new(mode: &str, tuning: Tuning) -> Self {
        let (place, clock) = (Place::new(), Arc::new(Hurried::default()));
        let (builder, log) = place.tuned(tuning);
        let builder = internals::with_environment(builder, clock.clone());
        let store = builder.unacknowledged_bytes(64 << 10).open().unwrap();
        let db = store.connect().unwrap();
        let setup = format!("PRAGMA {mode}; CREATE TABLE t (n UNIQUE, body)");
        db.execute_batch(&setup).unwrap();
        Self {
            db,
            store,
            log,
            clock,
            place,
        }
    }

    /// The call must fail so, after one timeout at most.
    #[track_caller]
    fn assert_fails<T: std::fmt::Debug, E: Into<pagewake::Error>>(
        &self,
        kind: ErrorKind,
        call: impl FnOnce() -> Result<T, E>,
    ) {
        let before = self.clock.slept();
        assert_refused(call(), kind, "cut the log off");
        // The appender's rests move this clock too.
        let slept = self.clock.slept() - before;
        assert!(slept <= TIMEOUT + Duration::from_secs(1), "{slept:?}");
    }

    fn rows_recovered(&self) -> i64 {
        let db = self.place.lose_machine(&self.store).connect().unwrap();
        assert_eq!(text(&db, "PRAGMA integrity_check"), "ok");
        number(&db, COUNT)
    }

    /// Writes a row to `t` and many to an attached WAL database, and commits once the log has
    /// failed.
    fn commit_both_in_an_outage(&mut self) -> pagewake::Result<pagewake::Position> {
        let setup = "ATTACH 'o.db' AS o; PRAGMA o.journal_mode = WAL; CREATE TABLE o.u (body)";
        self.db.execute_batch(setup).unwrap();
        let load = format!("INSERT INTO u SELECT randomblob(2000) FROM {}", series(200));
        let txn = self.db.begin().unwrap();
        txn.execute_batch(&format!("{}; {load}", insert(1)))
            .unwrap();
        self.log.fail_after(0, false);
        txn.commit()
    }
}

fn insert(n: u32) -> String {
    format!("INSERT INTO t VALUES ({n}, NULL)")
}

#[test]
fn the_same_connection_commits_again_after_an_outage() {
    for (index, mode) in MODES.iter().cycle().take(4 * MODES.len()).enumerate() {
        let rig = Rig::new(mode, Tuning::default());
        // As the loadable extension's host does, or with this crate's methods.
        let run = |sql: &str| match index % 2 {
            0 => (*rig.db).execute_batch(sql),
            _ => rig.db.execute_batch(sql),
        };
        rig.log.fail_after(0, index % 4 < 2);

        rig.assert_fails(ErrorKind::OutcomeUnknown, || run(&insert(1)));

        rig.assert_fails(ErrorKind::Unavailable, || run(&insert(1)));
        rig.assert_fails(ErrorKind::Unavailable, || run(&insert(2)));
        rig.assert_fails(ErrorKind::Unavailable, || run(COUNT));
        rig.assert_fails(ErrorKind::Unavailable, || rig.store.check());
        rig.assert_fails(ErrorKind::Unavailable, || rig.store.snapshot());
        rig.log.heal();
        wait_until(|| rig.store.check().is_ok());
        assert_refused(run(&insert(1)), ErrorKind::Sql, "UNIQUE");
        run(&insert(3)).unwrap();
        assert_eq!(number(&rig.db, "SELECT sum(n) FROM t"), 4, "{mode}");
        assert_eq!(rig.rows_recovered(), 2);
    }
}

#[test]
fn a_commit_that_timed_out_can_be_awaited_again() {
    let mut rig = Rig::new(MODES[0], Tuning::default());
    rig.log.fail_after(0, false);
    let txn = rig.db.begin().unwrap();
    txn.execute(&insert(1), []).unwrap();
    let commit = txn.start_commit().unwrap();

    rig.assert_fails(ErrorKind::OutcomeUnknown, || commit.clone().wait());

    rig.assert_fails(ErrorKind::Unavailable, || rig.db.execute_batch(COUNT));
    rig.log.heal();
    assert_eq!(commit.wait().unwrap(), rig.store.position());
    assert_eq!(rig.rows_recovered(), 1);
}

#[test]
fn a_large_transaction_that_an_outage_cuts_short_is_rolled_back() {
    for (index, mode) in [0, 1, 3, 4, 6].map(|at| MODES[at]).iter().enumerate() {
        let rig = Rig::new(&format!("{mode}; PRAGMA cache_size = 5"), SMALL);
        rig.db.execute_batch(&insert(0)).unwrap();
        let load = format!(
            "INSERT INTO t SELECT n, randomblob(2000) FROM {}",
            series(400)
        );
        rig.log.fail_after(index, false);

        rig.assert_fails(ErrorKind::Unavailable, || rig.db.execute_batch(&load));

        assert!(rig.store.counters().unacknowledged_bytes < 200 << 10);
        rig.log.heal();
        rig.store.barrier().wait().unwrap();
        assert_eq!(number(&rig.db, COUNT), 1, "{mode}");
        rig.db.execute_batch(&load).unwrap();
        assert_eq!(rig.rows_recovered(), 401);
    }
}

#[test]
fn a_transaction_over_two_databases_stays_whole_through_an_outage() {
    for mode in [MODES[0], MODES[4]] {
        let rig = Rig::new(mode, Tuning::default());
        let db = &*rig.db;
        db.execute_batch("ATTACH 'o.db' AS o; CREATE TABLE o.u (n)")
            .unwrap();
        let both = "BEGIN; INSERT INTO t VALUES (1, 1); INSERT INTO u VALUES (1); COMMIT";
        rig.log.fail_after(0, false);

        assert!(db.execute_batch(both).is_err());

        rig.assert_fails(ErrorKind::Unavailable, || db.execute_batch(COUNT));
        rig.assert_fails(ErrorKind::Unavailable, || {
            db.execute_batch("SELECT * FROM u")
        });
        rig.log.heal();
        rig.store.barrier().wait().unwrap();
        assert_eq!(number(db, "SELECT count(*) FROM t, u"), 1, "{mode}");
    }
}

#[test]
fn a_transaction_that_one_wal_has_committed_is_not_refused_in_the_next() {
    let mut rig = Rig::new(MODES[3], SMALL);
    assert_refused(
        rig.commit_both_in_an_outage(),
        ErrorKind::OutcomeUnknown,
        "cut the log off",
    );

    rig.log.heal();
    rig.store.barrier().wait().unwrap();
    assert_eq!(number(&rig.db, "SELECT count(*) FROM t, u"), 200);
}

#[test]
fn a_commit_that_the_second_database_refuses_is_rolled_back_in_the_first() {
    for mode in [MODES[0], MODES[4], MODES[5]] {
        let mut rig = Rig::new(mode, SMALL);
        assert_refused(
            rig.commit_both_in_an_outage(),
            ErrorKind::Unavailable,
            "cut the log off",
        );

        rig.log.heal();
        rig.store.barrier().wait().unwrap();
        rig.db.execute(&insert(2), []).unwrap();
        assert_eq!(number(&rig.db, "SELECT sum(n) FROM t"), 2, "{mode}");
        assert_eq!(rig.rows_recovered(), 1);
    }
}

#[test]
fn a_batch_of_commits_waits_for_one_timeout_in_all() {
    let rig = Rig::new(MODES[0], Tuning::default());
    rig.log.fail_after(0, false);
    let batch = "INSERT INTO t VALUES (NULL, randomblob(100000));".repeat(4);
    rig.assert_fails(ErrorKind::OutcomeUnknown, || rig.db.execute_batch(&batch));
}

#[test]
fn no_returned_row_is_shown_before_its_commit() {
    let rig = Rig::new(MODES[0], Tuning::default());
    rig.log.fail_after(0, false);
    let insert = insert(1) + " RETURNING n";
    let look = || {
        rig.db
            .query_row(&insert, [], |_| -> Result<(), _> { panic!("a row") })
    };
    rig.assert_fails(ErrorKind::OutcomeUnknown, look);
}

#[test]
fn a_full_log_is_named_and_other_databases_can_still_be_read() {
    let rig = Rig::new(MODES[0], Tuning::default());
    let other = rig.store.connect_to("other.db").unwrap();
    other.execute_batch("CREATE TABLE t AS SELECT 1").unwrap();
    rig.log.refuse_with(LogError::Full("no room".into()));

    assert_refused(
        rig.db.execute(&insert(1), []),
        ErrorKind::OutcomeUnknown,
        "the log is full",
    );

    assert_refused(
        other.execute("DELETE FROM t", []),
        ErrorKind::Full,
        "no room",
    );
    assert_refused(rig.store.check(), ErrorKind::Full, "no room");
    assert_eq!(number(&other, COUNT), 1);
    rig.log.heal();
    rig.db.execute(&insert(2), []).unwrap();
    assert_eq!(rig.rows_recovered(), 2);
}

#[test]
fn closing_during_an_outage_gives_up_only_what_was_not_acknowledged() {
    for lands in [false, true] {
        let rig = Rig::new(MODES[0], Tuning::default());
        rig.db.execute(&insert(1), []).unwrap();
        rig.log.fail_after(0, lands);
        rig.db.execute(&insert(2), []).unwrap_err();

        rig.assert_fails(ErrorKind::OutcomeUnknown, || rig.store.clone().close());

        let reopened = rig.place.open().connect().unwrap();
        assert_eq!(number(&reopened, COUNT), 1 + i64::from(lands));
    }
    let rig = Rig::new(MODES[0], Tuning::default());
    rig.log.fail_after(0, false);
    rig.store.clone().close().unwrap();
}

#[test]
fn closing_names_the_outage_though_its_last_commit_was_never_sent() {
    let mut rig = Rig::new(MODES[0], Tuning::default());
    rig.log.fail_after(0, false);
    rig.log.stall();
    let appends = rig.log.appends();
    let commits = [1, 2].map(|n| {
        let txn = rig.db.begin().unwrap();
        txn.execute(&insert(n), []).unwrap();
        let commit = txn.start_commit().unwrap();
        wait_until(|| rig.log.appends() > appends);
        commit
    });
    rig.log.resume();

    let closed = rig.store.clone().close();

    assert_refused(closed, ErrorKind::OutcomeUnknown, "cut the log off");
    let kinds = commits.map(|commit| commit.wait().unwrap_err().kind());
    assert_eq!(kinds, [ErrorKind::OutcomeUnknown, ErrorKind::Closed]);
}

#[test]
fn a_thread_that_waits_for_its_own_hold_gets_an_error_and_goes_on() {
    let place = Place::new();
    let store = place.small().open().unwrap();
    let fill = format!(
        "CREATE TABLE t AS SELECT n, zeroblob(3000) AS body FROM {}",
        series(600)
    );
    store.connect().unwrap().execute_batch(&fill).unwrap();
    store.close().unwrap();
    let builder = place.small().commit_timeout(Duration::from_secs(1));
    let store = builder.open().unwrap();
    let mut db = store.connect().unwrap();
    let (_, hold) = db.begin().unwrap().start_commit_held().unwrap();

    // Edits so small that the dirty pages reach their limit long before the queue does.
    let mut updated = 0;
    let mut update = || {
        let txn = db.begin()?;
        txn.execute("UPDATE t SET n = 0 WHERE rowid = ?1 % 600 + 1", [updated])?;
        txn.execute(
            "UPDATE t SET n = -?1 WHERE rowid = ?1 % 600 + 1",
            [updated + 1],
        )?;
        txn.start_commit().map(|_| updated += 1)
    };
    let refused = (0..5000).try_for_each(|_| update());

    assert_refused(refused, ErrorKind::Unavailable, "Hold");
    hold.release();
    wait_until(|| update().is_ok());
    wait_until(|| store.barrier().wait().is_ok());
    let recovered = place.lose_machine(&store).connect().unwrap();
    assert_eq!(number(&recovered, "SELECT -min(n) FROM t"), updated);
}

#[test]
fn a_panic_in_an_append_stops_the_store_with_its_cause() {
    let rig = Rig::new(MODES[0], Tuning::default());
    rig.log
        .refuse_with(LogError::Bug("the test's panic".into()));

    assert_refused(
        rig.db.execute(&insert(1), []),
        ErrorKind::OutcomeUnknown,
        "the test's panic",
    );

    rig.log.heal();
    assert_refused(
        rig.db.execute(&insert(2), []),
        ErrorKind::Closed,
        "the test's panic",
    );
    assert_refused(
        rig.store.clone().close(),
        ErrorKind::OutcomeUnknown,
        "the test's panic",
    );
}

struct PanicsOnDelete(Arc<dyn FileSystem>);

impl FileSystem for PanicsOnDelete {
    fn open(self: Arc<Self>, request: &OpenRequest<'_>) -> pagewake_vfs::Result<Box<dyn File>> {
        self.0.clone().open(request)
    }

    fn exists(&self, name: &str) -> pagewake_vfs::Result<bool> {
        self.0.exists(name)
    }

    fn delete(&self, _: &str, _: bool) -> pagewake_vfs::Result<()> {
        panic!("the test's panic")
    }

    fn poison(&self, name: &str, cause: &str) {
        self.0.poison(name, cause);
    }
}

#[test]
fn a_panic_in_a_vfs_call_stops_the_store_with_its_cause() {
    let place = Place::new();
    let builder = internals::with_files(place.builder(), |files| Arc::new(PanicsOnDelete(files)));
    let store = builder.open().unwrap();
    let db = store.connect().unwrap();

    let error = db.execute_batch("CREATE TABLE t (n)").unwrap_err();

    assert!(error.to_string().contains("the test's panic"), "{error}");
    assert_refused(store.check(), ErrorKind::Closed, "the test's panic");
    assert_refused(
        db.execute_batch("SELECT 1"),
        ErrorKind::Closed,
        "the test's panic",
    );
}
