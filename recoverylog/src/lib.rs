//! Pagewake's recovery log.
//!
//! A commit has to survive the loss of the machine that made it, and two machines must never both
//! believe that they are the writer. This crate solves both with one append-only log, kept in
//! files, NATS or S3. It knows nothing of SQLite.
//!
//! The log is a chain of *records*, numbered by [`Position`]. A [`Backend`] stores it as numbered
//! *slots*, one per append. A slot holds whole records, or one part of a record that is too large.
//! A slot can be filled only once, and that is the *fence*: a writer that finds its next slot taken
//! has been replaced.
//!
//! - The [`Recorder`] queues records and appends them, one append in flight at a time. The comment
//!   in `recorder/mod.rs` follows one commit through all of Pagewake.
//! - The [`Player`] reads them back.
//! - Both run every record through the same [`Chain`], which does no I/O.
//!
//! This crate is a part of `pagewake` and has no stable interface of its own.

#![forbid(unsafe_code)]

mod backend;
mod buffers;
mod chain;
mod cipher;
pub mod conformance;
pub mod encrypted;
mod environment;
mod error;
pub mod file;
pub mod frame;
mod ids;
mod keyring;
mod location;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "network")]
mod network;

mod player;
mod prefix;
mod recorder;
pub mod runtime;
#[cfg(feature = "s3")]
mod s3;
pub mod scheduler;

pub use backend::{Appended, Backend, Backlog, LeaseCell, SnapshotPlace};
pub use chain::{Bookmark, Chain};
pub use cipher::Cipher;
pub use environment::{Environment, Machine};
pub use error::{
    KeyFault, LogError, Reason, Result, Violation, catch_panic, causes, check_format,
    is_out_of_space,
};
pub use ids::{Position, Slot, StoreId, WriterId};
pub use keyring::{DataKey, Keyring};
pub use location::Location;
#[cfg(feature = "nats")]
pub use nats::{Connection as NatsConnection, Link as NatsLink};
pub use player::{Played, Player};
pub use prefix::copy_prefix;
pub use recorder::{Gate, Mark, Observer, Recorder, RecorderOptions, WaitLimit};
pub use scheduler::Task;
