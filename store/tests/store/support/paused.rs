//! The real machine, on which background work waits until a test lets it run.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pagewake::{Builder, internals};
use pagewake_recoverylog::{Environment, Machine, Task};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Paused {
    /// Each with the time on the clock below from which it may run.
    tasks: Mutex<VecDeque<(Duration, Task)>>,
    skipped: Mutex<Duration>,
}

impl Paused {
    pub fn beneath(builder: Builder) -> (Builder, Arc<Self>) {
        let paused = Arc::<Self>::default();
        (internals::with_environment(builder, paused.clone()), paused)
    }

    /// Runs the next task that is due. Returns false if there is none.
    pub fn step(&self) -> bool {
        let (now, mut tasks) = (*self.skipped.lock(), self.tasks.lock());
        let due = tasks.iter().position(|(from, _)| *from <= now);
        let task = due.and_then(|at| tasks.remove(at));
        drop(tasks);
        task.map(|(_, task)| task()).is_some()
    }

    /// Moves the clocks on, and runs all that is due.
    pub fn run_after(&self, time: Duration) {
        *self.skipped.lock() += time;
        while self.step() {}
    }
}

impl Environment for Paused {
    fn now(&self) -> SystemTime {
        Machine.now() + *self.skipped.lock()
    }

    fn uptime(&self) -> Duration {
        Machine.uptime() + *self.skipped.lock()
    }

    fn sleep(&self, duration: Duration) {
        Machine.sleep(duration);
    }

    fn random(&self) -> u64 {
        Machine.random()
    }

    fn spawn(&self, task: Task) {
        self.spawn_after(Duration::ZERO, task);
    }

    fn spawn_after(&self, delay: Duration, task: Task) {
        let from = *self.skipped.lock() + delay;
        self.tasks.lock().push_back((from, task));
    }
}
