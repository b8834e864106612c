//! How a store is to be opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use pagewake_recoverylog::Position;

use super::connector::has_batch_atomic;
use super::joined::Backing;
use super::owner::take_directory;
use super::standby::Standby;
use super::store::Store;
use crate::cache::Cache;
use crate::config::{Config, Progress};
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::key::{Key, KeyChoice};
use crate::tools::branch::branch;
use crate::tools::branches::{detach, drop_branch};
use crate::tools::entries::{Entries, entries};
use crate::tools::restore::{RestorePoint, follower_at, restore};
use crate::tools::salvage::{Salvaged, salvage};

/// Names a store and says how to open it. [`Store::builder`] makes one.
#[derive(Clone, derive_more::Debug)]
// The URLs are left out, since they may hold secrets.
#[debug("Builder {{ directory: {:?}, .. }}", _0.directory)]
#[must_use]
pub struct Builder(pub(crate) Config);

impl Store {
    /// Names the store in `directory`.
    pub fn builder(directory: impl Into<PathBuf>) -> Builder {
        Builder(Config::new(directory.into(), has_batch_atomic))
    }
}

impl Builder {
    /// Where the log is: `file://DIR`, `nats://HOST:PORT/NAME` or `s3://BUCKET/PREFIX`. The
    /// directory remembers it, without secrets. By default the log is inside the directory, and
    /// survives a crash but not the loss of the disk.
    pub fn log(mut self, url: impl Into<String>) -> Self {
        self.0.log = Some(url.into());
        self
    }

    /// Keeps snapshots at this URL, not beside the log. The log remembers it, without secrets.
    pub fn snapshots(mut self, url: impl Into<String>) -> Self {
        self.0.snapshots = Some(url.into());
        self
    }

    /// Encrypts the log and the snapshots of a new store, and opens a store that was made with this
    /// key. A store that was made without one is refused. By default the key is the one in the
    /// environment variable `PAGEWAKE_KEY`, if that is set.
    pub fn key(mut self, key: Key) -> Self {
        self.0.key = KeyChoice::Given(Ok(key));
        self
    }

    /// As [`key`](Self::key), from a file. It is read now, and opening reports any error.
    pub fn key_file(mut self, path: impl AsRef<Path>) -> Self {
        self.0.key = KeyChoice::Given(Key::from_file(path));
        self
    }

    /// Uses no key, even if `PAGEWAKE_KEY` is set or this is to be a copy of an encrypted store.
    pub fn unencrypted(mut self) -> Self {
        self.0.key = KeyChoice::Unencrypted;
        self
    }

    /// Whether a store whose log is empty or missing is created, as it is by default, or refused.
    pub fn create(mut self, create: bool) -> Self {
        self.0.create = create;
        self
    }

    /// Fences a live primary at once instead of refusing to open. Network logs only.
    pub fn takeover(mut self, takeover: bool) -> Self {
        self.0.takeover = takeover;
        self
    }

    /// How long this primary may be silent before a standby takes over: 2 s by default, or a
    /// minute on S3, and between 50 ms and an hour. Once it has lapsed, the primary answers no read
    /// until it has reached the log again. The safety of commits does not depend on it.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.0.lease = Some(lease);
        self
    }

    /// Keeps every commit restorable for this long. The log remembers it until it is set again.
    /// With zero, history goes back to the older of two snapshots. By default it goes back 24
    /// hours, within the larger of 1 GiB and three times the data.
    pub fn retain(mut self, retain: Duration) -> Self {
        self.0.retain = Some(retain);
        self
    }

    /// The page cache, which stores can share. By default each has its own, of 192 MiB.
    pub fn cache(mut self, cache: Cache) -> Self {
        self.0.cache = Some(cache);
        self
    }

    /// How long a call waits for the log before it fails. 30 s by default. The store itself goes on
    /// trying without end. Zero is taken as one second, since every wait would otherwise fail.
    pub fn commit_timeout(mut self, timeout: Duration) -> Self {
        self.0.commit_timeout = match timeout {
            Duration::ZERO => Duration::from_secs(1),
            _ => timeout,
        };
        self
    }

    /// Writers wait while this much is queued for the log. 8 MiB by default: two full appends.
    pub fn unacknowledged_bytes(mut self, bytes: usize) -> Self {
        self.0.unacknowledged_bytes = bytes;
        self
    }

    /// The most that a transaction without a journal may change in one database, since all of that
    /// is held in memory. 128 MiB by default, and at most 1 GiB.
    pub fn uncovered_bytes(mut self, bytes: usize) -> Self {
        self.0.uncovered_bytes = bytes;
        self
    }

    /// Reports how a recovery, an import or an export is going. It may be called from any thread.
    pub fn on_progress(mut self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.0.progress = Arc::new(report);
        self
    }

    /// Opens the store as its primary: creates it, or recovers it. Pages that the directory lacks
    /// are fetched when they are read, and in the background.
    ///
    /// If another process has this directory open, it joins that one. Beside a live primary in
    /// another directory it fails with [`Busy`](crate::ErrorKind::Busy). After one that died it
    /// waits for a network log's lease to lapse.
    pub fn open(self) -> Result<Store> {
        Backing::open(self.0).map(Store)
    }

    /// Follows the log in this store's directory, ready to [take over](Standby::promote).
    pub fn open_standby(self) -> Result<Standby> {
        let (context, server) = take_directory(self.0)?;
        let standby = Standby::start(context)?;
        standby.keep(server);
        standby.start_serving();
        Ok(standby)
    }

    /// Follows the log without taking the directory, so it works beside a live primary, on this
    /// machine or another. It starts from the newest snapshot, in a scratch directory.
    pub fn open_read_only(self) -> Result<Standby> {
        Standby::start(StoreContext::find_existing(self.0)?)
    }

    /// Reads the store as it was `at` a position or time, without copying it. The reader stays
    /// there. It works beside a live primary.
    pub fn open_at(self, at: impl Into<RestorePoint>) -> Result<Standby> {
        let context = Arc::new(StoreContext::find_existing(self.0)?);
        follower_at(&context, at.into()).map(Standby::over)
    }

    /// Makes `new` the key of this encrypted store, in one atomic write. The data stays encrypted
    /// as it is, so nodes that have the store open go on working.
    pub fn rekey(self, new: &Key) -> Result<()> {
        let context = StoreContext::find_existing(self.0)?;
        let keyring = context.log.keyring();
        let keyring = keyring.ok_or_else(|| Error::config(
            "the store is not encrypted, so it has no key to change: `restore` with --new-key-file makes an encrypted copy",
        ))?;
        Ok(keyring.rewrap(&new.0)?)
    }

    /// Lists the log's records. It works beside a live primary.
    pub fn entries(self) -> Result<Entries> {
        entries(self.0)
    }

    /// Makes an independent store in `directory`, which must not exist, with this one's databases
    /// as they were `at` a position or time. Returns the position that it took. The new store has
    /// its own log, inside its directory. This works beside a live primary.
    pub fn restore(
        self,
        directory: impl AsRef<Path>,
        at: impl Into<RestorePoint>,
    ) -> Result<Position> {
        self.restore_into(Store::builder(directory.as_ref()), at)
    }

    /// As [`restore`](Self::restore), into the store that `new` describes. Its
    /// [log](Self::log) can be anywhere, and must be empty. It has this store's [key](Self::key),
    /// unless it was given another.
    pub fn restore_into(self, new: Builder, at: impl Into<RestorePoint>) -> Result<Position> {
        restore(self.0, new.0, at.into())
    }

    /// Makes the store that `new` describes a writable branch of this one, as it is now or was `at`
    /// a position or time. Returns the position that it took. This works beside a live primary.
    ///
    /// The branch reads this store's snapshot in place, so its cost does not grow with the data.
    /// This store keeps those files, and must stay where it is, until the branch is
    /// [detached](Self::detach) or [dropped](Self::drop_branch).
    pub fn branch(self, new: Builder, at: Option<RestorePoint>) -> Result<Position> {
        branch(self.0, new.0, at)
    }

    /// Makes this branch independent, by copying what it still reads from its parent. Returns how
    /// many bytes that was. This works beside a live primary.
    pub fn detach(self) -> Result<u64> {
        detach(self.0)
    }

    /// Forgets the branch with this name or id, so that the files which only it uses are deleted
    /// after the next snapshot. A branch that was not detached is then lost.
    pub fn drop_branch(self, branch: &str) -> Result<()> {
        drop_branch(self.0, branch)
    }

    /// Makes the independent store that `new` describes, from whatever can still be read of this
    /// one: its page directory, or a snapshot, with the log after it up to the first damage. It
    /// takes whichever reaches furthest, even if the log is gone, and changes nothing of this
    /// store.
    ///
    /// The new directory must not exist, and the new log must be empty.
    pub fn salvage(self, new: Builder) -> Result<Salvaged> {
        salvage(self.0, new.0)
    }
}
