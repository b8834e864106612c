//! Judges a history, in the manner of Jepsen's Elle.
//!
//! Every value is appended once, and a read returns a whole list. So the reads give the order of
//! each list's versions ([`versions`]), and from that follows which transactions must come before
//! which ([`cycles`]). If those constraints and the clock leave no cycle, one serial order explains
//! the whole history.

mod anomaly;
mod cycles;
mod progress;
mod versions;

pub use anomaly::{Anomaly, AnomalyKind};
pub use progress::lack_of_progress;

use crate::history::History;

/// Everything that is wrong with the history.
pub fn check(history: &History) -> Vec<Anomaly> {
    let transactions = Vec::from_iter(history.transactions.iter().chain(&history.last_read));
    let versions = versions::Versions::of(&transactions);
    let mut anomalies = versions.wrong_reads();
    match &history.last_read {
        Some(last_read) => anomalies.extend(versions.lost_appends(last_read)),
        None => anomalies.push(AnomalyKind::NoProgress.because("the store was not recovered")),
    }
    // Without an order of versions, a cycle would mean nothing.
    if anomalies.iter().all(|found| !found.kind.spoils_order()) {
        anomalies.extend(cycles::find(&versions));
    }
    anomalies.extend(lack_of_progress(history));
    anomalies
}
