//! Becoming the primary.
//!
//! The handoff record is the fence: it goes into the slot after the head, or fails. The lease only
//! decides when to try, and is judged by this machine's own clock, as the time without any change.

use std::sync::{Arc, Weak};
use std::time::Duration;

use pagewake_proto::record::Body;
use pagewake_proto::{Handoff, Lease};
use pagewake_recoverylog::{
    Backend, Bookmark, LeaseCell, LogError, Position, Recorder, RecorderOptions, runtime,
};
use prost::Message;

use crate::follower::Follower;
use crate::primary::Primary;
use crate::site::{self, Site};
use crate::snapshots::Shelf;
use crate::{Error, ErrorKind, Result, Store};

const RENEWALS_PER_LEASE: u32 = 4;
const LOOKS_PER_LEASE: u32 = 16;
/// How often a standby tries a file log's lock.
pub const LOCK_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// Refuse if a primary lives.
    IfFree,
    /// Fence whoever is there.
    Now,
}

/// The backend's leave to append, given back on drop.
pub struct Writing(Arc<dyn Backend>);

impl Drop for Writing {
    fn drop(&mut self) {
        self.0.release();
    }
}

pub fn prepare(site: &Site, claim: Claim) -> Result<Writing> {
    let torn = site
        .log
        .prepare_to_write(&site::node())
        .map_err(|error| match error {
            LogError::Locked { .. } if claim == Claim::Now => Error::new(
                ErrorKind::Busy,
                format_args!("{error}, and a file log cannot be taken from a live process"),
            ),
            _ => error.into(),
        })?;
    let writing = Writing(site.log.clone());
    if let Some(slot) = torn {
        site.set_aside_pages_that_end_at(slot);
        site.shelf()?.give_up_snapshot_at(slot)?;
    }
    Ok(writing)
}

/// Takes over, unless a live primary stands in the way of [`Claim::IfFree`].
pub fn claim(mut follower: Follower, writing: Writing, claim: Claim) -> Result<Store> {
    let mut watch = Watch::default();
    let recorder = loop {
        let verdict = match claim {
            Claim::Now => catch_up(&mut follower).map(|()| Verdict::Free)?,
            Claim::IfFree => watch.look(&mut follower, &mut |_| {})?,
        };
        match verdict {
            Verdict::Alive => {
                let holder = follower
                    .replica
                    .inspect(|image| image.handoff.node.clone())?;
                let refusal = LogError::Locked { holder };
                let advice = "use --read-only, --standby or --takeover";
                return Err(Error::new(
                    ErrorKind::Busy,
                    format_args!("{refusal}: {advice}"),
                ));
            }
            Verdict::Silent => {}
            Verdict::Free => match hand_off(&follower)? {
                Some(recorder) => break recorder,
                None if claim == Claim::Now => ask_to_step_down(&follower)?,
                None => {}
            },
        }
    };
    start(follower, writing, recorder)
}

/// Appends a handoff at the follower's tip. `None` if the log has grown meanwhile.
pub fn hand_off(follower: &Follower) -> Result<Option<Arc<Recorder>>> {
    let settings = &follower.site.settings;
    let handoff = Handoff {
        node: site::node(),
        lease_millis: settings.lease.as_millis() as u64,
        retain_seconds: settings
            .retain
            .map(|retain| retain.as_secs_f64().ceil() as u64),
        batch_atomic: (settings.has_batch_atomic)(),
    };
    let options = RecorderOptions {
        environment: settings.environment.clone(),
        unacknowledged_bytes: settings.unacknowledged_bytes,
        timeout: settings.commit_timeout,
    };
    let recorder = Recorder::take_over(
        follower.site.log.clone(),
        follower.tip(),
        handoff.clone(),
        options,
    )?;
    if recorder.is_some() {
        follower.replica.change(|image| {
            image.advance(&Body::Handoff(handoff));
            Ok(())
        })?;
    }
    Ok(recorder)
}

/// Turns a follower whose handoff is in the log into a store.
pub fn start(follower: Follower, writing: Writing, recorder: Arc<Recorder>) -> Result<Store> {
    let (site, head) = (follower.site, recorder.durable());
    site.remember(&head)?;
    if let Some(url) = &site.settings.snapshots {
        Shelf::choose(&*site.log, url, head.store)?;
    }
    let primary = Primary::new(site.clone(), follower.replica, recorder, writing)?;
    if site.log.lease().is_some() && site.settings.tuning.timers {
        runtime::handle().spawn(keep_lease(
            Arc::downgrade(&primary),
            head,
            site.settings.lease,
        ));
    }
    tracing::debug!(position = %head.chain.position, "this node is the primary");
    Store::new(primary)
}

fn catch_up(follower: &mut Follower) -> Result<()> {
    while follower.follow(Duration::ZERO)? {}
    Ok(())
}

/// A busy primary can win every race for the next slot, so it is told of a later epoch, and stops.
fn ask_to_step_down(follower: &Follower) -> Result<()> {
    let lease = Lease {
        epoch: follower.tip().chain.position.next().get(),
        ..Lease::default()
    };
    let cell = follower.site.log.lease();
    Ok(cell.map_or(Ok(()), |cell| cell.put(lease.encode_to_vec().into()))?)
}

fn read_lease(cell: &dyn LeaseCell) -> Result<Lease, LogError> {
    Ok(cell
        .get()?
        .and_then(|bytes| Lease::decode(bytes).ok())
        .unwrap_or_default())
}

async fn keep_lease(primary: Weak<Primary>, head: Bookmark, duration: Duration) {
    let mut ticks = tokio::time::interval(duration / RENEWALS_PER_LEASE);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    for renewals in 0.. {
        ticks.tick().await;
        let Some(primary) = primary.upgrade().filter(|primary| primary.check().is_ok()) else {
            return;
        };
        let lease = Lease {
            epoch: head.chain.epoch.get(),
            writer: head.chain.writer.0,
            renewals,
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || renew(&primary, lease)).await {
            tracing::debug!(%error, "cannot renew the lease");
        }
    }
}

fn renew(primary: &Primary, lease: Lease) -> Result<(), LogError> {
    let Some(cell) = primary.site.log.lease() else {
        return Ok(());
    };
    // An idle primary makes no append that could tell it. What was there before its first renewal
    // may be left from a log that had the same name.
    if lease.renewals > 0 && read_lease(cell)?.epoch > lease.epoch {
        primary.recorder.stop(LogError::Fenced);
        return Ok(());
    }
    cell.put(lease.encode_to_vec().into())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// The primary has closed, or its lease has lapsed, and the follower is at the head.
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
        let site = follower.site.clone();
        let now = || site.settings.environment.uptime();
        let lease = Duration::from_millis(
            follower
                .replica
                .inspect(|image| image.handoff.lease_millis)?,
        );
        let pause = self.seen.map_or(Duration::ZERO, |(_, since)| {
            (since.saturating_add(lease).saturating_sub(now())).min(lease / LOOKS_PER_LEASE)
        });
        // An error forgets what was seen: during an outage the primary could not have shown itself.
        let before = self.seen.take();
        let until = now() + pause;
        while follower.follow(until.saturating_sub(now()))? {
            moved(follower);
        }
        let tip = follower.tip();
        let Some(cell) = site
            .log
            .lease()
            .filter(|_| !tip.is_start() && !tip.chain.closed)
        else {
            return Ok(Verdict::Free);
        };
        let asked_at = now();
        let mut signs = (tip.chain.position, read_lease(cell)?);
        if signs.1.epoch < tip.chain.epoch.get() {
            // A fenced primary's late renewal says nothing about this one.
            signs.1 = before.map_or_else(Lease::default, |((_, lease), _)| lease);
        }
        let unchanged = before.filter(|(earlier, _)| *earlier == signs);
        self.seen = unchanged.or(Some((signs, now())));
        Ok(match unchanged {
            Some((_, since)) if asked_at.saturating_sub(since) >= lease => Verdict::Free,
            None if before.is_some() => Verdict::Alive,
            _ => Verdict::Silent,
        })
    }
}
