//! Puts one batch of records into the log, and settles what became of each append.

use std::sync::Arc;
use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};
use bytes::Bytes;

use crate::frame::{self, Part, Prepared, SLOT_HEADER_BYTES, SlotHeader};
use crate::planted::{self, Fault};
use crate::{Appended, Backend, Bookmark, Environment, LogError, Result, Slot, WriterId, buffers};

pub(crate) struct Writer {
    pub backend: Arc<dyn Backend>,
    pub environment: Arc<dyn Environment>,
    pub id: WriterId,
    /// How long one append may be tried.
    pub timeout: Duration,
}

impl Writer {
    pub fn max_payload_bytes(&self) -> usize {
        self.backend.max_slot_bytes() - SLOT_HEADER_BYTES
    }

    /// Appends `records` after `tip`. Returns the new tip and the bytes appended.
    pub fn write(&self, mut tip: Bookmark, records: &mut [Prepared]) -> Result<(Bookmark, u64)> {
        let most_bytes: usize = records.iter().map(Prepared::most_stored_bytes).sum();
        let mut slot = buffers::take(SLOT_HEADER_BYTES + most_bytes);
        slot.resize(SLOT_HEADER_BYTES, 0);
        for record in records {
            frame::put_prepared(&mut slot, &mut tip.chain, record).map_err(|violation| {
                LogError::Io(format!(
                    "cannot log position {}: {violation}",
                    record.record.position
                ))
            })?;
        }
        let mut appended_bytes = 0;
        let mut append = |part, bytes| {
            tip.slot = tip.slot.next();
            let header = SlotHeader {
                part,
                slot: tip.slot,
                store: tip.store,
                writer: self.id,
            };
            let bytes = frame::seal_slot(header, bytes);
            tip.slot_checksum = frame::slot_checksum(&bytes);
            appended_bytes += bytes.len() as u64;
            let appended = self.append(tip.slot, &bytes);
            if let Ok(unshared) = bytes.try_into_mut() {
                buffers::give_back(unshared.into());
            }
            appended
        };
        let (room, payload) = slot.split_at(SLOT_HEADER_BYTES);
        let chunks = payload.chunks(self.max_payload_bytes());
        match chunks.len() - 1 {
            0 => append(Part::Whole, slot)?,
            last => {
                for (index, chunk) in chunks.enumerate() {
                    let part = match index {
                        0 => Part::First,
                        _ if index == last => Part::Last,
                        _ => Part::Middle,
                    };
                    append(part, [room, chunk].concat())?;
                }
                buffers::give_back(slot);
            }
        }
        Ok((tip, appended_bytes))
    }

    fn append(&self, slot: Slot, bytes: &Bytes) -> Result<()> {
        let deadline = self.environment.uptime().saturating_add(self.timeout);
        let environment = self.environment.clone();
        let mut may_have_landed = false;
        let attempt = || {
            match self.backend.append(slot, bytes.clone()) {
                Ok(Appended::Written) => return Ok(()),
                Ok(Appended::Taken) if planted::is(Fault::SkipFence) => return Ok(()),
                Ok(Appended::Taken) => {}
                Err(error) => {
                    may_have_landed = true;
                    return Err(error);
                }
            }
            // Even a first attempt can meet its own bytes: a client library may send it twice.
            match self.backend.read(slot, Duration::ZERO) {
                Ok(found) if found.first() == Some(bytes) => Ok(()),
                Ok(found) if found.is_empty() => Err(LogError::Unavailable(format!(
                    "slot {slot} was refused as taken, yet cannot be read"
                ))),
                Ok(_) => Err(LogError::Fenced),
                Err(LogError::Trimmed { .. }) if !may_have_landed => Err(LogError::Fenced),
                Err(error) => Err(error),
            }
        };
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(10))
            .with_max_delay(Duration::from_millis(500))
            .without_max_times();
        attempt
            .retry(pauses)
            .sleep(move |pause| environment.sleep(pause))
            .when(|error| {
                matches!(error, LogError::Unavailable(_)) && self.environment.uptime() < deadline
            })
            .notify(|error, _| tracing::debug!(%slot, %error, "trying an append again"))
            .call()
            .map_err(|error| match error {
                LogError::Fenced => error,
                LogError::Trimmed { .. } => LogError::OutcomeUnknown(
                    "another primary has taken over this store and trimmed the log".into(),
                ),
                _ => LogError::OutcomeUnknown(error.to_string()),
            })
    }
}
