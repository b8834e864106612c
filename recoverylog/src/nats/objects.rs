//! Snapshot files in a JetStream stream that keeps the last message of each subject.
//!
//! A file is its chunks, on `chunk.UPLOAD.INDEX`, and then an [`Entry`] on `file.PATH` that makes
//! it visible. Each message has a subject of its own, so any request can be repeated.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use chrono::DateTime;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use object_store::path::Path;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Semaphore;

use super::connection::Connection;
use super::stream::{HEADER_BYTES, Stream, Wanted};
use super::sync_check::SyncCheck;
use crate::error::{LogError, Result, check_format};
use crate::network::with_retries;

/// Chunks share the connection with commits, which should not queue behind megabytes.
const CHUNK_BYTES: usize = 256 << 10;
pub const CHUNKS_IN_FLIGHT: usize = 4;

#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[display("NATS stream {}", _0.stream.name)]
#[debug("{self}")]
pub struct NatsObjects(Arc<Shared>);

struct Shared {
    stream: Stream,
    /// What every subject starts with.
    root: String,
    sync: SyncCheck,
    sending: Semaphore,
    last_sweep: Mutex<Option<Instant>>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub version: u8,
    pub path: String,
    pub upload: String,
    pub chunks: u64,
    pub bytes: u64,
    /// The size of each chunk but the last. Absent in version 1, where sizes vary.
    pub chunk_bytes: Option<NonZeroU64>,
    pub unix_seconds: i64,
}

impl Entry {
    pub(super) fn describe(&self) -> object_store::Result<ObjectMeta> {
        Ok(ObjectMeta {
            location: Path::parse(&self.path)?,
            last_modified: DateTime::from_timestamp(self.unix_seconds, 0).unwrap_or_default(),
            size: self.bytes,
            e_tag: None,
            version: None,
        })
    }
}

impl NatsObjects {
    pub fn new(connection: Connection, name: &str) -> Self {
        Self(Arc::new(Shared {
            stream: Stream::new(&connection, name, "_snapshots", "snapshots.>"),
            root: format!("pagewake.{name}.snapshots"),
            sync: SyncCheck::default(),
            sending: Semaphore::new(CHUNKS_IN_FLIGHT),
            last_sweep: Mutex::default(),
        }))
    }

    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// Makes the stream if need be, and returns how large a chunk may be. Each file starts with it,
    /// since the log is trimmed once a snapshot is stored here.
    pub(super) async fn prepare(&self) -> Result<usize> {
        let stream = &self.0.stream;
        let info = stream.ensure(json!({ "max_msgs_per_subject": 1 })).await?;
        info.check(stream, true)?;
        if info.config.max_msg_size > 0 {
            return Err(stream.refused("it must not set max_msg_size"));
        }
        self.0.sync.confirm(stream, &info).await?;
        Ok(CHUNK_BYTES.min(stream.connection.max_message_bytes().await? - HEADER_BYTES))
    }

    /// Refuses settings that would discard the snapshots, if there are any.
    pub async fn audit(&self) -> Result<()> {
        let stream = &self.0.stream;
        (stream.info().await?).map_or(Ok(()), |info| info.check(stream, true))
    }

    /// The upload that a subject holds a chunk of. `None` for an entry's subject.
    pub fn upload_of<'a>(&self, subject: &'a str) -> Option<&'a str> {
        let rest = subject.strip_prefix(&self.0.root)?;
        rest.strip_prefix(".chunk.")?.split('.').next()
    }

    /// A path's names become tokens, so that a prefix is a wildcard.
    pub(super) fn file_subject(&self, path: &Path) -> String {
        let tokens = path
            .parts()
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.as_ref()));
        tokens.fold(format!("{}.file", self.0.root), |subject, token| {
            subject + "." + &token
        })
    }

    pub(super) fn chunk_subject(&self, upload: &str, index: impl fmt::Display) -> String {
        format!("{}.chunk.{upload}.{index}", self.0.root)
    }

    pub async fn put_chunk(&self, upload: &str, index: u64, bytes: Bytes) -> Result<()> {
        let _turn = self.0.sending.acquire().await;
        let subject = self.chunk_subject(upload, index);
        with_retries(|| self.0.stream.publish(&subject, bytes.clone())).await?;
        Ok(())
    }

    pub async fn drop_chunks(&self, upload: &str) -> Result<()> {
        let filter = self.chunk_subject(upload, "*");
        with_retries(|| self.0.stream.purge_subject(&filter)).await
    }

    /// Makes an upload the file at `path`, in place of any other.
    pub async fn put_entry(&self, path: &Path, entry: &Entry) -> Result<()> {
        // A sweep takes the chunks for abandoned if this machine's clock is a day behind.
        let chunks = self.chunk_subject(&entry.upload, "*");
        let stored = with_retries(|| self.0.stream.subjects(&chunks)).await?;
        if stored.len() as u64 != entry.chunks {
            return Err((self.0.stream).unavailable(format!("it has lost a part of {path}")));
        }
        let subject = self.file_subject(path);
        let replaced = self.entry(&subject).await?;
        let payload = Bytes::from(json!(entry).to_string());
        with_retries(|| self.0.stream.publish(&subject, payload.clone())).await?;
        match replaced {
            Some(old) if old.upload != entry.upload => self.drop_chunks(&old.upload).await,
            _ => Ok(()),
        }
    }

    pub async fn entry(&self, subject: &str) -> Result<Option<Entry>> {
        let Some(bytes) = with_retries(|| self.0.stream.get(Wanted::LastOf(subject))).await? else {
            return Ok(None);
        };
        let damaged = |cause| LogError::damaged(subject, cause);
        let entry: Entry = serde_json::from_slice(&bytes).map_err(damaged)?;
        check_format(entry.version, &entry.path)?;
        Ok(Some(entry))
    }

    pub(super) async fn entries(&self, prefix: &Path) -> Result<Vec<Entry>> {
        let filter = self.file_subject(prefix) + ".>";
        let subjects = with_retries(|| self.0.stream.subjects(&filter)).await?;
        stream::iter(subjects)
            .map(|subject| async move { self.entry(&subject).await })
            .buffered(16)
            .try_filter_map(futures::future::ok)
            .try_collect()
            .await
    }

    /// Whether `interval` has passed since this last returned true.
    pub fn claim_sweep(&self, interval: Duration) -> bool {
        let mut last = self.0.last_sweep.lock();
        let is_due = last.is_none_or(|at| at.elapsed() >= interval);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
