//! The log as a JetStream stream. A slot is a message, and its number is the stream's sequence.
//!
//! The fence is `Nats-Expected-Last-Sequence`, which holds across a purge. Messages are fetched by
//! sequence, so there are no consumers to clean up. Two more streams hold the lease and the
//! snapshots, since a message of theirs would take up a slot.

mod connection;
mod head;
mod objects;
mod settings;
mod stream;
mod upload;
mod url;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use serde_json::json;

use self::connection::Connection;
use self::head::HeadFinder;
use self::objects::NatsObjects;
use self::stream::{HEADER_BYTES, Info, Stream, Wanted};
pub use self::url::NatsUrl;
use crate::network::{READ_BYTES, READ_WINDOW, patiently};
use crate::runtime::block_on;
use crate::{Appended, Backend, Backlog, LeaseCell, LogError, Result, Slot, SnapshotPlace};

const MAX_SLOT_BYTES: usize = 1 << 20;
const MIN_MESSAGE_BYTES: usize = 4096;
const READ_SLOTS: u64 = 4096;
/// How often a waiting read looks, in case no notice of an append reaches it.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct NatsLog(Arc<Streams>);

struct Streams {
    log: Stream,
    lease: Stream,
    objects: NatsObjects,
    head: HeadFinder,
    /// Where the server announces each stored slot.
    notices: String,
    message_bytes: AtomicUsize,
    /// The largest slot of the last read, as a guess at the next.
    recent_slot_bytes: AtomicUsize,
}

impl NatsLog {
    pub fn open(url: &NatsUrl) -> Result<Self> {
        let (connection, name) = (connect(url)?, &url.name);
        Ok(Self(Arc::new(Streams {
            log: Stream {
                connection: connection.clone(),
                name: name.clone(),
                subject: format!("pagewake.{name}.log"),
            },
            lease: Stream {
                connection: connection.clone(),
                name: format!("{name}_lease"),
                subject: format!("pagewake.{name}.lease"),
            },
            head: HeadFinder::default(),
            notices: format!("pagewake.{name}.appended"),
            message_bytes: connection.max_message_bytes().min(MAX_SLOT_BYTES).into(),
            recent_slot_bytes: MAX_SLOT_BYTES.into(),
            objects: NatsObjects::new(connection, name),
        })))
    }
}

pub fn open_snapshots(url: &NatsUrl) -> Result<SnapshotPlace> {
    Ok(NatsObjects::new(connect(url)?, &url.name).into())
}

fn connect(url: &NatsUrl) -> Result<Connection> {
    let url = url.clone();
    let connection = block_on(async move { Connection::open(&url).await })?;
    if connection.max_message_bytes() < MIN_MESSAGE_BYTES {
        return Err(connection.refused(format!("max_payload must be {MIN_MESSAGE_BYTES} or more")));
    }
    Ok(connection)
}

impl Streams {
    async fn prepare(&self) -> Result<()> {
        let notices =
            json!({ "src": self.log.subject, "dest": self.notices, "headers_only": true });
        let log = self
            .log
            .ensure(json!({ "republish": notices, "deny_delete": true }));
        let settings = log.await?.config;
        settings.check(&self.log, false)?;
        if let Ok(limit @ 1..) = usize::try_from(settings.max_msg_size) {
            if limit < MIN_MESSAGE_BYTES {
                let remedy = format!("its max_msg_size must be {MIN_MESSAGE_BYTES} or more");
                return Err(self.log.refused(remedy));
            }
            self.message_bytes.fetch_min(limit, Ordering::Relaxed);
        }
        let lease = self.lease.ensure(json!({ "max_msgs_per_subject": 1 }));
        lease.await?.config.check(&self.lease, true)
    }

    async fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>> {
        if wait.is_zero() {
            return self.read_now(from).await;
        }
        let start = Instant::now();
        let mut notices = self.log.connection.subscribe(self.notices.clone()).await;
        loop {
            let slots = self.read_now(from).await?;
            let left = wait.saturating_sub(start.elapsed());
            if !slots.is_empty() || left.is_zero() {
                return Ok(slots);
            }
            let notice = async {
                match &mut notices {
                    Some(notices) => drop(notices.next().await),
                    None => std::future::pending().await,
                }
            };
            let noticed = tokio::time::timeout(left.min(POLL_INTERVAL), notice).await;
            if noticed.is_err() && left <= POLL_INTERVAL {
                return Ok(slots);
            }
        }
    }

    async fn read_now(&self, from: Slot) -> Result<Vec<Bytes>> {
        let info = self.head.find(&self.log, from.0).await?;
        self.fetch(from, info).await
    }

    async fn read_backlog(&self, from: Slot) -> Result<Backlog> {
        let info = self.head.find(&self.log, u64::MAX).await?;
        Ok(Backlog {
            head: info.as_ref().map(|info| Slot(info.state.last_seq)),
            slots: self.fetch(from, info).await?,
        })
    }

    async fn fetch(&self, from: Slot, info: Option<Info>) -> Result<Vec<Bytes>> {
        let Some(info) = info.filter(|info| from.0 <= info.state.last_seq) else {
            return Ok(Vec::new());
        };
        if from.0 < info.state.first_seq {
            return Err(LogError::Trimmed { wanted: from });
        }
        let window = READ_BYTES / self.recent_slot_bytes.load(Ordering::Relaxed).max(1);
        let mut answers = futures::stream::iter(from.0..=info.state.last_seq)
            .take(READ_SLOTS as usize)
            .map(|sequence| self.log.get_immutable(Wanted::Sequence(sequence)))
            .buffered(window.clamp(2, READ_WINDOW));
        let (mut slots, mut bytes, mut largest) = (Vec::new(), 0, 0);
        let start = Instant::now();
        // Short reads let the window follow the size of the slots.
        while bytes < READ_BYTES && slots.len() < window && start.elapsed() < Duration::from_secs(1)
        {
            match answers.next().await {
                Some(Ok(Some(slot))) => {
                    bytes += slot.len();
                    largest = largest.max(slot.len());
                    slots.push(slot);
                }
                Some(Ok(None)) if slots.is_empty() => return Err(self.explain_gap(from).await?),
                Some(Err(error)) if slots.is_empty() => return Err(error),
                _ => break,
            }
        }
        self.recent_slot_bytes.store(largest, Ordering::Relaxed);
        Ok(slots)
    }

    /// Why the leader did not find a slot that it had just counted.
    async fn explain_gap(&self, slot: Slot) -> Result<LogError> {
        let info = self.head.find(&self.log, u64::MAX).await?;
        if info.is_some_and(|info| slot.0 < info.state.first_seq) {
            return Ok(LogError::Trimmed { wanted: slot });
        }
        Ok(match self.log.get(Wanted::Sequence(slot.0)).await? {
            Some(_) => self.log.unavailable("its leader is changing"),
            None => LogError::Damaged {
                place: format!("sequence {slot} of stream {}", self.log.name),
                what: "the message is missing".into(),
            },
        })
    }

    async fn trim(&self, below: Slot) -> Result<()> {
        let Some(info) = self.log.info().await? else {
            return Ok(());
        };
        // A purge past the end would move the sequence on.
        let below = below.0.min(info.state.last_seq);
        if below > info.state.first_seq.max(1) {
            self.log.purge_below(below).await?;
        }
        Ok(())
    }
}

impl Backend for NatsLog {
    fn max_slot_bytes(&self) -> usize {
        self.0.message_bytes.load(Ordering::Relaxed) - HEADER_BYTES
    }

    fn prepare_to_write(&self, _holder: &str) -> Result<Option<Slot>> {
        let streams = self.0.clone();
        block_on(async move { patiently(|| streams.prepare()).await })?;
        Ok(None)
    }

    fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended> {
        let streams = self.0.clone();
        let written = block_on(async move { streams.log.publish_after(slot.0 - 1, bytes).await })?;
        Ok(if written {
            Appended::Written
        } else {
            Appended::Taken
        })
    }

    fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>> {
        let streams = self.0.clone();
        block_on(async move { streams.read(from, wait).await })
    }

    fn read_backlog(&self, from: Slot) -> Result<Backlog> {
        let streams = self.0.clone();
        block_on(async move { patiently(|| streams.read_backlog(from)).await })
    }

    fn trim(&self, below: Slot) -> Result<()> {
        let streams = self.0.clone();
        block_on(async move { patiently(|| streams.trim(below)).await })
    }

    fn stored_bytes(&self) -> Result<u64> {
        let streams = self.0.clone();
        let info = block_on(async move { patiently(|| streams.log.info()).await })?;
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
        block_on(async move { lease.get(Wanted::LastOf(&lease.subject)).await })
    }

    fn put(&self, value: Bytes) -> Result<()> {
        let lease = self.0.lease.clone();
        block_on(async move { lease.publish(&lease.subject, value).await.map(drop) })
    }
}
