//! A session's turns to write, and its commits.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pagewake_client::protocol::{Grant, Part, Reply, TRUST, Turn};
use pagewake_client::{Failure, FailureKind};
use pagewake_vfs::{BLOCK_BYTES, Committed, Guest, Lock, Ticket, VfsError, Volume};

use super::state::{Result, Session, Slot, failure};
use crate::api::local::Local;

/// How long one request waits for a lock at most. SQLite's busy handler decides on more.
const MAX_PATIENCE: Duration = Duration::from_secs(1);
pub const BRIEF_PATIENCE: Duration = Duration::from_millis(10);
/// For a commit that SQLite has not prepared with an exclusive lock, and cannot repeat.
const COMMIT_PATIENCE: Duration = Duration::from_secs(5);
const LOCK_POLL: Duration = Duration::from_micros(100);
/// As SQLite's own automatic checkpoint.
const CHECKPOINT_FRAMES: u32 = 1000;
/// The log counts as stalled after three times its last delay, within these bounds.
const STALL: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];
const MAX_DATABASE_BYTES: u64 = 1 << 44;

/// Repeats `attempt` while it finds a lock taken by one of this process's own connections.
pub fn poll(deadline: Instant, mut attempt: impl FnMut() -> Result<(), VfsError>) -> Result<()> {
    loop {
        match attempt() {
            Err(VfsError::Busy) if Instant::now() < deadline => std::thread::sleep(LOCK_POLL),
            outcome => return outcome.map_err(failure),
        }
    }
}

/// Has SQLite roll back a journal, or move a WAL into its database, as it does after a crash.
pub fn recover(local: &Local, name: &str) {
    let read = (local.connector.connect_briefly(name)).and_then(|sqlite| read_header(&sqlite));
    if let Err(error) = read {
        tracing::debug!(%error, "cannot recover {name}");
    }
}

fn read_header(sqlite: &rusqlite::Connection) -> crate::error::Result<()> {
    Ok(sqlite.query_row("PRAGMA schema_version", [], |_| Ok(()))?)
}

/// How a write transaction is to lock its database.
struct Locking<'a> {
    local: &'a Local,
    name: &'a str,
    is_client_in_wal_mode: bool,
    /// Nobody reads under a lock, so the exclusive lock costs nothing, and saves a request.
    excludes_early: bool,
    /// What the session held before.
    floor: Lock,
}

impl Locking<'_> {
    fn attempt(
        &self,
        guest: &mut Guest,
        keeper: &mut Option<rusqlite::Connection>,
    ) -> Result<(), VfsError> {
        guest.lock(Lock::Shared)?;
        let is_in_wal_mode = guest.is_in_wal_mode()?;
        if is_in_wal_mode && self.is_client_in_wal_mode && self.local.connector.is_in_use() {
            if keeper.is_none() || guest.wal_frames().is_none() {
                let sqlite = self.local.connector.connect_briefly(self.name)?;
                read_header(&sqlite).map_err(|error| match error.kind() {
                    crate::error::ErrorKind::Busy => VfsError::Busy,
                    _ => error.into(),
                })?;
                *keeper = Some(sqlite);
            }
            return guest.lock_wal();
        }
        for is_recovered in [false, true] {
            guest.lock(Lock::Reserved)?;
            if keeper.is_none() && !guest.needs_recovery() {
                break;
            } else if is_recovered {
                return Err(VfsError::Busy);
            }
            guest.step_aside(|| {
                *keeper = None;
                recover(self.local, self.name);
            })?;
        }
        // A reserved lock does not keep out a writer that uses the WAL.
        match guest.is_in_wal_mode()? || self.excludes_early {
            true => guest.lock(Lock::Exclusive),
            false => Ok(()),
        }
    }
}

impl Session {
    /// Takes the turn and the write lock, or fails as locked.
    pub fn acquire(&mut self, local: &Local, index: usize, turn: Turn) -> Result<Grant> {
        self.check_may_write()?;
        let (primary, name) = (&local.open.primary, self.name(index)?);
        primary.begin_writing().map_err(failure)?;
        self.wait_out_stall(local)?;
        let has_locking_readers = self.registry.has_locking_readers.load(Ordering::SeqCst);
        let feed = self.feed(local)?;
        let slot = self.slot(index)?;
        if slot.has_turn {
            return Err(Failure::unexpected());
        }
        let guest = (slot.guest).get_or_insert_with(|| Guest::new(&local.open.vfs, &name));
        let locking = Locking {
            local,
            name: &name,
            is_client_in_wal_mode: turn.is_in_wal_mode,
            excludes_early: !has_locking_readers && !local.connector.is_in_use(),
            floor: guest.level(),
        };
        let now = Instant::now();
        let deadline = now + turn.patience.min(MAX_PATIENCE);
        let since = now.checked_sub(turn.waited).unwrap_or(now);
        let mut take = || {
            guest.take_turn(since, deadline).map_err(failure)?;
            poll(deadline, || {
                let locked = locking.attempt(guest, &mut slot.keeper);
                locked.inspect_err(|_| guest.unlock(locking.floor))
            })?;
            guest.seal_commits().map_err(failure)?;
            let observed = feed.last_change(&name);
            if !turn.may_read_ahead {
                primary.wait_to_read(observed)?;
            }
            Ok(Grant {
                may_commit: guest.may_commit(),
                observed: observed.0,
            })
        };
        let taken = take();
        (slot.has_turn, slot.next_block, slot.failure) = (true, 0, None);
        taken.inspect_err(|_| slot.release(locking.floor))
    }

    /// A statement that fails waits for the commits that it has read, and SQLite would ignore a
    /// timeout there. So such a client builds on unacknowledged commits only while the log moves.
    fn wait_out_stall(&self, local: &Local) -> Result<()> {
        let primary = &local.open.primary;
        let usual = Duration::from_micros(self.registry.commit_micros.load(Ordering::Relaxed));
        let is_stalled = || primary.recorder.stalled_for() > (usual * 3).clamp(STALL[0], STALL[1]);
        if !self.client.settings.is_supervised && is_stalled() {
            primary.wait_to_read(Ticket(primary.recorder.last_position().get()))?;
        }
        Ok(())
    }

    pub fn reserve(&mut self, local: &Local, index: usize, turn: Turn) -> Result<Reply> {
        let (feed, name) = (self.feed(local)?, self.name(index)?);
        let slot = self.slot(index)?;
        let floor = slot.guest.as_ref().map_or(Lock::None, Guest::level);
        let version = Ticket(slot.version().ok_or_else(Failure::locked)?);
        if feed.last_change(&name) > version {
            return Err(Failure::locked());
        }
        let grant = self.acquire(local, index, turn)?;
        if grant.observed > version.0 {
            self.slot(index)?.release(floor);
            return Err(Failure::locked());
        }
        Ok(Reply::Granted(grant))
    }

    pub fn exclude(&mut self, index: usize) -> Result<Reply> {
        self.slot(index)?.exclude(BRIEF_PATIENCE)?;
        Ok(Reply::Done)
    }

    /// An early part of a commit.
    pub fn write(&mut self, part: &Part, bytes: &[u8]) -> Result<()> {
        let slot = self.slot(part.slot)?;
        if slot.failure.is_none() {
            slot.failure = slot.write(part, bytes, false).err();
        }
        Ok(())
    }

    pub fn commit(
        &mut self,
        local: &Local,
        (parts, bytes): (&[Part], &[u8]),
        waits: bool,
    ) -> Result<Reply> {
        let sealed = self.seal(local, parts, bytes);
        let (feed, primary) = (self.feed(local)?, &local.open.primary);
        for part in parts.iter().filter(|_| sealed.is_ok()) {
            self.slot(part.slot)?.checkpoint_if_due();
        }
        // With the turn held, no other commit has changed these databases since.
        let view = feed.newest();
        for part in parts {
            let (name, slot) = (self.name(part.slot)?, self.slot(part.slot)?);
            slot.pinned = pin(slot.pinned.take(), view.clone(), &name).ok();
            slot.release(Lock::None);
        }
        let receipt = sealed?;
        if waits {
            let start = Instant::now();
            primary.wait_for_commit(receipt)?;
            let micros = start.elapsed().as_micros() as u64;
            self.registry.commit_micros.store(micros, Ordering::Relaxed);
        } else {
            self.pipelined = receipt.ticket.0;
            primary.recorder.proceed();
        }
        Ok(Reply::Committed {
            position: receipt.ticket.0,
            version: view.version(),
            trust: trust(local),
        })
    }

    fn seal(
        &mut self,
        local: &Local,
        parts: &[Part],
        mut bytes: &[u8],
    ) -> Result<pagewake_vfs::Receipt> {
        for part in parts {
            let slot = self.slot(part.slot)?;
            slot.failure.take().map_or(Ok(()), Err)?;
            let own = bytes.split_off(..part.blocks.len() * BLOCK_BYTES);
            slot.write(part, own.ok_or_else(Failure::unexpected)?, true)?;
        }
        let slots = self.slots.iter_mut().enumerate();
        let committing = slots.filter(|(index, _)| parts.iter().any(|part| part.slot == *index));
        let mut guests: Vec<_> = committing
            .filter_map(|(_, slot)| slot.guest.as_mut())
            .collect();
        Guest::commit(&local.open.vfs, &mut guests).map_err(failure)
    }
}

/// For how long a client may take it that this is still the primary.
pub fn trust(local: &Local) -> Duration {
    match local.open.primary.keeps_lease_for(TRUST) {
        true => TRUST,
        false => Duration::ZERO,
    }
}

pub fn pin(
    earlier: Option<Committed>,
    view: std::sync::Arc<dyn pagewake_vfs::View>,
    name: &str,
) -> Result<Committed> {
    let pinned = match earlier {
        Some(earlier) => earlier.in_view(view),
        None => Committed::new(view, name),
    };
    pinned.map_err(failure)
}

impl Slot {
    /// Gives up the turn, and goes down to `level`.
    pub fn release(&mut self, level: Lock) {
        self.has_turn = false;
        match &mut self.guest {
            Some(guest) if level > Lock::None => guest.release(level),
            _ => self.guest = None,
        }
    }

    fn exclude(&mut self, patience: Duration) -> Result<&mut Guest> {
        let guest = self.guest.as_mut().filter(|_| self.has_turn);
        let guest = guest.ok_or_else(Failure::unexpected)?;
        if !guest.may_commit() {
            poll(Instant::now() + patience, || guest.lock(Lock::Exclusive))?;
        }
        Ok(guest)
    }

    fn write(&mut self, part: &Part, bytes: &[u8], is_last: bool) -> Result<()> {
        let Part { blocks, size, .. } = part;
        let is_inside =
            |block: &u64| (self.next_block..size.div_ceil(BLOCK_BYTES as u64)).contains(block);
        if *size > MAX_DATABASE_BYTES
            || bytes.len() != blocks.len() * BLOCK_BYTES
            || !(blocks.is_sorted_by(|left, right| left < right) && blocks.iter().all(is_inside))
        {
            return Err(Failure::unexpected());
        }
        self.next_block = blocks.last().map_or(self.next_block, |last| last + 1);
        let written = (self.exclude(COMMIT_PATIENCE))
            .and_then(|guest| guest.write(blocks, bytes, *size, is_last).map_err(failure));
        // SQLite could not repeat the commit from here.
        written.map_err(|failure| match failure.kind {
            FailureKind::Locked => FailureKind::Busy.saying(failure),
            _ => failure,
        })
    }

    fn checkpoint_if_due(&mut self) {
        if let (Some(guest), Some(keeper)) = (&mut self.guest, &self.keeper)
            && guest.wal_frames() >= Some(CHECKPOINT_FRAMES)
        {
            guest.unlock(Lock::Shared);
            // A reader may stand in the way, and the next commit tries again.
            let _ = keeper.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
        }
    }
}
