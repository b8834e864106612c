//! The primary as the VFS sees it. [`Volume::append`] turns sealed changes into a record of the
//! log.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use pagewake_proto::Changes;
use pagewake_proto::record::Body;
use pagewake_recoverylog::{LogError, WaitLimit};
use pagewake_vfs::{Block, Blocks, Change, Receipt, Result, Ticket, VfsError, View, Volume};

use super::state::Primary;
use super::waiting::{EARLIER_COMMIT, begin_implicit_call, commit_error, refusal};

impl Blocks for Primary {
    fn block(&self, name: &str, index: u64) -> Result<Option<Block>> {
        let read = self.page_store.block(name, index);
        Ok(read.map_err(|fault| self.explain(fault))?)
    }
}

impl Volume for Primary {
    fn check(&self) -> Result<()> {
        Ok(self.check()?)
    }

    fn check_on_time(&self) -> Result<()> {
        let checked = self.recorder.check_on_time();
        Ok(checked.map_err(|error| refusal(EARLIER_COMMIT, error))?)
    }

    fn check_writable(&self) -> Result<()> {
        self.check()?;
        self.check_on_time()?;
        self.check_not_suspended()?;
        match self.is_congested.load(Ordering::Relaxed) {
            true => self.admit(),
            false => Ok(()),
        }
    }

    fn poison(&self, cause: &str) {
        self.stop(LogError::Bug(cause.into()));
    }

    fn begin_reading(&self) -> Result<()> {
        begin_implicit_call();
        Ok(self.check().and_then(|()| self.confirm_lease())?)
    }

    fn begin_writing(&self) -> Result<()> {
        if let Some(overdue) = self.recorder.overdue() {
            self.wait_to_read(Ticket(overdue.get()))?;
        }
        if self.is_congested.load(Ordering::Relaxed) {
            self.wait_with_time_left(|left| self.make_room(WaitLimit::For(left)))?;
        }
        self.check_writable()
    }

    fn admit(&self) -> Result<()> {
        Ok(self.make_room(WaitLimit::UntilStalled)?)
    }

    /// Nothing is refused once a commit is decided. If no room is made, the next transaction is.
    fn admit_commit(&self) {
        if !self.recorder.has_room() || self.page_store.is_flush_due() {
            let _ = self.with_time_left(|left| self.make_room(WaitLimit::For(left)));
        }
    }

    fn append(&self, changes: Vec<Change>, commit: bool) -> Result<Ticket> {
        let position = self.page_store.change(|version| {
            let files = version.record(changes)?;
            if !files.is_empty() {
                self.push(version, Body::Changes(Changes { files, commit }))?;
                self.schedule_snapshot_if_due(version);
            }
            Ok(version.position)
        })?;
        if commit {
            self.note_commit(position);
        }
        Ok(Ticket(position.get()))
    }

    fn proceed(&self) {
        self.recorder.proceed();
    }

    fn view(&self) -> Result<Arc<dyn View>> {
        Ok(self.page_store.view()?)
    }

    fn acknowledged(&self) -> Ticket {
        Ticket(self.recorder.acknowledged().get())
    }

    fn wait(&self, receipt: Receipt) -> Result<()> {
        Ok(self.wait_for_commit(receipt)?)
    }

    fn wait_to_read(&self, ticket: Ticket) -> Result<()> {
        Ok(self.wait_to_read(ticket)?)
    }

    fn as_unknown_outcome(&self, error: VfsError) -> VfsError {
        commit_error(error.into(), true).into()
    }
}
