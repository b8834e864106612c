//! One error type, with a few kinds to match on.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use pagewake_client::{Failure, FailureKind};
use pagewake_recoverylog::{KeyFault, LogError, is_out_of_space};
use pagewake_vfs::{Cause, VfsError};

const SALVAGE_ADVICE: &str = " (`pagewake salvage STORE NEW` copies out what can still be read)";

/// The result of Pagewake's own calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, URL, path, key or option is wrong, or a format is too new. Nothing was changed.
    Config,
    /// Another primary, or another connection, has the lock.
    Busy,
    /// Another primary has taken over. The commit that reports this is not in the log.
    Fenced,
    /// The log has not taken a commit in time. The commit stays queued while the store is open, so
    /// read what it wrote before you repeat it.
    OutcomeUnknown,
    /// Stored data fails a check.
    Damaged,
    /// A disk or a server failed, and the call changed nothing. A later attempt may succeed.
    Unavailable,
    /// A disk or a quota has no room. The store goes on once room is freed.
    Full,
    /// SQLite refused a statement.
    Sql,
    /// The store has been closed, or has stopped for good.
    Closed,
}

impl ErrorKind {
    /// The kind of a failure of a disk or a server.
    pub(crate) fn full_if(is_out_of_space: bool) -> Self {
        match is_out_of_space {
            true => Self::Full,
            false => Self::Unavailable,
        }
    }
}

/// Says what happened and where. It never holds a secret.
///
/// Its text is complete. [`source`](std::error::Error::source) leads to the errors that the text
/// describes, such as the operating system's, for a caller that needs to inspect them.
#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[display("{}", _0.message)]
#[debug("{:?}: {self}", _0.kind)]
pub struct Error(Arc<Detail>);

#[derive(Clone)]
struct Detail {
    kind: ErrorKind,
    message: String,
    source: Option<Cause>,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// SQLite's own error, if the failure was SQLite's.
    pub fn sqlite(&self) -> Option<&rusqlite::Error> {
        self.0.source.as_ref()?.downcast_ref()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let mut message = message.to_string();
        if kind == ErrorKind::Damaged {
            // The message may quote another error, which gives the advice already.
            message = message.replace(SALVAGE_ADVICE, "") + SALVAGE_ADVICE;
        }
        let source = None;
        Self(Arc::new(Detail {
            kind,
            message,
            source,
        }))
    }

    /// Makes `cause` this error's source. Like the message, it must hold no secret.
    pub(crate) fn caused_by(
        mut self,
        cause: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(cause));
        self
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn damaged(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub(crate) fn io(action: &str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| {
            let kind = ErrorKind::full_if(is_out_of_space(&cause));
            Self::new(kind, format!("cannot {action} {}: {cause}", path.display())).caused_by(cause)
        }
    }

    pub(crate) fn log(&self) -> Option<&LogError> {
        self.0.source.as_ref()?.downcast_ref()
    }

    /// Whether a later attempt may succeed.
    pub(crate) fn is_transient(&self) -> bool {
        use ErrorKind::{Full, OutcomeUnknown, Unavailable};
        matches!(self.kind(), Unavailable | Full | OutcomeUnknown)
    }

    pub(crate) fn is_trimmed(&self) -> bool {
        matches!(self.log(), Some(LogError::Trimmed { .. }))
    }

    pub(crate) fn is_about_key(&self) -> bool {
        matches!(self.log(), Some(LogError::Key(_)))
    }

    pub(crate) fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn is_damage(&self) -> bool {
        self.kind() == ErrorKind::Damaged
    }

    pub(crate) fn busy(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Busy, message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

#[doc(hidden)]
impl From<LogError> for Error {
    fn from(error: LogError) -> Self {
        use LogError as Log;
        let kind = match error {
            Log::Damaged { .. }
            | Log::Broken { .. }
            | Log::Key(KeyFault::Lost(_) | KeyFault::Damaged(_))
            | Log::Diverged { .. }
            | Log::Trimmed { .. } => ErrorKind::Damaged,
            Log::NewerFormat { .. } | Log::Foreign { .. } | Log::Refused(_) | Log::Key(_) => {
                ErrorKind::Config
            }
            Log::Locked { .. } => ErrorKind::Busy,
            Log::Fenced => ErrorKind::Fenced,
            Log::OutcomeUnknown(_) | Log::Queued(_) => ErrorKind::OutcomeUnknown,
            Log::Abandoned(_) | Log::Closed | Log::Bug(_) => ErrorKind::Closed,
            Log::Full(_) => ErrorKind::Full,
            Log::Unavailable(_) | Log::Io(_) => ErrorKind::Unavailable,
        };
        Self::new(kind, &error).caused_by(error)
    }
}

#[doc(hidden)]
impl From<VfsError> for Error {
    fn from(error: VfsError) -> Self {
        let kind = match &error {
            VfsError::Failed(cause) | VfsError::Full(cause) => match cause.downcast_ref::<Self>() {
                Some(ours) => return ours.clone(),
                None => match cause.downcast_ref::<Failure>() {
                    Some(theirs) => return theirs.clone().into(),
                    None => ErrorKind::Unavailable,
                },
            },
            VfsError::Busy | VfsError::Standby => ErrorKind::Busy,
            VfsError::CannotOpen(_) | VfsError::ReadOnly => ErrorKind::Config,
            VfsError::UncoveredTooLarge { .. } | VfsError::NoBatch | VfsError::NotAtomic => {
                ErrorKind::Sql
            }
        };
        Self::new(kind, &error).caused_by(error)
    }
}

#[doc(hidden)]
impl From<Error> for VfsError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Full => Self::Full(Arc::new(error)),
            _ => Self::Failed(Arc::new(error)),
        }
    }
}

/// Pairs each kind with its form between processes.
const KINDS: [(ErrorKind, FailureKind); 9] = [
    (ErrorKind::Config, FailureKind::Config),
    (ErrorKind::Busy, FailureKind::Busy),
    (ErrorKind::Fenced, FailureKind::Fenced),
    (ErrorKind::OutcomeUnknown, FailureKind::OutcomeUnknown),
    (ErrorKind::Damaged, FailureKind::Damaged),
    (ErrorKind::Unavailable, FailureKind::Unavailable),
    (ErrorKind::Full, FailureKind::Full),
    (ErrorKind::Sql, FailureKind::Sql),
    (ErrorKind::Closed, FailureKind::Closed),
];

#[doc(hidden)]
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let pair = KINDS.iter().find(|(kind, _)| *kind == error.kind());
        (pair.map_or(FailureKind::Unavailable, |pair| pair.1)).saying(error)
    }
}

#[doc(hidden)]
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = match KINDS.iter().find(|(_, kind)| *kind == failure.kind) {
            Some((kind, _)) => *kind,
            None if failure.kind == FailureKind::Gone => ErrorKind::Unavailable,
            None => ErrorKind::Busy,
        };
        Self::new(kind, failure)
    }
}

/// SQLite reduces every failure of the store to a code such as "disk I/O error". This gets the
/// cause back, provided that it runs on the thread that made the call, as `?` does.
impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let code = error
            .sqlite_error()
            .map(|failure| failure.extended_code.get());
        if let Some(cause) = code.and_then(pagewake_vfs::take_last_error) {
            return cause.into();
        }
        let kind = match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DatabaseBusy) => ErrorKind::Busy,
            Some(rusqlite::ErrorCode::DatabaseCorrupt) => ErrorKind::Damaged,
            _ => ErrorKind::Sql,
        };
        Self::new(kind, &error).caused_by(error)
    }
}
