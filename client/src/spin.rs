//! Staying awake for something that comes sooner than a sleeping thread would wake.

use std::time::{Duration, Instant};

/// Where spinning never helps, as on a slow disk, it is tried for one wait in about this many.
const MAX_PENALTY: u16 = 256;

/// Spins for one kind of wait, and learns whether that pays.
pub struct Spin {
    limit: Duration,
    /// How many waits it sleeps through after the next spin in vain.
    penalty: u16,
    waits_to_skip: u16,
}

impl Spin {
    /// For a request, or for an answer that needs no disk.
    pub fn for_messages() -> Self {
        Self::up_to(Duration::from_micros(50))
    }

    /// For a commit on a fast disk. Waking from a longer one adds little to it.
    pub(crate) fn for_commits() -> Self {
        Self::up_to(Duration::from_micros(300))
    }

    fn up_to(limit: Duration) -> Self {
        Self {
            limit,
            penalty: 0,
            waits_to_skip: 0,
        }
    }

    /// It may give up at any time. It does not yield, which on a busy machine would cost a whole
    /// time slice.
    pub(crate) fn until(&mut self, mut has_come: impl FnMut() -> bool) {
        if self.waits_to_skip > 0 {
            self.waits_to_skip -= 1;
            return;
        }
        let start = Instant::now();
        while !has_come() {
            if start.elapsed() >= self.limit {
                self.waits_to_skip = self.penalty;
                self.penalty = (self.penalty * 2 + 2).min(MAX_PENALTY);
                return;
            }
        }
        self.penalty = self.penalty * 3 / 4;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many of these waits it looks at all. Each says whether what it waits for has come.
    fn spins(spin: &mut Spin, waits: impl Iterator<Item = bool>) -> usize {
        let looks = |has_come: &bool| {
            let mut has_looked = false;
            spin.until(|| {
                has_looked = true;
                *has_come
            });
            has_looked
        };
        waits.filter(looks).count()
    }

    #[test]
    fn it_all_but_stops_while_that_is_in_vain_and_resumes_despite_rare_misses() {
        let spin = &mut Spin::up_to(Duration::ZERO);
        assert!(spins(spin, (0..10_000).map(|_| false)) < 50);
        spins(spin, (0..1000).map(|_| true));
        assert!(spins(spin, (0..10_000).map(|wait| wait % 20 > 0)) > 9900);
    }
}
