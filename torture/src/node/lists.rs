//! The store under test, and the lists in it.

use std::path::Path;
use std::time::Duration;

use pagewake::internals::{Tuning, tune};
use pagewake::{Builder, Connection, Store};

use crate::history::{List, Step};

/// Clients move on to a new list this often, which keeps reads short.
const LIST_PERIOD: Duration = Duration::from_secs(3);
/// How many lists are being appended to at any time.
pub const OPEN_LISTS: List = 3;
pub const COMMIT_TIMEOUT: Duration = Duration::from_secs(3);
const LEASE: Duration = Duration::from_secs(2);
const RECORD_BYTES: usize = 16 << 10;

/// The newest list at this time of a round.
pub fn newest_list(now: Duration) -> List {
    OPEN_LISTS + (now.as_secs() / LIST_PERIOD.as_secs()) as List
}

/// The sizes are so small that a light load makes a snapshot every few seconds, and that a node
/// without a directory reads it in place.
pub fn builder(directory: &Path, log: &str) -> Builder {
    let tuning = Tuning {
        record_bytes: RECORD_BYTES,
        dirty_bytes: 256 << 10,
        snapshot_tail_bytes: 8 << 10,
        ..Tuning::default()
    };
    let builder = Store::builder(directory).log(log).unencrypted();
    let builder = builder.lease(LEASE).commit_timeout(COMMIT_TIMEOUT);
    tune(builder.retain(Duration::ZERO), tuning)
}

pub fn create(builder: Builder, uses_wal: bool) -> pagewake::Result<()> {
    let store = builder.open()?;
    let connection = store.connect()?;
    if uses_wal {
        connection.execute_batch("PRAGMA journal_mode = WAL")?;
    }
    connection.execute_batch(
        "CREATE TABLE IF NOT EXISTS elements (id INTEGER PRIMARY KEY, list, value, padding);
         CREATE INDEX IF NOT EXISTS elements_by_list ON elements (list)",
    )?;
    // On NATS this makes the last stream, which needs all three servers.
    store.snapshot()?;
    store.close()
}

/// Runs the steps in the connection's open transaction, and fills in what they read.
pub fn perform(connection: &Connection, steps: &mut [Step]) -> pagewake::Result<()> {
    for step in steps {
        match step {
            Step::Append(list, value) => {
                // Now and then a commit takes several records.
                let padding = match fastrand::u8(..100) {
                    0 => 2 * RECORD_BYTES,
                    _ => 200,
                };
                let append = "INSERT INTO elements VALUES (NULL, ?1, ?2, randomblob(?3))";
                let parameters = (*list, *value as i64, padding as i64);
                connection.prepare_cached(append)?.execute(parameters)?;
            }
            Step::Read(list, values) => {
                let read = "SELECT value FROM elements WHERE list = ?1 ORDER BY id";
                let mut read = connection.prepare_cached(read)?;
                let rows = read.query_map([*list], |row| Ok(row.get::<_, i64>(0)? as u64))?;
                *values = rows.collect::<Result<_, _>>()?;
            }
        }
    }
    Ok(())
}

/// Runs steps that only read, in a transaction of their own.
pub fn read(connection: &Connection, steps: &mut [Step]) -> pagewake::Result<()> {
    connection.execute_batch("BEGIN")?;
    let outcome = perform(connection, steps);
    let ended = match connection.is_autocommit() {
        true => Ok(()),
        false => connection.execute_batch("COMMIT"),
    };
    outcome.and(ended.map_err(Into::into))
}
