//! What a node tells its round, as one line of JSON each.

use std::io::Write;

use serde::{Deserialize, Serialize};

use crate::history::Transaction;

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Sent before a transaction starts, with an unknown outcome, and again under the same number
    /// when it has ended.
    Transaction(u64, Transaction),
    Promoted,
    Fenced,
    /// An error that no fault of a round excuses.
    Complaint(String),
}

impl Event {
    /// Once this returns, the round gets the event even if the process is killed.
    pub fn emit(&self) {
        let line = serde_json::to_string(self).expect("an event is plain data") + "\n";
        if std::io::stdout().write_all(line.as_bytes()).is_err() {
            std::process::exit(0);
        }
    }
}
