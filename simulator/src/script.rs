//! What a simulation does, step by step. As text, a script is one JSON value per line.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::machine::CallKind::{Fetch, Log, Snapshots, Vfs};
use crate::machine::{CallKind, Effect, Trap};
use crate::workload::{self, Settings, Statement, pick};

const STEPS: usize = 70;

#[derive(Clone, Debug)]
pub struct Script {
    pub setup: Setup,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// Decides what the steps leave open: when background work runs, and what a power cut keeps.
    pub seed: u64,
    /// A replicated log with a lease, and not segment files.
    pub network: bool,
    pub slot_bytes: usize,
    pub record_bytes: usize,
    pub dirty_bytes: usize,
    pub snapshot_tail_bytes: u64,
    pub cache_bytes: usize,
    /// Background work gets a turn at one VFS call in so many.
    pub background_odds: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Reconnects with other pragmas.
    Configure(Settings),
    Transact(Vec<Statement>, End),
    /// Opens a transaction on the second database, and spills it, while others go on.
    Linger(Vec<Statement>),
    /// Ends that transaction.
    Settle(End),
    /// SQL that moves pages about and leaves the contents as they are.
    Upkeep(String),
    /// Waits for the pipelined commits.
    Acknowledge,
    /// Reads the primary on connections that never write.
    Peek,
    Background,
    Snapshot,
    /// Adds so many rows to a source, and runs a job that appends them to the store.
    Copy(u32),
    /// Lets the standby catch up, and reads it.
    Follow,
    /// As `Follow`, first with a fetch that fails after so many. The flag starts a new standby.
    FollowThroughFault(u32, bool),
    /// Reads the store as of an earlier commit, which the number picks.
    Restore(u32),
    /// Opens the store as of an earlier commit, and reads nothing yet.
    Pin(u32),
    /// Reads that, whatever has been swept since.
    ReadPinned,
    Verify,
    /// Damages a copy of the log or the snapshots, at a place that the number picks, and opens it.
    Damage(DamageKind, u64),
    /// Sets a fault that a later step will hit, and says how to go on if it causes an error.
    Arm(Trap, Recovery),
    Crash(Recovery),
    Close(Directory),
    /// Pauses the primary, and has another take over.
    TakeOver,
    /// Lets the paused primary go on.
    Wake,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    Commit,
    Pipelined,
    Rollback,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DamageKind {
    Log,
    /// A bit that flipped before the slot's checksum was made, so that only the chain can tell.
    Record,
    Snapshot,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Recovery {
    /// A primary that lives goes on once the fault has ended, and is not replaced.
    #[serde(default)]
    pub heals: bool,
    pub power_loss: bool,
    pub directory: Directory,
    /// A fault that the first attempt to recover meets.
    pub trap: Option<Trap>,
}

/// What the next primary starts from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Directory {
    #[default]
    Kept,
    Lost,
    Stale,
    Standby,
}

impl From<Directory> for Recovery {
    fn from(directory: Directory) -> Self {
        Self {
            directory,
            ..Self::default()
        }
    }
}

impl Script {
    pub fn generate(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut script = Self::empty(seed, rng);
        while script.steps.len() < STEPS {
            script.extend(rng);
        }
        script
    }

    /// Each few bytes give a few steps, so that a small change to the bytes is a small one here.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut seeds =
            (bytes.as_chunks().0.iter()).map(|pair| u64::from(u16::from_le_bytes(*pair)));
        let seed = seeds.next().unwrap_or_default();
        let mut script = Self::empty(seed, &mut Rng::with_seed(seed));
        for seed in seeds.take(STEPS) {
            script.extend(&mut Rng::with_seed(seed));
        }
        script
    }

    fn empty(seed: u64, rng: &mut Rng) -> Self {
        let setup = Setup {
            seed,
            network: rng.bool(),
            slot_bytes: pick(rng, &[700, 4 << 10, 64 << 10]),
            record_bytes: pick(rng, &[4 << 10, 16 << 10, 4 << 20]),
            dirty_bytes: pick(rng, &[24 << 10, 256 << 10, 32 << 20]),
            snapshot_tail_bytes: pick(rng, &[60 << 10, 400 << 10, 1 << 40]),
            cache_bytes: pick(rng, &[0, 64 << 10, 4 << 20]),
            background_odds: pick(rng, &[3, 40, 100_000]),
        };
        let steps = vec![Step::Configure(Settings::random(rng))];
        Self { setup, steps }
    }

    fn extend(&mut self, rng: &mut Rng) {
        let network = self.setup.network;
        let transact = |rng: &mut Rng| {
            use End::{Commit, Pipelined, Rollback};
            let end = pick(rng, &[Commit, Commit, Pipelined, Pipelined, Rollback]);
            Step::Transact(workload::transaction(rng, &[0, 0, 1]), end)
        };
        let linger = |rng: &mut Rng| Step::Linger(workload::transaction(rng, &[1]));
        let arm = |rng: &mut Rng, sites: &[CallKind]| {
            Step::Arm(trap(rng, network, sites), recovery(rng, network))
        };
        let crash = |rng: &mut Rng| Step::Crash(recovery(rng, network));
        let configure = |rng: &mut Rng| Step::Configure(Settings::random(rng));
        let upkeep = |rng: &mut Rng| Step::Upkeep(workload::upkeep(rng));
        let anywhere = [Vfs, Log];
        let steps = match rng.u8(..112) {
            100..105 => vec![
                Step::Snapshot,
                transact(rng),
                Step::Crash(Directory::Lost.into()),
                pick(
                    &mut rng.fork(),
                    &[arm(rng, &[Fetch]), crash(rng), Step::Snapshot],
                ),
                transact(rng),
                pick(&mut rng.fork(), &[upkeep(rng), transact(rng)]),
            ],
            105..109 => vec![
                Step::FollowThroughFault(rng.u32(..6), true),
                transact(rng),
                Step::FollowThroughFault(rng.u32(..2), false),
            ],
            109..112 => vec![
                Step::Snapshot,
                Step::Pin(rng.u32(..)),
                upkeep(rng),
                Step::Snapshot,
                transact(rng),
                Step::Snapshot,
                Step::Snapshot,
                Step::ReadPinned,
            ],
            0..6 => vec![transact(rng)],
            6..9 => vec![
                transact(rng),
                Step::Peek,
                transact(rng),
                Step::Peek,
                crash(rng),
            ],
            9..14 => {
                let trap = Trap {
                    site: Log,
                    after: rng.u32(..4),
                    effect: match network {
                        true => pick(rng, &[Effect::Outage, Effect::LateAppend]),
                        false => Effect::DiskFull,
                    },
                };
                let arm = Step::Arm(trap, recovery(rng, network));
                vec![arm, transact(rng), transact(rng), transact(rng)]
            }
            14..36 => vec![arm(rng, &anywhere), transact(rng), transact(rng)],
            36..40 => vec![arm(rng, &anywhere), upkeep(rng)],
            40..44 => vec![arm(rng, &[Snapshots, Log]), Step::Snapshot],
            44..46 => {
                let trap = Trap {
                    site: Vfs,
                    after: rng.u32(..500),
                    effect: Effect::Crash,
                };
                let traps = [Step::Arm(trap, recovery(rng, network)), arm(rng, &[Log])];
                vec![
                    pick(rng, &traps),
                    Step::Copy(rng.u32(20..60)),
                    Step::Copy(1),
                ]
            }
            46..48 => vec![arm(rng, &anywhere), configure(rng), transact(rng)],
            48..62 => vec![transact(rng), crash(rng)],
            62..66 => vec![linger(rng), transact(rng), crash(rng)],
            66..69 => vec![linger(rng), Step::Snapshot, crash(rng)],
            69..72 => vec![
                linger(rng),
                transact(rng),
                Step::Settle(pick(rng, &[End::Commit, End::Rollback])),
            ],
            72..76 => vec![configure(rng)],
            76..79 => vec![upkeep(rng)],
            79..82 => vec![Step::Snapshot],
            82..85 => vec![pick(rng, &[Step::Acknowledge, Step::Background])],
            85..89 => vec![Step::Follow],
            89..91 => vec![Step::Restore(rng.u32(..))],
            91 => vec![Step::Verify],
            92..95 => {
                use DamageKind as Kind;
                let kind = pick(rng, &[Kind::Log, Kind::Record, Kind::Snapshot]);
                vec![Step::Damage(kind, rng.u64(..))]
            }
            95..97 => vec![Step::Close(recovery(rng, network).directory)],
            _ => {
                let meanwhile = pick(rng, &[Step::Snapshot, Step::Background]);
                vec![
                    transact(rng),
                    Step::TakeOver,
                    transact(rng),
                    meanwhile.clone(),
                    meanwhile,
                    Step::Wake,
                ]
            }
        };
        self.steps.extend(steps);
    }
}

fn trap(rng: &mut Rng, network: bool, sites: &[CallKind]) -> Trap {
    use Effect::*;
    let site = pick(rng, sites);
    let (longest, effects): (u32, &[Effect]) = match site {
        Vfs => (400, &[Crash]),
        Snapshots => (20, &[Crash, Crash, IoError]),
        Fetch => (6, &[Crash, IoError, Outage]),
        Log if network => (
            8,
            &[
                Crash,
                CrashAfter,
                Outage,
                LostRequest,
                LostAck,
                LateAppend,
                RepeatedAppend,
            ],
        ),
        Log => (24, &[Crash, Crash, CrashAfter, DiskFull, IoError]),
    };
    let scale = rng.u32(1..=longest);
    Trap {
        site,
        after: rng.u32(..scale),
        effect: pick(rng, effects),
    }
}

fn recovery(rng: &mut Rng, network: bool) -> Recovery {
    use Directory::*;
    Recovery {
        heals: rng.u8(..3) > 0,
        power_loss: rng.bool(),
        directory: pick(rng, &[Kept, Kept, Kept, Kept, Lost, Lost, Stale, Standby]),
        trap: (rng.u8(..4) == 0).then(|| trap(rng, network, &[Vfs, Log, Snapshots, Fetch])),
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", serde_json::json!(self.setup))?;
        (self.steps.iter()).try_for_each(|step| writeln!(f, "{}", serde_json::json!(step)))
    }
}

impl FromStr for Script {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut lines = text.lines().filter(|line| !line.trim().is_empty());
        let setup = serde_json::from_str(lines.next().context("the script is empty")?)?;
        let step = |line| serde_json::from_str(line).with_context(|| format!("not a step: {line}"));
        Ok(Self {
            setup,
            steps: lines.map(step).collect::<anyhow::Result<_>>()?,
        })
    }
}
