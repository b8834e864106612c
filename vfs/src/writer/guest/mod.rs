//! Transactions of other processes.
//!
//! Such a *guest* runs SQLite itself, keeps its journal or WAL to itself, and sends only the blocks
//! that it commits. Here it takes the same locks as this process's own connections, and its blocks
//! are written in a way that those understand: straight into the database (`direct`), or, while
//! they may be using its WAL, as frames (`wal`).

mod access;
mod direct;
mod wal;

pub use self::access::Guest;
