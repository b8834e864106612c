//! The store on its file log, with default settings, beside plain SQLite.

mod commits;
mod encryption;
pub mod reads;
pub mod recovery;
mod resources;
pub mod workload;
mod works;

use anyhow::Result;
use pagewake::Store;

pub use self::commits::awaited_round;
use self::workload::{TABLE, expect_rows, load_plain, load_store, plain};
pub use self::works::WORKS;
use crate::harness::{Bench, Group, rate, scratch};

pub const GROUPS: &[Group] = &[
    ("commits", commits::commits),
    ("bulk", bulk),
    ("encryption", encryption::encryption),
    ("reads", reads::reads),
    ("large-reads", reads::large_reads),
    ("restore", recovery::restore),
    ("idle", resources::idle),
];
pub const LONG: &[Group] = &[
    ("no-batch", commits::without_batch_atomic),
    ("horizon", recovery::horizon),
    ("memory", resources::memory),
    ("commit-memory", resources::commit_memory),
    ("steady", resources::steady),
];

fn bulk(bench: &mut Bench) -> Result<()> {
    let count = bench.scaled(1_000_000);
    let ours = |pipelined| {
        let directory = scratch()?;
        let store = Store::builder(directory.path()).open()?;
        store.connect()?.execute_batch(TABLE)?;
        let rate = rate(count, || load_store(&store, count, pipelined))?;
        expect_rows(&*store.connect()?, count)?;
        anyhow::Ok(rate)
    };
    let theirs = || {
        let directory = scratch()?;
        let mut connection = plain(directory.path())?;
        connection.execute_batch(TABLE)?;
        rate(count, || load_plain(&mut connection, count))
    };
    let [sqlite, pipelined, awaited] =
        bench.medians(|| Ok([theirs()?, ours(true)?, ours(false)?]))?;
    bench.compare("bulk_load", pipelined, "SQLite", sqlite);
    bench.compare("bulk_load_awaited", awaited, "SQLite", sqlite);
    Ok(())
}
