//! Finding damage in the history that is kept, so that the next catalog can leave it behind.

use std::collections::BTreeMap;

use pagewake_proto::{Catalog, Manifest};
use pagewake_recoverylog::{Bookmark, LogError, Position, Slot};

use super::repository::SnapshotRepository;
use super::retention::horizon;
use crate::context::StoreContext;
use crate::error::{Error, Result};

/// The files of these snapshots that are missing or fail their checksums, each with its fault.
pub fn damaged_files<'a>(
    repository: &SnapshotRepository,
    manifests: impl IntoIterator<Item = &'a Manifest>,
) -> Result<BTreeMap<String, Error>> {
    let files = manifests.into_iter().flat_map(|manifest| &manifest.files);
    let files = BTreeMap::from_iter(files.map(|file| (&file.object, file)));
    let mut damaged = BTreeMap::new();
    for (file, home) in files
        .values()
        .zip(repository.homes(files.values().copied())?)
    {
        match home.read_through(file, |_| Ok(())) {
            Err(fault) if fault.is_damage() => drop(damaged.insert(file.object.clone(), fault)),
            read => read?,
        }
    }
    Ok(damaged)
}

/// Moves the horizon to where the log really starts, which is later if a full log was trimmed and
/// there was no room for a marker.
pub fn drop_trimmed(context: &StoreContext, catalog: &mut Catalog) {
    while catalog.snapshots.len() > usize::from(catalog.trimmed) {
        let start = horizon(catalog).map_or(Slot::FIRST, |oldest| oldest.slot);
        let read = context.log.read_backlog(start);
        if !matches!(read, Err(LogError::Trimmed { .. })) {
            break;
        }
        if std::mem::replace(&mut catalog.trimmed, true) {
            catalog.snapshots.remove(0);
        }
    }
}

/// As [`drop_trimmed`], for a reader, which must not pass over slots that were lost. So the log has
/// to start exactly at a snapshot, as only a trim leaves it.
pub fn find_unmarked_horizon(context: &StoreContext, catalog: &mut Catalog) {
    let mut moved = catalog.clone();
    drop_trimmed(context, &mut moved);
    if let Some(start) = horizon(&moved).filter(|_| moved != *catalog)
        && let before = context
            .log
            .read_backlog(Slot(start.slot.0 - 1).max(Slot::FIRST))
        && matches!(before, Err(LogError::Trimmed { .. }))
    {
        *catalog = moved;
    }
}

/// Moves the horizon past the last damaged record before the newest snapshot. The log up to
/// `checked` is not read again.
pub fn trim_past_damage(
    context: &StoreContext,
    catalog: &mut Catalog,
    checked: Position,
) -> Result<()> {
    let bookmark = |index: usize| Bookmark::from(&catalog.snapshots[index].bookmark);
    for index in (usize::from(catalog.trimmed)..catalog.snapshots.len()).rev() {
        let start = index.checked_sub(1).map(bookmark).unwrap_or_default();
        let end = bookmark(index).chain.position;
        match read_through(context, start, end.get()) {
            Err(damage) if damage.is_damage() => {
                tracing::warn!("giving up the history before position {end}, because {damage}");
                catalog.snapshots.drain(..index);
                catalog.trimmed = true;
                break;
            }
            read => read?,
        }
        if start.chain.position <= checked {
            break;
        }
    }
    Ok(())
}

fn read_through(context: &StoreContext, start: Bookmark, last: u64) -> Result<()> {
    let mut player = context.player(start);
    while player.tip().chain.position.get() < last && player.play_backlog()?.is_some() {}
    Ok(())
}
