//! Plays rounds side by side, and decides whether together they prove anything.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use crate::cluster::{Backend, nats};
use crate::faults::directed::Directed;
use crate::faults::kinds::Kind;
use crate::faults::nemesis::Applied;
use crate::faults::schedule;
use crate::history::{Outcome, Transaction};
use crate::round::{Plan, Round};

/// A run is given up after this many rounds have failed, or have been spoilt by NATS.
const MAX_BAD_ROUNDS: isize = 20;

#[derive(clap::Args)]
pub struct Random {
    /// How many faults to apply. A quarter of them must be partitions
    #[arg(long, default_value_t = 200)]
    faults: usize,
    /// The first round's seed. Each later round has the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many rounds run at once
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..))]
    clusters: u8,
    /// For how long each round applies faults
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..))]
    round_seconds: u64,
    /// The seed picks each round's servers from these
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "newest-nats,oldest-nats,upgraded-nats,minio"
    )]
    backends: Vec<Backend>,
}

pub struct Run {
    pub rounds: Vec<Round>,
    pub elapsed: Duration,
    wanted_faults: usize,
    wanted_partitions: usize,
}

/// A figure of a run, and the least that proves anything.
pub struct Count {
    pub name: &'static str,
    pub found: usize,
    pub needed: usize,
}

pub fn random(options: &Random, output: &Path) -> Result<Run> {
    let needs_newest = |backend| matches!(backend, &Backend::NewestNats | &Backend::UpgradedNats);
    ensure!(
        nats::newest_program().is_some() || !options.backends.iter().any(needs_newest),
        "the newest NATS is not installed: run `make servers`, or choose other backends"
    );
    let [faults, partitions, failed] = [0; 3].map(AtomicIsize::new);
    let wanted = options.faults as isize;
    let needs_more = || {
        (faults.load(Relaxed) < wanted || partitions.load(Relaxed) < wanted / 4)
            && failed.load(Relaxed) < MAX_BAD_ROUNDS
    };
    let count = |applied: &Applied, by: isize| {
        faults.fetch_add(by, Relaxed);
        partitions.fetch_add(by * isize::from(applied.kind.is_partition()), Relaxed);
    };
    let goes_on = |applied: &Applied| {
        count(applied, 1);
        needs_more()
    };
    let seeds = AtomicU64::new(options.seed);
    let next_round = |_| {
        let seed = needs_more().then(|| seeds.fetch_add(1, Relaxed))?;
        let backend = options.backends[seed as usize % options.backends.len()];
        let plan = Plan {
            seed,
            backend,
            lanes: schedule::random(seed, backend),
            length: Duration::from_secs(options.round_seconds),
        };
        let round = Round::play(&plan, &goes_on);
        if round.fault_of_nats.is_some() {
            round.faults.iter().for_each(|applied| count(applied, -1));
        }
        failed.fetch_add(
            (!round.failures().is_empty() || round.fault_of_nats.is_some()).into(),
            Relaxed,
        );
        Some(round)
    };
    play(
        options.clusters.into(),
        (options.faults, options.faults / 4),
        output,
        next_round,
    )
}

pub fn directed(schedule: Directed, output: &Path) -> Result<Run> {
    let rounds = schedule.rounds();
    let wanted_faults = rounds.iter().map(|(_, lane)| lane.len()).sum();
    let next_round = |(worker, played): (usize, usize)| {
        let (backend, lane) = (played == 0).then(|| rounds[worker].clone())?;
        let plan = Plan {
            seed: worker as u64,
            backend,
            lanes: vec![lane],
            length: Duration::MAX,
        };
        Some(Round::play(&plan, &|_| true))
    };
    play(rounds.len(), (wanted_faults, 0), output, next_round)
}

/// `next_round` is given a worker's number, and how many rounds that has played.
fn play(
    workers: usize,
    (wanted_faults, wanted_partitions): (usize, usize),
    output: &Path,
    next_round: impl Fn((usize, usize)) -> Option<Round> + Sync,
) -> Result<Run> {
    std::fs::create_dir_all(output)?;
    let work = |worker| {
        let mut rounds = Vec::new();
        while let Some(round) = next_round((worker, rounds.len())) {
            let (seed, backend, faults) = (round.seed, round.backend, round.faults.len());
            match round.failures().first().cloned().or(round.excuse()) {
                None => eprintln!("seed {seed} on {backend}: passed {faults} faults"),
                Some(trouble) => {
                    eprintln!("{trouble}");
                    round.save(output)?;
                }
            }
            rounds.push(round);
        }
        anyhow::Ok(rounds)
    };
    let (start, mut rounds) = (Instant::now(), Vec::new());
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..workers).map(|worker| scope.spawn(move || work(worker))));
        workers.into_iter().try_for_each(|worker| {
            rounds.extend(worker.join().map_err(|_| anyhow!("a round panicked"))??);
            anyhow::Ok(())
        })
    })?;
    rounds.sort_by_key(|round| round.seed);
    Ok(Run {
        rounds,
        elapsed: start.elapsed(),
        wanted_faults,
        wanted_partitions,
    })
}

impl Run {
    /// A round whose log NATS has damaged cannot be checked to its end, so nothing of it counts.
    fn counted_rounds(&self) -> impl Iterator<Item = &Round> {
        self.rounds
            .iter()
            .filter(|round| round.fault_of_nats.is_none())
    }

    pub fn faults_by_kind(&self) -> BTreeMap<Kind, usize> {
        let mut counts = BTreeMap::new();
        for fault in self.counted_rounds().flat_map(|round| &round.faults) {
            *counts.entry(fault.kind).or_default() += 1;
        }
        counts
    }

    pub fn counts(&self) -> Vec<Count> {
        let sum = |of: fn(&Round) -> usize| self.counted_rounds().map(of).sum();
        let transactions = |is_counted: fn(&&Transaction) -> bool| {
            let all = self
                .counted_rounds()
                .flat_map(|round| &round.history.transactions);
            all.filter(is_counted).count()
        };
        let partitions = |r: &Round| r.faults.iter().filter(|f| f.kind.is_partition()).count();
        let (wanted, rounds) = (self.wanted_faults, self.counted_rounds().count());
        let on_nats: usize = sum(|r| usize::from(r.backend != Backend::Minio) * r.faults.len());
        let count = |name, found, needed| Count {
            name,
            found,
            needed,
        };
        vec![
            count("rounds", rounds, 1),
            count("faults", sum(|r| r.faults.len()), wanted),
            count("partitions", sum(partitions), self.wanted_partitions),
            count("commits", transactions(|t| t.is_commit()), 2 * wanted),
            count(
                "reads on a primary",
                transactions(|t| t.is_ok() && t.on_primary && !t.is_commit()),
                2 * wanted,
            ),
            count(
                "reads on standbys and readers",
                transactions(|t| t.is_ok() && !t.on_primary),
                2 * wanted,
            ),
            count(
                "failures",
                transactions(|t| t.outcome == Outcome::Failed),
                0,
            ),
            count(
                "unknown outcomes",
                transactions(|t| t.outcome == Outcome::Unknown),
                wanted / 50,
            ),
            // The first primary and the first leader of a round replace nobody.
            count(
                "takeovers",
                sum(|r| r.facts.promotions.len().saturating_sub(1)),
                wanted / 20,
            ),
            count(
                "live primaries fenced",
                sum(|r| r.facts.fences),
                wanted / 100,
            ),
            count(
                "elections of the log's leader",
                sum(|r| r.facts.elections.len().saturating_sub(1)),
                on_nats / 100,
            ),
            count("snapshots seen", sum(|r| r.facts.snapshots), rounds),
            count(
                "trims seen",
                sum(|r| r.facts.trims),
                rounds.max(wanted / 40),
            ),
            count(
                "sweeps seen",
                sum(|r| r.facts.sweeps),
                rounds.max(wanted / 40),
            ),
            count("crashes of a server", sum(|r| r.facts.server_crashes), 0),
            count(
                "other rounds, whose log NATS damaged",
                self.rounds.len() - rounds,
                0,
            ),
        ]
    }

    /// The run has passed if there are none.
    pub fn failures(&self) -> Vec<String> {
        let too_low = self.counts().into_iter().filter(|c| c.found < c.needed);
        let too_low = too_low.map(|c| format!("too few {}: {} of {}", c.name, c.found, c.needed));
        let in_rounds = self.rounds.iter().flat_map(Round::failures);
        in_rounds.chain(too_low).collect()
    }
}
