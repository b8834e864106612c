//! A store of orders whose machine has been lost.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use pagewake::{Builder, Status, Store};

use crate::harness::{pagewake, scratch};

/// Commits after the last snapshot, each to a page of its own.
const TAIL_COMMITS: u64 = 1000;

#[derive(Clone)]
pub struct Lost {
    pub log: String,
    pub snapshots: Option<String>,
}

impl Lost {
    /// Imports `file`, takes a snapshot and commits some more. Returns the status after the
    /// snapshot.
    pub fn make(&self, file: &Path, rows: u64) -> Result<Status> {
        let directory = scratch()?;
        let store = self.builder(directory.path()).open()?;
        store.import("main.db", file)?;
        store.snapshot()?;
        let (status, mut db) = (store.status()?, store.connect()?);
        let txn = |number| {
            let txn = db.begin()?;
            let id = (number * rows / TAIL_COMMITS + 1) as i64;
            txn.execute("UPDATE orders SET quantity = 10 WHERE id = ?1", [id])?;
            txn.start_commit().map(drop).map_err(anyhow::Error::from)
        };
        (0..TAIL_COMMITS).try_for_each(txn)?;
        drop(db);
        store.close()?;
        Ok(status)
    }

    pub fn builder(&self, empty: &Path) -> Builder {
        let builder = Store::builder(empty.join("store")).log(&self.log);
        (self.snapshots.iter()).fold(builder, |builder, url| builder.snapshots(url))
    }

    /// `pagewake sql`, as a primary.
    pub fn shell(&self, empty: &Path) -> Result<Command> {
        let mut command = pagewake()?;
        command.arg("sql").arg(empty.join("store"));
        command.args(["--log", &self.log]);
        command.args(self.snapshots.iter().flat_map(|url| ["--snapshots", url]));
        Ok(command)
    }
}
