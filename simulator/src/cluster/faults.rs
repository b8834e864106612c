//! Chooses the fault of a cycle, and injects it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;

use super::network::link::{CHANNELS, LinkFault, Trouble};
use super::node::{Duty, Ending, Node};
use super::nodes::Nodes;
use super::setup::{Setup, pick};

const HOUR_MILLIS: i64 = 3_600_000;
/// Longer than a pin lasts unless it is renewed, and than a step between records that is trusted.
const LONG_SUSPEND: Duration = Duration::from_secs(70 * 60);

#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub enum Kind {
    #[display("{_0}")]
    Link(Trouble),
    #[display("a pause")]
    Pause,
    #[display("a suspend")]
    Suspend,
    #[display("a suspend of 70 minutes")]
    LongSuspend,
    #[display("a wall clock that jumps by seconds")]
    NearJump,
    #[display("a wall clock that jumps by hours or years")]
    FarJump,
    #[display("a kill")]
    Kill,
    #[display("a kill and a lost directory")]
    LostDirectory,
    #[display("a close")]
    Close,
    #[display("a forced takeover")]
    Force,
    #[display("a full log")]
    FullLog,
}

const MAX_WEIGHT: u32 = 1000;
/// Restarts are rarer, since opening RocksDB takes as long as several other cycles.
const WEIGHTS: [(Kind, u32); 18] = [
    (Kind::Link(Trouble::Cut), 900),
    (Kind::Link(Trouble::Refusing), 900),
    (Kind::Link(Trouble::LosesRequests), 700),
    (Kind::Link(Trouble::LosesAnswers), 900),
    (Kind::Link(Trouble::Slow), 900),
    (Kind::Link(Trouble::LateRequests), 900),
    (Kind::Link(Trouble::LateAnswers), 900),
    (Kind::Link(Trouble::Flaky), 900),
    (Kind::Pause, 1000),
    (Kind::Suspend, 1000),
    (Kind::LongSuspend, 15),
    (Kind::NearJump, 485),
    (Kind::FarJump, 30),
    (Kind::Kill, 150),
    (Kind::LostDirectory, 50),
    (Kind::Close, 100),
    (Kind::Force, 130),
    (Kind::FullLog, 40),
];

#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub enum Target {
    #[display("the primary")]
    Primary,
    #[display("a standby")]
    Standby,
    #[display("the reader")]
    Reader,
    #[display("every node")]
    Everyone,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub target: Target,
    pub length: Duration,
    /// How long a wall clock stays far off. That must not keep the nodes from recovering.
    pub aftermath: Duration,
}

impl Fault {
    pub fn choose(rng: &mut Rng, setup: &Setup) -> Self {
        use Target::{Everyone, Primary, Reader, Standby};
        let kind = loop {
            let at = rng.usize(..WEIGHTS.len());
            if setup.kinds & 1 << at != 0 && rng.u32(..MAX_WEIGHT) < WEIGHTS[at].1 {
                break WEIGHTS[at].0;
            }
        };
        let target = match kind {
            Kind::LongSuspend | Kind::FullLog => Everyone,
            Kind::NearJump | Kind::FarJump => Primary,
            Kind::Force => Standby,
            Kind::Kill | Kind::LostDirectory | Kind::Close => {
                pick(rng, &[Primary, Primary, Primary, Primary, Standby, Reader])
            }
            _ => pick(
                rng,
                &[
                    Primary, Primary, Primary, Primary, Standby, Standby, Reader, Everyone,
                ],
            ),
        };
        // Most end before a standby takes over, some just about then, and some long after.
        let leases = match rng.u8(..20) {
            ..14 => 0.05 + rng.f32() * 0.65,
            14..18 => 0.7 + rng.f32() * 0.6,
            _ => 1.3 + rng.f32() * 1.7,
        };
        let length = match kind {
            Kind::LongSuspend => LONG_SUSPEND,
            _ => setup.lease.mul_f32(leases),
        };
        Self {
            kind,
            target,
            length,
            aftermath: length * rng.u32(1..100),
        }
    }

    fn victims(&self, nodes: &Nodes, rng: &mut Rng) -> Vec<Arc<Node>> {
        let role = |node: &Node| match node.duty() {
            Duty::Read => Target::Reader,
            _ if node.session().is_some_and(|open| open.is_primary()) => Target::Primary,
            _ => Target::Standby,
        };
        let all = nodes.all.iter().cloned();
        match self.target {
            Target::Everyone => all.collect(),
            target => {
                Vec::from_iter(rng.choice(Vec::from_iter(all.filter(|node| role(node) == target))))
            }
        }
    }

    /// Returns the true time at which it has ended.
    pub fn inject(&self, nodes: &Nodes, rng: &mut Rng) -> Duration {
        let (world, start) = (&nodes.world, nodes.world.now());
        let end = start + self.length;
        let mut channels = CHANNELS.to_vec();
        if rng.u8(..3) == 0 {
            rng.shuffle(&mut channels);
            channels.truncate(rng.usize(1..CHANNELS.len()));
        }
        for node in self.victims(nodes, rng) {
            world.trace(format_args!(
                "{self:?} on {}, {channels:?}",
                node.machine.name
            ));
            let wall_error = node.machine.wall_error.clone();
            let end_by = |ending, rng: &mut Rng| node.end(ending, nodes.next_duty(&node, rng), end);
            match self.kind {
                Kind::Link(trouble) => node.machine.link.add(LinkFault {
                    trouble,
                    channels: channels.clone(),
                    start,
                    end,
                }),
                Kind::Pause | Kind::Suspend | Kind::LongSuspend => {
                    if let Some(process) = node.process().filter(|process| !process.is_dead()) {
                        process.clock.freeze(start, end, self.kind != Kind::Pause);
                    }
                }
                Kind::NearJump => wall_error.store(world.setup.wall_error(rng), Relaxed),
                Kind::FarJump => {
                    let hours = pick(rng, &[2, 30, 9000]) * pick(rng, &[-1, 1]);
                    wall_error.store(hours * HOUR_MILLIS, Relaxed);
                    let near = world.setup.wall_error(rng);
                    (world.timeline).after(self.aftermath, move || wall_error.store(near, Relaxed));
                }
                Kind::Kill => end_by(Ending::Kill, rng),
                Kind::LostDirectory => end_by(Ending::KillAndLoseDirectory, rng),
                Kind::Close => end_by(Ending::Close, rng),
                Kind::Force if node.duty() == Duty::Follow && node.session().is_some() => {
                    node.reassign(Duty::TakeOver)
                }
                Kind::Force => node.end(Ending::Close, Duty::OpenByForce, start),
                Kind::FullLog => {
                    let mut server = world.server.lock();
                    server.quota = (end, server.stored_bytes);
                }
            }
        }
        match self.kind {
            Kind::Link(
                Trouble::Slow | Trouble::LateRequests | Trouble::LateAnswers | Trouble::Flaky,
            ) => end + self.length / 2,
            _ => end,
        }
    }
}
