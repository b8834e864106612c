//! A process's way to one store: finds the owner, has one started, and keeps idle sessions.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::board::Board;
use crate::failure::{FailureKind, Result};
use crate::process::{self, Guarded};
use crate::protocol::{Settings, Tenure};
use crate::wire::{self, NoWire, Pipelined, Wire};

/// With the pauses between them, about five seconds.
const MAX_ATTEMPTS: u32 = 28;
const MAX_PAUSE: Duration = Duration::from_millis(250);
const MAX_IDLE_SESSIONS: usize = 32;
const DEFAULT_CACHE_BYTES: u64 = 192 << 20;

/// Where a new owner is.
pub enum Started {
    InStore,
    /// A reader for this process alone listens in this directory.
    Private(PathBuf),
}

/// Opens the store, in a new process or in this one.
pub type Start = Box<dyn Fn(&Settings) -> Result<Started> + Send + Sync>;

/// A session that no connection is using: its wire, and its caches.
pub(crate) type Idle = (Wire, Box<dyn Any + Send>);

pub struct Link {
    pub settings: Settings,
    start: Start,
    state: Guarded<State>,
}

#[derive(Default)]
struct State {
    idle: Vec<Idle>,
    private: Option<PathBuf>,
    /// The last owner, and its sessions' boards. They show its tenure, even if it was promoted later.
    owner: u64,
    boards: Vec<Arc<Board>>,
    /// The process that last reached an owner.
    joined_as: Option<u64>,
    /// The last commit of each session that nobody has seen acknowledged.
    pipelined: Vec<Pipelined>,
    is_closed: bool,
}

impl State {
    fn join(&mut self, wire: &Wire) {
        let is_same = std::mem::replace(&mut self.owner, wire.welcome.owner) == wire.welcome.owner;
        (self.boards).retain(|board| is_same && Arc::strong_count(board) > 1);
        self.boards.push(wire.board.clone());
        self.joined_as = Some(process::identity());
    }

    fn last_tenure(&self) -> Option<Tenure> {
        self.boards.iter().find_map(|board| board.tenure())
    }
}

impl Link {
    pub fn new(settings: Settings, start: Start) -> Arc<Self> {
        Arc::new(Self {
            settings,
            start,
            state: Guarded::default(),
        })
    }

    pub fn directory(&self) -> &Path {
        self.settings.directory.as_ref()
    }

    pub(crate) fn cache_bytes(&self) -> u64 {
        self.settings.cache_bytes.unwrap_or(DEFAULT_CACHE_BYTES)
    }

    /// Joins the owner and returns `None`, or else returns what `own` has opened.
    pub fn join_or<T>(&self, mut own: impl FnMut() -> Result<T>) -> Result<Option<T>> {
        match self.find(true, |_| own().map(Some))? {
            Ok(owned) => Ok(Some(owned)),
            Err(wire) => {
                self.keep((wire, Box::new(())));
                Ok(None)
            }
        }
    }

    /// A new wire. Only a new connection `may_create` the store.
    pub(crate) fn connect(&self, may_create: bool) -> Result<Wire> {
        let found = self.find(may_create, |settings| {
            if let Started::Private(directory) = (self.start)(settings)? {
                self.state.with(|state| state.private = Some(directory));
            }
            Ok(None::<std::convert::Infallible>)
        });
        found.map(|Err(wire)| wire)
    }

    fn find<T>(
        &self,
        may_create: bool,
        mut start: impl FnMut(&Settings) -> Result<Option<T>>,
    ) -> Result<Result<T, Wire>> {
        let mut failure = FailureKind::Unavailable.saying(format_args!(
            "the process that owns the store {} keeps ending, or does not let this one in",
            self.directory().display()
        ));
        for attempt in 0..MAX_ATTEMPTS {
            self.check_open()?;
            let mut settings = self.settings.clone();
            (settings.is_returning, settings.succeeds) =
                (self.state).with(|state| (state.joined_as.is_some(), state.last_tenure()));
            settings.create &= may_create;
            // If its owner ended when idle, the node that it has fenced would take the store back.
            if settings.takeover {
                settings.linger.get_or_insert(Duration::MAX);
            }
            // Otherwise two nodes would fence each other whenever they connect.
            settings.takeover &= !settings.is_returning;
            let mut dialled = self.dial(&settings);
            if let Err(NoWire::Absent) = dialled {
                match start(&settings) {
                    Ok(Some(owned)) => return Ok(Ok(owned)),
                    Ok(None) => dialled = self.dial(&settings),
                    Err(rival) if rival.kind == FailureKind::Contended => failure = rival,
                    Err(failure) => return Err(failure),
                }
            }
            match dialled {
                Ok(wire) => {
                    self.state.with(|state| state.join(&wire));
                    return Ok(Err(wire));
                }
                Err(NoWire::Refused(failure)) => return Err(failure),
                Err(_) => std::thread::sleep(Duration::from_millis(1 << attempt).min(MAX_PAUSE)),
            }
        }
        Err(failure)
    }

    fn dial(&self, settings: &Settings) -> Result<Wire, NoWire> {
        let mut dialled = Err(NoWire::Absent);
        for place in self.places() {
            if let Err(NoWire::Absent) = dialled {
                dialled = Wire::open(&place, self.identity(), settings);
            }
        }
        dialled
    }

    /// Tells its sessions from those of other processes and other links.
    fn identity(&self) -> u64 {
        process::identity() ^ std::ptr::from_ref(self).addr() as u64
    }

    /// Where an owner may be listening, the better first.
    fn places(&self) -> impl Iterator<Item = PathBuf> {
        let shared = self.settings.at.is_none().then(|| self.directory().into());
        let private = self.state.with(|state| state.private.clone());
        shared.into_iter().chain(private)
    }

    pub fn check_open(&self) -> Result<()> {
        match process::is_exiting() || self.state.with(|state| state.is_closed) {
            true => Err(FailureKind::Closed.saying("the store is closed")),
            false => Ok(()),
        }
    }

    /// An idle session whose owner is still the right one.
    pub(crate) fn take(&self) -> Option<Idle> {
        loop {
            let (idle, has_private) =
                (self.state).with(|state| Some((state.idle.pop()?, state.private.is_some())))?;
            // A private reader catches up as it is joined, and the store may have an owner by now.
            if idle.0.is_sound() && !(has_private && self.settings.at.is_none()) {
                return Some(idle);
            }
        }
    }

    pub(crate) fn keep(&self, idle: Idle) {
        let surplus = self.state.with(|state| {
            state.idle.push(idle);
            let is_over = state.is_closed || state.idle.len() > MAX_IDLE_SESSIONS;
            is_over.then(|| state.idle.remove(0))
        });
        drop(surplus);
    }

    /// Drops the idle sessions whose owner has ended.
    pub fn tidy(&self) {
        let has_ended = |(wire, _): &mut Idle| wire.board.is_closed();
        drop((self.state).with(|state| Vec::from_iter(state.idle.extract_if(.., has_ended))));
    }

    /// Makes every later transaction fail.
    pub fn close(&self) {
        self.state.with(|state| state.is_closed = true);
        drop(self.state.with(|state| std::mem::take(&mut state.idle)));
    }

    /// Ends this process's sessions. If they were the owner's last, waits for it to close the store.
    pub fn leave(&self) {
        if self.state.with(|state| state.joined_as) == Some(process::identity()) {
            for place in self.places() {
                // An owner that does not hear this ends by itself a little later.
                let _ = wire::leave(&place, self.identity(), self.settings.commit_timeout());
            }
        }
    }

    pub(crate) fn note_pipelined(&self, commit: Pipelined) {
        self.state.with(|state| {
            let is_needed = |earlier: &Pipelined| {
                !earlier.is_acknowledged() && !Arc::ptr_eq(&earlier.board, &commit.board)
            };
            state.pipelined.retain(is_needed);
            state.pipelined.push(commit);
        });
    }

    pub fn take_pipelined(&self) -> Vec<Pipelined> {
        self.state
            .with(|state| std::mem::take(&mut state.pipelined))
    }

    /// The last commit that this process has pipelined to `owner`.
    pub(crate) fn last_pipelined(&self, owner: u64) -> u64 {
        self.state.with(|state| {
            let to_owner = state.pipelined.iter().filter(|found| found.owner == owner);
            to_owner.map(|found| found.position).max().unwrap_or(0)
        })
    }

    /// Forgets the commits that were pipelined to other owners than this one. Returns whether any
    /// of them may be lost.
    pub(crate) fn take_doubts(&self, owner: u64) -> bool {
        self.state.with(|state| {
            let earlier = state.pipelined.extract_if(.., |found| found.owner != owner);
            earlier.filter(|found| !found.is_acknowledged()).count() > 0
        })
    }
}
