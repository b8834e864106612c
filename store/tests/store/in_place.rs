//! Pages that SQLite reads where they lie, while everything around them changes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pagewake::rusqlite::Connection;
use pagewake::{Cache, internals};
use pagewake_vfs::{Block, Control, File, FileSystem, Lock, OpenRequest, Result};

use crate::support::{Contents, Place, Twin, fill, number};

const SUM: &str = "SELECT sum(length(body)) FROM t";

/// Counts the reads that copy.
struct Counted<T>(T, Arc<AtomicU64>);

impl FileSystem for Counted<Arc<dyn FileSystem>> {
    fn open(self: Arc<Self>, request: &OpenRequest<'_>) -> Result<Box<dyn File>> {
        let file = self.0.clone().open(request)?;
        Ok(Box::new(Counted(file, self.1.clone())))
    }

    delegate::delegate! {
        to self.0 {
            fn exists(&self, name: &str) -> Result<bool>;
            fn delete(&self, name: &str, durably: bool) -> Result<()>;
        }
    }
}

impl File for Counted<Box<dyn File>> {
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.read(buffer, offset)
    }

    delegate::delegate! {
        to self.0 {
            fn block_of(&mut self, page: Range<u64>) -> Result<Option<Block>>;
            fn size(&mut self) -> Result<u64>;
            fn lock(&mut self, level: Lock) -> Result<()>;
            fn unlock(&mut self, level: Lock);
            fn control(&mut self, control: Control<'_>) -> Result<()>;
            fn is_writable(&self) -> bool;
        }
    }
}

#[test]
fn a_scan_copies_no_page_unless_that_is_switched_off_or_sqlite_has_a_large_cache() {
    let place = Place::new();
    let store = place.open();
    store.connect().unwrap().execute_batch(&fill(2000)).unwrap();
    store.close().unwrap();
    let copies = Arc::new(AtomicU64::new(0));
    let counter = copies.clone();
    let counting = internals::with_files(place.builder(), move |files| {
        Arc::new(Counted(files, counter.clone()))
    });
    let store = counting.open().unwrap();
    let copies_after = |pragma: &str| {
        let db = store.connect().unwrap();
        db.execute_batch(pragma).unwrap();
        number(&db, "SELECT count(*) FROM sqlite_schema");
        copies.store(0, Ordering::Relaxed);
        assert_eq!(number(&db, SUM), 500 * 2000);
        copies.load(Ordering::Relaxed) as i64
    };
    let db = store.connect().unwrap();
    assert_eq!(number(&db, "PRAGMA mmap_size"), 1);

    // The one read is of the header's count of changes.
    for pragma in ["", "PRAGMA cache_size = 9000; PRAGMA cache_size = -2000"] {
        assert_eq!(copies_after(pragma), 1, "{pragma}");
    }
    for pragma in [
        "PRAGMA mmap_size = 0",
        "PRAGMA cache_size = -64000",
        "PRAGMA main.CACHE_SIZE('9000')",
        "PRAGMA cache_size = 0x4000",
    ] {
        assert_eq!(
            copies_after(pragma),
            number(&db, "PRAGMA page_count"),
            "{pragma}"
        );
    }
}

/// Gives what one scan sees, as `changes` are made under it one after the other. `@row` is
/// the row that it stands on.
fn scan_among(db: &Connection, changes: &[&str]) -> Vec<(i64, String)> {
    let mut scan = db.prepare("SELECT id, body FROM t").unwrap();
    let rows = scan.query_map([], |row| Ok((row.get::<_, i64>(0)?, row.get(1)?)));
    let mut seen = Vec::new();
    for (count, row) in rows.unwrap().map(std::result::Result::unwrap).enumerate() {
        if let (Some(change), 0) = (changes.get(count / 30), count % 30) {
            let sql = change.replace("@row", &row.0.to_string());
            db.execute_batch(&sql).expect(&sql);
        }
        seen.push(row);
    }
    seen
}

#[test]
fn a_scan_sees_its_own_connections_writes_as_in_plain_sqlite() {
    let changes = [
        "UPDATE t SET body = 'next' WHERE id = @row + 1",
        "DELETE FROM t WHERE id BETWEEN @row AND @row + 20",
        "BEGIN; UPDATE t SET body = body || 'x' WHERE id > @row",
        "SAVEPOINT s; UPDATE t SET body = printf('%09000d', id) WHERE id % 16 = 0",
        "ROLLBACK TO s",
        "COMMIT",
        "BEGIN; UPDATE t SET body = 'undone'",
        "ROLLBACK",
        // With auto_vacuum this moves the pages of `t`, though no row of it changes.
        "DELETE FROM earlier",
        "INSERT INTO earlier SELECT body FROM t",
    ];
    let tables = format!(
        "CREATE TABLE earlier AS SELECT zeroblob(200000); {}",
        fill(400)
    );
    let twin = Twin::new();
    twin.0.execute_batch(&tables).unwrap();
    let expected = scan_among(&twin.0, &changes);

    for mode in ["DELETE", "MEMORY", "WAL"] {
        for (page_bytes, cached_pages) in [(512, 2), (4096, 2), (4096, 500), (8192, 2)] {
            let place = Place::new();
            let settings = format!(
                "PRAGMA page_size = {page_bytes}; PRAGMA auto_vacuum = FULL;
                 PRAGMA journal_mode = {mode}; PRAGMA cache_size = {cached_pages};"
            );
            let store = place.open();
            let loader = store.connect().unwrap();
            loader.execute_batch(&(settings.clone() + &tables)).unwrap();
            drop(loader);
            store.close().unwrap();
            // With no cache, nothing but the scan keeps its page alive.
            let store = place.small().cache(Cache::new(0)).open().unwrap();
            let db = store.connect().unwrap();
            db.execute_batch(&settings).unwrap();

            assert!(scan_among(&db, &changes) == expected, "{settings}");
            assert_eq!(Contents::of(&db), twin.contents(), "{settings}");
        }
    }
}

#[test]
fn more_scans_than_may_hold_a_page_each_read_their_own() {
    let place = Place::new();
    let db = place.open().connect().unwrap();
    db.execute_batch(&fill(2000)).unwrap();
    let from = |n: i64| format!("SELECT CAST(body AS INTEGER) FROM t WHERE id > {n} * 16");
    let mut statements: Vec<_> = (0..100).map(|n| db.prepare(&from(n)).unwrap()).collect();
    let mut scans: Vec<_> = (statements.iter_mut())
        .map(|statement| statement.query([]).unwrap())
        .collect();
    for step in 1..=20 {
        for (n, scan) in (0..).zip(&mut scans) {
            let found: i64 = scan.next().unwrap().unwrap().get(0).unwrap();
            assert_eq!(found, n * 16 + step);
        }
    }
}

#[test]
fn a_standby_reads_no_page_of_an_unfinished_transaction_and_none_that_the_wal_replaces() {
    for mode in ["DELETE", "WAL"] {
        for page_bytes in [1024, 4096] {
            let place = Place::new();
            let store = place.small().open().unwrap();
            let db = store.connect().unwrap();
            db.execute_batch(&format!(
                "PRAGMA page_size = {page_bytes}; {}; PRAGMA journal_mode = {mode};
                 PRAGMA cache_size = 2; UPDATE t SET body = '' WHERE id % 50 = 0;
                 BEGIN; UPDATE t SET body = 'unfinished' WHERE id % 20 = 1",
                fill(2000)
            ))
            .unwrap();
            store.barrier().wait().unwrap();

            let reader = place.standby().connect().unwrap();
            assert_eq!(number(&reader, SUM), 500 * 1960, "{mode} {page_bytes}");
        }
    }
}
