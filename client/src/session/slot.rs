//! What a session knows of one database.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cache::Cache;
use crate::spool::Spool;

#[derive(Default)]
pub struct Slot {
    pub name: String,
    pub is_open: bool,
    /// The version that `cache` and `size` belong to, on the present wire.
    pub version: Option<u64>,
    pub cache: Cache,
    pub size: u64,
    /// The block after the last that was fetched. A miss there is taken for a scan.
    pub next_in_scan: u64,
    /// Until this uptime, a transaction may begin on the board's word.
    pub trusted_until: Duration,
    /// SQLite's own cache may differ from this version.
    pub is_stale: bool,

    pub is_in_transaction: bool,
    /// The wire was lost during the transaction, which cannot go on.
    pub is_cut_off: bool,
    /// The owner holds a shared lock for the transaction.
    pub is_locked: bool,
    pub turn: Turn,
    pub may_commit: bool,
    /// The transaction has read commits up to here, which the log may not hold yet.
    pub observed: u64,
    pub changes: Changes,
    /// The transaction is written, and only its commit point is still to come.
    pub is_prepared: bool,
    /// The connection's own WAL, which has only its own commits.
    pub wal: Option<Spool>,
    /// Where in the WAL the last frame of the prepared transaction starts.
    pub commit_frame: Option<u64>,
    /// The WAL has been started over since its frames were last read.
    pub is_wal_new: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Turn {
    #[default]
    None,
    /// It was taken on a guess, and SQLite has not asked for it yet.
    Offered,
    Held,
}

/// What a transaction has written.
#[derive(Default)]
pub struct Changes {
    /// By each block's index, its place in `bytes`.
    pub places: BTreeMap<u64, u64>,
    pub bytes: Spool,
    /// `None` until something is written.
    pub size: Option<u64>,
}

impl Slot {
    /// As the transaction sees it.
    pub fn current_size(&self) -> u64 {
        self.changes.size.unwrap_or(self.size)
    }

    pub fn clear_changes(&mut self) {
        self.changes.places.clear();
        self.changes.bytes.truncate(0);
        (self.changes.size, self.is_prepared, self.commit_frame) = (None, false, None);
    }

    pub fn forget_version(&mut self) {
        (self.version, self.cache, self.is_stale) = (None, Cache::default(), true);
        self.trusted_until = Duration::ZERO;
    }
}
