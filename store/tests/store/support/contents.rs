//! Comparing a store with plain SQLite.

use pagewake::internals;
use pagewake::rusqlite::Connection;

use super::text;

#[derive(Clone, Debug, PartialEq)]
pub struct Contents(internals::Contents);

impl Contents {
    /// Reads `main`, which must pass `integrity_check`.
    #[track_caller]
    pub fn of(db: &Connection) -> Self {
        db.execute_batch("SAVEPOINT contents").unwrap();
        assert_eq!(text(db, "PRAGMA main.integrity_check"), "ok");
        let contents = internals::Contents::read(db, "main", |_| true).unwrap();
        db.execute_batch("RELEASE contents").unwrap();
        Self(contents)
    }
}

/// Plain SQLite, which is given the same SQL as a store.
pub struct Twin(pub Connection);

impl Twin {
    pub fn new() -> Self {
        Self(Connection::open_in_memory().unwrap())
    }

    /// Runs `sql` on both.
    #[track_caller]
    pub fn run(&self, db: &pagewake::Connection, sql: &str) {
        self.0.execute_batch(sql).expect(sql);
        db.execute_batch(sql).expect(sql);
    }

    #[track_caller]
    pub fn contents(&self) -> Contents {
        Contents::of(&self.0)
    }
}
