//! The primary's side of the lease: renewing it, and knowing when it has lapsed.
//!
//! A standby takes over only after it has seen no sign of life for a whole lease. So for most of that
//! time after a sign was sent, nobody else can have committed, and reads are current. A renewal
//! counts only if it ends within that term, since a standby may have given up by then. After a lapse
//! only a successful append restores the lease, because an append fails if another primary has taken
//! over.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use pagewake_proto::record::Body;
use pagewake_proto::{Changes, Lease};
use pagewake_recoverylog::scheduler::now;
use pagewake_recoverylog::{LeaseCell, LogError, frame, runtime};
use prost::Message;

use super::state::Primary;
use crate::error::{Error, ErrorKind, Result};

const RENEWALS_PER_LEASE: u32 = 4;
/// How soon a primary that is appending hears that it should step down, however long its lease.
const STEP_DOWN_POLL: Duration = Duration::from_millis(500);
const AUDIT_INTERVAL: Duration = Duration::from_secs(5);

pub fn read_lease(cell: &dyn LeaseCell) -> Result<Lease, LogError> {
    Ok(Lease::decode(cell.get()?.unwrap_or_default()).unwrap_or_default())
}

impl Primary {
    /// Steps down if it `should_ask` and the lease names a later primary. Otherwise it renews
    /// the lease, if that `is_due`.
    fn renew(&self, lease: Lease, is_due: bool, should_ask: bool) -> Result<()> {
        let (Some(cell), Some(term)) = (self.context.log.lease(), &self.lease) else {
            return Ok(());
        };
        if !self.has_lease() && self.recorder.unacknowledged_bytes() == 0 {
            self.log(Body::Changes(Changes::default()))?;
            self.recorder.proceed();
        }
        if should_ask && read_lease(cell)?.epoch > lease.epoch {
            self.stop(LogError::Fenced);
        } else if is_due {
            let sent_at = self.context.uptime();
            cell.put(lease.encode_to_vec().into())?;
            if self.has_lease() {
                term.extend_from(sent_at);
            }
        }
        Ok(())
    }

    /// An idle primary makes no append that could fail. The lease cannot be relied on to tell it of a
    /// takeover, since a successor may never write it, and a renewal may overwrite what it wrote.
    fn look_for_successor(&self) {
        let tip = self.recorder.durable();
        let is_fenced = match self.context.log.read(tip.slot.next(), Duration::ZERO) {
            Ok(slots) => (slots.into_iter().take(1).flat_map(frame::decode_slot))
                .any(|(header, _)| header.writer != tip.chain.writer),
            Err(LogError::Trimmed { .. }) => self.recorder.durable().slot == tip.slot,
            Err(error) => return tracing::debug!(%error, "cannot look for a successor"),
        };
        if is_fenced {
            self.stop(LogError::Fenced);
        }
    }

    /// For a read that has met damage. A successor deletes the snapshots that a partial page
    /// directory fetches from, and then the store is sound, and this primary is fenced.
    pub fn fenced_instead(&self) -> Option<Error> {
        self.lease.as_ref()?;
        self.look_for_successor();
        (self.check().err()).filter(|error| error.kind() == ErrorKind::Fenced)
    }

    /// What to report for a read that has failed with `fault`.
    pub fn explain(&self, fault: Error) -> Error {
        match fault.is_damage() {
            true => self.fenced_instead().unwrap_or(fault),
            false => fault,
        }
    }

    /// Suspends writes while the log's settings could lose them.
    fn audit(&self) {
        let fault = match self.context.log.audit() {
            Ok(()) => None,
            Err(LogError::Refused(cause)) => Some(Error::unavailable(format!(
                "writes are suspended until the log is safe again: {cause}"
            ))),
            Err(damage @ LogError::Damaged { .. }) => return self.stop(damage),
            Err(error) => return tracing::debug!(%error, "cannot check the log's settings"),
        };
        let is_suspended = fault.is_some();
        *self.suspension.lock() = fault.clone();
        if self.is_suspended.swap(is_suspended, Ordering::Relaxed) != is_suspended {
            match fault {
                Some(fault) => tracing::error!("{fault}"),
                None => tracing::warn!("the log is safe again, and writes go on"),
            }
            // The log may be about to lose records, or may have lost some meanwhile.
            self.spawn(Self::snapshot_or_warn);
        }
    }
}

/// Starts the tasks that look after a network log.
pub(super) fn keep(primary: &Arc<Primary>) {
    if let Some(term) = (primary.lease.as_ref()).filter(|_| primary.context.config.tuning.timers) {
        let weak = Arc::downgrade(primary);
        runtime::spawn(keep_renewing(weak.clone(), term.duration));
        runtime::spawn(keep_auditing(weak, term.duration));
    }
}

fn running(primary: &Weak<Primary>) -> Option<Arc<Primary>> {
    primary.upgrade().filter(|found| found.check().is_ok())
}

/// `None` once the primary has stopped.
async fn blocking<T: Send + 'static>(
    primary: &Weak<Primary>,
    work: impl FnOnce(&Primary) -> T + Send + 'static,
) -> Option<T> {
    let primary = running(primary)?;
    let work = move || primary.stop_on_panic(|| work(&primary));
    runtime::blocking(work).await?
}

/// A primary that writes nothing is audited only once in a lease, if that is longer.
async fn keep_auditing(primary: Weak<Primary>, lease: Duration) -> Option<()> {
    let mut audited = (now(), running(&primary)?.recorder.last_position());
    loop {
        runtime::sleep(AUDIT_INTERVAL).await;
        let found = running(&primary)?;
        let position = found.recorder.last_position();
        let is_idle = position == audited.1 && !found.is_suspended.load(Ordering::Relaxed);
        drop(found);
        if !is_idle || now() - audited.0 >= lease {
            audited = (now(), position);
            blocking(&primary, Primary::audit).await?;
        }
    }
}

async fn keep_renewing(primary: Weak<Primary>, duration: Duration) -> Option<()> {
    let period = duration / RENEWALS_PER_LEASE;
    let head = primary.upgrade()?.recorder.durable().chain;
    let mut lease = Lease {
        epoch: head.epoch.get(),
        writer: head.writer.0,
        renewals: 0,
    };
    let (mut position, mut renewed_at) = (head.position, None::<Duration>);
    let (mut pause, mut has_just_looked) = (Duration::ZERO, true);
    loop {
        runtime::sleep(pause).await;
        let start = now();
        let is_due = renewed_at.is_none_or(|at| start >= at + period);
        let acknowledged = running(&primary)?.recorder.acknowledged();
        let is_idle = std::mem::replace(&mut position, acknowledged) == acknowledged;
        if is_due || !is_idle {
            // A renewal that failed may have been seen, so the next must differ from it.
            lease.renewals += 1;
            // A value from before the first renewal may be left from an older log of the same name.
            let may_be_asked = renewed_at.is_some();
            // On S3 a look takes two requests, so it goes with every other renewal.
            let should_look = is_idle && !has_just_looked;
            has_just_looked = should_look;
            let renew = move |found: &Primary| {
                // After a lapse there may be a successor, whose renewals this one must not overwrite.
                let should_ask = may_be_asked && (!is_idle || !found.has_lease());
                let renewed = found.renew(lease, is_due, should_ask);
                if should_look {
                    found.spawn(Primary::look_for_successor);
                }
                renewed
            };
            match blocking(&primary, renew).await? {
                Ok(()) if is_due => renewed_at = Some(start),
                Ok(()) => {}
                Err(error) => tracing::debug!(%error, "cannot renew the lease"),
            }
        }
        let until_due = renewed_at.and_then(|at| (at + period).checked_sub(start));
        pause = match until_due.unwrap_or(period) {
            step if step <= STEP_DOWN_POLL => step.saturating_sub(now() - start),
            _ => runtime::until_tick(STEP_DOWN_POLL),
        };
    }
}
