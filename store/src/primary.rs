//! The primary: takes the VFS's records, applies them to the image and queues them for the log.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use pagewake_proto::record::Body;
use pagewake_proto::{Changes, Close};
use pagewake_recoverylog::planted::{self, Fault};
use pagewake_recoverylog::{LogError, Position, Recorder};
use pagewake_vfs::{Block, Blocks, Change, Receipt, Ticket, Volume};
use parking_lot::Mutex;

use crate::pages::{Durability, Image, Replica};
use crate::site::Site;
use crate::snapshots::{Occasion, Snapshotter};
use crate::takeover::Writing;
use crate::{Error, ErrorKind, Result};

/// A snapshot is due once the tail weighs this share of the data, which bounds recovery's replay.
const DATA_PER_TAIL: u64 = 4;
/// In `Primary::snapshot_base` while a background snapshot is on its way.
const SCHEDULED: u64 = u64::MAX;

pub struct Primary {
    pub site: Arc<Site>,
    /// Every record is pushed with its image locked, so the two have one order.
    pub replica: Arc<Replica>,
    pub recorder: Arc<Recorder>,
    /// Commits under way whose gate nobody can open yet. Back-pressure would deadlock them.
    pub held_commits: AtomicUsize,
    this: Weak<Self>,
    snapshotter: Mutex<Snapshotter>,
    /// The weight from which the tail counts: the last snapshot's, or the last failed attempt's.
    snapshot_base: AtomicU64,
    /// Taken by the first close.
    writing: Mutex<Option<Writing>>,
}

impl Primary {
    pub fn new(
        site: Arc<Site>,
        replica: Arc<Replica>,
        recorder: Arc<Recorder>,
        writing: Writing,
    ) -> Result<Arc<Self>> {
        let snapshot_base = replica.inspect(last_snapshot_weight)?;
        Ok(Arc::new_cyclic(|this| Self {
            site,
            replica,
            recorder,
            held_commits: AtomicUsize::new(0),
            this: this.clone(),
            snapshotter: Mutex::default(),
            snapshot_base: snapshot_base.into(),
            writing: Mutex::new(Some(writing)),
        }))
    }

    pub fn check(&self) -> Result<()> {
        self.recorder.check()?;
        self.replica.check()
    }

    pub fn make_room(&self) -> Result<()> {
        let may_wait = self.held_commits.load(Ordering::Relaxed) == 0;
        if may_wait {
            self.recorder.admit()?;
        }
        self.replica.make_room(may_wait, || {
            if planted::is(Fault::PagesAheadOfLog) {
                let acknowledged = self.recorder.durable();
                return Box::new(move || Ok(acknowledged));
            }
            self.durability()
        })
    }

    pub fn flush(&self) -> Result<()> {
        self.replica.flush(|| self.durability())
    }

    fn durability(&self) -> Durability {
        let (recorder, mark) = (self.recorder.clone(), self.recorder.mark());
        Box::new(move || Ok(recorder.wait_for_mark(&mark)?))
    }

    /// Queues a record that changes no file.
    pub fn log(&self, body: Body) -> Result<Position> {
        self.replica.change(|image| self.push(image, body))
    }

    pub fn log_and_wait(&self, body: Body) -> Result<()> {
        Ok(self.recorder.wait(self.log(body)?)?)
    }

    fn push(&self, image: &mut Image, body: Body) -> Result<Position> {
        image.advance(&body);
        Ok(self.recorder.push(body)?)
    }

    pub fn snapshot(&self, occasion: Occasion) -> Result<Position> {
        let mut snapshotter = self.snapshotter.lock();
        self.check()?;
        let taken = snapshotter.take(self, occasion);
        self.replica.inspect(|image| {
            let base = if taken.is_ok() {
                last_snapshot_weight(image)
            } else {
                image.weight
            };
            self.snapshot_base.store(base, Ordering::Relaxed);
        })?;
        taken
    }

    fn is_snapshot_due(&self, image: &Image, base: u64) -> bool {
        let tail = image.weight.saturating_sub(base);
        tail >= self.site.settings.tuning.snapshot_tail_bytes
            && tail >= image.total_bytes() / DATA_PER_TAIL
    }

    /// A failure costs only recovery time, so it is a warning.
    fn snapshot_if_due(&self) {
        let is_due = || {
            let _one_at_a_time = self.snapshotter.lock();
            self.replica
                .inspect(|image| match self.snapshot_base.load(Ordering::Relaxed) {
                    SCHEDULED => true,
                    base => self.is_snapshot_due(image, base),
                })
        };
        if is_due().unwrap_or(false)
            && let Err(error) = self.snapshot(Occasion::Due)
            && self.check().is_ok()
        {
            tracing::warn!("cannot take a snapshot, and will try again later: {error}");
        }
    }

    /// With the image locked.
    fn schedule_snapshot_if_due(&self, image: &Image) {
        if self.is_snapshot_due(image, self.snapshot_base.load(Ordering::Relaxed)) {
            self.snapshot_base.store(SCHEDULED, Ordering::Relaxed);
            let this = self.this.clone();
            self.site.settings.environment.spawn(Box::new(move || {
                if let Some(primary) = this.upgrade() {
                    primary.snapshot_if_due();
                    // Commits may have made the next one due, and then stopped.
                    let _ = primary
                        .replica
                        .inspect(|image| primary.schedule_snapshot_if_due(image));
                }
            }));
        }
    }

    /// Waits for every commit, leaves the page directory current, and tells the log.
    pub fn close(&self) -> Result<()> {
        let mut writing = self.writing.lock();
        if writing.is_none() {
            return Ok(());
        }
        self.snapshot_if_due();
        let _no_snapshot = self.snapshotter.lock();
        let closed = self.flush().and_then(|()| {
            // The error stops the replica in the same step, so no record can follow this one.
            self.replica.change(|image| {
                self.push(image, Body::Close(Close {}))
                    .and(Err::<(), _>(LogError::Closed.into()))
            })
        });
        // After an aborted hold, the commits before it are still on their way.
        self.recorder.drain();
        let logged = self.recorder.wait(self.recorder.last_position());
        self.shut_down(&mut writing);
        logged?;
        closed.or_else(|error| {
            if error.log() == Some(&LogError::Closed) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    /// Stops as a killed process would, with whatever was queued lost.
    pub fn abandon(&self) {
        self.recorder.shut_down();
        let mut writing = self.writing.lock();
        let _no_snapshot = self.snapshotter.lock();
        self.shut_down(&mut writing);
    }

    fn shut_down(&self, writing: &mut Option<Writing>) {
        self.recorder.shut_down();
        self.replica.shut_down();
        self.site.vacate();
        *writing = None;
    }
}

fn last_snapshot_weight(image: &Image) -> u64 {
    image
        .catalog
        .snapshots
        .last()
        .map_or(0, |snapshot| snapshot.weight)
}

/// A refusal of a commit's last record proves nothing if an earlier one had decided it.
pub fn word_failure(error: Error, decided_earlier: bool) -> Error {
    match error.kind() {
        ErrorKind::OutcomeUnknown => error,
        _ if decided_earlier => LogError::OutcomeUnknown(error.to_string()).into(),
        _ => error,
    }
}

impl Blocks for Primary {
    fn block(&self, name: &str, index: u64) -> pagewake_vfs::Result<Option<Block>> {
        Ok(self.replica.block(name, index)?)
    }
}

impl Volume for Primary {
    fn check(&self) -> pagewake_vfs::Result<()> {
        Ok(self.check()?)
    }

    fn admit(&self) -> pagewake_vfs::Result<()> {
        Ok(self.make_room()?)
    }

    fn append(&self, changes: Vec<Change>, commit: bool) -> pagewake_vfs::Result<Ticket> {
        let position = self.replica.change(|image| {
            let files = image.record(changes)?;
            if !files.is_empty() {
                self.push(image, Body::Changes(Changes { files, commit }))?;
                self.schedule_snapshot_if_due(image);
            }
            Ok(image.position)
        })?;
        Ok(Ticket(position.get()))
    }

    fn proceed(&self) {
        self.recorder.proceed();
    }

    fn wait(&self, receipt: Receipt) -> pagewake_vfs::Result<()> {
        let waited = self.recorder.wait(Position::new(receipt.ticket.0));
        Ok(waited.map_err(|error| word_failure(error.into(), receipt.decided_earlier))?)
    }

    fn doubt(&self, error: pagewake_vfs::VfsError) -> pagewake_vfs::VfsError {
        word_failure(error.into(), true).into()
    }
}
