//! What a replay starts from: the page directory, a snapshot or nothing.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagewake_recoverylog::{Player, Position};

use super::in_place::InPlace;
use crate::context::StoreContext;
use crate::directory::remove_tree;
use crate::error::Result;
use crate::pages::partial::BlockSource;
use crate::pages::rocks::PageDirectory;
use crate::pages::rocks_snapshot::RocksSnapshot;
use crate::snapshot::repository::SnapshotRepository;

/// How often a copy of a page directory is tried, since a live writer can delete a file under it.
const COPY_ATTEMPTS: usize = 10;

/// What a replay starts from.
#[derive(Clone, Debug, PartialEq)]
pub enum Base {
    Pages(PathBuf),
    Snapshot(String),
    Nothing,
}

/// A base, as a page directory.
pub struct Opened {
    pub on_disk: RocksSnapshot,
    pub path: PathBuf,
    /// Where it gets the blocks that it lacks, unless it was partial before.
    pub source: Option<Arc<dyn BlockSource>>,
    /// Set if the log has been read to its head.
    pub player: Option<Player>,
}

/// Opens a base as a page directory: the store's own if the context holds its lock, or else a
/// scratch one. A snapshot may be opened together with records after it, up to `last`.
pub fn open_base(
    context: &StoreContext,
    repository: &SnapshotRepository,
    base: &Base,
    last: Position,
) -> Result<Opened> {
    let manifest = match base {
        Base::Snapshot(name) => repository.manifest(name)?,
        Base::Pages(path) => {
            return match context.lock() {
                Some(lock) => open(context, path.clone(), lock),
                None => create(context, |copy| copy_pages(context, path, copy)),
            };
        }
        Base::Nothing => return create(context, |_| Ok(())),
    };
    let Some(state) = &manifest.state else {
        let progress = &context.config.progress;
        return create(context, |path| {
            repository.fetch_checkpoint(&manifest, path, progress)
        });
    };
    let mut in_place = InPlace::open(context, repository, &manifest, state)?;
    let Opened { on_disk, path, .. } = create(context, |_| Ok(()))?;
    let started = in_place.start(context, state, on_disk, last);
    let (on_disk, player) = started.inspect_err(|_| remove_tree(&path))?;
    Ok(Opened {
        on_disk,
        path,
        source: Some(Arc::new(in_place)),
        player,
    })
}

/// Makes a new page directory, of the files that `fill` puts at a path.
fn create(context: &StoreContext, fill: impl FnOnce(&Path) -> Result<()>) -> Result<Opened> {
    let Some(lock) = context.lock() else {
        let scratch = context.directory.scratch()?;
        let path = scratch.path().join("pages");
        fill(&path)?;
        return open(context, path, Arc::new(scratch));
    };
    let unfinished = context.directory.unfinished_pages()?;
    fill(&unfinished).inspect_err(|_| remove_tree(&unfinished))?;
    let path = context.directory.adopt_pages()?;
    open(context, path.clone(), lock).inspect_err(|_| remove_tree(&path))
}

fn open(context: &StoreContext, path: PathBuf, keep: Arc<dyn Any + Send + Sync>) -> Result<Opened> {
    Ok(Opened {
        on_disk: RocksSnapshot::open(&path, context.cache.clone(), keep)?,
        path,
        source: None,
        player: None,
    })
}

/// Reads a page directory without changing it, even while its primary runs.
pub fn observe_pages(context: &StoreContext, path: &Path) -> Result<RocksSnapshot> {
    let observe =
        || RocksSnapshot::newest(&PageDirectory::observe(path, context.directory.scratch()?)?);
    (1..COPY_ATTEMPTS).fold(observe(), |outcome, _| outcome.or_else(|_| observe()))
}

fn copy_pages(context: &StoreContext, original: &Path, copy: &Path) -> Result<()> {
    let pages = observe_pages(context, original)?;
    pages.directory().checkpoint(copy)
}
