//! The two ways in which a primary ends.

use std::sync::atomic::Ordering;
use std::time::Duration;

use pagewake_proto::Close;
use pagewake_proto::record::Body;
use pagewake_recoverylog::{LogError, Position};

use super::state::{Primary, WritePermit};
use crate::error::Result;

const SNAPSHOT_POLL: Duration = Duration::from_millis(50);

impl Primary {
    /// Waits for every commit, leaves the page directory current, and tells the log.
    pub fn close(&self) -> Result<()> {
        let mut permit = self.permit.lock();
        if permit.is_none() {
            return Ok(());
        }
        let settled = self.drain().map(|()| self.flush_and_log_close());
        self.end_snapshot();
        self.shut_down(&mut permit, Duration::ZERO);
        let last_commit = Position::new(self.last_commit.load(Ordering::Relaxed));
        match (self.recorder.wait(last_commit), settled) {
            // The last commit was never sent, but those that it waited behind may have landed.
            (Err(LogError::Closed), Err(delay)) => {
                Err(LogError::OutcomeUnknown(format!("the store was closed while {delay}")).into())
            }
            (Err(error), _) => Err(error.into()),
            (Ok(()), settled) => settled.unwrap_or_else(warn_of_unlogged_close),
        }
    }

    /// Gives up only when the log has taken nothing for the whole timeout: what is left is lost.
    fn drain(&self) -> Result<(), LogError> {
        loop {
            let before = self.recorder.appended_slots();
            match self.recorder.drain(self.context.config.commit_timeout) {
                Err(_) if self.recorder.appended_slots() > before => {}
                drained => return drained,
            }
        }
    }

    fn flush_and_log_close(&self) -> Result<()> {
        let config = &self.context.config;
        // A snapshot takes as long as its size demands, but is not awaited through an outage.
        let mut last_healthy = config.environment.uptime();
        while (self.snapshots.snapshotter.try_lock_for(SNAPSHOT_POLL)).is_none() {
            let now = config.environment.uptime();
            match self.check_lease() {
                Ok(()) => last_healthy = now,
                Err(_) if now - last_healthy < config.commit_timeout => {}
                Err(_) => return self.check(),
            }
        }
        if self.check_lease().is_ok() {
            self.snapshot_if_due();
        }
        let _no_snapshot = self.snapshots.snapshotter.lock();
        self.check()?;
        self.flush()?;
        self.log_close()
    }

    /// A snapshot that waits for a server would keep the directory locked after the store has closed.
    fn end_snapshot(&self) {
        // The snapshot's thread may be making an append, whose outcome must then count as unknown.
        self.recorder.shut_down(Duration::ZERO);
        self.snapshots.cancellation.cancel();
        drop((self.snapshots.snapshotter).try_lock_for(self.context.config.commit_timeout));
    }

    /// For a process that is about to end, and whose directory is no longer its own.
    pub fn log_close_without_flush(&self) {
        if let Err(error) = self.log_close() {
            tracing::debug!(%error, "cannot tell the log that this primary has ended");
        }
    }

    fn log_close(&self) -> Result<()> {
        // The error stops the page store in the same step, so no record can follow this one.
        let stopped = self.page_store.change(|version| {
            self.push(version, Body::Close(Close {}))
                .and(Err::<(), _>(LogError::Closed.into()))
        });
        if let Err(cause) = self.drain() {
            return warn_of_unlogged_close(cause);
        }
        self.recorder.check()?;
        stopped.or_else(|error| match error.log() {
            Some(LogError::Closed) => Ok(()),
            _ => Err(error),
        })
    }

    /// Stops as a killed process would: queued records are lost.
    pub fn abandon(&self) {
        self.recorder.shut_down(Duration::MAX);
        let mut permit = self.permit.lock();
        let _no_snapshot = self.snapshots.snapshotter.lock();
        self.shut_down(&mut permit, Duration::MAX);
    }

    fn shut_down(&self, permit: &mut Option<WritePermit>, limit: Duration) {
        self.recorder.shut_down(limit);
        self.page_store.shut_down();
        self.context.unlock_directory();
        *permit = None;
    }
}

/// This is no error: the log is complete without that record, and a standby waits for the lease.
fn warn_of_unlogged_close(cause: LogError) -> Result<()> {
    tracing::warn!("every commit is in the log, but the closing is not: {cause}");
    Ok(())
}
