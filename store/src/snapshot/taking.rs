//! Taking a snapshot, and trimming what it makes needless.

use std::collections::BTreeMap;

use pagewake_proto::{Catalog, Manifest, ManifestFile, SnapshotRef};
use pagewake_recoverylog::Position;

use super::checking;
use super::manifest::{self, name_of};
use super::marker::MARKERS;
use super::packing::Plan;
use super::repository::{self, SnapshotRepository};
use super::retention::{self, Retention};
use super::sweep::Listing;
use crate::context::StoreContext;
use crate::error::{Error, ErrorKind, Result};
use crate::pages::page_store::PageStore;
use crate::pages::version::Version;

/// The log never takes more bytes than this for each unit of replay cost.
const MAX_LOG_BYTES_PER_COST: u64 = 4;
/// This part of a budget is left for the log to grow into until the next snapshot.
const BUDGET_PER_RESERVE: u64 = 8;

/// What one primary remembers between its snapshots.
#[derive(Default)]
pub struct Snapshotter {
    /// A requested snapshot has read the log up to here.
    checked: Position,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Trigger {
    Due,
    /// The user asked for it, perhaps after `verify` failed, so the kept snapshots and log are
    /// checked too.
    Requested,
}

impl Snapshotter {
    /// Takes a snapshot of what `page_store` has flushed, and returns its position. `log_catalog`
    /// returns once the log holds the catalog, which proves that this node was still the primary.
    pub fn take(
        &mut self,
        context: &StoreContext,
        repository: &SnapshotRepository,
        page_store: &PageStore,
        trigger: Trigger,
        log_catalog: impl FnOnce(Catalog) -> Result<()>,
    ) -> Result<Position> {
        let (on_disk, catalog, retention) = page_store.inspect(|version| {
            let retention = Retention::of(version.handoff.retain_seconds);
            (version.on_disk.clone(), version.catalog.clone(), retention)
        })?;
        let (bookmark, flushed) = (on_disk.bookmark(), Version::new(on_disk));
        let position = bookmark.chain.position;

        let marker = repository.marker()?;
        let reached = (marker.as_deref()).filter(|name| manifest::position_of(name) <= position);
        let mut catalog = repository.apply_marker(&catalog, reached)?;
        let mut manifests = read_manifests(repository, &catalog)?;
        if trigger == Trigger::Requested {
            let damaged = checking::damaged_files(repository, manifests.values())?;
            for fault in damaged.values() {
                tracing::warn!("giving up the snapshots that need a file: {fault}");
            }
            let is_damaged = |file: &ManifestFile| damaged.contains_key(&file.object);
            manifests.retain(|_, kept| !kept.files.iter().any(is_damaged));
        }
        let earlier = manifests.values().next_back();
        let mut manifest = Plan::after(earlier, &flushed, repository)?
            .merge(&flushed)
            .write(context, repository, &flushed, flushed.state(bookmark))
            .map_err(|error| match flushed.on_disk.is_partial() {
                true => error,
                false => with_advice(error),
            })?;
        manifest.parents = earlier.map_or(Vec::new(), |earlier| earlier.parents.clone());
        repository.put_manifest(&manifest)?;
        let (newest, data_bytes) = (SnapshotRef::from(&manifest), flushed.total_bytes());
        let pages = flushed.on_disk.directory().clone();
        drop(flushed);
        (catalog.snapshots).retain(|snapshot| manifests.contains_key(&name_of(snapshot)));
        manifests.insert(manifest::name(&bookmark), manifest);

        let (listing, staged) = (Listing::of(repository)?, repository.staged_files());

        let log_start = horizon_cost(&catalog);
        let now = context.config.environment.now();
        catalog = retention::next_catalog(&catalog, newest, now, retention.period());
        if !retention.period().is_zero() {
            checking::drop_trimmed(context, &mut catalog);
        }
        if let Some(budget) = retention.budget_bytes(&context.config.tuning, data_bytes) {
            fit_budget(context, &mut catalog, &manifests, log_start, budget)?;
            if trigger == Trigger::Requested {
                checking::trim_past_damage(context, &mut catalog, self.checked)?;
            }
        }
        log_catalog(catalog.clone())?;
        if trigger == Trigger::Requested {
            self.checked = position;
        }

        // Whoever put a new marker may have deleted files that this snapshot shares.
        let markers = repository.list(MARKERS)?;
        let is_new =
            |name: &String| Some(name) > marker.as_ref() && manifest::position(name).is_some();
        if markers.keys().any(is_new) {
            return Err(Error::unavailable(
                "another node trimmed the full log during this snapshot: take it again",
            ));
        }
        manifests.retain(|name, _| catalog.snapshots.iter().any(|kept| name_of(kept) == *name));
        listing.sweep(repository, &manifests, position, now)?;
        for path in staged {
            let _ = std::fs::remove_file(path);
        }
        // The horizon's own slot stays, to prove that the snapshot and the log belong together.
        if let Some(horizon) = retention::horizon(&catalog) {
            context.log.trim(horizon.slot)?;
            for name in markers.keys() {
                if manifest::position_of(name) <= horizon.chain.position {
                    repository.delete(repository::path(MARKERS, name))?;
                }
            }
        }
        pages.compact_shrunk_files();
        tracing::debug!(%position, "took a snapshot");
        Ok(position)
    }
}

fn with_advice(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Damaged => Error::damaged(format!(
            "{error}. If verify names only the page directory, close the store and delete that"
        ))
        .caused_by(error),
        _ => error,
    }
}

/// The manifests of the catalog's snapshots, except those that are damaged.
fn read_manifests(
    repository: &SnapshotRepository,
    catalog: &Catalog,
) -> Result<BTreeMap<String, Manifest>> {
    let mut manifests = BTreeMap::new();
    for name in catalog.snapshots.iter().map(name_of) {
        match repository.manifest(&name) {
            Ok(manifest) => drop(manifests.insert(name, manifest)),
            Err(error) if error.is_damage() => {
                tracing::warn!("giving up a snapshot: {error}")
            }
            Err(error) => return Err(error),
        }
    }
    Ok(manifests)
}

fn horizon_cost(catalog: &Catalog) -> u64 {
    let oldest = catalog.snapshots.first().filter(|_| catalog.trimmed);
    oldest.map_or(0, |oldest| oldest.replay_cost)
}

/// Shortens the history until its log and snapshots fit. `start` is the replay cost at which the
/// log now starts.
fn fit_budget(
    context: &StoreContext,
    catalog: &mut Catalog,
    manifests: &BTreeMap<String, Manifest>,
    start: u64,
    budget: u64,
) -> Result<()> {
    let end = (catalog.snapshots.last()).map_or(0, |newest| newest.replay_cost);
    let fits = |catalog: &Catalog, bytes_per_cost: f64| {
        let kept = (catalog.snapshots.iter()).filter_map(|kept| manifests.get(&name_of(kept)));
        let files = kept.flat_map(|manifest| &manifest.files);
        let sizes: BTreeMap<_, _> = files.map(|file| (&file.object, file.size)).collect();
        let log_bytes = end.saturating_sub(horizon_cost(catalog)) as f64 * bytes_per_cost;
        sizes.values().sum::<u64>() + log_bytes as u64 <= budget - budget / BUDGET_PER_RESERVE
    };
    // Measuring a log on S3 lists all of it, so that is done only when it can matter.
    if !fits(catalog, MAX_LOG_BYTES_PER_COST as f64) {
        let measured = context.log.stored_bytes()? as f64 / end.saturating_sub(start).max(1) as f64;
        retention::shorten(catalog, |catalog| fits(catalog, measured));
    }
    Ok(())
}
