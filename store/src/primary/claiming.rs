//! Gives the log's writer a repository in which it may put and delete.
//!
//! A copy of a log points to the same repository as the original, so it first moves its snapshots
//! to a new one.

use std::collections::BTreeSet;

use pagewake_proto::Manifest;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::shipping::ship_snapshot;
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::recovery::follower::Follower;
use crate::recovery::history::History;
use crate::snapshot::location::{Owner, Pointer};
use crate::snapshot::manifest;
use crate::snapshot::repository::SnapshotRepository;

/// The repository in which the log's writer may put and delete. A copy of a log gets a new one.
pub fn claim_repository(context: &StoreContext) -> Result<SnapshotRepository> {
    let beside = context.repository_beside_log()?;
    let Some(old) = beside.pointer()? else {
        return Ok(beside);
    };
    let mut new = Pointer {
        owner: Owner::of(&context.log_location),
        ..old.clone()
    };
    let is_copy = !old.is_for(&context.log_location);
    if is_copy {
        choose_folder(context, &beside, &mut new)?;
    }
    let repository = new.open(&beside, context.config.snapshots.as_deref())?;
    let has_moved_in = is_copy && copy_snapshots(&context.repository()?, &repository)?;
    if new != old {
        beside.put_pointer(&new)?;
    }
    if has_moved_in {
        replace_lost_horizon(context, &repository)?;
    }
    Ok(repository)
}

/// Picks the same folder after a failed attempt, so that retries leave no unused folders.
fn choose_folder(
    context: &StoreContext,
    beside: &SnapshotRepository,
    pointer: &mut Pointer,
) -> Result<()> {
    let owner = serde_json::to_vec(&pointer.owner).map_err(Error::config)?;
    let folder = pointer.folder.clone();
    let store = folder.split('-').next().unwrap_or_default();
    let ours = context.repository()?.manifests()?;
    for seed in 0.. {
        pointer.folder = format!("{store}-{:016x}", xxh3_64_with_seed(&owner, seed));
        // A log that has been overwritten by a fresh copy has left other snapshots in its folder.
        let found = pointer
            .open(beside, context.config.snapshots.as_deref())?
            .manifests()?;
        if found.iter().all(|name| ours.contains(name)) {
            break;
        }
    }
    Ok(())
}

/// Copies the snapshots that are ours and whole. Returns false if `from` was never used.
fn copy_snapshots(from: &SnapshotRepository, to: &SnapshotRepository) -> Result<bool> {
    let (marker, mut copied) = (from.marker()?, BTreeSet::new());
    let mut copy = |manifest: Manifest| {
        for (file, home) in manifest.files.iter().zip(from.homes(&manifest.files)?) {
            if !home.is_borrowed() && !copied.contains(&file.object) {
                to.copy(file, &home)?;
                copied.insert(file.object.clone());
            }
        }
        to.put_manifest(&manifest)
    };
    for name in from.manifests()? {
        match from.manifest(&name).and_then(&mut copy) {
            Ok(()) if marker.as_ref() == Some(&name) => to.put_marker(&name)?,
            // The original log may be trimming at this moment.
            Err(error) if error.is_damage() => {
                tracing::warn!("giving up a snapshot: {error}")
            }
            copied => copied?,
        }
    }
    Ok(!from.is_empty()?)
}

/// The original log knew nothing of this copy, and may have deleted the snapshot at its horizon.
/// Then the horizon moves to the next one, which is made from the page directory if need be.
fn replace_lost_horizon(context: &StoreContext, repository: &SnapshotRepository) -> Result<()> {
    let (reader, mut manifests) = (context.reader(), repository.manifests()?);
    let is_lost = match History::read(&reader).map(|history| history.horizon()) {
        Ok(horizon) => !horizon.is_start() && !manifests.contains(&manifest::name(&horizon)),
        Err(error) if error.is_damage() => manifests.is_empty(),
        Err(error) => return Err(error),
    };
    match manifests.pop() {
        _ if !is_lost => Ok(()),
        Some(oldest) => repository.put_marker(&oldest),
        None => repository.put_marker(&ship_snapshot(Follower::recover(reader)?, repository)?),
    }
}
