//! Which snapshots to keep.

use pagewake_proto::{Catalog, SnapshotRef};
use pagewake_recoverylog::Bookmark;

/// A long retention needs only its oldest snapshot. The others just shorten a restore's replay.
const MOST_KEPT: usize = 12;

/// The oldest place that can still be restored, unless that is the log's beginning.
pub fn horizon(catalog: &Catalog) -> Option<Bookmark> {
    let oldest = catalog.snapshots.first().filter(|_| catalog.trimmed)?;
    Some((&oldest.bookmark).into())
}

/// The catalog after adding `newest`, such that every moment from `keep_from_micros` on stays
/// restorable, and a second way to recover remains if the newest snapshot is damaged.
pub fn next_catalog(catalog: &Catalog, newest: SnapshotRef, keep_from_micros: u64) -> Catalog {
    let time = |snapshot: &SnapshotRef| Bookmark::from(&snapshot.bookmark).chain.time_micros;
    let mut snapshots = catalog.snapshots.clone();
    let oldest_needed = snapshots
        .iter()
        .rposition(|snapshot| time(snapshot) <= keep_from_micros);
    snapshots.drain(..oldest_needed.unwrap_or(0));
    snapshots.push(newest);
    while snapshots.len() > MOST_KEPT {
        let gap_without =
            |index: &usize| time(&snapshots[index + 1]).saturating_sub(time(&snapshots[index - 1]));
        let least_missed = (1..snapshots.len() - 2)
            .min_by_key(gap_without)
            .unwrap_or(1);
        snapshots.remove(least_missed);
    }
    Catalog {
        snapshots,
        trimmed: catalog.trimmed || oldest_needed.is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes a snapshot at each of the times 1 to `last`, and returns the times of those kept.
    fn kept(last: u64, retain: u64) -> (Vec<u64>, Option<u64>) {
        let mut catalog = Catalog::default();
        for now in 1..=last {
            let mut bookmark = Bookmark::default();
            bookmark.chain.time_micros = now;
            let newest = SnapshotRef {
                bookmark: Some(bookmark.into()),
                weight: now,
            };
            catalog = next_catalog(&catalog, newest, now.saturating_sub(retain));
        }
        let times = catalog
            .snapshots
            .iter()
            .map(|snapshot| snapshot.weight)
            .collect();
        (
            times,
            horizon(&catalog).map(|oldest| oldest.chain.time_micros),
        )
    }

    #[test]
    fn by_default_the_horizon_is_the_older_of_two() {
        assert_eq!(kept(1, 0), (vec![1], None));
        assert_eq!(kept(2, 0), (vec![1, 2], Some(1)));
        assert_eq!(kept(9, 0), (vec![8, 9], Some(8)));
    }

    #[test]
    fn a_retention_is_covered_by_a_bounded_number_of_snapshots() {
        assert_eq!(kept(9, 3), (vec![6, 7, 8, 9], Some(6)));
        assert_eq!(kept(100, 100).1, None);
        let (times, horizon) = kept(1000, 100);
        assert!(
            times.len() <= MOST_KEPT && times.ends_with(&[999, 1000]),
            "{times:?}"
        );
        assert!((860..=900).contains(&horizon.unwrap()), "{times:?}");
    }
}
