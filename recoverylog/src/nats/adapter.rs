//! The `ObjectStore` interface to the snapshot files in NATS.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult,
};

use super::objects::{CHUNKS_IN_FLIGHT, NatsObjects};
use super::stream::Wanted;
use super::sweep::sweep_if_due;
use super::upload::Upload;
use crate::backend::SnapshotPlace;
use crate::error::{LogError, Result};
use crate::network::with_retries;

#[async_trait]
impl ObjectStore for NatsObjects {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        if options.mode != PutMode::Overwrite {
            return Err(unsupported("a conditional put"));
        }
        let mut upload = self.put_multipart_opts(path, Default::default()).await?;
        upload.put_part(payload).await?;
        upload.complete().await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        _: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        let chunk_bytes = with_retries(|| self.prepare()).await?;
        let upload = Upload::new(self.clone(), path.clone(), chunk_bytes);
        Ok(Box::new(upload))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        if options.version.is_some() {
            return Err(unsupported("getting a version"));
        }
        let entry = self.entry(&self.file_subject(path)).await?;
        let entry = entry.ok_or_else(|| not_found(path))?;
        let meta = entry.describe()?;
        options.check_preconditions(&meta)?;
        let (range, indexes, mut offset) = match (options.range, entry.chunk_bytes) {
            (None, _) => (0..meta.size, 0..entry.chunks, 0),
            (Some(range), Some(size)) => {
                let outside = |cause| LogError::refused(format!("cannot read {path}: {cause}"));
                let range = range.as_range(meta.size).map_err(outside)?;
                let indexes = range.start / size..range.end.div_ceil(size.get());
                (range, indexes.clone(), indexes.start * size.get())
            }
            (Some(_), None) => return Err(unsupported("getting a range of a version 1 file")),
        };
        let (objects, path, wanted) = (self.clone(), path.clone(), range.clone());
        let chunks = stream::iter(indexes)
            .map(move |index| {
                let subject = objects.chunk_subject(&entry.upload, index);
                objects.clone().chunk(path.clone(), subject)
            })
            .buffered(CHUNKS_IN_FLIGHT)
            .map_ok(move |chunk| {
                let start = offset;
                offset += chunk.len() as u64;
                let within = |at: u64| (at.clamp(start, offset) - start) as usize;
                chunk.slice(within(wanted.start)..within(wanted.end))
            });
        Ok(GetResult {
            payload: GetResultPayload::Stream(chunks.boxed()),
            range,
            meta,
            attributes: Default::default(),
            extensions: Default::default(),
        })
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        let objects = self.clone();
        let remove = move |path: Path| {
            let objects = objects.clone();
            async move { Ok(objects.remove(&path).await.map(|()| path)?) }
        };
        paths.and_then(remove).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        let (objects, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let listing = async move {
            let entries = objects.entries(&prefix).await?;
            object_store::Result::Ok(stream::iter(entries).map(|entry| entry.describe()))
        };
        listing.try_flatten_stream().boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> object_store::Result<ListResult> {
        Err(unsupported("listing by delimiter"))
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> object_store::Result<()> {
        Err(unsupported("copying"))
    }
}

impl NatsObjects {
    async fn remove(&self, path: &Path) -> Result<()> {
        let subject = self.file_subject(path);
        if let Some(entry) = self.entry(&subject).await? {
            with_retries(|| self.stream().purge_subject(&subject)).await?;
            self.drop_chunks(&entry.upload).await?;
        }
        sweep_if_due(self).await;
        Ok(())
    }

    async fn chunk(self, path: Path, subject: String) -> object_store::Result<Bytes> {
        let found = with_retries(|| self.stream().get_immutable(Wanted::LastOf(&subject)));
        found.await?.ok_or_else(|| not_found(&path))
    }
}

impl From<NatsObjects> for SnapshotPlace {
    fn from(objects: NatsObjects) -> Self {
        Self {
            objects: Arc::new(objects),
            directory: None,
        }
    }
}

impl From<LogError> for object_store::Error {
    fn from(error: LogError) -> Self {
        Self::Generic {
            store: "NATS",
            source: Box::new(error),
        }
    }
}

fn not_found(path: &Path) -> object_store::Error {
    object_store::Error::NotFound {
        path: path.to_string(),
        source: "it is not in the NATS stream".into(),
    }
}

fn unsupported(operation: &str) -> object_store::Error {
    object_store::Error::NotImplemented {
        operation: operation.into(),
        implementer: "snapshots in NATS".into(),
    }
}
