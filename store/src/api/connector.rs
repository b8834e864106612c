//! Registers a store's VFS with the bundled SQLite, and opens rusqlite connections on it.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use pagewake_recoverylog::scheduler::SlowMutex;
use pagewake_vfs::{ConnectionApi, FileSystem, Registration, SqliteApi, names};
use parking_lot::Mutex;
use rusqlite::{OpenFlags, ffi};

use crate::error::Result;

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const QUEUE_WAIT: Duration = Duration::from_millis(100);

const BUNDLED: SqliteApi = SqliteApi {
    vfs_find: ffi::sqlite3_vfs_find,
    vfs_register: ffi::sqlite3_vfs_register,
    vfs_unregister: ffi::sqlite3_vfs_unregister,
    uri_key: ffi::sqlite3_uri_key,
    uri_parameter: ffi::sqlite3_uri_parameter,
    mprintf: ffi::sqlite3_mprintf,
    log: ffi::sqlite3_log,
    report: |_| {},
    connections: Some(ConnectionApi {
        auto_extension: ffi::sqlite3_auto_extension,
        commit_hook: ffi::sqlite3_commit_hook,
        db_cacheflush: ffi::sqlite3_db_cacheflush,
        db_filename: ffi::sqlite3_db_filename,
        db_name: ffi::sqlite3_db_name,
        file_control: ffi::sqlite3_file_control,
        next_stmt: ffi::sqlite3_next_stmt,
        stmt_busy: ffi::sqlite3_stmt_busy,
        stmt_readonly: ffi::sqlite3_stmt_readonly,
        txn_state: ffi::sqlite3_txn_state,
    }),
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
    /// Made by the first connection.
    registration: Mutex<Option<Arc<Registration>>>,
    /// Whether this process has made connections of its own, as opposed to serving others'.
    is_in_use: AtomicBool,
    /// A writer holds this while it waits for SQLite's lock, so that the current writer cannot
    /// starve it by locking again.
    pub turnstile: SlowMutex<()>,
}

impl Connector {
    pub fn new(files: Arc<dyn FileSystem>) -> Arc<Self> {
        Arc::new(Self {
            files,
            registration: Mutex::new(None),
            is_in_use: false.into(),
            turnstile: SlowMutex::new(()),
        })
    }

    fn registration(&self) -> Result<Arc<Registration>> {
        let mut slot = self.registration.lock();
        let registration = match slot.take() {
            Some(registration) => registration,
            None => Registration::new(BUNDLED, None, self.files.clone())?,
        };
        Ok(slot.insert(registration).clone())
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Ordering::SeqCst)
    }

    /// A connection for the store's own upkeep, which waits for no lock.
    pub fn connect_briefly(&self, name: &str) -> Result<rusqlite::Connection> {
        let sqlite = self.open(name, true)?;
        sqlite.busy_timeout(Duration::ZERO)?;
        Ok(sqlite)
    }

    /// Unless it may `create` it, a database that the store lacks is refused, not shown as empty.
    pub fn connect(&self, name: &str, create: bool) -> Result<rusqlite::Connection> {
        self.is_in_use.store(true, Ordering::SeqCst);
        self.open(name, create)
    }

    fn open(&self, name: &str, create: bool) -> Result<rusqlite::Connection> {
        // The prefix keeps a name such as `:memory:` or `file:x` an ordinary name.
        let path = format!("./{}", names::database(name)?);
        let mut flags = OpenFlags::default();
        flags.set(OpenFlags::SQLITE_OPEN_CREATE, create);
        let vfs = self.registration()?;
        let mut sqlite = rusqlite::Connection::open_with_flags_and_vfs(path, flags, vfs.name())?;
        sqlite.busy_handler(Some(wait_for_lock))?;
        // Nothing is mapped. Any size above zero has SQLite ask for pages in place.
        sqlite.execute_batch("PRAGMA main.mmap_size = 1")?;
        Ok(sqlite)
    }
}

/// Locks are in memory and mostly held for microseconds, so SQLite's own pauses are far too long.
fn wait_for_lock(attempts: i32) -> bool {
    thread_local!(static SINCE: Cell<Instant> = Cell::new(Instant::now()));
    if attempts == 0 {
        SINCE.set(Instant::now());
    }
    let waited = SINCE.get().elapsed();
    if pagewake_client::take_pause(QUEUE_WAIT) {
        // The next attempt waits in the queue of the process that owns the store.
    } else if waited < Duration::from_micros(200) {
        std::thread::yield_now();
    } else {
        std::thread::sleep((waited / 8).min(Duration::from_millis(5)));
    }
    waited < BUSY_TIMEOUT
}
