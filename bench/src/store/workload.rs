//! The table that every store benchmark uses, on Pagewake and on plain SQLite alike.

use std::path::Path;

use anyhow::{Result, ensure};
use pagewake::{Store, rusqlite};

use crate::harness::rate;

pub const TABLE: &str =
    "CREATE TABLE events (id INTEGER PRIMARY KEY, account INTEGER, payload TEXT)";
pub const INDEX: &str = "CREATE INDEX events_by_account ON events (account)";
pub const INSERT: &str = "INSERT INTO events (account, payload) VALUES (?1, ?2)";
const ROWS_PER_LOAD_COMMIT: u64 = 10_000;
/// As large as Pagewake's default cache.
pub const LARGE_SQLITE_CACHE: &str = "PRAGMA cache_size = -196608";

/// A random account and 100 random letters.
pub struct Rows {
    rng: fastrand::Rng,
    payload: [u8; 100],
}

impl Rows {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            payload: [0; 100],
        }
    }

    pub fn next(&mut self) -> (u32, &str) {
        self.rng.fill(&mut self.payload);
        self.payload
            .iter_mut()
            .for_each(|byte| *byte = b'a' + *byte % 26);
        (
            self.rng.u32(..1_000_000),
            str::from_utf8(&self.payload).unwrap_or_default(),
        )
    }

    /// The next rows as lines of SQL, for a shell.
    pub fn script(&mut self, count: u64) -> String {
        let line = |_| {
            let (account, payload) = self.next();
            format!("INSERT INTO events (account, payload) VALUES ({account}, '{payload}');\n")
        };
        (0..count).map(line).collect()
    }
}

/// The baseline: the same build of SQLite, in WAL mode with every commit synced.
pub fn plain(directory: &Path) -> Result<rusqlite::Connection> {
    let connection = rusqlite::Connection::open(directory.join("plain.db"))?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA busy_timeout = 60000",
    )?;
    Ok(connection)
}

/// The rate of pipelined one-row commits, timed to the last acknowledgement.
pub fn pipelined_rate(store: &Store, rows: &mut Rows, count: u64) -> Result<f64> {
    let mut connection = store.connect()?;
    rate(count, || {
        for _ in 0..count {
            let txn = connection.begin()?;
            insert(&txn, rows, 1)?;
            drop(txn.start_commit()?);
        }
        Ok(store.barrier().wait().map(drop)?)
    })
}

pub fn load_plain(connection: &mut rusqlite::Connection, count: u64) -> Result<()> {
    let mut rows = Rows::new(1);
    for start in (0..count).step_by(ROWS_PER_LOAD_COMMIT as usize) {
        let txn = connection.transaction()?;
        insert(&txn, &mut rows, ROWS_PER_LOAD_COMMIT.min(count - start))?;
        txn.commit()?;
    }
    Ok(())
}

/// Returns once the last commit is acknowledged.
pub fn load_store(store: &Store, count: u64, pipelined: bool) -> Result<()> {
    let (mut connection, mut rows) = (store.connect()?, Rows::new(1));
    for start in (0..count).step_by(ROWS_PER_LOAD_COMMIT as usize) {
        let txn = connection.begin()?;
        insert(&txn, &mut rows, ROWS_PER_LOAD_COMMIT.min(count - start))?;
        if pipelined {
            drop(txn.start_commit()?);
        } else {
            txn.commit()?;
        }
    }
    store.barrier().wait()?;
    Ok(())
}

pub fn insert(connection: &rusqlite::Connection, rows: &mut Rows, count: u64) -> Result<()> {
    let mut statement = connection.prepare_cached(INSERT)?;
    (0..count).try_for_each(|_| statement.execute(rows.next()).map(drop))?;
    Ok(())
}

pub fn expect_rows(connection: &rusqlite::Connection, count: u64) -> Result<()> {
    let found: i64 = connection.query_row("SELECT count(*) FROM events", [], |row| row.get(0))?;
    ensure!(
        found as u64 == count,
        "expected {count} rows, found {found}"
    );
    Ok(())
}
