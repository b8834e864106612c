//! Subjects, and how filters on them divide a stream.

use crate::error::{Error, Result};

const PLACEHOLDER: &str = "{partition}";
const MAX_PARTITIONS: u32 = 4096;
/// The server closes a connection whose line of protocol is over 4 KiB.
const MAX_SUBJECT_BYTES: usize = 2048;

#[derive(Clone)]
pub struct Partitions {
    pub count: u32,
    /// `None` is the whole stream.
    pattern: Option<String>,
}

impl Partitions {
    pub fn new(chosen: Option<(u32, String)>) -> Result<Self> {
        let (count, pattern) = chosen.map_or((1, None), |(count, text)| (count, Some(text)));
        if !(1..=MAX_PARTITIONS).contains(&count) {
            return Err(Error::config(format!(
                "a stream has between 1 and {MAX_PARTITIONS} partitions"
            )));
        }
        match &pattern {
            Some(text) if !is_filter(text) => Err(Error::config(format!(
                "{text:?} is not a filter on subjects"
            ))),
            Some(text) if count > 1 && !text.contains(PLACEHOLDER) => Err(Error::config(format!(
                "the filter {text:?} needs {PLACEHOLDER}, as in orders.{PLACEHOLDER}.>"
            ))),
            _ => Ok(Self { count, pattern }),
        }
    }

    pub fn filter(&self, partition: u32) -> Option<String> {
        let pattern = self.pattern.as_ref()?;
        Some(pattern.replace(PLACEHOLDER, &partition.to_string()))
    }

    /// The count is in it, because another count would send a key to another shard.
    pub fn describe(&self, stream: &str, partition: u32) -> String {
        match (self.filter(partition), self.count) {
            (None, _) => format!("stream {stream}"),
            (Some(filter), 1) => format!("stream {stream} ({filter})"),
            (Some(filter), count) => format!("stream {stream} ({filter}, one of {count})"),
        }
    }
}

fn is_filter(text: &str) -> bool {
    text.len() <= MAX_SUBJECT_BYTES
        && !text.contains(|c: char| c.is_whitespace() || c.is_control())
        && !text.split('.').any(str::is_empty)
        && !text.split('.').rev().skip(1).any(|token| token == ">")
}

pub fn is_subject(text: &str) -> bool {
    is_filter(text) && !text.split('.').any(|token| token == "*" || token == ">")
}

/// Whether some subject matches both filters.
pub fn overlap(left: &str, right: &str) -> bool {
    let (mut left, mut right) = (left.split('.'), right.split('.'));
    loop {
        match (left.next(), right.next()) {
            (None, None) | (Some(">"), Some(_)) | (Some(_), Some(">")) => return true,
            (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
            _ => return false,
        }
    }
}
