//! Draws a round's faults from its seed.
//!
//! A schedule names roles, such as the primary. Which process has a role when its fault is due
//! depends on timing, so a seed repeats the schedule and not the history.

use std::time::Duration;

use fastrand::Rng;

use super::kinds::Kind::{self, *};
use crate::cluster::Backend;
use crate::cluster::nats::SERVERS;
use crate::cluster::network::Effect;

/// More than a round has time for.
const FAULTS_PER_LANE: usize = 500;

const ON_NATS: &[Kind] = &[
    IsolateServer,
    IsolateServer,
    OneWayRoutes,
    OneWayRoutes,
    CutRoute,
    Split,
    Split,
    SlowServer,
    PauseServer,
    KillServer,
    KillAllServers,
    WipeServer,
];
const ON_MINIO: &[Kind] = &[IsolateAllNodes, PauseServer, KillServer];
/// The last needs several servers.
const ON_NODES: &[Kind] = &[
    IsolateNode,
    CutRequests,
    CutAnswers,
    SlowNode,
    PauseNode,
    KillNode,
    WipeNode,
    ConfineNode,
];

#[derive(Clone, Copy, Debug)]
pub enum ServerRole {
    LogLeader,
    LeaseLeader,
    Numbered(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum NodeRole {
    Primary,
    /// One of the others.
    Follower(usize),
}

/// What a fault waits for before it ends, besides its duration.
#[derive(Clone, Copy, Debug)]
pub enum Awaited {
    Nothing,
    Election,
    /// A commit on another node.
    Takeover,
}

/// Each kind uses the fields that make sense for it.
#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub server: ServerRole,
    pub node: NodeRole,
    pub effect: Effect,
    /// Picks the direction, or the other server.
    pub is_reversed: bool,
    /// The primary's clients only read while it lasts.
    pub is_quiet: bool,
    /// Whether it waits for a commit first, so that the store has recovered from the one before.
    pub follows_commit: bool,
    pub rest_before: Duration,
    pub lasts: Duration,
    pub awaits: Awaited,
}

/// The faults of one lane follow each other, and those of different lanes overlap.
pub type Lane = Vec<Fault>;

/// One lane each for the servers, the primary and the followers.
pub fn random(seed: u64, backend: Backend) -> Vec<Lane> {
    let rng = &mut Rng::with_seed(seed);
    let (on_servers, on_nodes) = match backend {
        Backend::Minio => (ON_MINIO, &ON_NODES[..ON_NODES.len() - 1]),
        _ => (ON_NATS, ON_NODES),
    };
    let mut lanes = vec![Lane::new(); 3];
    for _ in 0..FAULTS_PER_LANE {
        // An election starts after 4 to 9 s of silence, and a takeover after 2 s.
        lanes[0].push(Fault {
            follows_commit: true,
            rest_before: millis(rng, 3000..9000),
            lasts: millis(rng, 2000..12_000),
            ..draw(rng, on_servers)
        });
        lanes[1].push(Fault {
            node: NodeRole::Primary,
            follows_commit: true,
            rest_before: millis(rng, 500..4000),
            ..draw(rng, on_nodes)
        });
        lanes[2].push(Fault {
            node: NodeRole::Follower(rng.usize(..6)),
            is_quiet: false,
            ..draw(rng, on_nodes)
        });
    }
    if backend == Backend::UpgradedNats {
        let upgrades = (0..SERVERS).map(|server| Fault {
            kind: UpgradeServer,
            server: ServerRole::Numbered(server),
            rest_before: millis(rng, 1000..4000),
            lasts: millis(rng, 0..2000),
            ..lanes[0][server].clone()
        });
        let (upgrades, at) = (Vec::from_iter(upgrades), rng.usize(..3));
        lanes[0].splice(at..at, upgrades);
    }
    lanes
}

fn draw(rng: &mut Rng, kinds: &[Kind]) -> Fault {
    let kind = kinds[rng.usize(..kinds.len())];
    Fault {
        kind,
        server: match rng.u8(..4) {
            0 | 1 => ServerRole::LogLeader,
            2 => ServerRole::LeaseLeader,
            _ => ServerRole::Numbered(rng.usize(..SERVERS)),
        },
        node: match rng.bool() {
            true => NodeRole::Primary,
            false => NodeRole::Follower(rng.usize(..6)),
        },
        effect: match kind {
            SlowServer | SlowNode => Effect::Delay(millis(rng, 20..800)),
            // A reset would be noticed at both ends.
            OneWayRoutes | CutRequests | CutAnswers => [Effect::Hold, Effect::Lose][rng.usize(..2)],
            _ => [Effect::Hold, Effect::Lose, Effect::Reset][rng.usize(..3)],
        },
        is_reversed: rng.bool(),
        is_quiet: rng.u8(..3) == 0,
        follows_commit: false,
        rest_before: millis(rng, 500..2500),
        lasts: millis(rng, 500..5000),
        awaits: Awaited::Nothing,
    }
}

fn millis(rng: &mut Rng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}
