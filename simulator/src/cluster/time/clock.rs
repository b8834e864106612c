//! One process's clocks, as functions of the true time.

use std::time::Duration;

use parking_lot::Mutex;

/// The rate of a clock that is right.
pub const TRUE_RATE: u64 = 1000;

pub struct Clock {
    rate: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the uptime has beyond the time that has passed.
    ahead: Duration,
    /// A true time.
    frozen_until: Duration,
    /// These two are measured by this clock.
    frozen: Duration,
    suspended: Duration,
}

impl Clock {
    pub fn new(rate: u64, ahead: Duration) -> Self {
        let state = Mutex::new(State {
            ahead,
            ..State::default()
        });
        Self { rate, state }
    }

    fn measure(&self, time: Duration) -> Duration {
        Duration::from_nanos(time.as_nanos() as u64 * self.rate / TRUE_RATE)
    }

    pub fn uptime(&self, now: Duration) -> Duration {
        self.measure(now) + self.state.lock().ahead
    }

    /// The clock of timers, which a suspend stops.
    pub fn monotonic(&self, now: Duration) -> Duration {
        let state = self.state.lock();
        (self.measure(now) + state.ahead).saturating_sub(state.suspended)
    }

    /// Counts only the time in which the process could run.
    pub fn awake(&self, now: Duration) -> Duration {
        let state = self.state.lock();
        (self.measure(now) + state.ahead).saturating_sub(state.frozen)
    }

    /// The true time at which the monotonic clock reaches `deadline`, unless it is suspended first.
    pub fn when(&self, deadline: Duration) -> Duration {
        let state = self.state.lock();
        let measured = (deadline.saturating_add(state.suspended)).saturating_sub(state.ahead);
        let scaled = u64::try_from(measured.as_nanos() * u128::from(TRUE_RATE));
        scaled.map_or(Duration::MAX, |scaled| {
            Duration::from_nanos(scaled.div_ceil(self.rate))
        })
    }

    pub fn frozen_until(&self) -> Duration {
        self.state.lock().frozen_until
    }

    /// Runs none of the process's threads from `now` until `end`.
    pub fn freeze(&self, now: Duration, end: Duration, is_suspend: bool) {
        let mut state = self.state.lock();
        let start = now.max(state.frozen_until);
        let added = self.measure(end.saturating_sub(start));
        state.frozen_until = end.max(start);
        state.frozen += added;
        state.suspended += added * u32::from(is_suspend);
    }

    /// Ends a freeze, as if it had passed.
    pub fn thaw(&self, now: Duration) {
        let mut state = self.state.lock();
        let left = std::mem::take(&mut state.frozen_until).saturating_sub(now);
        state.ahead += self.measure(left) + Duration::from_nanos(1);
    }

    pub fn skip(&self, time: Duration) {
        self.state.lock().ahead += time;
    }
}
