//! A connection, and how a store or a standby makes one.

use std::cell::Cell;
use std::sync::Arc;

use pagewake_client::{Failure, Handle};
use pagewake_vfs::{Ticket, names};

use crate::api::joined::{Backing, Joined};
use crate::api::owner::Owner;
use crate::api::standby::Standby;
use crate::api::store::Store;
use crate::error::Result;

pub(super) enum Parent {
    Primary(Arc<Owner>),
    Joined(Arc<Joined>, Handle),
    Standby(Standby),
}

/// A connection to a store. It dereferences to [`rusqlite::Connection`], and whichever way a
/// statement is run, a commit returns only once the log holds it, and a read sees no commit of
/// another connection before that.
///
/// The methods here stand in for rusqlite's of the same name, and differ in three ways. They wait
/// for the log after SQLite has released its locks, so that threads share syncs. Their errors name
/// the store's own cause. And they report a failed commit of `INSERT … RETURNING`, which rusqlite
/// drops unless every row is read.
///
/// A connection waits up to 30 s for another's lock; `busy_timeout` changes that.
#[derive(derive_more::Debug, derive_more::Deref, derive_more::DerefMut)]
#[debug("{sqlite:?}")]
pub struct Connection {
    #[deref]
    #[deref_mut]
    pub(super) sqlite: rusqlite::Connection,
    // After `sqlite`, so that the store outlives what closing the connection writes.
    pub(super) parent: Parent,
    /// The last commit that this connection may have read, or has waited for without success, and
    /// that it has not yet seen in the log.
    pub(super) unconfirmed: Cell<Option<Ticket>>,
}

impl Connection {
    fn new(sqlite: rusqlite::Connection, parent: Parent) -> Self {
        let unconfirmed = Cell::new(None);
        Self {
            sqlite,
            parent,
            unconfirmed,
        }
    }
}

impl Store {
    /// A connection to `main.db`.
    pub fn connect(&self) -> Result<Connection> {
        self.connect_to(names::MAIN)
    }

    /// A connection to another database of this store, which its first write creates.
    pub fn connect_to(&self, name: &str) -> Result<Connection> {
        match &self.0 {
            Backing::Owner(owner) => {
                let sqlite = owner.connector.connect(name, true)?;
                Ok(Connection::new(sqlite, Parent::Primary(owner.clone())))
            }
            Backing::Joined(joined) => {
                let sqlite = joined.connector.connect(name, true)?;
                let handle = sqlite.path().and_then(Handle::of);
                let handle = handle.ok_or_else(Failure::unexpected)?;
                Ok(Connection::new(
                    sqlite,
                    Parent::Joined(joined.clone(), handle),
                ))
            }
        }
    }
}

impl Standby {
    /// A read-only connection to `main.db`.
    pub fn connect(&self) -> Result<Connection> {
        self.connect_to(names::MAIN)
    }

    /// A read-only connection to another database of this store.
    pub fn connect_to(&self, name: &str) -> Result<Connection> {
        let sqlite = self.0.connector.connect(name, false)?;
        Ok(Connection::new(sqlite, Parent::Standby(self.clone())))
    }
}
