//! What clients asked and were told.

use std::fmt;
use std::time::Duration;

use pagewake_recoverylog::{Environment, Machine};
use serde::{Deserialize, Serialize};

pub type List = u32;
pub type Value = u64;

/// The time since a round began. It is the machine's monotonic clock, which all processes share.
#[derive(Clone, Copy)]
pub struct Clock {
    pub origin: Duration,
}

impl Clock {
    pub fn start() -> Self {
        let origin = Machine.uptime();
        Self { origin }
    }

    pub fn now(self) -> Duration {
        Machine.uptime() - self.origin
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Only a transaction that has failed for certain is repeated with the same values.
    Append(List, Value),
    /// The values are known only if the transaction succeeded.
    Read(List, Vec<Value>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Ok,
    /// The client was told that nothing has changed.
    Failed,
    /// The client was told so, or was killed.
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transaction {
    pub node: usize,
    /// If not, it ran on a standby or a reader, which may lag.
    pub on_primary: bool,
    pub invoked: Duration,
    /// `None` if the client never heard.
    pub completed: Option<Duration>,
    pub outcome: Outcome,
    pub steps: Vec<Step>,
}

#[derive(Clone, Default, Serialize)]
pub struct History {
    pub nodes: usize,
    pub transactions: Vec<Transaction>,
    /// When the last fault ended.
    pub healed: Duration,
    /// Reads every list, after all nodes have been killed.
    pub last_read: Option<Transaction>,
}

impl Transaction {
    pub fn is_ok(&self) -> bool {
        self.outcome == Outcome::Ok
    }

    pub fn is_commit(&self) -> bool {
        self.is_ok() && self.appends().next().is_some()
    }

    pub fn appends(&self) -> impl Iterator<Item = (List, Value)> {
        self.steps.iter().filter_map(|step| match step {
            Step::Append(list, value) => Some((*list, *value)),
            Step::Read(..) => None,
        })
    }

    /// The reads whose result is known.
    pub fn reads(&self) -> impl Iterator<Item = (List, &[Value])> {
        self.steps.iter().filter_map(|step| match step {
            Step::Read(list, values) if self.is_ok() => Some((*list, &values[..])),
            _ => None,
        })
    }
}

impl fmt::Display for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_STEPS: usize = 6;
        let role = if self.on_primary {
            "primary"
        } else {
            "follower"
        };
        write!(f, "[node {} as {role}, {:.3?} to ", self.node, self.invoked)?;
        match self.completed {
            Some(completed) => write!(f, "{completed:.3?}, {:?}:", self.outcome)?,
            None => write!(f, "no answer:")?,
        }
        for step in self.steps.iter().take(SHOWN_STEPS) {
            match step {
                Step::Append(list, value) => write!(f, " append {value} to {list};")?,
                Step::Read(list, values) => write!(f, " read {} of {list};", values.len())?,
            }
        }
        write!(f, "]")
    }
}
