//! Beginning a transaction, and reading its blocks.

use pagewake_vfs::{BLOCK_BYTES, Block, available, pieces};

use super::slot::Turn;
use super::state::Session;
use crate::cache::Cache;
use crate::failure::{Failure, FailureKind, Result};
use crate::protocol::{self, Began, Begin, Reply, Request};
use crate::sys::uptime;

/// A miss brings its neighbours while there is room for them, and many more in a scan.
const NEIGHBOURS: u64 = 4;
const SCAN_BLOCKS: u64 = 64;

impl Session {
    /// Whether a transaction could begin without asking the owner.
    pub(crate) fn is_current(&self, index: usize) -> bool {
        let slot = &self.slots[index];
        let (Some(wire), Some(version)) = (&self.wire, slot.version) else {
            return false;
        };
        wire.board.newest() <= version && uptime() < slot.trusted_until && !self.is_attached()
    }

    /// With a `turn` it also tries to become the writer.
    pub(crate) fn begin(&mut self, index: usize, turn: Option<protocol::Turn>) -> Result<()> {
        self.notice_fork();
        self.prefer_owner();
        if self.slots.iter().any(|slot| slot.is_cut_off) {
            return Err(self.gone());
        }
        if !self.slots.iter().any(|slot| slot.is_in_transaction) {
            self.unreported = None;
        }
        // Shown first, so that the owner keeps the version if the clock allows its use.
        self.slots[index].is_in_transaction = true;
        self.show(index);
        // Only the owner has the queue in which a writer waits.
        let begun = match turn.is_none() && self.is_current(index) {
            true => Ok(()),
            false => {
                self.persist(|session| session.ask_to_begin(index, turn, session.is_attached()))
            }
        };
        self.bind();
        if begun.is_err() {
            let slot = &mut self.slots[index];
            (slot.is_in_transaction, slot.is_cut_off) = (false, false);
            self.show(index);
        }
        begun
    }

    /// Reaches the owner, and returns the database's size. Another's lock does not stand in the way.
    pub(crate) fn look(&mut self, index: usize) -> Result<u64> {
        self.notice_fork();
        self.prefer_owner();
        if !self.is_current(index) {
            self.persist(|session| session.ask_to_begin(index, None, false))?;
        }
        self.bind();
        Ok(self.slots[index].size)
    }

    /// Reads the start of the database outside a transaction, if that is in the cache.
    pub(crate) fn peek(&self, index: usize, buffer: &mut [u8], offset: u64) -> usize {
        let slot = &self.slots[index];
        let count = available(slot.size.min(BLOCK_BYTES as u64), offset, buffer.len());
        let first = slot.cache.get(0).filter(|_| count > 0);
        first.map_or(0, |first| {
            buffer[..count].copy_from_slice(&first[offset as usize..][..count]);
            count
        })
    }

    fn ask_to_begin(
        &mut self,
        index: usize,
        turn: Option<protocol::Turn>,
        is_attached: bool,
    ) -> Result<()> {
        self.slots[index].is_cut_off = false;
        self.link.check_open()?;
        if std::mem::take(&mut self.is_in_doubt) {
            return Err(in_doubt());
        }
        if self.slots.iter().any(|slot| slot.is_cut_off) {
            return Err(self.gone());
        }
        let (slot, asked_at) = (&self.slots[index], uptime());
        let request = Request::Begin(Begin {
            slot: index,
            name: slot.name.clone(),
            known: slot.version,
            after: (self.owner()).map_or(0, |owner| self.link.last_pipelined(owner)),
            is_attached,
            turn,
        });
        self.slots[index].trusted_until = Default::default();
        let Reply::Began(began) = self.ask(&request)? else {
            return Err(Failure::unexpected());
        };
        let Began { version, size, .. } = began;
        let slot = &mut self.slots[index];
        match &began.changed {
            Some(changed) => changed.iter().for_each(|block| slot.cache.remove(*block)),
            None => slot.forget_version(),
        }
        slot.is_stale |= size != slot.size || began.changed.is_none_or(|list| !list.is_empty());
        (slot.version, slot.size, slot.is_locked) = (Some(version), size, began.is_locked);
        slot.trusted_until = asked_at + began.trust;
        if let Some(grant) = began.grant {
            slot.turn = Turn::Offered;
            (slot.may_commit, slot.observed) = (grant.may_commit, grant.observed);
        }
        self.take_blocks(index, began.sent);
        Ok(())
    }

    /// Caches the blocks that came with the last reply.
    fn take_blocks(&mut self, index: usize, blocks: impl IntoIterator<Item = u64>) {
        let (Some(wire), cache) = (&self.wire, &mut self.slots[index].cache) else {
            return;
        };
        cache.make_room(self.link.cache_bytes());
        for (block, bytes) in blocks.into_iter().zip(wire.channel.payload().as_chunks().0) {
            cache.insert(block, Block::copy_of(bytes));
        }
    }

    /// A block as of the transaction's version, without its own changes.
    pub(crate) fn block(&mut self, index: usize, block: u64) -> Result<&Block> {
        self.notice_fork();
        if self.slots[index].is_cut_off {
            return Err(self.gone());
        }
        if self.slots[index].cache.get(block).is_none() {
            self.fetch(index, block)?;
        }
        (self.slots[index].cache.get(block)).ok_or_else(Failure::unexpected)
    }

    fn fetch(&mut self, index: usize, block: u64) -> Result<()> {
        let slot = &mut self.slots[index];
        let (first, count) = match block == slot.next_in_scan {
            true => (block, SCAN_BLOCKS),
            false if Cache::is_full(self.link.cache_bytes()) => (block, 1),
            false => (block - block % NEIGHBOURS, NEIGHBOURS),
        };
        let end = (first + count).min(slot.size.div_ceil(BLOCK_BYTES as u64));
        let is_missing = |block: &u64| slot.cache.get(*block).is_none();
        let first = (first..block).find(is_missing).unwrap_or(block);
        let end = (block..end).rfind(is_missing).unwrap_or(block) + 1;
        slot.next_in_scan = end;
        self.ask(&Request::Read {
            slot: index,
            first,
            count: (end - first) as usize,
        })?;
        self.take_blocks(index, first..end);
        Ok(())
    }

    /// Reads as the transaction sees the database. Returns how many bytes lay inside it.
    pub(crate) fn read(&mut self, index: usize, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let count = available(self.slots[index].current_size(), offset, buffer.len());
        for piece in pieces(offset, count) {
            let (slot, part) = (&self.slots[index], &mut buffer[piece.in_buffer]);
            match slot.changes.places.get(&piece.index) {
                Some(place) => {
                    let at = place + piece.in_block.start as u64;
                    slot.changes.bytes.read(part, at)?;
                }
                None if piece.index * BLOCK_BYTES as u64 >= slot.size => part.fill(0),
                None => part.copy_from_slice(&self.block(index, piece.index)?[piece.in_block]),
            }
        }
        Ok(count)
    }
}

pub(super) fn in_doubt() -> Failure {
    FailureKind::OutcomeUnknown.saying(
        "the process that owned the store ended before it had confirmed a commit, which may or may \
         not be in the log: read what it wrote before you repeat it",
    )
}
