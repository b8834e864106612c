//! Several processes on one store, beside as many on plain SQLite.
//!
//! Each worker is this program again, and loads the extension into its SQLite as any host would.

use std::io::{BufRead, BufReader, Write, stdin};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use pagewake::{Store, rusqlite};
use pagewake_tests::network::Nats;

use crate::harness::{Bench, Group, rate, scratch};
use crate::store::reads::point_reads;
use crate::store::workload::{INDEX, Rows, TABLE, expect_rows, insert, load_plain, plain};

pub const GROUPS: &[Group] = &[("processes", local), ("nats-processes", on_nats)];

const PROCESSES: u64 = 8;
const READ_ROWS: u64 = 200_000;

/// Processes that each have a connection, and do a piece of work for each line of their input.
struct Workers(Vec<Child>);

impl Workers {
    /// `place` is a store's URI, or the directory of a plain database.
    fn start(place: &str, count: u64) -> Result<Self> {
        let program = std::env::current_exe()?;
        let start = |_| {
            let mut command = Command::new(&program);
            command.args(["--worker", place]);
            // The owner that the extension starts is then this program too.
            command.env("PAGEWAKE_COMMAND", &program);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
        };
        let mut workers = Self((0..count).map(start).collect::<Result<_, _>>()?);
        workers.rate("nothing", 0).map(|_| workers)
    }

    /// The rate at which they do `count` of this work between them.
    fn rate(&mut self, work: &str, count: u64) -> Result<f64> {
        let each = count / self.0.len() as u64;
        rate(count, || {
            for worker in &mut self.0 {
                writeln!(worker.stdin.as_mut().context("no input")?, "{work} {each}")?;
            }
            for worker in &mut self.0 {
                let mut output = BufReader::new(worker.stdout.as_mut().context("no output")?);
                ensure!(output.read_line(&mut String::new())? > 0, "a worker failed");
            }
            Ok(())
        })
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|worker| drop(worker.wait()));
    }
}

/// A worker's life.
pub fn work(place: &str) -> Result<()> {
    let is_ours = place.starts_with("file:");
    if is_ours {
        let library = std::env::current_exe()?.with_file_name("libpagewake.so");
        let loaded = load_extension(&library);
        loaded.context("cannot load the extension, which scripts/bench builds")?;
    }
    let open = || match is_ours {
        true => rusqlite::Connection::open(place),
        false => rusqlite::Connection::open(Path::new(place).join("plain.db")),
    };
    let mut connection = if is_ours {
        open()?
    } else {
        plain(place.as_ref())?
    };
    connection.execute_batch("PRAGMA busy_timeout = 60000")?;
    let mut rows = Rows::new(std::process::id().into());
    for (seed, line) in (0..).zip(stdin().lines()) {
        let line = line?;
        let (work, count) = line.split_once(' ').context("no count")?;
        let count = count.parse()?;
        match work {
            "nothing" => {}
            "create" => connection.execute_batch(&format!("{TABLE}; {INDEX}"))?,
            "load" => load_plain(&mut connection, count)?,
            "expect" => expect_rows(&connection, count)?,
            "commit" => insert(&connection, &mut rows, count)?,
            "read" => drop(point_reads(&connection, READ_ROWS, count, seed)?),
            "connect" => {
                let query = "SELECT length(payload) FROM events WHERE id = 1000";
                for _ in 0..count {
                    ensure!(open()?.query_row(query, [], |row| row.get::<_, i64>(0))? == 100);
                }
            }
            _ => bail!("there is no work {work}"),
        }
        println!("done");
    }
    Ok(())
}

#[allow(unsafe_code)]
fn load_extension(library: &Path) -> Result<()> {
    let loader = rusqlite::Connection::open_in_memory()?;
    // SAFETY: the connection is open, and this only sets a flag in it.
    unsafe { rusqlite::ffi::sqlite3_enable_load_extension(loader.handle(), 1) };
    let path = library.to_string_lossy();
    Ok(loader.query_row("SELECT load_extension(?1)", [path], |_| Ok(()))?)
}

fn uri(directory: &Path, parameters: &str) -> String {
    format!(
        "file:{}/main.db?vfs=pagewake{parameters}",
        directory.display()
    )
}

fn local(bench: &mut Bench) -> Result<()> {
    let count = bench.scaled(500) * PROCESSES;
    let commits = |is_ours| {
        let directory = scratch()?;
        let place = match is_ours {
            true => uri(directory.path(), ""),
            false => directory.path().display().to_string(),
        };
        let mut first = Workers::start(&place, 1)?;
        first.rate("create", 0)?;
        let rate = Workers::start(&place, PROCESSES)?.rate("commit", count)?;
        first.rate("expect", count).map(|_| rate)
    };
    let [sqlite, ours] = bench.medians(|| Ok([commits(false)?, commits(true)?]))?;
    bench.compare("commit_processes", ours, "SQLite", sqlite);

    // The first process stays, so plain SQLite need not make and remove its WAL for each connection.
    let (directory, store) = (scratch()?, scratch()?);
    let places = [
        directory.path().display().to_string(),
        uri(store.path(), ""),
    ];
    let prepare = |place: &String| {
        let mut first = Workers::start(place, 1)?;
        first.rate("create", 0)?;
        first.rate("load", READ_ROWS)?;
        anyhow::Ok((Workers::start(place, 1)?, first))
    };
    let (mut sqlite, mut ours) = (prepare(&places[0])?, prepare(&places[1])?);
    for (key, work, usual) in [
        ("connect", "connect", 5000),
        ("point_read_second_process", "read", 100_000),
    ] {
        let count = bench.scaled(usual);
        let mut round = || Ok([sqlite.0.rate(work, count)?, ours.0.rate(work, count)?]);
        round()?;
        let [sqlite, ours] = bench.medians(round)?;
        bench.compare(key, ours, "SQLite", sqlite);
    }
    Ok(())
}

fn on_nats(bench: &mut Bench) -> Result<()> {
    let (nats, directory) = (Nats::cluster(), scratch()?);
    let node = Store::builder(directory.path());
    node.log(nats.url("processes")).open()?.close()?;
    // Any other server adds a hop.
    let leader = [nats.ports[nats.settled_leader("processes")]];
    let log = Nats::url_at(&leader, "processes");
    let place = uri(directory.path(), &format!("&log={log}"));
    let (mut one, mut many) = (
        Workers::start(&place, 1)?,
        Workers::start(&place, PROCESSES)?,
    );
    one.rate("create", 0)?;
    let count = bench.scaled(250);
    let [alone, together] = bench.medians(|| {
        Ok([
            one.rate("commit", count)?,
            many.rate("commit", count * PROCESSES)?,
        ])
    })?;
    bench.compare("nats_processes", together, "one process", alone);
    let total = count * (PROCESSES + 1) * bench.rounds as u64;
    one.rate("expect", total).map(drop)
}
