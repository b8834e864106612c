//! Making room in a log that is too full to take even a catalog record.
//!
//! The horizon moves to a snapshot that exists, or to one that a reader makes from the log. No
//! record is appended, so nothing here proves that this node is still the primary. It is safe
//! beside a successor's snapshot for these reasons:
//!
//! - A snapshot made here shares no file, and a sweep spares everything from its own position on.
//!   So the successor deletes it only once it has a later one.
//! - The marker goes in the repository before anything is deleted. A snapshot that starts after
//!   that shares no file with those that are given up. One that started earlier either meets the
//!   marker before it deletes anything, or has stored its manifest in time to be spared here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pagewake_recoverylog::{Bookmark, LogError, Slot};

use super::claiming::claim_repository;
use super::shipping::ship_snapshot;
use crate::context::StoreContext;
use crate::error::{ErrorKind, Result};
use crate::recovery::follower::Follower;
use crate::recovery::history::History;
use crate::snapshot::marker::MARKERS;
use crate::snapshot::repository::{self, SnapshotRepository};
use crate::snapshot::retention::{self, bookmarks};
use crate::snapshot::sweep::Listing;
use crate::snapshot::{checking, manifest};

/// How many places in the log are considered for a new snapshot.
const CANDIDATES: u64 = 64;

/// Gives up the oldest history that was not promised by an explicit retention, and returns whether
/// that freed any of the log. Each call gives up one step. It must not run beside a snapshot of
/// the same node.
pub fn free_log_space(context: &Arc<StoreContext>) -> Result<bool> {
    let (reader, last_handoff) = (context.reader(), *context.last_handoff.lock());
    let history = History::read(&reader)?;
    // A later primary may have promised a longer retention, and frees space by itself.
    if history.head.epoch != last_handoff.position {
        return Ok(false);
    }
    let remembered = last_handoff.retain_seconds.map(Duration::from_secs);
    let promised = context.config.retain.or(remembered).unwrap_or_default();
    let (repository, horizon) = (claim_repository(context)?, history.horizon());
    let expired = |mut places: Vec<Bookmark>| {
        let now = context.config.environment.now();
        places.truncate(retention::count_expired(&places, now, promised));
        places.retain(|place| place.slot > horizon.slot.max(Slot::FIRST));
        places
    };

    for place in expired(bookmarks(&history.catalog).collect()) {
        if !is_whole(&repository, &place)? {
            continue;
        }
        match move_horizon(context, &repository, &horizon, &place) {
            Ok(false) => {}
            // That freed too little even for the marker.
            Err(error) if error.kind() == ErrorKind::Full => {}
            moved => return moved,
        }
    }
    // A new snapshot costs a copy of the data, so these steps are large: a half, or else all.
    let places = expired(slot_ends(context, horizon)?);
    let mut steps = Vec::from_iter(places.get(places.len() / 2));
    steps.extend(places.last());
    steps.dedup();
    for place in steps {
        if !is_whole(&repository, place)? {
            let last = place.chain.position;
            let follower = Follower::recover_from(&reader, last, |_| Ok(history.bases_for(last)))?;
            ship_snapshot(follower, &repository)?;
        }
        // No catalog names this snapshot, so it must not become the horizon without a marker.
        repository.put_marker(&manifest::name(place))?;
        if move_horizon(context, &repository, &horizon, place)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether there is a snapshot at `place` from which the store can be recovered.
fn is_whole(repository: &SnapshotRepository, place: &Bookmark) -> Result<bool> {
    let manifest = repository.sound_manifest(&manifest::name(place))?;
    Ok(manifest.is_some() && checking::damaged_files(repository, &manifest)?.is_empty())
}

/// Places at even distances between `start` and the head, and the head itself.
fn slot_ends(context: &StoreContext, start: Bookmark) -> Result<Vec<Bookmark>> {
    let distance = context.log.stored_bytes()? / CANDIDATES;
    let mut player = context.player(start);
    let (mut places, mut head, mut bytes) = (Vec::new(), None, 0);
    while let Some(played) = player.play_backlog()? {
        bytes += played.stored_bytes as u64;
        head = played.bookmark.or(head);
        if played.bookmark.is_some() && bytes >= distance {
            places.extend(head.take());
            bytes = 0;
        }
    }
    places.extend(head);
    Ok(places)
}

/// Gives up everything before the snapshot at `new`, unless that would free none of the log.
fn move_horizon(
    context: &StoreContext,
    repository: &SnapshotRepository,
    old: &Bookmark,
    new: &Bookmark,
) -> Result<bool> {
    let name = manifest::name(new);
    // The repository may share the log's disk or quota, and have room only after the trim.
    let marked = repository.put_marker(&name);
    context.log.trim(new.slot)?;
    match context.log.read_backlog(old.slot.max(Slot::FIRST)) {
        Err(LogError::Trimmed { .. }) => marked.or_else(|_| repository.put_marker(&name))?,
        // A file log is trimmed by whole segments.
        Ok(_) => {
            return repository
                .delete(repository::path(MARKERS, &name))
                .map(|()| false);
        }
        Err(error) => return Err(error.into()),
    }
    tracing::warn!(
        "the log is full, so the history before position {} is given up",
        new.chain.position
    );
    let (listing, mut kept) = (Listing::of(repository)?, BTreeMap::new());
    for later in &listing.manifests {
        if manifest::position_of(later) >= new.chain.position {
            // Without this manifest there is no telling which files are needed.
            let Some(manifest) = repository.sound_manifest(later)? else {
                return Ok(true);
            };
            kept.insert(later.clone(), manifest);
        }
    }
    if kept.contains_key(&name) {
        let now = context.config.environment.now();
        listing.sweep(repository, &kept, new.chain.position, now)?;
    }
    Ok(true)
}
