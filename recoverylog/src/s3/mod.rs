//! The log as objects in S3. A slot is an object, created with `If-None-Match`.
//!
//! Deleting an object makes its name free again, which would open the fence to a writer that slept
//! through a takeover and a trim. So a trim publishes its horizon before it deletes, and every
//! create and every read is followed by a look at the horizon.

mod bucket;
mod client;
mod errors;
mod reader;
mod transport;
mod url;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{TryStreamExt, future};
use object_store::prefix::PrefixStore;
use object_store::{PutMode, RetryConfig};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use self::bucket::{Bucket, REQUEST_TIMEOUT, slot_path};
use self::reader::Reader;
use self::transport::Transport;
pub use self::url::S3Url;
use crate::backend::{Appended, Backend, Backlog, LeaseCell, SnapshotPlace};
use crate::error::{LogError, Result};
use crate::frame::Compression;
use crate::ids::Slot;
use crate::network::{KnownSlot, Tip, replaced_slot, retry_for, with_retries};
use crate::runtime::call;

const MAX_SLOT_BYTES: usize = 4 << 20;
const LEASE: &str = "lease";
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(15);
/// Requests are billed, and an idle primary makes eight in each lease: 11,520 a day.
const DEFAULT_LEASE: Duration = Duration::from_secs(60);
/// Short, since a first request that fails mostly means a wrong address.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// What S3 deletes in one request.
const DELETE_BATCH: usize = 1000;

pub struct S3Log(Arc<Shared>);

struct Shared {
    bucket: Bucket,
    /// Taken out for the length of a read, so that a read beside it starts afresh and never waits.
    reader: Mutex<Reader>,
    tip: Tip,
    probed: OnceCell<()>,
}

impl S3Log {
    pub fn open(url: &S3Url) -> Result<Self> {
        let log = Self(Arc::new(Shared {
            bucket: Bucket::new(url)?,
            reader: Mutex::default(),
            tip: Tip::new(REQUEST_TIMEOUT),
            probed: OnceCell::new(),
        }));
        // Finds a missing bucket before a write does, on which some servers would create it.
        log.call(async |log| retry_for(FIRST_CONTACT, || log.bucket.horizon()).await)?;
        Ok(log)
    }

    fn call<T: Send + 'static, F>(&self, request: impl FnOnce(Arc<Shared>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        call(request(self.0.clone()))
    }
}

pub fn open_snapshots(url: &S3Url) -> Result<SnapshotPlace> {
    S3Log::open(url)?.snapshot_place()
}

async fn append(bucket: &Bucket, tip: &Tip, slot: Slot, bytes: Bytes) -> Result<Appended> {
    let attempt = tip.attempt(slot, &bytes, 0);
    compare(bucket, attempt.to_compare_before()).await?;
    if !bucket.put(&slot_path(slot), bytes, PutMode::Create).await? {
        return Ok(Appended::Taken);
    }
    // The next trim deletes the stray object.
    if slot < bucket.horizon().await? {
        return Err(LogError::Trimmed { wanted: slot });
    }
    compare(bucket, attempt.to_compare_after()).await?;
    attempt.finish();
    Ok(Appended::Written)
}

/// Fails if the bucket has lost the slot that an append is to follow.
async fn compare(bucket: &Bucket, known: Option<KnownSlot>) -> Result<()> {
    let Some(known) = known else {
        return Ok(());
    };
    let found = bucket.slot_header(known.slot).await?;
    if found.is_some_and(|(header, length)| known.matches(&header, length))
        || known.slot < bucket.horizon().await?
    {
        return Ok(());
    }
    Err(replaced_slot(bucket.url.to_string(), known.slot))
}

async fn read(log: &Shared, from: Slot, wait: Duration) -> Result<Backlog> {
    let mut reader = std::mem::take(&mut *log.reader.lock());
    let found = reader.read(&log.bucket, from, wait).await;
    *log.reader.lock() = reader;
    found.inspect(|found| log.tip.note_read(from, &found.slots))
}

async fn trim(bucket: &Bucket, below: Slot) -> Result<()> {
    bucket.raise_horizon(below).await?;
    let mut from = Slot::FIRST;
    loop {
        let listing = bucket.list(from).await?;
        let slots = listing.slots.iter().map(|&(slot, _)| slot);
        let old: Vec<_> = slots.take_while(|slot| *slot < below).collect();
        for batch in old.chunks(DELETE_BATCH) {
            bucket
                .delete(batch.iter().copied().map(slot_path).collect())
                .await?;
        }
        match old.last() {
            Some(last) if !listing.is_complete && last.next() < below => from = last.next(),
            _ => return Ok(()),
        }
    }
}

impl Backend for S3Log {
    fn max_slot_bytes(&self) -> usize {
        MAX_SLOT_BYTES
    }

    fn compression(&self) -> Compression {
        Compression::Small
    }

    fn prepare_to_write(&self, _holder: &str) -> Result<Option<Slot>> {
        self.call(async |log| {
            let probe = || with_retries(|| log.bucket.probe());
            log.probed.get_or_try_init(probe).await.map(|()| None)
        })
    }

    fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended> {
        self.call(async move |log| append(&log.bucket, &log.tip, slot, bytes).await)
    }

    fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>> {
        self.call(async move |log| Ok(read(&log, from, wait).await?.slots))
    }

    fn read_backlog(&self, from: Slot) -> Result<Backlog> {
        self.call(async move |log| with_retries(|| read(&log, from, Duration::ZERO)).await)
    }

    fn trim(&self, below: Slot) -> Result<()> {
        self.call(async move |log| with_retries(|| trim(&log.bucket, below)).await)
    }

    fn stored_bytes(&self) -> Result<u64> {
        let add = |total, (_, bytes)| future::ok(total + bytes);
        self.call(async move |log| with_retries(|| log.bucket.all_slots().try_fold(0, add)).await)
    }

    fn lease(&self) -> Option<&dyn LeaseCell> {
        Some(self)
    }

    fn default_lease(&self) -> Duration {
        DEFAULT_LEASE
    }

    fn snapshot_place(&self) -> Result<SnapshotPlace> {
        let retry = RetryConfig {
            retry_timeout: Duration::from_secs(20),
            ..RetryConfig::default()
        };
        let transport = Transport {
            timeout: SNAPSHOT_TIMEOUT,
            traffic: self.0.bucket.traffic.clone(),
        };
        let objects = self.0.bucket.url.client(transport, retry)?;
        Ok(SnapshotPlace {
            objects: Arc::new(PrefixStore::new(objects, "snapshots")),
            directory: None,
        })
    }
}

impl LeaseCell for S3Log {
    fn get(&self) -> Result<Option<Bytes>> {
        self.call(async |log| log.bucket.get(&LEASE.into()).await)
    }

    fn put(&self, value: Bytes) -> Result<()> {
        let put = |log: Arc<Shared>| async move {
            log.bucket
                .put(&LEASE.into(), value, PutMode::Overwrite)
                .await
        };
        self.call(put).map(drop)
    }
}
