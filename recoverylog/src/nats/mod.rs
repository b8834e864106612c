//! The log as a JetStream stream. A slot is a message, and its number is the stream's sequence.
//!
//! The fence is `Nats-Expected-Last-Sequence`, which holds across a purge. Messages are fetched by
//! sequence, so there are no consumers to clean up. Two more streams hold the lease and the
//! snapshots, since a message of theirs would take up a slot.
//!
//! Three things are not taken on trust: that the servers sync ([`sync_check`]), that the leader who
//! answers is current ([`head`]), and that the log still holds what it has acknowledged
//! ([`append`]).

mod adapter;
mod append;
mod connection;
mod dial;
mod head;
mod info;
mod link;
mod objects;
mod progress;
mod settings;
mod stream;
mod streams;
mod sweep;
mod sync_check;
mod sync_reports;
mod upload;
mod url;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

pub use self::connection::Connection;
use self::head::HeadFinder;
pub use self::link::Link;
use self::objects::NatsObjects;
use self::stream::{HEADER_BYTES, Stream, Wanted};
use self::streams::{MAX_SLOT_BYTES, Streams};
use self::sync_check::SyncCheck;
pub use self::url::NatsUrl;
use crate::backend::{Appended, Backend, Backlog, LeaseCell, SnapshotPlace};
use crate::error::Result;
use crate::frame::Compression;
use crate::ids::Slot;
use crate::network::{Tip, with_retries};
use crate::runtime::call;

pub struct NatsLog(Arc<Streams>);

impl NatsLog {
    pub fn open(url: &NatsUrl) -> Result<Self> {
        let (connection, name) = (connect(url)?, &url.name);
        Ok(Self(Arc::new(Streams {
            log: Stream::new(&connection, name, "", "log"),
            lease: Stream::new(&connection, name, "_lease", "lease"),
            head: HeadFinder::default(),
            tip: Tip::new(append::TRUSTED_FOR),
            miscounting_link: Mutex::default(),
            sync: SyncCheck::default(),
            notices: format!("pagewake.{name}.appended"),
            message_bytes: MAX_SLOT_BYTES.into(),
            recent_slot_bytes: MAX_SLOT_BYTES.into(),
            objects: NatsObjects::new(connection, name),
        })))
    }
}

pub fn open_snapshots(url: &NatsUrl) -> Result<SnapshotPlace> {
    Ok(NatsObjects::new(connect(url)?, &url.name).into())
}

fn connect(url: &NatsUrl) -> Result<Connection> {
    call(Connection::open(url.clone()))
}

impl Backend for NatsLog {
    fn max_slot_bytes(&self) -> usize {
        self.0.message_bytes.load(Ordering::Relaxed) - HEADER_BYTES
    }

    fn compression(&self) -> Compression {
        Compression::Small
    }

    fn prepare_to_write(&self, _holder: &str) -> Result<Option<Slot>> {
        let streams = self.0.clone();
        call(async move { with_retries(|| streams.prepare()).await })?;
        Ok(None)
    }

    fn audit(&self) -> Result<()> {
        let streams = self.0.clone();
        call(async move { streams.audit().await })
    }

    fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended> {
        let streams = self.0.clone();
        call(async move { streams.append(slot, bytes).await })
    }

    fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>> {
        let streams = self.0.clone();
        call(async move { streams.read(from, wait).await })
    }

    fn read_backlog(&self, from: Slot) -> Result<Backlog> {
        let streams = self.0.clone();
        call(async move { with_retries(|| streams.read_backlog(from)).await })
    }

    fn trim(&self, below: Slot) -> Result<()> {
        let streams = self.0.clone();
        call(async move { with_retries(|| streams.trim(below)).await })
    }

    fn stored_bytes(&self) -> Result<u64> {
        let streams = self.0.clone();
        let info = call(async move { with_retries(|| streams.log.info()).await })?;
        Ok(info.map_or(0, |info| info.state.bytes))
    }

    fn lease(&self) -> Option<&dyn LeaseCell> {
        Some(self)
    }

    fn snapshot_place(&self) -> Result<SnapshotPlace> {
        Ok(self.0.objects.clone().into())
    }
}

impl LeaseCell for NatsLog {
    fn get(&self) -> Result<Option<Bytes>> {
        let lease = self.0.lease.clone();
        call(async move { lease.get(Wanted::LastOf(&lease.subject)).await })
    }

    fn put(&self, value: Bytes) -> Result<()> {
        let lease = self.0.lease.clone();
        call(async move { lease.publish(&lease.subject, value).await.map(drop) })
    }
}
