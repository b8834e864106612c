//! Comparing a store with plain SQLite.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use pagewake::rusqlite::Connection;
use pagewake::rusqlite::types::ValueRef;

use super::text;

/// The schema and every table of one database, as a count of rows and a digest of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Contents(BTreeMap<String, (usize, u64)>);

impl Contents {
    /// Reads `main`, which must pass `integrity_check`.
    #[track_caller]
    pub fn of(db: &Connection) -> Self {
        db.execute_batch("SAVEPOINT contents").unwrap();
        assert_eq!(text(db, "PRAGMA main.integrity_check"), "ok");
        let listing = "SELECT name FROM main.sqlite_schema WHERE type = 'table'";
        let mut listing = db.prepare(listing).unwrap();
        let names = listing.query_map([], |row| row.get(0)).unwrap();
        let mut tables = BTreeMap::new();
        for name in names.map(Result::<String, _>::unwrap) {
            let rows = digest(db, &format!("SELECT * FROM main.\"{name}\""));
            tables.insert(name, rows);
        }
        let schema = digest(db, "SELECT type, name, sql FROM main.sqlite_schema");
        tables.insert("sqlite_schema".into(), schema);
        db.execute_batch("RELEASE contents").unwrap();
        Self(tables)
    }
}

/// The order of the rows makes no difference.
fn digest(db: &Connection, query: &str) -> (usize, u64) {
    let mut statement = db.prepare(query).unwrap();
    let columns = statement.column_count();
    let mut rows = statement.query([]).unwrap();
    let (mut count, mut sum) = (0, 0u64);
    while let Some(row) = rows.next().unwrap() {
        let mut hasher = DefaultHasher::new();
        for value in (0..columns).map(|column| row.get_ref_unwrap(column)) {
            std::mem::discriminant(&value).hash(&mut hasher);
            match value {
                ValueRef::Null => {}
                ValueRef::Integer(integer) => integer.hash(&mut hasher),
                ValueRef::Real(real) => real.to_bits().hash(&mut hasher),
                ValueRef::Text(bytes) | ValueRef::Blob(bytes) => {
                    (bytes.len(), crc32fast::hash(bytes)).hash(&mut hasher)
                }
            }
        }
        (count, sum) = (count + 1, sum.wrapping_add(hasher.finish()));
    }
    (count, sum)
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
