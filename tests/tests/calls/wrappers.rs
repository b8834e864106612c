//! A real backend and its object store, with small slots, and with faults inside the process.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult,
};
use pagewake_recoverylog::frame::Compression;
use pagewake_recoverylog::{
    Appended, Backend, Backlog, LeaseCell, LogError, Result, Slot, SnapshotPlace,
};

use crate::fault::Effect::{self, Reads, Removes, Stores};
use crate::fault::{Fault, Injector};

pub const SLOT_BYTES: usize = 16 << 10;
pub const PANIC: &str = "the test's panic";

/// Empty if the faults are a proxy's.
#[derive(Clone)]
pub struct Hook(pub Option<Arc<Injector>>);

impl Hook {
    /// Whether the call is to fail.
    fn fails(&self, name: &str, effect: Effect) -> bool {
        match (self.0.as_ref()).and_then(|injector| injector.fault_for(name, effect)) {
            // Unlike `panic!`, this prints nothing.
            Some(Fault::Panic) => resume_unwind(Box::new(PANIC)),
            fault => fault == Some(Fault::Fail),
        }
    }

    fn before_log(&self, name: &str, effect: Effect) -> Result<()> {
        match self.fails(name, effect) {
            true => Err(LogError::Unavailable("the test's failure".into())),
            false => Ok(()),
        }
    }

    fn before_object(&self, verb: &str, path: &Path, effect: Effect) -> object_store::Result<()> {
        let folder = path.as_ref().split('/').next().unwrap_or_default();
        let (store, source) = ("a test", "the test's failure".into());
        match self.fails(&format!("{verb} {folder}"), effect) {
            true => Err(object_store::Error::Generic { store, source }),
            false => Ok(()),
        }
    }
}

pub struct WrappedLog {
    pub log: Arc<dyn Backend>,
    pub hook: Hook,
    /// The highest slot that has been offered.
    pub last_slot: Arc<AtomicU64>,
}

impl Backend for WrappedLog {
    fn max_slot_bytes(&self) -> usize {
        SLOT_BYTES
    }

    fn compression(&self) -> Compression {
        self.log.compression()
    }

    fn prepare_to_write(&self, holder: &str) -> Result<Option<Slot>> {
        self.hook.before_log("prepare_to_write", Stores)?;
        self.log.prepare_to_write(holder)
    }

    fn audit(&self) -> Result<()> {
        self.hook.before_log("audit", Reads)?;
        self.log.audit()
    }

    fn release(&self) {
        self.log.release();
    }

    fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended> {
        self.last_slot.fetch_max(slot.0, Ordering::SeqCst);
        self.hook.before_log("append", Stores)?;
        self.log.append(slot, bytes)
    }

    fn read(&self, from: Slot, wait: Duration) -> Result<Vec<Bytes>> {
        self.hook.before_log("read", Reads)?;
        self.log.read(from, wait)
    }

    fn read_backlog(&self, from: Slot) -> Result<Backlog> {
        self.hook.before_log("read_backlog", Reads)?;
        self.log.read_backlog(from)
    }

    fn backlog_end(&self) -> Option<Slot> {
        self.log.backlog_end()
    }

    fn trim(&self, below: Slot) -> Result<()> {
        self.hook.before_log("trim", Removes)?;
        self.log.trim(below)
    }

    fn stored_bytes(&self) -> Result<u64> {
        self.hook.before_log("stored_bytes", Reads)?;
        self.log.stored_bytes()
    }

    fn lease(&self) -> Option<&dyn LeaseCell> {
        self.log.lease().and(Some(self))
    }

    fn snapshot_place(&self) -> Result<SnapshotPlace> {
        self.hook.before_log("snapshot_place", Reads)?;
        let mut place = self.log.snapshot_place()?;
        place.objects = Arc::new(WrappedObjects(place.objects, self.hook.clone()));
        Ok(place)
    }
}

impl LeaseCell for WrappedLog {
    fn get(&self) -> Result<Option<Bytes>> {
        self.hook.before_log("get lease", Reads)?;
        self.log.lease().unwrap().get()
    }

    fn put(&self, value: Bytes) -> Result<()> {
        self.hook.before_log("put lease", Stores)?;
        self.log.lease().unwrap().put(value)
    }
}

#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[display("{_0}")]
#[debug("{_0:?}")]
struct WrappedObjects(Arc<dyn ObjectStore>, Hook);

#[async_trait]
impl ObjectStore for WrappedObjects {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        self.1.before_object("put", path, Stores)?;
        self.0.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        self.1.before_object("put", path, Stores)?;
        self.0.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        self.1.before_object("get", path, Reads)?;
        self.0.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        let this = self.clone();
        let delete = move |path: object_store::Result<Path>| {
            let Self(objects, hook) = this.clone();
            async move {
                let path = path?;
                hook.before_object("delete", &path, Removes)?;
                objects.delete(&path).await.map(|()| path)
            }
        };
        paths.then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        match (self.1).before_object("list", &prefix.cloned().unwrap_or_default(), Reads) {
            Ok(()) => self.0.list(prefix),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        self.0.list_with_delimiter(prefix).await
    }

    async fn copy_opts(
        &self,
        from: &Path,
        to: &Path,
        options: CopyOptions,
    ) -> object_store::Result<()> {
        self.0.copy_opts(from, to, options).await
    }
}
