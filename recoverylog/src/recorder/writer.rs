//! Seals a batch of records into slots, and finds out what became of each append.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::backend::{Appended, Backend};
use crate::buffers;
use crate::chain::Bookmark;
use crate::cipher::Cipher;
use crate::error::{LogError, Result};
use crate::frame::{self, Part, Prepared, SLOT_HEADER_BYTES, SlotHeader};
use crate::ids::{Slot, WriterId};

pub(super) struct Writer {
    pub backend: Arc<dyn Backend>,
    pub id: WriterId,
}

/// Records in their final bytes. A slot is written once, so these can be offered any number of
/// times.
pub(super) struct Batch {
    /// Without their bodies.
    pub records: Vec<Prepared>,
    /// What the log has yet to take.
    slots: VecDeque<(Slot, Bytes)>,
    /// Where the log ends once it has taken all.
    pub tip: Bookmark,
    pub stored_bytes: u64,
    /// An attempt at the first of `slots` has ended without an answer.
    pub may_have_landed: bool,
}

impl Batch {
    pub fn is_logged(&self) -> bool {
        self.slots.is_empty()
    }
}

impl Writer {
    pub fn max_payload_bytes(&self) -> usize {
        let overhead = self.backend.keyring().map_or(0, |_| Cipher::OVERHEAD_BYTES);
        self.backend.max_slot_bytes() - SLOT_HEADER_BYTES - overhead
    }

    /// Chains `records` to `tip`.
    pub fn seal(&self, mut tip: Bookmark, mut records: Vec<Prepared>) -> Result<Batch> {
        let max_bytes: usize = records.iter().map(Prepared::max_stored_bytes).sum();
        let mut whole = buffers::take(SLOT_HEADER_BYTES + max_bytes + Cipher::OVERHEAD_BYTES);
        let are_together = frame::are_compressed_together(&records);
        let compression = (!are_together).then(|| self.backend.compression());
        whole.resize(SLOT_HEADER_BYTES, 0);
        for record in &mut records {
            frame::put_prepared(&mut whole, &mut tip.chain, record, compression).map_err(
                |violation| {
                    let position = record.record.position;
                    LogError::Bug(format!("cannot log position {position}: {violation}"))
                },
            )?;
        }
        if are_together {
            frame::compress_payload(&mut whole, SLOT_HEADER_BYTES);
        }
        let (mut slots, mut stored_bytes) = (VecDeque::new(), 0);
        let keyring = self.backend.keyring();
        let mut add = |part, mut bytes| {
            tip.slot = tip.slot.next();
            let header = SlotHeader {
                part,
                slot: tip.slot,
                store: tip.store,
                writer: self.id,
                is_encrypted: keyring.is_some(),
            };
            if let Some(keyring) = keyring {
                header.encrypt(keyring.cipher(), &mut bytes);
            }
            let bytes = frame::seal_slot(header, bytes);
            tip.slot_checksum = frame::slot_checksum(&bytes);
            stored_bytes += bytes.len() as u64;
            slots.push_back((tip.slot, bytes));
        };
        let (room, payload) = whole.split_at(SLOT_HEADER_BYTES);
        let chunks = payload.chunks(self.max_payload_bytes());
        match chunks.len() - 1 {
            0 => add(Part::Whole, whole),
            last => {
                for (index, chunk) in chunks.enumerate() {
                    let part = match index {
                        0 => Part::First,
                        _ if index == last => Part::Last,
                        _ => Part::Middle,
                    };
                    let mut bytes =
                        Vec::with_capacity(room.len() + chunk.len() + Cipher::OVERHEAD_BYTES);
                    bytes.extend_from_slice(room);
                    bytes.extend_from_slice(chunk);
                    add(part, bytes);
                }
                buffers::give_back(whole);
            }
        }
        Ok(Batch {
            records,
            slots,
            tip,
            stored_bytes,
            may_have_landed: false,
        })
    }

    /// Offers the batch's next slot once. Returns `Taken` if an earlier attempt had filled it.
    ///
    /// This is where a fence is noticed: a slot that holds other bytes means another primary.
    pub fn append_next(&self, batch: &mut Batch) -> Result<Appended> {
        let (slot, bytes) = &batch.slots[0];
        let was_in_doubt = std::mem::replace(&mut batch.may_have_landed, true);
        let appended = self.backend.append(*slot, bytes.clone())?;
        if appended == Appended::Taken {
            // Even a first attempt can meet its own bytes: a client library may send it twice.
            match self.backend.read(*slot, Duration::ZERO) {
                Ok(found) if found.first() == Some(bytes) => {}
                Ok(found) if found.is_empty() => {
                    return Err(LogError::unavailable(format!(
                        "slot {slot} was refused as taken, yet cannot be read"
                    )));
                }
                Ok(_) => return Err(LogError::Fenced),
                Err(LogError::Trimmed { .. }) if !was_in_doubt => return Err(LogError::Fenced),
                Err(error) => return Err(error),
            }
        }
        batch.may_have_landed = false;
        if let Some((_, bytes)) = batch.slots.pop_front()
            && let Ok(unshared) = bytes.try_into_mut()
        {
            buffers::give_back(unshared.into());
        }
        Ok(appended)
    }
}
