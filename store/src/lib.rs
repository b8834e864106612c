//! Ordinary embedded SQLite whose commits survive the loss of the machine.
//!
//! A SQLite file is lost with its disk, and a copy that is made afterwards lacks the last commits.
//! A [`Store`] keeps SQLite's pages in RocksDB and records every change in a recovery log. With the
//! log elsewhere, the directory is a cache: delete it, open the store on another machine, and every
//! acknowledged commit is there.
//!
//! ```
//! # let scratch = tempfile::tempdir()?;
//! # let (directory, log) = (scratch.path().join("orders"), format!("file://{}/log", scratch.path().display()));
//! use pagewake::Store;
//!
//! let store = Store::builder(&directory).log(&log).open()?;
//! let mut db = store.connect()?;
//! db.execute_batch("CREATE TABLE IF NOT EXISTS totals (key TEXT, n INTEGER)")?;
//!
//! let txn = db.begin()?;
//! txn.execute("INSERT INTO totals VALUES (?1, ?2)", ("apples", 3))?;
//! txn.set_checkpoint("orders", "offset 17")?; // commits with the row, or not at all
//! let commit = txn.start_commit()?; // visible on this connection at once
//! commit.wait()?; // or `.await`: now it is in the log
//! store.close()?;
//!
//! std::fs::remove_dir_all(&directory)?;
//! let db = Store::builder(&directory).log(&log).open()?.connect()?;
//! assert_eq!(db.checkpoint("orders")?.as_deref(), Some(&b"offset 17"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Calls block, as SQLite's do. The library needs no async runtime from its caller and works inside
//! one, and a process can hold many stores.

#![warn(missing_docs)]
#![forbid(unsafe_code)]

mod acknowledged;
mod api;
mod buffers;
mod cache;
mod config;
mod context;
mod directory;
mod error;
mod gauges;
#[doc(hidden)]
pub mod internals;
mod key;
mod pages;
mod primary;
mod recovery;
mod settings;
mod snapshot;
mod tools;

pub use api::builder::Builder;
pub use api::commit::{Commit, Hold};
pub use api::connection::{handle::Connection, statement::Statement, transaction::Transaction};
pub use api::standby::Standby;
pub use api::status::{Branch, Counters, Role, Status};
pub use api::store::Store;
pub use cache::Cache;
pub use config::Progress;
pub use error::{Error, ErrorKind, Result};
pub use key::Key;
pub use pagewake_recoverylog::Position;
/// The version of rusqlite that connections are made of.
pub use rusqlite;
pub use tools::entries::{Entries, Entry, EntryKind};
pub use tools::restore::RestorePoint;
pub use tools::salvage::Salvaged;
pub use tools::verify::Verified;
