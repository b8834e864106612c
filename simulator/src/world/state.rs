//! Everything that one run of a script keeps.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use pagewake::Position;
use tempfile::TempDir;

use super::copying::Copying;
use super::node::{self, Cluster, Follower, Node};
use crate::machine::Storage;
use crate::model::{Model, Serial};
use crate::script::{Recovery, Setup};
use crate::tally::Tally;
use crate::workload::{SCHEMA, Settings};

/// A reader of the past that has read nothing yet.
pub(super) struct Pinned {
    pub reader: Follower,
    pub position: Position,
    pub since: Duration,
}

pub(super) struct World {
    pub primary: Node,
    /// A primary that has been replaced and does not know, and its successor's handoff.
    pub paused: Option<(Node, Position)>,
    pub standby: Option<Follower>,
    pub pinned: Option<Pinned>,
    pub stale: Option<PathBuf>,
    /// How to go on if the armed fault causes an error.
    pub plan: Recovery,
    /// A commit of this step that the store has refused.
    pub refused: Option<Serial>,
    pub settings: Settings,
    pub model: Model,
    pub copying: Copying,
    pub last_snapshot: Position,
    /// Where the newest primary began.
    pub handoff: Position,
    pub tally: Tally,
    // Last, so that the directories outlive the nodes.
    pub cluster: Cluster,
}

impl World {
    pub(super) fn new(setup: Setup) -> Result<Self> {
        let mut cluster = Cluster {
            setup,
            rng: Rng::with_seed(setup.seed),
            micros: Arc::default(),
            storage: Storage::new(setup.network, setup.slot_bytes),
            scratch: TempDir::new()?,
            directories_made: 0,
        };
        let (process, directory) = (cluster.process(), cluster.new_directory());
        let store = cluster
            .builder(&cluster.storage, &process, &directory)
            .open()?;
        for name in node::DATABASES {
            store
                .connect_to(name)?
                .execute_batch(&SCHEMA.replace('@', "main"))?;
        }
        Ok(Self {
            model: Model::new(store.position())?,
            primary: Node::new(store, process, directory),
            paused: None,
            standby: None,
            pinned: None,
            stale: None,
            plan: Recovery::default(),
            refused: None,
            settings: Settings::default(),
            copying: Copying::new(cluster.scratch.path()),
            last_snapshot: Position::default(),
            handoff: Position::default(),
            tally: Tally::default(),
            cluster,
        })
    }
}
