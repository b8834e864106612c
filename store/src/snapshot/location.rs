//! Which place holds a log's snapshots, and whether that place is this log's alone.
//!
//! Snapshots lie beside the log, or in a folder elsewhere that a pointer beside the log names. A
//! copy of the log has the same pointer, and two logs that swept one folder would delete each
//! other's files. So the pointer also records which log it was written for. Any other log only
//! reads that folder, and copies its snapshots to a new one before it writes. Mistaking the
//! original for a copy costs only space, so in doubt a log is treated as a copy.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, UNIX_EPOCH};

use pagewake_proto::Place;
use pagewake_recoverylog::{Location, StoreId};
use serde::{Deserialize, Serialize};

use super::manifest::MANIFESTS;
use super::repository::SnapshotRepository;
use crate::context::StoreContext;
use crate::error::{Error, Result};

/// Beside the log, if the snapshots are not.
const POINTER: &str = "elsewhere.json";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Pointer {
    pub url: String,
    /// The folder at that URL, so that stores can share it. It starts with the store's identity.
    #[serde(rename = "store")]
    pub folder: String,
    pub owner: Option<Owner>,
}

/// What tells a log from its copies.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub log: String,
    /// The inode and creation time of a file log's directory.
    inode: Option<(u64, Option<Duration>)>,
}

impl Owner {
    /// `None` for a stream, which cannot be copied under another name, and whose URL varies.
    pub(crate) fn of(log: &Location) -> Option<Self> {
        let stored = log.to_stored();
        if let Location::File(directory) = log {
            let inode = directory.metadata().ok().map(|found| {
                let created = found.created().ok();
                let created = created.and_then(|at| at.duration_since(UNIX_EPOCH).ok());
                (found.ino(), created)
            });
            return Some(Self { log: stored, inode });
        }
        let (log, inode) = (stored.split('?').next()?.to_owned(), None);
        log.starts_with("s3:").then_some(Self { log, inode })
    }

    /// Whether `other` is this log, perhaps after a rename. A clone of a file system keeps inodes
    /// too, but leaves the original where it was.
    fn is(&self, other: &Self) -> bool {
        let has_left = || {
            let path = self.log.strip_prefix("file://");
            path.is_some_and(|path| std::fs::exists(path).is_ok_and(|exists| !exists))
        };
        self.inode == other.inode && (self.log == other.log || has_left())
    }
}

impl Pointer {
    pub(crate) fn is_for(&self, log: &Location) -> bool {
        match (&self.owner, Owner::of(log)) {
            (Some(owner), Some(ours)) => owner.is(&ours),
            // An older release, which records no owner, may be a standby of a network log, and
            // would point back to the old folder. A file log has one writer at a time.
            _ => !matches!(log, Location::File(_)),
        }
    }

    /// `url` overrides the place that this points to.
    pub(crate) fn open(
        &self,
        beside: &SnapshotRepository,
        url: Option<&str>,
    ) -> Result<SnapshotRepository> {
        let place = Place {
            url: self.url.clone(),
            folder: self.folder.clone(),
        };
        beside.at(place, url)
    }
}

impl StoreContext {
    /// Finds the repository that the log uses. It is looked up each time, since a primary may move
    /// it.
    pub fn repository(&self) -> Result<SnapshotRepository> {
        let beside = self.repository_beside_log()?;
        let Some(pointer) = beside.pointer()? else {
            return Ok(beside);
        };
        Ok(SnapshotRepository {
            guest_log: (!pointer.is_for(&self.log_location)).then(|| self.log.clone()),
            ..pointer.open(&beside, self.config.snapshots.as_deref())?
        })
    }

    /// As [`Self::repository`], for a caller that is no primary and is to write there.
    pub fn own_repository(&self) -> Result<SnapshotRepository> {
        let repository = self.repository()?;
        match repository.guest_log {
            None => Ok(repository),
            Some(_) => Err(Error::config(
                "this store is a copy that still shares its snapshots: open it for writes first",
            )),
        }
    }

    pub fn repository_beside_log(&self) -> Result<SnapshotRepository> {
        let found = (self.connections).to("the log", || self.log.snapshot_place())?;
        let location = found.directory.clone().map(Location::File);
        Ok(SnapshotRepository {
            objects: found.objects,
            directory: found.directory,
            guest_log: None,
            place: Place {
                url: location.as_ref().unwrap_or(&self.log_location).to_stored(),
                folder: String::new(),
            },
            cipher: self.log.cipher(),
            connections: self.connections.clone(),
        })
    }
}

impl SnapshotRepository {
    /// Refuses a place that would leave the store's snapshots behind.
    pub fn check_choice(context: &StoreContext, url: &str) -> Result<()> {
        let beside = context.repository_beside_log()?;
        let pointer = beside.pointer()?;
        let location = Location::parse_or_recall(url, pointer.as_ref().map(|old| &*old.url))?;
        let is_sound = match pointer {
            None => {
                (context.connections).to(&location.to_stored(), || location.open_snapshots())?;
                beside.is_empty()?
            }
            Some(pointer) if pointer.url == location.to_stored() => true,
            Some(pointer) => {
                !pointer.open(&beside, Some(url))?.is_empty()?
                    || pointer.open(&beside, None)?.is_empty()?
            }
        };
        is_sound.then_some(()).ok_or_else(|| {
            Error::config(format!(
                "this store already keeps its snapshots in another place than {location}"
            ))
        })
    }

    /// Whether the log points to `url`.
    pub fn is_chosen(context: &StoreContext, url: &str) -> Result<bool> {
        let Some(pointer) = context.repository_beside_log()?.pointer()? else {
            return Ok(false);
        };
        Ok(Location::parse_or_recall(url, Some(&pointer.url))?.to_stored() == pointer.url)
    }

    /// Makes the log point to `url`.
    pub fn choose(context: &StoreContext, url: &str, store: StoreId) -> Result<()> {
        let beside = context.repository_beside_log()?;
        let old = beside.pointer()?;
        let url = Location::parse_or_recall(url, old.as_ref().map(|old| &*old.url))?.to_stored();
        match old {
            Some(old) if old.url == url => Ok(()),
            Some(old) => beside.put_pointer(&Pointer { url, ..old }),
            None => beside.put_pointer(&Pointer {
                url,
                folder: store.to_string(),
                owner: None,
            }),
        }
    }

    pub(crate) fn pointer(&self) -> Result<Option<Pointer>> {
        let damaged =
            |cause| Error::damaged(format!("{POINTER} beside the log is damaged: {cause}"));
        let bytes = self.get(POINTER.into())?;
        bytes
            .map(|bytes| serde_json::from_slice(&bytes).map_err(damaged))
            .transpose()
    }

    pub(crate) fn put_pointer(&self, pointer: &Pointer) -> Result<()> {
        let bytes = serde_json::to_vec(pointer).map_err(Error::config)?;
        self.put(POINTER.into(), bytes)
    }

    pub(crate) fn is_empty(&self) -> Result<bool> {
        Ok(self.list(MANIFESTS)?.is_empty())
    }
}
