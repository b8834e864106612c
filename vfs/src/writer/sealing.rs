//! The state that all files of a primary share, and the sealing of its records.
//!
//! [`WriterVfs::commit`] is where a commit is sealed.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::database::Database;
use super::deferral::{self, Deferred};
use super::feed::{Feed, Touched};
use super::pending::PendingRecord;
use super::volume::{CommitKind, Receipt, Ticket, Volume};
use crate::block::{Block, Blocks};
use crate::error::{Result, VfsError};
use crate::names::MAX_DATABASES;

#[derive(Clone, Copy, Debug)]
pub struct WriterLimits {
    /// The pending record is sealed once it holds this much.
    pub record_bytes: usize,
    /// The most that one database may hold in uncommitted writes.
    pub uncommitted_bytes: usize,
}

#[derive(Default)]
pub struct Counters {
    pub commits: AtomicU64,
    pub batches: AtomicU64,
    pub journals_opened: AtomicU64,
}

pub struct WriterVfs {
    pub(super) volume: Arc<dyn Volume>,
    pub(super) limits: WriterLimits,
    pub(super) pending: Mutex<PendingRecord>,
    pub(super) databases: Mutex<BTreeMap<Arc<str>, Weak<Database>>>,
    /// How many databases each connection has open here.
    pub(super) connections: Mutex<BTreeMap<usize, usize>>,
    /// The last record that may hold a commit, to any database.
    newest_commit: AtomicU64,
    /// How often a record has been sealed. It changes only under the pending record's lock.
    seals: AtomicU64,
    pub counters: Counters,
}

thread_local! {
    /// This thread's transaction has committed in one database's WAL, and has yet to reach a commit
    /// point. A refusal in its next database would say that nothing was changed, so there is none.
    pub static IS_PARTLY_COMMITTED: Cell<bool> = const { Cell::new(false) };
}

impl WriterVfs {
    /// `files` are the volume's files and their sizes.
    pub fn new(
        volume: Arc<dyn Volume>,
        files: BTreeMap<Arc<str>, u64>,
        limits: WriterLimits,
    ) -> Self {
        Self {
            volume,
            limits,
            pending: Mutex::new(PendingRecord::new(files)),
            databases: Mutex::default(),
            connections: Mutex::default(),
            newest_commit: AtomicU64::new(0),
            seals: AtomicU64::new(0),
            counters: Counters::default(),
        }
    }

    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Seals whatever is in the pending record, as no commit, and without waiting for room.
    pub fn seal_now(&self) -> Result<()> {
        let mut pending = self.pending.lock();
        if pending.has_changes() {
            self.seal_pending(&mut pending, false)?;
            self.volume.proceed();
        }
        Ok(())
    }

    pub(super) fn seal_pending(&self, pending: &mut PendingRecord, commit: bool) -> Result<Ticket> {
        self.seals.fetch_add(1, Ordering::Relaxed);
        let changes = pending.seal();
        let Some(feed) = pending.feed.upgrade().filter(|_| !changes.is_empty()) else {
            return self.volume.append(changes, commit);
        };
        let touched = changes.iter().map(Touched::by).collect();
        let ticket = self.volume.append(changes, commit)?;
        // If there is no view, the volume has stopped, and the wait for this record says so.
        if let Ok(view) = self.volume.view() {
            feed.note(view, touched, self.volume.acknowledged());
        }
        Ok(ticket)
    }

    /// The feed. A new one calls `announce` with each record, before its commit can return.
    pub fn feed(&self, announce: impl Fn(Ticket) + Send + Sync + 'static) -> Result<Arc<Feed>> {
        let mut pending = self.pending.lock();
        let feed = match pending.feed.upgrade() {
            Some(feed) => feed,
            None => Arc::new(Feed::new(self.volume.view()?, Box::new(announce))),
        };
        pending.feed = Arc::downgrade(&feed);
        Ok(feed)
    }

    /// Streams a large transaction out, so that it needs bounded memory. This comes before a write,
    /// so that one which is refused has changed nothing: it might be the one that commits.
    pub(super) fn with_room<'a>(
        &'a self,
        pending: MutexGuard<'a, PendingRecord>,
    ) -> Result<MutexGuard<'a, PendingRecord>> {
        if pending.pending_bytes() < self.limits.record_bytes {
            return Ok(pending);
        }
        drop(pending);
        self.refuse_if_possible(self.volume.admit())?;
        self.seal_now()?;
        Ok(self.pending.lock())
    }

    pub(super) fn refuse_if_possible(&self, verdict: Result<()>) -> Result<()> {
        match verdict {
            Err(_) if IS_PARTLY_COMMITTED.get() => self.volume.check(),
            verdict => verdict,
        }
    }

    /// A commit point. `last_step` brings the commit's last changes into the pending record, and
    /// `sealed` is called with its ticket under the pending record's lock. `decided_at` is the
    /// count of seals when the commit's deciding write was made, if that was earlier.
    pub(super) fn commit(
        &self,
        decided_at: Option<u64>,
        kind: CommitKind,
        last_step: impl FnOnce(&mut PendingRecord),
        sealed: impl FnOnce(Ticket),
    ) -> Result<()> {
        let receipt = self.seal_commit(decided_at, last_step, sealed)?;
        match deferral::defer_commit(self.id(), receipt, kind) {
            true => Ok(()),
            false => self.volume.wait(receipt),
        }
    }

    /// [`Self::commit`] without its wait.
    pub(super) fn seal_commit(
        &self,
        decided_at: Option<u64>,
        last_step: impl FnOnce(&mut PendingRecord),
        sealed: impl FnOnce(Ticket),
    ) -> Result<Receipt> {
        IS_PARTLY_COMMITTED.set(false);
        self.volume.admit_commit();
        let mut pending = self.pending.lock();
        let decided_earlier = decided_at.is_some_and(|at| at < self.seals.load(Ordering::Relaxed));
        last_step(&mut pending);
        let ticket = match self.seal_pending(&mut pending, true) {
            Err(error) if decided_earlier => return Err(self.volume.as_unknown_outcome(error)),
            ticket => ticket?,
        };
        self.newest_commit.store(ticket.0, Ordering::SeqCst);
        sealed(ticket);
        drop(pending);
        self.counters.commits.fetch_add(1, Ordering::Relaxed);
        Ok(Receipt {
            ticket,
            decided_earlier,
        })
    }

    /// Deletes a super-journal, which commits every database that it names.
    pub(super) fn commit_prepared(&self, super_journal: &str) -> Result<()> {
        let publish = |pending: &mut PendingRecord| {
            pending.delete(super_journal);
            pending.publish_prepared(super_journal);
        };
        let committed = self.commit(None, CommitKind::SuperJournal, publish, drop);
        if committed.is_err() {
            // The databases get no commit point of their own now, yet the commit may stand.
            for database in self.databases.lock().values().filter_map(Weak::upgrade) {
                let _pending = self.pending.lock();
                database.last_commit.note_unsealed();
            }
        }
        committed
    }

    pub(super) fn size(&self, name: &str) -> Result<u64> {
        self.volume.check()?;
        Ok(self.pending.lock().size(name))
    }

    pub(super) fn check_room_for(&self, name: &str) -> Result<()> {
        let pending = self.pending.lock();
        if pending.size(name) == 0 && pending.has_databases(MAX_DATABASES) {
            let limit = format!("a store holds at most {MAX_DATABASES} databases");
            return Err(VfsError::CannotOpen(
                limit + ": remove one, or use another store",
            ));
        }
        Ok(())
    }

    /// The state that all connections to one database share.
    pub(super) fn database(&self, name: &str) -> Arc<Database> {
        let mut databases = self.databases.lock();
        if let Some(database) = databases.get(name).and_then(Weak::upgrade) {
            return database;
        }
        databases.retain(|_, database| database.strong_count() > 0);
        let newest_commit = Ticket(self.newest_commit.load(Ordering::SeqCst));
        let database = Arc::new(Database::new(name, newest_commit));
        databases.insert(database.name.clone(), Arc::downgrade(&database));
        database
    }

    /// Ends a journal's generation, which is what commits in rollback modes.
    pub(super) fn retire_journal(&self, database: &Database) {
        let mut pending = self.pending.lock();
        if pending.size(&database.journal) > 0 {
            pending.delete(&database.journal);
            self.note_deciding_write(database);
        }
    }

    /// To be called under the pending record's lock.
    pub(super) fn note_deciding_write(&self, database: &Database) {
        *database.decided_at.lock() = Some(self.seals.load(Ordering::Relaxed));
    }

    /// Runs `work`, in which this thread's commit points and reads do not wait for the log. The
    /// caller waits instead, or lets the volume proceed.
    pub fn deferring<T>(&self, work: impl FnOnce() -> T) -> (T, Deferred) {
        deferral::deferring(self.id(), work)
    }
}

impl Blocks for WriterVfs {
    fn block(&self, name: &str, index: u64) -> Result<Option<Block>> {
        // The volume may go to disk, so the lock is let go first. A seal in between can only bring
        // bytes that SQLite's own locks keep this reader away from.
        let found = self.pending.lock().block(name, index);
        found.map_or_else(|| self.volume.block(name, index), Ok)
    }
}
