//! A log together with a user's key. The recorder encrypts its slots, and the player decrypts them.
//!
//! Each slot's header says whether it is encrypted and which store it belongs to, so reading any
//! slot shows a missing, wrong or needless key. The functions here are for a log whose first slot
//! cannot be read.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::backend::{Appended, Backend, Backlog, LeaseCell, SnapshotPlace};
use crate::error::{KeyFault, LogError, Result};
use crate::frame::{self, Compression, SlotHeader};
use crate::ids::Slot;
use crate::keyring::{self, DataKey, Keyring};

struct Encrypted {
    log: Arc<dyn Backend>,
    keyring: Keyring,
}

/// Makes no request. If `log` turns out to be empty, its store gets `data_key`.
pub fn with_key(
    log: Arc<dyn Backend>,
    user_key: &[u8; 32],
    data_key: DataKey,
) -> Result<Arc<dyn Backend>> {
    let keyring = Keyring::new(user_key, log.snapshot_place()?.objects, data_key);
    Ok(Arc::new(Encrypted { log, keyring }))
}

/// Unwraps the data key of a log that is known to hold a store, if it was given a key.
pub fn unlock(log: &dyn Backend) -> Result<()> {
    let Some(keyring) = log.keyring().filter(|keyring| keyring.store().is_none()) else {
        return Ok(());
    };
    match keyring.candidates()?[..] {
        [only] if keyring.unlock(only).is_ok() => Ok(()),
        _ => check_key(log),
    }
}

/// Fails if the key, or the lack of one, does not fit a log that is known to hold a store. This
/// takes many requests.
pub fn check_key(log: &dyn Backend) -> Result<()> {
    match (any_header(log)?, log.keyring()) {
        (Some(header), None) if header.is_encrypted => Err(KeyFault::Missing.into()),
        (Some(_), None) => Ok(()),
        (Some(header), Some(keyring)) if header.is_encrypted => {
            keyring.unlock(header.store).map(drop)
        }
        (Some(_), Some(_)) => Err(KeyFault::NotEncrypted.into()),
        // Only snapshots are left.
        (None, None) => match keyring::fetch_all(&log.snapshot_place()?.objects)?[..] {
            [] => Ok(()),
            _ => Err(KeyFault::Missing.into()),
        },
        (None, Some(keyring)) => {
            let attempts = keyring.candidates()?.into_iter();
            let attempts = attempts.map(|store| keyring.unlock(store).map(drop));
            attempts.reduce(Result::or).unwrap_or(Ok(()))
        }
    }
}

/// The header of some sound slot, found by bisection between the trimmed and the unfilled ones.
fn any_header(log: &dyn Backend) -> Result<Option<SlotHeader>> {
    const MAX_SLOT: u64 = 1 << 56;
    let (mut unreadable, mut unfilled) = (0, MAX_SLOT);
    while unreadable + 1 < unfilled {
        let slot = (unreadable * 2 + 1).min(u64::midpoint(unreadable, unfilled));
        match log.read_backlog(Slot(slot)) {
            Ok(Backlog { slots, .. }) if slots.is_empty() => unfilled = slot,
            Ok(Backlog { slots, .. }) => {
                match slots.into_iter().flat_map(frame::decode_slot).next() {
                    Some((header, _)) => return Ok(Some(header)),
                    None => unreadable = slot,
                }
            }
            Err(LogError::Trimmed { .. } | LogError::Damaged { .. }) => unreadable = slot,
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

impl Backend for Encrypted {
    fn keyring(&self) -> Option<&Keyring> {
        Some(&self.keyring)
    }

    delegate::delegate! {
        to self.log {
            fn max_slot_bytes(&self) -> usize;
            fn compression(&self) -> Compression;
            fn prepare_to_write(&self, holder: &str) -> Result<Option<Slot>>;
            fn audit(&self) -> Result<()>;
            fn release(&self);
            fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended>;
            fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>>;
            fn read_backlog(&self, from: Slot) -> Result<Backlog>;
            fn backlog_end(&self) -> Option<Slot>;
            fn trim(&self, below: Slot) -> Result<()>;
            fn stored_bytes(&self) -> Result<u64>;
            fn lease(&self) -> Option<&dyn LeaseCell>;
            fn default_lease(&self) -> Duration;
            fn snapshot_place(&self) -> Result<SnapshotPlace>;
        }
    }
}
