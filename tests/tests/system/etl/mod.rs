//! Jobs, against real SQLite files, PostgreSQL, MariaDB and MySQL.

mod cases;
mod checksums;
mod chinook;
mod choosing;
mod compare;
mod delivery;
mod dry_run;
mod error_sources;
mod exact;
mod job_files;
mod kills;
mod late_rows;
pub mod masking;
mod random_changes;
mod receiver;
mod schema_changes;
mod server_settings;
mod service;
mod sinks;
mod sql_source;
mod statement_sinks;
mod steps;
mod sync;
mod table_sinks;
pub mod types;
mod upgrade;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pagewake::Store;
use pagewake_etl::{Event, Job, RunOptions, Stop};
use pagewake_tests::databases::{Database, Engine};
use serde_json::Value;

use crate::command::Sandbox;

const RUN: &[&str] = &["run", "job.yaml", "--once"];

/// Makes one test for each of the listed engines from a function that takes one.
macro_rules! on_engines {
    (@one [$(#[$attribute:meta])*] $test:ident $name:ident $engine:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            super::$test(pagewake_tests::databases::Engine::$engine);
        }
    };
    (@each $attributes:tt $test:ident [$($name:ident $engine:ident),+]) => {$(
        crate::etl::on_engines!(@one $attributes $test $name $engine);
    )+};
    ($engines:tt: $($(#[$attribute:meta])* $test:ident),+ $(,)?) => {$(
        mod $test {
            crate::etl::on_engines!(@each [$(#[$attribute])*] $test $engines);
        }
    )+};
}
pub(crate) use on_engines;

/// On one engine for each driver.
macro_rules! on_each_engine {
    ($($tests:tt)+) => {
        crate::etl::on_engines!([sqlite Sqlite, postgresql Postgresql, mariadb Mariadb]: $($tests)+);
    };
}
use on_each_engine;

/// On those and on MySQL itself.
macro_rules! on_each_engine_and_mysql {
    ($($test:ident),+ $(,)?) => {
        crate::etl::on_engines!([sqlite Sqlite, postgresql Postgresql, mariadb Mariadb, mysql8 Mysql8]: $($test),+);
    };
}
use on_each_engine_and_mysql;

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

    /// Runs `sync` from the database, and returns its totals.
    #[track_caller]
    fn sync(&self, options: &[&str]) -> String {
        let totals = self
            .sandbox
            .ok(&[&["sync", &self.db.url(), "s"], options].concat());
        totals.trim_end().to_owned()
    }

    /// Runs the job once, and returns what it said on standard error.
    #[track_caller]
    fn warnings(&self) -> String {
        let output = self.sandbox.run(RUN, b"");
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Holds what queries give in the store against what they give in the database.
    #[track_caller]
    fn assert_same(&self, sql: &str) {
        assert_eq!(
            self.store(sql),
            self.db.run(sql).replace("NULL", "").trim_end_matches('\n')
        );
    }

    /// The store's tables, apart from Pagewake's own.
    fn tables(&self) -> String {
        self.store("SELECT group_concat(name ORDER BY name) FROM sqlite_master WHERE type = 'table' AND name NOT GLOB '_pagewake*'")
    }

    /// Runs the job through the library, and calls `interfere` once, when a batch has committed.
    fn run_with(&self, interfere: impl FnOnce() + Send + 'static) {
        let interfere = Mutex::new(Some(interfere));
        let options = RunOptions::default().once(true).observer(move |event| {
            let due = interfere
                .lock()
                .unwrap()
                .take_if(|_| matches!(event, Event::Advanced { .. }));
            due.into_iter().for_each(|interfere| interfere());
        });
        let store = Store::builder(self.sandbox.path("s")).open().unwrap();
        Job::load(self.sandbox.path("job.yaml"))
            .unwrap()
            .run(&store, &options)
            .unwrap();
        store.close().unwrap();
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
