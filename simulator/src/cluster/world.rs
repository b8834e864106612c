//! What all parts of one run share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Result, anyhow};
use pagewake::internals::{self, Tuning};
use pagewake::{Builder, Cache, Store};
use pagewake_recoverylog::catch_panic;
use pagewake_recoverylog::scheduler::Signal;
use parking_lot::Mutex;

use super::history::History;
use super::network::client::{Client, Connection};
use super::network::link::Link;
use super::network::server::{Account, Server};
use super::setup::Setup;
use super::time::process::{Process, WallError};
use super::time::timeline::Timeline;
use crate::tally::Tally;

const CACHE_BYTES: usize = 256 << 10;

pub struct World {
    pub setup: Setup,
    pub timeline: Arc<Timeline>,
    pub server: Arc<Mutex<Server>>,
    pub history: Mutex<History>,
    pub tally: Mutex<Tally>,
    pub scratch: PathBuf,
    /// Takes the end of the run.
    pub verdict: Sender<Result<()>>,
    pub is_traced: bool,
}

/// What outlives a process.
pub struct Machine {
    pub name: String,
    pub link: Arc<Link>,
    pub wall_error: WallError,
    pub directory: PathBuf,
    rate: u64,
}

impl World {
    pub fn now(&self) -> Duration {
        self.timeline.now()
    }

    pub fn count(&self, what: impl Into<String>) {
        self.tally.lock().count(what);
    }

    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.is_traced {
            eprintln!("{:>12.6} {what}", self.now().as_secs_f64());
        }
    }

    /// Raised when a node changes its role.
    pub fn change(&self) -> Signal {
        Signal::of(&self.history)
    }

    pub fn finish(&self, verdict: Result<()>) {
        self.timeline.stop();
        let _ = self.verdict.send(verdict);
    }

    /// Ends the run if `work` finds a promise broken.
    pub fn check(&self, work: impl FnOnce() -> Result<()>) {
        if let Err(failure) = catch_panic(work).unwrap_or_else(|bug| Err(anyhow!("a panic: {bug}")))
        {
            self.finish(Err(anyhow!("{failure:#}, after {:.3?}", self.now())));
        }
    }

    pub fn machine(&self, name: &str) -> Result<Machine> {
        let rng = &mut self.timeline.random();
        let machine = Machine {
            name: name.into(),
            link: Arc::new(Link::new(self.setup.latency)),
            wall_error: Arc::new(AtomicI64::new(self.setup.wall_error(rng))),
            directory: self.scratch.join(name),
            rate: self.setup.rate(rng),
        };
        // With this file, a reader keeps its pages here too.
        std::fs::create_dir(&machine.directory)?;
        std::fs::write(machine.directory.join(internals::LOCK), "")?;
        Ok(machine)
    }

    pub fn start_process(&self, machine: &Machine) -> Client {
        let mut server = self.server.lock();
        server.accounts.push(Account::default());
        Client(Arc::new(Connection {
            process: Process::new(&self.timeline, machine.rate, machine.wall_error.clone()),
            link: machine.link.clone(),
            server: self.server.clone(),
            account: server.accounts.len() - 1,
            request_timeout: self.setup.request_timeout,
            slot_bytes: self.setup.slot_bytes,
        }))
    }

    pub fn builder(&self, machine: &Machine, client: &Client, dirty_bytes: usize) -> Builder {
        let setup = &self.setup;
        let mut builder = Store::builder(&machine.directory)
            .log("file:///simulated")
            .unencrypted()
            .lease(setup.lease)
            .commit_timeout(setup.commit_timeout)
            .unacknowledged_bytes(setup.unacknowledged_bytes)
            .cache(Cache::new(CACHE_BYTES));
        if let Some(retain) = setup.retain {
            builder = builder.retain(retain);
        }
        let tuning = Tuning {
            dirty_bytes,
            snapshot_tail_bytes: setup.snapshot_tail_bytes,
            ..Tuning::default()
        };
        let builder = internals::with_backend(builder, Arc::new(client.clone()));
        internals::with_environment(internals::tune(builder, tuning), client.process.clone())
    }
}
