//! The store's part of the group `growth`.

use std::path::Path;

use anyhow::Result;
use pagewake::rusqlite;

use super::commits::{THREADS, awaited_commits, pipelined_commits, sqlite_commits};
use super::reads::{point_reads, scan};
use super::recovery::{load, open, recover_into};
use super::workload::{TABLE, load_plain, plain};
use crate::work::{Kind, Work, nothing_to_prepare};

pub const WORKS: &[Work] = &[
    Work {
        name: "awaited",
        rows: 4000,
        prepare: nothing_to_prepare,
        kind: Kind::Library(|_, _, rows| awaited_commits(rows, 1, "DELETE").map(drop)),
        plain: Some(|_, _, rows| sqlite_commits(rows, 1, "FULL").map(drop)),
    },
    Work {
        name: "threads",
        rows: 16_000,
        prepare: nothing_to_prepare,
        kind: Kind::Library(|_, _, rows| awaited_commits(rows, THREADS, "DELETE").map(drop)),
        plain: Some(|_, _, rows| sqlite_commits(rows, THREADS, "FULL").map(drop)),
    },
    Work {
        name: "pipelined",
        rows: 100_000,
        prepare: nothing_to_prepare,
        kind: Kind::Library(|_, _, rows| pipelined_commits(rows).map(drop)),
        plain: Some(|_, _, rows| sqlite_commits(rows, 1, "OFF").map(drop)),
    },
    Work {
        name: "bulk",
        rows: 1_000_000,
        prepare: nothing_to_prepare,
        kind: Kind::Library(|_, empty, rows| load(empty, rows)),
        plain: Some(|_, empty, rows| load_sqlite(empty, rows)),
    },
    Work {
        name: "reads",
        rows: 1_000_000,
        prepare: load_both,
        kind: Kind::Library(|loaded, _, rows| read(&*open(loaded)?.connect()?, rows)),
        plain: Some(|loaded, _, rows| read(&plain(loaded)?, rows)),
    },
    Work {
        name: "scan",
        rows: 1_000_000,
        prepare: load_both,
        kind: Kind::Library(|loaded, _, rows| scan(&*open(loaded)?.connect()?, rows).map(drop)),
        plain: Some(|loaded, _, rows| scan(&plain(loaded)?, rows).map(drop)),
    },
    Work {
        name: "restore",
        rows: 1_000_000,
        prepare: load,
        kind: Kind::Library(recover_into),
        plain: None,
    },
];

fn load_sqlite(directory: &Path, rows: u64) -> Result<()> {
    let mut connection = plain(directory)?;
    connection.execute_batch(TABLE)?;
    load_plain(&mut connection, rows)
}

fn load_both(directory: &Path, rows: u64) -> Result<()> {
    load(directory, rows).and_then(|()| load_sqlite(directory, rows))
}

/// Three reads for each ten rows, as in `point_read`.
fn read(connection: &rusqlite::Connection, rows: u64) -> Result<()> {
    point_reads(connection, rows, rows * 3 / 10, 1).map(drop)
}
