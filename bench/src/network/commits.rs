//! One indexed row per commit, beside a bare publish and beside local SQLite.

use anyhow::{Result, ensure};
use pagewake::Store;
use pagewake_recoverylog::runtime::block_on;
use pagewake_tests::network::{Nats, NatsClient};
use serde_json::json;

use super::dqlite::Dqlite;
use crate::harness::{Bench, rate, scratch};
use crate::store::workload::{
    INDEX, INSERT, Rows, TABLE, expect_rows, insert, pipelined_rate, plain,
};

pub fn commits(bench: &mut Bench) -> Result<()> {
    let (nats, directory) = (Nats::cluster(), scratch()?);
    let (count, pipelined_count) = (bench.scaled(1000), bench.scaled(100_000));
    let node = Store::builder(directory.path());
    let store = node.clone().log(nats.url("commits")).open()?;
    store
        .connect()?
        .execute_batch(&format!("{TABLE}; {INDEX}"))?;
    store.close()?;
    let settings =
        json!({ "name": "bare", "subjects": ["bare"], "num_replicas": 3, "storage": "file" });
    nats.client().api("STREAM.CREATE.bare", settings);

    // Any other server adds a hop, so each contender talks to the leader of its own stream.
    let leader_of = |stream| [nats.ports[nats.settled_leader(stream)]];
    let store = node
        .log(Nats::url_at(&leader_of("commits"), "commits"))
        .open()?;
    let (client, mut rows) = (NatsClient::connect(&leader_of("bare")), Rows::new(0));
    let [awaited, bare] = bench.medians(|| {
        let before = store.counters().log_bytes;
        let awaited = awaited(&store, &mut rows, count)?;
        let bytes = (store.counters().log_bytes - before) / count;
        Ok([awaited, bare_publishes(&client, count, bytes as usize)?])
    })?;
    bench.compare("nats_awaited", awaited, "bare publish", bare);
    let mut committed = (count + pipelined_count) * bench.rounds as u64;
    match Dqlite::start()? {
        Some(mut dqlite) => {
            let [ours, theirs] = bench.medians(|| {
                Ok([
                    self::awaited(&store, &mut rows, count)?,
                    dqlite.commits(count)?,
                ])
            })?;
            bench.compare("nats_vs_dqlite", ours, "dqlite", theirs);
            committed += count * bench.rounds as u64;
        }
        None => println!("nats_vs_dqlite: NOT RUN, since dqlite-demo is not installed"),
    }
    let [sqlite, pipelined] = bench.medians(|| {
        let sqlite = local_sqlite(count * 4)?;
        let pipelined = pipelined_rate(&store, &mut rows, pipelined_count)?;
        // Waits for a snapshot under way, which would otherwise slow the next round's baseline.
        store.snapshot()?;
        Ok([sqlite, pipelined])
    })?;
    bench.compare("nats_pipelined", pipelined, "local SQLite", sqlite);
    expect_rows(&*store.connect()?, committed)?;
    Ok(store.close()?)
}

/// One after another, each acknowledged, without ever leaving the client's runtime.
fn bare_publishes(client: &NatsClient, count: u64, bytes: usize) -> Result<f64> {
    let client = client.0.clone();
    let publish = async move {
        for _ in 0..count {
            let answer = client.request("bare", vec![1; bytes].into()).await?;
            let answer = str::from_utf8(&answer.payload)?;
            ensure!(!answer.contains("error"), "a publish failed: {answer}");
        }
        Ok(())
    };
    rate(count, || block_on(publish))
}

fn awaited(store: &Store, rows: &mut Rows, count: u64) -> Result<f64> {
    let connection = store.connect()?;
    let mut statement = connection.prepare(INSERT)?;
    let commit = |_| statement.execute(rows.next()).map(drop);
    rate(count, || Ok((0..count).try_for_each(commit)?))
}

fn local_sqlite(count: u64) -> Result<f64> {
    let (directory, mut rows) = (scratch()?, Rows::new(0));
    let connection = plain(directory.path())?;
    connection.execute_batch(&format!("{TABLE}; {INDEX}"))?;
    rate(count, || insert(&connection, &mut rows, count))
}
