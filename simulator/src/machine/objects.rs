//! The object store for snapshots, with the faults of one process.

use std::sync::Arc;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::process::{CallKind, Process};

#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[display("a simulated object store")]
#[debug("{self}")]
pub struct FaultyObjects {
    objects: Arc<InMemory>,
    process: Arc<Process>,
}

impl FaultyObjects {
    pub fn new(objects: Arc<InMemory>, process: Arc<Process>) -> Self {
        Self { objects, process }
    }

    fn pass(&self, kind: CallKind) -> Result<()> {
        match self.process.pass(kind) {
            Some(_) => Err(Error::Generic {
                store: "simulated",
                source: "a simulated fault".into(),
            }),
            None => Ok(()),
        }
    }
}

#[async_trait]
impl ObjectStore for FaultyObjects {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.pass(CallKind::Snapshots)?;
        self.objects.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.pass(CallKind::Snapshots)?;
        self.objects.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.pass((options.range.as_ref()).map_or(CallKind::Snapshots, |_| CallKind::Fetch))?;
        self.objects.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Result<Path>| {
            let store = store.clone();
            async move {
                let path = path?;
                store.pass(CallKind::Snapshots)?;
                store.objects.delete(&path).await.map(|()| path)
            }
        };
        paths.then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        match self.pass(CallKind::Snapshots) {
            Ok(()) => self.objects.list(prefix),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.objects.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.objects.copy_opts(from, to, options).await
    }
}
