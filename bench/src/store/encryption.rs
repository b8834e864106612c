//! An encrypted store beside an unencrypted one, on the file log, where the cipher weighs most.

use anyhow::Result;
use pagewake::{Key, Store};

use super::workload::{INDEX, INSERT, Rows, TABLE, expect_rows, load_store};
use crate::harness::{Bench, rate, scratch};

pub fn encryption(bench: &mut Bench) -> Result<()> {
    let (commits, rows) = (bench.scaled(4000), bench.scaled(1_000_000));
    compare(bench, "encrypted_commit_awaited", |store| {
        let (connection, mut rows) = (store.connect()?, Rows::new(0));
        connection.execute_batch(INDEX)?;
        let commit = |_| {
            connection.prepare_cached(INSERT)?.execute(rows.next())?;
            Ok(())
        };
        let rate = rate(commits, || (0..commits).try_for_each(commit))?;
        expect_rows(&connection, commits).map(|()| rate)
    })?;
    compare(bench, "encrypted_bulk_load", |store| {
        let rate = rate(rows, || load_store(store, rows, true))?;
        expect_rows(&*store.connect()?, rows).map(|()| rate)
    })
}

fn compare(bench: &mut Bench, key: &str, work: impl Fn(&Store) -> Result<f64>) -> Result<()> {
    let measure = |is_encrypted| {
        let directory = scratch()?;
        let builder = Store::builder(directory.path());
        let store = match is_encrypted {
            true => builder.key(Key::generate()).open()?,
            false => builder.unencrypted().open()?,
        };
        store.connect()?.execute_batch(TABLE)?;
        let rate = work(&store)?;
        store.close()?;
        anyhow::Ok(rate)
    };
    let [plain, encrypted] = bench.medians(|| Ok([measure(false)?, measure(true)?]))?;
    bench.compare(key, encrypted, "unencrypted", plain);
    Ok(())
}
