//! Runs real threads one at a time, in an order that depends only on the seed.
//!
//! A thread runs until it waits, which takes no simulated time. It then moves the clock to the next
//! event, and passes its turn to the thread of that event.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, Thread};
use std::time::Duration;

use fastrand::Rng;
use pagewake_recoverylog::Task;
use pagewake_recoverylog::scheduler::Signal;
use parking_lot::{Mutex, MutexGuard};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::clock::Clock;

pub const NEVER: Duration = Duration::MAX;

/// An event's time, and a random number that orders the events of one instant.
type Key = (Duration, u64);

enum Event {
    /// Takes no time and never waits, so any thread can run it.
    Effect(Task),
    Start(Task),
    Resume(usize),
}

enum Turn {
    Start(Task),
    Resume,
    End,
}

struct Worker {
    thread: Thread,
    turn: Arc<Mutex<Option<Turn>>>,
    wait: Option<Wait>,
}

struct Wait {
    signal: Option<Signal>,
    timeout: Key,
    was_raised: bool,
}

struct State {
    rng: Rng,
    /// An event of a process has its clock, and is put off while that process is frozen.
    events: BTreeMap<Key, (Event, Option<Arc<Clock>>)>,
    workers: Vec<Worker>,
    idle: Vec<usize>,
    running: usize,
    digest: u64,
    has_stopped: bool,
}

pub struct Timeline {
    state: Mutex<State>,
    nanos: AtomicU64,
}

impl State {
    fn add(&mut self, at: Duration, event: Event, clock: Option<Arc<Clock>>) -> Key {
        let key = (at, self.rng.u64(..));
        self.events.insert(key, (event, clock));
        key
    }

    fn wake(&mut self, worker: usize, now: Duration) {
        if let Some(wait) = &mut self.workers[worker].wait
            && let Some(event) = self.events.remove(&wait.timeout)
        {
            (wait.timeout, wait.was_raised) = ((now, self.rng.u64(..)), true);
            self.events.insert(wait.timeout, event);
        }
    }
}

impl Timeline {
    pub fn new(seed: u64) -> Arc<Self> {
        let state = Mutex::new(State {
            rng: Rng::with_seed(seed),
            events: BTreeMap::new(),
            workers: Vec::new(),
            idle: Vec::new(),
            running: 0,
            digest: 0,
            has_stopped: false,
        });
        let nanos = AtomicU64::new(0);
        Arc::new(Self { state, nanos })
    }

    /// The true time, which no node knows.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.nanos.load(Ordering::Relaxed))
    }

    pub fn random(&self) -> Rng {
        self.state.lock().rng.fork()
    }

    /// Of the time and thread of every event so far, and of all that was [noted](Self::note).
    pub fn digest(&self) -> u64 {
        self.state.lock().digest
    }

    pub fn note(&self, bytes: &[u8]) {
        let mut state = self.state.lock();
        state.digest = xxh3_64_with_seed(bytes, state.digest);
    }

    /// `effect` must not wait.
    pub fn after(&self, delay: Duration, effect: impl FnOnce() + Send + 'static) {
        let effect = Event::Effect(Box::new(effect));
        self.state.lock().add(self.now() + delay, effect, None);
    }

    pub fn start_at(&self, at: Duration, clock: &Arc<Clock>, task: Task) {
        let (at, clock) = (at.max(self.now()), Some(clock.clone()));
        self.state.lock().add(at, Event::Start(task), clock);
    }

    /// Returns whether the wait was ended before `until`.
    pub fn wait(
        self: &Arc<Self>,
        clock: &Arc<Clock>,
        signal: Option<Signal>,
        until: Duration,
    ) -> bool {
        let mut state = self.state.lock();
        let (me, until) = (state.running, until.max(self.now()));
        let timeout = state.add(until, Event::Resume(me), Some(clock.clone()));
        state.workers[me].wait = Some(Wait {
            signal,
            timeout,
            was_raised: false,
        });
        self.next_turn(state, me);
        let wait = self.state.lock().workers[me].wait.take();
        wait.is_some_and(|wait| wait.was_raised)
    }

    pub fn raise(&self, signal: Signal) {
        let mut state = self.state.lock();
        for worker in 0..state.workers.len() {
            if (state.workers[worker].wait.as_ref()).is_some_and(|wait| wait.signal == Some(signal))
            {
                state.wake(worker, self.now());
            }
        }
    }

    /// Ends the wait of every thread that runs on `clock`.
    pub fn interrupt(&self, clock: &Arc<Clock>) {
        let mut state = self.state.lock();
        for worker in 0..state.workers.len() {
            let wait = state.workers[worker].wait.as_ref();
            if let Some((_, Some(own))) = wait.and_then(|wait| state.events.get(&wait.timeout))
                && Arc::ptr_eq(own, clock)
            {
                state.wake(worker, self.now());
            }
        }
    }

    /// Starts the first thread.
    pub fn begin(self: &Arc<Self>, task: Task) {
        let mut state = self.state.lock();
        let first = self.hire(&mut state);
        pass(state, first, Turn::Start(task));
    }

    /// No event follows. A thread that is in the middle of a task stays there for good.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.has_stopped = true;
        for idle in std::mem::take(&mut state.idle) {
            *state.workers[idle].turn.lock() = Some(Turn::End);
            state.workers[idle].thread.unpark();
        }
    }

    /// Drops the events that never came, which hold on to the whole simulation.
    pub fn clear(&self) {
        let events = std::mem::take(&mut self.state.lock().events);
        drop(events);
    }

    fn hire(self: &Arc<Self>, state: &mut State) -> usize {
        let (timeline, me) = (self.clone(), state.workers.len());
        let turn = Arc::new(Mutex::new(None));
        let own = turn.clone();
        let work = move || {
            if me == 0 {
                stay_on_this_core();
            }
            let mut turn = await_turn(&own);
            while let Turn::Start(task) = turn {
                task();
                let mut state = timeline.state.lock();
                state.idle.push(me);
                turn = timeline.next_turn(state, me);
            }
        };
        let (thread, wait) = (thread::spawn(work).thread().clone(), None);
        state.workers.push(Worker { thread, turn, wait });
        me
    }

    /// Runs events until one needs a thread, and returns when it is this thread's turn.
    fn next_turn(self: &Arc<Self>, mut state: MutexGuard<'_, State>, me: usize) -> Turn {
        let (next, turn) = loop {
            if state.has_stopped {
                let is_idle = state.idle.contains(&me);
                drop(state);
                return if is_idle { Turn::End } else { hang() };
            }
            let ((at, tie), (event, clock)) = (state.events.pop_first())
                .filter(|((at, _), _)| *at != NEVER)
                .expect("every cycle has a deadline");
            self.nanos.store(at.as_nanos() as u64, Ordering::Relaxed);
            let step = [at.as_nanos() as u64, tie, me as u64].map(u64::to_le_bytes);
            state.digest = xxh3_64_with_seed(step.as_flattened(), state.digest);
            let thaws_at = clock.as_ref().map_or(at, |clock| clock.frozen_until());
            match event {
                Event::Resume(worker) if thaws_at > at => {
                    let timeout = state.add(thaws_at, event, clock);
                    (state.workers[worker].wait.iter_mut()).for_each(|wait| wait.timeout = timeout);
                }
                _ if thaws_at > at => drop(state.add(thaws_at, event, clock)),
                Event::Effect(effect) => MutexGuard::unlocked(&mut state, effect),
                Event::Resume(worker) => break (worker, Turn::Resume),
                Event::Start(task) => {
                    let worker = state.idle.pop().unwrap_or_else(|| self.hire(&mut state));
                    break (worker, Turn::Start(task));
                }
            }
        };
        if next == me {
            return turn;
        }
        let own = state.workers[me].turn.clone();
        pass(state, next, turn);
        await_turn(&own)
    }
}

fn pass(mut state: MutexGuard<'_, State>, next: usize, turn: Turn) {
    state.running = next;
    let (thread, slot) = (&state.workers[next].thread, &state.workers[next].turn);
    let (thread, slot) = (thread.clone(), slot.clone());
    drop(state);
    *slot.lock() = Some(turn);
    thread.unpark();
}

fn await_turn(own: &Mutex<Option<Turn>>) -> Turn {
    loop {
        if let Some(turn) = own.lock().take() {
            return turn;
        }
        thread::park();
    }
}

fn hang() -> ! {
    loop {
        thread::park();
    }
}

/// Passing the turn to another core takes many times longer. New threads inherit the setting.
fn stay_on_this_core() {
    #[cfg(target_os = "linux")]
    {
        let mut core = rustix::thread::CpuSet::new();
        core.set(rustix::thread::sched_getcpu());
        let _ = rustix::thread::sched_setaffinity(None, &core);
    }
}
