//! The settings that a seed chooses for a whole run.

use std::time::Duration;

use fastrand::Rng;

use super::time::clock::TRUE_RATE;

/// The store's own pauses between attempts, which do not shrink with the lease.
const RETRY_PAUSES: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub lease: Duration,
    pub commit_timeout: Duration,
    /// After this long a client reports that the server has not answered.
    pub request_timeout: Duration,
    pub latency: Duration,
    pub retain: Option<Duration>,
    /// The most by which a clock's rate differs from [`TRUE_RATE`].
    pub rate_error: u64,
    /// The most by which a wall clock is wrong, except during a far jump.
    pub skew: Duration,
    pub slot_bytes: usize,
    pub dirty_bytes: usize,
    pub snapshot_tail_bytes: u64,
    pub unacknowledged_bytes: usize,
    /// One cycle in this many has a second fault.
    pub cycles_per_overlap: u8,
    /// A bit for each kind of fault that occurs. With few kinds, they meet each other more often.
    pub kinds: u32,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Setup {
    pub fn choose(rng: &mut Rng) -> Self {
        let lease = Duration::from_millis(pick(rng, &[200, 200, 500, 500, 1000, 2000]));
        let retain = pick(rng, &[None, Some(0), Some(0), Some(50), Some(150)]);
        Self {
            lease,
            commit_timeout: lease * pick(rng, &[1, 2, 6]) / 4,
            request_timeout: lease * pick(rng, &[1, 1, 2, 6]) / 4,
            latency: lease / pick(rng, &[1000, 200, 50]),
            retain: retain.map(|leases| lease * leases),
            rate_error: pick(rng, &[0, 0, 1, TRUE_RATE / 10]),
            skew: lease * pick(rng, &[1, 5]),
            slot_bytes: pick(rng, &[160, 1 << 20, 1 << 20]),
            dirty_bytes: pick(rng, &[96 << 10, 16 << 20, 16 << 20]),
            snapshot_tail_bytes: pick(rng, &[12 << 10, 40 << 10]),
            unacknowledged_bytes: pick(rng, &[256, 8 << 20, 8 << 20]),
            cycles_per_overlap: pick(rng, &[2, 8, 16]),
            kinds: if rng.bool() {
                u32::MAX
            } else {
                rng.u32(..) | 1 << rng.u32(..10)
            },
        }
    }

    pub fn rate(&self, rng: &mut Rng) -> u64 {
        rng.u64(TRUE_RATE - self.rate_error..=TRUE_RATE + self.rate_error)
    }

    /// In milliseconds.
    pub fn wall_error(&self, rng: &mut Rng) -> i64 {
        let most = self.skew.as_millis() as i64;
        rng.i64(-most..=most)
    }

    /// How soon after the last fault a commit must be acknowledged. A lost request has to time out,
    /// and so has a call. One lease has to lapse, and another if a handoff lands whose sender has
    /// given up. The third allows for the requests themselves, and for slow clocks.
    pub fn progress_bound(&self) -> Duration {
        self.lease * 3 + self.request_timeout + self.commit_timeout + RETRY_PAUSES
    }
}
