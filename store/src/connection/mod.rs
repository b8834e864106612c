//! Connections to a store, on the bundled SQLite.

mod statement;
mod transaction;

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use pagewake_vfs::{FileSystem, Registration, SqliteApi, names};
use parking_lot::Mutex;
use rusqlite::{OpenFlags, OptionalExtension, Params, Row, ffi};

pub use self::statement::Statement;
pub use self::transaction::Transaction;
use crate::{Commit, Error, Result, Standby, Store};

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const CHECKPOINTS: &str = "_pagewake_checkpoints";

const BUNDLED: SqliteApi = SqliteApi {
    vfs_find: ffi::sqlite3_vfs_find,
    vfs_register: ffi::sqlite3_vfs_register,
    vfs_unregister: ffi::sqlite3_vfs_unregister,
    uri_key: ffi::sqlite3_uri_key,
    uri_parameter: ffi::sqlite3_uri_parameter,
    mprintf: ffi::sqlite3_mprintf,
    log: ffi::sqlite3_log,
};

pub(crate) fn has_batch_atomic() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let question = "SELECT sqlite_compileoption_used('ENABLE_BATCH_ATOMIC_WRITE')";
        let memory = rusqlite::Connection::open_in_memory();
        memory
            .and_then(|memory| memory.query_row(question, [], |row| row.get(0)))
            .unwrap_or(false)
    });
    *ANSWER
}

/// One store's VFS. Each store has its own, which is how `ATTACH` knows where to look.
pub(crate) struct Connector {
    files: Arc<dyn FileSystem>,
    /// Made by the first connection. The loadable extension makes none, so its linker can leave the
    /// bundled SQLite out.
    registration: Mutex<Option<Arc<Registration>>>,
    /// Held by a writer while it waits for the lock, so that the one who has it cannot take it
    /// again and again.
    turnstile: Mutex<()>,
}

impl Connector {
    pub fn new(files: Arc<dyn FileSystem>) -> Self {
        Self {
            files,
            registration: Mutex::new(None),
            turnstile: Mutex::new(()),
        }
    }

    fn registration(&self) -> Result<Arc<Registration>> {
        let mut slot = self.registration.lock();
        let registration = match slot.take() {
            Some(registration) => registration,
            None => Registration::new(BUNDLED, None, self.files.clone())?,
        };
        Ok(slot.insert(registration).clone())
    }

    fn connect(&self, name: &str, owner: Owner) -> Result<Connection> {
        // The prefix keeps a name such as `:memory:` or `file:x` an ordinary name.
        let path = format!("./{}", names::database(name)?);
        let mut flags = OpenFlags::default();
        // A database that the store lacks is then refused, not shown as empty.
        flags.set(
            OpenFlags::SQLITE_OPEN_CREATE,
            matches!(owner, Owner::Primary(_)),
        );
        let mut sqlite = rusqlite::Connection::open_with_flags_and_vfs(
            path,
            flags,
            self.registration()?.name(),
        )?;
        sqlite.busy_handler(Some(wait_for_lock))?;
        // Nothing is mapped. Any size above zero has SQLite ask for pages in place.
        sqlite.execute_batch("PRAGMA main.mmap_size = 1")?;
        Ok(Connection { sqlite, owner })
    }
}

/// Locks are in memory and mostly held for microseconds, so SQLite's own pauses are far too long.
fn wait_for_lock(attempts: i32) -> bool {
    thread_local!(static SINCE: Cell<Instant> = Cell::new(Instant::now()));
    if attempts == 0 {
        SINCE.set(Instant::now());
    }
    let waited = SINCE.get().elapsed();
    if waited < Duration::from_micros(200) {
        std::thread::yield_now();
    } else {
        std::thread::sleep((waited / 8).min(Duration::from_millis(5)));
    }
    waited < BUSY_TIMEOUT
}

impl Store {
    /// A connection to `main.db`.
    pub fn connect(&self) -> Result<Connection> {
        self.connect_to(names::MAIN)
    }

    /// A connection to another database of this store, which its first write creates.
    pub fn connect_to(&self, name: &str) -> Result<Connection> {
        self.0.connector.connect(name, Owner::Primary(self.clone()))
    }
}

impl Standby {
    /// A read-only connection to `main.db`.
    pub fn connect(&self) -> Result<Connection> {
        self.connect_to(names::MAIN)
    }

    /// A read-only connection to another database of this store.
    pub fn connect_to(&self, name: &str) -> Result<Connection> {
        self.0.connector.connect(name, Owner::Standby(self.clone()))
    }
}

#[derive(Debug)]
enum Owner {
    Primary(Store),
    Standby(Standby),
}

/// A connection to a store. It dereferences to [`rusqlite::Connection`], and whichever way a
/// statement is run, a commit returns only once the log holds it.
///
/// The methods here stand in for rusqlite's of the same name, and differ in three ways. They wait
/// for the log after SQLite has released its locks, so that threads share syncs. Their errors name
/// the store's own cause. And they report a failed commit of `INSERT … RETURNING`, which rusqlite
/// drops unless every row is read.
///
/// A connection waits up to 30 s for another's lock; `busy_timeout` changes that.
#[derive(Debug)]
pub struct Connection {
    sqlite: rusqlite::Connection,
    // After `sqlite`, so that the store outlives what closing the connection writes.
    owner: Owner,
}

impl Connection {
    /// Starts a write transaction, as `BEGIN IMMEDIATE` does.
    pub fn begin(&mut self) -> Result<Transaction<'_>> {
        Transaction::begin(self)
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

    /// As [`rusqlite::Connection::execute`].
    pub fn execute<P: Params>(&self, sql: &str, params: P) -> rusqlite::Result<usize> {
        self.awaiting(|| self.sqlite.execute(sql, params))
    }

    /// As [`rusqlite::Connection::execute_batch`]. Its commits share syncs, and all are in the log
    /// when it returns.
    pub fn execute_batch(&self, sql: &str) -> rusqlite::Result<()> {
        self.awaiting(|| self.sqlite.execute_batch(sql))
    }

    /// As [`rusqlite::Connection::query_row`].
    pub fn query_row<T, P, F>(&self, sql: &str, params: P, read: F) -> rusqlite::Result<T>
    where
        P: Params,
        F: FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    {
        self.query_row_and_then(sql, params, read)
    }

    /// As [`rusqlite::Connection::query_row_and_then`].
    pub fn query_row_and_then<T, E, P, F>(&self, sql: &str, params: P, read: F) -> Result<T, E>
    where
        P: Params,
        F: FnOnce(&Row<'_>) -> Result<T, E>,
        E: From<rusqlite::Error>,
    {
        self.prepare(sql)?.query_row(params, |row| Ok(read(row)))?
    }

    /// As [`rusqlite::Connection::prepare`].
    pub fn prepare(&self, sql: &str) -> rusqlite::Result<Statement<'_>> {
        Ok(Statement::plain(
            self,
            self.sqlite.prepare(sql).map_err(explain)?,
        ))
    }

    /// As [`rusqlite::Connection::prepare_cached`].
    pub fn prepare_cached(&self, sql: &str) -> rusqlite::Result<Statement<'_>> {
        Ok(Statement::cached(
            self,
            self.sqlite.prepare_cached(sql).map_err(explain)?,
        ))
    }

    fn store(&self) -> Result<&Store> {
        match &self.owner {
            Owner::Primary(store) => Ok(store),
            Owner::Standby(_) => Err(pagewake_vfs::VfsError::ReadOnly.into()),
        }
    }

    /// Runs `work`, and then waits for whatever it committed.
    fn awaiting<T>(&self, work: impl FnOnce() -> rusqlite::Result<T>) -> rusqlite::Result<T> {
        let store = match &self.owner {
            Owner::Primary(store) => store,
            Owner::Standby(standby) => {
                return standby
                    .check()
                    .map_err(as_sqlite)
                    .and_then(|()| work().map_err(explain));
            }
        };
        // In exclusive locking mode SQLite can answer from its cache without asking the VFS.
        store.check().map_err(as_sqlite)?;
        let (outcome, receipt) = store.0.stream.deferring(work);
        if receipt.is_some() {
            Commit::new(store.0.primary.recorder.clone(), receipt)
                .wait()
                .map_err(as_sqlite)?;
        }
        outcome.map_err(explain)
    }
}

/// Puts the store's own cause in place of SQLite's "disk I/O error".
fn explain(error: rusqlite::Error) -> rusqlite::Error {
    let failure = error.sqlite_error().copied();
    match failure.and_then(|failure| {
        Some((
            failure,
            pagewake_vfs::take_last_error(failure.extended_code.get())?,
        ))
    }) {
        Some((failure, cause)) => with_cause(failure, cause),
        None => error,
    }
}

fn as_sqlite(error: Error) -> rusqlite::Error {
    with_cause(ffi::Error::new(ffi::SQLITE_IOERR_FSYNC), error.into())
}

fn with_cause(failure: ffi::Error, cause: pagewake_vfs::VfsError) -> rusqlite::Error {
    let message = cause.to_string();
    pagewake_vfs::remember_error(failure.extended_code.get(), cause);
    rusqlite::Error::SqliteFailure(failure, Some(message))
}

impl Deref for Connection {
    type Target = rusqlite::Connection;

    fn deref(&self) -> &Self::Target {
        &self.sqlite
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.sqlite
    }
}
