//! Chooses the version that a session's transaction reads, and sends its blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use pagewake_client::protocol::{Began, Begin, MAX_BLOCKS, MAX_SLOTS, Reply, TRUST};
use pagewake_client::{Failure, FailureKind, SlotState};
use pagewake_vfs::{BLOCK_BYTES, Guest, Lock, Ticket, View, Volume, names};

use super::node::{Follows, Node};
use super::state::{Result, Session, Slot, failure};
use super::writing::{BRIEF_PATIENCE, pin, poll, recover, trust};
use crate::api::local::Local;

/// So many changed blocks go along unasked, since the next transaction is likely to read them.
const MAX_SENT_BLOCKS: usize = 32;

impl Session {
    pub fn begin(&mut self, node: &Node, request: &Begin) -> Result<Reply> {
        let index = request.slot;
        self.assign(index, &request.name)?;
        let mut began = Began {
            version: 0,
            size: 0,
            changed: None,
            sent: Vec::new(),
            trust: TRUST,
            is_locked: false,
            grant: None,
        };
        let view = match node {
            Node::Primary(local) => self.choose_on_primary(local, request, &mut began),
            Node::Following(follower) => self.choose_on_follower(&**follower, request),
        };
        let described = view.and_then(|view| self.describe(view, request, &mut began));
        described.inspect_err(|_| self.slots[index].release(Lock::None))?;
        Ok(Reply::Began(began))
    }

    fn assign(&mut self, index: usize, name: &str) -> Result<()> {
        if index >= MAX_SLOTS || names::database(name).map_err(failure)? != name {
            return Err(Failure::unexpected());
        }
        let mut names = self.client.names.lock();
        if index >= names.len() {
            names.resize(index + 1, None);
            self.slots.resize_with(index + 1, Slot::default);
        }
        if names[index].as_deref() != Some(name) {
            names[index] = Some(name.into());
            drop(names);
            self.slots[index] = Slot::default();
        }
        self.slots[index].release(Lock::None);
        Ok(())
    }

    fn choose_on_primary(
        &mut self,
        local: &Local,
        request: &Begin,
        began: &mut Began,
    ) -> Result<Arc<dyn View>> {
        let (primary, index, name) = (&local.open.primary, request.slot, &*request.name);
        primary.begin_reading().map_err(failure)?;
        // A commit has been reported as unknown, and the next read must show what became of it.
        let feed = self.feed(local)?;
        if primary.recorder.overdue().is_some() {
            primary.wait_to_read(feed.last_change(name))?;
        }
        let acquired = request.turn.map(|turn| self.acquire(local, index, turn));
        began.grant = match acquired.transpose() {
            Err(refusal) if refusal.kind == FailureKind::Locked => None,
            acquired => acquired?,
        };
        if began.grant.is_none() {
            recover_if_needed(local, &*feed.newest(), name);
        }
        began.is_locked = request.is_attached && self.lock_shared(local, index)?;
        // Whatever comes after this is announced, and so cannot be missed.
        let newest = feed.newest();
        self.client.board.announce(newest.version());
        let acknowledged = primary.acknowledged();
        let view = match began.grant.is_some() || began.is_locked {
            true => newest,
            false => {
                let seen = acknowledged.0.max(request.after).max(self.pipelined);
                feed.covering(Ticket(seen), acknowledged)
            }
        };
        let needed = feed.last_change(name).min(Ticket(view.version()));
        if began.grant.is_none() && needed.0 > self.pipelined {
            primary.wait_to_read(needed)?;
        }
        began.trust = trust(local);
        Ok(view)
    }

    /// Only locks keep a commit from coming between the reads of two attached databases. As in
    /// SQLite, a database in WAL mode makes no such promise.
    fn lock_shared(&mut self, local: &Local, index: usize) -> Result<bool> {
        let name = self.name(index)?;
        let slot = &mut self.slots[index];
        let guest = (slot.guest).get_or_insert_with(|| Guest::new(&local.open.vfs, &name));
        self.registry
            .has_locking_readers
            .store(true, Ordering::SeqCst);
        poll(Instant::now() + BRIEF_PATIENCE, || guest.lock(Lock::Shared))?;
        let keeps_lock = !guest.is_in_wal_mode().map_err(failure)?;
        if !keeps_lock && !slot.has_turn {
            slot.release(Lock::None);
        }
        Ok(keeps_lock)
    }

    fn choose_on_follower(&self, follower: &dyn Follows, request: &Begin) -> Result<Arc<dyn View>> {
        let is_sibling = |index: &usize| {
            let is_reading = self.client.board.is(*index, SlotState::InTransaction);
            request.is_attached && *index != request.slot && is_reading
        };
        let mut siblings = (0..self.slots.len()).filter(is_sibling);
        if let Some(sibling) = siblings.find_map(|index| self.slots[index].pinned.as_ref()) {
            return Ok(sibling.view().clone());
        }
        let view = follower.view();
        // After a promotion the same pages may hold commits that the log does not.
        match self.registry.node() {
            Some((Node::Following(_), _)) => Ok(view?),
            _ => Err(FailureKind::Gone.saying("the standby has taken over")),
        }
    }

    fn describe(&mut self, view: Arc<dyn View>, request: &Begin, began: &mut Began) -> Result<()> {
        let (slot, version) = (&mut self.slots[request.slot], view.version());
        let pinned = pin(slot.pinned.take(), view, &request.name)?;
        (began.version, began.size) = (version, pinned.size());
        slot.pinned = Some(pinned);
        began.changed = match (request.known, &self.feed) {
            (Some(known), _) if known == version => Some(Vec::new()),
            (Some(known), Some(feed)) => {
                feed.changed_blocks(&request.name, Ticket(known), Ticket(version))
            }
            _ => None,
        };
        let likely = began.changed.as_deref().unwrap_or(&[0]).iter().copied();
        let inside = likely.filter(|block| block * (BLOCK_BYTES as u64) < began.size);
        began.sent = inside.take(MAX_SENT_BLOCKS).collect();
        (began.sent.iter()).try_for_each(|block| self.append(request.slot, *block, 1))
    }

    pub fn read(&mut self, index: usize, first: u64, count: usize) -> Result<Reply> {
        self.append(index, first, count).map(|()| Reply::Blocks)
    }

    fn append(&mut self, index: usize, first: u64, count: usize) -> Result<()> {
        let pinned = self.slots.get(index).and_then(|slot| slot.pinned.as_ref());
        let offset = first.checked_mul(BLOCK_BYTES as u64);
        let (Some(pinned), Some(offset), ..=MAX_BLOCKS) = (pinned, offset, count) else {
            return Err(Failure::unexpected());
        };
        let start = self.payload.len();
        self.payload.resize(start + count * BLOCK_BYTES, 0);
        (pinned.read(&mut self.payload[start..], offset).map(drop)).map_err(failure)
    }
}

/// Clears away what a crash has left, unless this process's own connections may be using it.
fn recover_if_needed(local: &Local, view: &dyn View, name: &str) {
    let has = |file: String| view.stat(&file).is_some();
    if !local.connector.is_in_use() && (has(names::journal(name)) || has(names::wal(name))) {
        let (mut guest, now) = (Guest::new(&local.open.vfs, name), Instant::now());
        if guest.take_turn(now, now).is_ok() {
            recover(local, name);
        }
    }
}
