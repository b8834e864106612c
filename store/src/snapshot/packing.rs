//! Which blocks go into a snapshot's new packs, and writing those.
//!
//! A snapshot keeps the packs of the one before, and adds the blocks that have changed. It also
//! merges: it leaves a pack out, and adds those of its blocks that are still live. Every block is
//! read from the page directory, so a merge downloads nothing.

use std::collections::BTreeMap;

use pagewake_proto::{FlushedState, Manifest, ManifestFile};
use pagewake_recoverylog::Bookmark;
use pagewake_vfs::ZERO_BLOCK;

use super::manifest;
use super::pack::{MAX_PACK_BLOCKS, Pack, PackWriter};
use super::pack_set::PackSet;
use super::repository::{self, FILES, SnapshotRepository};
use super::transfer::{PART_BYTES, Upload};
use crate::context::StoreContext;
use crate::error::Result;
use crate::pages::block_set::{BlockSet, block_count};
use crate::pages::changed::Changed;
use crate::pages::version::Version;

/// Packs with fewer live blocks are merged once there are `MAX_SMALL_PACKS` of them.
const SMALL_PACK_BLOCKS: u64 = MAX_PACK_BLOCKS / 8;
const MAX_SMALL_PACKS: usize = 12;
/// How many blocks are read at a time. Each thread that does so may keep that much memory.
const BATCH_BLOCKS: usize = 256;
/// The same, if a batch may cost a round trip.
const FETCHED_BATCH_BLOCKS: usize = 1024;

/// Blocks by their file's name.
type Blocks = BTreeMap<String, BlockSet>;

/// What a snapshot of one version is to consist of.
pub struct Plan {
    kept: Vec<Pack>,
    new: Blocks,
}

impl Plan {
    /// Shares nothing with any other snapshot.
    pub fn whole(version: &Version) -> Self {
        let all = |(name, size): (std::sync::Arc<str>, u64)| {
            let mut blocks = BlockSet::new();
            blocks.insert_range(0..block_count(size));
            (name.to_string(), blocks)
        };
        Self {
            kept: Vec::new(),
            new: version.sizes().map(all).collect(),
        }
    }

    /// Adds to the snapshot `earlier`, if that has sound packs and the changes since are known.
    pub fn after(
        earlier: Option<&Manifest>,
        version: &Version,
        repository: &SnapshotRepository,
    ) -> Result<Self> {
        let Some(earlier) = earlier else {
            return Ok(Self::whole(version));
        };
        let changed = version.changed_since(Bookmark::from(&earlier.bookmark).chain.position);
        let (Some(state), Some(changed)) = (&earlier.state, changed) else {
            return Ok(Self::whole(version));
        };
        let kept = match PackSet::open(repository, earlier, 0) {
            Err(error) if error.is_damage() => {
                tracing::warn!("taking a whole snapshot, because {error}");
                return Ok(Self::whole(version));
            }
            opened => opened?.packs,
        };
        let new = changed_blocks(state, &kept, changed, version);
        Ok(Self { kept, new })
    }

    pub fn kept(&self) -> impl Iterator<Item = &ManifestFile> + Clone {
        self.kept.iter().map(|pack| &pack.entry)
    }

    /// Gives up the packs of which a third is dead, and the smallest if there are many. A partial
    /// version would have to fetch their blocks, so it gives up only those that are wholly dead.
    pub fn merge(mut self, version: &Version) -> Self {
        let live = self.live_blocks(version);
        let counts = Vec::from_iter(live.iter().map(|live| count(live.values())));
        let may_rewrite = !version.on_disk.is_partial();
        let is_wasteful = |(pack, live): (&Pack, &u64)| {
            *live == 0 || may_rewrite && live * 3 < count(pack.files().map(|file| file.1)) * 2
        };
        let mut is_merged = Vec::from_iter(self.kept.iter().zip(&counts).map(is_wasteful));

        let is_small = |at: &usize| !is_merged[*at] && counts[*at] < SMALL_PACK_BLOCKS;
        let mut small = Vec::from_iter((0..counts.len()).filter(is_small));
        if may_rewrite && small.len() >= MAX_SMALL_PACKS {
            small.sort_by_key(|at| counts[*at]);
            // Beyond the first half, a pack joins only a merge that is as large as itself. So each
            // block is rewritten only a few times.
            let mut total = count(self.new.values());
            for (rank, at) in small.into_iter().enumerate() {
                if rank >= MAX_SMALL_PACKS / 2 && counts[at] > total {
                    break;
                }
                (is_merged[at], total) = (true, total + counts[at]);
            }
        }
        for (live, _) in live.into_iter().zip(&is_merged).filter(|(_, is)| **is) {
            for (name, blocks) in live {
                *self.new.entry(name).or_default() |= blocks;
            }
        }
        let mut is_merged = is_merged.into_iter();
        self.kept.retain(|_| is_merged.next() == Some(false));
        self
    }

    /// For each kept pack, the blocks that a reader would take from it.
    fn live_blocks(&self, version: &Version) -> Vec<Blocks> {
        let mut live = vec![Blocks::new(); self.kept.len()];
        for (name, size) in version.sizes() {
            let mut newer = self.new.get(&*name).cloned().unwrap_or_default();
            for (pack, live) in self.kept.iter().zip(&mut live).rev() {
                if let Some(blocks) = pack.blocks(&name) {
                    let mut own = blocks - &newer;
                    own.remove_range(block_count(size)..);
                    newer |= &own;
                    live.insert(name.to_string(), own);
                }
            }
        }
        live
    }

    /// Stores the new packs. Returns the manifest for `state`, which is not stored yet.
    pub fn write(
        self,
        context: &StoreContext,
        repository: &SnapshotRepository,
        version: &Version,
        state: FlushedState,
    ) -> Result<Manifest> {
        let mut files = Vec::from_iter(self.kept().cloned());
        let snapshot = manifest::name(&(&state.bookmark).into());
        // No other snapshot can have these names, so the packs can be deleted after a failure.
        let name = || {
            format!(
                "{snapshot}-{:016x}.pack",
                context.config.environment.random()
            )
        };
        if let Err(error) = self.write_packs(repository, version, name, &mut files) {
            for file in &files[self.kept.len()..] {
                let _ = repository.delete(repository::path(FILES, &file.object));
            }
            return Err(error);
        }
        Ok(Manifest {
            bookmark: state.bookmark.clone(),
            files,
            replay_cost: state.replay_cost,
            state: Some(state),
            parents: Vec::new(),
        })
    }

    fn write_packs(
        &self,
        repository: &SnapshotRepository,
        version: &Version,
        new_name: impl Fn() -> String,
        written: &mut Vec<ManifestFile>,
    ) -> Result<()> {
        let mut finish = |(mut pack, mut upload): (PackWriter, Upload)| {
            let entry = pack.finish()?;
            upload.put(pack.output)?;
            upload.finish().map(|()| written.push(entry))
        };
        let batch_blocks = match version.on_disk.is_partial() {
            true => FETCHED_BATCH_BLOCKS,
            false => BATCH_BLOCKS,
        };
        let mut open = None;
        for (file, blocks) in &self.new {
            let mut blocks = blocks.iter();
            while let batch = Vec::from_iter(blocks.by_ref().take(batch_blocks))
                && !batch.is_empty()
            {
                for (&index, block) in batch.iter().zip(version.read_all(file, &batch)?) {
                    let is_in = |pack: &Pack| pack.locate(file, index).is_some();
                    if block.is_none() && !self.kept.iter().any(is_in) {
                        continue;
                    }
                    let (pack, upload) = match &mut open {
                        Some(open) => open,
                        None => {
                            let name = new_name();
                            let upload = repository.upload(&name);
                            open.insert((PackWriter::new(name, repository.cipher.clone())?, upload))
                        }
                    };
                    pack.add(file, index, block.as_deref().unwrap_or(&ZERO_BLOCK))?;
                    if pack.output.len() >= PART_BYTES {
                        upload.put(std::mem::take(&mut pack.output))?;
                    }
                    let full = open.take_if(|(pack, _)| pack.block_count == MAX_PACK_BLOCKS);
                    full.map_or(Ok(()), &mut finish)?;
                }
            }
        }
        open.map_or(Ok(()), finish)
    }
}

fn count<'a>(sets: impl Iterator<Item = &'a BlockSet>) -> u64 {
    sets.map(BlockSet::len).sum()
}

/// The blocks of `version` about which `packs`, the snapshot of `earlier`, may be wrong.
fn changed_blocks(
    earlier: &FlushedState,
    packs: &[Pack],
    mut changed: Changed,
    version: &Version,
) -> Blocks {
    let old_sizes = BTreeMap::from_iter(earlier.files.iter().map(|file| (&*file.name, file.size)));
    let mut new = Blocks::new();
    for (name, size) in version.sizes() {
        let mut changes = changed.0.remove(&*name).unwrap_or_default();
        // A pack can have blocks from before the file was last cut, which must not show again.
        let old_end = old_sizes.get(&*name).map_or(0, |size| block_count(*size));
        let kept = changes
            .kept_blocks
            .map_or(old_end, |kept| kept.min(old_end));
        for mut stale in packs.iter().filter_map(|pack| pack.blocks(&name).cloned()) {
            stale.remove_range(..kept);
            changes.blocks |= stale;
        }
        changes.blocks.remove_range(block_count(size)..);
        new.insert(name.to_string(), changes.blocks);
    }
    new
}
