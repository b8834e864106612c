//! Random settings and transactions.

use fastrand::Rng;
use pagewake::rusqlite::{self, Connection};

use crate::support::series;

const JOURNAL_MODES: [&str; 6] = ["DELETE", "TRUNCATE", "PERSIST", "MEMORY", "WAL", "OFF"];
const SYNCHRONOUS: [&str; 4] = ["OFF", "NORMAL", "FULL", "EXTRA"];
/// How many seeds it takes to meet every combination of the three settings that shape a commit.
pub const COMBINATIONS: u64 = 6 * 4 * 2;
pub const NOISE_BYTES: usize = 64 << 10;

pub const SCHEMA: &str = "
    CREATE TABLE items (id INTEGER PRIMARY KEY, n INTEGER CHECK (n >= 0), body BLOB);
    CREATE TABLE pairs (key TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID;";

#[derive(Debug)]
pub struct Settings {
    journal_mode: &'static str,
    synchronous: &'static str,
    locking_mode: &'static str,
    auto_vacuum: u8,
    page_size: u32,
    cache_size: u32,
}

impl Settings {
    pub fn new(combination: u64, rng: &mut Rng) -> Self {
        let combination = (combination % COMBINATIONS) as usize;
        Self {
            journal_mode: JOURNAL_MODES[combination % 6],
            synchronous: SYNCHRONOUS[combination / 6 % 4],
            locking_mode: ["NORMAL", "EXCLUSIVE"][combination / 24],
            auto_vacuum: rng.u8(..3),
            page_size: 512 << rng.u32(..8),
            cache_size: [2, 10, 2000][rng.usize(..3)],
        }
    }

    /// What each connection starts with.
    pub fn pragmas(&self) -> String {
        format!(
            "PRAGMA page_size = {}; PRAGMA locking_mode = {}; PRAGMA auto_vacuum = {};
             PRAGMA journal_mode = {}; PRAGMA synchronous = {}; PRAGMA cache_size = {};
             PRAGMA wal_autocheckpoint = 60;",
            self.page_size,
            self.locking_mode,
            self.auto_vacuum,
            self.journal_mode,
            self.synchronous,
            self.cache_size
        )
    }

    pub fn is_exclusive(&self) -> bool {
        self.locking_mode == "EXCLUSIVE"
    }

    /// Without a journal SQLite leaves a rollback undefined.
    pub fn can_roll_back(&self) -> bool {
        self.journal_mode != "OFF"
    }
}

/// The statements of one transaction. Some fail, and some undo others.
pub fn transaction(rng: &mut Rng, settings: &Settings) -> Vec<String> {
    let mut statements = Vec::new();
    for _ in 0..rng.usize(1..5) {
        match rng.u8(..8) {
            0 if settings.can_roll_back() => statements.extend([
                "SAVEPOINT part".into(),
                change(rng),
                change(rng),
                "ROLLBACK TO part".into(),
            ]),
            1 if settings.can_roll_back() => statements.push(
                "UPDATE items SET body = zeroblob(700), n = iif(id = (SELECT max(id) FROM items), -1, n + 1)"
                    .into(),
            ),
            _ => statements.push(change(rng)),
        }
    }
    statements
}

fn change(rng: &mut Rng) -> String {
    let (start, step) = (rng.usize(..NOISE_BYTES / 2), rng.usize(2..9));
    let length = [8, 100, 900, 6000][rng.usize(..4)];
    let noise = |of: &str| format!("substr(?1, {start} + {of} * 37 % 20000, {length})");
    let rows = series(rng.usize(1..=(40_000 / length).min(80)));
    match rng.u8(..12) {
        0..=3 => format!(
            "INSERT OR REPLACE INTO items SELECT (n * {step} + {start}) % 400, n, {} FROM {rows}",
            noise("n")
        ),
        4 | 5 => format!(
            "INSERT OR REPLACE INTO pairs SELECT 'key ' || (n * {start} % 150), {} FROM {rows}",
            noise("n")
        ),
        6 => format!(
            "UPDATE items SET n = n + 1, body = {} WHERE id % ({step} * 4) = 0",
            noise("id")
        ),
        7 => format!("UPDATE items SET n = n + 1 WHERE id % {step} = 1"),
        8 => format!("DELETE FROM items WHERE id % {step} < 2"),
        9 => format!("DELETE FROM pairs WHERE key > 'key {step}'"),
        10 => "CREATE INDEX IF NOT EXISTS by_body ON items (n, substr(body, 1, 60))".into(),
        _ => "DROP INDEX IF EXISTS by_body".into(),
    }
}

/// SQL that moves pages about, outside a transaction, and leaves the contents as they are.
pub fn upkeep(rng: &mut Rng) -> String {
    match rng.u8(..5) {
        0 => "VACUUM".into(),
        1 => format!("PRAGMA page_size = {}; VACUUM", 512 << rng.u32(..8)),
        2 => "PRAGMA incremental_vacuum".into(),
        3 => "PRAGMA wal_checkpoint(TRUNCATE)".into(),
        _ => "PRAGMA wal_checkpoint(PASSIVE)".into(),
    }
}

/// Returns how many rows it changed.
pub fn execute(db: &Connection, sql: &str, noise: &[u8]) -> rusqlite::Result<u64> {
    let before = db.total_changes();
    match sql.contains("?1") {
        true => db.execute(sql, [noise])?,
        false => db.execute(sql, [])?,
    };
    Ok(db.total_changes() - before)
}
