//! Counts of what a simulation has done.

use std::collections::BTreeMap;
use std::fmt;

pub const CYCLES: &str = "crash-and-recover cycles";
pub const CLUSTER_CYCLES: &str = "cycles of several nodes";

/// How often each thing happened.
#[derive(Debug, Default, PartialEq)]
pub struct Tally(pub BTreeMap<String, u64>);

impl Tally {
    pub fn add(&mut self, other: &Self) {
        for (what, count) in &other.0 {
            *self.0.entry(what.clone()).or_default() += count;
        }
    }

    pub fn cycles(&self) -> u64 {
        [CYCLES, CLUSTER_CYCLES]
            .iter()
            .filter_map(|kind| self.0.get(*kind))
            .sum()
    }

    pub(crate) fn count(&mut self, what: impl Into<String>) {
        *self.0.entry(what.into()).or_default() += 1;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.iter()).try_for_each(|(what, count)| writeln!(f, "{count:>9} {what}"))
    }
}
