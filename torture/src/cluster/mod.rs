//! The servers and nodes of one round, and the network between them.

pub mod autopsy;
pub mod journal;
pub mod nats;
pub mod network;
mod observer;
pub mod process;

use std::io::{PipeWriter, Write};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pagewake::{Builder, ErrorKind};
use pagewake_tests::network::{Minio, Seaweed};
use parking_lot::Mutex;
use tempfile::TempDir;

use self::journal::{Journal, LOG_NAME};
use self::nats::Nats;
use self::network::{Host, Network};
use self::process::Process;
use crate::node::lists;

/// The last is a reader. The others are standbys, of which one becomes the primary.
pub const NODES: usize = 4;
/// How long anything may take while there is no fault.
pub const PATIENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, derive_more::Display)]
pub enum Backend {
    #[display("NATS 2.10")]
    OldestNats,
    #[display("the newest NATS")]
    NewestNats,
    #[display("NATS 2.10, then the newest")]
    UpgradedNats,
    #[display("MinIO")]
    Minio,
}

pub enum Servers {
    Nats(Nats),
    Minio(Box<Mutex<Minio>>),
}

/// A fault locks the process that it is applied to.
pub struct Cluster {
    pub nodes: Vec<Mutex<Process>>,
    node_inputs: Vec<PipeWriter>,
    pub servers: Servers,
    pub network: Arc<Network>,
    pub journal: Arc<Journal>,
    directory: TempDir,
}

impl Cluster {
    /// Returns once a primary has committed.
    pub fn start(backend: Backend, uses_wal: bool, journal: &Arc<Journal>) -> Result<Self> {
        // No fault is a power cut, so a disk would only make the rounds wait for each other's syncs.
        let directory = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new())?;
        let network = Arc::default();
        let start_nats = |program: &Path| Nats::start(program, directory.path(), &network, journal);
        let servers = match backend {
            Backend::Minio => Servers::Minio(Box::new(Minio::start().into())),
            Backend::NewestNats => Servers::Nats(start_nats(
                &nats::newest_program().context("the newest NATS is not installed")?,
            )?),
            _ => Servers::Nats(start_nats(&nats::oldest_program())?),
        };
        let mut cluster = Self {
            nodes: Vec::new(),
            node_inputs: Vec::new(),
            servers,
            network,
            journal: journal.clone(),
            directory,
        };
        cluster.patiently(|builder| lists::create(builder, uses_wal))?;
        observer::observe(&cluster.url(Host::Round)?, Arc::downgrade(journal))?;
        (0..NODES).try_for_each(|node| cluster.start_node(node))?;
        let has_committed = || !journal.facts().last_commit.is_zero();
        ensure!(
            journal.wait_until(PATIENCE, has_committed),
            "nobody commits"
        );
        Ok(cluster)
    }

    fn start_node(&mut self, node: usize) -> Result<()> {
        let (host, (input, writer)) = (Host::Node(node), std::io::pipe()?);
        let directory = self.directory.path().join(format!("node{node}"));
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["node", &node.to_string()]);
        command.arg(directory.join("store")).arg(self.url(host)?);
        command.arg(self.journal.clock.origin.as_nanos().to_string());
        command.args((node == NODES - 1).then_some("--read-only"));
        // A reader that is killed leaves its scratch directory behind.
        command.env("TMPDIR", &directory).stdin(input);
        let mut process = Process::new(command, directory, host, &self.journal);
        process.start()?;
        self.nodes.push(process.into());
        self.node_inputs.push(writer);
        Ok(())
    }

    fn server_ports(&self) -> Vec<u16> {
        match &self.servers {
            Servers::Nats(nats) => nats.client_ports(),
            Servers::Minio(minio) => vec![minio.lock().port],
        }
    }

    pub fn server_count(&self) -> usize {
        match &self.servers {
            Servers::Nats(_) => nats::SERVERS,
            Servers::Minio(_) => 1,
        }
    }

    /// The log's URL, by way of new proxies.
    fn url(&self, from: Host) -> Result<String> {
        let proxy = |(server, port)| self.network.proxy(from, Host::Server(server), port);
        let ports = self.server_ports().into_iter().enumerate().map(proxy);
        let ports = ports.collect::<Result<Vec<_>, _>>()?;
        Ok(match self.servers {
            Servers::Nats(_) => pagewake_tests::network::Nats::url_at(&ports, LOG_NAME),
            Servers::Minio(_) => Seaweed::url_at(ports[0], LOG_NAME),
        })
    }

    /// Gives `work` the store in an empty directory, and again for as long as it fails for a reason
    /// that can pass.
    pub fn patiently<T>(&self, work: impl Fn(Builder) -> pagewake::Result<T>) -> Result<T> {
        let (url, deadline) = (self.url(Host::Round)?, self.journal.clock.now() + PATIENCE);
        loop {
            let directory = TempDir::new_in(&self.directory)?;
            let error = match work(lists::builder(directory.path(), &url)) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let can_pass = matches!(
                error.kind(),
                ErrorKind::Unavailable | ErrorKind::OutcomeUnknown | ErrorKind::Busy
            );
            if !can_pass || self.journal.clock.now() > deadline {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_millis(250));
        }
    }

    /// Has the clients of a node append nothing until then.
    pub fn only_read_until(&self, node: usize, time: Duration) -> Result<()> {
        let line = format!("{}\n", time.as_millis());
        Ok((&self.node_inputs[node]).write_all(line.as_bytes())?)
    }

    /// Restarts what has crashed, as a service manager would. For a node, that fails the round.
    pub fn supervise(&self) -> Result<()> {
        let servers = match &self.servers {
            Servers::Nats(nats) => &nats.processes[..],
            Servers::Minio(_) => &[],
        };
        let hosts = (0..NODES).map(Host::Node).chain((0..).map(Host::Server));
        for (process, host) in self.nodes.iter().chain(servers).zip(hosts) {
            if let Some(mut process) = process.try_lock()
                && let Some(status) = process.exit_status()
            {
                match host {
                    Host::Node(_) => self.journal.complain(host, format!("crashed: {status}")),
                    _ => {
                        self.journal.note(host, format!("CRASHED: {status}"));
                        self.journal.facts().server_crashes += 1;
                    }
                }
                process.start()?;
            }
        }
        Ok(())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.network.close();
    }
}
