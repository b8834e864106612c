//! Write transactions, and the ways to commit them.

use std::time::Duration;

use pagewake_client::protocol::{Call, Reply};
use pagewake_client::{Failure, Handle, Pipelined};
use pagewake_recoverylog::Position;
use pagewake_vfs::{Receipt, Ticket, VfsError};
use rusqlite::OptionalExtension;

use super::handle::{Connection, Parent};
use super::waiting::explain;
use crate::api::commit::{Commit, Hold, Holder, LocalHold};
use crate::api::joined::Joined;
use crate::api::local::Local;
use crate::error::{Error, ErrorKind, Result};
use crate::primary::waiting::in_call;

const CHECKPOINTS: &str = "_pagewake_checkpoints";
/// The turnstile is only for fairness, so nobody waits at it for long.
const TURNSTILE_WAIT: Duration = Duration::from_millis(250);

/// A write transaction. It dereferences to its [`Connection`], and rolls back when dropped.
#[derive(derive_more::Debug, derive_more::Deref)]
#[debug("Transaction({connection:?})")]
#[must_use = "a transaction rolls back unless it is committed"]
pub struct Transaction<'c> {
    #[deref(forward)]
    connection: &'c Connection,
    writer: Writer<'c>,
}

#[derive(Clone, Copy)]
enum Writer<'c> {
    Here(&'c Local),
    Joined(&'c Joined, &'c Handle),
}

impl Connection {
    /// Starts a write transaction, as `BEGIN IMMEDIATE` does.
    pub fn begin(&mut self) -> Result<Transaction<'_>> {
        let connection = &*self;
        let (writer, _turn) = match &connection.parent {
            Parent::Primary(store) => {
                let turn = store.connector.turnstile.try_lock_for(TURNSTILE_WAIT);
                (Writer::Here(store), turn)
            }
            Parent::Joined(joined, handle) => (Writer::Joined(joined, handle), None),
            Parent::Standby(_) => return Err(VfsError::ReadOnly.into()),
        };
        connection.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        Ok(Transaction { connection, writer })
    }

    /// The value that [`Transaction::set_checkpoint`] last committed under `name`.
    pub fn checkpoint(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let mut table = self.prepare_cached("SELECT 1 FROM main.sqlite_schema WHERE name = ?1")?;
        if !table.exists([CHECKPOINTS])? {
            return Ok(None);
        }
        let mut read = self.prepare_cached(&format!(
            "SELECT value FROM main.{CHECKPOINTS} WHERE name = ?1"
        ))?;
        Ok(read.query_row([name], |row| row.get(0)).optional()?)
    }
}

impl<'c> Transaction<'c> {
    /// Saves a consumer's place under `name`. It commits with this transaction's rows, or not at
    /// all, and [`Connection::checkpoint`] reads it back.
    pub fn set_checkpoint(&self, name: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.check_still_open()?;
        let table = format!("main.{CHECKPOINTS}");
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {table} (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID"
        );
        self.prepare_cached(&create)?.execute([])?;
        let write =
            format!("INSERT INTO {table} VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2");
        self.prepare_cached(&write)?
            .execute((name, value.as_ref()))?;
        Ok(())
    }

    /// Commits, and returns once the log holds the commit.
    pub fn commit(self) -> Result<Position> {
        let store = match self.writer {
            Writer::Here(store) => store,
            Writer::Joined(joined, handle) => {
                let position = self.finish_joined(handle, false)?.map(|made| made.position);
                return Ok(position.map_or_else(|| joined.position(), Position::new));
            }
        };
        in_call(|| {
            let last = || store.open.primary.recorder.last_position();
            let receipt = self.finish(store)?.unwrap_or_else(|| receipt_at(last()));
            self.wait_for_commit(store, receipt)?;
            Ok(Position::new(receipt.ticket.0))
        })
    }

    /// Commits without waiting for the log. This connection sees the commit at once, and a read on
    /// another waits for it. It blocks only while too much is unacknowledged.
    pub fn start_commit(self) -> Result<Commit> {
        match self.writer {
            Writer::Here(store) => {
                let receipt = in_call(|| self.finish(store))?;
                let recorder = &store.open.primary.recorder;
                recorder.proceed();
                Ok(Commit::new(recorder.clone(), receipt, None))
            }
            Writer::Joined(joined, handle) => {
                let made = self.finish_joined(handle, true)?;
                let commit = made.map_or_else(|| joined.session().barrier(), Ok);
                Ok(Commit::through(&joined.link, commit.map_err(Error::from)))
            }
        }
    }

    /// As [`start_commit`](Self::start_commit), but the commit stays out of the log until the
    /// [`Hold`] is released: say, once a message has been published downstream.
    ///
    /// Later commits queue behind it. The thread that has yet to release the hold would wait for
    /// itself if it awaited one of those, read them on another connection, closed the store, or
    /// wrote on past the limits on memory. Such a call fails after
    /// [`commit_timeout`](crate::Builder::commit_timeout).
    pub fn start_commit_held(self) -> Result<(Commit, Hold)> {
        let store = match self.writer {
            Writer::Here(store) => store,
            Writer::Joined(joined, handle) => return self.start_held_elsewhere(joined, handle),
        };
        let primary = &store.open.primary;
        let mut hold = LocalHold::new(primary)?;
        let receipt = match in_call(|| self.finish(store)) {
            Ok(receipt) => receipt,
            Err(error) => {
                hold.settle(Ok(()));
                return Err(error);
            }
        };
        let held = receipt_at(hold.cover(receipt.map(|made| Position::new(made.ticket.0)))?);
        let receipt = receipt
            .filter(|made| made.ticket == held.ticket)
            .or(Some(held));
        let commit = Commit::new(primary.recorder.clone(), receipt, None);
        Ok((commit, Hold(Some(Holder::Here(hold)))))
    }

    fn start_held_elsewhere(&self, joined: &Joined, handle: &Handle) -> Result<(Commit, Hold)> {
        let mut session = Box::new(joined.session());
        session.call(Call::Hold)?;
        let held = self.finish_joined(handle, true).and_then(|made| {
            match session.call_this_owner(Call::Held(made.map(|made| made.position)))? {
                Reply::Position(position) => Ok(session.at(position)?),
                _ => Err(Failure::unexpected().into()),
            }
        });
        let hold = Hold(Some(Holder::Elsewhere(session)));
        match held {
            Ok(commit) => Ok((Commit::through(&joined.link, Ok(commit)), hold)),
            Err(error) => {
                hold.release();
                Err(error)
            }
        }
    }

    /// Undoes the transaction, and returns once the log holds the commits that it has read.
    /// Dropping it does the same, but hides an error.
    pub fn rollback(self) -> Result<()> {
        in_call(|| {
            self.undo()?;
            match self.writer {
                Writer::Here(store) => self.wait_for_unconfirmed(store),
                Writer::Joined(..) => Ok(self.report(Ok(()))?),
            }
        })
    }

    fn finish_joined(&self, handle: &Handle, is_pipelined: bool) -> Result<Option<Pipelined>> {
        self.check_still_open()?;
        let mut commit = self.prepare_cached("COMMIT")?;
        let (outcome, made) = handle.committing(is_pipelined, || commit.execute([]));
        Ok(outcome.map(|_| made)?)
    }

    fn finish(&self, store: &Local) -> Result<Option<Receipt>> {
        store.open.primary.check()?;
        self.check_still_open()?;
        let mut commit = self.sqlite.prepare_cached("COMMIT")?;
        let (outcome, receipt) = self.deferring(store, || commit.execute([]));
        if outcome.is_err() {
            store.open.primary.recorder.proceed();
            self.report(outcome.map_err(explain))?;
        }
        // Commits are logged in order, so waiting for this one covers the earlier ones.
        self.unconfirmed.set(None);
        Ok(receipt)
    }

    /// SQLite rolls back by itself after some errors, and a checkpoint would then commit alone.
    fn check_still_open(&self) -> Result<()> {
        match self.is_autocommit() {
            true => Err(Error::new(
                ErrorKind::Sql,
                "the transaction has already ended, after an earlier error or statement",
            )),
            false => Ok(()),
        }
    }

    fn undo(&self) -> rusqlite::Result<()> {
        match self.is_autocommit() {
            true => Ok(()),
            false => self.sqlite.execute_batch("ROLLBACK"),
        }
    }
}

fn receipt_at(position: Position) -> Receipt {
    Receipt {
        ticket: Ticket(position.get()),
        decided_earlier: false,
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        let was_open = !self.is_autocommit();
        // If a wait has just timed out, a second one would only double the delay.
        if self.undo().is_ok()
            && was_open
            && let Writer::Here(store) = self.writer
            && store.open.primary.recorder.overdue().is_none()
        {
            let _ = in_call(|| self.wait_for_unconfirmed(store));
        }
    }
}
