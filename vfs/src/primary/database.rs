//! A connection's handle on a database file.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::draft::{Draft, Private};
use super::frames::Frames;
use super::locks::{Held, Locks, WAL_WRITE_SLOT};
use super::overlay::{Below, Overlay};
use super::{Step, Stream};
use crate::block::{BLOCK_BYTES, Block, Blocks};
use crate::{Control, File, Lock, Region, Result, ShmLock, VfsError, names};

pub struct Database {
    pub name: Arc<str>,
    pub journal: Arc<str>,
    pub wal: Arc<str>,
    pub frames: Mutex<Frames>,
    locks: Mutex<Locks>,
    /// The count of seals at the last write that may have decided a commit.
    decided_at: Mutex<Option<u64>>,
}

impl Database {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            journal: names::journal(name).into(),
            wal: names::wal(name).into(),
            frames: Mutex::default(),
            locks: Mutex::default(),
            decided_at: Mutex::default(),
        }
    }

    /// To be called under the draft's lock.
    pub fn note_deciding_write(&self, stream: &Stream) {
        *self.decided_at.lock() = Some(stream.seals.load(Ordering::Relaxed));
    }
}

pub struct DatabaseFile {
    stream: Arc<Stream>,
    database: Arc<Database>,
    held: Held,
    /// During a batch, the private writes from before it.
    before_batch: Option<Option<Private>>,
    /// Taken from the database as the WAL's write lock is released, before another writer gets in.
    wal_decided_at: Option<u64>,
    /// This connection may have written since its last commit point.
    has_loose_work: bool,
    /// Its writes so far belong to a super-journal.
    is_prepared: bool,
}

impl DatabaseFile {
    pub fn new(stream: Arc<Stream>, database: Arc<Database>) -> Self {
        Self {
            stream,
            database,
            held: Held::default(),
            before_batch: None,
            wal_decided_at: None,
            has_loose_work: false,
            is_prepared: false,
        }
    }

    fn edit(&mut self, edit: impl FnOnce(&mut Overlay, Below<'_>) -> Result<()>) -> Result<()> {
        let Database {
            name, journal, wal, ..
        } = &*self.database;
        let volume = &*self.stream.volume;
        volume.check()?;
        self.has_loose_work = true;
        let mut draft = self.stream.draft.lock();
        let is_covered = draft.size(journal) > 0 || draft.size(wal) > 0;
        // Private writes lie on top, so once there are any, later ones must join them.
        if is_covered && self.before_batch.is_none() && draft.private(name).is_none() {
            draft.edit_open(volume, name, edit)?;
            return self.stream.seal_if_large(draft);
        }
        draft.edit_private(volume, name, edit)
    }

    /// Refuses a write that would take the private writes past their limit.
    fn check_private_room(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let name = &self.database.name;
        let limit_bytes = self.stream.limits.private_bytes;
        let is_full = |draft: &Draft| draft.private_bytes(name) >= limit_bytes;
        let mut draft = self.stream.draft.lock();
        if !is_full(&draft) {
            return Ok(());
        }
        if self.before_batch.is_some() {
            return Err(VfsError::BatchTooLarge);
        }
        // The rollback that follows a refusal must get through, and it only restores old bytes.
        drop(draft);
        let mut committed = vec![0; bytes.len()];
        Shared(&self.stream).read_at(name, &mut committed, offset)?;
        if committed == bytes {
            return Ok(());
        }
        // In exclusive locking mode nothing tells of a rollback, so restored blocks pile up.
        draft = self.stream.draft.lock();
        draft.edit_private(&*self.stream.volume, name, |overlay, below| {
            overlay.prune(below)
        })?;
        match is_full(&draft) {
            true => Err(VfsError::UncoveredTooLarge { limit_bytes }),
            false => Ok(()),
        }
    }

    /// Rollbacks and checkpoints send no signal. That a lock is let go is all there is.
    fn finish_loose_work(&mut self) {
        self.wal_decided_at = None;
        if std::mem::take(&mut self.has_loose_work) {
            // A failure stops the volume, and the next call reports it.
            let _ = self.stream.seal();
        }
    }
}

/// The files without any private writes.
struct Shared<'a>(&'a Stream);

impl Blocks for Shared<'_> {
    fn block(&self, name: &str, index: u64) -> Result<Option<Block>> {
        let drafted = self.0.draft.lock().shared_block(name, index);
        drafted.map_or_else(|| self.0.volume.block(name, index), Ok)
    }
}

impl File for DatabaseFile {
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.stream.read(&self.database.name, buffer, offset)
    }

    fn block_of(&mut self, page: Range<u64>) -> Result<Option<Block>> {
        match page.end <= self.size()? {
            true => (self.stream).block(&self.database.name, page.start / BLOCK_BYTES as u64),
            false => Ok(None),
        }
    }

    fn size(&mut self) -> Result<u64> {
        self.stream.size(&self.database.name)
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn write(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        self.is_prepared = false;
        self.check_private_room(bytes, offset)?;
        let copied = (self.database.frames.lock()).checkpointed(offset, bytes.len());
        self.edit(|overlay, below| overlay.write(bytes, offset, copied, below))
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.edit(|overlay, below| overlay.truncate(size, below))
    }

    fn lock(&mut self, level: Lock) -> Result<()> {
        self.stream.volume.check()?;
        self.database.locks.lock().lock(&mut self.held, level)?;
        self.has_loose_work |= level > Lock::Shared;
        Ok(())
    }

    fn unlock(&mut self, level: Lock) {
        if self.held.level > Lock::Shared {
            // Whatever is still private never reached a commit point.
            self.stream
                .draft
                .lock()
                .set_private(&self.database.name, None);
            *self.database.decided_at.lock() = None;
            self.before_batch = None;
        }
        self.database.locks.lock().unlock(&mut self.held, level);
        self.finish_loose_work();
    }

    fn is_reserved(&self) -> bool {
        self.database.locks.lock().is_reserved()
    }

    fn control(&mut self, control: Control<'_>) -> Result<()> {
        let (stream, name) = (&self.stream, &self.database.name);
        match control {
            Control::Connection(_) => {}
            Control::BeginBatch => {
                stream.volume.check()?;
                self.before_batch = Some(stream.draft.lock().private(name).cloned());
            }
            // The batch stays private until the commit point: a truncation may still follow.
            Control::CommitBatch => {
                self.before_batch = None;
                stream.batches.fetch_add(1, Ordering::Relaxed);
            }
            Control::RollbackBatch => {
                if let Some(before) = self.before_batch.take() {
                    stream.draft.lock().set_private(name, before);
                }
            }
            Control::Prepared(super_journal) => {
                self.is_prepared = true;
                stream
                    .draft
                    .lock()
                    .prepare(name, names::leaf(super_journal));
            }
            Control::Committed => {
                self.has_loose_work = false;
                let decided_at = match self.held.level {
                    Lock::Shared => self.wal_decided_at.take(),
                    _ => self.database.decided_at.lock().take(),
                };
                let step = match std::mem::take(&mut self.is_prepared) {
                    true => Step::Tidies,
                    false => Step::Commits,
                };
                return stream.commit(decided_at, step, |draft| draft.publish(name));
            }
        }
        Ok(())
    }

    fn shm_map(&mut self, index: usize, bytes: usize, extend: bool) -> Result<Option<Region>> {
        Ok(self
            .database
            .locks
            .lock()
            .map(&mut self.held, index, bytes, extend))
    }

    fn shm_lock(&mut self, slots: Range<usize>, lock: ShmLock) -> Result<()> {
        let is_write_lock = slots.contains(&WAL_WRITE_SLOT);
        match lock {
            ShmLock::Unlock if is_write_lock => {
                self.wal_decided_at = self.database.decided_at.lock().take();
                self.has_loose_work = true;
            }
            ShmLock::Unlock => {}
            _ => self.stream.volume.check()?,
        }
        self.database
            .locks
            .lock()
            .lock_slots(&mut self.held, slots, lock)?;
        // The write lock goes before the commit point comes, and the read lock after it.
        if lock == ShmLock::Unlock && !is_write_lock {
            self.finish_loose_work();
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
    }
}
