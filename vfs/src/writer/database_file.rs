//! A connection's handle on a database file.

use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::database::Database;
use super::locks::{Held, WAL_READ_SLOTS, WAL_WRITE_SLOT};
use super::overlay::{Below, Overlay};
use super::pending::{PendingRecord, Uncommitted};
use super::sealing::{IS_PARTLY_COMMITTED, WriterVfs};
use super::visibility::{HIDES_WAL, ReadState, Snapshot};
use super::volume::CommitKind;
use crate::block::{BLOCK_BYTES, Block, Blocks, available};
use crate::error::{Result, VfsError};
use crate::names;
use crate::traits::{Control, File, Lock, Region, ShmLock};

pub struct DatabaseFile {
    vfs: Arc<WriterVfs>,
    database: Arc<Database>,
    held: Held,
    read_state: ReadState,
    /// What a reader has in place of its shared lock.
    snapshot: Option<Snapshot>,
    /// The last snapshot was too old to write on, so the next transaction keeps its lock.
    wants_to_write: bool,
    is_in_exclusive_mode: bool,
    connection: Option<usize>,
    /// During a batch, the uncommitted writes from before it.
    before_batch: Option<Option<Uncommitted>>,
    /// Taken from the database as the WAL's write lock is released, before another writer gets in.
    wal_decided_at: Option<u64>,
    /// This connection may have made writes that no commit point has sealed.
    has_unsealed_writes: bool,
    /// Its writes so far belong to a super-journal.
    is_prepared: bool,
}

impl DatabaseFile {
    pub fn new(vfs: Arc<WriterVfs>, database: Arc<Database>) -> Self {
        Self {
            vfs,
            database,
            held: Held::default(),
            read_state: ReadState::default(),
            snapshot: None,
            wants_to_write: false,
            is_in_exclusive_mode: false,
            connection: None,
            before_batch: None,
            wal_decided_at: None,
            has_unsealed_writes: false,
            is_prepared: false,
        }
    }

    /// `may_refuse` is false for a change that can come after the commit is decided.
    fn edit(
        &mut self,
        may_refuse: bool,
        edit: impl FnOnce(&mut Overlay, Below<'_>) -> Result<()>,
    ) -> Result<()> {
        let Database {
            name, journal, wal, ..
        } = &*self.database;
        let volume = &*self.vfs.volume;
        volume.check()?;
        self.has_unsealed_writes = true;
        let mut pending = self.vfs.pending.lock();
        let is_covered = pending.size(journal) > 0 || pending.size(wal) > 0;
        // Uncommitted writes hide the pending record's, so once there are any, later writes must
        // join them. None of those is refused: a journal in memory could not be rolled back a
        // second time.
        let has_uncommitted = pending.uncommitted(name).is_some();
        if may_refuse && !has_uncommitted {
            drop(pending);
            self.vfs.refuse_if_possible(volume.check_writable())?;
            pending = self.vfs.with_room(self.vfs.pending.lock())?;
        }
        match is_covered && self.before_batch.is_none() && !has_uncommitted {
            true => pending.edit_pending(volume, name, edit),
            false => pending.edit_uncommitted(volume, name, edit),
        }
    }

    fn take_lock(&mut self, level: Lock) -> Result<()> {
        let starts_writing = level == Lock::Reserved && self.held.level < level;
        let mut locks = self.database.locks.lock();
        locks.take_here(starts_writing, |locks| locks.lock(&mut self.held, level))
    }

    fn release_lock(&mut self, level: Lock) {
        self.database.locks.lock().unlock(&mut self.held, level);
    }

    /// Whether the connection has another database of this store open.
    fn has_siblings(&self) -> bool {
        let count = |id| self.vfs.connections.lock().get(&id).copied();
        self.connection.and_then(count) > Some(1)
    }

    fn begin_reading(&mut self) -> Result<()> {
        HIDES_WAL.set(false);
        self.vfs.volume.begin_reading()?;
        self.take_lock(Lock::Shared)?;
        let keeps_lock = std::mem::take(&mut self.wants_to_write) || self.is_in_exclusive_mode;
        let ticket = self.vfs.last_commit(&self.database)?;
        if !self.read_state.must_wait(&self.vfs, ticket) {
            return Ok(());
        }
        // Only locks keep a commit from coming between the reads of two attached databases.
        if !keeps_lock && !self.has_siblings() {
            self.snapshot = self.vfs.snapshot(&self.database)?;
        }
        if self.snapshot.is_some() {
            self.release_lock(Lock::None);
        }
        self.vfs.volume.wait_to_read(ticket)?;
        // If nothing has been committed meanwhile, go back to the lock, which also lets the reader
        // write.
        if self.snapshot.is_some() && self.leave_snapshot().is_err() {
            self.wants_to_write = false;
            HIDES_WAL.set(true);
        }
        Ok(())
    }

    /// Trades the snapshot for the lock again. SQLite retries, or reports a lock, if that fails.
    fn leave_snapshot(&mut self) -> Result<()> {
        self.wants_to_write = true;
        self.take_lock(Lock::Shared)?;
        if let Some(snapshot) = &self.snapshot
            && !self.vfs.is_current(&self.database, snapshot)?
        {
            self.release_lock(Lock::None);
            return Err(VfsError::Busy);
        }
        (self.snapshot, self.wants_to_write) = (None, false);
        Ok(())
    }

    fn blocks(&self) -> Result<&dyn Blocks> {
        match &self.snapshot {
            Some(snapshot) => Ok(&*snapshot.view),
            // SQLite reads the header once without a lock, as it opens the file.
            None if self.held.level == Lock::None => Ok(&*self.vfs),
            None => (self.vfs.before_read(&self.database)).map(|()| &*self.vfs as _),
        }
    }

    /// Refuses a write that would take the uncommitted writes past their limit.
    fn check_uncommitted_room(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let name = &self.database.name;
        let limit_bytes = self.vfs.limits.uncommitted_bytes;
        let is_full = |pending: &PendingRecord| pending.uncommitted_bytes(name) >= limit_bytes;
        let mut pending = self.vfs.pending.lock();
        if !is_full(&pending) {
            return Ok(());
        }
        if self.before_batch.is_some() {
            return Err(VfsError::NoBatch);
        }
        // The rollback that follows a refusal must get through, and it only restores old bytes.
        drop(pending);
        let mut committed = vec![0; bytes.len()];
        Shared(&self.vfs).read_at(name, &mut committed, offset)?;
        if committed == bytes {
            return Ok(());
        }
        // In exclusive locking mode nothing tells of a rollback, so restored blocks pile up.
        pending = self.vfs.pending.lock();
        pending.edit_uncommitted(&*self.vfs.volume, name, |overlay, below| {
            overlay.prune(below)
        })?;
        match is_full(&pending) {
            true => Err(VfsError::UncoveredTooLarge { limit_bytes }),
            false => Ok(()),
        }
    }

    /// SQLite sends no file control after a rollback or a checkpoint, so their writes are sealed
    /// when it releases a lock.
    fn seal_after_unlock(&mut self) {
        self.wal_decided_at = None;
        if std::mem::take(&mut self.has_unsealed_writes) {
            IS_PARTLY_COMMITTED.set(false);
            // A failure stops the volume, and the next call reports it.
            let _ = self.vfs.seal_now();
        }
    }
}

/// The files without any uncommitted writes.
struct Shared<'a>(&'a WriterVfs);

impl Blocks for Shared<'_> {
    fn block(&self, name: &str, index: u64) -> Result<Option<Block>> {
        let found = self.0.pending.lock().shared_block(name, index);
        found.map_or_else(|| self.0.volume.block(name, index), Ok)
    }
}

impl File for DatabaseFile {
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let count = available(self.size()?, offset, buffer.len());
        (self.blocks()?).read_at(&self.database.name, &mut buffer[..count], offset)?;
        Ok(count)
    }

    fn block_of(&mut self, page: Range<u64>) -> Result<Option<Block>> {
        match page.end <= self.size()? {
            true => (self.blocks()?).block(&self.database.name, page.start / BLOCK_BYTES as u64),
            false => Ok(None),
        }
    }

    fn size(&mut self) -> Result<u64> {
        let name = &self.database.name;
        match &self.snapshot {
            Some(snapshot) => Ok(snapshot.view.stat(name).map_or(0, |stat| stat.size)),
            None => self.vfs.size(name),
        }
    }

    fn store(&self) -> usize {
        self.vfs.id()
    }

    fn pragma(&mut self, name: &str, argument: Option<&str>) -> Option<Result<String>> {
        if let Some(mode) = argument.filter(|_| name.eq_ignore_ascii_case("locking_mode")) {
            self.is_in_exclusive_mode = mode.eq_ignore_ascii_case("exclusive");
        }
        None
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn write(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        self.is_prepared = false;
        self.check_uncommitted_room(bytes, offset)?;
        let copied = (self.database.frames.lock()).checkpointed(offset, bytes.len());
        self.edit(true, |overlay, below| {
            overlay.write(bytes, offset, copied, below)
        })
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.edit(false, |overlay, below| {
            overlay.truncate(size, below);
            Ok(())
        })
    }

    fn lock(&mut self, level: Lock) -> Result<()> {
        self.vfs.volume.check()?;
        if level == Lock::Shared {
            let is_locked = self.held.level > Lock::None || self.snapshot.is_some();
            if !is_locked {
                self.begin_reading()
                    .inspect_err(|_| self.unlock(Lock::None))?;
            }
            return Ok(());
        }
        if level == Lock::Reserved {
            self.vfs.volume.begin_writing()?;
        }
        if self.snapshot.is_some() {
            self.leave_snapshot()?;
        }
        self.take_lock(level)?;
        self.has_unsealed_writes = true;
        Ok(())
    }

    fn unlock(&mut self, level: Lock) {
        if self.held.level > Lock::Shared {
            // Whatever is still uncommitted never reached a commit point.
            (self.vfs.pending.lock()).set_uncommitted(&self.database.name, None);
            *self.database.decided_at.lock() = None;
            self.before_batch = None;
        }
        if level == Lock::None {
            self.snapshot = None;
        }
        self.release_lock(level);
        self.seal_after_unlock();
    }

    fn is_reserved(&self) -> bool {
        // SQLite must not take a journal that is newer than the snapshot for a hot one.
        self.snapshot.is_some() || self.database.is_reserved()
    }

    fn control(&mut self, control: Control<'_>) -> Result<()> {
        let (vfs, name) = (&self.vfs, &self.database.name);
        match control {
            Control::Connection(id) => {
                if self.connection.replace(id).is_none() {
                    *vfs.connections.lock().entry(id).or_default() += 1;
                }
            }
            // SQLite drops its journal after a batch, and could not roll back if the next database
            // failed.
            Control::BeginBatch if self.has_siblings() => return Err(VfsError::NoBatch),
            Control::BeginBatch => {
                vfs.volume.check()?;
                self.before_batch = Some(vfs.pending.lock().uncommitted(name).cloned());
            }
            // The batch stays uncommitted until the commit point: a truncation may still follow.
            Control::CommitBatch => {
                self.before_batch = None;
                vfs.counters.batches.fetch_add(1, Ordering::Relaxed);
            }
            Control::RollbackBatch => {
                if let Some(before) = self.before_batch.take() {
                    vfs.pending.lock().set_uncommitted(name, before);
                }
            }
            Control::Prepared(super_journal) => {
                self.is_prepared = true;
                (vfs.pending.lock()).prepare(name, names::leaf(super_journal));
            }
            Control::Committed => {
                self.has_unsealed_writes = false;
                let decided_at = match self.held.level {
                    Lock::Shared => self.wal_decided_at.take(),
                    _ => self.database.decided_at.lock().take(),
                };
                let kind = match std::mem::take(&mut self.is_prepared) {
                    true => CommitKind::AfterSuperJournal,
                    false => CommitKind::Plain,
                };
                let sealed = |ticket| {
                    self.database.last_commit.note_sealed(ticket);
                    self.read_state.note_commit(ticket);
                };
                return vfs.commit(decided_at, kind, |pending| pending.publish(name), sealed);
            }
        }
        Ok(())
    }

    fn shm_map(&mut self, index: usize, bytes: usize, extend: bool) -> Result<Option<Region>> {
        let mut locks = self.database.locks.lock();
        Ok(locks.map(&mut self.held, index, bytes, extend))
    }

    fn shm_lock(&mut self, slots: Range<usize>, lock: ShmLock) -> Result<()> {
        let is_write_lock = slots.contains(&WAL_WRITE_SLOT);
        let was_reading = self.held.is_reading_wal();
        // A writer changes its read lock as it starts the WAL over.
        let begins_reading = lock == ShmLock::Shared
            && WAL_READ_SLOTS.contains(&slots.start)
            && !self.held.is_writing_wal();
        match lock {
            ShmLock::Unlock if is_write_lock => {
                self.wal_decided_at = self.database.decided_at.lock().take();
                self.has_unsealed_writes = true;
            }
            ShmLock::Unlock => {}
            _ if begins_reading => self.read_state.before_wal_lock(&self.vfs)?,
            // Checkpoints and recoveries take the write lock too, but no read lock.
            _ if is_write_lock && was_reading => self.vfs.volume.begin_writing()?,
            _ => self.vfs.volume.check()?,
        }
        let starts_writing = is_write_lock && was_reading && lock == ShmLock::Exclusive;
        (self.database.locks.lock()).take_here(starts_writing, |locks| {
            locks.lock_slots(&mut self.held, slots, lock)
        })?;
        if begins_reading {
            self.read_state.after_wal_lock(&self.vfs, &self.database)?;
        } else if was_reading && !self.held.is_reading_wal() {
            self.read_state.after_wal_unlock();
        }
        // The write lock goes before the commit point comes, and the read lock after it.
        if lock == ShmLock::Unlock && !is_write_lock {
            self.seal_after_unlock();
        }
        Ok(())
    }

    fn shm_unmap(&mut self) {
        self.database.locks.lock().unmap(&mut self.held);
    }
}

impl Drop for DatabaseFile {
    fn drop(&mut self) {
        self.shm_unmap();
        self.unlock(Lock::None);
        let mut connections = self.vfs.connections.lock();
        if let Some(Entry::Occupied(mut open)) = self.connection.map(|id| connections.entry(id)) {
            *open.get_mut() -= 1;
            if *open.get() == 0 {
                open.remove();
            }
        }
    }
}
