//! One life of one node: its clock, its background tasks and the faults that it meets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use pagewake_recoverylog::{Environment, Task};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A kind of call that can meet a fault.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallKind {
    Vfs,
    /// A request to a network log, or a change to a file log's disk.
    Log,
    #[serde(alias = "Shelf")]
    Snapshots,
    /// A read of a part of a pack.
    Fetch,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    Crash,
    /// The call takes effect, and the process dies before it hears so.
    CrashAfter,
    /// From here on, writes stop halfway.
    DiskFull,
    IoError,
    /// From here on, the server does not answer.
    Outage,
    LostRequest,
    LostAck,
    /// An outage, and the append arrives when another process makes its own.
    LateAppend,
    /// The client library sends the append twice, and reports the second answer.
    RepeatedAppend,
}

impl Effect {
    fn lasts(self) -> bool {
        matches!(self, Self::DiskFull | Self::Outage | Self::LateAppend)
    }

    /// The store must retry these, and report no error.
    pub(super) fn is_transient(self) -> bool {
        matches!(
            self,
            Self::LostRequest | Self::LostAck | Self::RepeatedAppend
        )
    }
}

/// Lets `after` calls at `site` through, and gives the next its `effect`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trap {
    pub site: CallKind,
    pub after: u32,
    pub effect: Effect,
}

/// One life of one node.
pub struct Process {
    micros: Arc<AtomicU64>,
    background_odds: u32,
    state: Mutex<State>,
}

struct State {
    rng: Rng,
    /// Each with the uptime from which it may run.
    tasks: VecDeque<(Duration, Task)>,
    trap: Option<Trap>,
    triggered: Vec<Trap>,
    is_dead: bool,
}

impl Process {
    pub fn new(seed: u64, micros: Arc<AtomicU64>, background_odds: u32) -> Arc<Self> {
        let state = Mutex::new(State {
            rng: Rng::with_seed(seed),
            tasks: VecDeque::new(),
            trap: None,
            triggered: Vec::new(),
            is_dead: false,
        });
        Arc::new(Self {
            micros,
            background_odds,
            state,
        })
    }

    pub(crate) fn arm(&self, trap: Option<Trap>) {
        self.state.lock().trap = trap;
    }

    pub(crate) fn kill(&self) {
        let mut state = self.state.lock();
        state.is_dead = true;
        let tasks = std::mem::take(&mut state.tasks);
        drop(state);
        drop(tasks);
    }

    /// The faults that this process has met.
    pub(crate) fn triggered(&self) -> Vec<Trap> {
        self.state.lock().triggered.clone()
    }

    /// Clears and returns the faults that it has met. Any later error is then a violation.
    pub(crate) fn end_faults(&self) -> Vec<Trap> {
        let mut state = self.state.lock();
        state.trap = None;
        std::mem::take(&mut state.triggered)
    }

    /// Whether it has met a fault that may show as an error.
    pub(crate) fn has_met_fault(&self) -> bool {
        self.triggered()
            .iter()
            .any(|trap| !trap.effect.is_transient())
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.state.lock().is_dead
    }

    /// Counts a call, and says what is to go wrong with it.
    pub(super) fn pass(&self, site: CallKind) -> Option<Effect> {
        let state = &mut *self.state.lock();
        if state.is_dead {
            return Some(Effect::Crash);
        }
        if let Some(lasting) =
            (state.triggered.iter()).find(|trap| trap.site == site && trap.effect.lasts())
        {
            return Some(lasting.effect);
        }
        let trap = state.trap.as_mut().filter(|trap| trap.site == site)?;
        if trap.after > 0 {
            trap.after -= 1;
            return None;
        }
        let trap = state.trap.take()?;
        state.is_dead = matches!(trap.effect, Effect::Crash | Effect::CrashAfter);
        state.triggered.push(trap);
        Some(trap.effect)
    }

    pub(crate) fn run_background(&self) {
        while self.run_one_task() {}
    }

    pub(super) fn perhaps_run_background(&self) {
        if self.state.lock().rng.u32(..self.background_odds) == 0 {
            self.run_one_task();
        }
    }

    fn run_one_task(&self) -> bool {
        let (now, mut state) = (self.uptime(), self.state.lock());
        let due = state.tasks.iter().position(|(from, _)| *from <= now);
        let task = due.and_then(|at| state.tasks.remove(at));
        drop(state);
        task.map(|(_, task)| task()).is_some()
    }
}

impl Environment for Process {
    fn now(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(1_700_000_000) + self.uptime()
    }

    fn uptime(&self) -> Duration {
        Duration::from_micros(self.micros.fetch_add(1, Ordering::Relaxed))
    }

    fn sleep(&self, duration: Duration) {
        (self.micros).fetch_add(duration.as_micros() as u64, Ordering::Relaxed);
    }

    fn random(&self) -> u64 {
        self.state.lock().rng.u64(..)
    }

    fn spawn(&self, task: Task) {
        self.spawn_after(Duration::ZERO, task);
    }

    fn spawn_after(&self, delay: Duration, task: Task) {
        let from = self.uptime() + delay;
        self.state.lock().tasks.push_back((from, task));
    }

    fn node(&self) -> String {
        "a simulated process".into()
    }
}
