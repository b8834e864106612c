//! The store as a system. Its commits are pipelined, and what is read from it is acknowledged.

use pagewake::{Connection, Store};

use super::Sqlite;
use super::transaction::SqliteTransaction;
use crate::driver::{Access, Dialect, Driver, Session, Work};
use crate::error::{Result, store_error as explain};

pub(crate) struct StoreDriver(pub Store);

impl Driver for StoreDriver {
    fn dialect(&self) -> &'static dyn Dialect {
        &Sqlite
    }

    fn identity(&self) -> String {
        "the store".to_owned()
    }

    fn connect(&self) -> Result<Box<dyn Session>> {
        let connection = self.0.connect()?;
        // Tables arrive one by one, and a delete that cascades would stray from the source.
        connection
            .pragma_update(None, "foreign_keys", false)
            .map_err(explain)?;
        Ok(Box::new(StoreSession {
            store: self.0.clone(),
            connection,
        }))
    }

    fn enforces_foreign_keys(&self) -> bool {
        false
    }
}

struct StoreSession {
    store: Store,
    connection: Connection,
}

impl Session for StoreSession {
    fn transact(&mut self, access: Access, work: Work<'_>) -> Result<()> {
        if access == Access::Read {
            // A pipelined commit is visible before it is safe. Rows of it that reached another
            // database would outlive a crash that the commit did not.
            let settle = || Ok(self.store.barrier().wait().map(drop)?);
            return SqliteTransaction::perform(&self.connection, access, explain, &settle, work);
        }
        let txn = self.connection.begin()?;
        SqliteTransaction::perform(&txn, access, explain, &|| Ok(()), work)?;
        // Commits are acknowledged in order, so the barrier at the end of a run covers this one.
        drop(txn.start_commit()?);
        Ok(())
    }

    fn is_alive(&mut self) -> bool {
        true
    }
}
