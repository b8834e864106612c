//! Forks and exits of the client's process.
//!
//! A forked child must not use its parent's sockets, nor keep them open: the owner would not learn
//! of the parent's death, and would keep its locks. So the child closes them all, and each session
//! connects again when it is next used.

use std::cell::Cell;
use std::io::{Read, Result};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::sys;

pub const FORKED: &str = "this process was forked during the transaction, which stays its parent's";

/// The open sockets. A fork holds this, and so does every use of a [`Guarded`] value.
static SOCKETS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static IDENTITY: LazyLock<AtomicU64> = LazyLock::new(|| {
    sys::at_fork(before_fork, after_fork, in_child);
    fastrand::u64(..).into()
});

thread_local! {
    static DURING_FORK: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

/// Tells this process from every other, also across namespaces, and changes in a forked child.
pub fn identity() -> u64 {
    IDENTITY.load(Ordering::Relaxed)
}

/// From now on no session connects, so that no thread starts an owner for a process that is ending.
pub fn begin_exit() {
    IS_EXITING.store(true, Ordering::SeqCst);
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::SeqCst)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = DURING_FORK.try_with(|held| held.set(Some(lock(&SOCKETS))));
}

extern "C" fn after_fork() {
    let _ = DURING_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    let seed = identity() ^ sys::uptime().as_nanos() as u64 ^ u64::from(std::process::id()) << 32;
    IDENTITY.store(fastrand::Rng::with_seed(seed).u64(..), Ordering::Relaxed);
    if let Ok(Some(mut sockets)) = DURING_FORK.try_with(Cell::take) {
        sockets.drain(..).for_each(sys::close_inherited);
    }
}

/// A value that threads share, and that no fork finds locked.
#[derive(Default)]
pub struct Guarded<T>(Mutex<T>);

impl<T> Guarded<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// `work` must be short, and must not use another guarded value or drop a session.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        LazyLock::force(&IDENTITY);
        let _no_fork = lock(&SOCKETS);
        work(&mut lock(&self.0))
    }
}

/// A socket that a forked child does not inherit.
pub struct Socket {
    stream: Option<UnixStream>,
    process: u64,
}

impl Socket {
    pub fn new(stream: UnixStream) -> Self {
        let process = identity();
        lock(&SOCKETS).push(stream.as_raw_fd());
        Self {
            stream: Some(stream),
            process,
        }
    }

    pub fn is_inherited(&self) -> bool {
        self.process != identity()
    }

    pub fn stream(&self) -> Result<&UnixStream> {
        let stream = self.stream.as_ref().filter(|_| !self.is_inherited());
        stream.ok_or_else(|| std::io::ErrorKind::NotConnected.into())
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.stream()?.read(buffer)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        match self.stream.take() {
            Some(stream) if !self.is_inherited() => {
                let mut sockets = lock(&SOCKETS);
                sockets.retain(|open| *open != stream.as_raw_fd());
                drop(stream);
            }
            closed => std::mem::forget(closed),
        }
    }
}
