//! The interface of a log backend. [`crate::conformance`] checks it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::path::Path;

use crate::cipher::Cipher;
use crate::error::{LogError, Result};
use crate::frame::Compression;
use crate::ids::Slot;
use crate::keyring::Keyring;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appended {
    /// This call filled the slot, durably.
    Written,
    /// This call wrote nothing: the slot was already filled, by this writer or another.
    Taken,
}

/// What [`Backend::read_backlog`] found.
pub struct Backlog {
    pub slots: Vec<Bytes>,
    /// The last filled slot at some moment during the call, if the backend learnt it.
    pub head: Option<Slot>,
}

/// A sequence of write-once slots, numbered from 1 without gaps.
///
/// Every call blocks. `append`, `read` and the lease's calls take a few seconds at most: a
/// transient failure is [`LogError::Unavailable`], and the caller tries again. The other calls
/// retry through a short outage by themselves.
pub trait Backend: Send + Sync {
    /// The most bytes that one append may hold.
    fn max_slot_bytes(&self) -> usize;

    /// How large records are compressed.
    fn compression(&self) -> Compression {
        Compression::Fast
    }

    /// Gets ready for appends: creates the log if need be, and refuses unsafe settings. A backend
    /// without a [`Self::lease`] takes its lock here, or fails with [`LogError::Locked`].
    ///
    /// Returns the slot of a torn last append, if it cut one off.
    fn prepare_to_write(&self, holder: &str) -> Result<Option<Slot>>;

    /// Checks again what [`Self::prepare_to_write`] checked, since settings can change under a
    /// primary. A primary calls it every few seconds. [`LogError::Refused`] suspends writes until a
    /// later call passes.
    fn audit(&self) -> Result<()> {
        Ok(())
    }

    /// Releases the lock that [`Self::prepare_to_write`] took.
    fn release(&self) {}

    /// Fills `slot`, whose predecessor the caller has seen filled. After an error the append may
    /// have landed, or may yet land, and the caller offers the same bytes again until it knows.
    ///
    /// A trimmed slot stays taken. A backend that cannot tell whether it has just refilled one
    /// fails with [`LogError::Trimmed`].
    fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended>;

    /// Reads consecutive durable slots from `from` on: at least one, and no more than a few
    /// megabytes. Returns none only if `from` was unfilled at some moment during the call, and
    /// first waits up to `wait` for it. A log that was never created has no slots.
    fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>>;

    /// As [`Self::read`] with no wait, for a reader that is to reach the head once.
    fn read_backlog(&self, from: Slot) -> Result<Backlog> {
        let slots = self.read(from, Duration::ZERO)?;
        Ok(Backlog { slots, head: None })
    }

    /// A slot at which a backlog may end, for a backend whose reads do not learn the head. If
    /// damage hides later slots, a read of this slot or an earlier one must report it.
    fn backlog_end(&self) -> Option<Slot> {
        None
    }

    /// Deletes the slots before `below`, or some of them. Reading one that is gone fails with
    /// [`LogError::Trimmed`]. A stale call, with a lower bound than an earlier one, does nothing.
    fn trim(&self, below: Slot) -> Result<()>;

    /// The bytes that the untrimmed slots take up.
    fn stored_bytes(&self) -> Result<u64>;

    /// The cell in which the primary renews its lease. `None` if a lock keeps other writers out.
    fn lease(&self) -> Option<&dyn LeaseCell>;

    /// The lease's length if the primary sets none. An idle primary makes eight requests per lease.
    fn default_lease(&self) -> Duration {
        Duration::from_secs(2)
    }

    /// Set only by [`crate::encrypted::with_key`], which must pass every other call on.
    fn keyring(&self) -> Option<&Keyring> {
        None
    }

    /// What this log is encrypted with, and its snapshots must be too. It can change until the log
    /// has its first slot.
    fn cipher(&self) -> Option<Arc<Cipher>> {
        self.keyring().map(|keyring| keyring.cipher().clone())
    }

    /// Where this log's snapshots go by default.
    fn snapshot_place(&self) -> Result<SnapshotPlace>;
}

/// One small value beside the log. The last write wins, and rewriting it takes no more room.
pub trait LeaseCell: Send + Sync {
    fn get(&self) -> Result<Option<Bytes>>;
    fn put(&self, value: Bytes) -> Result<()>;
}

/// A place for snapshot files. It must put (whole and multipart), get (whole and by range), list by
/// prefix and delete, each durably, and show a file only once it is complete.
#[derive(Clone)]
pub struct SnapshotPlace {
    pub objects: Arc<dyn ObjectStore>,
    /// Set if the objects are plain files below this directory.
    pub directory: Option<PathBuf>,
}

impl SnapshotPlace {
    /// The directory need not exist yet, and is not created until something is put in it.
    pub fn local(directory: PathBuf) -> Result<Self> {
        let refuse = |cause| format!("cannot keep snapshots in {}: {cause}", directory.display());
        let prefix = Path::from_absolute_path(&directory)
            .map_err(|cause| LogError::refused(refuse(cause)))?;
        let files = LocalFileSystem::new().with_fsync(true);
        Ok(Self {
            objects: Arc::new(object_store::prefix::PrefixStore::new(files, prefix)),
            directory: Some(directory),
        })
    }
}
