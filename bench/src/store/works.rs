//! The store's part of the group `growth`.

use std::path::Path;

use anyhow::Result;

use super::commits::{THREADS, awaited_commits, pipelined_commits};
use super::reads::{point_reads, scan};
use super::recovery::{load, open, recover_into};
use crate::work::{Kind, Work, nothing_to_prepare};

pub const WORKS: &[Work] = &[
    Work {
        name: "awaited",
        rows: 4000,
        prepare: nothing_to_prepare,
        kind: Kind::Library(|_, _, rows| awaited_commits(rows, 1, "DELETE").map(drop)),
    },
    Work {
        name: "threads",
        rows: 16_000,
        prepare: nothing_to_prepare,
        kind: Kind::Library(|_, _, rows| awaited_commits(rows, THREADS, "DELETE").map(drop)),
    },
    Work {
        name: "pipelined",
        rows: 100_000,
        prepare: nothing_to_prepare,
        kind: Kind::Library(|_, _, rows| pipelined_commits(rows).map(drop)),
    },
    Work {
        name: "bulk",
        rows: 1_000_000,
        prepare: nothing_to_prepare,
        kind: Kind::Library(|_, empty, rows| load(empty, rows)),
    },
    Work {
        name: "reads",
        rows: 1_000_000,
        prepare: load,
        kind: Kind::Library(read),
    },
    Work {
        name: "scan",
        rows: 1_000_000,
        prepare: load,
        kind: Kind::Library(|loaded, _, rows| scan(&*open(loaded)?.connect()?, rows).map(drop)),
    },
    Work {
        name: "restore",
        rows: 1_000_000,
        prepare: load,
        kind: Kind::Library(recover_into),
    },
];

/// Three reads for each ten rows, as in `point_read`.
fn read(loaded: &Path, _: &Path, rows: u64) -> Result<()> {
    point_reads(&*open(loaded)?.connect()?, rows, rows * 3 / 10, 1).map(drop)
}
