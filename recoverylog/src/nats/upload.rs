//! One snapshot file on its way into JetStream.

use std::iter::once;
use std::num::NonZeroU64;
use std::sync::OnceLock;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::Utc;
use futures::{StreamExt, TryFutureExt, future, stream};
use object_store::path::Path;
use object_store::{MultipartUpload, PutPayload, PutResult, UploadPart};
use pagewake_proto::FORMAT_VERSION;

use super::objects::{CHUNKS_IN_FLIGHT, Entry, NatsObjects};
use crate::environment::{Environment, Machine};
use crate::error::LogError;

const MAX_UPLOAD_SECONDS: i64 = 6 * 3600;
/// Far enough past the longest upload that clocks may differ by hours.
const ABANDONED_AFTER_SECONDS: i64 = 24 * 3600;

#[derive(Debug)]
pub struct Upload {
    objects: NatsObjects,
    path: Path,
    /// `START-RANDOM`, with the start in Unix seconds.
    id: String,
    started: i64,
    chunk_bytes: usize,
    chunks: u64,
    bytes: u64,
    /// What is left of the parts so far. Only the last chunk may be short, so that a range can be
    /// found.
    rest: Bytes,
}

impl Upload {
    pub fn new(objects: NatsObjects, path: Path, chunk_bytes: usize) -> Self {
        let started = Utc::now().timestamp();
        Self {
            objects,
            path,
            id: format!("{started}-{:016x}", Machine.random()),
            started,
            chunk_bytes,
            chunks: 0,
            bytes: 0,
            rest: Bytes::new(),
        }
    }

    fn send(&mut self, part: Bytes) -> UploadPart {
        let chunks = part
            .chunks(self.chunk_bytes)
            .map(|chunk| part.slice_ref(chunk));
        let chunks: Vec<_> = (self.chunks..).zip(chunks).collect();
        self.chunks += chunks.len() as u64;
        self.bytes += part.len() as u64;
        let (objects, id) = (self.objects.clone(), self.id.clone());
        Box::pin(async move {
            let failure = OnceLock::new();
            // No put is dropped half-way, or its chunk could arrive after the purge below.
            stream::iter(chunks)
                .take_while(|_| future::ready(failure.get().is_none()))
                .for_each_concurrent(CHUNKS_IN_FLIGHT, |(index, chunk)| {
                    let put = objects.put_chunk(&id, index, chunk);
                    put.unwrap_or_else(|error| drop(failure.set(error)))
                })
                .await;
            if let Some(LogError::Full(_)) = failure.get() {
                // The log may need the room that this upload has taken.
                let _ = objects.drop_chunks(&id).await;
            }
            failure
                .into_inner()
                .map_or(Ok(()), |error| Err(error.into()))
        })
    }
}

/// Whether the upload with this id, if it is unfinished at the Unix time `now`, will stay so.
pub fn is_abandoned(id: &str, now: i64) -> bool {
    let started = id.split('-').next().unwrap_or_default().parse::<i64>();
    started.is_ok_and(|started| started < now - ABANDONED_AFTER_SECONDS)
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        let mut whole = Bytes::from(PutPayload::from_iter(once(self.rest.clone()).chain(part)));
        self.rest = whole.split_off(whole.len() - whole.len() % self.chunk_bytes);
        self.send(whole)
    }

    async fn complete(&mut self) -> object_store::Result<PutResult> {
        let rest = std::mem::take(&mut self.rest);
        self.send(rest).await?;
        let now = Utc::now().timestamp();
        if now - self.started > MAX_UPLOAD_SECONDS {
            let path = &self.path;
            let cause = format!("sending {path} took over {MAX_UPLOAD_SECONDS} seconds");
            return Err(LogError::unavailable(cause).into());
        }
        let entry = Entry {
            version: FORMAT_VERSION,
            path: self.path.to_string(),
            upload: self.id.clone(),
            chunks: self.chunks,
            bytes: self.bytes,
            chunk_bytes: NonZeroU64::new(self.chunk_bytes as u64),
            unix_seconds: now,
        };
        self.objects.put_entry(&self.path, &entry).await?;
        Ok(PutResult {
            e_tag: None,
            version: None,
            extensions: Default::default(),
        })
    }

    async fn abort(&mut self) -> object_store::Result<()> {
        Ok(self.objects.drop_chunks(&self.id).await?)
    }
}
