//! Every file as of one position. A clone is cheap and never changes, so it serves as a view.

use std::collections::BTreeMap;
use std::sync::Arc;

use pagewake_proto::record::Body;
use pagewake_proto::{
    Action, Catalog, ChangedBlocks, ChangedFile, Changes, CopyReference, FileChange, FlushedState,
    Handoff, Patch, StoredFile,
};
use pagewake_recoverylog::{Bookmark, Position};
use pagewake_vfs::{
    BLOCK_BYTES, Block, Blocks, Change, FileStat, Overlay, View, ZERO_BLOCK, names,
};

use super::block_set::{BlockSet, block_count, to_runs};
use super::changed::{self, Changed};
use super::layer::{Layer, MAX_FILE_BYTES};
use super::moved_pages::{self, Edited};
use super::rocks_snapshot::RocksSnapshot;
use super::tail::Tail;
use super::{copy_references, delta};
use crate::error::{Error, Result};

/// What replaying a record, a patch or a copy reference costs, besides its bytes.
const FIXED_COST: u64 = 64;
/// A flush may grow to this multiple of its usual size.
const MAX_FLUSH_GROWTH: usize = 4;
/// Within that limit, it grows to this part of the store's size.
const FLUSHES_PER_STORE: u64 = 32;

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

    /// Blocks gather beyond `usual_bytes`, up to a share of the cache, in two cases. A large store
    /// would otherwise get too many small table files. And small edits all over an index dirty many
    /// blocks, and soon dirty the same ones again, so those gather while they are cheap to replay.
    /// A replay does not do the latter, since its flushes delay no commits.
    pub(super) fn is_flush_due(&self, usual_bytes: usize) -> bool {
        let dirty_bytes = self.dirty_blocks * BLOCK_BYTES;
        let is_lightly_edited =
            || self.has_recorded && self.replay_cost - self.frozen_cost < usual_bytes as u64;
        dirty_bytes >= usual_bytes
            && dirty_bytes
                >= match is_lightly_edited() {
                    true => self.largest_flush_bytes(usual_bytes),
                    false => self.table_bytes(usual_bytes),
                }
    }

    /// How many new blocks to write at a time.
    pub(super) fn table_bytes(&self, usual_bytes: usize) -> usize {
        let share = (self.total_bytes() / FLUSHES_PER_STORE) as usize;
        share.clamp(usual_bytes, self.largest_flush_bytes(usual_bytes))
    }

    fn largest_flush_bytes(&self, usual_bytes: usize) -> usize {
        let share = self.on_disk.directory().cache.share_blocks() as usize * BLOCK_BYTES;
        share.clamp(usual_bytes, usual_bytes.saturating_mul(MAX_FLUSH_GROWTH))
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

    /// Whether the block that a patch edits can be read without a fetch.
    fn has_base(&self, name: &str, index: u64, references: &[CopyReference]) -> Result<bool> {
        if self.on_disk.remote.is_none() {
            return Ok(true);
        }
        let mut wanted = BTreeMap::new();
        self.note_blocks_read((name, index), references, &mut wanted);
        self.on_disk.hold(&wanted, false)
    }

    /// Applies the primary's own changes, and returns them as patches for the log.
    pub fn record(&mut self, changes: Vec<Change>) -> Result<Vec<FileChange>> {
        self.has_recorded = true;
        let mut recorded = Vec::with_capacity(changes.len());
        for Change { name, overlay } in changes {
            let mut change = FileChange {
                name: String::from(&*name),
                ..FileChange::default()
            };
            let Some(overlay) = overlay else {
                self.remove(&name);
                change.set_action(Action::Delete);
                recorded.push(change);
                continue;
            };
            if overlay.created {
                change.set_action(Action::Create);
            }
            (change.kept_blocks, change.size) = (overlay.kept_blocks, overlay.size);
            self.start_change(&change)?;
            change.patches = self.patch(&name, overlay)?;
            let size = &mut self.changing(&name).size;
            let is_resized = std::mem::replace(size, change.size) != change.size;
            if is_resized || change.kept_blocks.is_some() || !change.patches.is_empty() {
                recorded.push(change);
            }
        }
        Ok(recorded)
    }

    fn patch(&mut self, name: &str, mut overlay: Overlay) -> Result<Vec<Patch>> {
        let (mut patches, mut rewritten) = (Vec::with_capacity(overlay.blocks.len()), Vec::new());
        let may_have_moved = overlay.blocks.len() <= moved_pages::MAX_BLOCKS
            && overlay.origins.is_empty()
            && names::role(name).0 == names::Role::Database;
        for (index, new) in overlay.blocks {
            let origins = overlay.origins.remove(&index).unwrap_or_default();
            let mut references = copy_references::from_origins(self, name, origins);
            let (edits, old) = if self.has_base(name, index, &references)? {
                let old = self.base(name, index, &references)?;
                (
                    delta::diff(old.as_deref().unwrap_or(&ZERO_BLOCK), &new),
                    old,
                )
            } else {
                // A commit is decided by now, so it must not depend on a fetch.
                references.clear();
                (delta::replace(&new), None)
            };
            let edited = Edited {
                index,
                old,
                new,
                edits,
                references,
            };
            match may_have_moved && edited.edits.len() >= moved_pages::MIN_EDIT_BYTES {
                true => rewritten.push(edited),
                false => patches.extend(self.put_edited(name, edited)),
            }
        }
        for edited in moved_pages::refer_to_each_other(rewritten) {
            patches.extend(self.put_edited(name, edited));
        }
        Ok(patches)
    }

    /// `None` if nothing has changed.
    fn put_edited(&mut self, name: &str, edited: Edited) -> Option<Patch> {
        if edited.edits.is_empty() && edited.references.is_empty() {
            return None;
        }
        let checksum = crc32fast::hash(&edited.new[..]);
        // Its memory can be used again only if nothing else holds it.
        drop(edited.old);
        self.put(name, edited.index, edited.new);
        Some(Patch {
            block: edited.index,
            edits: edited.edits,
            checksum,
            references: edited.references,
        })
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
        match self.changing(name).dirty.blocks.insert(index, block) {
            Some(replaced) => replaced.recycle(),
            None => self.dirty_blocks += 1,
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

    /// Sets the dirty blocks aside for a flush, and returns the version to flush.
    pub(super) fn freeze(&mut self) -> Self {
        (self.frozen_cost, self.dirty_blocks) = (self.replay_cost, 0);
        for file in self.files.values_mut() {
            file.frozen = std::mem::take(&mut file.dirty);
        }
        self.clone()
    }

    /// Everything but the blocks. `bookmark` must be at this version's position.
    pub fn state(&self, bookmark: Bookmark) -> FlushedState {
        let stored = |(name, file): (&Arc<str>, &File)| StoredFile {
            name: name.to_string(),
            id: file.id,
            size: file.size,
            ..StoredFile::default()
        };
        FlushedState {
            bookmark: Some(bookmark.into()),
            files: self.files.iter().map(stored).collect(),
            next_file_id: self.next_file_id,
            replay_cost: self.replay_cost,
            catalog: Some((*self.catalog).clone()),
            handoff: Some((*self.handoff).clone()),
            ..FlushedState::default()
        }
    }

    /// Writes a frozen version out. The log must hold `bookmark`, which is at its position.
    pub(super) fn flush(&self, bookmark: Bookmark) -> Result<RocksSnapshot> {
        let (mut flushed, previous) = (self.state(bookmark), &self.on_disk.flushed);
        flushed.partial_since = previous.partial_since;
        for (stored, file) in flushed.files.iter_mut().zip(self.files.values()) {
            if let Some(old) = self.on_disk.stored(file.id) {
                stored.unfetched_start = old.unfetched_start;
                stored.unfetched_end = old.unfetched_end.min(file.frozen.kept_blocks);
            }
        }
        changed::note(previous, &mut flushed, self.changed_in(|file| &file.frozen));
        let layers = (self.files.values()).map(|file| (file.id, file.frozen.clone()));
        self.on_disk.advance(flushed, &layers.collect())
    }

    /// Writes the state of a version whose records were deferred to an empty page directory, which
    /// then lacks every block.
    pub fn flush_partial(
        &self,
        bookmark: Bookmark,
        snapshot: &FlushedState,
        tail: &Tail,
    ) -> Result<RocksSnapshot> {
        let mut flushed = self.state(bookmark);
        flushed.partial_since = self.position.get();
        for file in &mut flushed.files {
            file.unfetched_end = block_count(file.size);
        }
        changed::note(snapshot, &mut flushed, tail.changed());
        let layers = (self.files.values()).map(|file| (file.id, Layer::default()));
        self.on_disk.advance(flushed, &layers.collect())
    }

    fn changed_in(&self, layer: impl Fn(&File) -> &Layer) -> Vec<ChangedFile> {
        let changed = self.files.iter().map(|(name, file)| ChangedFile {
            name: name.to_string(),
            kept_blocks: match self.on_disk.stored(file.id) {
                Some(_) => Some(layer(file).kept_blocks).filter(|kept| *kept < u64::MAX),
                None => Some(0),
            },
            runs: to_runs(layer(file).blocks.keys().copied()),
        });
        (changed.filter(|file| file.kept_blocks.is_some() || !file.runs.is_empty())).collect()
    }

    /// At least all that has changed since `position`, if that is known.
    pub fn changed_since(&self, position: Position) -> Option<Changed> {
        let (flushed, mut changed) = (&self.on_disk.flushed, Changed::default());
        let known_since = Position::new(flushed.changed_since?);
        if !(known_since..=self.position).contains(&position) {
            return None;
        }
        for note in self.notes_after(position) {
            changed.add(&note.files)?;
        }
        changed.add(&self.changed_in(|file| &file.frozen))?;
        changed.add(&self.changed_in(|file| &file.dirty))?;
        Some(changed)
    }

    fn notes_after(&self, position: Position) -> impl Iterator<Item = &ChangedBlocks> {
        let notes = self.on_disk.flushed.changed.iter();
        notes.filter(move |note| note.until_position > position.get())
    }

    /// Roughly what the next snapshot has to hold.
    pub fn changed_bytes(&self) -> u64 {
        let newest = (self.catalog.snapshots.last()).map(|newest| Bookmark::from(&newest.bookmark));
        let notes = self.notes_after(newest.unwrap_or_default().chain.position);
        let blocks = notes.map(|note| note.blocks).sum::<u64>() + self.dirty_blocks as u64;
        self.total_bytes().min(blocks * BLOCK_BYTES as u64)
    }

    /// Switches to the RocksDB snapshot that now holds the frozen blocks, and drops them.
    pub(super) fn finish_flush(&mut self, on_disk: RocksSnapshot) {
        self.on_disk = on_disk.into();
        for file in self.files.values_mut() {
            file.frozen = Layer::default();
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

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::Cache;

    const USUAL_BYTES: usize = 10 * BLOCK_BYTES;

    fn cache(blocks: usize) -> Cache {
        Cache::new(blocks * Block::MEMORY_BYTES)
    }

    fn open(scratch: &Path, cache: &Cache) -> RocksSnapshot {
        RocksSnapshot::open(&scratch.join("pages"), cache.clone(), Arc::new(())).unwrap()
    }

    fn append(version: &mut Version, index: u64, new_bytes: usize) -> Changes {
        let block = Block::copy_of(&std::array::from_fn(|at| u8::from(at < new_bytes)));
        let overlay = Some(Overlay {
            created: index == 0,
            kept_blocks: None,
            blocks: [(index, block)].into(),
            origins: BTreeMap::new(),
            size: (index + 1) * BLOCK_BYTES as u64,
        });
        let name = names::MAIN.into();
        let changes = Changes {
            files: version.record(vec![Change { name, overlay }]).unwrap(),
            commit: true,
        };
        version.advance(&Body::Changes(changes.clone()));
        changes
    }

    /// Writes `new_bytes` to one block after another, and counts the blocks of two flushes.
    fn flushed_blocks(cache: &Cache, new_bytes: usize) -> [u64; 2] {
        let scratch = tempfile::tempdir().unwrap();
        let mut version = Version::new(open(scratch.path(), cache));
        let mut written = 0;
        [(); 2].map(|()| {
            let before = written;
            while !version.is_flush_due(USUAL_BYTES) {
                append(&mut version, written, new_bytes);
                written += 1;
            }
            version.freeze();
            written - before
        })
    }

    #[test]
    fn only_lightly_edited_blocks_gather_beyond_the_usual_flush() {
        assert_eq!(flushed_blocks(&cache(1000), BLOCK_BYTES), [10; 2]);
        assert_eq!(flushed_blocks(&cache(1000), BLOCK_BYTES / 2), [19; 2]);
        assert_eq!(flushed_blocks(&cache(1000), 8), [40; 2]);
        assert_eq!(flushed_blocks(&cache(128), 8), [32; 2]);
        assert_eq!(flushed_blocks(&cache(0), 8), [10; 2]);
    }

    #[test]
    fn pages_that_trade_places_are_logged_once_for_each_cycle_and_replay() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let [(mut primary, _a), (mut standby, _b)] = [(); 2].map(|()| {
            let scratch = tempfile::tempdir().unwrap();
            (Version::new(open(scratch.path(), &cache(0))), scratch)
        });
        let (mut pages, mut tail) = (Vec::<Block>::new(), Tail::new(&[]));
        for _ in 0..40 {
            let mut order = Vec::from_iter(0..=pages.len());
            rng.shuffle(&mut order);
            let cycle_starts = (0..order.len()).filter(|start| {
                let mut cycle = std::iter::successors(Some(order[*start]), |at| Some(order[*at]));
                cycle.find(|at| at <= start) == Some(*start)
            });
            let cycles = cycle_starts.count();
            pages.push(Block::copy_of(&std::array::from_fn(|_| rng.u8(..))));
            pages = order.iter().map(|at| pages[*at].clone()).collect();
            pages[0].edit()[rng.usize(..BLOCK_BYTES)] ^= 1;
            let overlay = Some(Overlay {
                created: pages.len() == 1,
                kept_blocks: None,
                blocks: (0..).zip(pages.clone()).collect(),
                origins: BTreeMap::new(),
                size: (pages.len() * BLOCK_BYTES) as u64,
            });
            let name = names::MAIN.into();
            let files = primary.record(vec![Change { name, overlay }]).unwrap();
            let bytes: usize = files[0].patches.iter().map(|patch| patch.edits.len()).sum();
            assert!(bytes < cycles * BLOCK_BYTES + 200, "{bytes} for {cycles}");
            tail.add(&files[0]);
            let commit = true;
            standby.replay(&Changes { files, commit }).unwrap();
        }
        let indexes = Vec::from_iter(0..40);
        let deferred = tail.read(names::MAIN, &indexes, |_, _| unreachable!());
        for blocks in [deferred, standby.read_all(names::MAIN, &indexes)] {
            let blocks = blocks.unwrap().into_iter().flatten();
            assert!(
                blocks
                    .map(|block| *block)
                    .eq(pages.iter().map(|page| **page))
            );
        }
    }

    #[test]
    fn a_replay_flushes_at_the_usual_size() {
        let [mut primary, mut standby] = [(); 2].map(|()| {
            let scratch = tempfile::tempdir().unwrap();
            (Version::new(open(scratch.path(), &cache(1000))), scratch)
        });
        for index in 0..10 {
            assert!(!standby.0.is_flush_due(USUAL_BYTES));
            standby.0.replay(&append(&mut primary.0, index, 8)).unwrap();
        }
        assert!(standby.0.is_flush_due(USUAL_BYTES) && !primary.0.is_flush_due(USUAL_BYTES));
    }

    #[test]
    fn stores_on_one_cache_divide_what_may_gather() {
        let (scratch, cache) = (tempfile::tempdir().unwrap(), cache(128));
        let neighbour = open(scratch.path(), &cache);
        assert_eq!(flushed_blocks(&cache, 8), [16; 2]);
        drop(neighbour);
        assert_eq!(flushed_blocks(&cache, 8), [32; 2]);
    }
}
