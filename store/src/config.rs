//! The settings of one store, as every layer below the builder holds them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pagewake_client::protocol::Tenure;
use pagewake_recoverylog::{Backend, DataKey, Environment, Machine, runtime};
use pagewake_vfs::FileSystem;

use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::key::KeyChoice;

const MAX_UNCOVERED_BYTES: usize = 1 << 30;
const LEASES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(50)..=Duration::from_secs(3600);

/// How far a recovery or a copy has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress {
    /// A snapshot is being fetched whole. Opening does that only for a small store, or one of format
    /// version 1.
    #[non_exhaustive]
    Fetching {
        /// Bytes so far.
        done_bytes: u64,
        /// Bytes in the snapshot.
        total_bytes: u64,
    },
    /// The log's tail is being replayed.
    #[non_exhaustive]
    Replaying {
        /// Bytes of log so far.
        done_bytes: u64,
    },
    /// A database is being imported, exported or restored.
    #[non_exhaustive]
    Copying {
        /// Bytes so far.
        done_bytes: u64,
        /// Bytes in the database.
        total_bytes: u64,
    },
    /// The work has ended, well or not.
    Finished,
}

pub(crate) type ProgressFn = Arc<dyn Fn(Progress) + Send + Sync>;

type WrapFiles = Arc<dyn Fn(Arc<dyn FileSystem>) -> Arc<dyn FileSystem> + Send + Sync>;

/// Sizes that only tests and simulations change.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// A large transaction streams out in records of this size.
    pub record_bytes: usize,
    /// Dirty blocks go to RocksDB in batches of this size, one at a time. Batches of lightly edited
    /// blocks are larger.
    pub dirty_bytes: usize,
    /// A snapshot is due when the replay cost of the log's tail reaches this, and a quarter of what
    /// has changed.
    pub snapshot_tail_bytes: u64,
    /// Whether leases are renewed and standbys follow by themselves.
    pub timers: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            record_bytes: 4 << 20,
            dirty_bytes: 16 << 20,
            snapshot_tail_bytes: 32 << 20,
            timers: true,
        }
    }
}

/// [`Builder`](crate::Builder) documents the fields.
#[derive(Clone)]
pub struct Config {
    pub directory: PathBuf,
    pub log: Option<String>,
    pub snapshots: Option<String>,
    pub key: KeyChoice,
    /// The data key for a store that is created, if it is not to be a random one.
    pub data_key: Option<DataKey>,
    pub create: bool,
    pub takeover: bool,
    pub lease: Option<Duration>,
    pub retain: Option<Duration>,
    pub cache: Option<Cache>,
    pub commit_timeout: Duration,
    pub unacknowledged_bytes: usize,
    pub uncovered_bytes: usize,
    pub progress: ProgressFn,
    /// Whether a reader of a damaged snapshot turns to another.
    pub replaces_damage: bool,
    /// Whether a reader pins the packs that it uses.
    pub pins: bool,
    pub tuning: Tuning,
    pub environment: Arc<dyn Environment>,
    pub backend: Option<Arc<dyn Backend>>,
    pub wrap_files: WrapFiles,
    /// The process was started only to serve the store to others.
    pub is_on_demand: bool,
    /// No other process can join this one, nor this one another.
    pub is_exclusive: bool,
    /// The primary that a client has last found at this path. It may live on in a moved directory.
    pub succeeds: Option<Tenure>,
    /// Whether the SQLite in use has batch-atomic writes.
    pub has_batch_atomic: fn() -> bool,
}

impl Config {
    pub fn new(directory: PathBuf, has_batch_atomic: fn() -> bool) -> Self {
        Self {
            directory,
            log: None,
            snapshots: None,
            key: KeyChoice::Unset,
            data_key: None,
            create: true,
            takeover: false,
            lease: None,
            retain: None,
            cache: None,
            commit_timeout: Duration::from_secs(30),
            unacknowledged_bytes: 8 << 20,
            uncovered_bytes: 128 << 20,
            progress: Arc::new(drop),
            replaces_damage: true,
            pins: true,
            tuning: Tuning::default(),
            environment: Arc::new(Machine),
            backend: None,
            wrap_files: Arc::new(|files| files),
            is_on_demand: false,
            is_exclusive: false,
            succeeds: None,
            has_batch_atomic,
        }
    }

    /// Whether other processes can use the store too. A simulated one is this process's alone.
    pub fn is_shared(&self) -> bool {
        !self.is_exclusive && self.tuning.timers && self.backend.is_none()
    }

    pub fn check(&self) -> Result<()> {
        self.key.resolve()?;
        let fault = if self.directory.as_os_str().is_empty() {
            "the store's directory has an empty name"
        } else if self.lease.is_some_and(|lease| !LEASES.contains(&lease)) {
            "the lease must be between 50 ms and an hour"
        } else if !(1..=MAX_UNCOVERED_BYTES).contains(&self.uncovered_bytes) {
            "uncovered_bytes must be between 1 and 1 GiB"
        } else if self.unacknowledged_bytes == 0 {
            "unacknowledged_bytes must be at least 1"
        } else {
            return Ok(runtime::start().map(drop)?);
        };
        Err(Error::config(fault))
    }
}
