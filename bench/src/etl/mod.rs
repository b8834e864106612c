//! `pagewake sync`, as a whole process with default settings, beside other ways to move the same rows.

mod follow;

pub mod compare;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use pagewake::Store;
use pagewake::rusqlite::Connection;
use pagewake_etl::{Job, RunOptions, SyncOptions};
use pagewake_tests::databases::{Database, Engine};

use crate::harness::{Bench, Group, pagewake, peak_megabytes, run, scratch, seconds};
use crate::store::workload::{expect_rows, plain};
use crate::work::{Kind, Work};

pub const GROUPS: &[Group] = &[
    ("pg-sync", from_postgresql),
    ("pg-cursor", with_cursor),
    ("sqlite-sync", from_sqlite),
    ("follow", follow::backlog),
    ("follow-lag", follow::lag),
];
pub const LONG: &[Group] = &[("sync-memory", memory), ("follow-memory", follow::memory)];
pub const WORKS: &[Work] = &[Work {
    name: "sync",
    rows: ROWS,
    prepare: fill_sqlite,
    kind: Kind::Command(|filled, empty| sync(filled.join(SQLITE_SOURCE), empty)),
    plain: Some(|filled, empty, _| insert_select(&filled.join(SQLITE_SOURCE), empty)),
}];

const ROWS: u64 = 1_000_000;
/// Names a Python that has dlt.
const DLT_PYTHON: &str = "DLT_PYTHON";

const SQLITE_SOURCE: &str = "source.db";
const SQLITE_TABLE: &str = "CREATE TABLE events (id INTEGER PRIMARY KEY, quantity INT, price NUMERIC, at TIMESTAMP, paid BOOLEAN, note TEXT)";

fn postgresql(rows: u64) -> Database {
    let database = Database::new(Engine::Postgresql);
    database.run(&format!(
        "CREATE TABLE events (id bigint, quantity int, price numeric(12, 2), at timestamp, paid boolean, note text);
         INSERT INTO events SELECT n, n % 1000, n % 100000 / 100.0, '2024-01-01'::timestamp + n * interval '1 second',
                                   n % 2 = 0, md5(n::text) || '-' || md5((-n)::text) FROM {};
         ALTER TABLE events ADD PRIMARY KEY (id);
         VACUUM (FREEZE, ANALYZE) events;
         CHECKPOINT",
        database.series(rows)
    ));
    database
}

fn sync(source: impl AsRef<OsStr>, directory: &Path) -> Result<Command> {
    let mut command = pagewake()?;
    command.arg("sync").arg(source).arg(directory.join("store"));
    Ok(command)
}

/// Until the process has ended, with every commit acknowledged and the store closed.
fn sync_seconds(source: impl AsRef<OsStr>, rows: u64) -> Result<f64> {
    let directory = scratch()?;
    let taken = seconds(|| run(&mut sync(source, directory.path())?).map(drop))?;
    let count = run(pagewake()?
        .arg("sql")
        .arg(directory.path().join("store"))
        .arg("SELECT count(*) FROM events"))?;
    ensure!(
        count.trim() == rows.to_string(),
        "the store has {count} rows"
    );
    Ok(taken)
}

fn from_postgresql(bench: &mut Bench) -> Result<()> {
    let rows = bench.scaled(ROWS);
    let database = postgresql(rows);
    let copy = || {
        run(database
            .shell()
            // By default both programs use TLS, which the fixture turns off for its shell.
            .env("PGSSLMODE", "require")
            .args(["-o/dev/null", "-cCOPY events TO STDOUT (FORMAT binary)"]))
        .map(drop)
    };
    let [copied, ours] =
        bench.medians(|| Ok([seconds(copy)?, sync_seconds(database.url(), rows)?]))?;
    bench.report(
        "pg_sync_vs_copy",
        ours / copied,
        format_args!("Pagewake {ours:.2} s, binary COPY {copied:.2} s; lower is better"),
    );

    database.run("CREATE INDEX events_at ON events (at)");
    let [indexed] = bench.medians(|| Ok([sync_seconds(database.url(), rows)?]))?;
    bench.report(
        "pg_sync_index_vs_copy",
        (indexed - ours) / copied,
        format_args!(
            "one index adds {:.2} s, binary COPY {copied:.2} s; lower is better",
            indexed - ours
        ),
    );

    let Some(python) = std::env::var_os(DLT_PYTHON) else {
        println!("pg_sync_vs_dlt was not run: {DLT_PYTHON} is not set");
        return Ok(());
    };
    let directory = scratch()?;
    let mut dlt = Command::new(python);
    dlt.args(["-c", include_str!("load_with_dlt.py")])
        .current_dir(directory.path())
        .env("SOURCE_URL", database.url())
        .env("DLT_DATA_DIR", directory.path())
        .env("RUNTIME__DLTHUB_TELEMETRY", "false");
    let theirs = seconds(|| run(&mut dlt).map(drop))?;
    let loaded = Connection::open(directory.path().join("copy.db"))?;
    expect_rows(&loaded, rows)?;
    bench.report(
        "pg_sync_vs_dlt",
        theirs / ours,
        format_args!("Pagewake {ours:.2} s, dlt into SQLite {theirs:.2} s (one round)"),
    );
    Ok(())
}

/// Of a million rows, 100 change and 10 are deleted before each run, all far apart.
fn with_cursor(bench: &mut Bench) -> Result<()> {
    let (rows, directory) = (bench.scaled(ROWS), scratch()?);
    let (database, mut round) = (postgresql(rows), 0);
    let mut change = || {
        round += 1;
        database.run(&format!(
            "UPDATE events SET quantity = quantity + 1, at = now() WHERE id IN (SELECT generate_series({round}, {rows}, 10000));
             DELETE FROM events WHERE id IN (SELECT generate_series(5000 + {round}, {rows}, 100000))"
        ));
    };
    let timed = |directory: &Path| {
        seconds(|| run(sync(database.url(), directory)?.args(["--cursor", "at"])).map(drop))
    };
    timed(directory.path())?;
    let [full, changes] = bench.medians(|| {
        change();
        Ok([timed(scratch()?.path())?, timed(directory.path())?])
    })?;
    bench.report(
        "pg_cursor_vs_full",
        changes / full,
        format_args!(
            "a run with --cursor {changes:.2} s, a full copy {full:.2} s; lower is better"
        ),
    );

    change();
    let store = Store::builder(directory.path().join("store")).open()?;
    let before = store.counters().log_bytes;
    let job = Job::sync(&database.url(), SyncOptions::default().cursor("at"))?;
    let counts = job.run(&store, &RunOptions::default())?.counts;
    let logged = store.counters().log_bytes - before;
    let totals = "SELECT count(*) || ' ' || sum(quantity) FROM events";
    let copied: String = store.connect()?.query_row(totals, [], |row| row.get(0))?;
    ensure!(copied == database.run(totals), "the copy differs");
    bench.report(
        "pg_cursor_log_megabytes",
        logged as f64 / 1e6,
        format_args!(
            "{} rows read, {} written, {} deleted; lower is better",
            counts.read, counts.written, counts.deleted
        ),
    );
    Ok(store.close()?)
}

fn fill_sqlite(directory: &Path, rows: u64) -> Result<()> {
    Ok(Connection::open(directory.join(SQLITE_SOURCE))?.execute_batch(&format!(
        "{SQLITE_TABLE};
         INSERT INTO events WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {rows})
         SELECT n, n % 1000, n % 100000 / 100.0, datetime(1704067200 + n, 'unixepoch'), n % 2, hex(randomblob(32)) || '.' FROM s"
    ))?)
}

fn insert_select(source: &Path, directory: &Path) -> Result<()> {
    let connection = plain(directory)?;
    connection.execute("ATTACH ? AS source", [source.to_string_lossy()])?;
    Ok(connection.execute_batch(&format!(
        "{SQLITE_TABLE}; INSERT INTO events SELECT * FROM source.events"
    ))?)
}

fn from_sqlite(bench: &mut Bench) -> Result<()> {
    let (rows, directory) = (bench.scaled(ROWS), scratch()?);
    let source = directory.path().join(SQLITE_SOURCE);
    fill_sqlite(directory.path(), rows)?;
    let theirs = || {
        let directory = scratch()?;
        let taken = seconds(|| insert_select(&source, directory.path()))?;
        expect_rows(&plain(directory.path())?, rows).map(|()| taken)
    };
    let [sqlite, ours] = bench.medians(|| Ok([theirs()?, sync_seconds(&source, rows)?]))?;
    bench.compare(
        "sqlite_sync",
        rows as f64 / ours,
        "INSERT … SELECT",
        rows as f64 / sqlite,
    );
    Ok(())
}

fn memory(bench: &mut Bench) -> Result<()> {
    let peak = |database: &Database| peak_megabytes(&mut sync(database.url(), scratch()?.path())?);
    let rows = bench.scaled(ROWS);
    let (few, many) = (postgresql(rows), postgresql(10 * rows));
    let [small, large] = bench.medians(|| Ok([peak(&few)?, peak(&many)?]))?;
    bench.report(
        "pg_sync_memory",
        large / small,
        format_args!(
            "{large:.0} MB at peak for {} rows, {small:.0} MB for {rows}",
            10 * rows
        ),
    );
    Ok(())
}
