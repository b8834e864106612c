//! One life of a program: the store's environment, and the scheduler of its threads.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pagewake_recoverylog::scheduler::{self, Scheduler, Signal};
use pagewake_recoverylog::{Environment, Task};

use super::clock::Clock;
use super::timeline::{NEVER, Timeline};

const WALL_ORIGIN_MILLIS: i64 = 1_800_000_000_000;
/// A thread takes up to this long to start.
const START_MICROS: u64 = 200;

/// A machine's wall clock, as its error in milliseconds.
pub type WallError = Arc<AtomicI64>;

pub struct Process {
    pub timeline: Arc<Timeline>,
    pub clock: Arc<Clock>,
    wall_error: WallError,
    this: Weak<Self>,
    threads: AtomicUsize,
    is_dead: AtomicBool,
}

impl Process {
    pub fn new(timeline: &Arc<Timeline>, rate: u64, wall_error: WallError) -> Arc<Self> {
        let since_boot = Duration::from_millis(timeline.random().u64(1000..100_000_000));
        Arc::new_cyclic(|this| Self {
            timeline: timeline.clone(),
            clock: Arc::new(Clock::new(rate, since_boot)),
            wall_error,
            this: this.clone(),
            threads: 0.into(),
            is_dead: false.into(),
        })
    }

    fn shared(&self) -> Arc<Self> {
        (self.this.upgrade()).expect("a process is always in an Arc")
    }

    /// Makes this thread one of the process's, for the length of `work`.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        self.threads.fetch_add(1, Relaxed);
        let outcome = scheduler::under(self.shared(), work);
        if self.threads.fetch_sub(1, Relaxed) == 1 && self.is_dead() {
            self.timeline.raise(Signal::of(&self.threads));
        }
        outcome
    }

    /// Starts a thread, even in a dead process.
    pub fn start_now(&self, task: impl FnOnce() + Send + 'static) {
        let this = self.shared();
        let task = Box::new(move || this.enter(task));
        (self.timeline).start_at(Duration::ZERO, &self.clock, task);
    }

    /// Threads cannot be killed. So from now on they reach no server and none of their waits takes
    /// time, until they have all given up.
    pub fn kill(&self) {
        self.is_dead.store(true, Relaxed);
        self.clock.thaw(self.timeline.now());
        self.timeline.interrupt(&self.clock);
    }

    pub fn is_dead(&self) -> bool {
        self.is_dead.load(Relaxed)
    }

    /// Waits until a dead process has no threads left.
    pub fn join(&self, dead: &Self) {
        while dead.threads.load(Relaxed) > 0 {
            self.wait_until(Some(Signal::of(&dead.threads)), NEVER);
        }
    }

    /// Waits until a true time. Returns whether the wait was ended earlier.
    pub fn wait_until(&self, signal: Option<Signal>, until: Duration) -> bool {
        self.timeline.wait(&self.clock, signal, until)
    }

    pub fn monotonic(&self) -> Duration {
        self.clock.monotonic(self.timeline.now())
    }
}

impl Scheduler for Process {
    fn now(&self) -> Duration {
        self.monotonic()
    }

    fn start(&self, task: Task) {
        self.spawn(task);
    }

    fn wait(&self, signal: Option<Signal>, deadline: Duration) {
        loop {
            let until = self.clock.when(deadline);
            if self.is_dead() && until != NEVER {
                self.clock.skip(deadline.saturating_sub(self.monotonic()));
                self.wait_until(None, Duration::ZERO);
                return;
            }
            let was_raised = self.wait_until(signal, until);
            if was_raised && signal.is_some() || self.monotonic() >= deadline {
                return;
            }
        }
    }

    fn raise(&self, signal: Signal) {
        self.timeline.raise(signal);
    }
}

impl Environment for Process {
    fn now(&self) -> SystemTime {
        let origin = WALL_ORIGIN_MILLIS + self.wall_error.load(Relaxed);
        UNIX_EPOCH + Duration::from_millis(origin as u64) + self.timeline.now()
    }

    fn uptime(&self) -> Duration {
        self.clock.uptime(self.timeline.now())
    }

    fn sleep(&self, duration: Duration) {
        self.wait(None, self.monotonic() + duration);
    }

    fn random(&self) -> u64 {
        self.timeline.random().u64(..)
    }

    fn spawn(&self, task: Task) {
        self.spawn_after(Duration::ZERO, task);
    }

    fn spawn_after(&self, delay: Duration, task: Task) {
        let slowness = Duration::from_micros(self.timeline.random().u64(..START_MICROS));
        let (this, due) = (self.shared(), self.monotonic() + delay + slowness);
        let run = move || {
            this.enter(|| match due.saturating_sub(this.monotonic()) {
                _ if this.is_dead() => drop(task),
                Duration::ZERO => task(),
                suspended => this.spawn_after(suspended, task),
            })
        };
        (self.timeline).start_at(self.clock.when(due), &self.clock, Box::new(run));
    }

    fn node(&self) -> String {
        "a simulated process".into()
    }
}
