//! What the tests share.

mod contents;
mod faulty_log;
mod hurried;
mod paused;
mod place;
pub mod rows;

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use contents::{Contents, Twin};
pub use faulty_log::FaultyLog;
pub use hurried::Hurried;
use pagewake::internals::Tuning;
use pagewake::rusqlite::Connection;
use pagewake::{Error, ErrorKind};
pub use paused::Paused;
pub use place::Place;

/// Only a test that is about to fail waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Limits so low that a few pages make a transaction stream out and RocksDB flush. Snapshots are
/// taken, and standbys move, only when a test says so.
pub const SMALL: Tuning = Tuning {
    record_bytes: 16 << 10,
    dirty_bytes: 512 << 10,
    snapshot_tail_bytes: u64::MAX,
    timers: false,
};

pub fn number(db: &Connection, sql: &str) -> i64 {
    db.query_row(sql, [], |row| row.get(0)).expect(sql)
}

pub fn text(db: &Connection, sql: &str) -> String {
    db.query_row(sql, [], |row| row.get(0)).expect(sql)
}

/// A table expression with the column `n`, from 1 to `last`.
pub fn series(last: usize) -> String {
    format!(
        "(WITH RECURSIVE s(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM s WHERE n < {last}) SELECT n FROM s)"
    )
}

/// Makes the table `t`, with rows of half a kilobyte.
pub fn fill(rows: usize) -> String {
    format!(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, body TEXT);
         INSERT INTO t SELECT n, printf('%0500d', n) FROM {}",
        series(rows)
    )
}

/// `make test` runs these tests on a SQLite with batch-atomic writes, and on one without.
pub fn has_batch_atomic() -> bool {
    let question = "SELECT sqlite_compileoption_used('ENABLE_BATCH_ATOMIC_WRITE')";
    number(&Connection::open_in_memory().unwrap(), question) == 1
}

#[track_caller]
pub fn assert_refused<T: Debug>(
    outcome: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &str,
) {
    let error = outcome.map_err(Into::into).unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} with {words:?}, got {error:?}"
    );
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Every plain file below `directory`, in order.
pub fn files_in(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries
        .map(|entry| entry.path())
        .flat_map(|path| match path.is_dir() {
            true => files_in(&path),
            false => Vec::from_iter(path.is_file().then_some(path)),
        })
        .collect();
    files.sort();
    files
}

/// Copies without keeping links, so that damage to one copy of a file leaves the others sound.
pub fn copy_tree(from: &Path, to: &Path) {
    for file in files_in(from) {
        let target = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::copy(file, target).unwrap();
    }
}
