//! Where one store's parts are: its directory, its log and its snapshots, checked to belong
//! together.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use pagewake_client::protocol::{FileId, Tenure};
use pagewake_proto::FORMAT_VERSION;
use pagewake_recoverylog::{Backend, Bookmark, Location, Player, Position, SnapshotPlace};
use parking_lot::Mutex;

use crate::acknowledged::{self, AcknowledgedFile};
use crate::cache::Cache;
use crate::config::Config;
use crate::directory::{Directory, Identity, Lock};
use crate::error::{Error, Result};

const DEFAULT_CACHE_BYTES: usize = 192 << 20;

pub struct StoreContext {
    pub config: Config,
    pub directory: Directory,
    pub log: Arc<dyn Backend>,
    pub log_location: Location,
    /// Without secrets.
    pub log_url: String,
    pub cache: Cache,
    /// Held by a primary or a standby. A reader has none, and works in scratch directories.
    lock: Mutex<Option<Arc<Lock>>>,
    /// The file that was locked.
    pub lock_file: Option<FileId>,
    pub witnessed: Arc<Witnessed>,
    /// Open while the lock is held.
    note: Mutex<Option<AcknowledgedFile>>,
    pub last_handoff: Mutex<LastHandoff>,
    pub connections: Arc<Connections>,
}

/// The primaries that this node, or any client that has come to it, last found at its path.
pub type Witnessed = Mutex<HashSet<Tenure>>;

/// The places for snapshots that a store has connected to, by URL.
#[derive(Default)]
pub struct Connections(Mutex<BTreeMap<String, SnapshotPlace>>);

impl Connections {
    pub fn to(
        &self,
        url: &str,
        connect: impl FnOnce() -> pagewake_recoverylog::Result<SnapshotPlace>,
    ) -> Result<SnapshotPlace> {
        if let Some(known) = self.0.lock().get(url) {
            return Ok(known.clone());
        }
        let place = connect()?;
        self.0.lock().insert(url.into(), place.clone());
        Ok(place)
    }
}

/// What this node knows of the latest handoff that it has read or written.
#[derive(Clone, Copy, Default)]
pub struct LastHandoff {
    pub position: Position,
    /// The retention that the log remembers.
    pub retain_seconds: Option<u64>,
}

impl StoreContext {
    /// The log that the settings name, or else the one that the directory remembers.
    pub fn locate_log(
        config: &Config,
        directory: &Directory,
        identity: Option<&Identity>,
    ) -> Result<Location> {
        let remembered = identity.and_then(|identity| identity.log.as_deref());
        let location = match (&config.log, remembered) {
            (Some(url), _) => Location::parse_or_recall(url, remembered)?,
            (None, Some(stored)) => Location::from_stored(stored)?,
            (None, None) => Location::directory(&directory.default_log())?,
        };
        if location.to_string() == Location::directory(&directory.path)?.to_string() {
            return Err(Error::config(
                "the log needs a directory of its own, not the store's",
            ));
        }
        Ok(location)
    }

    /// A context whose parts have not been checked against each other.
    pub fn new(
        config: Config,
        directory: Directory,
        log_location: Location,
        log: Arc<dyn Backend>,
    ) -> Self {
        Self {
            cache: (config.cache.clone()).unwrap_or_else(|| Cache::new(DEFAULT_CACHE_BYTES)),
            witnessed: Arc::new(Mutex::new(config.succeeds.into_iter().collect())),
            config,
            directory,
            log,
            log_url: log_location.to_string(),
            log_location,
            lock: Mutex::default(),
            lock_file: None,
            note: Mutex::default(),
            last_handoff: Mutex::default(),
            connections: Arc::default(),
        }
    }

    /// The same store without the lock, for a recovery in the background that disturbs nothing.
    pub fn reader(&self) -> Arc<Self> {
        self.reader_with(self.config.clone())
    }

    pub fn reader_with(&self, mut config: Config) -> Arc<Self> {
        (config.progress, config.cache) = (Arc::new(drop), Some(Cache::new(0)));
        let (directory, location) = (self.directory.clone(), self.log_location.clone());
        Arc::new(Self {
            connections: self.connections.clone(),
            ..Self::new(config, directory, location, self.log.clone())
        })
    }

    /// Creates the directory if need be, and locks it.
    pub fn lock_directory(&mut self) -> Result<()> {
        let lock = self.directory.lock(&self.config.environment.node())?;
        *self.lock.get_mut() = Some(Arc::new(lock));
        self.lock_file = self.directory.lock_file();
        self.directory.sweep_scratch();
        *self.note.get_mut() = AcknowledgedFile::open(&self.directory.acknowledged())
            .inspect_err(|cause| tracing::warn!("cannot note what the log acknowledges: {cause}"))
            .ok();
        Ok(())
    }

    /// Whether the log's writer at `tip` will write no more. Unless it has closed, only holding its
    /// own lock proves that. The same path may be another directory.
    pub fn has_writer_ended(&self, tip: &Bookmark) -> bool {
        let writer = tip.chain.writer.0;
        let was_its_lock = |lock| self.witnessed.lock().contains(&Tenure { writer, lock });
        tip.chain.closed || self.lock_file.is_some_and(was_its_lock)
    }

    pub fn lock(&self) -> Option<Arc<Lock>> {
        self.lock.lock().clone()
    }

    /// The lock goes once the page directory has closed too.
    pub fn unlock_directory(&self) {
        *self.note.lock() = None;
        *self.lock.lock() = None;
    }

    /// Notes that the log holds `bookmark`, so that a later opening notices if it has lost it.
    /// This is one small write, with no sync.
    pub fn note_acknowledged(&self, bookmark: &Bookmark) {
        if let Some(note) = &mut *self.note.lock() {
            note.advance(bookmark);
        }
    }

    /// The last record that a primary or standby in this directory has noted.
    pub fn acknowledged(&self) -> Option<Bookmark> {
        acknowledged::read(&self.directory.acknowledged())
    }

    /// Binds the directory to this log, and to its store once it has one.
    pub fn bind(&self, head: &Bookmark) -> Result<()> {
        self.directory.remember(&Identity {
            format: FORMAT_VERSION,
            store: (!head.is_start()).then(|| head.store.to_string()),
            log: self.stored_log()?,
            encrypted: self.log.keyring().is_some(),
        })
    }

    /// The log, as [`Identity`] has it.
    pub(crate) fn stored_log(&self) -> Result<Option<String>> {
        let default = Location::directory(&self.directory.default_log())?.to_stored();
        Ok(Some(self.log_location.to_stored()).filter(|stored| *stored != default))
    }

    pub fn uptime(&self) -> Duration {
        self.config.environment.uptime()
    }

    /// A player of the records after `bookmark`.
    pub fn player(&self, bookmark: Bookmark) -> Player {
        Player::new(self.log.clone(), bookmark)
    }
}
