//! The store as a system. Its commits are pipelined, and what is read from it is acknowledged.

use std::sync::Arc;

use pagewake::{Connection, Store};

use super::Sqlite;
use super::transaction::SqliteTransaction;
use crate::driver::{Access, Dialect, Driver, Session, SystemSpec, Work};
use crate::error::{Result, store_error as explain};
use crate::job::spec::STORE;

pub(crate) struct StoreDriver {
    store: Store,
    foreign_keys: bool,
}

impl StoreDriver {
    /// Tables arrive one by one, and a delete that cascades would stray from the source.
    pub fn for_copies(store: &Store, connections: u32) -> SystemSpec {
        Self::system(store, connections, false)
    }

    /// A user's statements meet foreign keys, as on any other connection to the store.
    pub fn for_statements(store: &Store, connections: u32) -> SystemSpec {
        Self::system(store, connections, true)
    }

    fn system(store: &Store, connections: u32, foreign_keys: bool) -> SystemSpec {
        let store = store.clone();
        SystemSpec::new(
            STORE,
            Arc::new(Self {
                store,
                foreign_keys,
            }),
            connections,
        )
    }
}

impl Driver for StoreDriver {
    fn dialect(&self) -> &'static dyn Dialect {
        &Sqlite
    }

    fn identity(&self) -> String {
        "the store".to_owned()
    }

    fn connect(&self) -> Result<Box<dyn Session>> {
        let connection = self.store.connect()?;
        connection
            .pragma_update(None, "foreign_keys", self.foreign_keys)
            .map_err(explain)?;
        Ok(Box::new(StoreSession {
            store: self.store.clone(),
            connection,
        }))
    }

    fn enforces_foreign_keys(&self) -> bool {
        self.foreign_keys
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

    fn autocommit(&mut self, work: Work<'_>) -> Result<()> {
        SqliteTransaction::perform(&self.connection, Access::Write, explain, &|| Ok(()), work)
    }

    fn is_alive(&mut self) -> bool {
        true
    }
}
