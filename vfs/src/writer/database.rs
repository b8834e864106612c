//! The state that all connections to one database share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::frames::Frames;
use super::locks::Locks;
use super::turns::Turns;
use super::volume::Ticket;
use crate::names;

pub struct Database {
    pub name: Arc<str>,
    pub journal: Arc<str>,
    pub wal: Arc<str>,
    pub frames: Mutex<Frames>,
    pub last_commit: LastCommit,
    pub locks: Mutex<Locks>,
    pub turns: Turns,
    /// The count of seals at the last write that may have decided a commit.
    pub decided_at: Mutex<Option<u64>>,
}

impl Database {
    pub fn new(name: &str, last_commit: Ticket) -> Self {
        Self {
            name: name.into(),
            journal: names::journal(name).into(),
            wal: names::wal(name).into(),
            frames: Mutex::default(),
            last_commit: LastCommit::new(last_commit),
            locks: Mutex::default(),
            turns: Turns::default(),
            decided_at: Mutex::default(),
        }
    }

    pub fn is_reserved(&self) -> bool {
        self.locks.lock().reserved
    }

    pub fn is_locked_exclusively(&self) -> bool {
        self.locks.lock().is_exclusive()
    }
}

/// The last commit to one database. It changes only under the pending record's lock.
pub struct LastCommit {
    pub ticket: AtomicU64,
    /// A WAL commit can be read before its commit point has given it a record.
    pub may_be_unsealed: AtomicBool,
}

impl LastCommit {
    pub fn new(ticket: Ticket) -> Self {
        Self {
            ticket: ticket.0.into(),
            may_be_unsealed: false.into(),
        }
    }

    pub fn note_unsealed(&self) {
        self.may_be_unsealed.store(true, Ordering::SeqCst);
    }

    pub fn note_sealed(&self, ticket: Ticket) {
        self.ticket.fetch_max(ticket.0, Ordering::SeqCst);
        self.may_be_unsealed.store(false, Ordering::SeqCst);
    }
}
