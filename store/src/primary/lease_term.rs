//! How long this primary may answer reads without hearing from the log.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// A standby waits a whole lease by its own clock, which may run faster than this one. Without the
/// margin, a renewal that the standby has just missed would allow stale reads for one more lease.
const TRUSTED_PERCENT: u32 = 80;

pub struct LeaseTerm {
    pub duration: Duration,
    /// An uptime.
    ends_at_micros: AtomicU64,
}

impl LeaseTerm {
    pub fn new(duration: Duration, sent_at: Duration) -> Self {
        let term = Self {
            duration,
            ends_at_micros: AtomicU64::new(0),
        };
        term.extend_from(sent_at);
        term
    }

    pub(super) fn extend_from(&self, sent_at: Duration) {
        let trusted = self.duration / 100 * TRUSTED_PERCENT;
        let end = (sent_at + trusted).as_micros() as u64;
        self.ends_at_micros.fetch_max(end, Ordering::AcqRel);
    }

    pub fn covers(&self, uptime: Duration) -> bool {
        (uptime.as_micros() as u64) < self.ends_at_micros.load(Ordering::Acquire)
    }
}
