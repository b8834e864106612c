//! Where a snapshot's files are. A branch borrows packs from its parents, until it has copies.

use std::collections::{BTreeMap, BTreeSet};

use pagewake_proto::{Borrowed, ManifestFile, Place};

use super::repository::{FILES, SnapshotRepository};
use crate::error::{Error, Result};

/// Where one file is to be read.
#[derive(Clone)]
pub struct Home {
    pub repository: SnapshotRepository,
    pub object: String,
    pub size: u64,
    /// For a borrowed file: where the branch has it once it is detached.
    pub copy: Option<Box<Home>>,
}

impl Home {
    pub fn is_borrowed(&self) -> bool {
        self.copy.is_some()
    }

    /// How a branch names this.
    pub fn as_borrowed(&self) -> Borrowed {
        Borrowed {
            place: Some(self.repository.place.clone()),
            object: self.object.clone(),
        }
    }

    pub fn damaged(&self, what: &str) -> Error {
        let (object, url) = (&self.object, &self.repository.place.url);
        Error::damaged(match self.is_borrowed() {
            true => format!(
                "the snapshot file {object}, which this branch borrows from {url}, {what}. \
                 Has its parent been moved or deleted, or has the branch been dropped there?"
            ),
            false => format!("the snapshot file {object} {what}"),
        })
    }
}

impl SnapshotRepository {
    pub fn homes<'a>(
        &self,
        files: impl IntoIterator<Item = &'a ManifestFile> + Clone,
    ) -> Result<Vec<Home>> {
        let own = match files
            .clone()
            .into_iter()
            .any(|file| file.borrowed.is_some())
        {
            true => self.list(FILES)?,
            false => BTreeMap::new(),
        };
        let home = |file: &ManifestFile| {
            let borrowed = file
                .borrowed
                .as_ref()
                .filter(|_| !own.contains_key(&file.object));
            let here = Home {
                repository: self.clone(),
                object: file.object.clone(),
                size: file.size,
                copy: None,
            };
            let Some(Borrowed { place, object }) = borrowed else {
                return Ok(here);
            };
            Ok(Home {
                repository: self.parent(&place.clone().unwrap_or_default())?,
                object: object.clone(),
                size: file.size,
                copy: Some(Box::new(here)),
            })
        };
        files.into_iter().map(home).collect()
    }

    /// The repository of a store that this one was branched from. They have the same data key.
    pub fn parent(&self, place: &Place) -> Result<Self> {
        self.at(place.clone(), None).map_err(|error| {
            let message = format!(
                "cannot reach this branch's parent at {}: {error}",
                place.url
            );
            Error::new(error.kind(), message).caused_by(error)
        })
    }

    pub fn dependence(&self) -> Result<Dependence> {
        let (mut files, mut parents) = (BTreeMap::new(), Vec::new());
        let mut seen = BTreeSet::new();
        // A primary may replace the snapshots while they are being read.
        while let mut unseen = self.manifests()?
            && !unseen.iter().all(|name| seen.contains(name))
        {
            unseen.retain(|name| seen.insert(name.clone()));
            for name in unseen {
                let manifest = self.sound_manifest(&name)?.unwrap_or_default();
                let borrowed = manifest
                    .files
                    .into_iter()
                    .filter(|file| file.borrowed.is_some());
                files.extend(borrowed.map(|file| (file.object.clone(), file)));
                if parents.is_empty() {
                    parents = manifest.parents;
                }
            }
        }
        let homes = self.homes(files.values())?;
        let found = files.into_values().zip(homes);
        let (files, homes) = found.filter(|(_, home)| home.is_borrowed()).unzip();
        Ok(Dependence {
            files,
            homes,
            parents,
        })
    }
}

/// What a branch's snapshots still read from its parents.
pub struct Dependence {
    pub files: Vec<ManifestFile>,
    /// Where each of those is.
    pub homes: Vec<Home>,
    /// Every place in which the branch may have a pin.
    pub parents: Vec<Place>,
}

impl Dependence {
    /// The parents that have any of the files.
    pub fn needed_parents(&self) -> Vec<Place> {
        let is_needed = |place: &&Place| {
            self.homes
                .iter()
                .any(|home| home.repository.place == **place)
        };
        self.parents.iter().filter(is_needed).cloned().collect()
    }
}
