//! Moving the bytes of snapshot files to and from the repository.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::path::Path;

use bytes::Bytes;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use object_store::buffered::BufWriter;
use object_store::{GetResult, ObjectStoreExt};
use pagewake_proto::{Manifest, ManifestFile};
use pagewake_recoverylog::runtime;
use tokio::io::AsyncWriteExt;
use xxhash_rust::xxh3::Xxh3;

use super::borrowing::{Dependence, Home};
use super::repository::{self, FILES, SnapshotRepository, failure};
use crate::config::{Progress, ProgressFn};
use crate::error::{Error, Result};

const PARALLEL_PARTS: usize = 2;
pub const PART_BYTES: usize = 8 << 20;

/// A file on its way into the repository. It is given up if it is dropped unfinished.
pub struct Upload {
    path: object_store::path::Path,
    writer: Option<BufWriter>,
}

impl Upload {
    pub fn put(&mut self, bytes: impl Into<Bytes>) -> Result<()> {
        let (mut writer, bytes) = (self.writer()?, bytes.into());
        let put = async move { Ok::<_, Error>((writer.put(bytes).await, Some(writer))) };
        let outcome;
        (outcome, self.writer) = runtime::call(put)?;
        outcome.map_err(failure("write", &self.path))
    }

    /// Returns once the file is durable.
    pub fn finish(mut self) -> Result<()> {
        let (mut writer, failure) = (self.writer()?, failure("write", &self.path));
        runtime::call(async move { writer.shutdown().await.map_err(failure) })
    }

    fn writer(&mut self) -> Result<BufWriter> {
        (self.writer.take()).ok_or_else(|| Error::unavailable("an upload was given up"))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut writer) = self.writer.take() {
            let _ = runtime::call(async move { writer.abort().await.map_err(Error::unavailable) });
        }
    }
}

/// Reads all the ranges, with up to `parallel` requests at a time.
pub fn read_ranges<'a>(
    ranges: impl Iterator<Item = (&'a Home, Range<u64>)>,
    parallel: usize,
) -> Result<Vec<Bytes>> {
    let reads = Vec::from_iter(ranges.map(|(home, range)| home.clone().read_range(range)));
    runtime::call(
        futures::stream::iter(reads)
            .buffered(parallel)
            .try_collect(),
    )
}

impl Dependence {
    /// Reads the last byte of each file.
    pub fn check(&self) -> Result<()> {
        let ends = (self.homes.iter()).map(|home| (home, home.size.saturating_sub(1)..home.size));
        read_ranges(ends, self.homes.len().max(1)).map(drop)
    }
}

impl Home {
    fn path(&self) -> object_store::path::Path {
        repository::path(FILES, &self.object)
    }

    fn read_failure(&self, cause: object_store::Error) -> Error {
        match cause {
            object_store::Error::NotFound { .. } => self.damaged("is missing"),
            _ => failure("read", &self.path())(cause),
        }
    }

    /// A branch may be detached while its snapshot is being read.
    async fn read_range(self, range: Range<u64>) -> Result<Bytes> {
        match (self.read_here(range.clone()).await, &self.copy) {
            (Err(fault), Some(copy)) => copy.read_here(range).await.or(Err(fault)),
            (read, _) => read,
        }
    }

    async fn read_here(&self, range: Range<u64>) -> Result<Bytes> {
        let (objects, path) = (&self.repository.objects, self.path());
        let cause = match objects.get_range(&path, range.clone()).await {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => return Ok(bytes),
            Ok(_) => return Err(self.damaged("is cut short")),
            Err(cause) => self.read_failure(cause),
        };
        // A range that starts past the end is refused like any other request.
        let is_short = async || (objects.head(&path).await).is_ok_and(|file| file.size < self.size);
        match !cause.is_damage() && is_short().await {
            true => Err(self.damaged("is cut short")),
            false => Err(cause),
        }
    }

    /// Gives all of the file to `consume`, and then fails unless it has the right checksum.
    pub fn read_through(
        &self,
        file: &ManifestFile,
        mut consume: impl FnMut(Bytes) -> Result<()>,
    ) -> Result<()> {
        let (objects, path) = (self.repository.objects.clone(), self.path());
        let (sender, mut chunks) = tokio::sync::mpsc::channel(4);
        runtime::handle().spawn(async move {
            let stream = (objects.get(&path).map_ok(GetResult::into_stream)).try_flatten_stream();
            // A panic would otherwise look like the end of the file, and so like damage.
            let mut stream = AssertUnwindSafe(stream.boxed()).catch_unwind();
            while let Some(chunk) = stream.next().await
                && sender.send(chunk).await.is_ok()
            {}
        });
        let (mut hasher, mut size) = (Xxh3::new(), 0);
        loop {
            let mut next = chunks.try_recv().ok();
            if next.is_none() {
                let waiting = async move { Ok::<_, Error>((chunks.recv().await, chunks)) };
                (next, chunks) = runtime::call(waiting)?;
            }
            let Some(chunk) = next else { break };
            let chunk = chunk.unwrap_or_else(|panic| resume_unwind(panic));
            let chunk = chunk.map_err(|cause| self.read_failure(cause))?;
            hasher.update(&chunk);
            size += chunk.len() as u64;
            consume(chunk)?;
        }
        match (size, hasher.digest()) == (file.size, file.checksum) {
            true => Ok(()),
            false => Err(self.damaged("fails its checksum")),
        }
    }
}

impl SnapshotRepository {
    pub fn upload(&self, object: &str) -> Upload {
        let path = repository::path(FILES, object);
        let writer = BufWriter::with_capacity(self.objects.clone(), path.clone(), PART_BYTES);
        let writer = Some(writer.with_max_concurrency(PARALLEL_PARTS));
        Upload { path, writer }
    }

    /// Copies a file here, if it is sound.
    pub fn copy(&self, file: &ManifestFile, from: &Home) -> Result<()> {
        let mut upload = self.upload(&file.object);
        from.read_through(file, |chunk| upload.put(chunk))?;
        upload.finish()
    }

    /// Fills the new directory `target` with the RocksDB checkpoint of a version 1 snapshot.
    pub fn fetch_checkpoint(
        &self,
        manifest: &Manifest,
        target: &Path,
        progress: &ProgressFn,
    ) -> Result<()> {
        fs::create_dir(target).map_err(Error::io("create", target))?;
        let sizes = manifest.files.iter().map(|file| file.size);
        let (mut done_bytes, total_bytes) = (0, sizes.fold(0, u64::saturating_add));
        for (file, home) in manifest.files.iter().zip(self.homes(&manifest.files)?) {
            let path = target.join(&file.name);
            let mut output = File::create(&path).map_err(Error::io("create", &path))?;
            home.read_through(file, |chunk| {
                done_bytes += chunk.len() as u64;
                progress(Progress::Fetching {
                    done_bytes,
                    total_bytes,
                });
                output.write_all(&chunk).map_err(Error::io("write", &path))
            })?;
            output.sync_all().map_err(Error::io("write", &path))?;
        }
        Ok(())
    }
}
