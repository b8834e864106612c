//! Each worker is this program again, and loads the extension into its SQLite as any host would.

use std::io::{BufRead, BufReader, Write, stdin};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use pagewake::rusqlite;

use super::orders;
use crate::harness::rate;
use crate::store::reads::point_reads;
use crate::store::workload::{INDEX, Rows, TABLE, expect_rows, insert, load_plain, plain};

pub const READ_ROWS: u64 = 200_000;

/// Processes that each have a connection, and do a piece of work for each line of their input.
pub struct Workers(Vec<Child>);

impl Workers {
    /// `place` is a store's URI, or the directory of a plain database.
    pub fn start(place: &str, count: u64) -> Result<Self> {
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
    pub fn rate(&mut self, work: &str, count: u64) -> Result<f64> {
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
        let loaded = load_extension(&library()?);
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
            "group" => connection.execute_batch("PRAGMA pagewake_group_commit = ON")?,
            "orders-load" => orders::load(&connection, count)?,
            "orders" => orders::run(&mut connection, count, seed)?,
            "orders-check" => orders::check(&connection)?,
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

pub fn library() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("libpagewake.so"))
}

#[allow(unsafe_code)]
fn load_extension(library: &Path) -> Result<()> {
    let loader = rusqlite::Connection::open_in_memory()?;
    // SAFETY: the connection is open, and this only sets a flag in it.
    unsafe { rusqlite::ffi::sqlite3_enable_load_extension(loader.handle(), 1) };
    let path = library.to_string_lossy();
    Ok(loader.query_row("SELECT load_extension(?1)", [path], |_| Ok(()))?)
}

pub fn uri(directory: &Path, parameters: &str) -> String {
    format!(
        "file:{}/main.db?vfs=pagewake{parameters}",
        directory.display()
    )
}
