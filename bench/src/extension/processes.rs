//! Several processes on one store, beside as many on plain SQLite.

use anyhow::Result;
use pagewake::Store;
use pagewake_tests::network::Nats;

use super::workers::{READ_ROWS, Workers, uri};
use crate::harness::{Bench, scratch};

const PROCESSES: u64 = 8;

pub fn local(bench: &mut Bench) -> Result<()> {
    let count = bench.scaled(500) * PROCESSES;
    let commits = |is_ours, first_work| {
        let directory = scratch()?;
        let place = match is_ours {
            true => uri(directory.path(), ""),
            false => directory.path().display().to_string(),
        };
        let mut first = Workers::start(&place, 1)?;
        first.rate("create", 0)?;
        let mut writers = Workers::start(&place, PROCESSES)?;
        writers.rate(first_work, 0)?;
        let rate = writers.rate("commit", count)?;
        first.rate("expect", count).map(|_| rate)
    };
    let [sqlite, grouped, single] = bench.medians(|| {
        let [sqlite, single] = [commits(false, "nothing")?, commits(true, "nothing")?];
        Ok([sqlite, commits(true, "group")?, single])
    })?;
    bench.compare("commit_processes", grouped, "SQLite", sqlite);
    bench.compare("commit_processes_ungrouped", single, "SQLite", sqlite);

    // The first process stays, so plain SQLite need not make and remove its WAL for each connection.
    let (directory, store) = (scratch()?, scratch()?);
    let places = [
        directory.path().display().to_string(),
        uri(store.path(), ""),
    ];
    let prepare = |place: &String| {
        let mut first = Workers::start(place, 1)?;
        first.rate("create", 0)?;
        first.rate("load", READ_ROWS)?;
        anyhow::Ok((Workers::start(place, 1)?, first))
    };
    let (mut sqlite, mut ours) = (prepare(&places[0])?, prepare(&places[1])?);
    for (key, work, usual) in [
        ("connect", "connect", 5000),
        ("point_read_second_process", "read", 100_000),
    ] {
        let count = bench.scaled(usual);
        let mut round = || Ok([sqlite.0.rate(work, count)?, ours.0.rate(work, count)?]);
        round()?;
        let [sqlite, ours] = bench.medians(round)?;
        bench.compare(key, ours, "SQLite", sqlite);
    }
    Ok(())
}

pub fn on_nats(bench: &mut Bench) -> Result<()> {
    let (nats, directory) = (Nats::cluster(), scratch()?);
    let node = Store::builder(directory.path());
    node.log(nats.url("processes")).open()?.close()?;
    // Any other server adds a hop.
    let leader = [nats.ports[nats.settled_leader("processes")]];
    let log = Nats::url_at(&leader, "processes");
    let place = uri(directory.path(), &format!("&log={log}"));
    let (mut one, mut many) = (
        Workers::start(&place, 1)?,
        Workers::start(&place, PROCESSES)?,
    );
    one.rate("create", 0)?;
    many.rate("group", 0)?;
    let count = bench.scaled(250);
    let [alone, together] = bench.medians(|| {
        Ok([
            one.rate("commit", count)?,
            many.rate("commit", count * PROCESSES)?,
        ])
    })?;
    bench.compare("nats_processes", together, "one process", alone);
    let total = count * (PROCESSES + 1) * bench.rounds as u64;
    one.rate("expect", total).map(drop)
}
