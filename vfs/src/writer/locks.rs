//! File locks and the WAL index of one database. Other processes take their locks through the
//! one that owns the store, so both are plain memory.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use crate::error::{Result, VfsError};
use crate::traits::{Lock, Region, ShmLock};

const SHM_SLOTS: usize = 8;
pub const WAL_WRITE_SLOT: usize = 0;
pub const WAL_READ_SLOTS: Range<usize> = 3..SHM_SLOTS;

#[derive(Default)]
pub struct Locks {
    readers: usize,
    /// Not set by a connection that is rolling back a hot journal: others must see it as hot too.
    pub reserved: bool,
    /// A writer has, or waits for, the exclusive lock. No new reader gets in.
    blocks_readers: bool,
    /// A writer in another process has the next turn.
    pub is_promised: bool,
    /// A connection of this process was refused for that reason, and is likely to try again.
    pub is_wanted_here: bool,
    shm_users: usize,
    regions: Vec<Region>,
    slot_readers: [usize; SHM_SLOTS],
    slot_taken: [bool; SHM_SLOTS],
}

/// What one connection holds.
#[derive(Default)]
pub struct Held {
    pub level: Lock,
    reserved: bool,
    uses_shm: bool,
    slots: [ShmLock; SHM_SLOTS],
}

impl Held {
    pub fn is_reading_wal(&self) -> bool {
        self.slots[WAL_READ_SLOTS].contains(&ShmLock::Shared)
    }

    pub fn is_writing_wal(&self) -> bool {
        self.slots[WAL_WRITE_SLOT] == ShmLock::Exclusive
    }
}

impl Locks {
    pub fn is_exclusive(&self) -> bool {
        self.blocks_readers && self.readers == 1
    }

    /// Takes a lock for a connection of this process. One that `starts_writing` waits its turn.
    pub fn take_here(
        &mut self,
        starts_writing: bool,
        take: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let taken = match starts_writing && self.is_promised {
            true => Err(VfsError::Busy),
            false => take(self),
        };
        match taken {
            Ok(()) => self.is_wanted_here &= !starts_writing,
            Err(_) => self.is_wanted_here |= self.is_promised,
        }
        taken
    }

    pub fn first_region(&self) -> Option<&Region> {
        self.regions.first()
    }

    pub fn lock(&mut self, held: &mut Held, wanted: Lock) -> Result<()> {
        match wanted {
            _ if wanted <= held.level => return Ok(()),
            _ if self.blocks_readers && held.level < Lock::Pending => return Err(VfsError::Busy),
            Lock::None | Lock::Shared => self.readers += 1,
            _ if self.reserved && !held.reserved => return Err(VfsError::Busy),
            Lock::Reserved => (self.reserved, held.reserved) = (true, true),
            Lock::Pending | Lock::Exclusive if self.readers > 1 => {
                if held.reserved {
                    (self.blocks_readers, held.level) = (true, Lock::Pending);
                }
                return Err(VfsError::Busy);
            }
            Lock::Pending | Lock::Exclusive => self.blocks_readers = true,
        }
        held.level = wanted;
        Ok(())
    }

    /// Goes down to `Shared` or `None`.
    pub fn unlock(&mut self, held: &mut Held, level: Lock) {
        if level >= held.level {
            return;
        }
        self.blocks_readers &= held.level < Lock::Pending;
        self.reserved &= !std::mem::take(&mut held.reserved);
        self.readers -= usize::from(level == Lock::None);
        held.level = level;
    }

    pub fn map(
        &mut self,
        held: &mut Held,
        index: usize,
        bytes: usize,
        extend: bool,
    ) -> Option<Region> {
        self.shm_users += usize::from(!std::mem::replace(&mut held.uses_shm, true));
        while extend && self.regions.len() <= index {
            self.regions
                .push((0..bytes.div_ceil(8)).map(|_| AtomicU64::new(0)).collect());
        }
        self.regions.get(index).cloned()
    }

    pub fn unmap(&mut self, held: &mut Held) {
        self.release_slots(held, 0..SHM_SLOTS);
        self.shm_users -= usize::from(std::mem::take(&mut held.uses_shm));
        // The next user rebuilds the index from the WAL, as after a crash.
        if self.shm_users == 0 {
            self.regions.clear();
        }
    }

    pub fn lock_slots(
        &mut self,
        held: &mut Held,
        slots: Range<usize>,
        lock: ShmLock,
    ) -> Result<()> {
        let conflicts = |slot: usize| {
            let other_readers =
                self.slot_readers[slot] - usize::from(held.slots[slot] == ShmLock::Shared);
            let other_writer = self.slot_taken[slot] && held.slots[slot] != ShmLock::Exclusive;
            other_writer || (lock == ShmLock::Exclusive && other_readers > 0)
        };
        if lock != ShmLock::Unlock && slots.clone().any(conflicts) {
            return Err(VfsError::Busy);
        }
        self.release_slots(held, slots.clone());
        for slot in slots {
            held.slots[slot] = lock;
            self.slot_readers[slot] += usize::from(lock == ShmLock::Shared);
            self.slot_taken[slot] |= lock == ShmLock::Exclusive;
        }
        Ok(())
    }

    fn release_slots(&mut self, held: &mut Held, slots: Range<usize>) {
        for slot in slots {
            match std::mem::replace(&mut held.slots[slot], ShmLock::Unlock) {
                ShmLock::Shared => self.slot_readers[slot] -= 1,
                ShmLock::Exclusive => self.slot_taken[slot] = false,
                ShmLock::Unlock => {}
            }
        }
    }
}
