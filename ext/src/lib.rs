//! `libpagewake.so`: Pagewake for any program that can load a SQLite extension.
//!
//! Loading it registers the VFS `pagewake` with the host's SQLite, after which
//! `file:STORE/main.db?vfs=pagewake&log=URL` opens a store. The library holds no SQLite of its own.

mod database;
mod diagnostics;
#[allow(unsafe_code)]
mod host;
mod journal;
mod options;
#[allow(unsafe_code)]
mod process;
mod router;
mod stores;

use pagewake_vfs::VfsError;

fn refusal(message: impl ToString) -> VfsError {
    VfsError::CannotOpen(message.to_string())
}
