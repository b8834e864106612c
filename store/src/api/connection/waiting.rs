//! How a connection's calls wait for the log.

use pagewake_vfs::{Deferred, Receipt, Ticket};
use rusqlite::ErrorCode::{DiskFull, SystemIoFailure};
use rusqlite::{TransactionState, ffi};

use super::handle::{Connection, Parent};
use crate::api::local::Local;
use crate::error::{Error, Result};
use crate::primary::waiting::{begin_call, in_call};

impl Connection {
    /// In exclusive locking mode SQLite can answer from its cache without asking the VFS.
    pub(super) fn check_ready(&self) -> Result<()> {
        let store = match &self.parent {
            Parent::Primary(store) => store,
            Parent::Standby(standby) => return standby.check(),
            Parent::Joined(joined, _) => return Ok(joined.link.check_open()?),
        };
        store.open.primary.check()?;
        if self.is_autocommit() {
            store.open.primary.confirm_lease()?;
            self.wait_for_unconfirmed(store)?;
        }
        Ok(())
    }

    /// Waits for the commits that the open transaction has built on.
    pub(super) fn confirm_reads(&self) -> Result<()> {
        self.check_ready()?;
        match &self.parent {
            Parent::Primary(store) => self.wait_for_unconfirmed(store),
            Parent::Joined(_, handle) => Ok(handle.confirm()?),
            Parent::Standby(_) => Ok(()),
        }
    }

    /// SQLite ignores a failure to read the schema again, and says "no such table".
    pub(super) fn preparing<T>(
        &self,
        prepare: impl FnOnce() -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        match pagewake_vfs::watch_errors(prepare) {
            (Ok(prepared), _) => Ok(prepared),
            (Err(_), Some(cause)) => Err(as_sqlite(cause.into())),
            (failed, None) => self.report(failed),
        }
    }

    /// Runs `work`, which only reads. The VFS does the waiting.
    pub(super) fn reading<T>(
        &self,
        work: impl FnOnce() -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        in_call(|| {
            self.check_ready().map_err(as_sqlite)?;
            self.report(work().map_err(explain))
        })
    }

    /// Runs `work`, and then waits for whatever it committed, and for whatever it built on.
    pub(super) fn awaiting<T>(
        &self,
        work: impl FnOnce() -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        let mut work = Some(work);
        self.awaiting_each(|| work.take().map(|work| work()).transpose())
    }

    /// As [`Self::awaiting`], for statements that `step` runs one by one, until it has a result.
    pub(super) fn awaiting_each<T>(
        &self,
        mut step: impl FnMut() -> rusqlite::Result<Option<T>>,
    ) -> rusqlite::Result<T> {
        let Parent::Primary(store) = &self.parent else {
            return self.reading(|| {
                loop {
                    if let Some(result) = step()? {
                        return Ok(result);
                    }
                }
            });
        };
        in_call(|| {
            self.check_ready().map_err(as_sqlite)?;
            let (mut last_commit, mut acknowledged) = (None, store.position());
            let outcome = loop {
                let (outcome, receipt) = self.deferring(store, &mut step);
                last_commit = receipt.or(last_commit);
                if let Some(outcome) = outcome.transpose() {
                    break outcome;
                }
                if self.has_attached() {
                    let waited = (last_commit.take())
                        .map_or(Ok(()), |last| self.wait_for_commit(store, last));
                    waited
                        .and_then(|()| self.wait_for_unconfirmed(store))
                        .map_err(|error| self.roll_back(error))?;
                }
                // A long batch may wait again and again, for as long as the log moves.
                if std::mem::replace(&mut acknowledged, store.position()) != acknowledged {
                    begin_call();
                }
            };
            if let Some(receipt) = last_commit {
                self.wait_for_commit(store, receipt)
                    .map_err(|error| self.roll_back(error))?;
            }
            self.report(outcome.map_err(explain))
        })
    }

    /// A wait has failed after SQLite had done its part. The error says that nothing was changed,
    /// so the open transaction ends, as it does after SQLite's own I/O errors.
    fn roll_back(&self, error: Error) -> rusqlite::Error {
        if !self.is_autocommit() {
            let _ = self.sqlite.execute_batch("ROLLBACK");
        }
        as_sqlite(error)
    }

    /// The next statement could then copy what is not in the log yet to a file outside the store.
    fn has_attached(&self) -> bool {
        self.db_name(2).is_ok()
    }

    pub(super) fn deferring<T>(
        &self,
        store: &Local,
        work: impl FnOnce() -> T,
    ) -> (T, Option<Receipt>) {
        let (outcome, Deferred { receipt, observed }) = store.open.vfs.deferring(work);
        self.note_unconfirmed(observed);
        (outcome, receipt)
    }

    pub(super) fn wait_for_commit(&self, store: &Local, receipt: Receipt) -> Result<()> {
        let waited = store.open.primary.wait_for_commit(receipt);
        waited.inspect_err(|_| self.note_unconfirmed(Some(receipt.ticket)))
    }

    fn note_unconfirmed(&self, ticket: Option<Ticket>) {
        self.unconfirmed.update(|last| last.max(ticket));
    }

    /// A write transaction may go on from commits that are not in the log yet, since its own will
    /// follow them there. Any other result, and any error of SQLite's, has to wait for them.
    pub(super) fn report<T>(&self, outcome: rusqlite::Result<T>) -> rusqlite::Result<T> {
        if let Parent::Joined(_, handle) = &self.parent {
            let confirmed = match (handle.take_unreported(), &outcome) {
                (_, Err(error)) if is_store_failure(error) => Ok(()),
                (Some(failure), _) => Err(failure),
                (None, Err(_)) => handle.confirm(),
                (None, Ok(_)) => Ok(()),
            };
            return confirmed
                .map_err(|failure| self.roll_back(failure.into()))
                .and(outcome);
        }
        let (Parent::Primary(store), Some(_)) = (&self.parent, self.unconfirmed.get()) else {
            return outcome;
        };
        let must_wait = match &outcome {
            Ok(_) => {
                self.transaction_state(None::<&str>)? != TransactionState::Write
                    || self.has_attached()
            }
            Err(error) => !is_store_failure(error),
        };
        if must_wait {
            self.wait_for_unconfirmed(store)
                .map_err(|error| self.roll_back(error))?;
        }
        outcome
    }

    pub(super) fn wait_for_unconfirmed(&self, store: &Local) -> Result<()> {
        if let Some(ticket) = self.unconfirmed.get() {
            store.open.primary.wait_to_read(ticket)?;
            self.unconfirmed.set(None);
        }
        Ok(())
    }
}

/// Such an error reveals no uncommitted data, and its call has already waited.
fn is_store_failure(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(SystemIoFailure | DiskFull))
}

/// Puts the store's own cause in place of SQLite's "disk I/O error".
pub(super) fn explain(error: rusqlite::Error) -> rusqlite::Error {
    if let Some(&failure) = error.sqlite_error()
        && let Some(cause) = pagewake_vfs::take_last_error(failure.extended_code.get())
    {
        return with_cause(failure, cause);
    }
    error
}

pub(super) fn as_sqlite(error: Error) -> rusqlite::Error {
    with_cause(ffi::Error::new(ffi::SQLITE_IOERR_FSYNC), error.into())
}

fn with_cause(failure: ffi::Error, cause: pagewake_vfs::VfsError) -> rusqlite::Error {
    let message = cause.to_string();
    pagewake_vfs::remember_error(failure.extended_code.get(), cause);
    rusqlite::Error::SqliteFailure(failure, Some(message))
}
