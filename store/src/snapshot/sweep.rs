//! Deleting what no kept snapshot needs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use pagewake_proto::Manifest;
use pagewake_recoverylog::Position;

use super::manifest::{self, MANIFESTS};
use super::repository::{self, FILES, SnapshotRepository};
use crate::error::Result;

/// What was in a repository at some moment. Nothing that came later is deleted.
pub struct Listing {
    pub manifests: Vec<String>,
    files: Vec<String>,
}

impl Listing {
    pub fn of(repository: &SnapshotRepository) -> Result<Self> {
        Ok(Self {
            manifests: repository.list(MANIFESTS)?.into_keys().collect(),
            files: repository.list(FILES)?.into_keys().collect(),
        })
    }

    /// Deletes what is not `kept` or pinned, if it is from before the kept snapshot at position `before`.
    /// Anything later may be part of a snapshot that another node is about to trim the log to.
    pub fn sweep(
        &self,
        repository: &SnapshotRepository,
        kept: &BTreeMap<String, Manifest>,
        before: Position,
        now: SystemTime,
    ) -> Result<()> {
        let pinned = repository.pinned(now).unwrap_or_else(|error| {
            tracing::warn!("keeping all snapshot files, since any may be pinned: {error}");
            self.files.iter().cloned().collect()
        });
        let files = kept.values().flat_map(|manifest| &manifest.files);
        let named: BTreeSet<_> = files.map(|file| &file.object).chain(&pinned).collect();
        let manifests = (self.manifests.iter()).filter(|name| !kept.contains_key(*name));
        let files = self.files.iter().filter(|name| !named.contains(name));
        // Manifests first, so that none is left without its files.
        (manifests.map(|name| (MANIFESTS, name)))
            .chain(files.map(|name| (FILES, name)))
            .filter(|(_, name)| manifest::position_of(name) < before)
            .try_for_each(|(folder, name)| repository.delete(repository::path(folder, name)))
    }
}
