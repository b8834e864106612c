//! What the owner keeps for one session. It all goes when the socket closes.

use std::sync::Arc;

use pagewake_client::{Failure, FailureKind};
use pagewake_vfs::{Committed, Feed, Guest};

use super::registry::{Client, Registry};
use crate::api::commit::LocalHold;
use crate::api::local::Local;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub struct Session {
    pub registry: Arc<Registry>,
    pub client: Arc<Client>,
    pub slots: Vec<Slot>,
    /// Once the node is the primary.
    pub feed: Option<Arc<Feed>>,
    /// The last commit that it has not waited for. It may read that much before the log holds it.
    pub pipelined: u64,
    pub hold: Option<LocalHold>,
    /// The bytes that go with the reply.
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub struct Slot {
    /// The database as the client's transaction sees it, or its next one may.
    pub pinned: Option<Committed>,
    pub guest: Option<Guest>,
    pub has_turn: bool,
    /// No block before this may come in the commit under way.
    pub next_block: u64,
    /// Why an early part of the commit was refused.
    pub failure: Option<Failure>,
    /// Keeps the WAL's index built, and checkpoints the WAL.
    pub keeper: Option<rusqlite::Connection>,
}

impl Slot {
    pub fn version(&self) -> Option<u64> {
        Some(self.pinned.as_ref()?.view().version())
    }
}

impl Session {
    pub fn slot(&mut self, index: usize) -> Result<&mut Slot> {
        self.slots.get_mut(index).ok_or_else(Failure::unexpected)
    }

    pub fn name(&self, index: usize) -> Result<Arc<str>> {
        let name = self.client.names.lock().get(index).cloned();
        name.flatten().ok_or_else(Failure::unexpected)
    }

    pub fn feed(&mut self, local: &Local) -> Result<Arc<Feed>> {
        if let Some(feed) = &self.feed {
            return Ok(feed.clone());
        }
        let registry = Arc::downgrade(&self.registry);
        let feed = local.open.vfs.feed(move |ticket| {
            if let Some(registry) = registry.upgrade() {
                registry.announce(ticket.0);
            }
        });
        Ok(self.feed.insert(feed.map_err(failure)?).clone())
    }

    pub fn check_may_write(&self) -> Result<()> {
        match self.client.settings.read_only {
            true => Err(FailureKind::Config.saying(pagewake_vfs::VfsError::ReadOnly)),
            false => Ok(()),
        }
    }
}

pub fn failure(error: pagewake_vfs::VfsError) -> Failure {
    match error {
        pagewake_vfs::VfsError::Busy => Failure::locked(),
        _ => crate::error::Error::from(error).into(),
    }
}

pub fn standby() -> Failure {
    FailureKind::Standby.saying(pagewake_vfs::VfsError::Standby)
}
