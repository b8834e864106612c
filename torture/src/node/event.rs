//! What a node tells its round, as one line of JSON each.

use std::io::Write;

use pagewake::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use crate::history::Transaction;

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Sent before a transaction starts, with an unknown outcome, and again under the same number
    /// when it has ended.
    Transaction(u64, Transaction),
    Promoted,
    Fenced,
    /// The node has found the log damaged, which is right if the servers have damaged it.
    Refusal(String),
    /// An error that no fault of a round excuses.
    Complaint(String),
}

impl Event {
    /// For an error that a client cannot simply wait out.
    pub fn of(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Fenced => Self::Fenced,
            ErrorKind::Damaged => Self::Refusal(error.to_string()),
            _ => Self::Complaint(format!("{error:?}")),
        }
    }

    /// Once this returns, the round gets the event even if the process is killed.
    pub fn emit(&self) {
        let line = serde_json::to_string(self).expect("an event is plain data") + "\n";
        if std::io::stdout().write_all(line.as_bytes()).is_err() {
            std::process::exit(0);
        }
    }
}
