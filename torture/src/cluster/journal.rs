//! Collects what the processes of one round say: as facts, and as one text in order of time.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::network::Host;
use crate::history::{Clock, Transaction};
use crate::node::event::Event;

/// The name of the log, and so of its stream.
pub const LOG_NAME: &str = "torture";
/// The log's stream and the lease's, in which a NATS server says that it has won an election.
const VICTORIES: [&str; 2] = [
    "new stream leader for 'APP > torture'",
    "new stream leader for 'APP > torture_lease'",
];

pub struct Journal {
    pub clock: Clock,
    facts: Mutex<Facts>,
}

#[derive(Default)]
pub struct Facts {
    pub text: String,
    pub transactions: BTreeMap<u64, Transaction>,
    /// When the newest acknowledged commit was invoked.
    pub last_commit: Duration,
    /// The node that was promoted last, unless it has stopped.
    pub primary: Option<usize>,
    /// The servers that were last elected to lead the log's stream, and the lease's.
    pub leaders: [usize; 2],
    pub promotions: Vec<Duration>,
    /// Of a leader of the log's stream.
    pub elections: Vec<Duration>,
    pub fences: usize,
    pub snapshots: usize,
    pub trims: usize,
    pub sweeps: usize,
    pub server_crashes: usize,
    /// Each fails the round.
    pub complaints: Vec<String>,
    /// Reports of damage. Each fails the round, unless the servers are shown to have done it.
    pub refusals: Vec<String>,
}

impl Journal {
    pub fn start() -> Self {
        Self {
            clock: Clock::start(),
            facts: Mutex::default(),
        }
    }

    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock()
    }

    /// Returns whether `is_met` came true within `limit`.
    pub fn wait_until(&self, limit: Duration, mut is_met: impl FnMut() -> bool) -> bool {
        let deadline = self.clock.now() + limit;
        while !is_met() {
            if self.clock.now() >= deadline {
                return false;
            }
            thread::sleep(Duration::from_millis(200));
        }
        true
    }

    pub fn note(&self, host: Host, text: impl Display) {
        let now = self.clock.now().as_secs_f64();
        let _ = writeln!(self.facts().text, "{now:8.3} {host}: {text}");
    }

    pub fn complain(&self, host: Host, text: impl Display) {
        self.note(host, format_args!("COMPLAINT {text}"));
        let complaint = format!("{host} at {:.3?}: {text}", self.clock.now());
        self.facts().complaints.push(complaint);
    }

    pub fn note_refusal(&self, host: Host, text: impl Display) {
        self.note(host, format_args!("REFUSAL {text}"));
        let refusal = format!("{host} at {:.3?}: {text}", self.clock.now());
        self.facts().refusals.push(refusal);
    }

    pub(super) fn take_line(&self, host: Host, line: &str) {
        self.note(host, line);
        match (host, VICTORIES.iter().position(|text| line.contains(text))) {
            (Host::Server(server), Some(stream)) => {
                let mut facts = self.facts();
                facts.leaders[stream] = server;
                facts
                    .elections
                    .extend((stream == 0).then(|| self.clock.now()));
            }
            (Host::Node(_), _) if line.contains("panicked at") => self.complain(host, line),
            _ => {}
        }
    }

    pub(super) fn take_event(&self, host: Host, line: &str) {
        let Host::Node(node) = host else {
            return self.take_line(host, line);
        };
        match serde_json::from_str(line) {
            Ok(Event::Transaction(number, transaction)) => {
                let mut facts = self.facts();
                if transaction.is_commit() {
                    facts.last_commit = facts.last_commit.max(transaction.invoked);
                }
                facts.transactions.insert(number, transaction);
            }
            Ok(Event::Promoted) => {
                self.note(host, "PROMOTED");
                let mut facts = self.facts();
                facts.primary = Some(node);
                facts.promotions.push(self.clock.now());
            }
            Ok(Event::Fenced) => {
                self.note(host, "FENCED");
                self.facts().fences += 1;
                self.take_exit(host);
            }
            Ok(Event::Refusal(text)) => self.note_refusal(host, text),
            Ok(Event::Complaint(text)) => self.complain(host, text),
            Err(error) => self.complain(host, format_args!("cannot read {line:?}: {error}")),
        }
    }

    pub(super) fn take_exit(&self, host: Host) {
        (self.facts().primary).take_if(|primary| Host::Node(*primary) == host);
    }
}
