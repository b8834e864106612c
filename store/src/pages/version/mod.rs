//! Every file as of one position. A clone is cheap and never changes, so it serves as a view.

mod flushing;
mod recording;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use pagewake_proto::record::Body;
use pagewake_proto::{
    Action, Catalog, Changes, CopyReference, FileChange, FlushedState, Handoff, Patch, StoredFile,
};
use pagewake_recoverylog::{Bookmark, Position};
use pagewake_vfs::{Block, Blocks, FileStat, View, ZERO_BLOCK, names};

use super::block_set::{BlockSet, block_count};
use super::layer::{Layer, MAX_FILE_BYTES};
use super::rocks_snapshot::RocksSnapshot;
use super::tail::Tail;
use super::{copy_references, delta};
use crate::error::{Error, Result};

/// What replaying a record, a patch or a copy reference costs, besides its bytes.
const FIXED_COST: u64 = 64;

#[derive(Clone, Default)]
struct File {
    /// New for each generation.
    id: u64,
    size: u64,
    dirty: Layer,
    frozen: Layer,
}

#[derive(Clone)]
pub struct Version {
    files: BTreeMap<Arc<str>, File>,
    next_file_id: u64,
    pub on_disk: Arc<RocksSnapshot>,
    pub position: Position,
    pub replay_cost: u64,
    /// The replay cost when blocks were last set aside for a flush.
    frozen_cost: u64,
    /// In all files' dirty layers.
    dirty_blocks: usize,
    /// Whether this version has made changes of its own, as a primary's does.
    has_recorded: bool,
    pub catalog: Arc<Catalog>,
    pub handoff: Arc<Handoff>,
}

/// Where a block is.
pub(super) enum BlockLocation {
    Memory(Option<Block>),
    RocksSnapshot { file: u64 },
}

impl Version {
    pub fn new(on_disk: impl Into<Arc<RocksSnapshot>>) -> Self {
        let on_disk = on_disk.into();
        Self::with_state(on_disk.clone(), &on_disk.flushed)
    }

    /// The files that `flushed` lists. Their blocks can be read only if `on_disk` holds that state.
    pub fn with_state(on_disk: Arc<RocksSnapshot>, flushed: &FlushedState) -> Self {
        let file = |stored: &StoredFile| {
            let file = File {
                id: stored.id,
                size: stored.size,
                ..File::default()
            };
            (stored.name.as_str().into(), file)
        };
        Self {
            files: flushed.files.iter().map(file).collect(),
            next_file_id: flushed.next_file_id,
            position: Bookmark::from(&flushed.bookmark).chain.position,
            replay_cost: flushed.replay_cost,
            frozen_cost: flushed.replay_cost,
            dirty_blocks: 0,
            has_recorded: false,
            catalog: flushed.catalog.clone().unwrap_or_default().into(),
            handoff: flushed.handoff.clone().unwrap_or_default().into(),
            on_disk,
        }
    }

    pub fn sizes(&self) -> impl Iterator<Item = (Arc<str>, u64)> {
        self.files
            .iter()
            .map(|(name, file)| (name.clone(), file.size))
    }

    pub fn databases(&self) -> impl Iterator<Item = &str> {
        let names = self.files.keys().map(|name| &**name);
        names.filter(|name| names::role(name).0 == names::Role::Database)
    }

    pub fn total_bytes(&self) -> u64 {
        self.files.values().map(|file| file.size).sum()
    }

    pub(super) fn locate(&self, name: &str, index: u64) -> BlockLocation {
        self.files
            .get(name)
            .map_or(BlockLocation::Memory(None), |file| file.locate(index))
    }

    /// Reads many blocks of a file, which must be in order, and leaves the cache as it is.
    pub fn read_all(&self, name: &str, indexes: &[u64]) -> Result<Vec<Option<Block>>> {
        let (mut blocks, mut places, mut flushed) = (Vec::new(), Vec::new(), Vec::new());
        for index in indexes {
            blocks.push(match self.locate(name, *index) {
                BlockLocation::Memory(block) => block,
                BlockLocation::RocksSnapshot { .. } => {
                    places.push(blocks.len());
                    flushed.push(*index);
                    None
                }
            });
        }
        if let Some(file) = self.files.get(name) {
            for (at, block) in places
                .into_iter()
                .zip(self.on_disk.read_all(file.id, &flushed)?)
            {
                blocks[at] = block;
            }
        }
        Ok(blocks)
    }

    /// Adds the flushed blocks that a patch reads to `wanted`, by file.
    pub(super) fn note_blocks_read(
        &self,
        (name, index): (&str, u64),
        references: &[CopyReference],
        wanted: &mut BTreeMap<u64, BlockSet>,
    ) {
        for (name, index) in copy_references::blocks_read(name, index, references) {
            if let BlockLocation::RocksSnapshot { file } = self.locate(&name, index) {
                wanted.entry(file).or_default().insert(index);
            }
        }
    }

    /// Applies another writer's changes. After an error this version must not be used.
    pub(super) fn replay(&mut self, changes: &Changes) -> Result<()> {
        self.replay_with(changes, |version, name, patch| {
            let old = version.base(name, patch.block, &patch.references)?;
            let old = old.as_deref().unwrap_or(&ZERO_BLOCK);
            let mut new = Block::copy_of(old);
            let fits = delta::apply(old, &patch.edits, new.edit()).is_some()
                && crc32fast::hash(&new[..]) == patch.checksum;
            version.put(name, patch.block, new);
            Ok(fits)
        })
    }

    /// Moves past a record, and leaves its patches to `tail`. No block can be read afterwards.
    pub fn defer(&mut self, body: &Body, tail: &mut Tail) -> Result<()> {
        if let Body::Changes(changes) = body {
            self.replay_with(changes, |_, _, _| Ok(true))?;
            changes.files.iter().for_each(|change| tail.add(change));
        }
        self.advance(body);
        Ok(())
    }

    /// `apply` says whether the patch fits.
    fn replay_with(
        &mut self,
        changes: &Changes,
        apply: impl Fn(&mut Self, &str, &Patch) -> Result<bool>,
    ) -> Result<()> {
        for change in &changes.files {
            if change.action() == Action::Delete {
                self.remove(&change.name);
                continue;
            }
            self.start_change(change)?;
            for patch in &change.patches {
                if patch.block >= block_count(change.size)
                    || !copy_references::are_valid(&patch.references)
                    || !apply(self, &change.name, patch)?
                {
                    return Err(Error::damaged(format!(
                        "the record at position {} does not fit block {} of {}",
                        self.position.next(),
                        patch.block,
                        change.name
                    )));
                }
            }
            self.changing(&change.name).size = change.size;
        }
        Ok(())
    }

    /// The block that a patch edits.
    fn base(&self, name: &str, index: u64, references: &[CopyReference]) -> Result<Option<Block>> {
        let old = || self.files[name].block(&self.on_disk, index);
        match references {
            [] => old(),
            _ => copy_references::lay_over(self, name, old, references).map(Some),
        }
    }

    fn changing(&mut self, name: &str) -> &mut File {
        (self.files.get_mut(name)).expect("a change that has started has its file")
    }

    fn remove(&mut self, name: &str) {
        self.charge_shrinking(name, 0);
        let removed = self.files.remove(name);
        self.dirty_blocks -= removed.map_or(0, |file| file.dirty.blocks.len());
    }

    fn put(&mut self, name: &str, index: u64, block: Block) {
        let file = self.changing(name);
        match (file.id, file.dirty.blocks.insert(index, block)) {
            (_, Some(replaced)) => replaced.recycle(),
            (file, None) => {
                self.dirty_blocks += 1;
                self.on_disk.note_changed(file, index);
            }
        }
    }

    /// What a database loses counts towards the next snapshot, which is what frees the room.
    fn charge_shrinking(&mut self, name: &str, size: u64) {
        if names::role(name).0 == names::Role::Database {
            let old_size = self.files.get(name).map_or(0, |file| file.size);
            self.replay_cost += old_size.saturating_sub(size);
        }
    }

    /// Does all of a change that comes before its patches.
    fn start_change(&mut self, change: &FileChange) -> Result<()> {
        if change.kept_blocks.is_some() {
            self.charge_shrinking(&change.name, change.size);
        }
        if change.action() == Action::Create {
            self.next_file_id += 1;
            let file = File {
                id: self.next_file_id,
                ..File::default()
            };
            let replaced = self.files.insert(change.name.as_str().into(), file);
            self.dirty_blocks -= replaced.map_or(0, |file| file.dirty.blocks.len());
        }
        let file = self.files.get_mut(change.name.as_str());
        let Some(file) = file.filter(|_| change.size <= MAX_FILE_BYTES) else {
            return Err(Error::damaged(format!(
                "the record at position {} makes an impossible change to {}",
                self.position.next(),
                change.name
            )));
        };
        if let Some(kept) = change.kept_blocks {
            file.dirty.kept_blocks = file.dirty.kept_blocks.min(kept);
            while let Some((last, _)) = file.dirty.blocks.get_max()
                && *last >= kept
            {
                file.dirty.blocks.remove(&last.clone());
                self.dirty_blocks -= 1;
            }
        }
        Ok(())
    }

    /// Moves past a record whose file changes, if any, have been applied.
    pub fn advance(&mut self, body: &Body) {
        self.position = self.position.next();
        self.replay_cost += FIXED_COST;
        match body {
            Body::Changes(changes) => {
                let patches = changes.files.iter().flat_map(|file| &file.patches);
                let cost = |patch: &Patch| {
                    FIXED_COST * (1 + patch.references.len() as u64) + patch.edits.len() as u64
                };
                self.replay_cost += patches.map(cost).sum::<u64>();
            }
            Body::Handoff(handoff) => {
                self.handoff = Arc::new(Handoff {
                    retain_seconds: handoff.retain_seconds.or(self.handoff.retain_seconds),
                    is_branch: self.handoff.is_branch,
                    ..handoff.clone()
                });
            }
            Body::Catalog(catalog) => self.catalog = catalog.clone().into(),
            Body::Close(_) => {}
        }
    }
}

impl File {
    fn locate(&self, index: u64) -> BlockLocation {
        if index >= block_count(self.size) {
            return BlockLocation::Memory(None);
        }
        for layer in [&self.dirty, &self.frozen] {
            let block = layer.blocks.get(&index);
            if block.is_some() || index >= layer.kept_blocks {
                return BlockLocation::Memory(block.cloned());
            }
        }
        BlockLocation::RocksSnapshot { file: self.id }
    }

    fn block(&self, on_disk: &RocksSnapshot, index: u64) -> Result<Option<Block>> {
        match self.locate(index) {
            BlockLocation::Memory(block) => Ok(block),
            BlockLocation::RocksSnapshot { file } => on_disk.block(file, index),
        }
    }
}

impl Blocks for Version {
    fn block(&self, name: &str, index: u64) -> pagewake_vfs::Result<Option<Block>> {
        let file = self.files.get(name);
        Ok(file.map_or(Ok(None), |file| file.block(&self.on_disk, index))?)
    }
}

impl View for Version {
    fn version(&self) -> u64 {
        self.position.get()
    }

    fn stat(&self, name: &str) -> Option<FileStat> {
        self.files.get(name).map(|file| FileStat {
            generation: file.id,
            size: file.size,
        })
    }
}
