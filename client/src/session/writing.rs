//! The turn to write, a transaction's changes, and its end.

use std::time::Duration;

use pagewake_vfs::{BLOCK_BYTES, Block, pieces};

use super::reading::in_doubt;
use super::slot::Turn;
use super::state::{FAILED, Session};
use crate::failure::{Failure, FailureKind, Result};
use crate::protocol::{self, Call, MAX_BLOCKS, Part, Reply, Request};
use crate::sys::uptime;

impl Session {
    /// Makes the transaction the writer, or fails as locked.
    pub(crate) fn reserve(&mut self, index: usize, turn: protocol::Turn) -> Result<()> {
        self.notice_fork();
        if self.slots[index].turn == Turn::None {
            let asked = match self.slots[index].is_cut_off {
                true => Err(self.gone()),
                false => self.ask(&Request::Reserve { slot: index, turn }),
            };
            let grant = match asked {
                Ok(Reply::Granted(grant)) => grant,
                Ok(_) => return Err(Failure::unexpected()),
                // SQLite starts over by itself, if the transaction has only just begun.
                Err(failure) if failure.kind == FailureKind::Gone => return Err(Failure::locked()),
                Err(failure) => return Err(failure),
            };
            let slot = &mut self.slots[index];
            (slot.may_commit, slot.observed) = (grant.may_commit, grant.observed);
        }
        self.slots[index].turn = Turn::Held;
        Ok(())
    }

    /// Waits for readers that hold locks, or fails as locked.
    pub(crate) fn exclude(&mut self, index: usize) -> Result<()> {
        if !self.slots[index].may_commit {
            self.ask(&Request::Exclude { slot: index })?;
            self.slots[index].may_commit = true;
        }
        Ok(())
    }

    pub(crate) fn write(&mut self, index: usize, bytes: &[u8], offset: u64) -> Result<()> {
        for piece in pieces(offset, bytes.len()) {
            let changes = &self.slots[index].changes;
            let known = changes.places.get(&piece.index).copied();
            let place = known.unwrap_or(changes.bytes.size());
            if known.is_none() && piece.in_block.len() < BLOCK_BYTES {
                let mut old = [0; BLOCK_BYTES];
                self.read(index, &mut old, piece.index * BLOCK_BYTES as u64)?;
                (self.slots[index].changes.bytes).write(&old, place, self.link.directory())?;
            }
            let changes = &mut self.slots[index].changes;
            let at = place + piece.in_block.start as u64;
            (changes.bytes).write(&bytes[piece.in_buffer], at, self.link.directory())?;
            changes.places.insert(piece.index, place);
        }
        let slot = &mut self.slots[index];
        slot.changes.size = Some(slot.current_size().max(offset + bytes.len() as u64));
        Ok(())
    }

    pub(crate) fn truncate(&mut self, index: usize, size: u64) {
        let changes = &mut self.slots[index].changes;
        changes.places.split_off(&size.div_ceil(BLOCK_BYTES as u64));
        changes.size = Some(size);
    }

    /// Commits these databases together. It returns once the log holds them, unless pipelining.
    pub(crate) fn commit(&mut self, indexes: &[usize]) -> Result<()> {
        let asked_at = uptime();
        let sent = self.send_changes(indexes);
        if let (Ok(()), Some(wire)) = (&sent, &mut self.wire) {
            wire.channel.expect_soon(&mut wire.commit_spin);
        }
        let outcome = sent.and_then(|()| match self.receive(false) {
            Ok(Reply::Committed {
                position,
                version,
                trust,
            }) => Ok((position, version, trust)),
            Err(failure) if self.wire.is_some() => Err(failure),
            _ => Err(in_doubt()),
        });
        let Ok((position, version, trust)) = outcome else {
            indexes.iter().for_each(|index| self.abandon(*index));
            return outcome.map(drop);
        };
        for index in indexes {
            self.adopt_changes(*index, version);
            let slot = &mut self.slots[*index];
            (slot.trusted_until, slot.observed) = (asked_at + trust, 0);
            (slot.turn, slot.is_locked) = (Turn::None, false);
        }
        self.last_commit = self.wire.as_ref().map(|wire| wire.pipelined(position));
        if let Some(commit) = self.last_commit.as_ref().filter(|_| self.is_pipelining) {
            self.link.note_pipelined(commit.clone());
        }
        Ok(())
    }

    /// Gives up a transaction after a failure. The next one finds out what has become of it.
    pub(crate) fn abandon(&mut self, index: usize) {
        self.slots[index].observed = 0;
        let _ = self.release(index, false);
        self.slots[index].forget_version();
        self.slots[index].is_cut_off = self.slots[index].is_in_transaction;
        if self.wire.is_some() {
            self.loss = FAILED;
        }
    }

    fn send_changes(&mut self, indexes: &[usize]) -> Result<()> {
        self.notice_fork();
        if self.slots.iter().any(|slot| slot.is_cut_off) {
            return Err(self.gone());
        }
        let (mut parts, mut payload) = (Vec::new(), Vec::new());
        let count = |index: &usize| self.slots[*index].changes.places.len();
        // The last frame of a WAL commits, so a lone database keeps its last blocks for the commit.
        let has_room = indexes.len() == 1 || indexes.iter().map(count).sum::<usize>() <= MAX_BLOCKS;
        for &index in indexes {
            let slot = &self.slots[index];
            let size = slot.current_size();
            let places = Vec::from_iter(slot.changes.places.clone());
            let mut runs = Vec::from_iter(places.chunks(MAX_BLOCKS));
            let last = runs.pop_if(|_| has_room).unwrap_or_default();
            let part = |run: &[(u64, u64)]| Part {
                slot: index,
                blocks: run.iter().map(|(block, _)| *block).collect(),
                size,
            };
            for run in runs {
                let mut bytes = Vec::new();
                self.gather(index, run, &mut bytes)?;
                self.send(&Request::Write(part(run)), &bytes)?;
            }
            self.gather(index, last, &mut payload)?;
            parts.push(part(last));
        }
        let request = Request::Commit {
            parts,
            waits: !self.is_pipelining,
        };
        self.send(&request, &payload)
    }

    fn gather(&self, index: usize, run: &[(u64, u64)], bytes: &mut Vec<u8>) -> Result<()> {
        let start = bytes.len();
        bytes.resize(start + run.len() * BLOCK_BYTES, 0);
        for ((_, place), block) in run.iter().zip(bytes[start..].chunks_mut(BLOCK_BYTES)) {
            self.slots[index].changes.bytes.read(block, *place)?;
        }
        Ok(())
    }

    /// Moves the cache on to the version that the commit has made.
    fn adopt_changes(&mut self, index: usize, version: u64) {
        let slot = &mut self.slots[index];
        let size = slot.current_size();
        if size < slot.size {
            slot.cache.retain(|block| block < size / BLOCK_BYTES as u64);
        }
        slot.cache.make_room(self.link.cache_bytes());
        let (is_small, mut bytes) = (slot.changes.places.len() <= MAX_BLOCKS, [0; BLOCK_BYTES]);
        for (block, place) in &slot.changes.places {
            match is_small && slot.changes.bytes.read(&mut bytes, *place).is_ok() {
                true => slot.cache.insert(*block, Block::copy_of(&bytes)),
                false => slot.cache.remove(*block),
            }
        }
        (slot.version, slot.size) = (Some(version), size);
        slot.clear_changes();
    }

    /// Gives up the turn and any changes, and waits for the commits that the transaction built on.
    /// If its caller cannot report a failure, it `must_succeed`, and waits through any outage.
    pub(crate) fn release(&mut self, index: usize, must_succeed: bool) -> Result<()> {
        let slot = &mut self.slots[index];
        slot.is_stale |= slot.changes.size.is_some() || slot.is_prepared;
        slot.clear_changes();
        if std::mem::take(&mut slot.turn) != Turn::None {
            let goes_on = slot.is_locked;
            // If this fails, the locks have gone with the wire.
            let _ = self.send(
                &Request::Release {
                    slot: index,
                    goes_on,
                },
                &[],
            );
        }
        // Whoever pipelines a commit that changed nothing waits for every earlier one instead.
        if self.is_pipelining {
            self.slots[index].observed = 0;
        }
        let confirmed = loop {
            match self.confirm(index) {
                Err(failure) if must_succeed && self.wire.is_some() && is_outage(&failure) => {
                    std::thread::sleep(Duration::from_millis(100));
                }
                confirmed => break confirmed,
            }
        };
        confirmed.inspect_err(|_| self.abandon(index))
    }

    /// Waits for the log to hold the commits that the transaction has read.
    fn confirm(&mut self, index: usize) -> Result<()> {
        let observed = self.slots[index].observed;
        let acknowledged = self.wire.as_ref().map(|wire| wire.board.acknowledged());
        if self.slots[index].is_cut_off && observed > 0 {
            return Err(self.gone());
        }
        if observed > acknowledged.unwrap_or(0) {
            self.ask(&Request::Call(Call::Confirm(observed)))?;
        }
        self.slots[index].observed = 0;
        Ok(())
    }

    pub(crate) fn confirm_all(&mut self) -> Result<()> {
        (0..self.slots.len()).try_for_each(|index| self.confirm(index))
    }

    /// As [`Self::release`], in a call whose failure SQLite would ignore.
    pub(crate) fn release_quietly(&mut self, index: usize) {
        let must_succeed = !self.link.settings.is_supervised;
        if let Err(failure) = self.release(index, must_succeed) {
            self.unreported = Some(failure);
        }
    }

    /// Ends the transaction.
    pub(crate) fn end(&mut self, index: usize) {
        let slot = &self.slots[index];
        if slot.turn != Turn::None || slot.observed > 0 || slot.changes.size.is_some() {
            self.release_quietly(index);
        }
        if std::mem::take(&mut self.slots[index].is_locked) {
            let goes_on = false;
            let _ = self.send(
                &Request::Release {
                    slot: index,
                    goes_on,
                },
                &[],
            );
        }
        let slot = &mut self.slots[index];
        (slot.is_in_transaction, slot.is_cut_off) = (false, false);
        self.show(index);
    }
}

fn is_outage(failure: &Failure) -> bool {
    matches!(failure.kind, FailureKind::Unavailable | FailureKind::Full)
}
