//! Write transactions, and the ways to commit them.

use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::time::Duration;

use pagewake_proto::Changes;
use pagewake_proto::record::Body;
use pagewake_recoverylog::Position;
use pagewake_vfs::{Receipt, Ticket};

use super::{CHECKPOINTS, Connection};
use crate::{Commit, Error, ErrorKind, Hold, Result, Store};

/// The turnstile is only for fairness, so nobody waits at it for long.
const TURNSTILE_WAIT: Duration = Duration::from_millis(250);

/// A write transaction. It dereferences to its [`Connection`], and rolls back when dropped.
#[derive(Debug)]
#[must_use = "a transaction rolls back unless it is committed"]
pub struct Transaction<'c> {
    connection: &'c Connection,
    store: &'c Store,
}

impl<'c> Transaction<'c> {
    pub(super) fn begin(connection: &'c Connection) -> Result<Self> {
        let store = connection.store()?;
        let _turn = store.0.connector.turnstile.try_lock_for(TURNSTILE_WAIT);
        connection.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        Ok(Self { connection, store })
    }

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
        self.handle(self.finish()?).wait()
    }

    /// Commits without waiting for the log. This store's connections see the commit at once. It
    /// blocks only while too much is unacknowledged.
    pub fn start_commit(self) -> Result<Commit> {
        let receipt = self.finish()?;
        self.store.0.primary.recorder.proceed();
        Ok(self.handle(receipt))
    }

    /// As [`start_commit`](Self::start_commit), but the commit stays out of the log until the
    /// [`Hold`] is released: say, once a message has been published downstream.
    ///
    /// Later commits queue behind it. The thread that has yet to release the hold must not await
    /// one of those, close the store, or write on past
    /// [`unacknowledged_bytes`](crate::Builder::unacknowledged_bytes): it would wait for itself.
    pub fn start_commit_held(self) -> Result<(Commit, Hold)> {
        let primary = &self.store.0.primary;
        primary.make_room()?;
        // Closed before the commit starts, since any thread's record may carry its last write.
        let hold = Hold(primary.recorder.gate());
        primary.held_commits.fetch_add(1, Ordering::Relaxed);
        let finished = self.finish();
        primary.held_commits.fetch_sub(1, Ordering::Relaxed);
        let receipt = match finished {
            Ok(Some(receipt)) if receipt.ticket.0 >= hold.0.position().get() => receipt,
            // Nothing changed, yet the handle must not resolve before the outside work.
            Ok(_) => {
                let empty = Changes {
                    files: Vec::new(),
                    commit: true,
                };
                Receipt {
                    ticket: Ticket(primary.log(Body::Changes(empty))?.get()),
                    decided_earlier: false,
                }
            }
            Err(error) => {
                hold.release();
                return Err(error);
            }
        };
        primary.recorder.proceed();
        Ok((self.handle(Some(receipt)), hold))
    }

    /// Undoes the transaction. Dropping it does the same, but hides an error.
    pub fn rollback(self) -> Result<()> {
        Ok(self.undo()?)
    }

    fn finish(&self) -> Result<Option<Receipt>> {
        self.store.check()?;
        self.check_still_open()?;
        let mut commit = self.sqlite.prepare_cached("COMMIT")?;
        let (outcome, receipt) = self.store.0.stream.deferring(|| commit.execute([]));
        outcome.inspect_err(|_| self.store.0.primary.recorder.proceed())?;
        Ok(receipt)
    }

    fn handle(&self, receipt: Option<Receipt>) -> Commit {
        Commit::new(self.store.0.primary.recorder.clone(), receipt)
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
        if self.is_autocommit() {
            Ok(())
        } else {
            self.sqlite.execute_batch("ROLLBACK")
        }
    }
}

impl Deref for Transaction<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        let _ = self.undo();
    }
}
