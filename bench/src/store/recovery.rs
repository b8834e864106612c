//! Cold recovery: beside Litestream, and as history grows.

use std::fs::{self, Metadata};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pagewake::{Builder, Store, internals};
use tempfile::TempDir;
use walkdir::WalkDir;

use super::workload::{TABLE, load_plain, load_store, plain};
use crate::harness::{Bench, median, run, scratch, seconds};
use crate::work::library_command;

const FIRST_QUERY: &str = "SELECT max(id) FROM events";
const MB: f64 = 1e6;

pub fn file_url(directory: &Path) -> String {
    format!("file://{}", directory.display())
}

/// The seconds from starting a process, with no store directory, to its exit with every page local.
fn cold_recovery(directory: &Path, rows: u64) -> Result<f64> {
    let store = directory.join("store");
    if store.exists() {
        fs::remove_dir_all(&store)?;
    }
    let mut command = library_command("restore", rows, directory, directory)?;
    seconds(|| run(&mut command).map(drop))
}

/// Recovers all of a store in `target`, whose log is in `directory`.
pub fn recover_into(directory: &Path, target: &Path, rows: u64) -> Result<()> {
    let builder = Store::builder(target.join("store")).log(file_url(&directory.join("log")));
    let store = open_whole(builder)?;
    let found: i64 = store
        .connect()?
        .query_row(FIRST_QUERY, [], |row| row.get(0))?;
    ensure!(found as u64 == rows, "the recovered database lacks rows");
    Ok(store.close()?)
}

/// Returns once the page directory lacks nothing.
pub fn open_whole(builder: Builder) -> Result<Store> {
    let store = builder.open()?;
    while internals::unfetched_bytes(&store)? > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(store)
}

fn expect_answer(command: &mut Command, rows: u64) -> Result<()> {
    ensure!(
        run(command)?.trim() == rows.to_string(),
        "the recovered database lacks rows"
    );
    Ok(())
}

pub fn open(directory: &Path) -> Result<Store> {
    Ok(Store::builder(directory.join("store"))
        .log(file_url(&directory.join("log")))
        .retain(Duration::ZERO)
        .open()?)
}

/// Leaves whatever snapshots and tail a load does by default.
pub fn load(directory: &Path, rows: u64) -> Result<()> {
    let store = open(directory)?;
    store.connect()?.execute_batch(TABLE)?;
    load_store(&store, rows, true)?;
    Ok(store.close()?)
}

pub fn restore(bench: &mut Bench) -> Result<()> {
    let Some(litestream) = std::env::var_os("LITESTREAM") else {
        println!("restore_vs_litestream: NOT RUN, since LITESTREAM does not name the program");
        return Ok(());
    };
    let (rows, scratch) = (bench.scaled(1_000_000), scratch()?);
    let directory = scratch.path();
    load(directory, rows)?;

    let mut sqlite = plain(directory)?;
    sqlite.execute_batch(TABLE)?;
    load_plain(&mut sqlite, rows)?;
    drop(sqlite);
    let (replica, restored) = (
        file_url(&directory.join("replica")),
        directory.join("restored.db"),
    );
    run(Command::new(&litestream)
        .args(["replicate", "-once"])
        .arg(directory.join("plain.db"))
        .arg(&replica))?;
    let theirs = || {
        let taken = seconds(|| {
            run(Command::new(&litestream)
                .args(["restore", "-o"])
                .arg(&restored)
                .arg(&replica))?;
            expect_answer(
                Command::new("sqlite3").arg(&restored).arg(FIRST_QUERY),
                rows,
            )
        })?;
        fs::remove_file(&restored)
            .map(|()| taken)
            .context("Litestream restored no file")
    };
    let [ours, theirs] = bench.medians(|| Ok([cold_recovery(directory, rows)?, theirs()?]))?;
    bench.report(
        "restore_vs_litestream",
        theirs / ours,
        format_args!("Pagewake {ours:.3} s, Litestream {theirs:.3} s"),
    );
    Ok(())
}

/// Rewrites 100 MB of incompressible rows until 5 GB have gone through the log.
pub fn horizon(bench: &mut Bench) -> Result<()> {
    for mode in ["DELETE", "WAL", "PERSIST", "TRUNCATE"] {
        let scratch = scratch()?;
        let mut history = History {
            directory: scratch.path(),
            mode,
            rows: 100_000,
            next_row: 0,
            logged_bytes: 0,
            peak_bytes: 0,
        };
        let [early, late] = history.recoveries(bench.scaled(5_000_000_000))?;
        let data = open(history.directory)?.status()?.databases[0].1 as f64;
        let (peak, allowed) = (history.peak_bytes as f64, 5.0 * data + 256.0 * MB);
        let key = format!("horizon_{}", mode.to_lowercase());
        let sizes = format!(
            "log and snapshots peaked at {:.0} MB, of {:.0} MB allowed",
            peak / MB,
            allowed / MB
        );
        bench.report(&format!("{key}_size"), peak / allowed, sizes);
        let times = format!(
            "{late:.3} s after {:.0} MB of log, {early:.3} s after a tenth",
            history.logged_bytes as f64 / MB
        );
        bench.report(&format!("{key}_recovery"), late / early, times);
    }
    Ok(())
}

struct History<'a> {
    directory: &'a Path,
    mode: &'a str,
    rows: u64,
    next_row: u64,
    logged_bytes: u64,
    peak_bytes: u64,
}

impl History<'_> {
    /// The seconds of a cold recovery after a tenth of `logged_bytes`, and after all. The tail's
    /// length rises and falls, so each is the median over a stretch of history. Early logs are put
    /// aside, so that the two can be timed in turn.
    fn recoveries(&mut self, logged_bytes: u64) -> Result<[f64; 2]> {
        let offsets = || (0..15).map(|sample| sample * 7_000_000);
        let mut early_copies = Vec::new();
        for offset in offsets() {
            self.rewrite_until(logged_bytes / 10 + offset)?;
            early_copies.push(self.copy()?);
        }
        let (mut early, mut late) = (Vec::new(), Vec::new());
        for (offset, early_copy) in offsets().zip(early_copies) {
            self.rewrite_until(logged_bytes + offset)?;
            let late_copy = self.copy()?;
            early.push(cold_recovery(early_copy.path(), self.rows)?);
            late.push(cold_recovery(late_copy.path(), self.rows)?);
        }
        Ok([median(early), median(late)])
    }

    /// Only the log and its snapshots.
    fn copy(&self) -> Result<TempDir> {
        let (log, copy) = (self.directory.join("log"), scratch()?);
        run(Command::new("cp").arg("-a").arg(log).arg(copy.path()))?;
        run(Command::new("sync").arg("-f").arg(copy.path()))?;
        Ok(copy)
    }

    fn rewrite_until(&mut self, logged_bytes: u64) -> Result<()> {
        const ROWS_PER_COMMIT: u64 = 1000;
        let (store, is_done) = (open(self.directory)?, AtomicBool::new(false));
        let (mut connection, log) = (store.connect()?, self.directory.join("log"));
        connection.execute_batch(&format!("PRAGMA journal_mode = {}", self.mode))?;
        connection.execute_batch(
            "CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY, payload BLOB)",
        )?;
        let watch = || {
            let mut peak = 0;
            while !is_done.load(Ordering::Relaxed) {
                peak = tree_bytes(&log).max(peak);
                std::thread::sleep(Duration::from_millis(20));
            }
            peak
        };
        let mut write = || {
            while self.next_row < self.rows
                || self.logged_bytes + store.counters().log_bytes < logged_bytes
            {
                let txn = connection.begin()?;
                for row in self.next_row..self.next_row + ROWS_PER_COMMIT {
                    let id = (row % self.rows + 1) as i64;
                    txn.prepare_cached("REPLACE INTO events VALUES (?1, randomblob(1000))")?
                        .execute([id])?;
                }
                drop(txn.start_commit()?);
                self.next_row += ROWS_PER_COMMIT;
            }
            store.barrier().wait()?;
            self.logged_bytes += store.counters().log_bytes;
            anyhow::Ok(store.clone().close()?)
        };
        let (written, peak) = std::thread::scope(|scope| {
            let watcher = scope.spawn(watch);
            let written = write();
            is_done.store(true, Ordering::Relaxed);
            (written, watcher.join().expect("the watcher does not panic"))
        });
        self.peak_bytes = self.peak_bytes.max(peak);
        written
    }
}

/// Files may vanish during the walk.
fn tree_bytes(path: &Path) -> u64 {
    let entries = WalkDir::new(path).into_iter().flatten();
    let files = entries.flat_map(|entry| entry.metadata());
    files.filter(Metadata::is_file).map(|file| file.len()).sum()
}
