//! A primary in this process, as its connections and its server use it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pagewake_recoverylog::{Position, runtime};
use pagewake_vfs::{Ticket, VfsError};

use super::connector::Connector;
use super::status::{Counters, Role, Status};
use crate::error::{Error, Result};
use crate::primary::open::OpenPrimary;
use crate::primary::waiting::in_call;
use crate::snapshot::taking::Trigger;
use crate::tools::export::export;

/// [`Store`](crate::Store) documents the methods.
#[derive(Clone)]
pub struct Local {
    pub(crate) open: Arc<OpenPrimary>,
    pub(super) connector: Arc<Connector>,
}

impl Local {
    pub(super) fn new(open: OpenPrimary) -> Self {
        Self {
            connector: Connector::new(open.files()),
            open: Arc::new(open),
        }
    }

    pub fn position(&self) -> Position {
        self.open.primary.recorder.acknowledged()
    }

    /// Sends everything so far on its way to the log, and returns the position that covers it.
    pub fn seal(&self) -> Result<Position> {
        let primary = &self.open.primary;
        let sealed = self.open.vfs.seal_now().map_err(Error::from);
        primary.recorder.proceed();
        sealed.and_then(|()| primary.page_store.check())?;
        Ok(primary.recorder.last_position())
    }

    pub fn check(&self) -> Result<()> {
        self.open.primary.check_health()
    }

    pub fn snapshot(&self) -> Result<Position> {
        self.wait_until_current()?;
        self.open.primary.snapshot(Trigger::Requested)
    }

    pub fn remove_database(&self, name: &str) -> Result<()> {
        in_call(|| self.remove_and_wait(name))?;
        self.open.primary.flush()
    }

    fn remove_and_wait(&self, name: &str) -> Result<()> {
        let (removed, deferred) = self.open.vfs.deferring(|| self.open.vfs.remove(name));
        removed.map_err(|error| match error {
            VfsError::Busy => in_use(name),
            _ => error.into(),
        })?;
        (deferred.receipt).map_or(Ok(()), |receipt| self.open.primary.wait_for_commit(receipt))
    }

    pub fn export(&self, name: &str, file: &Path) -> Result<u64> {
        let primary = &self.open.primary;
        let view = primary.page_store.view()?;
        self.wait_until_current()?;
        let progress = &primary.context.config.progress;
        export(view, name, file, progress).map_err(|fault| primary.explain(fault))
    }

    pub fn status(&self) -> Result<Status> {
        let primary = &self.open.primary;
        let (context, view) = (&primary.context, primary.page_store.view()?);
        let gather = || Status::gather(context, view, primary.recorder.durable(), Role::Primary);
        runtime::within(context.config.commit_timeout, gather)
    }

    /// Returns once the log holds all that this primary has, and it is known to be the primary.
    fn wait_until_current(&self) -> Result<()> {
        let primary = &self.open.primary;
        in_call(|| {
            primary.check()?;
            primary.confirm_lease()?;
            primary.wait_to_read(Ticket(primary.recorder.last_position().get()))
        })
    }

    pub fn counters(&self) -> Counters {
        let (vfs, recorder) = (&self.open.vfs.counters, &self.open.primary.recorder);
        Counters {
            commits: vfs.commits.load(Ordering::Relaxed),
            batches: vfs.batches.load(Ordering::Relaxed),
            journals_opened: vfs.journals_opened.load(Ordering::Relaxed),
            log_bytes: recorder.appended_bytes(),
            unacknowledged_bytes: recorder.unacknowledged_bytes() as u64,
        }
    }
}

pub fn in_use(name: &str) -> Error {
    Error::busy(format!("the database {name:?} is in use"))
}
