//! Three nodes of dqlite, a SQLite that is replicated with Raft.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::process::Command;

use anyhow::{Result, ensure};
use pagewake_tests::network::{eventually, unused_port};
use tempfile::TempDir;

use crate::harness::{Running, run, scratch, seconds};
use crate::store::workload::{INDEX, Rows, TABLE};

pub struct Dqlite {
    _nodes: Vec<Running>,
    servers: String,
    rows: Rows,
    count: u64,
    directory: TempDir,
}

impl Dqlite {
    /// `None` if it is not installed.
    pub fn start() -> Result<Option<Self>> {
        let (directory, address) = (scratch()?, || format!("127.0.0.1:{}", unused_port()));
        let (servers, mut nodes) = ([address(), address(), address()], Vec::new());
        for server in &servers {
            let mut node = Command::new("dqlite-demo");
            node.args(["--api", &address(), "--db", server, "--dir"]);
            node.arg(directory.path());
            if !nodes.is_empty() {
                node.args(["--join", &servers[0]]);
            }
            match Running::start(&mut node) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
                node => nodes.push(node?),
            }
        }
        let cluster = Self {
            _nodes: nodes,
            servers: servers.join(","),
            rows: Rows::new(0),
            count: 0,
            directory,
        };
        eventually("three voters in dqlite's cluster", || {
            let roles = run(cluster.shell().arg(".cluster")).ok()?;
            (roles.matches("voter").count() == 3).then_some(())
        });
        run(cluster.shell().arg(format!("{TABLE}; {INDEX}")))?;
        Ok(Some(cluster))
    }

    fn shell(&self) -> Command {
        let mut shell = Command::new("dqlite");
        shell.args(["--servers", &self.servers, "events"]);
        shell
    }

    /// The rate of one-row commits from its shell, less the time that the shell takes to connect.
    pub fn commits(&mut self, count: u64) -> Result<f64> {
        let mut timed = |count| {
            let script = self.directory.path().join("script.sql");
            fs::write(&script, self.rows.script(count))?;
            seconds(|| run(self.shell().stdin(File::open(&script)?)).map(drop))
        };
        let taken = timed(count + 1)? - timed(1)?;
        self.count += count + 2;
        let found = run(self.shell().arg("SELECT count(*) FROM events"))?;
        ensure!(found.trim() == self.count.to_string(), "dqlite has {found}");
        Ok(count as f64 / taken)
    }
}
