//! A guest's locks on one database, and its commit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::direct::Direct;
use super::wal::{self, Frames};
use crate::block::Blocks;
use crate::error::{Result, VfsError};
use crate::format::{DATABASE_HEADER_BYTES, is_in_wal_mode, page_bytes};
use crate::traits::{Lock, ShmLock};
use crate::writer::database::Database;
use crate::writer::locks::{Held, WAL_WRITE_SLOT};
use crate::writer::pending::PendingRecord;
use crate::writer::sealing::{IS_PARTLY_COMMITTED, WriterVfs};
use crate::writer::volume::Receipt;

/// Longer than the pauses of this process's own connections when they wait for a lock.
const COURTESY: Duration = Duration::from_millis(6);
const COURTESY_POLL: Duration = Duration::from_micros(50);

/// Dropping it releases its locks, and undoes what it has not committed.
pub struct Guest {
    vfs: Arc<WriterVfs>,
    database: Arc<Database>,
    held: Held,
    has_turn: bool,
    written: Option<Written>,
}

enum Written {
    Direct(Direct),
    Frames(Frames),
}

impl Guest {
    pub fn new(vfs: &Arc<WriterVfs>, name: &str) -> Self {
        Self {
            database: vfs.database(name),
            vfs: vfs.clone(),
            held: Held::default(),
            has_turn: false,
            written: None,
        }
    }

    pub fn level(&self) -> Lock {
        self.held.level
    }

    /// Waits for the guests that have been trying to write for longer than `since`.
    pub fn take_turn(&mut self, since: Instant, deadline: Instant) -> Result<()> {
        if !self.database.turns.take(since, deadline) {
            return Err(VfsError::Busy);
        }
        self.has_turn = true;
        // This process's own connections poll, so they get every other turn if they want it.
        let end = Instant::now() + COURTESY;
        while self.database.locks.lock().is_wanted_here && Instant::now() < end {
            std::thread::sleep(COURTESY_POLL);
        }
        let mut locks = self.database.locks.lock();
        (locks.is_wanted_here, locks.is_promised) = (false, true);
        Ok(())
    }

    pub fn lock(&mut self, level: Lock) -> Result<()> {
        self.database.locks.lock().lock(&mut self.held, level)
    }

    /// Takes the WAL's write lock. One of this process's connections must have the WAL open.
    pub fn lock_wal(&mut self) -> Result<()> {
        let mut locks = self.database.locks.lock();
        let slot = WAL_WRITE_SLOT..WAL_WRITE_SLOT + 1;
        locks.lock_slots(&mut self.held, slot, ShmLock::Exclusive)?;
        let first = locks.map(&mut self.held, 0, wal::REGION_BYTES, false);
        match first.is_some_and(|first| wal::frame_count(&first).is_some()) {
            true => Ok(()),
            false => Err(VfsError::Busy),
        }
    }

    /// How many frames the WAL has, if this process has an index of it.
    pub fn wal_frames(&self) -> Option<u32> {
        wal::frame_count(self.database.locks.lock().first_region()?)
    }

    /// Whether a commit needs no further lock.
    pub fn may_commit(&self) -> bool {
        self.held.level == Lock::Exclusive || self.held.is_writing_wal()
    }

    /// Goes down to `level`, and keeps its turn.
    pub fn unlock(&mut self, level: Lock) {
        if self.written.take().is_some() {
            // A journal stays, and is rolled back by the next writer, as after a crash.
            (self.vfs.pending.lock()).set_uncommitted(&self.database.name, None);
            *self.database.decided_at.lock() = None;
            IS_PARTLY_COMMITTED.set(false);
            let _ = self.vfs.seal_now();
        }
        let mut locks = self.database.locks.lock();
        locks.unmap(&mut self.held);
        locks.unlock(&mut self.held, level);
    }

    /// Runs `work` with no lock but the turn, so that it can recover the database.
    pub fn step_aside(&mut self, work: impl FnOnce()) -> Result<()> {
        self.unlock(Lock::None);
        work();
        self.lock(Lock::Shared)
    }

    /// Goes down to `level`, and lets the next writer in.
    pub fn release(&mut self, level: Lock) {
        self.unlock(level);
        if std::mem::take(&mut self.has_turn) {
            self.database.locks.lock().is_promised = false;
            self.database.turns.pass_on();
        }
    }

    /// For the holder of a shared lock.
    pub fn is_in_wal_mode(&self) -> Result<bool> {
        Ok(is_in_wal_mode(&self.header()?))
    }

    /// For the holder of a write lock: whether a crash has left a journal or a WAL behind.
    pub fn needs_recovery(&self) -> bool {
        let pending = self.vfs.pending.lock();
        pending.size(&self.database.journal) > 0 || pending.size(&self.database.wal) > 0
    }

    /// Makes sure that the feed has every commit to this database.
    pub fn seal_commits(&self) -> Result<()> {
        self.vfs.last_commit(&self.database).map(drop)
    }

    /// Takes the next of the transaction's blocks, which come in ascending order. `size` is the
    /// database's after the commit.
    pub fn write(&mut self, blocks: &[u64], bytes: &[u8], size: u64, is_last: bool) -> Result<()> {
        if !self.may_commit() {
            return Err(VfsError::Busy);
        }
        self.vfs.volume.check_writable()?;
        if self.written.is_none() {
            let (vfs, database) = (&self.vfs, &self.database);
            let page_bytes = page_bytes(&self.header()?);
            self.written = Some(match page_bytes.filter(|_| self.held.is_writing_wal()) {
                Some(page_bytes) => Written::Frames(Frames::start(vfs, database, page_bytes)?),
                None => Written::Direct(Direct::start(vfs, database, page_bytes, is_last)?),
            });
        }
        match &mut self.written {
            Some(Written::Frames(frames)) => frames.write(blocks, bytes, size, is_last),
            Some(Written::Direct(direct)) => direct.write(blocks, bytes, size, is_last),
            None => Ok(()),
        }
    }

    /// Commits what these guests have written, in one record, and does not wait for the log.
    pub fn commit(vfs: &WriterVfs, guests: &mut [&mut Self]) -> Result<Receipt> {
        let mut decided_at = None;
        for guest in guests.iter_mut() {
            if let Some(Written::Frames(frames)) = guest.written.take() {
                decided_at = guest.database.decided_at.lock().take();
                frames.publish(&mut guest.database.locks.lock(), &mut guest.held);
            }
        }
        let last_step = |pending: &mut PendingRecord| {
            for guest in guests.iter().filter(|guest| !guest.held.is_writing_wal()) {
                pending.publish(&guest.database.name);
                pending.delete(&guest.database.journal);
            }
        };
        let sealed = |ticket| {
            for guest in guests.iter() {
                guest.database.last_commit.note_sealed(ticket);
            }
        };
        vfs.seal_commit(decided_at, last_step, sealed)
    }

    fn header(&self) -> Result<[u8; DATABASE_HEADER_BYTES]> {
        let mut header = [0; DATABASE_HEADER_BYTES];
        self.vfs.read_at(&self.database.name, &mut header, 0)?;
        Ok(header)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.release(Lock::None);
    }
}
