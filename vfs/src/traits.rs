//! SQLite's VFS interface, in safe terms.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use crate::block::{Block, Blocks};
use crate::error::{Result, VfsError};
use crate::names;

pub struct OpenRequest<'a> {
    pub name: &'a str,
    pub create: bool,
    pub read_only: bool,
    /// The parameters of a database's URI.
    pub parameters: &'a [(String, String)],
}

/// Temporary files never get here: they go to the operating system's VFS.
pub trait FileSystem: Send + Sync {
    /// The name under which SQLite is to know a database, and from which it derives the journals'.
    fn full_name(&self, given: &str) -> Result<String> {
        names::database(given).map(String::from)
    }
    fn open(self: Arc<Self>, request: &OpenRequest<'_>) -> Result<Box<dyn File>>;
    fn exists(&self, name: &str) -> Result<bool>;
    /// `durably` is SQLite's request to sync the directory.
    fn delete(&self, name: &str, durably: bool) -> Result<()>;
    /// Stops the store that has `name`, after a call panicked and may have left it half changed.
    fn poison(&self, _name: &str, _cause: &str) {}
    /// SQLite is about to sleep before it tries a lock again. Returns true to skip the sleep, and
    /// spend that time waiting for the lock instead.
    fn take_pause(&self, _pause: Duration) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lock {
    #[default]
    None,
    Shared,
    Reserved,
    Pending,
    Exclusive,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShmLock {
    Shared,
    Exclusive,
    #[default]
    Unlock,
}

/// A piece of the WAL index. SQLite reads and writes it directly.
pub type Region = Arc<[AtomicU64]>;

/// The file controls that matter here. All are sent to a database file.
#[derive(Clone, Copy, Debug)]
pub enum Control<'a> {
    /// Identifies the connection that opened the file.
    Connection(usize),
    BeginBatch,
    CommitBatch,
    RollbackBatch,
    /// This database's part is written, and deleting the named super-journal will commit it.
    Prepared(&'a str),
    /// The commit point.
    Committed,
}

/// What the statement that begins a transaction is going to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Intent {
    /// Or nothing is known.
    #[default]
    Read,
    /// It writes one of the connection's databases.
    WriteAny,
    /// It writes, and the connection has no other database.
    WriteThis,
}

/// An open file. Dropping it closes it and releases its locks.
pub trait File: Send {
    /// Returns how many bytes lay inside the file.
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize>;
    fn size(&mut self) -> Result<u64>;
    fn is_writable(&self) -> bool;

    /// SQLite locks and controls only a database file, so journals keep these three defaults.
    fn lock(&mut self, _level: Lock) -> Result<()> {
        Ok(())
    }

    fn unlock(&mut self, _level: Lock) {}

    /// Whether to call [`Self::note_intent`] before the next shared lock. Finding out takes time.
    fn asks_intent(&self) -> bool {
        false
    }

    fn note_intent(&mut self, _intent: Intent) {}

    fn control(&mut self, _control: Control<'_>) -> Result<()> {
        Ok(())
    }

    /// The block that has what [`Self::read`] would give for `page`, at the same offset within a
    /// block. The page lies in one block, and is not the first. `None` leaves it to be read.
    fn block_of(&mut self, _page: Range<u64>) -> Result<Option<Block>> {
        Ok(None)
    }

    fn write(&mut self, _bytes: &[u8], _offset: u64) -> Result<()> {
        Err(VfsError::ReadOnly)
    }

    fn truncate(&mut self, _size: u64) -> Result<()> {
        Err(VfsError::ReadOnly)
    }

    /// The same for all writable databases of one store, and different from any other store's.
    fn store(&self) -> usize {
        0
    }

    /// Whether any connection holds the reserved lock.
    fn is_reserved(&self) -> bool {
        false
    }

    /// Answers a PRAGMA with one value, or leaves it to SQLite.
    fn pragma(&mut self, _name: &str, _argument: Option<&str>) -> Option<Result<String>> {
        None
    }

    /// The file must keep the region until [`Self::shm_unmap`].
    fn shm_map(&mut self, _index: usize, _bytes: usize, _extend: bool) -> Result<Option<Region>> {
        Err(VfsError::ReadOnly)
    }

    fn shm_lock(&mut self, _slots: Range<usize>, _lock: ShmLock) -> Result<()> {
        Err(VfsError::ReadOnly)
    }

    fn shm_unmap(&mut self) {}
}

#[derive(Clone, Copy, Debug)]
pub struct FileStat {
    /// Differs whenever the file was started over.
    pub generation: u64,
    pub size: u64,
}

/// All files, unchanging, as of one record boundary.
pub trait View: Blocks + Send + Sync {
    /// Grows from one view to the next.
    fn version(&self) -> u64;
    fn stat(&self, name: &str) -> Option<FileStat>;
}

pub trait Publisher: Send + Sync {
    fn latest(&self) -> Result<Arc<dyn View>>;
}
