//! Errors, and their SQLite codes.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::Arc;

use libsqlite3_sys as sqlite;

pub type Result<T, E = VfsError> = std::result::Result<T, E>;

/// An error of the layer below, which can have it back by downcasting.
pub type Cause = Arc<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum VfsError {
    #[error("the database is locked")]
    Busy,
    #[error("the store is open read-only")]
    ReadOnly,
    #[error("this node is a standby, and cannot write until it has taken over")]
    Standby,
    #[error("{0}")]
    CannotOpen(String),
    #[error(
        "a transaction without a journal may change at most {limit_bytes} bytes: \
         use another journal_mode than OFF or MEMORY, a smaller cache_size or smaller transactions"
    )]
    UncoveredTooLarge { limit_bytes: usize },
    /// Makes SQLite write the transaction again, with a journal.
    #[error("the transaction cannot be written as one batch")]
    NoBatch,
    #[error(
        "one transaction cannot write both to a store and to a database outside it: commit to each in turn"
    )]
    NotAtomic,
    /// A failure for want of room, before anything was changed.
    #[error(transparent)]
    Full(Cause),
    #[error(transparent)]
    Failed(Cause),
}

impl VfsError {
    /// `io_code` is the `SQLITE_IOERR_*` of the call that failed.
    pub(crate) fn code(&self, io_code: c_int) -> c_int {
        match self {
            Self::Busy => sqlite::SQLITE_BUSY,
            Self::ReadOnly | Self::Standby => sqlite::SQLITE_READONLY,
            Self::CannotOpen(_) => sqlite::SQLITE_CANTOPEN,
            Self::UncoveredTooLarge { .. } | Self::Full(_) => sqlite::SQLITE_FULL,
            Self::NoBatch | Self::NotAtomic | Self::Failed(_) => io_code,
        }
    }

    /// Whether SQLite handles it by itself, so that it need not be reported.
    pub(crate) fn is_routine(&self) -> bool {
        matches!(self, Self::Busy | Self::NoBatch)
    }
}

thread_local! {
    static LAST_ERROR: RefCell<Option<(c_int, VfsError)>> = const { RefCell::new(None) };
}

/// SQLite passes on only a code, so the cause is kept for the thread that made the call.
pub fn remember_error(code: c_int, error: VfsError) {
    let _ = LAST_ERROR.try_with(|last| last.replace(Some((code, error))));
}

/// Why the VFS last failed on this thread, if that was with the same primary code as `code`.
pub fn take_last_error(code: c_int) -> Option<VfsError> {
    let (last_code, error) = LAST_ERROR.take()?;
    // SQLite has many constraints of its own.
    let mask = match code & 0xff {
        sqlite::SQLITE_CONSTRAINT => !0,
        _ => 0xff,
    };
    (last_code & mask == code & mask).then_some(error)
}

/// Runs `work`, and also returns the last failure of the VFS within it.
pub fn watch_errors<T>(work: impl FnOnce() -> T) -> (T, Option<VfsError>) {
    let earlier = LAST_ERROR.take();
    let outcome = work();
    let during = LAST_ERROR.take();
    LAST_ERROR.set(during.clone().or(earlier));
    (outcome, during.map(|(_, error)| error))
}
