//! Lets a simulation decide when each thread runs, and what time it is.
//!
//! The simulator runs the store's real threads, one at a time, so it has to know whenever one of
//! them waits. Code that waits for another thread therefore uses this module's [`Condvar`], and a
//! lock that is held during a request or a wait is a [`SlowMutex`]. Timers and requests go through
//! `runtime`. On a thread without a [`Scheduler`], all of these are the ordinary ones.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use derive_more::{Deref, DerefMut};
use parking_lot::{Mutex, MutexGuard};

pub type Task = Box<dyn FnOnce() + Send>;

/// Names what a thread waits for, by its address.
#[derive(Clone, Copy, PartialEq)]
pub struct Signal(usize);

impl Signal {
    pub fn of<T>(value: &T) -> Self {
        Self(std::ptr::from_ref(value).addr())
    }
}

pub trait Scheduler: Send + Sync {
    /// The clock of [`now`].
    fn now(&self) -> Duration;
    /// Runs `task` on a thread of its own, with this scheduler.
    fn start(&self, task: Task);
    /// Lets other threads run, until `signal` is raised or [`Self::now`] reaches `deadline`.
    fn wait(&self, signal: Option<Signal>, deadline: Duration);
    fn raise(&self, signal: Signal);
}

thread_local! {
    static SCHEDULER: RefCell<Option<Arc<dyn Scheduler>>> = const { RefCell::new(None) };
}

/// Runs `work` with this thread under `scheduler`.
pub fn under<T>(scheduler: Arc<dyn Scheduler>, work: impl FnOnce() -> T) -> T {
    let outer = SCHEDULER.replace(Some(scheduler));
    scopeguard::defer!(SCHEDULER.set(outer));
    work()
}

/// A store can be dropped while its thread ends, when the variable is gone.
pub fn current() -> Option<Arc<dyn Scheduler>> {
    SCHEDULER.try_with(|slot| slot.borrow().clone()).ok()?
}

/// The monotonic clock of timers. Unlike the uptime, it stands still while the machine is suspended.
pub fn now() -> Duration {
    static ORIGIN: OnceLock<Instant> = OnceLock::new();
    current().map_or_else(
        || ORIGIN.get_or_init(Instant::now).elapsed(),
        |scheduler| scheduler.now(),
    )
}

fn raise<T>(value: &T) {
    if let Some(scheduler) = current() {
        scheduler.raise(Signal::of(value));
    }
}

#[derive(Default)]
pub struct Condvar(parking_lot::Condvar);

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
        raise(self);
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        self.wait_for(guard, Duration::MAX);
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, limit: Duration) {
        let Some(scheduler) = current() else {
            self.0.wait_for(guard, limit);
            return;
        };
        let deadline = scheduler.now().saturating_add(limit);
        MutexGuard::unlocked(guard, || scheduler.wait(Some(Signal::of(self)), deadline));
    }

    /// Returns false if `condition` still holds after `limit`.
    pub fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut condition: impl FnMut(&mut T) -> bool,
        limit: Duration,
    ) -> bool {
        let deadline = now().saturating_add(limit);
        while condition(guard) {
            match deadline.saturating_sub(now()) {
                Duration::ZERO => return false,
                left => self.wait_for(guard, left),
            }
        }
        true
    }
}

/// A lock whose holder may wait for a server, or for another thread.
#[derive(Default)]
pub struct SlowMutex<T>(Mutex<T>);

#[derive(Deref, DerefMut)]
pub struct SlowGuard<'a, T> {
    #[deref(forward)]
    #[deref_mut(forward)]
    guard: MutexGuard<'a, T>,
    _release: Release<'a, T>,
}

struct Release<'a, T>(&'a SlowMutex<T>);

impl<T> Drop for Release<'_, T> {
    fn drop(&mut self) {
        raise(self.0);
    }
}

impl<T> SlowMutex<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> SlowGuard<'_, T> {
        (self.try_lock_for(Duration::MAX)).expect("a wait without a limit does not run out")
    }

    pub fn try_lock_for(&self, limit: Duration) -> Option<SlowGuard<'_, T>> {
        let guard = match current() {
            None => self.0.try_lock_for(limit),
            Some(scheduler) => {
                let deadline = scheduler.now().saturating_add(limit);
                while self.0.is_locked() && scheduler.now() < deadline {
                    scheduler.wait(Some(Signal::of(self)), deadline);
                }
                self.0.try_lock()
            }
        }?;
        let _release = Release(self);
        Some(SlowGuard { guard, _release })
    }
}

impl<T> SlowGuard<'_, T> {
    /// Passes the lock to a thread that waits for it, if there is one.
    pub fn unlock_fair(self) {
        MutexGuard::unlock_fair(self.guard);
    }
}
