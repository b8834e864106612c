//! Fixed schedules. Their faults last until they have had their effect, however slow the machine is.

use std::time::Duration;

use super::kinds::Kind::{self, *};
use super::schedule::{Awaited, Fault, Lane, NodeRole, ServerRole};
use crate::cluster::network::Effect;
use crate::cluster::{Backend, nats};
use crate::node::lists::COMMIT_TIMEOUT;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Directed {
    /// An election and some takeovers, on NATS and on MinIO
    Short,
    /// A primary that only reads is cut off, and replaced
    DeposedPrimary,
    /// No node reaches the log until commits have timed out, and then they land
    LateCommits,
    /// A primary's appends do not reach the log, and it is replaced
    LostRequests,
    /// A rolling restart from NATS 2.10 to the newest, and a node that starts after each step
    Upgrade,
}

impl Directed {
    /// The servers and the only lane of each round.
    pub fn rounds(self) -> Vec<(Backend, Lane)> {
        let nats = nats::newest_program().map_or(Backend::OldestNats, |_| Backend::NewestNats);
        let deposed = Fault {
            is_quiet: true,
            ..until_takeover(IsolateNode)
        };
        let unanswered = Fault {
            lasts: COMMIT_TIMEOUT + Duration::from_secs(1),
            ..fault(CutAnswers)
        };
        match self {
            Self::Short => {
                let election = Fault {
                    awaits: Awaited::Election,
                    ..fault(IsolateServer)
                };
                let on_nats = vec![deposed.clone(), election, until_takeover(WipeNode)];
                let on_minio = vec![deposed, unanswered, until_takeover(PauseNode)];
                vec![(nats, on_nats), (Backend::Minio, on_minio)]
            }
            Self::DeposedPrimary => vec![(nats, vec![deposed; 2])],
            Self::Upgrade => {
                let upgrade = |server| Fault {
                    server: ServerRole::Numbered(server),
                    ..fault(UpgradeServer)
                };
                let restart = || Fault {
                    node: NodeRole::Follower(0),
                    ..fault(WipeNode)
                };
                let lane = (0..nats::SERVERS).flat_map(|server| [upgrade(server), restart()]);
                vec![(Backend::UpgradedNats, lane.collect())]
            }
            Self::LateCommits => {
                let outage = Fault {
                    kind: IsolateAllNodes,
                    ..unanswered
                };
                vec![(nats, vec![outage; 3])]
            }
            Self::LostRequests => {
                let unheard = Fault {
                    lasts: unanswered.lasts,
                    ..until_takeover(CutRequests)
                };
                vec![(nats, vec![unheard; 2])]
            }
        }
    }
}

fn fault(kind: Kind) -> Fault {
    Fault {
        kind,
        server: ServerRole::LogLeader,
        node: NodeRole::Primary,
        effect: Effect::Hold,
        is_reversed: false,
        is_quiet: false,
        follows_commit: true,
        rest_before: Duration::from_secs(1),
        lasts: Duration::from_secs(3),
        awaits: Awaited::Nothing,
    }
}

fn until_takeover(kind: Kind) -> Fault {
    Fault {
        awaits: Awaited::Takeover,
        ..fault(kind)
    }
}
