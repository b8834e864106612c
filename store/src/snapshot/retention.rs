//! Which snapshots to keep.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pagewake_proto::{Catalog, SnapshotRef};
use pagewake_recoverylog::Bookmark;

use crate::config::Tuning;

/// A long retention needs only its oldest snapshot. The others just shorten a restore's replay.
const MAX_KEPT: usize = 12;
const DEFAULT_PERIOD: Duration = Duration::from_secs(24 * 3600);
/// The least budget, in tails that make a snapshot due. That is 1 GiB.
const BUDGET_TAILS: u64 = 32;
const BUDGET_PER_DATA: u64 = 3;
/// A longer step between two times may be a clock's error.
const MAX_TRUSTED_STEP: Duration = Duration::from_secs(3600);

/// How much history is kept, beyond the last two snapshots.
#[derive(Clone, Copy, PartialEq)]
pub enum Retention {
    /// A day, or as much of it as fits a budget.
    Default,
    Explicit(Duration),
}

impl Retention {
    /// From what the log's handoffs say.
    pub fn of(retain_seconds: Option<u64>) -> Self {
        retain_seconds.map_or(Self::Default, |seconds| {
            Self::Explicit(Duration::from_secs(seconds))
        })
    }

    pub fn period(self) -> Duration {
        match self {
            Self::Default => DEFAULT_PERIOD,
            Self::Explicit(period) => period,
        }
    }

    /// The most that the log and the snapshots may take up together.
    pub fn budget_bytes(self, tuning: &Tuning, data_bytes: u64) -> Option<u64> {
        let least = tuning.snapshot_tail_bytes.saturating_mul(BUDGET_TAILS);
        (self == Self::Default).then(|| least.max(data_bytes.saturating_mul(BUDGET_PER_DATA)))
    }
}

/// The oldest place that can still be restored, unless that is the log's beginning.
pub fn horizon(catalog: &Catalog) -> Option<Bookmark> {
    let oldest = catalog.snapshots.first().filter(|_| catalog.trimmed)?;
    Some((&oldest.bookmark).into())
}

/// How many of these places, which come oldest first, are at least `period` old.
///
/// Clocks can be wrong. No place is taken to be newer than a later one, so a time from the future
/// expires with its neighbours. A clock that jumps ahead looks like a long pause, so the longest
/// pause does not count, and history outlives it by the period.
pub fn count_expired(places: &[Bookmark], now: SystemTime, period: Duration) -> usize {
    let now = now.duration_since(UNIX_EPOCH).unwrap_or_default();
    let (mut later, mut longest_pause) = (now, Duration::ZERO);
    let newest_expired = places.iter().rposition(|place| {
        let time = match Duration::from_micros(place.chain.time_micros) {
            // The chain's time keeps that of a clock that was ahead.
            time if time > now => Duration::from_micros(place.chain.clock_micros()),
            // It stands still while a clock is behind, so the place can be as new as the next.
            _ if place.chain.clock_behind_micros > 0 => later,
            time => time,
        };
        let step = later.saturating_sub(time);
        if step > MAX_TRUSTED_STEP {
            longest_pause = longest_pause.max(step);
        }
        later -= step;
        now - later - longest_pause >= period
    });
    newest_expired.map_or(0, |index| index + 1)
}

/// The catalog after adding `newest`, such that every moment of the last `period` stays
/// restorable, and a second way to recover remains if the newest snapshot is damaged.
pub fn next_catalog(
    catalog: &Catalog,
    newest: SnapshotRef,
    now: SystemTime,
    period: Duration,
) -> Catalog {
    let place = |snapshot: &SnapshotRef| Bookmark::from(&snapshot.bookmark);
    let mut snapshots = catalog.snapshots.clone();
    snapshots.retain(|older| older.bookmark != newest.bookmark);
    let expired = count_expired(&Vec::from_iter(snapshots.iter().map(place)), now, period);
    snapshots.drain(..expired.saturating_sub(1));
    snapshots.push(newest);
    while snapshots.len() > MAX_KEPT {
        let gap_without = |index: &usize| {
            snapshots[index + 1]
                .replay_cost
                .saturating_sub(snapshots[index - 1].replay_cost)
        };
        let least_missed = (1..snapshots.len() - 2)
            .min_by_key(gap_without)
            .unwrap_or(1);
        snapshots.remove(least_missed);
    }
    Catalog {
        snapshots,
        trimmed: catalog.trimmed || expired > 0,
    }
}

/// Gives up the oldest history until the rest `fits`, or only two snapshots are left.
pub fn shorten(catalog: &mut Catalog, fits: impl Fn(&Catalog) -> bool) {
    while catalog.snapshots.len() > 1 + usize::from(catalog.trimmed) && !fits(catalog) {
        if std::mem::replace(&mut catalog.trimmed, true) {
            catalog.snapshots.remove(0);
        }
    }
}

/// Where each of the catalog's snapshots ends, oldest first.
pub fn bookmarks(catalog: &Catalog) -> impl DoubleEndedIterator<Item = Bookmark> {
    (catalog.snapshots.iter()).map(|snapshot| Bookmark::from(&snapshot.bookmark))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3600;
    const YEAR: u64 = 365 * 24 * HOUR;

    /// Takes a snapshot at each of these seconds. Returns the numbers of those kept, from 1 on,
    /// and the horizon's.
    fn kept(clocks: impl IntoIterator<Item = u64>, retain: u64) -> (Vec<u64>, Option<u64>) {
        let (mut catalog, mut bookmark) = (Catalog::default(), Bookmark::default());
        for now in clocks {
            let (chain, micros) = (&mut bookmark.chain, now * 1_000_000);
            chain.position = chain.position.next();
            chain.time_micros = chain.time_micros.max(micros);
            chain.clock_behind_micros = chain.time_micros - micros;
            let newest = SnapshotRef {
                replay_cost: chain.position.get(),
                bookmark: Some(bookmark.into()),
                has_packs: true,
            };
            let now = UNIX_EPOCH + Duration::from_secs(now);
            catalog = next_catalog(&catalog, newest, now, Duration::from_secs(retain));
        }
        let numbers = catalog
            .snapshots
            .iter()
            .map(|snapshot| snapshot.replay_cost);
        (
            numbers.collect(),
            horizon(&catalog).map(|oldest| oldest.chain.position.get()),
        )
    }

    #[test]
    fn with_no_retention_the_horizon_is_the_older_of_two() {
        assert_eq!(kept(1..=1, 0), (vec![1], None));
        assert_eq!(kept(1..=2, 0), (vec![1, 2], Some(1)));
        assert_eq!(kept(1..=9, 0), (vec![8, 9], Some(8)));
        assert_eq!(kept([5, YEAR, 6, 7], 0), (vec![3, 4], Some(3)));
    }

    #[test]
    fn a_retention_is_covered_by_a_bounded_number_of_snapshots() {
        assert_eq!(kept(1..=9, 3), (vec![6, 7, 8, 9], Some(6)));
        assert_eq!(kept(1..=100, 100).1, None);
        let (times, horizon) = kept(1..=1000, 100);
        assert!(
            times.len() <= MAX_KEPT && times.ends_with(&[999, 1000]),
            "{times:?}"
        );
        assert!((860..=900).contains(&horizon.unwrap()), "{times:?}");
    }

    #[test]
    fn a_wrong_clock_neither_ends_the_history_nor_prolongs_it() {
        for error in [YEAR as i64, -(YEAR as i64), -(HOUR as i64)] {
            let hourly = |last: u64| {
                (1..=last).map(move |hour| {
                    let is_wrong = [7, 8, 11].contains(&hour);
                    (9 * YEAR + hour * HOUR).saturating_add_signed(error * i64::from(is_wrong))
                })
            };
            for last in 7..=30 {
                let horizon = kept(hourly(last), 5 * HOUR).1.unwrap();
                assert!(
                    (5..=10).contains(&(last - horizon)),
                    "{error}: {horizon} at {last}"
                );
            }
        }
    }

    #[test]
    fn history_does_not_age_early_after_a_clock_was_behind_for_long() {
        let clock = |hour: u64| YEAR * u64::from(!(3..=8).contains(&hour)) + hour * HOUR;
        for last in 9..=20 {
            let horizon = kept((1..=last).map(clock), 5 * HOUR).1.unwrap_or(0);
            assert!(last - horizon >= 5, "{horizon} at {last}");
        }
    }

    #[test]
    fn rare_snapshots_expire_too() {
        let weekly = (1..=9).map(|week| week * 7 * 24 * HOUR);
        assert_eq!(kept(weekly, 24 * HOUR), (vec![7, 8, 9], Some(7)));
    }
}
