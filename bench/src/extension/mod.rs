//! The loadable extension, whose store is in another process.

mod orders;
mod processes;
mod shell;
mod workers;

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use pagewake_tests::network::eventually;

pub use self::workers::work;
use self::workers::{Workers, uri};
use crate::harness::{Bench, Group, Running, scratch};
use crate::store::recovery::file_url;

pub const GROUPS: &[Group] = &[
    ("shell", shell::commits),
    ("orders", orders),
    ("processes", processes::local),
    ("nats-processes", processes::on_nats),
];

/// Litestream copies the WAL once a second. That work must not fall into another's round.
const LITESTREAM_SETTLES: Duration = Duration::from_millis(1500);

/// One client of each contender runs the same transactions.
fn orders(bench: &mut Bench) -> Result<()> {
    let [store, alone, replicated] = [scratch()?, scratch()?, scratch()?];
    let load = |place: String| {
        let mut client = Workers::start(&place, 1)?;
        client.rate("orders-load", bench.scaled(orders::ITEMS))?;
        anyhow::Ok(client)
    };
    let mut clients = vec![
        load(uri(store.path(), ""))?,
        load(alone.path().display().to_string())?,
    ];
    let mut litestream = None;
    if let Some(program) = std::env::var_os("LITESTREAM") {
        clients.push(load(replicated.path().display().to_string())?);
        let replica = replicated.path().join("replica");
        let mut command = Command::new(program);
        command.arg("replicate");
        command.arg(replicated.path().join("plain.db"));
        litestream = Some(Running::start(command.arg(file_url(&replica)))?);
        eventually("Litestream's first copy", || replica.exists().then_some(()));
    }
    let count = bench.scaled(5000);
    let [ours, sqlite, under_litestream] = bench.medians(|| {
        let mut rates = [0.0; 3];
        std::thread::sleep(LITESTREAM_SETTLES);
        for (rate, client) in rates.iter_mut().zip(&mut clients) {
            *rate = client.rate("orders", count)?;
        }
        Ok(rates)
    })?;
    for client in &mut clients {
        client.rate("orders-check", 0)?;
    }
    bench.compare("orders", ours, "SQLite", sqlite);
    let Some(mut litestream) = litestream else {
        println!("orders_vs_litestream: NOT RUN, since LITESTREAM does not name the program");
        return Ok(());
    };
    let rival = "SQLite under Litestream";
    bench.compare("orders_vs_litestream", ours, rival, under_litestream);
    litestream.check()
}
