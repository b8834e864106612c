//! A node that follows the log, answers read-only SQL, and can take over.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use pagewake_recoverylog::scheduler::{Condvar, SlowMutex};
use pagewake_recoverylog::{Bookmark, LogError, Position, catch_panic, runtime};
use pagewake_vfs::{Publisher, ReadOnly, View};
use parking_lot::Mutex;

use super::connector::Connector;
use super::joined::Backing;
use super::owner::Owner;
use super::serving::node::{Follows, Node};
use super::serving::server::Server;
use super::status::{Role, Status};
use super::store::Store;
use crate::context::StoreContext;
use crate::error::{Error, ErrorKind, Result};
use crate::gauges;
use crate::pages::page_store::PageStore;
use crate::pages::version::Version;
use crate::primary::open::OpenPrimary;
use crate::primary::takeover::{self, Claim, LOCK_POLL, OUTAGE_PAUSE};
use crate::primary::watch::{Verdict, Watch};
use crate::recovery::follower::Follower;
use crate::tools::export::export;

/// How long one read of an idle log waits, and so how long closing may take.
const FOLLOW_WAIT: Duration = Duration::from_millis(200);
/// An outage is reported once it is longer than a leader change, and then again at this interval.
const OUTAGE_NOTICE: Duration = Duration::from_secs(15);

/// Follows a store's log in the background. Clones share it.
///
/// Each transaction on its connections sees all databases as of one position, with whole commits
/// only, and never holds up the replay.
#[derive(Clone, derive_more::Debug)]
#[debug("Standby({:?})", _0.shared.context.config.directory)]
pub struct Standby(pub(crate) Arc<Following>);

pub(crate) struct Following {
    shared: Arc<Shared>,
    /// Serves other processes, and passes to the store on promotion.
    pub server: Mutex<Option<Server>>,
    pub connector: Arc<Connector>,
}

struct Shared {
    context: Arc<StoreContext>,
    role: Role,
    /// Whoever holds this reads the log. It is gone after closing or promotion.
    follower: SlowMutex<Option<Follower>>,
    /// Tells the background thread to leave the follower to others.
    is_stopping: AtomicBool,
    published: Mutex<Published>,
    moved: Condvar,
}

struct Published {
    page_store: Result<Arc<PageStore>>,
    tip: Bookmark,
    /// These three are uptimes.
    last_moved: Duration,
    last_at_head: Duration,
    last_warned: Duration,
}

impl Standby {
    pub(crate) fn start(context: StoreContext) -> Result<Self> {
        let context = Arc::new(context);
        let follower = Follower::recover(context.clone())?;
        let standby = Self::over(follower);
        let watched = Arc::downgrade(&standby.0.shared);
        gauges::watch_standby(&context, move || {
            let shared = watched.upgrade()?;
            let position = shared.published.lock().tip.chain.position;
            Some((position, shared.lag(), shared.page_store().ok()?))
        });
        if context.config.tuning.timers {
            let shared = Arc::downgrade(&standby.0.shared);
            runtime::spawn_thread("pagewake-standby", move || follow(&shared))
                .map_err(|cause| Error::unavailable(&cause).caused_by(cause))?;
        }
        Ok(standby)
    }

    /// A standby that stays where the follower is, until it is told to catch up.
    pub(crate) fn over(follower: Follower) -> Self {
        let shared = Arc::new(Shared {
            context: follower.context.clone(),
            role: (follower.context.lock()).map_or(Role::Reader, |_| Role::Standby),
            published: Mutex::new(Published {
                page_store: Ok(follower.page_store.clone()),
                tip: follower.tip(),
                last_moved: follower.context.uptime(),
                last_at_head: follower.context.uptime(),
                last_warned: follower.context.uptime(),
            }),
            follower: SlowMutex::new(Some(follower)),
            is_stopping: AtomicBool::new(false),
            moved: Condvar::new(),
        });
        Self(Arc::new(Following {
            connector: Connector::new(Arc::new(ReadOnly::new(shared.clone()))),
            shared,
            server: Mutex::default(),
        }))
    }

    pub(crate) fn context(&self) -> &StoreContext {
        &self.0.shared.context
    }

    /// Takes the server of its directory, whose clients wait until [`Self::start_serving`].
    pub(crate) fn keep(&self, server: Option<Server>) {
        *self.0.server.lock() = server;
    }

    pub(crate) fn start_serving(&self) {
        if let Some(server) = &*self.0.server.lock() {
            server.serve(Node::Following(self.0.shared.clone()));
        }
    }

    /// Whether the log shows a primary that has not closed.
    pub(crate) fn knows_a_primary(&self) -> bool {
        let tip = self.0.shared.tip();
        !tip.is_start() && !tip.chain.closed
    }

    /// The position that a new transaction sees.
    pub fn position(&self) -> Position {
        self.0.shared.published.lock().tip.chain.position
    }

    /// Blocks until new transactions see `position`: this is how to read your own writes.
    pub fn wait_for(&self, position: Position, timeout: Duration) -> Result<()> {
        let shared = &self.0.shared;
        let mut published = shared.published.lock();
        let is_behind = |published: &mut Published| {
            published.page_store.is_ok() && published.tip.chain.position < position
        };
        if !(shared.moved).wait_while_for(&mut published, is_behind, timeout) {
            let reached = published.tip.chain.position;
            let message = format_args!(
                "the standby is at position {reached}, and did not reach {position} in {timeout:?}"
            );
            return Err(Error::unavailable(message));
        }
        published.page_store.clone().map(drop)
    }

    /// How old this standby's view may be: the time since it last found the log's
    /// head, or the age of its last record by the primary's clock if that is less.
    pub fn lag(&self) -> Duration {
        self.0.shared.lag()
    }

    /// Fails if the standby has stopped following. It does no I/O.
    pub fn check(&self) -> Result<()> {
        self.0.shared.check()
    }

    /// Writes a database, as of its last commit, to a new plain SQLite file. Returns its size.
    pub fn export(&self, name: &str, file: impl AsRef<Path>) -> Result<u64> {
        let progress = &self.0.shared.context.config.progress;
        export(self.view()?, name, file.as_ref(), progress)
    }

    /// Positions and sizes. It asks the log and the snapshots' place for theirs.
    pub fn status(&self) -> Result<Status> {
        self.0.shared.status()
    }

    /// Blocks until the primary closes or its lease lapses, then takes over. Of several standbys
    /// one wins, and the others go on waiting. It waits out an outage of the log too.
    ///
    /// Connections to this standby work during the wait, and fail after it: connect to the store.
    pub fn promote(self) -> Result<Store> {
        self.become_primary(Claim::IfFree)
    }

    /// As [`promote`](Self::promote), but it fences a live primary at once, and fails during an
    /// outage. It is for a caller that has its own way to tell which node should write.
    pub fn take_over(self) -> Result<Store> {
        self.become_primary(Claim::Now)
    }

    fn become_primary(self, claim: Claim) -> Result<Store> {
        let shared = &self.0.shared;
        if shared.role != Role::Standby {
            return Err(Error::config(
                "a store that was opened read-only cannot take over: open it as a standby",
            ));
        }
        shared.is_stopping.store(true, Ordering::Relaxed);
        let mut slot = shared.follower.lock();
        let owner = |open| Backing::Owner(Owner::new(open, self.0.server.lock().take()));
        let promoted = shared.promote(&mut slot, claim).map(owner).map(Store);
        let ending = Error::new(
            ErrorKind::Closed,
            "this standby has become the primary: connect to it again",
        );
        shared.end(promoted.as_ref().err().cloned().unwrap_or(ending));
        promoted
    }

    /// Stops following. Clones and connections that remain fail from then on, and so does a
    /// [`promote`](Self::promote) that is waiting.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }

    /// As [`Self::close`], without a flush.
    pub(crate) fn abandon(&self) {
        let _ = self.0.shared.close(|_| Ok(()));
    }

    pub(crate) fn view(&self) -> Result<Arc<Version>> {
        self.0.shared.page_store()?.view()
    }

    pub(crate) fn catch_up(&self) -> Result<()> {
        self.0.shared.catch_up()
    }
}

impl Following {
    fn close(&self) -> Result<()> {
        let server = self.server.lock().take();
        server.iter().for_each(Server::stop);
        self.shared.close(Follower::flush)
    }
}

impl Follows for Shared {
    fn context(&self) -> &Arc<StoreContext> {
        &self.context
    }

    fn role(&self) -> Role {
        self.role
    }

    fn tip(&self) -> Bookmark {
        self.published.lock().tip
    }

    fn lag(&self) -> Duration {
        let published = self.published.lock();
        let written = published.tip.chain.clock();
        let now = self.context.config.environment.now();
        let since = |uptime| self.context.uptime().saturating_sub(uptime);
        // The primary's clock may be ahead, but a record is no younger than its arrival.
        let age = now.duration_since(written).unwrap_or_default();
        since(published.last_at_head).min(age.max(since(published.last_moved)))
    }

    fn check(&self) -> Result<()> {
        self.page_store()?.check()
    }

    fn is_promoting(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed) && self.page_store().is_ok()
    }

    fn view(&self) -> Result<Arc<dyn View>> {
        Ok(self.page_store()?.view()?)
    }

    fn status(&self) -> Result<Status> {
        let tip = self.tip();
        Status::gather(&self.context, self.page_store()?.view()?, tip, self.role)
    }

    fn catch_up(&self) -> Result<()> {
        let mut slot = self.follower.lock();
        let follower = slot.as_mut().ok_or(LogError::Closed)?;
        self.follow_to_head(follower, Duration::ZERO, &|| false)
    }
}

impl Shared {
    fn page_store(&self) -> Result<Arc<PageStore>> {
        self.published.lock().page_store.clone()
    }

    fn publish(&self, follower: &Follower) {
        let mut published = self.published.lock();
        if let Ok(page_store) = &mut published.page_store {
            *page_store = follower.page_store.clone();
            (published.tip, published.last_moved) = (follower.tip(), self.context.uptime());
            self.moved.notify_all();
        }
    }

    fn end(&self, cause: Error) {
        let mut published = self.published.lock();
        if published.page_store.is_ok() {
            published.page_store = Err(cause);
        }
        self.moved.notify_all();
    }

    fn follow_to_head(
        &self,
        follower: &mut Follower,
        mut wait: Duration,
        interrupted: &dyn Fn() -> bool,
    ) -> Result<()> {
        while follower.follow(std::mem::take(&mut wait))? {
            self.publish(follower);
            if interrupted() {
                return Ok(());
            }
        }
        self.published.lock().last_at_head = self.context.uptime();
        Ok(())
    }

    fn promote(&self, slot: &mut Option<Follower>, claim: Claim) -> Result<OpenPrimary> {
        if claim == Claim::Now {
            let permit = takeover::prepare(&self.context, claim)?;
            let handed = takeover::contend(slot.as_mut().ok_or(LogError::Closed)?, claim)?;
            let follower = slot.take().ok_or(LogError::Closed)?;
            return takeover::start(follower, permit, handed);
        }
        let (mut permit, mut watch) = (None, Watch::default());
        loop {
            self.page_store()?;
            let follower = slot.as_mut().ok_or(LogError::Closed)?;
            let mut attempt = || {
                if permit.is_none() {
                    match takeover::prepare(&self.context, Claim::IfFree) {
                        Err(error) if error.kind() == ErrorKind::Busy => {
                            self.follow_to_head(follower, LOCK_POLL, &|| false)?;
                            return Ok(None);
                        }
                        prepared => permit = Some(prepared?),
                    }
                }
                let verdict = watch.look(follower, &mut |follower| self.publish(follower))?;
                if verdict != Verdict::Alive {
                    self.published.lock().last_at_head = self.context.uptime();
                }
                match verdict {
                    Verdict::Free => takeover::hand_off(follower),
                    _ => Ok(None),
                }
            };
            match attempt() {
                Ok(Some(handed)) => {
                    let (follower, permit) = slot.take().zip(permit).ok_or(LogError::Closed)?;
                    return takeover::start(follower, permit, handed);
                }
                Ok(None) => {}
                // If a handoff of unknown outcome lands later, it is treated like another writer's.
                Err(error)
                    if self.context.log.lease().is_some() && is_transient(&error, follower) =>
                {
                    self.pause_after(&error)
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn pause_after(&self, error: &Error) {
        let mut published = self.published.lock();
        if self.context.uptime()
            >= published.last_at_head.max(published.last_warned) + OUTAGE_NOTICE
        {
            published.last_warned = self.context.uptime();
            tracing::warn!("the standby cannot follow the log, and keeps trying: {error}");
        }
        drop(published);
        self.context.config.environment.sleep(OUTAGE_PAUSE);
    }

    fn close(&self, flush: fn(&Follower) -> Result<()>) -> Result<()> {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.end(LogError::Closed.into());
        let Some(follower) = self.follower.lock().take() else {
            return Ok(());
        };
        let flushed = match self.role {
            Role::Standby => flush(&follower),
            _ => Ok(()),
        };
        follower.page_store.shut_down();
        self.context.unlock_directory();
        flushed
    }
}

fn is_transient(error: &Error, follower: &Follower) -> bool {
    error.is_transient() && follower.page_store.check().is_ok()
}

/// The background thread.
fn follow(shared: &Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let is_stopping = || shared.is_stopping.load(Ordering::Relaxed);
        let mut slot = shared.follower.lock();
        let Some(follower) = slot.as_mut().filter(|_| !is_stopping()) else {
            return;
        };
        let followed = catch_panic(|| shared.follow_to_head(follower, FOLLOW_WAIT, &is_stopping));
        match followed.map_err(Error::from).flatten() {
            Ok(()) => {}
            Err(error) if is_transient(&error, follower) => shared.pause_after(&error),
            Err(error) => {
                tracing::error!("the standby has stopped: {error}");
                return shared.end(error);
            }
        }
        slot.unlock_fair();
    }
}

impl Publisher for Shared {
    fn latest(&self) -> pagewake_vfs::Result<Arc<dyn View>> {
        Ok(self.page_store()?.view()?)
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::debug!(%error, "the standby did not close cleanly");
        }
    }
}
