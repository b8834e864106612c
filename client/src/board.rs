//! The page of memory that one session shares with the owner.
//!
//! Both can write all of it. A client that writes nonsense there misleads only itself.

use std::fs::File;
use std::io::Result;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;

use crate::protocol::{MAX_SLOTS, Tenure};
use crate::sys::SharedPage;

const NEWEST: usize = 0;
const ACKNOWLEDGED: usize = 1;
const LAST_USE: usize = 2;
const WRITER: usize = 3;
const LOCK: [usize; 2] = [4, 5];
const HAS_TENURE: usize = 6;
const FIRST_SLOT: usize = 8;

/// What the client is doing with one database.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum SlotState {
    Closed,
    Open,
    InTransaction,
}

pub struct Board(SharedPage);

impl Board {
    pub(crate) fn new() -> Result<(Self, OwnedFd)> {
        SharedPage::new().map(|(page, file)| (Self(page), file))
    }

    pub(crate) fn map(file: &File) -> Result<Self> {
        SharedPage::map(file).map(Self)
    }

    /// A version before this one may be out of date.
    pub fn newest(&self) -> u64 {
        self.0.words()[NEWEST].load(SeqCst)
    }

    pub fn announce(&self, version: u64) {
        self.0.words()[NEWEST].fetch_max(version, SeqCst);
    }

    /// Puts every version out of date.
    pub fn close(&self) {
        self.announce(u64::MAX);
    }

    pub fn is_closed(&self) -> bool {
        self.newest() == u64::MAX
    }

    /// The log holds at least this much of what this owner has sealed.
    pub fn acknowledged(&self) -> u64 {
        self.0.words()[ACKNOWLEDGED].load(SeqCst)
    }

    pub fn acknowledge(&self, position: u64) {
        self.0.words()[ACKNOWLEDGED].fetch_max(position, SeqCst);
    }

    /// Known from when the owner is the primary.
    pub(crate) fn tenure(&self) -> Option<Tenure> {
        let load = |word: usize| self.0.words()[word].load(SeqCst);
        (load(HAS_TENURE) != 0).then(|| Tenure {
            writer: load(WRITER),
            lock: LOCK.map(load),
        })
    }

    pub fn set_tenure(&self, tenure: Tenure) {
        for (word, value) in LOCK.into_iter().zip(tenure.lock) {
            self.0.words()[word].store(value, SeqCst);
        }
        self.0.words()[WRITER].store(tenure.writer, SeqCst);
        self.0.words()[HAS_TENURE].store(1, SeqCst);
    }

    /// Grows whenever a database is opened or closed, or a transaction begins or ends.
    pub fn uses(&self) -> u64 {
        self.0.words()[LAST_USE].load(SeqCst)
    }

    pub(crate) fn set(&self, slot: usize, state: SlotState) {
        self.0.words()[FIRST_SLOT + slot].store(state as u64, SeqCst);
        self.0.words()[LAST_USE].fetch_add(1, SeqCst);
    }

    pub fn is(&self, slot: usize, at_least: SlotState) -> bool {
        self.0.words()[FIRST_SLOT + slot].load(SeqCst) >= at_least as u64
    }

    pub fn has_any(&self, at_least: SlotState) -> bool {
        (0..MAX_SLOTS).any(|slot| self.is(slot, at_least))
    }
}
