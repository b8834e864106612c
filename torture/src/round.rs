//! One round: a fresh cluster, its faults, the calm after them, and a last recovery.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use pagewake::ErrorKind;
use parking_lot::Mutex;

use crate::check::{Anomaly, AnomalyKind, check, lack_of_progress};
use crate::cluster::journal::{Facts, Journal};
use crate::cluster::network::Host;
use crate::cluster::{Backend, Cluster, NODES, PATIENCE, Servers, autopsy};
use crate::faults::nemesis::{self, Applied};
use crate::faults::schedule::Lane;
use crate::history::{History, Outcome, Step, Transaction};
use crate::node::lists;

const SUPERVISION: Duration = Duration::from_millis(500);

pub struct Plan {
    pub seed: u64,
    pub backend: Backend,
    pub lanes: Vec<Lane>,
    /// No fault starts after this.
    pub length: Duration,
}

pub struct Round {
    pub seed: u64,
    pub backend: Backend,
    pub faults: Vec<Applied>,
    pub facts: Facts,
    pub history: History,
    pub anomalies: Vec<Anomaly>,
    /// Evidence that the servers have damaged the log.
    pub fault_of_nats: Option<String>,
}

impl Round {
    /// `goes_on` hears of each fault that was applied, and says whether its lane should apply more.
    pub fn play(plan: &Plan, goes_on: &(impl Fn(&Applied) -> bool + Sync)) -> Self {
        let (journal, faults) = (Arc::new(Journal::start()), Mutex::default());
        let mut history = History {
            nodes: NODES,
            ..History::default()
        };
        let uses_wal = fastrand::Rng::with_seed(plan.seed).bool();
        let mut fault_of_nats = None;
        let played = Cluster::start(plan.backend, uses_wal, &journal).and_then(|cluster| {
            let applied = apply_faults(&cluster, plan, &faults, goes_on);
            history.healed = journal.clock.now();
            let finished =
                (applied.and_then(|()| finish(&cluster, &mut history))).or_else(|error| {
                    match error.downcast_ref().map(pagewake::Error::kind) {
                        Some(ErrorKind::Damaged) => {
                            journal.note_refusal(Host::Round, format_args!("{error:#}"))
                        }
                        _ => return Err(error),
                    }
                    Ok(())
                });
            if let Servers::Nats(nats) = &cluster.servers
                && !journal.facts().refusals.is_empty()
            {
                fault_of_nats = autopsy::fault_of(nats);
            }
            finished
        });
        if let Err(error) = played {
            journal.complain(Host::Round, format_args!("{error:#}"));
        }
        let mut facts = std::mem::take(&mut *journal.facts());
        history.transactions =
            Vec::from_iter(std::mem::take(&mut facts.transactions).into_values());
        history.transactions.sort_by_key(|t| t.invoked);
        Self {
            seed: plan.seed,
            backend: plan.backend,
            faults: faults.into_inner(),
            anomalies: check(&history),
            fault_of_nats,
            facts,
            history,
        }
    }

    /// The first anomaly of each kind, and the first complaints. If NATS has damaged the log, the
    /// store may refuse to go on. A wrong answer is a failure even then.
    pub fn failures(&self) -> Vec<String> {
        let mut anomalies = Vec::from_iter(&self.anomalies);
        let mut errors = Vec::from_iter(&self.facts.complaints);
        match self.fault_of_nats {
            Some(_) => anomalies.retain(|anomaly| anomaly.kind != AnomalyKind::NoProgress),
            None => errors.extend(&self.facts.refusals),
        }
        anomalies.sort_by_key(|anomaly| anomaly.kind);
        let kinds = anomalies.chunk_by(|one, other| one.kind == other.kind);
        let anomalies = kinds.map(|alike| format!("{} ({} in all)", alike[0], alike.len()));
        let failures = anomalies.chain(errors.into_iter().take(3).cloned());
        let place = format!("seed {} on {}", self.seed, self.backend);
        failures.map(|text| format!("{place}: {text}")).collect()
    }

    /// What NATS did, and what Pagewake said to it.
    pub fn excuse(&self) -> Option<String> {
        let (evidence, refusal) = (self.fault_of_nats.as_ref()?, self.facts.refusals.first()?);
        let (seed, backend) = (self.seed, self.backend);
        Some(format!(
            "seed {seed} on {backend}: NATS damaged the log: {evidence}. Refused by {refusal}"
        ))
    }

    pub fn save(&self, output: &Path) -> Result<()> {
        let path = output.join(format!("seed-{}", self.seed));
        std::fs::write(path.with_extension("log"), &self.facts.text)?;
        let history = serde_json::to_vec(&self.history)?;
        Ok(std::fs::write(path.with_extension("json"), history)?)
    }
}

fn apply_faults(
    cluster: &Cluster,
    plan: &Plan,
    faults: &Mutex<Vec<Applied>>,
    goes_on: &(impl Fn(&Applied) -> bool + Sync),
) -> Result<()> {
    let clock = cluster.journal.clock;
    let end = clock.now().saturating_add(plan.length);
    let is_sound = || cluster.journal.facts().refusals.is_empty();
    let follow = |lane: &Lane| {
        for fault in lane.iter().take_while(|_| is_sound() && clock.now() < end) {
            if let Some(applied) = nemesis::apply(cluster, fault)? {
                let goes_on = goes_on(&applied);
                faults.lock().push(applied);
                if !goes_on {
                    break;
                }
            }
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let lanes = Vec::from_iter(plan.lanes.iter().map(|lane| scope.spawn(|| follow(lane))));
        while !lanes.iter().all(|lane| lane.is_finished()) {
            cluster.supervise()?;
            thread::sleep(SUPERVISION);
        }
        (lanes.into_iter()).try_for_each(|lane| lane.join().ok().context("a fault panicked")?)
    })
}

/// Waits for the store to come back, kills every node, and reads what the log has kept.
fn finish(cluster: &Cluster, history: &mut History) -> Result<()> {
    let journal = &cluster.journal;
    journal.note(Host::Round, "HEALED");
    journal.wait_until(PATIENCE, || {
        let has_failed = cluster.supervise().is_err() || !journal.facts().refusals.is_empty();
        let facts = journal.facts();
        let later = (facts.transactions.values()).filter(|t| t.invoked > history.healed);
        history.transactions = later.cloned().collect();
        has_failed || lack_of_progress(history).is_none() && facts.trims > 0 && facts.sweeps > 0
    });
    if let Servers::Nats(nats) = &cluster.servers {
        nats.check_connections(&cluster.network)?;
    }
    cluster.nodes.iter().for_each(|node| node.lock().kill());

    let invoked = journal.clock.now();
    let read_all = |builder: pagewake::Builder| {
        let store = builder.create(false).open()?;
        let lists = 0..=lists::newest_list(invoked);
        let mut steps = Vec::from_iter(lists.map(|list| Step::Read(list, Vec::new())));
        lists::read(&store.connect()?, &mut steps)?;
        store.close().map(|()| steps)
    };
    let steps = cluster.patiently(read_all).context("the last recovery")?;
    history.last_read = Some(Transaction {
        node: NODES,
        on_primary: true,
        invoked,
        completed: Some(journal.clock.now()),
        outcome: Outcome::Ok,
        steps,
    });
    let verified = cluster.patiently(|builder| builder.verify());
    verified.map(drop).context("verify")
}
