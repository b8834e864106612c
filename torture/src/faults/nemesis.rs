//! Applies one fault, and ends it.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::kinds::Kind;
use super::links;
use super::schedule::{Awaited, Fault, NodeRole, ServerRole};
use crate::cluster::nats::{self, Nats, SERVERS};
use crate::cluster::network::Host;
use crate::cluster::process::Process;
use crate::cluster::{Cluster, NODES, PATIENCE, Servers};

/// How long the servers have to recover before a fault that needs all of them is left out.
const RECOVERY: Duration = Duration::from_secs(20);
/// Lets the commits that are under way finish.
const QUIETING: Duration = Duration::from_millis(300);

/// A fault that really happened.
pub struct Applied {
    pub kind: Kind,
    pub start: Duration,
    pub end: Duration,
}

/// A fault, with the processes that have its roles.
struct Nemesis<'c> {
    cluster: &'c Cluster,
    fault: &'c Fault,
    server: usize,
    node: usize,
}

/// `None` if it had no effect: its process was down or had another fault, or its links were idle.
pub fn apply(cluster: &Cluster, fault: &Fault) -> Result<Option<Applied>> {
    let journal = &cluster.journal;
    if fault.follows_commit {
        let now = journal.clock.now();
        journal.wait_until(RECOVERY, || journal.facts().last_commit > now);
    }
    thread::sleep(fault.rest_before);
    let (primary, leaders) = {
        let facts = journal.facts();
        (facts.primary, facts.leaders)
    };
    let followers = Vec::from_iter((0..NODES).filter(|node| Some(*node) != primary));
    let node = match fault.node {
        NodeRole::Primary => primary.unwrap_or(followers[0]),
        NodeRole::Follower(index) => followers[index % followers.len()],
    };
    let server = match fault.server {
        ServerRole::LogLeader => leaders[0],
        ServerRole::LeaseLeader => leaders[1],
        ServerRole::Numbered(server) => server % cluster.server_count(),
    };
    let quieted = primary.filter(|_| fault.is_quiet);
    if let Some(primary) = quieted {
        cluster.only_read_until(primary, journal.clock.now() + PATIENCE)?;
        thread::sleep(QUIETING);
    }

    let Fault { kind, effect, .. } = *fault;
    let what = format!("{kind:?} (server {server}, node {node}, {effect:?}, quiet {quieted:?})");
    journal.note(Host::Round, format_args!("FAULT {what}"));
    let nemesis = Nemesis {
        cluster,
        fault,
        server,
        node,
    };
    let start = journal.clock.now();
    let has_happened = nemesis.strike()?;
    let end = journal.clock.now();
    let ending = if has_happened { "ENDED" } else { "VOID" };
    journal.note(Host::Round, format_args!("{ending} {what}"));
    if let Some(primary) = quieted {
        cluster.only_read_until(primary, Duration::ZERO)?;
    }
    Ok(has_happened.then_some(Applied { kind, start, end }))
}

impl Nemesis<'_> {
    fn strike(&self) -> Result<bool> {
        let (cluster, kind) = (self.cluster, self.fault.kind);
        let links = links::broken_by(self.fault, self.server, self.node, cluster.server_count());
        if !links.is_empty() {
            let rule = cluster.network.impose(links, self.fault.effect);
            self.let_it_last();
            cluster.network.lift(&rule);
            return Ok(rule.has_met_traffic());
        }
        match (kind, &cluster.servers) {
            (Kind::PauseNode | Kind::KillNode | Kind::WipeNode, _) => {
                self.strike_processes(&cluster.nodes[self.node..=self.node])
            }
            (Kind::KillAllServers, Servers::Nats(nats)) => self.strike_processes(&nats.processes),
            (Kind::WipeServer | Kind::UpgradeServer, Servers::Nats(nats)) => self.replace(nats),
            (_, Servers::Nats(nats)) => {
                self.strike_processes(&nats.processes[self.server..=self.server])
            }
            (Kind::PauseServer, Servers::Minio(minio)) => {
                minio.lock().signal("STOP");
                self.let_it_last();
                minio.lock().signal("CONT");
                Ok(true)
            }
            (_, Servers::Minio(minio)) => {
                minio.lock().kill();
                self.let_it_last();
                minio.lock().restart();
                Ok(true)
            }
        }
    }

    fn strike_processes(&self, processes: &[Mutex<Process>]) -> Result<bool> {
        let claimed = processes.iter().map(|process| {
            let mut process = process.try_lock_for(Duration::from_millis(100))?;
            process.is_running().then_some(process)
        });
        let Some(mut claimed) = claimed.collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        if matches!(self.fault.kind, Kind::PauseNode | Kind::PauseServer) {
            claimed
                .iter_mut()
                .for_each(|process| process.signal("STOP"));
            self.let_it_last();
            claimed
                .iter_mut()
                .for_each(|process| process.signal("CONT"));
            return Ok(true);
        }
        for process in &mut claimed {
            process.kill();
            if self.fault.kind == Kind::WipeNode {
                std::fs::remove_dir_all(&process.directory)?;
            }
        }
        self.let_it_last();
        claimed.iter_mut().try_for_each(|process| process.start())?;
        Ok(true)
    }

    /// Replaces a server's directory or its program as a careful operator would: only while the
    /// others are sound, and with time to catch up afterwards.
    fn replace(&self, nats: &Nats) -> Result<bool> {
        let await_health = |but: Option<usize>| {
            let is_sound = |server| Some(server) == but || nats.is_healthy(server);
            (self.cluster.journal).wait_until(RECOVERY, || (0..SERVERS).all(is_sound))
        };
        if !await_health(None) {
            return Ok(false);
        }
        let mut process = nats.processes[self.server].lock();
        if self.fault.kind == Kind::WipeServer {
            process.kill();
            std::fs::remove_dir_all(&process.directory)?;
        } else {
            let newest = nats::newest_program().context("the newest NATS is not installed")?;
            process.shut_down();
            process.command = nats.command(self.server, &newest)?;
        }
        self.let_it_last();
        await_health(Some(self.server));
        process.start()?;
        drop(process);
        await_health(None);
        Ok(true)
    }

    fn let_it_last(&self) {
        let journal = &self.cluster.journal;
        let start = journal.clock.now();
        thread::sleep(self.fault.lasts);
        journal.wait_until(PATIENCE, || {
            let facts = journal.facts();
            match self.fault.awaits {
                Awaited::Nothing => true,
                Awaited::Election => facts.elections.last() > Some(&start),
                Awaited::Takeover => (facts.promotions.last())
                    .is_some_and(|promoted| *promoted > start && facts.last_commit > *promoted),
            }
        });
    }
}
