//! Waits for the log. All waits of one call share one `commit_timeout`.

use std::cell::Cell;
use std::time::Duration;

use pagewake_proto::Changes;
use pagewake_proto::record::Body;
use pagewake_recoverylog::{LogError, Position, WaitLimit};
use pagewake_vfs::{Receipt, Ticket};

use super::state::{LAPSED, Primary};
use crate::error::{Error, ErrorKind, Result};

pub(super) const EARLIER_COMMIT: &str = "an earlier commit is still waiting";

thread_local! {
    /// How long this thread's call has waited for the log so far.
    static WAITED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The VFS cannot see where a call begins. Unless it is told, it counts from the transaction's
    /// start.
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
    static OWN_TIMEOUT: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// Gives this thread, which serves another process, that one's timeout in place of the store's.
pub fn limit_calls(timeout: Duration) {
    OWN_TIMEOUT.set(Some(timeout));
}

/// Resets this thread's timeout, so that its next waits get all of it.
pub fn begin_call() {
    WAITED.set(Duration::ZERO);
}

/// As [`begin_call`], for a caller that uses SQLite directly and so does not mark its calls.
pub(super) fn begin_implicit_call() {
    if !IS_IN_CALL.get() {
        begin_call();
    }
}

/// Runs one call of the library, whose waits share one timeout.
pub fn in_call<T>(work: impl FnOnce() -> T) -> T {
    begin_call();
    let was_in_call = IS_IN_CALL.replace(true);
    scopeguard::defer!(IS_IN_CALL.set(was_in_call); begin_call());
    work()
}

/// If an earlier record held the write that decides a commit, the refusal of its last record does
/// not prove that the commit is lost. The outcome is then unknown.
pub fn commit_error(error: Error, decided_earlier: bool) -> Error {
    match error.kind() {
        ErrorKind::OutcomeUnknown => error,
        _ if decided_earlier => LogError::OutcomeUnknown(error.to_string()).into(),
        _ => error,
    }
}

impl Primary {
    /// Gives `wait` what is left of this call's time.
    pub(super) fn with_time_left<T>(&self, wait: impl FnOnce(Duration) -> T) -> T {
        let config = &self.context.config;
        let start = config.environment.uptime();
        let timeout = OWN_TIMEOUT.get().unwrap_or(config.commit_timeout);
        let outcome = wait(timeout.saturating_sub(WAITED.get()));
        WAITED.set(WAITED.get() + config.environment.uptime().saturating_sub(start));
        outcome
    }

    /// As [`Self::with_time_left`], for a wait whose failure ends the call.
    pub(super) fn wait_with_time_left(
        &self,
        wait: impl FnOnce(Duration) -> Result<()>,
    ) -> Result<()> {
        self.with_time_left(wait)
            .inspect_err(|_| begin_implicit_call())
    }

    /// Waits for a commit that the caller has made.
    pub fn wait_for_commit(&self, receipt: Receipt) -> Result<()> {
        let position = Position::new(receipt.ticket.0);
        let waited =
            self.wait_with_time_left(|left| Ok(self.recorder.wait_for_commit(position, left)?));
        waited.map_err(|error| commit_error(error, receipt.decided_earlier))
    }

    /// Waits for a commit that the caller has read, or is about to read.
    pub fn wait_to_read(&self, ticket: Ticket) -> Result<()> {
        let position = Position::new(ticket.0);
        if position <= self.recorder.acknowledged() {
            return Ok(());
        }
        self.wait_until_logged(position, EARLIER_COMMIT)
    }

    /// `why` explains a failure of the wait.
    fn wait_until_logged(&self, position: Position, why: &str) -> Result<()> {
        self.wait_with_time_left(|left| {
            let waited = (self.recorder).wait_until_logged(position, WaitLimit::For(left));
            waited.map_err(|error| refusal(why, error))
        })
    }

    /// Returns once this was still the primary at some moment during the call.
    pub fn confirm_lease(&self) -> Result<()> {
        let wait_for = |position| self.wait_until_logged(position, LAPSED);
        // What is queued goes first, so that an outage does not pile up empty records.
        if !self.has_lease() {
            wait_for(self.recorder.last_position())?;
        }
        if !self.has_lease() {
            wait_for(self.log(Body::Changes(Changes::default()))?)?;
        }
        Ok(())
    }
}

/// The error for a call that failed while it waited for another commit, and so changed nothing.
pub(super) fn refusal(why: &str, cause: LogError) -> Error {
    let refusal = match &cause {
        LogError::Full(_) => LogError::Full(format!("{why}, as {cause}").into()),
        LogError::Unavailable(_) => LogError::unavailable(format!("{why}, as {cause}")),
        _ => return cause.into(),
    };
    refusal.caused_by(cause).into()
}
