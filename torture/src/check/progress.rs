//! Whether the store came back to life after the faults.

use std::collections::HashSet;

use super::anomaly::{Anomaly, AnomalyKind};
use crate::history::{History, Transaction};

/// Someone has to commit after the faults have ended, and every node has to see such a commit.
pub fn lack_of_progress(history: &History) -> Option<Anomaly> {
    let later = || (history.transactions.iter()).filter(|t| t.invoked > history.healed);
    let commits = later().filter(|transaction| transaction.is_commit());
    let fresh: HashSet<_> = commits.flat_map(Transaction::appends).collect();
    if fresh.is_empty() {
        return Some(AnomalyKind::NoProgress.because("nobody committed after the faults"));
    }
    let is_current = |node| {
        let own = later().filter(|transaction| transaction.node == node);
        (own.flat_map(Transaction::reads))
            .any(|(list, values)| values.iter().any(|value| fresh.contains(&(list, *value))))
    };
    let behind = (0..history.nodes).find(|node| !is_current(*node))?;
    let evidence = format!("node {behind} saw no commit from after the faults");
    Some(AnomalyKind::NoProgress.because(evidence))
}
