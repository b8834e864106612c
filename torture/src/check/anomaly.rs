//! What can be wrong with a history.

use derive_more::Display;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
pub enum AnomalyKind {
    #[display("lost append")]
    LostAppend,
    #[display("duplicate")]
    Duplicate,
    #[display("diverging reads")]
    Divergence,
    #[display("value from nowhere")]
    Garbage,
    #[display("aborted read")]
    AbortedRead,
    #[display("intermediate read")]
    IntermediateRead,
    /// A transaction's own appends are missing from its read, or are out of order.
    #[display("inconsistent transaction")]
    Internal,
    /// No serial order exists, whatever the clock says.
    #[display("dependency cycle")]
    Cycle,
    /// The primary has ignored a transaction that had ended before.
    #[display("stale read")]
    Stale,
    /// A standby or a reader has shown a state that the store never had, or has gone back.
    #[display("not a growing prefix")]
    NotAPrefix,
    #[display("no progress")]
    NoProgress,
}

#[derive(Debug, Display)]
#[display("{kind}: {evidence}")]
pub struct Anomaly {
    pub kind: AnomalyKind,
    pub evidence: String,
}

impl AnomalyKind {
    pub(super) fn because(self, evidence: impl Into<String>) -> Anomaly {
        Anomaly {
            kind: self,
            evidence: evidence.into(),
        }
    }

    pub(super) fn spoils_order(self) -> bool {
        matches!(self, Self::Duplicate | Self::Divergence | Self::Garbage)
    }
}
