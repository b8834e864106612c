//! A session's wire: making it, using it, and losing it.

use std::io::ErrorKind;
use std::sync::Arc;

use super::slot::{Slot, Turn};
use crate::board::SlotState;
use crate::failure::{Failure, FailureKind, Result};
use crate::link::Link;
use crate::process::FORKED;
use crate::protocol::{MAX_SLOTS, Reply, Request};
use crate::socket;
use crate::wire::{Pipelined, Wire};

/// How many owners may end under one call before it fails.
const MAX_RECONNECTS: usize = 8;

pub(super) const FAILED: &str = "an earlier call of this transaction has failed";

/// Dropping it keeps its wire and its caches for the next connection.
pub struct Session {
    pub(crate) link: Arc<Link>,
    pub(super) wire: Option<Wire>,
    /// The identity of the store, which a later owner must share.
    store: Option<String>,
    pub(crate) slots: Vec<Slot>,
    /// Why the last wire was lost.
    pub(super) loss: &'static str,
    pub(crate) has_super_journal: bool,
    /// Writers may build on commits that the log lacks. SQLite reports their errors even if those
    /// commits are then lost, so this is only for a caller that confirms each error.
    pub(crate) groups_commits: bool,
    /// Commits do not wait for the log.
    pub(crate) is_pipelining: bool,
    pub(crate) last_commit: Option<Pipelined>,
    /// Pipelined commits may have been lost with an owner, and nobody has been told.
    pub(super) is_in_doubt: bool,
    /// A failure in a call whose result SQLite ignores.
    pub(crate) unreported: Option<Failure>,
}

impl Session {
    /// It connects when it is first used.
    pub fn new(link: &Arc<Link>) -> Self {
        let (wire, slots) = link.take().unzip();
        let slots = slots.and_then(|slots| slots.downcast::<Vec<Slot>>().ok());
        Self {
            link: link.clone(),
            wire,
            store: None,
            slots: slots.map_or_else(Vec::new, |slots| *slots),
            loss: FAILED,
            has_super_journal: false,
            groups_commits: link.settings.is_supervised,
            is_pipelining: false,
            last_commit: None,
            is_in_doubt: false,
            unreported: None,
        }
    }

    /// The owner's identity, if it is connected.
    pub(crate) fn owner(&self) -> Option<u64> {
        self.wire.as_ref().map(|wire| wire.welcome.owner)
    }

    /// Takes a slot for a database, if possible the one that has its blocks.
    pub(crate) fn open(&mut self, name: &str) -> Result<usize> {
        let find = |wanted: &dyn Fn(&Slot) -> bool| {
            (self.slots.iter()).position(|slot| !slot.is_open && wanted(slot))
        };
        let index = match find(&|slot| slot.name == name) {
            Some(index) => index,
            None if self.slots.len() < MAX_SLOTS => {
                self.slots.push(Slot::default());
                self.slots.len() - 1
            }
            None => find(&|_| true).ok_or_else(Failure::unexpected)?,
        };
        let slot = &mut self.slots[index];
        if slot.name != name {
            slot.forget_version();
            slot.name = name.into();
        }
        slot.is_open = true;
        self.show(index);
        Ok(index)
    }

    pub(crate) fn close(&mut self, index: usize) {
        (self.slots[index].is_open, self.slots[index].wal) = (false, None);
        self.end(index);
    }

    pub(crate) fn is_attached(&self) -> bool {
        self.slots.iter().filter(|slot| slot.is_open).count() > 1
    }

    /// Puts a slot's state on the board.
    pub(super) fn show(&mut self, index: usize) {
        self.notice_fork();
        let state = match &self.slots[index] {
            slot if slot.is_in_transaction => SlotState::InTransaction,
            slot if slot.is_open => SlotState::Open,
            _ => SlotState::Closed,
        };
        if let Some(wire) = &self.wire {
            wire.board.set(index, state);
        }
    }

    pub(crate) fn notice_fork(&mut self) {
        if (self.wire.as_ref()).is_some_and(|wire| wire.channel.is_inherited()) {
            self.last_commit = None;
            self.lose(FORKED);
        }
    }

    /// Between transactions, leaves a private reader for the store's owner, which is never behind.
    pub(super) fn prefer_owner(&mut self) {
        if self.wire.as_ref().is_some_and(|wire| wire.is_stand_in)
            && !self.slots.iter().any(|slot| slot.is_in_transaction)
            && socket::connect(self.link.directory()).is_ok()
        {
            self.lose(FAILED);
        }
    }

    /// Runs `work`, and runs it again with the next owner if this one has ended.
    pub(super) fn persist<T>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        self.notice_fork();
        for _ in 0..MAX_RECONNECTS {
            self.connect()?;
            match work(self) {
                Err(failure) if failure.kind == FailureKind::Gone && self.wire.is_none() => {}
                outcome => return outcome,
            }
        }
        Err(self.gone())
    }

    fn connect(&mut self) -> Result<()> {
        if self.wire.is_some() {
            return Ok(());
        }
        let wire = self.link.connect(self.store.is_none())?;
        let store = &wire.welcome.store;
        if self.store.is_some() && self.store != *store {
            return Err(FailureKind::Closed.saying(format_args!(
                "{} now holds another store than this connection opened: connect again",
                self.link.directory().display()
            )));
        }
        self.wire = Some(wire);
        (0..self.slots.len()).for_each(|index| self.show(index));
        Ok(())
    }

    /// From now on the session stays with the store that it has reached.
    pub(super) fn bind(&mut self) {
        if let (None, Some(wire)) = (&self.store, &self.wire) {
            self.store = wire.welcome.store.clone();
        }
    }

    pub(crate) fn lose(&mut self, why: &'static str) {
        (self.wire, self.loss) = (None, why);
        let last = self.last_commit.take();
        self.is_in_doubt |= last.is_some_and(|last| !last.is_acknowledged());
        for slot in &mut self.slots {
            slot.forget_version();
            slot.is_cut_off = slot.is_in_transaction;
            (slot.turn, slot.is_locked) = (Turn::None, false);
        }
    }

    pub(crate) fn gone(&self) -> Failure {
        FailureKind::Gone.saying(format_args!(
            "{}. Nothing was changed: roll back and try again",
            self.loss
        ))
    }

    pub(super) fn send(&mut self, request: &Request, payload: &[u8]) -> Result<()> {
        self.notice_fork();
        let Some(wire) = &mut self.wire else {
            return Err(self.gone());
        };
        let sent = wire.channel.send(request, payload);
        sent.map_err(|cause| self.fail(cause.kind()))
    }

    pub(super) fn receive(&mut self, is_patient: bool) -> Result<Reply> {
        let Some(Wire { channel, .. }) = &mut self.wire else {
            return Err(self.gone());
        };
        let reply = match is_patient {
            true => channel.receive_patiently(),
            false => channel.receive(),
        };
        match reply.map_err(|cause| self.fail(cause.kind()))? {
            Reply::Failed(failure) => Err(failure),
            reply => Ok(reply),
        }
    }

    pub(super) fn ask(&mut self, request: &Request) -> Result<Reply> {
        self.send(request, &[])?;
        if let Some(wire) = &mut self.wire {
            wire.channel.expect_soon(&mut wire.answer_spin);
        }
        self.receive(false)
    }

    fn fail(&mut self, cause: ErrorKind) -> Failure {
        if cause == ErrorKind::WouldBlock {
            self.lose("the process that owns the store does not answer");
            return FailureKind::Unavailable.saying(self.loss);
        }
        self.lose("the process that owned the store ended during the transaction");
        self.gone()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.notice_fork();
        if let Some(wire) = self.wire.take() {
            self.link
                .keep((wire, Box::new(std::mem::take(&mut self.slots))));
        }
    }
}
