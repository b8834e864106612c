//! Reads records back, checking every slot and the chain.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pagewake_proto::Record;
use pagewake_proto::record::Body;

use crate::backend::Backend;
use crate::chain::Bookmark;
use crate::error::{KeyFault, LogError, Result, Violation};
use crate::frame::{self, Part, SlotError, SlotHeader};
use crate::ids::Slot;

pub struct Played {
    pub record: Record,
    /// What the record takes up in the log, or its share of records that are compressed together.
    pub stored_bytes: usize,
    /// Set if the record ends its slot, so that a later player can resume after it.
    pub bookmark: Option<Bookmark>,
}

/// After [`LogError::Unavailable`] a player can go on. After any other error it must be dropped.
#[derive(Clone)]
pub struct Player {
    backend: Arc<dyn Backend>,
    tip: Bookmark,
    /// The bookmark's own slot has yet to be read again and compared.
    unproven: bool,
    fetched: VecDeque<Bytes>,
    /// The records of the current slot that have not been played.
    payload: Bytes,
    /// What those take up in the log.
    stored_bytes: usize,
    /// The parts so far of a large record.
    unfinished: Option<Vec<u8>>,
    must_hand_off: bool,
    /// Where the backlog ends, once that is known.
    goal: Option<Slot>,
}

#[derive(Clone, Copy)]
enum Reach {
    Follow { wait: Duration },
    Backlog,
}

impl Player {
    /// A player of the records after `bookmark`.
    pub fn new(backend: Arc<dyn Backend>, bookmark: Bookmark) -> Self {
        Self {
            backend,
            tip: bookmark,
            unproven: !bookmark.is_start(),
            fetched: VecDeque::new(),
            payload: Bytes::new(),
            stored_bytes: 0,
            unfinished: None,
            must_hand_off: false,
            goal: None,
        }
    }

    /// Where the player stands. Once it has reached the head, a recorder can take over from here.
    pub fn tip(&self) -> Bookmark {
        self.tip
    }

    /// The next record, or `None` at the head, where it first waits up to `wait`.
    pub fn play(&mut self, wait: Duration) -> Result<Option<Played>> {
        self.next(Reach::Follow { wait })
    }

    /// The next record, or `None` once all are played that the log held at the first such call.
    /// A busy writer can always be a record ahead, so [`Self::play`] may never end.
    pub fn play_backlog(&mut self) -> Result<Option<Played>> {
        self.next(Reach::Backlog)
    }

    /// Extends the backlog by whatever the log has gained.
    pub fn renew_backlog(&mut self) {
        self.goal = None;
    }

    /// The next records, as far as they have been fetched and are sound. They stay unplayed.
    pub fn upcoming(&self) -> impl Iterator<Item = Record> + use<> {
        let mut copy = self.clone();
        (copy.goal, copy.unproven) = (Some(Slot(0)), false);
        std::iter::from_fn(move || Some(copy.play_backlog().ok()??.record))
    }

    fn fetch(&mut self, from: Slot, reach: Reach) -> Result<()> {
        let slots = match reach {
            Reach::Follow { wait } => self.backend.read(from, wait)?,
            Reach::Backlog if self.goal.is_some_and(|goal| goal < from) => Vec::new(),
            Reach::Backlog => {
                let end = || self.backend.backlog_end().filter(|end| *end >= from);
                self.goal = self.goal.or_else(end);
                let backlog = self.backend.read_backlog(from)?;
                self.goal = self.goal.or(backlog.head);
                backlog.slots
            }
        };
        self.fetched = slots.into();
        Ok(())
    }

    fn next(&mut self, reach: Reach) -> Result<Option<Played>> {
        while self.payload.is_empty() {
            if self.unproven {
                self.prove_bookmark(reach)?;
            }
            if self.fetched.is_empty() {
                self.fetch(self.tip.slot.next(), reach)?;
            }
            let Some(bytes) = self.fetched.front().cloned() else {
                return Ok(None);
            };
            // The slot stays if its key is out of reach for now.
            self.enter_slot(bytes)?;
            self.fetched.pop_front();
        }
        let before = self.payload.len();
        let mut chain = self.tip.chain;
        let record = frame::take_record(&mut self.payload, &mut chain)
            .map_err(|violation| self.broken(self.tip.slot, violation))?;
        let is_handoff = matches!(record.body, Some(Body::Handoff(_)));
        if std::mem::take(&mut self.must_hand_off) && !is_handoff {
            return Err(self.broken(self.tip.slot, Violation::StrayPart));
        }
        self.tip.chain = chain;
        let stored_bytes = self.stored_bytes * (before - self.payload.len()) / before;
        self.stored_bytes -= stored_bytes;
        Ok(Some(Played {
            record,
            stored_bytes,
            bookmark: self.payload.is_empty().then_some(self.tip),
        }))
    }

    /// Fails with [`LogError::Diverged`] unless the log holds the bookmark that this started from.
    pub fn prove(&mut self) -> Result<()> {
        match self.unproven {
            true => self.prove_bookmark(Reach::Backlog),
            false => Ok(()),
        }
    }

    fn prove_bookmark(&mut self, reach: Reach) -> Result<()> {
        match self.compare_bookmark(reach) {
            // The next record's checksum continues from the bookmark's, and so proves it as well.
            Err(damage) if damage.is_corruption() => {
                self.fetch(self.tip.slot.next(), reach)?;
                if self.fetched.is_empty() {
                    return Err(damage);
                }
            }
            compared => compared?,
        }
        self.unproven = false;
        Ok(())
    }

    fn compare_bookmark(&mut self, reach: Reach) -> Result<()> {
        let position = self.tip.chain.position;
        self.fetch(self.tip.slot, reach)?;
        let bytes = self
            .fetched
            .pop_front()
            .ok_or(LogError::Diverged { position })?;
        let checksum = frame::slot_checksum(&bytes);
        self.decode(self.tip.slot, bytes)?;
        if checksum != self.tip.slot_checksum {
            return Err(LogError::Diverged { position });
        }
        Ok(())
    }

    fn enter_slot(&mut self, bytes: Bytes) -> Result<()> {
        let slot = self.tip.slot.next();
        let checksum = frame::slot_checksum(&bytes);
        let (header, payload) = self.decode(slot, bytes)?;
        match (header.part, self.unfinished.take()) {
            (Part::Whole, voided) => {
                self.must_hand_off |= voided.is_some();
                self.enter_payload(slot, payload)?;
            }
            (Part::First, voided) => {
                self.must_hand_off |= voided.is_some();
                self.unfinished = Some(payload.into());
            }
            (Part::Middle, Some(mut parts)) => {
                parts.extend_from_slice(&payload);
                self.unfinished = Some(parts);
            }
            (Part::Last, Some(mut parts)) => {
                parts.extend_from_slice(&payload);
                self.enter_payload(slot, parts.into())?;
            }
            (Part::Middle | Part::Last, None) => {
                return Err(self.broken(slot, Violation::StrayPart));
            }
        }
        self.tip.store = header.store;
        self.tip.slot = slot;
        self.tip.slot_checksum = checksum;
        Ok(())
    }

    fn enter_payload(&mut self, slot: Slot, payload: Bytes) -> Result<()> {
        self.stored_bytes = payload.len();
        self.payload = frame::expand_payload(payload).map_err(|why| self.broken(slot, why))?;
        Ok(())
    }

    fn decode(&self, slot: Slot, bytes: Bytes) -> Result<(SlotHeader, Bytes)> {
        let (header, payload) = frame::decode_slot(bytes).map_err(|error| match error {
            SlotError::Newer(found) => LogError::NewerFormat {
                what: "the log".into(),
                found,
            },
            SlotError::Invalid(violation) => self.broken(slot, violation),
        })?;
        if !self.tip.is_start() && header.store != self.tip.store {
            return Err(LogError::Foreign {
                expected: self.tip.store,
                found: header.store,
            });
        }
        if header.slot != slot {
            return Err(self.broken(slot, Violation::Misplaced(header.slot)));
        }
        Ok((header, self.decrypt(&header, payload)?))
    }

    fn decrypt(&self, header: &SlotHeader, payload: Bytes) -> Result<Bytes> {
        let broken = |violation| self.broken(header.slot, violation);
        match (self.backend.keyring(), header.is_encrypted) {
            (None, false) => Ok(payload),
            (None, true) => Err(KeyFault::Missing.into()),
            (Some(keyring), true) => {
                (header.decrypt(keyring.unlock(header.store)?, &payload)).map_err(broken)
            }
            (Some(keyring), false) if keyring.store() == Some(header.store) => {
                Err(broken(Violation::NotAuthentic))
            }
            (Some(_), false) => Err(KeyFault::NotEncrypted.into()),
        }
    }

    fn broken(&self, slot: Slot, violation: Violation) -> LogError {
        LogError::Broken {
            position: self.tip.chain.position.next(),
            slot,
            violation,
        }
    }
}
