//! One indexed row per commit, from the system's `sqlite3` shell.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::workers::{library, uri};
use crate::harness::{Bench, rate, scratch};
use crate::store::workload::{INDEX, Rows, TABLE};

pub fn commits(bench: &mut Bench) -> Result<()> {
    let count = bench.scaled(4000);
    let [wal, default, ours] = bench.medians(|| {
        let (wal, default, store) = (scratch()?, scratch()?, scratch()?);
        let plain = |directory: &tempfile::TempDir, mode| {
            let file = directory.path().join("plain.db");
            let settings = format!("PRAGMA journal_mode = {mode}; PRAGMA synchronous = FULL;");
            shell_rate(&format!(".open '{}'\n{settings}", file.display()), count)
        };
        let (library, uri) = (library()?, uri(store.path(), ""));
        let open = format!(".load '{}'\n.open '{uri}'", library.display());
        Ok([
            plain(&wal, "WAL")?,
            plain(&default, "DELETE")?,
            shell_rate(&open, count)?,
        ])
    })?;
    bench.compare("commit_extension", ours, "SQLite", wal);
    let rival = "SQLite with its default journal";
    bench.compare("commit_extension_vs_journal", ours, rival, default);
    Ok(())
}

/// Starting the shell and running `open` are not timed.
fn shell_rate(open: &str, count: u64) -> Result<f64> {
    let mut shell = Command::new("sqlite3")
        .args(["-init", "/dev/null", "-batch", "-bail"])
        .env("PAGEWAKE_COMMAND", std::env::current_exe()?)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut input = shell.stdin.take().context("no input")?;
    let mut output = BufReader::new(shell.stdout.take().context("no output")?).lines();
    let mut run = |sql: &str, rows: u64| {
        writeln!(input, "{sql}\nSELECT 'rows', count(*) FROM events;")?;
        let answer = output.find_map(|line| Some(line.ok()?.strip_prefix("rows|")?.to_owned()));
        ensure!(answer == Some(rows.to_string()), "the shell has failed");
        Ok(())
    };
    run(&format!("{open}\n{TABLE}; {INDEX};"), 0)?;
    let script = Rows::new(0).script(count);
    let rate = rate(count, || run(&script, count))?;
    drop(input);
    ensure!(shell.wait()?.success(), "the shell has failed");
    Ok(rate)
}
