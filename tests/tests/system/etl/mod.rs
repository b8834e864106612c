//! Jobs, against real SQLite files, PostgreSQL and MariaDB.

mod cases;
mod chinook;
mod job_files;
mod kills;
mod receiver;
mod service;
mod sinks;
mod sql_source;
mod statement_sinks;
mod steps;
mod sync;
mod types;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pagewake::Store;
use pagewake_etl::{Event, Job, RunOptions, Stop};
use pagewake_tests::databases::{Database, Engine};
use serde_json::Value;

use crate::command::Sandbox;

const RUN: &[&str] = &["run", "job.yaml", "--once"];

/// Makes one test for each engine from a function that takes one.
macro_rules! on_each_engine {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use pagewake_tests::databases::Engine;
            #[test]
            fn sqlite() {
                super::$test(Engine::Sqlite);
            }
            #[test]
            fn postgresql() {
                super::$test(Engine::Postgresql);
            }
            #[test]
            fn mariadb() {
                super::$test(Engine::Mariadb);
            }
        }
    )+};
}
use on_each_engine;

/// A directory with `job.yaml`, whose store is `s` and whose system `db` is a new database.
struct Site {
    sandbox: Sandbox,
    db: Database,
}

impl Site {
    fn new(engine: Engine, sql: &str) -> Self {
        let db = Database::new(engine);
        db.run(sql);
        Self {
            sandbox: Sandbox::new(),
            db,
        }
    }

    /// Writes the job, given what follows its systems.
    fn job(&self, rest: &str) {
        let text = format!(
            "store: s\nsystems:\n  db: {{ database_url: '{}' }}\n{rest}\n",
            self.db.url()
        );
        fs::write(self.sandbox.path("job.yaml"), text).unwrap();
    }

    /// Writes a job with one pipe, `p`, given the insides of its source and sink.
    fn pipe(&self, source: &str, sink: &str) {
        self.job(&format!(
            "pipes:\n  - name: p\n    source: {{ {source} }}\n    sink: {{ {sink} }}"
        ));
    }

    /// Runs the job once, and returns its totals.
    #[track_caller]
    fn run(&self) -> String {
        self.sandbox.ok(RUN).trim_end().to_owned()
    }

    #[track_caller]
    fn run_full(&self) -> String {
        self.sandbox
            .ok(&[RUN, &["--full"]].concat())
            .trim_end()
            .to_owned()
    }

    #[track_caller]
    fn fails(&self, status: i32, cause: &str) {
        self.sandbox.fails(RUN, status, cause);
    }

    /// Runs the job through the library, and stops it after exactly this many commits.
    fn run_batches(&self, batches: u32) {
        let (stop, committed) = (Stop::default(), AtomicU32::new(0));
        let options = RunOptions::default()
            .once(true)
            .stop(stop.clone())
            .observer(move |event| {
                if matches!(event, Event::Advanced { .. })
                    && committed.fetch_add(1, Ordering::Relaxed) + 1 == batches
                {
                    stop.request();
                }
            });
        let store = Store::builder(self.sandbox.path("s")).open().unwrap();
        assert!(
            Job::load(self.sandbox.path("job.yaml"))
                .unwrap()
                .run(&store, &options)
                .unwrap()
                .stopped
        );
        store.close().unwrap();
    }

    /// Runs SQL on the store, and returns its rows without the last line end.
    #[track_caller]
    fn store(&self, sql: &str) -> String {
        self.sandbox
            .ok(&["sql", "s", sql])
            .trim_end_matches('\n')
            .to_owned()
    }

    fn entities(&self, arguments: &[&str]) -> Vec<Value> {
        let lines = self.sandbox.ok(&[&["entities", "s"], arguments].concat());
        lines
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    fn pipes(&self) -> Value {
        pipes(&self.sandbox, &["s"])
    }
}

fn pipes(sandbox: &Sandbox, store: &[&str]) -> Value {
    let status: Value =
        serde_json::from_str(&sandbox.ok(&[&["status", "--json"], store].concat())).unwrap();
    status["jobs"].clone()
}

/// Starts the command, and sends SIGKILL `delay` after its batch number `batches` has committed.
/// Returns what it had said by then, or `None` if it ended first.
fn kill_after(
    sandbox: &Sandbox,
    arguments: &[&str],
    batches: usize,
    delay: Duration,
) -> Option<String> {
    let mut child = sandbox
        .command(arguments)
        .env("RUST_LOG", "pagewake_etl=debug")
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let mut said = String::new();
    for _ in 0..batches {
        lines
            .by_ref()
            .inspect(|line| said += &format!("{line}\n"))
            .find(|line| line.contains("batch committed"));
    }
    std::thread::sleep(delay);
    child.kill().unwrap();
    let status = child.wait().unwrap();
    assert!(
        status.success() || status.signal() == Some(9),
        "{said}{}",
        lines.collect::<String>()
    );
    (!status.success()).then_some(said)
}
