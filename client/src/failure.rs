//! Errors, in the form in which they cross the socket.

use std::sync::Arc;

use pagewake_vfs::VfsError;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Most are the kinds of `pagewake::Error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    Config,
    Busy,
    Fenced,
    OutcomeUnknown,
    Damaged,
    Unavailable,
    Full,
    Sql,
    Closed,
    /// Another connection has a lock of SQLite's.
    Locked,
    /// The owner follows the log, and cannot write.
    Standby,
    /// Another process has just taken the directory, and will soon listen there.
    Contended,
    /// The owner has ended, and the request changed nothing.
    Gone,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl FailureKind {
    pub fn saying(self, message: impl ToString) -> Failure {
        Failure {
            kind: self,
            message: message.to_string(),
        }
    }
}

impl Failure {
    pub fn locked() -> Self {
        FailureKind::Locked.saying(VfsError::Busy)
    }

    pub fn unexpected() -> Self {
        FailureKind::Closed.saying("a message between the store's processes came out of turn")
    }
}

impl From<Failure> for VfsError {
    fn from(failure: Failure) -> Self {
        match failure.kind {
            FailureKind::Locked => Self::Busy,
            FailureKind::Standby => Self::Standby,
            FailureKind::Full => Self::Full(Arc::new(failure)),
            _ => Self::Failed(Arc::new(failure)),
        }
    }
}
