//! Clock, randomness and threads, passed in so that a simulation can supply its own.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::runtime;
use crate::scheduler::Task;

pub trait Environment: Send + Sync {
    /// The wall clock. No safety guarantee depends on it.
    fn now(&self) -> SystemTime;
    /// A monotonic clock with an arbitrary origin. It runs on while the machine is suspended, as
    /// the standbys that judge a lease do.
    fn uptime(&self) -> Duration;
    fn sleep(&self, duration: Duration);
    fn random(&self) -> u64;
    /// Runs `task` later, never inside this call. A caller that needs the result of a task that has
    /// not started does the work itself, so a task may be delayed for any time.
    fn spawn(&self, task: Task);
    /// As [`Self::spawn`], but not before `delay` has passed.
    fn spawn_after(&self, delay: Duration, task: Task) {
        runtime::handle().spawn(async move {
            tokio::time::sleep(delay).await;
            tokio::task::spawn_blocking(task);
        });
    }
    /// This process, for people to read.
    fn node(&self) -> String {
        let host = gethostname::gethostname();
        format!("process {} on {}", std::process::id(), host.display())
    }
}

/// The real machine. All stores of a process share its threads, and an idle store holds none.
pub struct Machine;

impl Environment for Machine {
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn uptime(&self) -> Duration {
        let since_boot = clock_gettime(ClockId::Boottime);
        Duration::new(since_boot.tv_sec as u64, since_boot.tv_nsec as u32)
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }

    fn random(&self) -> u64 {
        getrandom::u64().expect("the system has a source of randomness")
    }

    fn spawn(&self, task: Task) {
        runtime::handle().spawn_blocking(task);
    }
}
