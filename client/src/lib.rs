//! Reaches a store that another process owns.
//!
//! One process, the *owner*, holds a store's directory, and listens on a socket in it. Any other
//! is a *client*. A client has no threads and no RocksDB, so it can fork and exit at any time.
//!
//! A client's SQLite sees ordinary files, but little of what it does to them reaches the owner:
//!
//! - A read transaction takes no lock. It reads one version that the log has acknowledged, from the
//!   client's cache of blocks, and asks the owner for those that it lacks. If the [`Board`], a page
//!   of shared memory, shows no newer version, it begins without asking.
//! - Journals and the WAL never leave the client. They only serve SQLite's own rollbacks.
//! - A write transaction waits for its turn at the owner, and reads the newest version, whether or
//!   not the log has it. Its commit sends the changed blocks. The owner seals them, passes the turn
//!   on, and answers once the log holds them. So writers share appends.
//!
//! The owner therefore keeps nothing of a client but its locks, and a client keeps nothing of the
//! owner but a cache. When either dies, the other drops that and goes on.
//!
//! This crate is a part of `pagewake` and has no stable interface of its own.

mod board;
mod cache;
pub mod channel;
mod failure;
mod files;
mod link;
mod process;
pub mod protocol;
mod session;
pub mod socket;
pub mod spin;
mod spool;
#[allow(unsafe_code)]
mod sys;
mod wire;

pub use board::{Board, SlotState};
pub use failure::{Failure, FailureKind};
pub use files::{Handle, NOT_SETTINGS, Router, Stores, take_pause};
pub use link::{Link, Start, Started};
pub use process::{Guarded, begin_exit};
pub use session::{Answer, Reading, Session};
pub use sys::{at_exit, open_file_limit};
pub use wire::Pipelined;
