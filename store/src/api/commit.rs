//! Commits on their way to the log.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pagewake_client::protocol::Call;
use pagewake_client::{Link, Pipelined, Session};
use pagewake_proto::Changes;
use pagewake_proto::record::Body;
use pagewake_recoverylog::{Gate, LogError, Position, Recorder, WaitLimit, runtime};
use pagewake_vfs::Receipt;
use tokio::task::JoinHandle;

use crate::error::{Error, Result};
use crate::primary::state::Primary;
use crate::primary::waiting::commit_error;

const DROPPED: &str = "it was dropped before it finished";

/// A commit that its own connection can see, and that the log may not hold yet.
///
/// Call [`wait`](Self::wait), or `.await` it on any executor. Commits are acknowledged in order, so
/// waiting for one covers all before it. Dropping this does not stop the commit.
///
/// A wait ends after [`commit_timeout`](crate::Builder::commit_timeout) with
/// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown). The commit stays queued, and a clone can
/// wait again.
#[must_use = "a commit can still fail: wait for it, or for a later one"]
#[derive(derive_more::Debug)]
#[debug("Commit({position:?})")]
pub struct Commit {
    queue: Queue,
    position: Position,
    decided_earlier: bool,
    /// Set if a change that this handle covers failed before it got a position.
    failure: Option<Error>,
    /// The uptime at which this future gives up.
    deadline: Option<Duration>,
    /// The thread that asks the owner, for a future in another process.
    asking: Option<JoinHandle<Result<Position>>>,
}

/// Where the commit is queued.
#[derive(Clone)]
enum Queue {
    Here(Arc<Recorder>),
    Elsewhere(Arc<Link>, Result<Pipelined>),
}

impl Clone for Commit {
    fn clone(&self) -> Self {
        Self {
            queue: self.queue.clone(),
            failure: self.failure.clone(),
            deadline: None,
            asking: None,
            ..*self
        }
    }
}

impl Commit {
    /// Without a receipt nothing was written, so the handle waits for every commit that the
    /// transaction may have read.
    pub(crate) fn new(
        recorder: Arc<Recorder>,
        receipt: Option<Receipt>,
        failure: Option<Error>,
    ) -> Self {
        let position = receipt.map(|receipt| Position::new(receipt.ticket.0));
        Self {
            position: position.unwrap_or_else(|| recorder.last_position()),
            decided_earlier: receipt.is_some_and(|receipt| receipt.decided_earlier),
            failure,
            deadline: None,
            asking: None,
            queue: Queue::Here(recorder),
        }
    }

    /// A commit that another process has queued.
    pub(crate) fn through(link: &Arc<Link>, commit: Result<Pipelined>) -> Self {
        Self {
            position: Position::new(commit.as_ref().map_or(0, |commit| commit.position)),
            decided_earlier: false,
            failure: None,
            deadline: None,
            asking: None,
            queue: Queue::Elsewhere(link.clone(), commit),
        }
    }

    /// The position that the commit has in the log, once it is acknowledged.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Blocks until the log holds the commit.
    pub fn wait(self) -> Result<Position> {
        match &self.queue {
            Queue::Here(recorder) => self.conclude(recorder.wait(self.position)),
            Queue::Elsewhere(link, commit) => {
                Session::new(link).wait(&commit.clone()?)?;
                Ok(self.position)
            }
        }
    }

    fn conclude(&self, outcome: Result<(), LogError>) -> Result<Position> {
        outcome.map_err(|error| commit_error(error.into(), self.decided_earlier))?;
        self.failure.clone().map_or(Ok(self.position), Err)
    }
}

impl Future for Commit {
    type Output = Result<Position>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Queue::Here(recorder) = &this.queue {
            let polled = recorder.poll(this.position, &mut this.deadline, context.waker());
            return polled.map(|outcome| this.conclude(outcome));
        }
        let commit = this.clone();
        let ask = || runtime::handle().spawn_blocking(|| commit.wait());
        let asked = ready!(Pin::new(this.asking.get_or_insert_with(ask)).poll(context));
        this.asking = None;
        Poll::Ready(asked.unwrap_or_else(|bug| Err(LogError::Bug(bug.to_string()).into())))
    }
}

/// Keeps a commit, and every later one, out of the log until outside work is done.
///
/// Later transactions may build on the commit, so it cannot simply be taken back. If the hold is
/// dropped or [aborted](Self::abort), the store closes, and reopens as it was before that commit.
#[must_use = "dropping a hold gives up its commit and closes the store"]
#[derive(derive_more::Debug)]
#[debug("Hold(..)")]
pub struct Hold(pub(crate) Option<Holder>);

pub(crate) enum Holder {
    Here(LocalHold),
    /// The session in which the owner keeps it.
    Elsewhere(Box<Session>),
}

impl Hold {
    /// Lets the commit enter the log.
    pub fn release(mut self) {
        self.settle(Ok(()));
    }

    /// Gives up the commit. `cause` appears in the errors that follow.
    pub fn abort(mut self, cause: impl fmt::Display) {
        self.settle(Err(cause.to_string()));
    }

    fn settle(&mut self, verdict: Result<(), String>) {
        match self.0.take() {
            Some(Holder::Here(hold)) => hold.settle(verdict),
            // If the owner has ended, the commit is lost, and its handle says so.
            Some(Holder::Elsewhere(mut session)) => {
                let _ = session.call_this_owner(Call::Settle(verdict));
            }
            None => {}
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.settle(Err(DROPPED.into()));
    }
}

/// A hold in the process that owns the store.
pub(crate) struct LocalHold {
    gate: Gate,
    /// Until the commit is made. Back-pressure would deadlock it meanwhile.
    committing: Option<Committing>,
}

struct Committing(Arc<Primary>);

impl LocalHold {
    /// It comes before the commit starts, since any thread's record may carry its last write.
    pub fn new(primary: &Arc<Primary>) -> Result<Self> {
        primary.make_room(WaitLimit::UntilStalled)?;
        let gate = primary.recorder.gate();
        primary.held_commits.fetch_add(1, Ordering::Relaxed);
        let committing = Some(Committing(primary.clone()));
        Ok(Self { gate, committing })
    }

    /// Comes after the commit, with its position if it has one. Returns a position that is held.
    pub fn cover(&mut self, commit: Option<Position>) -> Result<Position> {
        let committing = self.committing.take().ok_or(LogError::Closed)?;
        let primary = &committing.0;
        let position = match commit.filter(|position| *position >= self.gate.position()) {
            Some(position) => position,
            // Nothing changed, yet the handle must not resolve before the outside work.
            None => primary.log(Body::Changes(Changes {
                files: Vec::new(),
                commit: true,
            }))?,
        };
        primary.note_commit(position);
        primary.recorder.proceed();
        Ok(position)
    }

    pub fn settle(self, verdict: Result<(), String>) {
        self.gate.settle(verdict);
    }
}

impl Drop for Committing {
    fn drop(&mut self) {
        self.0.held_commits.fetch_sub(1, Ordering::Relaxed);
    }
}
