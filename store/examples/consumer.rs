//! A stream consumer that survives being killed. Run it, kill it, delete `DIRECTORY/store` if you
//! like, and run it again: every message is counted once.
//!
//!     cargo run -p pagewake --example consumer -- DIRECTORY

use std::error::Error;
use std::path::PathBuf;

use pagewake::Store;

const MESSAGES: u64 = 200_000;
const BATCH: u64 = 100;

/// Stands in for a broker, which can give any message again by its offset.
fn message(offset: u64) -> (String, u32) {
    (format!("shop {}", offset % 7), (offset % 10) as u32)
}

pub fn main() -> Result<(), Box<dyn Error>> {
    let directory = std::env::args_os()
        .nth(1)
        .ok_or("usage: consumer DIRECTORY")?;
    let directory = PathBuf::from(directory);
    let store = Store::builder(directory.join("store"))
        .log(format!("file://{}", directory.join("log").display()))
        .open()?;
    let mut db = store.connect()?;
    db.execute_batch("CREATE TABLE IF NOT EXISTS totals (shop TEXT PRIMARY KEY, sold INTEGER)")?;

    let mut offset: u64 = match db.checkpoint("sales")? {
        Some(saved) => String::from_utf8(saved)?.parse()?,
        None => 0,
    };
    println!("starting at offset {offset}");
    while offset < MESSAGES {
        let txn = db.begin()?;
        for sale in (offset..offset + BATCH).map(message) {
            txn.prepare_cached(
                "INSERT INTO totals VALUES (?1, ?2) ON CONFLICT DO UPDATE SET sold = sold + ?2",
            )?
            .execute(sale)?;
        }
        offset += BATCH;
        txn.set_checkpoint("sales", offset.to_string())?;
        // The next batch starts at once. Only what leaves the process has to wait for the log.
        let commit = txn.start_commit()?;
        if offset.is_multiple_of(MESSAGES / 20) {
            commit.wait()?;
            println!("safe up to offset {offset}");
        }
    }

    let sold: i64 = db.query_row("SELECT sum(sold) FROM totals", [], |row| row.get(0))?;
    store.close()?;
    println!("sold {sold} in {MESSAGES} messages");
    Ok(())
}
