//! Proof that the log and the snapshots alone give the store back.

use std::path::PathBuf;
use std::sync::Arc;

use pagewake_recoverylog::Position;
use pagewake_vfs::{BLOCK_BYTES, Blocks, ZERO_BLOCK};

use crate::config::Progress;
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::pages::block_set::block_count;
use crate::pages::version::Version;
use crate::recovery::base::{Base, observe_pages, open_base};
use crate::recovery::follower::{Follower, HEAD, attach_source};
use crate::recovery::history::History;
use crate::recovery::lost_records;
use crate::snapshot::{checking, manifest};

/// What a successful [`Builder::verify`](crate::Builder::verify) covered.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verified {
    /// The last record replayed.
    pub position: Position,
    /// Records replayed, from the horizon on.
    pub records: u64,
    /// Snapshots whose every file was checked.
    pub snapshots: usize,
    /// Blocks of 4 KiB compared with the rebuilt store, in snapshots and the page directory.
    pub blocks: u64,
    /// Whether there was a page directory inside the horizon to compare.
    pub page_directory: bool,
    /// The databases that passed `integrity_check`. One whose schema needs the application's own
    /// collations or functions cannot take it, and is left out with a warning.
    pub databases: Vec<String>,
}

/// Replays the log from its horizon, and compares each copy of the pages with the result.
pub fn rebuild_and_compare(context: &Arc<StoreContext>) -> Result<(Verified, Follower)> {
    lost_records::check_acknowledged(context)?;
    let repository = context.repository()?;
    let manifests = repository.manifests()?;
    let newest = manifests.first().map(|name| manifest::position_of(name));
    let mut history = History::read(context)?;
    checking::find_unmarked_horizon(context, &mut history.catalog);
    if let Some(position) = newest.filter(|position| *position > history.head.position) {
        return Err(Error::damaged(format!(
            "a snapshot is at position {position}, and the log ends at {}: the log has lost records",
            history.head.position
        )));
    }
    let kept = history.catalog.snapshots.iter().map(manifest::name_of);
    let kept: Vec<_> = kept
        .map(|name| repository.manifest(&name))
        .collect::<Result<_>>()?;
    if let Some((_, fault)) = checking::damaged_files(&repository, &kept)?.pop_first() {
        return Err(fault);
    }
    let mut bases = history.bases().map(|(base, _)| base);
    let oldest = bases.next().unwrap_or(Base::Nothing);
    let start = history.horizon().chain.position;
    let mut rebuilt = Follower::recover_from(context, start, |_| Ok(vec![oldest.clone()]))?;

    // Every copy is opened, and so pinned, before the long work starts.
    let mut copies = Vec::new();
    for base in bases {
        let opened = open_base(context, &repository, &base, Position::default())?;
        let version = Version::new(attach_source(context, &base, opened.on_disk, opened.source));
        let label = format!("the snapshot at position {}", version.position);
        copies.push((label, version));
    }
    let observe = |path: PathBuf| {
        let on_disk = observe_pages(context, &path)?;
        Ok::<_, Error>(Version::new(attach_source(
            context,
            &Base::Pages(path),
            on_disk,
            None,
        )))
    };
    let pages = context.directory.pages().map(observe).transpose()?;
    let pages = pages.filter(|pages| pages.position >= start);
    let mut verified = Verified {
        snapshots: history.catalog.snapshots.len(),
        page_directory: pages.is_some(),
        ..Verified::default()
    };
    copies.extend(pages.map(|pages| ("the page directory".into(), pages)));
    copies.sort_by_key(|(_, version)| version.position);
    rebuilt.fill()?;
    for (label, copy) in copies {
        rebuilt.replay_with_progress(copy.position)?;
        verified.blocks += compare(&label, &copy, &*rebuilt.page_store.view()?)?;
    }
    rebuilt.replay_with_progress(HEAD)?;
    (context.config.progress)(Progress::Finished);

    verified.position = rebuilt.tip().chain.position;
    verified.records = verified.position.get() - start.get();
    Ok((verified, rebuilt))
}

/// Returns how many blocks it compared.
fn compare(label: &str, copy: &Version, rebuilt: &Version) -> Result<u64> {
    let context = format!("{label} differs from the log at position {}", copy.position);
    let differs = |what: String| Error::damaged(format!("{context}: {what}"));
    if copy.position != rebuilt.position {
        return Err(differs(format!("the log ends at {}", rebuilt.position)));
    }
    if !copy.sizes().eq(rebuilt.sizes()) {
        return Err(differs("its files or their sizes are not the same".into()));
    }
    let mut blocks = 0;
    for (name, size) in copy.sizes() {
        for index in 0..block_count(size) {
            let (found, expected) = (copy.block(&name, index)?, rebuilt.block(&name, index)?);
            if found.as_deref().unwrap_or(&ZERO_BLOCK) != expected.as_deref().unwrap_or(&ZERO_BLOCK)
            {
                let offset = index * BLOCK_BYTES as u64;
                return Err(differs(format!("{name}, the page at byte {offset}")));
            }
            blocks += 1;
        }
    }
    Ok(blocks)
}
