//! The snapshots' object store, as requests to the simulated server.

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::client::Client;
use super::link::Channel;

fn at_once<T>(request: impl Future<Output = T>) -> T {
    (request.now_or_never()).expect("a store in memory never waits")
}

impl Client {
    fn ask<T: Send + 'static>(
        &self,
        work: impl Fn(&InMemory) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let answer = self.call(Channel::Snapshots, move |server| work(&server.objects));
        answer.map_err(|cause| Error::Generic {
            store: "simulated",
            source: cause.into(),
        })?
    }

    fn delete_one(&self, path: Path) -> Result<Path> {
        let target = path.clone();
        let delete = move |objects: &InMemory| at_once(objects.delete(&target));
        // A pin can be released under any lock, where no thread may wait. Its result is ignored.
        if path.as_ref().contains("pins/reader-") {
            self.send::<()>(Channel::Snapshots, move |server, _| {
                drop(delete(&server.objects))
            });
            return Ok(path);
        }
        self.ask(delete).map(|()| path)
    }
}

#[async_trait]
impl ObjectStore for Client {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let path = path.clone();
        self.ask(move |objects| at_once(objects.put_opts(&path, payload.clone(), options.clone())))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let path = path.clone();
        self.ask(move |objects| at_once(objects.get_opts(&path, options.clone())))
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let client = self.clone();
        paths.map(move |path| client.delete_one(path?)).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let prefix = prefix.cloned();
        match self.ask(move |objects| at_once(objects.list(prefix.as_ref()).try_collect())) {
            Ok(found) => stream::iter(Vec::into_iter(found).map(Ok)).boxed(),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("the simulated store is smaller than one part")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        unreachable!("a store lists by prefix")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("a store copies by reading")
    }
}
