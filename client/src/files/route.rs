//! Which session a file belongs to.
//!
//! SQLite names a file and nothing else, so each opened database gets a *route*: SQLite knows it as
//! `/pagewake/ROUTE/main.db`, and derives its journals' names from that.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::failure::{Failure, Result};
use crate::process::{Guarded, lock};
use crate::session::{Answer, Session};
use crate::wire::Pipelined;

const ROOT: &str = "/pagewake/";

/// Later routes are greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route(u64);

/// One open database of one connection.
#[derive(Clone)]
pub struct Handle {
    pub(super) session: Arc<Mutex<Session>>,
    pub(super) slot: usize,
}

/// With each handle, its connection.
static ROUTES: Guarded<BTreeMap<Route, (Handle, usize)>> = Guarded::new(BTreeMap::new());

impl Route {
    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub fn of(name: &str) -> Option<Self> {
        let (digits, _) = name.strip_prefix(ROOT)?.split_once('/')?;
        digits.parse().ok().map(Self)
    }

    pub fn name(self, leaf: &str) -> String {
        format!("{ROOT}{}/{leaf}", self.0)
    }

    pub fn bind(self, handle: Handle, connection: usize) {
        drop(ROUTES.with(|routes| routes.insert(self, (handle, connection))));
    }

    pub fn end(self) {
        drop(ROUTES.with(|routes| routes.remove(&self)));
    }
}

/// A connection's databases, the main one first.
pub fn handles_of(connection: usize) -> Vec<Handle> {
    ROUTES.with(|routes| {
        let found = routes.values().filter(|(_, of)| *of == connection);
        found.map(|(handle, _)| handle.clone()).collect()
    })
}

impl Handle {
    /// The database that SQLite knows by this name, or that has a journal of this name.
    pub fn of(name: &str) -> Option<Self> {
        let route = Route::of(name)?;
        ROUTES.with(|routes| Some(routes.get(&route)?.0.clone()))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Session> {
        lock(&self.session)
    }

    pub(super) fn shares_session(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.session, &other.session)
    }

    /// Answers the SQL function `pagewake_NAME`.
    pub fn answer(&self, name: &str, arguments: &[&str]) -> Result<Answer> {
        self.lock().answer(name, arguments)
    }

    /// Runs `work`, and returns its last commit. One that `is_pipelined` does not wait for the log.
    pub fn committing<T>(
        &self,
        is_pipelined: bool,
        work: impl FnOnce() -> T,
    ) -> (T, Option<Pipelined>) {
        let earlier = {
            let mut session = self.lock();
            session.is_pipelining = is_pipelined;
            session.last_commit.as_ref().map(|commit| commit.position)
        };
        let outcome = work();
        let mut session = self.lock();
        session.is_pipelining = false;
        let last = session.last_commit.clone();
        (outcome, last.filter(|last| Some(last.position) != earlier))
    }

    /// Waits for the commits that the open transaction has built on.
    pub fn confirm(&self) -> Result<()> {
        self.lock().confirm_all()
    }

    /// Why the wait at the end of a transaction failed, which SQLite does not pass on.
    pub fn take_unreported(&self) -> Option<Failure> {
        self.lock().unreported.take()
    }
}
