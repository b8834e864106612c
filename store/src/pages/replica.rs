//! The current image of a store, and the flushes that keep its dirty blocks bounded.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pagewake_proto::Record;
use pagewake_proto::record::Body;
use pagewake_recoverylog::{Bookmark, Environment, LogError};
use pagewake_vfs::Block;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Image;
use super::image::Place;
use crate::{Error, Result};

/// Blocks until the log holds a frozen image's position, and returns its bookmark.
pub type Durability = Box<dyn FnOnce() -> Result<Bookmark> + Send>;

pub struct Replica {
    state: Mutex<State>,
    flushed: Condvar,
    /// Mirrors whether `State::image` is an error, for the check that every read makes.
    stopped: AtomicBool,
    dirty_limit_bytes: usize,
    environment: Arc<dyn Environment>,
}

struct State {
    /// The first failure stays, and lets go of RocksDB.
    image: Result<Image>,
    /// A clone of the image, shared by readers until the next change.
    view: Option<Arc<Image>>,
    flush: Flush,
}

enum Flush {
    Idle,
    Queued(Image, Durability),
    Running,
}

impl State {
    fn image(&mut self) -> Result<&mut Image> {
        self.image.as_mut().map_err(|cause| cause.clone())
    }
}

impl Replica {
    pub fn new(
        image: Image,
        dirty_limit_bytes: usize,
        environment: Arc<dyn Environment>,
    ) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                image: Ok(image),
                view: None,
                flush: Flush::Idle,
            }),
            flushed: Condvar::new(),
            stopped: AtomicBool::new(false),
            dirty_limit_bytes,
            environment,
        })
    }

    pub fn check(&self) -> Result<()> {
        match self.stopped.load(Ordering::Acquire) {
            true => self.state.lock().image().map(drop),
            false => Ok(()),
        }
    }

    pub fn view(&self) -> Result<Arc<Image>> {
        let state = &mut *self.state.lock();
        let image = state.image.as_ref().map_err(Error::clone)?;
        Ok(state
            .view
            .get_or_insert_with(|| Arc::new(image.clone()))
            .clone())
    }

    /// Looks at the image without cloning it.
    pub fn inspect<T>(&self, look: impl FnOnce(&Image) -> T) -> Result<T> {
        self.state.lock().image().map(|image| look(image))
    }

    /// As [`Self::inspect`], unless that would have to wait, or fail.
    pub fn try_inspect<T>(&self, look: impl FnOnce(&Image) -> T) -> Option<T> {
        self.state.try_lock()?.image.as_ref().ok().map(look)
    }

    pub fn block(&self, name: &str, index: u64) -> Result<Option<Block>> {
        let mut state = self.state.lock();
        let image = state.image()?;
        match image.locate(name, index) {
            Place::Memory(block) => Ok(block),
            Place::Disk { file } => {
                let disk = image.disk.clone();
                drop(state);
                disk.block(file, index)
            }
        }
    }

    /// Changes the image. An error may leave it half changed, and so stops the replica.
    pub fn change<T>(&self, change: impl FnOnce(&mut Image) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        state.view = None;
        change(state.image()?).inspect_err(|cause| self.fail(&mut state, cause.clone()))
    }

    pub fn replay(&self, record: &Record) -> Result<()> {
        self.change(|image| {
            if let Some(Body::Changes(changes)) = &record.body {
                image.replay(changes)?;
            }
            record.body.iter().for_each(|body| image.advance(body));
            Ok(())
        })
    }

    /// Starts a flush in the background if one is due. If the one before is still going, waits for
    /// it, unless told not to. `durability` is called with the image locked.
    pub fn make_room(
        self: &Arc<Self>,
        may_wait: bool,
        durability: impl FnOnce() -> Durability,
    ) -> Result<()> {
        let mut state = self.state.lock();
        while state.image()?.is_flush_due(self.dirty_limit_bytes) {
            if matches!(state.flush, Flush::Idle) {
                state.flush = Flush::Queued(state.image()?.freeze(), durability());
                let replica = self.clone();
                self.environment.spawn(Box::new(move || {
                    replica.run_queued(&mut replica.state.lock())
                }));
                break;
            }
            if !may_wait {
                break;
            }
            self.help(&mut state);
        }
        Ok(())
    }

    /// Returns once RocksDB holds everything up to the present position.
    pub fn flush(&self, durability: impl Fn() -> Durability) -> Result<()> {
        let mut state = self.state.lock();
        let position = state.image()?.position;
        while state.image()?.disk.bookmark().chain.position < position {
            if matches!(state.flush, Flush::Idle) {
                state.flush = Flush::Queued(state.image()?.freeze(), durability());
            }
            self.help(&mut state);
        }
        Ok(())
    }

    /// Fails every later call, and returns once no flush uses RocksDB.
    pub fn shut_down(&self) {
        let mut state = self.state.lock();
        self.fail(&mut state, LogError::Closed.into());
        while matches!(state.flush, Flush::Running) {
            self.flushed.wait(&mut state);
        }
    }

    /// Runs the queued flush, or waits for the running one.
    fn help(&self, state: &mut MutexGuard<'_, State>) {
        match state.flush {
            Flush::Running => self.flushed.wait(state),
            _ => self.run_queued(state),
        }
    }

    fn run_queued(&self, state: &mut MutexGuard<'_, State>) {
        let (frozen, durability) = match std::mem::replace(&mut state.flush, Flush::Running) {
            Flush::Queued(frozen, durability) => (frozen, durability),
            other => return state.flush = other,
        };
        match MutexGuard::unlocked(state, || frozen.flush(durability()?)) {
            Ok(disk) => drop(state.image().map(|image| image.thaw(disk))),
            Err(cause) => self.fail(state, cause),
        }
        (state.flush, state.view) = (Flush::Idle, None);
        self.flushed.notify_all();
    }

    fn fail(&self, state: &mut State, cause: Error) {
        if state.image.is_ok() {
            (state.image, state.view) = (Err(cause), None);
            self.stopped.store(true, Ordering::Release);
        }
        if matches!(state.flush, Flush::Queued(..)) {
            state.flush = Flush::Idle;
        }
    }
}
