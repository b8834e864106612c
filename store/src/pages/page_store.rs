//! The current version of a store, and the flushes that keep its dirty blocks bounded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pagewake_proto::record::Body;
use pagewake_proto::{Action, Patch, Record};
use pagewake_recoverylog::runtime::Cancellation;
use pagewake_recoverylog::scheduler::{Condvar, SlowMutex};
use pagewake_recoverylog::{Bookmark, Environment, LogError, catch_panic};
use pagewake_vfs::Block;
use parking_lot::{Mutex, MutexGuard};

use super::block_set::BlockSet;
use super::copy_references::are_valid;
use super::reading::MAX_HELD_BLOCKS;
use super::rocks_snapshot::RocksSnapshot;
use super::version::{BlockLocation, Version};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Blocks until the log holds a frozen version's position, and returns its bookmark.
pub type Durability = Box<dyn Fn() -> Result<Bookmark> + Send>;

pub struct PageStore {
    state: Mutex<State>,
    flushed: Condvar,
    /// Mirrors whether `State::version` is an error, for the check that every read makes.
    stopped: AtomicBool,
    pub(super) dirty_limit_bytes: usize,
    pub(super) environment: Arc<dyn Environment>,
    pub(super) fill: Arc<Fill>,
}

/// How a page store ends the filling of its directory. A fetch may open a RocksDB of its own, which
/// would crash a process that exits meanwhile.
#[derive(Default)]
pub(super) struct Fill {
    pub running: SlowMutex<()>,
    pub cancellation: Cancellation,
}

struct State {
    /// The first failure stays, and lets go of RocksDB.
    version: Result<Version>,
    /// A clone of the version, shared by readers until the next change.
    view: Option<Arc<Version>>,
    flush: Flush,
    /// Why RocksDB last failed to write the queued flush, which is tried again until it succeeds.
    flush_failure: Option<Error>,
    is_retry_pending: bool,
}

enum Flush {
    Idle,
    Queued(Version, Durability),
    Running,
}

impl State {
    fn version(&mut self) -> Result<&mut Version> {
        self.version.as_mut().map_err(|cause| cause.clone())
    }
}

impl PageStore {
    pub fn new(version: Version, config: &Config) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                version: Ok(version),
                view: None,
                flush: Flush::Idle,
                flush_failure: None,
                is_retry_pending: false,
            }),
            flushed: Condvar::new(),
            stopped: AtomicBool::new(false),
            dirty_limit_bytes: config.tuning.dirty_bytes,
            environment: config.environment.clone(),
            fill: Arc::default(),
        })
    }

    pub fn check(&self) -> Result<()> {
        match self.stopped.load(Ordering::Acquire) {
            true => self.state.lock().version().map(drop),
            false => Ok(()),
        }
    }

    /// Fails while RocksDB keeps failing to write.
    pub fn check_flushing(&self) -> Result<()> {
        self.state.lock().flush_failure.clone().map_or(Ok(()), Err)
    }

    pub fn is_flush_due(&self) -> bool {
        self.inspect(|version| version.is_flush_due(self.dirty_limit_bytes))
            .unwrap_or(false)
    }

    pub fn view(&self) -> Result<Arc<Version>> {
        let state = &mut *self.state.lock();
        let version = state.version.as_ref().map_err(Error::clone)?;
        let view = state.view.get_or_insert_with(|| Arc::new(version.clone()));
        Ok(view.clone())
    }

    /// Looks at the version without cloning it.
    pub fn inspect<T>(&self, look: impl FnOnce(&Version) -> T) -> Result<T> {
        self.state.lock().version().map(|version| look(version))
    }

    /// As [`Self::inspect`], unless that would have to wait, or fail.
    pub fn try_inspect<T>(&self, look: impl FnOnce(&Version) -> T) -> Option<T> {
        self.state.try_lock()?.version.as_ref().ok().map(look)
    }

    pub fn block(&self, name: &str, index: u64) -> Result<Option<Block>> {
        let mut state = self.state.lock();
        let version = state.version()?;
        match version.locate(name, index) {
            BlockLocation::Memory(block) => Ok(block),
            BlockLocation::RocksSnapshot { file } => {
                let on_disk = version.on_disk.clone();
                drop(state);
                on_disk.block(file, index)
            }
        }
    }

    /// Changes the version. An error may leave it half changed, and so stops the page store.
    pub fn change<T>(&self, change: impl FnOnce(&mut Version) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        state.view = None;
        let version = state.version()?;
        let changed = catch_panic(|| change(version))
            .map_err(Error::from)
            .flatten();
        changed.map_err(|cause| self.fail(&mut state, cause))
    }

    /// Fetches the blocks that replaying `record` needs. If there are any, it also fetches those of
    /// the `later` records, so that each does not wait for a round trip of its own.
    pub fn fetch_for<I: Iterator<Item = Record>>(
        &self,
        record: &Record,
        later: impl FnOnce() -> I,
    ) -> Result<()> {
        if self.inspect(|version| version.on_disk.remote.is_none())? {
            return Ok(());
        }
        let (version, mut wanted) = (self.view()?, BTreeMap::new());
        let add = |record: &Record, wanted: &mut BTreeMap<_, _>| {
            let Some(Body::Changes(changes)) = &record.body else {
                return;
            };
            for file in &changes.files {
                // A new file has no old blocks, but a new WAL refers to its database's.
                let reads = |patch: &&Patch| {
                    (file.action() == Action::Modify || !patch.references.is_empty())
                        && are_valid(&patch.references)
                };
                for patch in file.patches.iter().filter(reads) {
                    version.note_blocks_read((&file.name, patch.block), &patch.references, wanted);
                }
            }
        };
        add(record, &mut wanted);
        if version.on_disk.hold(&wanted, false)? {
            return Ok(());
        }
        for record in later() {
            if wanted.values().map(BlockSet::len).sum::<u64>() >= MAX_HELD_BLOCKS as u64 {
                break;
            }
            add(&record, &mut wanted);
        }
        version.on_disk.hold(&wanted, true).map(drop)
    }

    /// [`Self::fetch_for`] must have been called for this record.
    pub fn replay(&self, record: &Record) -> Result<()> {
        self.change(|version| {
            if let Some(Body::Changes(changes)) = &record.body {
                version.replay(changes)?;
            }
            record.body.iter().for_each(|body| version.advance(body));
            Ok(())
        })
    }

    /// Starts a flush in the background if one is due. If the one before is still going, waits for
    /// it, unless told not to. `durability` is called with the version locked.
    pub fn make_room(
        self: &Arc<Self>,
        may_wait: bool,
        durability: impl FnOnce() -> Durability,
    ) -> Result<()> {
        let mut state = self.state.lock();
        while state.version()?.is_flush_due(self.dirty_limit_bytes) {
            if matches!(state.flush, Flush::Idle) {
                state.flush = Flush::Queued(state.version()?.freeze(), durability());
                let this = Arc::downgrade(self);
                self.environment.spawn(Box::new(move || {
                    if let Some(page_store) = this.upgrade() {
                        drop(page_store.run_queued(&mut page_store.state.lock()));
                    }
                }));
                break;
            }
            if !may_wait {
                break;
            }
            self.run_or_wait(&mut state)?;
        }
        Ok(())
    }

    /// Returns once RocksDB holds everything up to the present position.
    pub fn flush(self: &Arc<Self>, durability: impl Fn() -> Durability) -> Result<()> {
        let mut state = self.state.lock();
        let position = state.version()?.position;
        while state.version()?.on_disk.bookmark().chain.position < position {
            if matches!(state.flush, Flush::Idle) {
                state.flush = Flush::Queued(state.version()?.freeze(), durability());
            }
            self.run_or_wait(&mut state)?;
        }
        Ok(())
    }

    /// Lets `write` add to the flushed state, between two flushes. Returns false if there was no
    /// such moment within `patience`.
    pub(super) fn amend(
        self: &Arc<Self>,
        patience: Duration,
        write: impl FnOnce(&RocksSnapshot) -> Result<RocksSnapshot>,
    ) -> Result<bool> {
        let state = &mut self.state.lock();
        let is_flushing = |state: &mut State| !matches!(state.flush, Flush::Idle);
        self.flushed.wait_while_for(state, is_flushing, patience);
        let on_disk = state.version()?.on_disk.clone();
        if is_flushing(state) {
            return Ok(false);
        }
        state.flush = Flush::Running;
        let written = MutexGuard::unlocked(state, move || catch_panic(|| write(&on_disk)));
        (state.flush, state.view) = (Flush::Idle, None);
        self.flushed.notify_all();
        match written.map_err(Error::from).flatten() {
            Ok(on_disk) => state.version()?.finish_flush(on_disk),
            Err(cause) if cause.is_transient() => return Err(cause),
            Err(cause) => return Err(self.fail(state, cause)),
        }
        Ok(true)
    }

    /// Fails every later call, and returns once no flush and no filling uses RocksDB.
    pub fn shut_down(&self) {
        self.fail(&mut self.state.lock(), LogError::Closed.into());
        self.retire();
    }

    /// Ends the flushing and the filling for good. It can still be read, but must not be changed.
    pub fn retire(&self) {
        let mut state = self.state.lock();
        while matches!(state.flush, Flush::Running) {
            self.flushed.wait(&mut state);
        }
        state.flush = Flush::Idle;
        drop(state);
        self.fill.cancellation.cancel();
        drop(self.fill.running.lock());
    }

    /// Runs the queued flush, or waits for the running one.
    fn run_or_wait(self: &Arc<Self>, state: &mut MutexGuard<'_, State>) -> Result<()> {
        if !matches!(state.flush, Flush::Running) {
            return self.run_queued(state);
        }
        self.flushed.wait(state);
        Ok(())
    }

    fn run_queued(self: &Arc<Self>, state: &mut MutexGuard<'_, State>) -> Result<()> {
        let (frozen, durability) = match std::mem::replace(&mut state.flush, Flush::Running) {
            Flush::Queued(frozen, durability) => (frozen, durability),
            other => {
                state.flush = other;
                return Ok(());
            }
        };
        let (flushed, durability) = MutexGuard::unlocked(state, || {
            let flushed = catch_panic(|| frozen.flush(durability()?));
            (flushed.map_err(Error::from).flatten(), durability)
        });
        (state.flush, state.view) = (Flush::Idle, None);
        self.flushed.notify_all();
        let earlier_failure = state.flush_failure.take();
        match flushed {
            Ok(on_disk) => state.version().map(|version| version.finish_flush(on_disk)),
            Err(cause) if cause.is_transient() && state.version.is_ok() => {
                state.flush = Flush::Queued(frozen, durability);
                state.flush_failure = Some(cause.clone()).filter(|cause| cause.log().is_none());
                if earlier_failure.is_none() && state.flush_failure.is_some() {
                    tracing::warn!("{cause}; the pages stay in memory until that works");
                }
                self.retry_later(state);
                Err(cause)
            }
            Err(cause) => Err(self.fail(state, cause)),
        }
    }

    fn retry_later(self: &Arc<Self>, state: &mut State) {
        let this = Arc::downgrade(self);
        let retry = move || {
            if let Some(page_store) = this.upgrade() {
                let state = &mut page_store.state.lock();
                state.is_retry_pending = false;
                drop(page_store.run_queued(state));
            }
        };
        if !std::mem::replace(&mut state.is_retry_pending, true) {
            self.environment.spawn_after(RETRY_PAUSE, Box::new(retry));
        }
    }

    /// Stops the page store. A transient cause is returned as `Closed`, so that no caller retries.
    fn fail(&self, state: &mut State, cause: Error) -> Error {
        let cause = match cause.is_transient() {
            true => Error::new(ErrorKind::Closed, format!("the store has stopped: {cause}"))
                .caused_by(cause),
            false => cause,
        };
        if state.version.is_ok() {
            (state.version, state.view) = (Err(cause.clone()), None);
            self.stopped.store(true, Ordering::Release);
        }
        if matches!(state.flush, Flush::Queued(..)) {
            state.flush = Flush::Idle;
        }
        cause
    }
}
