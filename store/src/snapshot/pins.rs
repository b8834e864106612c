//! Pins, which keep a sweep from deleting the packs that a reader or a branch uses.
//!
//! A sweep reads the pins after its catalog is in the log. So a pin holds for certain if, once it
//! is stored, the catalog still names its snapshot. A branch checks that. A reader does not wait
//! for its pin, and may have no right to store one. If it then loses a pack, it turns to another
//! snapshot or reports an error.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pagewake_proto::{Manifest, Pin, PinningBranch, Place};
use pagewake_recoverylog::{Environment, Location, StoreId, catch_panic, runtime};
use xxhash_rust::xxh3::xxh3_64;

use super::borrowing::Home;
use super::envelope;
use super::location::Owner;
use super::repository::{self, SnapshotRepository};
use crate::error::{Error, Result};

const PINS: &str = "pins";
const READER: &str = "reader-";
/// What a dead reader has pinned stays this long. It also allows for clocks that differ.
const TERM: Duration = Duration::from_secs(3600);
const RENEWAL: Duration = Duration::from_secs(600);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}

/// What one branch writes in its pins.
pub struct BranchPins {
    /// The name of its pin in each parent. A copy of a branch has another, and so pins of its own.
    id: String,
    branch: PinningBranch,
}

impl BranchPins {
    pub fn of(store: StoreId, directory: &Path, log: &Location) -> Self {
        let place = Owner::of(log).map(|owner| owner.log).unwrap_or_default();
        Self {
            id: format!("{:016x}", xxh3_64(format!("{store} {place}").as_bytes())),
            branch: PinningBranch {
                name: directory
                    .file_name()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into(),
                log: log.to_string(),
            },
        }
    }

    /// Puts a pin in each of the `parents`, for those of the files that are there.
    pub fn pin(&self, own: &SnapshotRepository, parents: &[Place], files: &[Home]) -> Result<()> {
        for parent in parents {
            let parent = own.parent(parent)?;
            let there = files
                .iter()
                .filter(|home| home.repository.place == parent.place);
            let pin = Pin {
                objects: there.map(|home| home.object.clone()).collect(),
                expires_seconds: 0,
                branch: Some(self.branch.clone()),
            };
            // A branch only ever borrows less, so a pin that is there covers all of this.
            if !parent.pin(&self.id).is_ok_and(|found| found.is_some()) {
                parent.put_pin(&self.id, &pin)?;
            }
        }
        Ok(())
    }

    pub fn unpin(&self, own: &SnapshotRepository, parents: &[Place]) -> Result<()> {
        (parents.iter()).try_for_each(|parent| own.parent(parent)?.unpin(&self.id))
    }
}

impl SnapshotRepository {
    fn pin(&self, name: &str) -> Result<Option<Pin>> {
        let path = repository::path(PINS, name);
        let decode = |bytes: bytes::Bytes| envelope::decode(path.as_ref(), &bytes, self.cipher());
        self.get(path.clone())?.map(decode).transpose()
    }

    fn put_pin(&self, name: &str, pin: &Pin) -> Result<()> {
        let path = repository::path(PINS, name);
        self.put(
            path.clone(),
            envelope::encode(path.as_ref(), pin, self.cipher()),
        )
    }

    pub fn unpin(&self, name: &str) -> Result<()> {
        self.delete(repository::path(PINS, name))
    }

    /// By their ids. One whose pin is damaged has an empty name.
    pub fn branches(&self) -> Result<BTreeMap<String, PinningBranch>> {
        let mut branches = BTreeMap::new();
        for id in self
            .list(PINS)?
            .into_keys()
            .filter(|id| !id.starts_with(READER))
        {
            let branch = match self.pin(&id) {
                Err(error) if error.is_damage() => Some(PinningBranch::default()),
                read => read?.and_then(|pin| pin.branch),
            };
            branches.extend(branch.map(|branch| (id, branch)));
        }
        Ok(branches)
    }

    /// The files that are pinned. This removes the pins that have expired.
    pub fn pinned(&self, now: SystemTime) -> Result<BTreeSet<String>> {
        let mut objects = BTreeSet::new();
        for name in self.list(PINS)?.into_keys() {
            match self.pin(&name) {
                Ok(None) => {}
                Ok(Some(pin)) if pin.branch.is_some() || pin.expires_seconds > seconds(now) => {
                    objects.extend(pin.objects)
                }
                Err(error) if !error.is_damage() || !name.starts_with(READER) => return Err(error),
                // One that stays is passed over again.
                _ => drop(self.unpin(&name)),
            }
        }
        Ok(objects)
    }
}

/// Keeps a snapshot's packs pinned until it is dropped.
pub struct ReaderPin {
    name: String,
    objects: Vec<String>,
    repository: SnapshotRepository,
    environment: Arc<dyn Environment>,
    is_stored: AtomicBool,
}

impl ReaderPin {
    pub fn start(
        repository: &SnapshotRepository,
        manifest: &Manifest,
        environment: &Arc<dyn Environment>,
    ) -> Arc<Self> {
        let pin = Arc::new(Self {
            name: format!("{READER}{:016x}", environment.random()),
            objects: manifest
                .files
                .iter()
                .map(|file| file.object.clone())
                .collect(),
            repository: repository.clone(),
            environment: environment.clone(),
            is_stored: false.into(),
        });
        // The primary might not be allowed to read or replace what another user has written there.
        let owner = |path: &Path| path.metadata().map(|found| found.uid()).ok();
        let is_ours = |directory: &Path| owner(directory) == owner("/proc/self".as_ref());
        if repository.directory.as_deref().is_none_or(is_ours) {
            let weak = Arc::downgrade(&pin);
            environment.spawn(Box::new(move || Self::renew(weak)));
        }
        pin
    }

    fn renew(weak: Weak<Self>) {
        let Some(this) = weak.upgrade() else { return };
        let pin = Pin {
            objects: this.objects.clone(),
            expires_seconds: seconds(this.environment.now() + TERM),
            branch: None,
        };
        let stored = catch_panic(|| this.repository.put_pin(&this.name, &pin));
        match stored.map_err(Error::from).flatten() {
            Ok(()) => this.is_stored.store(true, Ordering::Relaxed),
            Err(error) => tracing::debug!(%error, "cannot pin the snapshot that is being read"),
        }
        (this.environment).spawn_after(RENEWAL, Box::new(move || Self::renew(weak)));
    }
}

impl Drop for ReaderPin {
    fn drop(&mut self) {
        let (repository, name) = (self.repository.clone(), std::mem::take(&mut self.name));
        let release = move || drop(runtime::within(RELEASE_TIMEOUT, || repository.unpin(&name)));
        // A runtime's thread must not block. Any other does, since its process may be about to end.
        match (
            *self.is_stored.get_mut(),
            tokio::runtime::Handle::try_current(),
        ) {
            (false, _) => {}
            (true, Ok(_)) => self.environment.spawn(Box::new(release)),
            (true, Err(_)) => release(),
        }
    }
}
