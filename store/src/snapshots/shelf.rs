//! The place where one store's snapshots are kept.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use pagewake_proto::Manifest;
use pagewake_recoverylog::{Backend, Bookmark, Location, Position, Slot, StoreId, runtime};
use serde::{Deserialize, Serialize};

use super::manifest;
use crate::{Error, ErrorKind, Result};

pub(super) const FILES: &str = "files";
pub(super) const MANIFESTS: &str = "manifests";
/// Beside the log, if the snapshots are not.
const POINTER: &str = "elsewhere.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct Pointer {
    url: String,
    /// The folder at that URL, so that stores can share it.
    store: String,
}

#[derive(Clone)]
pub struct Shelf {
    pub(super) objects: Arc<dyn ObjectStore>,
    pub(super) directory: Option<PathBuf>,
}

impl Shelf {
    /// Finds the shelf that a log uses. `url` overrides the place that it points to.
    pub fn locate(log: &dyn Backend, url: Option<&str>) -> Result<Self> {
        let beside = Self::beside(log)?;
        match beside.pointer()? {
            Some(pointer) => Self::at(
                &Location::parse(url.unwrap_or(&pointer.url))?,
                &pointer.store,
            ),
            None => Ok(beside),
        }
    }

    /// Refuses a place that would leave the store's snapshots behind.
    pub fn check_choice(log: &dyn Backend, url: &str) -> Result<()> {
        let (beside, location) = (Self::beside(log)?, Location::parse(url)?);
        let is_sound = match beside.pointer()? {
            None => location
                .open_snapshots()
                .map(drop)
                .map_err(Error::from)
                .and(beside.is_empty())?,
            Some(pointer) if pointer.url == location.to_string() => true,
            Some(pointer) => {
                !Self::at(&location, &pointer.store)?.is_empty()?
                    || Self::locate(log, None)?.is_empty()?
            }
        };
        is_sound.then_some(()).ok_or_else(|| {
            Error::config(format_args!(
                "this store already keeps its snapshots in another place than {location}"
            ))
        })
    }

    /// Makes the log point to `url`.
    pub fn choose(log: &dyn Backend, url: &str, store: StoreId) -> Result<()> {
        let beside = Self::beside(log)?;
        let pointer = Pointer {
            url: Location::parse(url)?.to_string(),
            store: store.to_string(),
        };
        if beside.pointer()?.as_ref() == Some(&pointer) {
            return Ok(());
        }
        beside.put(
            POINTER.into(),
            serde_json::to_vec(&pointer).map_err(Error::config)?,
        )
    }

    fn beside(log: &dyn Backend) -> Result<Self> {
        let place = log.snapshot_place()?;
        Ok(Self {
            objects: place.objects,
            directory: place.directory,
        })
    }

    fn at(location: &Location, store: &str) -> Result<Self> {
        let place = location.open_snapshots()?;
        Ok(Self {
            objects: Arc::new(PrefixStore::new(place.objects, store)),
            directory: place.directory.map(|directory| directory.join(store)),
        })
    }

    fn pointer(&self) -> Result<Option<Pointer>> {
        let damaged =
            |cause| Error::damaged(format_args!("{POINTER} beside the log is damaged: {cause}"));
        let bytes = self.get(POINTER.into())?;
        bytes
            .map(|bytes| serde_json::from_slice(&bytes).map_err(damaged))
            .transpose()
    }

    fn is_empty(&self) -> Result<bool> {
        Ok(self.manifests()?.is_empty())
    }

    /// The names of all manifests, newest first. Not all of them need count.
    pub fn manifests(&self) -> Result<Vec<String>> {
        let names = self.list(MANIFESTS)?.into_keys().rev();
        Ok(names
            .filter(|name| manifest::position(name).is_some())
            .collect())
    }

    pub fn position_of(name: &str) -> Position {
        manifest::position(name).unwrap_or_default()
    }

    pub fn manifest(&self, name: &str) -> Result<Manifest> {
        let missing = || Error::damaged(format_args!("the snapshot manifest {name} is missing"));
        manifest::decode(name, &self.get(path(MANIFESTS, name))?.ok_or_else(missing)?)
    }

    /// For a last append that was cut off. No record follows it, so none counts such a snapshot.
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
        Ok(self
            .list(FILES)?
            .values()
            .chain(self.list(MANIFESTS)?.values())
            .sum())
    }

    /// The names and sizes in a folder.
    pub(super) fn list(&self, folder: &'static str) -> Result<BTreeMap<String, u64>> {
        let objects = self.objects.clone();
        let listing = async move {
            let found = objects.list(Some(&folder.into()));
            found
                .map_ok(|meta| {
                    (
                        meta.location.filename().unwrap_or_default().into(),
                        meta.size,
                    )
                })
                .try_collect()
                .await
        };
        runtime::block_on(listing).map_err(failure("list", &folder.into()))
    }

    fn get(&self, path: Path) -> Result<Option<Bytes>> {
        let (objects, wanted) = (self.objects.clone(), path.clone());
        match runtime::block_on(async move { objects.get(&wanted).await?.bytes().await }) {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            fetched => fetched.map(Some).map_err(failure("read", &path)),
        }
    }

    pub(super) fn put(&self, path: Path, bytes: Vec<u8>) -> Result<()> {
        let objects = self.objects.clone();
        runtime::block_on(async move {
            objects
                .put(&path, bytes.into())
                .await
                .map(drop)
                .map_err(failure("write", &path))
        })
    }

    pub(super) fn delete(&self, path: Path) -> Result<()> {
        let objects = self.objects.clone();
        runtime::block_on(async move {
            match objects.delete(&path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                deleted => deleted.map_err(failure("delete", &path)),
            }
        })
    }

    /// The half-written files of `object_store`'s local backend, which its listings hide.
    pub(super) fn staged_files(&self) -> Vec<PathBuf> {
        let folders = self
            .directory
            .iter()
            .flat_map(|directory| [FILES, MANIFESTS].map(|name| directory.join(name)));
        let entries = folders.flat_map(std::fs::read_dir).flatten().flatten();
        let staged = entries.filter(|entry| entry.file_name().as_encoded_bytes().contains(&b'#'));
        staged.map(|entry| entry.path()).collect()
    }
}

pub(super) fn path(folder: &str, name: &str) -> Path {
    Path::from_iter([folder, name])
}

pub(super) fn failure<E: std::fmt::Display>(
    action: &str,
    path: &Path,
) -> impl FnOnce(E) -> Error + use<E> {
    let what = format!("cannot {action} {path} among the snapshots");
    move |cause| Error::new(ErrorKind::Unavailable, format_args!("{what}: {cause}"))
}
