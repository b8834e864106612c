//! One indexed row per commit.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use anyhow::{Context, Result};
use pagewake::Store;

use super::workload::{INDEX, INSERT, Rows, TABLE, expect_rows, insert, pipelined_rate, plain};
use crate::harness::{Bench, rate, run, scratch};

pub const THREADS: u64 = 8;

pub fn commits(bench: &mut Bench) -> Result<()> {
    let (count, pipelined_count) = (bench.scaled(500) * THREADS, bench.scaled(100_000));
    let [bare, sqlite, awaited, wal, sqlite_threads, threads] = bench.medians(|| {
        Ok([
            bare_syncs(count)?,
            sqlite_commits(count, 1, "FULL")?,
            awaited_commits(count, 1, "DELETE")?,
            awaited_commits(count, 1, "WAL")?,
            sqlite_commits(count, THREADS, "FULL")?,
            awaited_commits(count * 4, THREADS, "DELETE")?,
        ])
    })?;
    bench.compare("commit_awaited", awaited, "SQLite", sqlite);
    bench.compare(
        "commit_awaited_vs_fdatasync",
        awaited,
        "bare fdatasync",
        bare,
    );
    bench.compare("commit_threads", threads, "SQLite", sqlite_threads);
    bench.compare("wal_mode", wal, "SQLite", sqlite);
    let [sqlite, unsynced, pipelined, log_bytes] = bench.medians(|| {
        let (rate, log_bytes) = pipelined_commits(pipelined_count)?;
        let unsynced = sqlite_commits(pipelined_count, 1, "OFF")?;
        Ok([sqlite_commits(count, 1, "FULL")?, unsynced, rate, log_bytes])
    })?;
    bench.compare("commit_pipelined", pipelined, "SQLite", sqlite);
    bench.compare(
        "commit_pipelined_vs_unsynced",
        pipelined,
        "SQLite with synchronous=OFF",
        unsynced,
    );
    bench.report(
        "commit_log_bytes",
        log_bytes,
        "bytes of log per pipelined commit",
    );
    let (store, _directory) = new_store("DELETE")?;
    insert(&*store.connect()?, &mut Rows::new(0), count)?;
    bench.report(
        "commit_log_bytes_awaited",
        store.counters().log_bytes as f64 / count as f64,
        "bytes of log per awaited commit",
    );
    Ok(())
}

/// Both builds run as processes of their own, so that neither starts with warmer caches.
pub fn without_batch_atomic(bench: &mut Bench) -> Result<()> {
    let Some(other_build) = std::env::var_os("WITHOUT_BATCH_ATOMIC") else {
        println!("no_batch_atomic: NOT RUN, since WITHOUT_BATCH_ATOMIC names no other build");
        return Ok(());
    };
    let count = bench.scaled(8000).to_string();
    let rate = |program: &OsStr, has_batch: bool| {
        let answer = run(Command::new(program).args(["--awaited-round", &count]))?;
        let rate = answer.trim().strip_suffix(&format!(" {has_batch}"));
        let rate = rate.with_context(|| format!("{program:?} is the wrong build"))?;
        anyhow::Ok(rate.parse()?)
    };
    let this_build = std::env::current_exe()?.into_os_string();
    let [with, without] =
        bench.medians(|| Ok([rate(&this_build, true)?, rate(&other_build, false)?]))?;
    bench.compare("no_batch_atomic", without, "with the flag", with);
    Ok(())
}

/// The rate, and whether this build has batch-atomic writes.
pub fn awaited_round(count: u64) -> Result<String> {
    let has_batch = new_store("DELETE")?.0.status()?.batch_atomic;
    Ok(format!(
        "{} {has_batch}",
        awaited_commits(count, 1, "DELETE")?
    ))
}

/// Small overwrites of a file that is already allocated, each synced.
fn bare_syncs(count: u64) -> Result<f64> {
    const BYTES: u64 = 512;
    let directory = scratch()?;
    let file = File::create(directory.path().join("bare"))?;
    for block in 0..(count * BYTES).div_ceil(4096) {
        file.write_all_at(&[0; 4096], block * 4096)?;
    }
    file.sync_all()?;
    let sync = |index| {
        file.write_all_at(&[1; BYTES as usize], index * BYTES)
            .and_then(|()| file.sync_data())
    };
    rate(count, || Ok((0..count).try_for_each(sync)?))
}

/// The rate at which `threads` threads, each with its connection, make `count` commits in all.
fn in_threads<C: Send>(
    count: u64,
    mut connections: Vec<C>,
    commit: impl Fn(&mut C, &mut Rows) -> Result<()> + Sync,
) -> Result<f64> {
    let (each, commit) = (count / connections.len() as u64, &commit);
    rate(count, || {
        std::thread::scope(|scope| {
            let start = |(seed, connection)| {
                let mut rows = Rows::new(seed);
                let connection: &mut C = connection;
                scope.spawn(move || (0..each).try_for_each(|_| commit(connection, &mut rows)))
            };
            let workers: Vec<_> = (0..).zip(&mut connections).map(start).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().expect("no worker panics"))
        })
    })
}

pub fn sqlite_commits(count: u64, threads: u64, synchronous: &str) -> Result<f64> {
    let directory = scratch()?;
    let first = plain(directory.path())?;
    first.execute_batch(&format!("{TABLE}; {INDEX}"))?;
    let connect = |_| {
        let connection = plain(directory.path())?;
        connection.pragma_update(None, "synchronous", synchronous)?;
        Ok(connection)
    };
    let connections = (0..threads).map(connect).collect::<Result<_>>()?;
    let rate = in_threads(count, connections, |connection, rows| {
        insert(connection, rows, 1)
    })?;
    expect_rows(&first, count).map(|()| rate)
}

fn new_store(journal_mode: &str) -> Result<(Store, tempfile::TempDir)> {
    let directory = scratch()?;
    let store = Store::builder(directory.path()).open()?;
    store.connect()?.execute_batch(&format!(
        "PRAGMA journal_mode = {journal_mode}; {TABLE}; {INDEX}"
    ))?;
    Ok((store, directory))
}

pub fn awaited_commits(count: u64, threads: u64, journal_mode: &str) -> Result<f64> {
    let (store, _directory) = new_store(journal_mode)?;
    let connections = (0..threads)
        .map(|_| store.connect())
        .collect::<Result<_, _>>()?;
    let rate = in_threads(count, connections, |connection, rows| {
        connection.prepare_cached(INSERT)?.execute(rows.next())?;
        Ok(())
    })?;
    expect_rows(&*store.connect()?, count)?;
    store.close()?;
    Ok(rate)
}

/// The rate, timed to the last acknowledgement, and the log bytes per commit.
pub fn pipelined_commits(count: u64) -> Result<(f64, f64)> {
    let (store, _directory) = new_store("DELETE")?;
    let rate = pipelined_rate(&store, &mut Rows::new(0), count)?;
    expect_rows(&*store.connect()?, count)?;
    let log_bytes = store.counters().log_bytes;
    store.close()?;
    Ok((rate, log_bytes as f64 / count as f64))
}
