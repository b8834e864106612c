//! The faults, and the choice of the one call that gets one.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use pagewake::ErrorKind;

use crate::disk::Ballast;

/// The parts of the scenario, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Create,
    /// After a crash, in the same directory, once the lease has lapsed.
    Reopen,
    Commit,
    /// One that takes several slots.
    LargeCommit,
    Snapshot,
    Branch,
    /// The second snapshot, after which the log is trimmed.
    Trim,
    Standby,
    Takeover,
    /// The third snapshot, after which the first is deleted.
    Sweep,
    /// After a crash, in an empty directory.
    Recover,
    Close,
    /// Runs only if the fault has yet to be noticed.
    Overtime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The call does nothing, and fails in a way that passes.
    Fail,
    /// The call does nothing, and fails in a way that no client retries.
    Refuse,
    /// The call takes effect, and its answer is lost.
    LoseAnswer,
    /// The request reaches the server after the client has given up on it.
    Delay,
    /// The request arrives twice, and the client gets the second answer.
    Repeat,
    /// The request arrives again after this phase and after each later one.
    RepeatLate,
    /// This call and all later ones that store something are refused, until an error is seen.
    Quota,
    /// The real disk is filled, but for this many pages, until an error is seen.
    FullDisk(u64),
    Panic,
}

impl Fault {
    pub fn applies_to(self, effect: Effect) -> bool {
        match self {
            Self::Repeat | Self::RepeatLate => effect != Effect::Reads,
            Self::Quota => effect == Effect::Stores,
            _ => true,
        }
    }

    pub fn is_late(self) -> bool {
        matches!(self, Self::Delay | Self::RepeatLate)
    }

    /// Whether it explains an error that a slow machine does not.
    pub fn explains(self, kind: ErrorKind) -> bool {
        matches!(
            (self, kind),
            (Self::Refuse, ErrorKind::Config)
                | (Self::Panic, ErrorKind::Closed)
                | (Self::Quota | Self::FullDisk(_), ErrorKind::Full)
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Reads,
    Stores,
    Removes,
}

/// The `nth` call of this name in a phase. Calls that depend on timing then do not shift the others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub phase: Phase,
    pub name: String,
    pub nth: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Case {
    pub fault: Fault,
    pub call: Call,
}

impl Case {
    pub fn new(fault: Fault, phase: Phase, name: &str, nth: usize) -> Self {
        let name = name.into();
        let call = Call { phase, name, nth };
        Self { fault, call }
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Call { phase, name, nth } = &self.call;
        write!(f, "{:?}, {phase:?}, {name:?}, {nth}", self.fault)
    }
}

/// Sees every call of one run of the scenario.
pub struct Injector {
    case: Option<Case>,
    directory: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    phase: Phase,
    calls: Vec<(Call, Effect)>,
    injected: Option<Call>,
    is_over: bool,
    is_over_quota: bool,
    ballast: Option<Ballast>,
    repetition: Option<Arc<dyn Fn() + Send + Sync>>,
    delayed: Option<JoinHandle<()>>,
}

impl Injector {
    /// `directory` is on the disk that is to be filled.
    pub fn new(case: Option<Case>, directory: PathBuf) -> Arc<Self> {
        let state = Mutex::default();
        Arc::new(Self {
            case,
            directory,
            state,
        })
    }

    /// The fault for a call, if any. If the chosen call has not come in its phase, as one that
    /// depends on timing may not, the next that is suitable takes its place.
    pub fn fault_for(&self, name: &str, effect: Effect) -> Option<Fault> {
        let mut state = self.state.lock().unwrap();
        let (phase, name) = (state.phase, name.to_owned());
        let is_alike = |(call, _): &&(Call, _)| call.phase == phase && call.name == name;
        let nth = state.calls.iter().filter(is_alike).count() + 1;
        let call = Call { phase, name, nth };
        state.calls.push((call.clone(), effect));

        let case = (self.case.as_ref()).filter(|case| case.fault.applies_to(effect))?;
        let is_due = call == case.call || phase > case.call.phase;
        if state.is_over || state.injected.is_some() || !is_due {
            return state.is_over_quota.then_some(Fault::Quota);
        }
        state.injected = Some(call);
        state.is_over_quota = case.fault == Fault::Quota;
        if let Fault::FullDisk(pages) = case.fault {
            state.ballast = Some(Ballast::fill(&self.directory, pages));
        }
        Some(case.fault)
    }

    pub fn repeat_after_each_phase(&self, deliver: impl Fn() + Send + Sync + 'static) {
        self.state.lock().unwrap().repetition = Some(Arc::new(deliver));
    }

    /// Runs `deliver` beside the scenario. [`Self::finish`] waits for it.
    pub fn deliver_late(&self, deliver: impl FnOnce() + Send + 'static) {
        self.state.lock().unwrap().delayed = Some(thread::spawn(deliver));
    }

    pub fn enter(&self, phase: Phase) {
        let repetition = self.state.lock().unwrap().repetition.clone();
        repetition.inspect(|deliver| deliver());
        self.state.lock().unwrap().phase = phase;
    }

    pub fn phase(&self) -> Phase {
        self.state.lock().unwrap().phase
    }

    /// The fault, once it has been injected.
    pub fn fault(&self) -> Option<Fault> {
        let case = self.injected().and(self.case.as_ref());
        case.map(|case| case.fault)
    }

    pub fn injected(&self) -> Option<Call> {
        self.state.lock().unwrap().injected.clone()
    }

    /// Whether the fault is still to come, or is a lack of room that has not been noticed.
    pub fn is_pending(&self) -> bool {
        let state = self.state.lock().unwrap();
        let is_to_come = self.case.is_some() && state.injected.is_none();
        is_to_come || state.is_over_quota || state.ballast.is_some()
    }

    pub fn free_room(&self) {
        let mut state = self.state.lock().unwrap();
        (state.is_over_quota, state.ballast) = (false, None);
    }

    /// Lets whatever is under way arrive, and returns the calls that were made.
    pub fn finish(&self) -> Vec<(Call, Effect)> {
        self.enter(Phase::Overtime);
        let mut state = self.state.lock().unwrap();
        state.is_over = true;
        let (delayed, calls) = (state.delayed.take(), state.calls.clone());
        drop(state);
        if let Some(delayed) = delayed {
            delayed.join().expect("the delayed request is delivered");
        }
        calls
    }
}
