//! What can go wrong with a log.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use derive_more::{Deref, Display};
use pagewake_proto::FORMAT_VERSION;

use crate::ids::{Position, Slot, StoreId};

pub type Result<T, E = LogError> = std::result::Result<T, E>;

/// No message here may hold a secret.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LogError {
    /// A backend found its own bytes damaged or missing.
    #[error("the log is damaged at {place}: {what}")]
    Damaged { place: String, what: String },
    #[error("the log is damaged at position {position} (slot {slot}): {violation}")]
    Broken {
        position: Position,
        slot: Slot,
        violation: Violation,
    },
    #[error(
        "{what} has format version {found}, and this Pagewake reads up to {FORMAT_VERSION}: upgrade Pagewake"
    )]
    NewerFormat { what: String, found: u8 },
    #[error("the log belongs to store {found}, not to store {expected}")]
    Foreign { expected: StoreId, found: StoreId },
    #[error(transparent)]
    Key(#[from] KeyFault),
    /// A bookmark names a record that this log does not hold.
    #[error("the log does not hold the record that was once read at position {position}")]
    Diverged { position: Position },
    #[error("slot {wanted} of the log has been trimmed")]
    Trimmed { wanted: Slot },
    #[error("the store is already open for writes by {holder}")]
    Locked { holder: String },
    #[error("fenced: another primary has taken over this store")]
    Fenced,
    #[error("outcome unknown: {0}; reopen the store to learn which commits the log holds")]
    OutcomeUnknown(String),
    /// The wait for a commit has ended, and the attempts to log it have not.
    #[error(
        "{0}; outcome unknown: the commit stays queued until the log takes it or the store closes"
    )]
    Queued(#[source] Box<LogError>),
    #[error("the store has stopped, because of a bug in Pagewake: {0}")]
    Bug(String),
    #[error("a commit was given up because the work that it waited for failed: {0}")]
    Abandoned(String),
    #[error("the store is closed")]
    Closed,
    /// Worth trying again: a time-out, a lost connection, a leader change.
    #[error(transparent)]
    Unavailable(Reason),
    /// The disk or a quota has no room. The same call may work once room is freed.
    #[error(transparent)]
    Full(Reason),
    /// Not worth trying again: a bad URL, wrong credentials, a missing bucket, unsafe settings.
    #[error(transparent)]
    Refused(Reason),
    #[error(transparent)]
    Io(Reason),
}

/// Why a log cannot be read with the key that was given, or without one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyFault {
    #[error(
        "the store is encrypted, and no key was given: name its key file (--key-file, key_file), or set PAGEWAKE_KEY"
    )]
    Missing,
    #[error("wrong key: the store is encrypted with another key than the one given")]
    Wrong,
    #[error(
        "a key was given (--key-file, key_file or PAGEWAKE_KEY), but the store is not encrypted. If it was made with a key, its log has been replaced"
    )]
    NotEncrypted,
    #[error(
        "the store's wrapped key is missing: put back keys/{0} in the snapshots' place beside the log"
    )]
    Lost(StoreId),
    #[error(
        "the store's wrapped key is damaged: put back keys/{0} in the snapshots' place beside the log"
    )]
    Damaged(StoreId),
}

/// The text of a [`LogError`], and the error of another library that it describes, if any.
#[derive(Clone, Debug, Deref, Display)]
#[display("{text}")]
pub struct Reason {
    #[deref]
    text: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl<T: Into<String>> From<T> for Reason {
    fn from(text: T) -> Self {
        let (text, source) = (text.into(), None);
        Self { text, source }
    }
}

impl std::error::Error for Reason {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl PartialEq for Reason {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// Whether a disk or a quota had no room.
pub fn is_out_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

/// Refuses `what` if it is stored in a newer format than this release reads.
pub fn check_format(found: u8, what: impl fmt::Display) -> Result<()> {
    if found > FORMAT_VERSION {
        let what = what.to_string();
        return Err(LogError::NewerFormat { what, found });
    }
    Ok(())
}

/// Turns a panic into an error with its message. Whatever `work` was changing must not be used
/// again.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .map_err(|panic| LogError::Bug(panic_message::panic_message(&panic).into()))
}

impl LogError {
    /// Whether an append that failed with this error can succeed later, perhaps after an operator
    /// has fixed the cause.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_) | Self::Full(_) | Self::Refused(_) | Self::Io(_)
        )
    }

    pub(crate) fn io(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| {
            let kind = if is_out_of_space(&cause) {
                Self::Full
            } else {
                Self::Io
            };
            kind(format!("cannot {action} {}: {cause}", path.display()).into()).caused_by(cause)
        }
    }

    pub(crate) fn damaged(place: impl Into<String>, what: impl fmt::Display) -> Self {
        let (place, what) = (place.into(), what.to_string());
        Self::Damaged { place, what }
    }

    /// Whether stored bytes fail a check, as opposed to being absent or out of reach.
    pub fn is_corruption(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::Broken { .. })
    }

    pub fn unavailable(text: impl Into<String>) -> Self {
        Self::Unavailable(text.into().into())
    }

    pub fn refused(text: impl Into<String>) -> Self {
        Self::Refused(text.into().into())
    }

    /// Makes `cause` this error's source. Like the text, it must hold no secret.
    pub fn caused_by(mut self, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        if let Self::Unavailable(reason)
        | Self::Full(reason)
        | Self::Refused(reason)
        | Self::Io(reason) = &mut self
        {
            reason.source = Some(Arc::new(cause));
        }
        self
    }
}

/// A way in which bytes or records break the log's rules.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("the append fails its checksum")]
    SlotChecksum,
    #[error("the append was changed, or was not written with this store's key")]
    NotAuthentic,
    #[error("it holds the append of slot {0}")]
    Misplaced(Slot),
    #[error("the record cannot be decoded: {0}")]
    Malformed(String),
    #[error("the record's checksum does not follow from the record before")]
    Checksum,
    #[error("a record is missing or repeated: found position {0}")]
    Gap(Position),
    #[error("the writer changed, or wrote after closing, without a handoff")]
    NoHandoff,
    #[error("the record is older than the one before")]
    TimeWentBack,
    #[error("the parts of a large record are out of order")]
    StrayPart,
}

/// An error and its sources.
pub fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |&cause| {
        match cause.downcast_ref::<io::Error>() {
            // Its `source` would skip the error that it wraps.
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
            None => cause.source(),
        }
    })
}
