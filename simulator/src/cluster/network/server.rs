//! What the server holds, and what it knows about its clients for the checks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::memory::InMemory;
use pagewake_recoverylog::{Appended, LogError, Result, Slot};

/// Fewer than a follower can fall behind by, so that it also needs several reads.
const SLOTS_PER_READ: usize = 16;

/// A read that waits for a slot.
pub type Waiter = Box<dyn Fn(Result<Vec<Bytes>>) + Send>;

/// The record of one process's requests.
#[derive(Clone, Copy, Default)]
pub struct Account {
    /// It is taking over without waiting for the lease.
    pub is_forcing: bool,
    /// Its successor did that.
    pub was_forced_out: bool,
    /// The uptime at which it sent the last append or renewal that took effect.
    pub last_sign: Duration,
}

#[derive(Default)]
pub struct Server {
    slots: VecDeque<Bytes>,
    trimmed: u64,
    pub stored_bytes: u64,
    /// Until this true time, the log takes nothing beyond this many bytes.
    pub quota: (Duration, u64),
    pub lease: Option<Bytes>,
    /// Renewals that are still on their way, long after their senders gave up.
    pub stray_renewals: Vec<Bytes>,
    pub objects: Arc<InMemory>,
    waiters: Vec<(Slot, Waiter)>,
    pub accounts: Vec<Account>,
    /// The account that made the last append.
    pub writer: Option<usize>,
    pub takeovers: u64,
}

impl Server {
    pub fn head(&self) -> Slot {
        Slot(self.trimmed + self.slots.len() as u64)
    }

    pub fn first(&self) -> Slot {
        Slot(self.trimmed + 1)
    }

    pub fn append(
        &mut self,
        account: usize,
        slot: Slot,
        bytes: &Bytes,
        now: Duration,
    ) -> Result<Appended> {
        if slot <= self.head() {
            return Ok(Appended::Taken);
        }
        assert_eq!(slot, self.head().next(), "an append would leave a gap");
        if now < self.quota.0 && self.stored_bytes + bytes.len() as u64 > self.quota.1 {
            return Err(LogError::Full("a simulated quota".into()));
        }
        if let Some(old) = self.writer.replace(account).filter(|old| *old != account) {
            self.accounts[old].was_forced_out = self.accounts[account].is_forcing;
            self.takeovers += 1;
        }
        self.stored_bytes += bytes.len() as u64;
        self.slots.push_back(bytes.clone());
        for (from, answer) in std::mem::take(&mut self.waiters) {
            answer(self.read(from));
        }
        Ok(Appended::Written)
    }

    pub fn note_sign(&mut self, account: usize, sent_at: Duration) {
        let last = &mut self.accounts[account].last_sign;
        *last = sent_at.max(*last);
    }

    pub fn read(&self, from: Slot) -> Result<Vec<Bytes>> {
        let skipped = from.0.checked_sub(self.first().0);
        let skipped = skipped.ok_or(LogError::Trimmed { wanted: from })? as usize;
        let slots = self.slots.iter().skip(skipped).take(SLOTS_PER_READ);
        Ok(slots.cloned().collect())
    }

    pub fn answer_at_next_append(&mut self, from: Slot, waiter: Waiter) {
        self.waiters.push((from, waiter));
    }

    pub fn trim(&mut self, below: Slot) {
        while self.first() < below
            && let Some(bytes) = self.slots.pop_front()
        {
            self.stored_bytes -= bytes.len() as u64;
            self.trimmed += 1;
        }
    }
}
