//! When the primary takes a snapshot.

use std::sync::atomic::Ordering;
use std::time::Duration;

use pagewake_proto::record::Body;
use pagewake_recoverylog::scheduler::SlowMutex;
use pagewake_recoverylog::{Position, WaitLimit};
use parking_lot::Mutex;

use super::claiming::claim_repository;
use super::freeing::free_log_space;
use super::state::{Freeing, Primary, Schedule};
use crate::error::Result;
use crate::pages::version::Version;
use crate::snapshot::pins::BranchPins;
use crate::snapshot::taking::Trigger;

/// A snapshot is due once the replay cost of the log's tail reaches this share of the blocks that
/// have changed. That bounds both the tail, and what snapshots write for each byte of log.
const CHANGED_PER_TAIL: u64 = 4;
/// A cold node has to read the tail before it opens. So after this long a snapshot is due for a
/// tail that has only reached this share of its usual size.
const MAX_TAIL_AGE: Duration = Duration::from_secs(300);
const USUAL_PER_AGED_TAIL: u64 = 32;
/// In `Schedule::base` while a background snapshot is on its way.
const SCHEDULED: u64 = u64::MAX;
/// After an attempt that made no room in a full log.
const FREEING_PAUSE: Duration = Duration::from_secs(10);

impl Schedule {
    pub fn new(version: &Version) -> Self {
        Self {
            snapshotter: SlowMutex::default(),
            cancellation: Default::default(),
            base: last_snapshot_cost(version).into(),
            is_timed: false.into(),
            freeing: Mutex::new(Freeing::Idle),
        }
    }
}

fn last_snapshot_cost(version: &Version) -> u64 {
    (version.catalog.snapshots.last()).map_or(0, |snapshot| snapshot.replay_cost)
}

impl Primary {
    pub fn snapshot(&self, trigger: Trigger) -> Result<Position> {
        let mut snapshotter = self.snapshots.snapshotter.lock();
        self.check()?;
        let log_catalog = |catalog| {
            let position = self.log(Body::Catalog(catalog))?;
            Ok((self.recorder).wait_until_logged(position, WaitLimit::Background)?)
        };
        let (context, page_store) = (&self.context, &self.page_store);
        let taken = self.snapshots.cancellation.applied_to(|| {
            let repository = claim_repository(context)?;
            self.flush()?;
            snapshotter.take(context, &repository, page_store, trigger, log_catalog)
        });
        self.page_store.inspect(|version| {
            let base = match taken {
                Ok(_) => last_snapshot_cost(version),
                Err(_) => version.replay_cost,
            };
            self.snapshots.base.store(base, Ordering::Relaxed);
        })?;
        taken
    }

    /// A failure costs only recovery time, so it is a warning.
    pub(super) fn snapshot_or_warn(&self) {
        if let Err(error) = self.snapshot(Trigger::Due)
            && self.check().is_ok()
        {
            tracing::warn!("cannot take a snapshot, and will try again later: {error}");
        }
    }

    fn is_snapshot_due(&self, version: &Version, base: u64) -> bool {
        let tail = version.replay_cost.saturating_sub(base);
        tail >= self.context.config.tuning.snapshot_tail_bytes
            && tail >= version.changed_bytes() / CHANGED_PER_TAIL
    }

    pub(super) fn snapshot_if_due(&self) {
        let one_at_a_time = self.snapshots.snapshotter.lock();
        let is_due = self.page_store.inspect(|version| {
            let base = self.snapshots.base.load(Ordering::Relaxed);
            base == SCHEDULED || self.is_snapshot_due(version, base)
        });
        drop(one_at_a_time);
        if is_due.unwrap_or(false) {
            self.snapshot_or_warn();
        }
    }

    /// To be called with the page store locked.
    pub(super) fn schedule_snapshot_if_due(&self, version: &Version) {
        let (base, config) = (
            self.snapshots.base.load(Ordering::Relaxed),
            &self.context.config,
        );
        let aged_tail = config.tuning.snapshot_tail_bytes / USUAL_PER_AGED_TAIL;
        if self.is_snapshot_due(version, base) {
            self.schedule_snapshot();
        } else if version.replay_cost.saturating_sub(base) >= aged_tail
            && !self.snapshots.is_timed.swap(true, Ordering::Relaxed)
        {
            let this = self.this.clone();
            let check = move || {
                this.upgrade()
                    .iter()
                    .for_each(|primary| primary.tail_has_aged(base))
            };
            config
                .environment
                .spawn_after(MAX_TAIL_AGE, Box::new(check));
        }
    }

    fn tail_has_aged(&self, base: u64) {
        let _ = self.page_store.inspect(|version| {
            self.snapshots.is_timed.store(false, Ordering::Relaxed);
            match self.snapshots.base.load(Ordering::Relaxed) == base {
                true => self.schedule_snapshot(),
                false => self.schedule_snapshot_if_due(version),
            }
        });
    }

    fn schedule_snapshot(&self) {
        self.snapshots.base.store(SCHEDULED, Ordering::Relaxed);
        self.spawn(|primary| {
            primary.snapshot_if_due();
            // Commits may have made the next one due, and then stopped.
            let _ =
                (primary.page_store).inspect(|version| primary.schedule_snapshot_if_due(version));
        });
    }

    /// For a new primary: takes over what its predecessors have left undone.
    pub(super) fn look_after_snapshots(&self) {
        let is_branch = self.page_store.inspect(|version| {
            match version
                .catalog
                .snapshots
                .last()
                .is_some_and(|newest| !newest.has_packs)
            {
                true => self.schedule_snapshot(),
                false => self.schedule_snapshot_if_due(version),
            }
            version.handoff.is_branch
        });
        if is_branch.unwrap_or(false)
            && let Err(error) = self.pin_borrowed_packs()
        {
            tracing::warn!("cannot make sure that this branch's parent keeps its packs: {error}");
        }
    }

    /// A branch that has been copied or moved has no pins of its own yet. One whose packs are gone
    /// could not be recovered, and gets a snapshot of its own before it takes a commit.
    fn pin_borrowed_packs(&self) -> Result<()> {
        let repository = self.context.repository()?;
        let dependence = repository.dependence()?;
        if let Err(fault) = dependence.check()
            && fault.is_damage()
        {
            return self.snapshot(Trigger::Requested).map(drop);
        }
        let (directory, log) = (&self.context.directory.path, &self.context.log_location);
        let pins = BranchPins::of(self.recorder.durable().store, directory, log);
        pins.pin(&repository, &dependence.needed_parents(), &dependence.homes)
    }

    /// Starts a task that gives up old history, to make room in a full log.
    pub(super) fn schedule_freeing(&self) {
        let mut freeing = self.snapshots.freeing.lock();
        match *freeing {
            Freeing::Running => {}
            Freeing::Failed(at) if self.context.uptime() < at + FREEING_PAUSE => {
                self.recorder.note_out_of_room();
            }
            _ => {
                *freeing = Freeing::Running;
                self.spawn(Self::free_log_space);
            }
        }
    }

    fn free_log_space(&self) {
        let one_at_a_time = self.snapshots.snapshotter.lock();
        let freed = (self.snapshots.cancellation)
            .applied_to(|| (self.check()).and_then(|()| free_log_space(&self.context)));
        drop(one_at_a_time);
        let freed = freed.inspect_err(|error| tracing::debug!(%error, "cannot trim the full log"));
        *self.snapshots.freeing.lock() = match freed {
            Ok(true) => Freeing::Idle,
            _ => Freeing::Failed(self.context.uptime()),
        };
    }
}
