//! The log and the lease, as requests to the simulated server.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use pagewake_recoverylog::{
    Appended, Backend, Backlog, Environment, LeaseCell, Result, Slot, SnapshotPlace,
};

use super::client::Client;
use super::link::{Channel, LinkFault, Trouble};

impl Backend for Client {
    fn max_slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    fn prepare_to_write(&self, _: &str) -> Result<Option<Slot>> {
        self.call(Channel::Append, |_| None)
    }

    fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended> {
        let (account, sent_at) = (self.account, self.process.uptime());
        let timeline = self.process.timeline.clone();
        timeline.note(&bytes);
        self.call(Channel::Append, move |server| {
            let appended = server.append(account, slot, &bytes, timeline.now())?;
            if appended == Appended::Written {
                server.note_sign(account, sent_at);
            }
            Ok(appended)
        })?
    }

    fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>> {
        let timeline = self.process.timeline.clone();
        let reply = self.send(Channel::Read, move |server, reply| {
            if wait.is_zero() || from <= server.head() {
                return reply.send(server.read(from));
            }
            let (filled, unfilled) = (Arc::downgrade(reply), reply.clone());
            let answer = move |slots| {
                if let Some(reply) = filled.upgrade() {
                    reply.send(slots);
                }
            };
            server.answer_at_next_append(from, Box::new(answer));
            timeline.after(wait, move || unfilled.send(Ok(Vec::new())));
        });
        self.receive(&reply, wait)?
    }

    fn read_backlog(&self, from: Slot) -> Result<Backlog> {
        self.call(Channel::Read, move |server| {
            let (slots, head) = (server.read(from)?, Some(server.head()));
            Ok(Backlog { slots, head })
        })?
    }

    fn trim(&self, below: Slot) -> Result<()> {
        self.call(Channel::Append, move |server| server.trim(below))
    }

    fn stored_bytes(&self) -> Result<u64> {
        self.call(Channel::Read, |server| server.stored_bytes)
    }

    fn lease(&self) -> Option<&dyn LeaseCell> {
        Some(self)
    }

    fn snapshot_place(&self) -> Result<SnapshotPlace> {
        Ok(SnapshotPlace {
            objects: Arc::new(self.clone()),
            directory: None,
        })
    }
}

impl LeaseCell for Client {
    fn get(&self) -> Result<Option<Bytes>> {
        self.call(Channel::Lease, |server| server.lease.clone())
    }

    /// A late renewal does most harm if it lands right behind another, which nobody has seen yet.
    fn put(&self, value: Bytes) -> Result<()> {
        let (account, sent_at) = (self.account, self.process.uptime());
        let (now, mut rng) = (self.process.timeline.now(), self.process.timeline.random());
        let is_late =
            |fault: LinkFault| matches!(fault.trouble, Trouble::LateRequests | Trouble::Cut);
        if self.link.fault(Channel::Lease, now).is_some_and(is_late) && rng.bool() {
            self.server.lock().stray_renewals.push(value);
            return self.receive(&self.send(Channel::Lease, |_, _| {}), Duration::ZERO);
        }
        let is_overwritten = rng.u8(..4) == 0;
        self.call(Channel::Lease, move |server| {
            let stray = server.stray_renewals.pop_if(|_| is_overwritten);
            server.lease = stray.or_else(|| Some(value.clone()));
            server.note_sign(account, sent_at);
        })
    }
}
