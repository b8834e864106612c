//! A store that is open for writes.

use std::fmt;
use std::path::Path;

use pagewake_recoverylog::Position;

use super::commit::Commit;
use super::joined::Backing;
use super::status::{Counters, Status};
use crate::error::Result;

/// The primary of a store. Clones share it.
///
/// It closes when [`close`](Self::close) is called, or when the last clone and connection are
/// dropped. During an outage of the log its calls fail, and afterwards the same connections go on.
///
/// Any number of processes can have one directory open. The first *owns* the store, and the others
/// reach it through a socket there. When the owner closes or dies, one of them succeeds it.
#[derive(Clone)]
pub struct Store(pub(crate) Backing);

/// Calls the method of that name on the owner, or on the way to it.
macro_rules! either {
    ($store:expr, $($call:tt)*) => {
        match &$store.0 {
            Backing::Owner(owner) => owner.$($call)*,
            Backing::Joined(joined) => joined.$($call)*,
        }
    };
}

impl Store {
    /// The position of the last record that the log has acknowledged.
    pub fn position(&self) -> Position {
        either!(self, position())
    }

    /// A handle that resolves once every commit made so far is acknowledged. After an
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown), it tells when the store has caught up.
    pub fn barrier(&self) -> Commit {
        match &self.0 {
            Backing::Owner(owner) => {
                let failure = owner.seal().err();
                Commit::new(owner.open.primary.recorder.clone(), None, failure)
            }
            Backing::Joined(joined) => {
                Commit::through(&joined.link, joined.session().barrier().map_err(Into::into))
            }
        }
    }

    /// Fails if the store has been closed or fenced, and for as long as it is cut off from its log
    /// or out of room. It does no I/O, except to ask another process that owns the store.
    pub fn check(&self) -> Result<()> {
        either!(self, check())
    }

    /// Takes a snapshot now, trims what it makes needless, and returns its position. Snapshots are
    /// also taken in the background, and commits go on during either. This one also reads back the
    /// files that it shares with older snapshots, and replaces any that is damaged.
    pub fn snapshot(&self) -> Result<Position> {
        either!(self, snapshot())
    }

    /// Deletes a database that no connection has open or attached, and frees its space. Snapshots
    /// keep it until the horizon has passed.
    pub fn remove_database(&self, name: &str) -> Result<()> {
        either!(self, remove_database(name))
    }

    /// Writes a database, as of its last commit, to a new plain SQLite file. Returns its size.
    pub fn export(&self, name: &str, file: impl AsRef<Path>) -> Result<u64> {
        either!(self, export(name, file.as_ref()))
    }

    /// Positions and sizes. It asks the log and the snapshots' place for theirs.
    pub fn status(&self) -> Result<Status> {
        either!(self, status())
    }

    /// What the process that owns the store has done since it opened it.
    pub fn counters(&self) -> Counters {
        either!(self, counters())
    }

    /// Waits for every commit, and lets a standby take over at once, unless other processes have
    /// the directory open. Clones and connections that remain fail from then on.
    ///
    /// If the log takes nothing for [`commit_timeout`](crate::Builder::commit_timeout), the commits
    /// that are still queued are given up, and this fails.
    pub fn close(self) -> Result<()> {
        either!(self, close())
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let directory = match &self.0 {
            Backing::Owner(owner) => &owner.open.primary.context.config.directory,
            Backing::Joined(joined) => joined.link.directory(),
        };
        write!(f, "Store({directory:?})")
    }
}
