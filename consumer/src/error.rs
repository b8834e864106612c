//! One error type, with a few kinds to match on.

use std::fmt::Display;
use std::sync::Arc;

use pagewake_recoverylog::LogError;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, with which a consumer's function rejects a message.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL, a setting or the schema is wrong.
    Config,
    /// The function has failed on a message.
    Rejected,
    /// The broker no longer has the saved offset, or its stream is not the one that was read.
    Lost,
    /// The broker or a store's log has failed, or another node has taken over. This may pass.
    Unavailable,
    /// A store is damaged.
    Damaged,
}

/// Says what happened and where. It never holds a secret.
#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[display("{message}")]
#[debug("{kind:?}: {message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// It has been retried for as long as is allowed.
    pub(crate) is_final: bool,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
            source: None,
            is_final: false,
        }
    }

    pub(crate) fn caused_by(kind: ErrorKind, cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        Self {
            kind,
            message: cause.to_string(),
            source: Some(cause.into()),
            is_final: false,
        }
    }

    pub(crate) fn config(message: impl Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn lost(message: impl Display) -> Self {
        Self::new(ErrorKind::Lost, message)
    }

    pub(crate) fn panicked(what: &str, panic: &Box<dyn std::any::Any + Send>) -> Self {
        let message = panic_message::panic_message(panic);
        Self::config(format!("{what} has panicked: {message}"))
    }

    pub(crate) fn within(mut self, place: impl Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl From<pagewake::Error> for Error {
    fn from(error: pagewake::Error) -> Self {
        let kind = match error.kind() {
            pagewake::ErrorKind::Config | pagewake::ErrorKind::Sql => ErrorKind::Config,
            pagewake::ErrorKind::Damaged => ErrorKind::Damaged,
            _ => ErrorKind::Unavailable,
        };
        Self::caused_by(kind, error)
    }
}

#[doc(hidden)]
impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        pagewake::Error::from(error).into()
    }
}

#[doc(hidden)]
impl From<LogError> for Error {
    fn from(error: LogError) -> Self {
        pagewake::Error::from(error).into()
    }
}
