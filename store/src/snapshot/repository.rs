//! The place where one store's snapshots are kept.

use std::collections::BTreeMap;
use std::fs::DirEntry;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{GetResult, ObjectMeta, ObjectStore, ObjectStoreExt};
use pagewake_proto::{Manifest, Place};
use pagewake_recoverylog::{
    Backend, Bookmark, Cipher, Location, LogError, Player, Position, Slot, causes, is_out_of_space,
    runtime,
};

use super::manifest::{self, MANIFESTS};
use crate::context::Connections;
use crate::error::{Error, ErrorKind, Result};

pub const FILES: &str = "files";
const MAX_COPY_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct SnapshotRepository {
    pub objects: Arc<dyn ObjectStore>,
    pub directory: Option<PathBuf>,
    /// Our log, if it may be a copy of the one that this repository belongs to.
    pub guest_log: Option<Arc<dyn Backend>>,
    /// How a branch finds this repository.
    pub place: Place,
    pub cipher: Option<Arc<Cipher>>,
    pub connections: Arc<Connections>,
}

impl SnapshotRepository {
    /// A stand-in for a repository that is out of reach.
    pub fn empty() -> Self {
        Self {
            objects: Arc::new(object_store::memory::InMemory::new()),
            directory: None,
            guest_log: None,
            place: Place::default(),
            cipher: None,
            connections: Arc::default(),
        }
    }

    /// The repository at `place`, for the same data key. `url` overrides that of the place.
    pub fn at(&self, mut place: Place, url: Option<&str>) -> Result<Self> {
        let location = match url {
            Some(url) => Location::parse_or_recall(url, Some(&place.url))?,
            None => Location::from_stored(&place.url)?,
        };
        let connect = || location.open_snapshots();
        place.url = location.to_stored();
        let found = self.connections.to(&place.url, connect)?;
        Ok(Self {
            objects: Arc::new(PrefixStore::new(found.objects, &*place.folder)),
            directory: found.directory.map(|parent| parent.join(&place.folder)),
            guest_log: None,
            place,
            ..self.clone()
        })
    }

    pub fn cipher(&self) -> Option<&Cipher> {
        self.cipher.as_deref()
    }

    /// The names of all manifests, newest first. Some may be in no catalog.
    pub fn manifests(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for name in self.list(MANIFESTS)?.into_keys().rev() {
            if manifest::position(&name).is_some() && !self.is_of_other_copy(&name)? {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Whether the original log took this snapshot after our log was copied from it.
    fn is_of_other_copy(&self, name: &str) -> Result<bool> {
        let Some(log) = &self.guest_log else {
            return Ok(false);
        };
        let prove = |at: Bookmark| Ok(Player::new(log.clone(), at).prove()?);
        match (self.manifest(name)).and_then(|found| prove((&found.bookmark).into())) {
            // An empty log is no copy of anything: it has lost its records.
            Err(error) if matches!(error.log(), Some(LogError::Diverged { .. })) => {
                Ok(!(log.read_backlog(Slot::FIRST)).is_ok_and(|found| found.slots.is_empty()))
            }
            Err(error) if !error.is_damage() => Err(error),
            _ => Ok(false),
        }
    }

    pub fn manifest(&self, name: &str) -> Result<Manifest> {
        let missing = || Error::damaged(format!("the snapshot manifest {name} is missing"));
        let bytes = self.get(path(MANIFESTS, name))?.ok_or_else(missing)?;
        manifest::decode(name, &bytes, self.cipher())
    }

    /// As [`Self::manifest`], with `None` for one that is missing or damaged.
    pub fn sound_manifest(&self, name: &str) -> Result<Option<Manifest>> {
        match self.manifest(name) {
            Err(error) if error.is_damage() => Ok(None),
            read => read.map(Some),
        }
    }

    pub fn put_manifest(&self, manifest: &Manifest) -> Result<()> {
        let name = manifest::name(&(&manifest.bookmark).into());
        self.put(
            path(MANIFESTS, &name),
            manifest::encode(manifest, self.cipher()),
        )
    }

    /// Deletes a snapshot that ends in a torn last append. No record follows that append, so no
    /// catalog names the snapshot.
    pub fn give_up_snapshot_at(&self, torn: Slot) -> Result<()> {
        let ends_there = |name: &String| {
            (self.manifest(name)).is_ok_and(|found| Bookmark::from(&found.bookmark).slot == torn)
        };
        match self.manifests()?.into_iter().next().filter(ends_there) {
            Some(name) => self.delete(path(MANIFESTS, &name)),
            None => Ok(()),
        }
    }

    pub fn stored_bytes(&self) -> Result<u64> {
        let (files, manifests) = (self.list(FILES)?, self.list(MANIFESTS)?);
        Ok(files.values().chain(manifests.values()).sum())
    }

    /// Runs one request to the object store, and names it in an error.
    fn request<T: Send + 'static, F>(
        &self,
        action: &str,
        path: Path,
        request: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F,
    ) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let failure = failure(action, &path);
        runtime::call(request(self.objects.clone(), path).map_err(failure))
    }

    /// The names and sizes in a folder.
    pub fn list(&self, folder: &'static str) -> Result<BTreeMap<String, u64>> {
        let entry = |meta: ObjectMeta| (meta.location.filename().unwrap_or("").into(), meta.size);
        self.request("list", folder.into(), |objects, path| async move {
            objects.list(Some(&path)).map_ok(entry).try_collect().await
        })
    }

    pub fn get(&self, path: Path) -> Result<Option<Bytes>> {
        self.request("read", path, |objects, path| async move {
            unless_absent(objects.get(&path).and_then(GetResult::bytes).await)
        })
    }

    pub fn put(&self, path: Path, bytes: Vec<u8>) -> Result<()> {
        self.request("write", path, |objects, path| async move {
            objects.put(&path, bytes.into()).await.map(drop)
        })
    }

    pub fn delete(&self, path: Path) -> Result<()> {
        self.request("delete", path, |objects, path| async move {
            unless_absent(objects.delete(&path).await).map(drop)
        })
    }

    /// The half-written files of `object_store`'s local backend, which its listings hide, apart from
    /// any that a `detach` is still writing.
    pub fn staged_files(&self) -> Vec<PathBuf> {
        let folders = |directory: &PathBuf| [FILES, MANIFESTS].map(|name| directory.join(name));
        let folders = self.directory.iter().flat_map(folders);
        let entries = folders.flat_map(std::fs::read_dir).flatten().flatten();
        let is_left_over = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            let is_copy = manifest::position(&name) == Some(Position::new(0));
            name.contains('#') && !(is_copy && age() < Some(MAX_COPY_PAUSE))
        };
        entries
            .filter(is_left_over)
            .map(|entry| entry.path())
            .collect()
    }
}

pub fn path(folder: &str, name: &str) -> Path {
    Path::from_iter([folder, name])
}

pub fn failure<E: std::error::Error + Send + Sync + 'static>(
    action: &str,
    path: &Path,
) -> impl FnOnce(E) -> Error + use<E> {
    let what = format!("cannot {action} {path} among the snapshots");
    move |cause| {
        let kind = ErrorKind::full_if(lacks_room(&cause));
        Error::new(kind, format!("{what}: {cause}")).caused_by(cause)
    }
}

fn lacks_room(error: &(dyn std::error::Error + 'static)) -> bool {
    causes(error).any(|cause| {
        cause.downcast_ref().is_some_and(is_out_of_space)
            || matches!(cause.downcast_ref(), Some(LogError::Full(_)))
    })
}

fn unless_absent<T>(found: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match found {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        found => found.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn a_lack_of_room_is_found_however_it_is_wrapped() {
        let causes: [(Box<dyn std::error::Error + Send + Sync>, _); 3] = [
            (
                io::Error::from(io::ErrorKind::QuotaExceeded).into(),
                ErrorKind::Full,
            ),
            (LogError::Full("a quota".into()).into(), ErrorKind::Full),
            (io::Error::other("an outage").into(), ErrorKind::Unavailable),
        ];
        for (source, kind) in causes {
            let store = "a test";
            let wrapped = io::Error::other(object_store::Error::Generic { store, source });
            assert_eq!(failure("write", &FILES.into())(wrapped).kind(), kind);
        }
    }
}
