//! Tells whose fault a failure of the function is. Only the message's own may reject it, since a
//! mistake in the program, or a failure of the store, would reject every message that follows.

use std::error::Error as StdError;

use rusqlite::{ErrorCode, ffi};

use crate::error::{BoxError, Error, ErrorKind};

pub fn blame(error: &BoxError) -> ErrorKind {
    let first: &(dyn StdError + 'static) = &**error;
    let mut causes = std::iter::successors(Some(first), |&error| error.source());
    let found = causes.find_map(|cause| match cause.downcast_ref::<pagewake::Error>() {
        Some(error) if error.kind() == pagewake::ErrorKind::Sql => None,
        Some(error) => Some(Error::from(error.clone()).kind()),
        None => blame_sql(cause.downcast_ref()?),
    });
    found.unwrap_or(ErrorKind::Rejected)
}

fn blame_sql(error: &rusqlite::Error) -> Option<ErrorKind> {
    use rusqlite::Error::*;
    match error {
        SqliteFailure(failure, text) => blame_sqlite(failure, text.as_deref().unwrap_or_default()),
        SqlInputError { .. }
        | InvalidParameterCount(..)
        | InvalidParameterName(_)
        | InvalidColumnIndex(_)
        | InvalidColumnName(_)
        | ExecuteReturnedResults
        | MultipleStatement => Some(ErrorKind::Config),
        _ => None,
    }
}

fn blame_sqlite(failure: &ffi::Error, text: &str) -> Option<ErrorKind> {
    // SQLite has one code for SQL that cannot be prepared and for a value that a function refuses.
    let is_about_a_value = !text.starts_with("no such ")
        && ["JSON", "integer overflow", "fts5: "]
            .iter()
            .any(|part| text.contains(part));
    match failure.code {
        _ if failure.extended_code.get() == ffi::SQLITE_CONSTRAINT_COMMITHOOK => {
            Some(ErrorKind::Config)
        }
        ErrorCode::ConstraintViolation | ErrorCode::TypeMismatch | ErrorCode::TooBig => None,
        ErrorCode::Unknown if is_about_a_value => None,
        ErrorCode::DatabaseCorrupt => Some(ErrorKind::Damaged),
        ErrorCode::SystemIoFailure
        | ErrorCode::DiskFull
        | ErrorCode::DatabaseBusy
        | ErrorCode::CannotOpen
        | ErrorCode::OutOfMemory => Some(ErrorKind::Unavailable),
        _ => Some(ErrorKind::Config),
    }
}
