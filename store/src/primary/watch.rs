//! Judges whether another primary is alive, by this machine's own clock.

use std::time::Duration;

use pagewake_proto::Lease;
use pagewake_recoverylog::Position;

use super::lease::read_lease;
use crate::error::Result;
use crate::recovery::follower::Follower;

const LOOKS_PER_LEASE: u32 = 20;
/// A renewal is noticed this late at most, which is what a takeover adds to the lease.
const MAX_LOOK: Duration = Duration::from_secs(1);
/// Records that keep coming for this long show a live primary.
const BUSY_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// The primary has ended, or its lease has lapsed, and the follower is at the head.
    Free,
    /// The primary has just shown that it lives.
    Alive,
    Silent,
}

/// Watches for signs of a primary's life: new records, and renewals of its lease.
#[derive(Default)]
pub struct Watch {
    /// The last signs seen, and the uptime at which they first were.
    seen: Option<((Position, Lease), Duration)>,
}

impl Watch {
    /// Follows the log for a moment, and judges. `moved` is called after each record.
    pub fn look(
        &mut self,
        follower: &mut Follower,
        moved: &mut dyn FnMut(&Follower),
    ) -> Result<Verdict> {
        let context = follower.context.clone();
        let now = || context.uptime();
        let lease_millis = (follower.page_store).inspect(|version| version.handoff.lease_millis)?;
        let lease = Duration::from_millis(lease_millis);
        let (started, interval) = (now(), (lease / LOOKS_PER_LEASE).min(MAX_LOOK));
        let pause = self.seen.map_or(Duration::ZERO, |(_, since)| {
            (since.saturating_add(lease).saturating_sub(started)).min(interval)
        });
        // An error restarts the watch, since the primary cannot renew its lease during an outage.
        let before = self.seen.take();
        let has_ended = |follower: &Follower| context.has_writer_ended(&follower.tip());
        let wait = |follower: &Follower| match has_ended(follower) {
            true => Duration::ZERO,
            false => (started + pause).saturating_sub(now()),
        };
        while follower.follow(wait(follower))? {
            moved(follower);
            // A busy primary may never let a follower find the head.
            if now() > started + BUSY_AFTER && !has_ended(follower) {
                return Ok(Verdict::Alive);
            }
        }
        let tip = follower.tip();
        let has_writer = !tip.is_start() && !has_ended(follower);
        let Some(cell) = context.log.lease().filter(|_| has_writer) else {
            return Ok(Verdict::Free);
        };
        let asked_at = now();
        let signs = (tip.chain.position, read_lease(cell)?);
        // A fenced primary's late renewal does not show that this one lives. It still restarts the
        // watch, as it may have overwritten a renewal on which this one relies.
        let shows_life = |((position, _), _): ((Position, Lease), Duration)| {
            position != signs.0 || signs.1.epoch >= tip.chain.epoch.get()
        };
        // The primary may also have been unable to renew while the log was slow, so one look counts
        // for half a lease at most.
        let stalled = (now() - started).saturating_sub(lease / 2);
        let unchanged = before
            .filter(|(earlier, _)| *earlier == signs)
            .map(|(signs, since)| (signs, since + stalled));
        self.seen = unchanged.or(Some((signs, now())));
        Ok(match unchanged {
            Some((_, since)) if asked_at.saturating_sub(since) >= lease => Verdict::Free,
            None if before.is_some_and(shows_life) => Verdict::Alive,
            _ => Verdict::Silent,
        })
    }
}
