//! Becoming the primary.
//!
//! The handoff record is the fence: it goes into the slot after the head, or fails. The lease
//! decides when to try, and is judged by this machine's own clock, as the time without any change.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use pagewake_proto::record::Body;
use pagewake_proto::{Handoff, Lease};
use pagewake_recoverylog::scheduler::SlowMutex;
use pagewake_recoverylog::{Bookmark, LogError, Recorder, RecorderOptions, Slot};
use parking_lot::Mutex;
use prost::Message;

use super::claiming::claim_repository;
use super::freeing::free_log_space;
use super::lease;
use super::lease_term::LeaseTerm;
use super::observer::LogObserver;
use super::open::OpenPrimary;
use super::state::{Primary, Schedule, WritePermit};
use super::watch::{Verdict, Watch};
use crate::cache::Cache;
use crate::config::Config;
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::pages::rocks_snapshot::RocksSnapshot;
use crate::recovery::follower::Follower;
use crate::snapshot::repository::SnapshotRepository;

pub const OUTAGE_PAUSE: Duration = Duration::from_millis(200);
/// How often a standby tries a file log's lock.
pub const LOCK_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// Refuse if a primary lives.
    IfFree,
    /// Fence whoever is there.
    Now,
}

/// A handoff that is in the log.
pub struct HandedOff {
    pub recorder: Arc<Recorder>,
    pub handoff: Handoff,
    lease: Option<LeaseTerm>,
}

pub fn prepare(context: &StoreContext, claim: Claim) -> Result<WritePermit> {
    let holder = context.config.environment.node();
    let torn = (context.log.prepare_to_write(&holder)).map_err(|error| match error {
        LogError::Locked { .. } if claim == Claim::Now => Error::busy(format!(
            "{error}, and a file log cannot be taken from a live process"
        )),
        _ => error.into(),
    })?;
    let permit = WritePermit(context.log.clone());
    if let Some(slot) = torn {
        set_aside_pages_that_end_at(context, slot);
        context.repository()?.give_up_snapshot_at(slot)?;
    }
    Ok(permit)
}

/// Opens a store as its primary. It takes over, unless a live primary stands in the way.
pub fn open(config: Config) -> Result<OpenPrimary> {
    let mut context = StoreContext::find(config)?;
    context.lock_directory()?;
    open_locked(context)
}

/// As [`open`], with the directory locked already.
pub fn open_locked(context: StoreContext) -> Result<OpenPrimary> {
    let claim = match context.config.takeover {
        true => Claim::Now,
        false => Claim::IfFree,
    };
    // First, so that a live primary on a file log is refused before any recovery.
    let permit = prepare(&context, claim)?;
    let mut follower = Follower::recover(Arc::new(context))?;
    // A flush in the background would keep the directory locked against the next attempt.
    let handed = contend(&mut follower, claim).inspect_err(|_| follower.page_store.shut_down())?;
    start(follower, permit, handed)
}

pub fn contend(follower: &mut Follower, claim: Claim) -> Result<HandedOff> {
    let (mut watch, context) = (Watch::default(), follower.context.clone());
    let environment = &context.config.environment;
    let mut answered_at = environment.uptime();
    loop {
        let verdict = match claim {
            Claim::Now => follower.catch_up().map(|()| Verdict::Free),
            Claim::IfFree => watch.look(follower, &mut |_| {}),
        };
        let verdict = match verdict {
            Err(error)
                if matches!(error.log(), Some(LogError::Unavailable(_)))
                    && environment.uptime() - answered_at < context.config.commit_timeout =>
            {
                environment.sleep(OUTAGE_PAUSE);
                continue;
            }
            verdict => verdict?,
        };
        answered_at = environment.uptime();
        match verdict {
            Verdict::Alive => {
                let holder =
                    (follower.page_store).inspect(|version| version.handoff.node.clone())?;
                let refusal = LogError::Locked { holder };
                let advice = "use --read-only, --standby or --takeover";
                return Err(Error::busy(format!("{refusal}: {advice}")));
            }
            Verdict::Silent => {}
            Verdict::Free => match hand_off(follower)? {
                Some(handed) => return Ok(handed),
                None if claim == Claim::Now => ask_to_step_down(follower)?,
                None => {}
            },
        }
    }
}

/// Appends a handoff at the follower's tip. `None` if the log has grown meanwhile.
pub fn hand_off(follower: &Follower) -> Result<Option<HandedOff>> {
    let Some(handed) = append_handoff(&follower.context, follower.tip(), false)? else {
        return Ok(None);
    };
    follower.page_store.change(|version| {
        version.advance(&Body::Handoff(handed.handoff.clone()));
        Ok(())
    })?;
    Ok(Some(handed))
}

pub fn append_handoff(
    context: &Arc<StoreContext>,
    tip: Bookmark,
    is_branch: bool,
) -> Result<Option<HandedOff>> {
    let (log, config) = (&context.log, &context.config);
    let lease = config.lease.unwrap_or_else(|| log.default_lease());
    let handoff = Handoff {
        node: config.environment.node(),
        lease_millis: lease.as_millis() as u64,
        retain_seconds: config
            .retain
            .map(|retain| retain.as_secs_f64().ceil() as u64),
        batch_atomic: (config.has_batch_atomic)(),
        is_branch,
    };
    let options = RecorderOptions {
        environment: config.environment.clone(),
        unacknowledged_bytes: config.unacknowledged_bytes,
        timeout: config.commit_timeout,
    };
    let sent_at = config.environment.uptime();
    let recorder = loop {
        match Recorder::take_over(log.clone(), tip, handoff.clone(), options.clone()) {
            Err(LogError::Full(_)) if free_log_space(context).unwrap_or(false) => {}
            taken => break taken?,
        }
    };
    Ok(recorder.map(|recorder| HandedOff {
        recorder,
        handoff,
        lease: log.lease().map(|_| LeaseTerm::new(lease, sent_at)),
    }))
}

/// Turns a follower whose handoff is in the log into a store.
pub fn start(follower: Follower, permit: WritePermit, handed: HandedOff) -> Result<OpenPrimary> {
    let HandedOff {
        recorder, lease, ..
    } = handed;
    let (context, page_store, head) = (follower.context, follower.page_store, recorder.durable());
    remember(&context, &head).inspect_err(|_| page_store.shut_down())?;

    let snapshots = page_store.inspect(Schedule::new)?;
    let primary = Arc::new_cyclic(|this| Primary {
        context,
        page_store,
        recorder,
        held_commits: AtomicUsize::new(0),
        this: this.clone(),
        lease: lease.map(Arc::new),
        snapshots,
        last_commit: AtomicU64::new(0),
        is_congested: false.into(),
        suspension: Mutex::default(),
        is_suspended: false.into(),
        permit: SlowMutex::new(Some(permit)),
    });
    (primary.recorder).observe(Box::new(LogObserver::new(&primary)));
    lease::keep(&primary);
    primary.look_after_snapshots();
    tracing::debug!(position = %head.chain.position, "this node is the primary");
    OpenPrimary::new(primary)
}

/// A busy primary can win every race for the next slot, so it is told of a later epoch, and stops.
fn ask_to_step_down(follower: &Follower) -> Result<()> {
    let lease = Lease {
        epoch: follower.tip().chain.position.next().get(),
        ..Lease::default()
    };
    let cell = follower.context.log.lease();
    match cell.map_or(Ok(()), |cell| cell.put(lease.encode_to_vec().into())) {
        // It is asked again after the next lost race.
        Err(LogError::Unavailable(_)) => Ok(()),
        asked => Ok(asked?),
    }
}

/// For a new primary, whose handoff is `head`: binds the directory to the store, and the place
/// of the snapshots to the log.
pub fn remember(context: &StoreContext, head: &Bookmark) -> Result<()> {
    context.bind(head)?;
    context.last_handoff.lock().position = head.chain.epoch;
    if let Some(url) = &context.config.snapshots {
        SnapshotRepository::choose(context, url, head.store)?;
    }
    if let Err(error) = claim_repository(context) {
        tracing::warn!(
            "cannot give this log a folder of its own for snapshots, and will try again: {error}"
        );
    }
    Ok(())
}

/// A damaged last append is cut off, though it was acknowledged, and the page directory may
/// have it. That directory is kept under another name, as the only copy of those commits.
fn set_aside_pages_that_end_at(context: &StoreContext, torn: Slot) {
    let (Some(pages), Some(lock)) = (context.directory.pages(), context.lock()) else {
        return;
    };
    let last_slot =
        RocksSnapshot::open(&pages, Cache::new(0), lock).map(|on_disk| on_disk.bookmark().slot);
    let aside = pages.with_extension(format!("ahead-of-slot-{torn}"));
    if last_slot.is_ok_and(|slot| slot == torn) && std::fs::rename(&pages, &aside).is_ok() {
        tracing::warn!(
            "the page directory held the append that was cut off, and is now {}",
            aside.display()
        );
    }
}
