//! The primary's shared state: its health, back-pressure, and the queueing of records.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use pagewake_proto::record::Body;
use pagewake_recoverylog::runtime::Cancellation;
use pagewake_recoverylog::scheduler::SlowMutex;
use pagewake_recoverylog::{Backend, LogError, Position, Recorder, WaitLimit, catch_panic};
use parking_lot::Mutex;

use super::lease_term::LeaseTerm;
use crate::context::StoreContext;
use crate::error::{Error, ErrorKind, Result};
use crate::pages::page_store::{Durability, PageStore};
use crate::pages::version::Version;
use crate::snapshot::taking::Snapshotter;

pub(super) const LAPSED: &str = "this primary's lease has lapsed, and another may have taken over";

/// The backend's permission to append. Dropping it releases the backend's lock.
pub struct WritePermit(pub Arc<dyn Backend>);

impl Drop for WritePermit {
    fn drop(&mut self) {
        self.0.release();
    }
}

pub struct Primary {
    pub context: Arc<StoreContext>,
    /// Every record is pushed with this locked, so the pages and the log have the same order.
    pub page_store: Arc<PageStore>,
    pub recorder: Arc<Recorder>,
    /// Held commits whose `Hold` has not yet been returned to the caller. Back-pressure would
    /// deadlock them.
    pub held_commits: AtomicUsize,
    pub(super) this: Weak<Self>,
    /// `None` for a log whose lock keeps other writers out.
    pub(super) lease: Option<Arc<LeaseTerm>>,
    pub(super) snapshots: Schedule,
    pub(super) last_commit: AtomicU64,
    /// The last attempt to make room failed, so each new transaction has to try again first.
    pub(super) is_congested: AtomicBool,
    /// Why the log's settings are no longer safe. `is_suspended` mirrors it.
    pub(super) suspension: Mutex<Option<Error>>,
    pub(super) is_suspended: AtomicBool,
    /// Taken by the first close.
    pub(super) permit: SlowMutex<Option<WritePermit>>,
}

pub struct Schedule {
    pub snapshotter: SlowMutex<Snapshotter>,
    /// Ends the requests of whoever holds `snapshotter`.
    pub cancellation: Cancellation,
    /// The replay cost at which the tail starts: the last snapshot's, or the last failed attempt's.
    pub base: AtomicU64,
    /// Whether a timer runs for the tail's age.
    pub is_timed: AtomicBool,
    pub freeing: Mutex<Freeing>,
}

pub enum Freeing {
    Idle,
    Running,
    /// At this uptime.
    Failed(Duration),
}

impl Primary {
    /// Fails once the primary has stopped, which is for good.
    pub fn check(&self) -> Result<()> {
        self.recorder.check()?;
        self.page_store.check()
    }

    /// Also fails for as long as reads or writes would have to wait for the log, or be refused.
    pub fn check_health(&self) -> Result<()> {
        self.check()?;
        self.check_lease()?;
        self.recorder.check_on_time()?;
        self.check_not_suspended()?;
        match self.is_congested.load(Ordering::Relaxed) {
            true => self.page_store.check_flushing(),
            false => Ok(()),
        }
    }

    pub(super) fn has_lease(&self) -> bool {
        self.keeps_lease_for(Duration::ZERO)
    }

    /// Whether no other primary can have taken over before `time` has passed.
    pub fn keeps_lease_for(&self, time: Duration) -> bool {
        let then = || self.context.uptime() + time;
        self.lease.as_ref().is_none_or(|term| term.covers(then()))
    }

    pub(super) fn check_lease(&self) -> Result<()> {
        match self.has_lease() {
            true => Ok(()),
            false => Err(Error::unavailable(LAPSED)),
        }
    }

    pub(super) fn check_not_suspended(&self) -> Result<()> {
        match self.is_suspended.load(Ordering::Relaxed) {
            true => self.suspension.lock().clone().map_or(Ok(()), Err),
            false => Ok(()),
        }
    }

    /// Back-pressure: waits until the queue and the dirty blocks are within their limits.
    pub fn make_room(&self, wait: WaitLimit) -> Result<()> {
        let may_wait = self.held_commits.load(Ordering::Relaxed) == 0;
        let made = (|| {
            if may_wait {
                self.recorder.admit(wait)?;
            }
            let flush = || self.page_store.make_room(may_wait, || self.durability());
            self.retry_on_full_log(wait, flush)
        })();
        self.is_congested.store(made.is_err(), Ordering::Relaxed);
        made
    }

    /// A flush fails on a full log. This waits while room is being made, and then tries it again.
    fn retry_on_full_log(&self, wait: WaitLimit, flush: impl Fn() -> Result<()>) -> Result<()> {
        loop {
            match flush() {
                Err(error) if matches!(error.log(), Some(LogError::Full(_))) => {
                    let next = self.recorder.acknowledged().next();
                    let next = next.min(self.recorder.last_position());
                    self.recorder.wait_until_logged(next, wait)?;
                }
                flushed => return flushed,
            }
        }
    }

    pub fn flush(&self) -> Result<()> {
        self.page_store.flush(|| self.durability())
    }

    fn durability(&self) -> Durability {
        let (recorder, mark) = (self.recorder.clone(), self.recorder.mark());
        Box::new(move || Ok(recorder.wait_for_mark(&mark)?))
    }

    /// Queues a record that changes no file.
    pub fn log(&self, body: Body) -> Result<Position> {
        self.page_store.change(|version| self.push(version, body))
    }

    pub(super) fn push(&self, version: &mut Version, body: Body) -> Result<Position> {
        version.advance(&body);
        Ok(self.recorder.push(body)?)
    }

    /// Runs `work` in the background, if the primary is still there by then.
    pub(super) fn spawn(&self, work: impl FnOnce(&Self) + Send + 'static) {
        let this = self.this.clone();
        self.context.config.environment.spawn(Box::new(move || {
            if let Some(primary) = this.upgrade() {
                primary.stop_on_panic(|| work(&primary));
            }
        }));
    }

    pub(super) fn stop_on_panic<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        catch_panic(work).map_err(|bug| self.stop(bug)).ok()
    }

    pub(super) fn stop(&self, cause: LogError) {
        if Error::from(cause.clone()).kind() != ErrorKind::Fenced {
            tracing::error!("{cause}");
        }
        self.recorder.stop(cause);
    }

    pub fn note_commit(&self, position: Position) {
        self.last_commit
            .fetch_max(position.get(), Ordering::Relaxed);
    }
}
