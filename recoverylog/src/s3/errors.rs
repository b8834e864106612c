//! S3's failures, and which of them may pass.

use std::error::Error as _;

use object_store::Error;

use super::S3Url;
use crate::LogError;

/// Whether the object is missing, rather than its bucket.
pub fn is_absent(error: &Error) -> bool {
    matches!(error, Error::NotFound { .. }) && !error.to_string().ends_with("NoSuchBucket")
}

pub fn explain(url: &S3Url, error: &Error) -> LogError {
    let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    // The client's errors give the status in their text alone.
    let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
    let answer = cause.strip_prefix("Server returned non-2xx status code: ");
    let (status, code) = answer
        .and_then(|text| text.rsplit_once(": "))
        .unwrap_or_default();
    match (status.split(' ').next().unwrap_or_default(), code) {
        (_, "NoSuchBucket") => LogError::Refused(format!(
            "cannot use {url}: the bucket \"{}\" does not exist",
            url.bucket
        )),
        ("401" | "403", _) => LogError::Refused(format!(
            "cannot use {url}: the server refused the credentials ({status}: {code})"
        )),
        ("408" | "409" | "429" | "500" | "502" | "503" | "504", _) | (_, "RequestTimeout") => {
            LogError::Unavailable(format!("{url} answered {status}: {code}"))
        }
        ("", _) if cause.contains("certificate") || cause.contains("region") => {
            LogError::Refused(format!("cannot use {url}: {cause}"))
        }
        ("", _) if matches!(error, Error::Generic { .. }) => {
            LogError::Unavailable(format!("cannot reach {url}: {cause}"))
        }
        _ => LogError::Refused(format!("cannot use {url}: {cause}")),
    }
}
