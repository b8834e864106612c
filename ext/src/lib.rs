//! `libpagewake.so`: Pagewake for any program that can load a SQLite extension.
//!
//! A program in Python, or the `sqlite3` shell, has a SQLite of its own and cannot call the Rust
//! API. Loading this library registers the VFS `pagewake` with that SQLite, after which
//! `file:STORE/main.db?vfs=pagewake&log=URL` opens a store. The library holds no SQLite of its own.
//! Nor does it hold a store: it is a client of the process that owns one, and starts the `pagewake`
//! command to be that owner if there is none. So it has no threads, and its host may fork.

mod diagnostics;
#[allow(unsafe_code)]
mod host;
mod options;
mod owner;
mod stores;
