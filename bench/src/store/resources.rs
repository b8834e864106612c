//! Memory, idleness, and speed over time.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use pagewake::{Cache, Store};

use super::workload::{INDEX, INSERT, Rows, TABLE, insert, plain};
use crate::harness::{Bench, own_status, pagewake, peak_megabytes, scratch, seconds};
use crate::work::library_command;

const MEMORY_ALLOWED_MB: f64 = 512.0;

/// Each step is a process of its own, on a store of 5 GB.
pub fn memory(bench: &mut Bench) -> Result<()> {
    let directory = scratch()?;
    let store = directory.path().join("store");
    let log = format!("file://{}/log", directory.path().display());
    let fill = |megabytes: u64| {
        format!(
            "INSERT INTO events WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n \
             WHERE i < {}) SELECT NULL, randomblob(1000) FROM n;",
            bench.scaled(megabytes * 1000)
        )
    };
    let load = "CREATE TABLE events (id INTEGER PRIMARY KEY, payload BLOB);".to_owned()
        + &fill(10).repeat(300);
    let transaction = fill(2000);
    let steps: [(&str, &[&str]); 5] = [
        ("load", &["sql", &load]),
        ("transaction", &["sql", &transaction]),
        ("vacuum", &["sql", "VACUUM"]),
        ("snapshot", &["snapshot"]),
        ("recovery", &["sql", "SELECT count(*) FROM events"]),
    ];
    for (step, arguments) in steps {
        if step == "recovery" {
            fs::remove_dir_all(&store)?;
        }
        let mut command = pagewake()?;
        command.arg(arguments[0]).arg(&store);
        command.args(&arguments[1..]).args(["--log", &log]);
        report_peak(bench, step, &mut command)?;
    }
    Ok(())
}

/// A program of the library's, which unlike the command cannot set up its allocator. Its small
/// commits all over an index keep flushes and snapshots going.
pub fn commit_memory(bench: &mut Bench) -> Result<()> {
    let unused = scratch()?;
    let rows = bench.scaled(6_000_000);
    let mut command = library_command("pipelined", rows, unused.path(), unused.path())?;
    report_peak(bench, "commits", &mut command)
}

fn report_peak(bench: &mut Bench, step: &str, command: &mut Command) -> Result<()> {
    let start = Instant::now();
    let peak = peak_megabytes(command)?;
    bench.report(
        &format!("memory_{step}"),
        peak / MEMORY_ALLOWED_MB,
        format_args!(
            "{peak:.0} MB at peak, of {MEMORY_ALLOWED_MB} allowed, in {:.1} s",
            start.elapsed().as_secs_f64()
        ),
    );
    Ok(())
}

/// A hundred small stores on one cache, left alone.
pub fn idle(bench: &mut Bench) -> Result<()> {
    const SETTLE: Duration = Duration::from_secs(12);
    const WATCH: Duration = Duration::from_secs(5);
    let (directory, cache) = (scratch()?, Cache::new(64 << 20));
    let open = |number: u64| {
        let builder = Store::builder(directory.path().join(number.to_string()));
        let store = builder.cache(cache.clone()).open()?;
        store.connect()?.execute_batch(TABLE)?;
        store.snapshot()?;
        anyhow::Ok(store)
    };
    // Threads that finished their work stay for ten seconds.
    let threads = || {
        std::thread::sleep(SETTLE);
        own_status("Threads")
    };
    let mut stores = vec![open(0)?];
    let (threads_for_one, kilobytes_for_one) = (threads()?, own_status("VmRSS")?);
    for number in 1..100 {
        stores.push(open(number)?);
    }
    let threads_for_all = threads()?;
    bench.report(
        "hundred_stores_threads",
        threads_for_all / threads_for_one,
        format_args!(
            "{threads_for_all} threads, {threads_for_one} for one store; {:.0} kB more per store",
            (own_status("VmRSS")? - kilobytes_for_one) / 99.0
        ),
    );
    let before = cpu_seconds()?;
    std::thread::sleep(WATCH);
    let share = (cpu_seconds()? - before) / WATCH.as_secs_f64();
    bench.report(
        "hundred_stores_idle_cpu",
        share,
        format_args!("{:.3}% of one core", share * 100.0),
    );
    Ok(())
}

fn cpu_seconds() -> Result<f64> {
    let mut nanoseconds = 0.0;
    for task in fs::read_dir("/proc/self/task")? {
        let figures = fs::read_to_string(task?.path().join("schedstat"))?;
        nanoseconds += figures.split(' ').next().unwrap_or("").parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}

/// Ten minutes of awaited commits, and then one of plain SQLite's.
pub fn steady(bench: &mut Bench) -> Result<()> {
    let minute = Duration::from_millis(bench.scaled(60_000));
    let directory = scratch()?;
    let store = Store::builder(directory.path().join("store")).open()?;
    let (connection, mut rows) = (store.connect()?, Rows::new(0));
    connection.execute_batch(&format!("{TABLE}; {INDEX}"))?;
    let mut minutes = Vec::new();
    for _ in 0..10 {
        minutes.push(latencies(minute, || {
            connection.prepare_cached(INSERT)?.execute(rows.next())?;
            Ok(())
        })?);
    }
    let exported = directory.path().join("plain.db");
    store.export("main.db", &exported)?;
    store.close()?;
    let rates: Vec<_> = minutes
        .iter()
        .map(|commits| (commits.len() as f64 / minute.as_secs_f64()).round())
        .collect();
    bench.report(
        "steady_rate",
        rates[9] / rates[0],
        format_args!("commits per second in each minute: {rates:?}"),
    );
    let ours = p999(minutes.concat());
    let sqlite = plain(directory.path())?;
    let theirs = p999(latencies(minute, || insert(&sqlite, &mut rows, 1))?);
    bench.report(
        "steady_p999",
        ours / theirs,
        format_args!(
            "Pagewake {:.2} ms, SQLite {:.2} ms",
            ours * 1e3,
            theirs * 1e3
        ),
    );
    Ok(())
}

fn latencies(span: Duration, mut commit: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    let (start, mut taken) = (Instant::now(), Vec::new());
    while start.elapsed() < span {
        taken.push(seconds(&mut commit)?);
    }
    Ok(taken)
}

fn p999(mut latencies: Vec<f64>) -> f64 {
    latencies.sort_by(f64::total_cmp);
    latencies[latencies.len() * 999 / 1000]
}
