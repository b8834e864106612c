//! SQLite's file protocol, over an ordered stream of changes to 4 KiB blocks.
//!
//! SQLite expects files that it can write, lock and sync, while a recovery log needs whole records,
//! each of which leaves a state that SQLite can recover from. This crate turns the one into the
//! other, in every journal mode. It knows neither RocksDB nor the network.
//!
//! - [`WriterVfs`] is the primary's file system. It gathers SQLite's writes, and seals them into
//!   records for a [`Volume`], which keeps them.
//! - [`Guest`] and [`Feed`] let other processes write and read through a [`WriterVfs`].
//! - [`ReadOnly`] is a standby's. It shows each database as of its last whole commit.
//! - [`Registration`] hands either to SQLite, through the functions of a given [`SqliteApi`].
//! - [`format`] has the layouts of SQLite's journal and WAL.
//!
//! A file exists while it is not empty. This crate is a part of `pagewake` and has no stable
//! interface of its own.

mod block;
mod error;
#[allow(unsafe_code)]
mod ffi;
pub mod format;
pub mod names;
mod reader;
mod traits;
mod writer;

pub use block::{BLOCK_BYTES, Block, Blocks, ZERO_BLOCK, available, pieces};
pub use error::{Cause, Result, VfsError, remember_error, take_last_error, watch_errors};
pub use ffi::{ConnectionApi, Registration, SqliteApi, c_string, check_commits};
pub use reader::{Committed, ReadOnly};
pub use traits::{
    Control, File, FileStat, FileSystem, Intent, Lock, OpenRequest, Publisher, Region, ShmLock,
    View,
};
pub use writer::{
    Change, Counters, Deferred, Feed, Guest, Origin, Overlay, Receipt, Ticket, Volume,
    WAL_READ_SLOTS, WAL_WRITE_SLOT, WriterLimits, WriterVfs, may_copy_out, refuse_ordinary_file,
};
