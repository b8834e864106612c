//! One flushed state of a page directory: what RocksDB holds of it, and writing the next state.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pagewake_proto::{FORMAT_VERSION, FlushedState, StoredFile};
use pagewake_recoverylog::Bookmark;
use pagewake_vfs::{BLOCK_BYTES, Block};
use parking_lot::Mutex;
use prost::Message;
use rocksdb::{BoundColumnFamily, FlushOptions, ReadOptions, SnapshotWithThreadMode, WriteBatch};

use super::block_set::block_count;
use super::exit_gate::Pass;
use super::families::{self, BlockKey, DEFAULT_FAMILY, family_name};
use super::layer::Layer;
use super::listing::Listing;
use super::partial::{BlockSource, Remote, unfetched_bytes};
use super::read_ahead::ReadAhead;
use super::rocks::{
    FLUSHED_STATE_KEY, PageDirectory, Rocks, damage, failure, family_options, unlogged,
};
use crate::buffers;
use crate::cache::{Cache, Entry};
use crate::error::{Error, Result};

/// A flush is part of a bulk load if it appends this many blocks for each that it rewrites.
const LOAD_APPENDS: u64 = 8;
/// Fewer appended blocks would make too many small table files.
const MIN_INGESTED_BLOCKS: usize = 2048;

struct Handles<'a> {
    options: ReadOptions,
    families: BTreeMap<u64, Arc<BoundColumnFamily<'a>>>,
    snapshot: SnapshotWithThreadMode<'a, Rocks>,
}

self_cell::self_cell!(
    struct Pinned {
        owner: Arc<PageDirectory>,
        #[covariant]
        dependent: Handles,
    }
);

/// One flushed state of a page directory. It stays readable while later ones are written.
pub struct RocksSnapshot {
    pinned: Pinned,
    /// How many flushes came before it, since the directory was opened.
    pub(super) number: u64,
    /// RocksDB's sequence number.
    sequence: u64,
    files: BTreeMap<u64, StoredFile>,
    /// For each file, how many blocks the load has appended that this flush is part of.
    loaded_blocks: BTreeMap<u64, u64>,
    pub(super) read_ahead: Mutex<ReadAhead>,
    /// Set while the directory is partial.
    pub(super) remote: Option<Arc<Remote>>,
    pub flushed: FlushedState,
}

impl RocksSnapshot {
    /// Opens a page directory, or creates an empty one. `keep` is dropped after RocksDB has closed.
    pub fn open(path: &Path, cache: Cache, keep: Arc<dyn Any + Send + Sync>) -> Result<Self> {
        Self::newest(&PageDirectory::open(path, cache, keep)?)
    }

    /// What a directory holds that has just been opened.
    pub fn newest(directory: &Arc<PageDirectory>) -> Result<Self> {
        let flushed = directory.flushed.lock().clone();
        Self::pin(directory, flushed, 0)
    }

    pub(super) fn pin(
        directory: &Arc<PageDirectory>,
        flushed: FlushedState,
        number: u64,
    ) -> Result<Self> {
        let pinned = Pinned::try_new(directory.clone(), |directory| {
            let snapshot = directory.rocks.snapshot();
            let mut options = ReadOptions::default();
            options.fill_cache(false);
            options.set_snapshot(&snapshot);
            let family = |file: &StoredFile| Ok((file.id, directory.family(&family_name(file))?));
            Ok::<_, Error>(Handles {
                options,
                families: flushed.files.iter().map(family).collect::<Result<_>>()?,
                snapshot,
            })
        })?;
        Ok(Self {
            pinned,
            number,
            sequence: directory.rocks.latest_sequence_number(),
            files: (flushed.files.iter().map(|file| (file.id, file.clone()))).collect(),
            loaded_blocks: BTreeMap::new(),
            read_ahead: Mutex::default(),
            remote: None,
            flushed,
        })
    }

    /// Says where the blocks are that a partial directory lacks.
    pub fn with_source(self, source: Arc<dyn BlockSource>, timeout: Duration) -> Self {
        let held = Mutex::default();
        self.with_remote(&Some(Arc::new(Remote {
            source,
            timeout,
            held,
        })))
    }

    pub(super) fn with_remote(self, remote: &Option<Arc<Remote>>) -> Self {
        let remote = remote.clone().filter(|_| self.is_partial());
        Self { remote, ..self }
    }

    pub fn is_partial(&self) -> bool {
        unfetched_bytes(&self.flushed) > 0
    }

    pub fn directory(&self) -> &Arc<PageDirectory> {
        self.pinned.borrow_owner()
    }

    pub fn bookmark(&self) -> Bookmark {
        (&self.flushed.bookmark).into()
    }

    pub(super) fn cached(&self, file: u64, index: u64) -> Option<Block> {
        let directory = self.directory();
        let entry = directory.cache.0.get(&directory.cache_key(file, index))?;
        entry.block.filter(|_| entry.since_flush <= self.number)
    }

    /// Only older views still read this version of the block, and they can do without the cache,
    /// unless that would take a fetch.
    pub(super) fn note_changed(&self, file: u64, index: u64) {
        if index < self.end(file) && !self.may_lack(file, index) {
            let directory = self.directory();
            directory.cache.vacate(directory.cache_key(file, index));
        }
    }

    pub(super) fn listing(&self) -> Option<Arc<Listing>> {
        self.directory().listings.get(self.sequence)
    }

    pub(super) fn read_one(&self, file: u64, index: u64) -> Result<Option<Block>> {
        if index >= self.end(file) {
            return Ok(None);
        }
        let direct = self
            .listing()
            .and_then(|tables| tables.read_one(file, index));
        direct.map_or_else(|| self.look_up(file, index), Ok)
    }

    /// Those of the blocks that RocksDB has.
    pub(super) fn read_many(
        &self,
        file: u64,
        indexes: Range<u64>,
    ) -> Result<VecDeque<(u64, Block)>> {
        let indexes = self.within(file, indexes);
        let direct = (self.listing()).and_then(|tables| tables.read_many(file, indexes.clone()));
        direct.map_or_else(|| self.iterate(file, indexes), Ok)
    }

    /// Beyond a file's end, RocksDB can hold blocks of a state that is yet to be written.
    pub(super) fn within(&self, file: u64, indexes: Range<u64>) -> Range<u64> {
        indexes.start..indexes.end.min(self.end(file)).max(indexes.start)
    }

    pub(super) fn note_lookups(&self, blocks: u64) {
        let (directory, state) = (self.directory(), (self.sequence, &*self.flushed.files));
        (directory.listings).note_lookups(blocks, &directory.rocks, state);
    }

    fn look_up(&self, file: u64, index: u64) -> Result<Option<Block>> {
        let (directory, handles) = (self.directory(), self.pinned.borrow_dependent());
        let (Some(family), Some(file)) = (handles.families.get(&file), self.stored(file)) else {
            return Ok(None);
        };
        self.note_lookups(1);
        let key = BlockKey::new(file, index);
        let found = (directory.rocks).get_pinned_cf_opt(family, &*key, &handles.options);
        let found = found.map_err(failure(&directory.path))?;
        found.map(|bytes| self.as_block(&bytes)).transpose()
    }

    fn iterate(&self, file: u64, indexes: Range<u64>) -> Result<VecDeque<(u64, Block)>> {
        let (directory, handles) = (self.directory(), self.pinned.borrow_dependent());
        let mut blocks = VecDeque::with_capacity(indexes.clone().count());
        let (Some(family), Some(file)) = (handles.families.get(&file), self.stored(file)) else {
            return Ok(blocks);
        };
        self.note_lookups(indexes.end - indexes.start);
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        options.set_snapshot(&handles.snapshot);
        options.set_iterate_upper_bound(&*BlockKey::new(file, indexes.end));
        options.set_readahead_size((indexes.clone().count() + 1) * BLOCK_BYTES);
        let mut iterator = directory.rocks.raw_iterator_cf_opt(family, options);
        iterator.seek(&*BlockKey::new(file, indexes.start));
        while let Some((key, bytes)) = iterator.item() {
            blocks.push_back((BlockKey::index_of(key), self.as_block(bytes)?));
            iterator.next();
        }
        iterator.status().map_err(failure(&directory.path))?;
        Ok(blocks)
    }

    fn as_block(&self, bytes: &[u8]) -> Result<Block> {
        let wrong_size = |_| damage(&self.directory().path, "a block has the wrong size");
        bytes.try_into().map(Block::copy_of).map_err(wrong_size)
    }

    pub(super) fn stored(&self, file: u64) -> Option<&StoredFile> {
        self.files.get(&file)
    }

    fn end(&self, file: u64) -> u64 {
        (self.stored(file)).map_or(0, |stored| block_count(stored.size))
    }

    fn loaded(&self, file: u64) -> u64 {
        self.loaded_blocks.get(&file).copied().unwrap_or(0)
    }

    fn loaded_after(&self, file: u64, layer: &Layer) -> u64 {
        let appended = layer.blocks.range(self.end(file)..).count() as u64;
        match appended >= LOAD_APPENDS * (layer.blocks.len() as u64 - appended) {
            true => self.loaded(file) + appended,
            false => 0,
        }
    }

    /// Updates the cache for the next flush, in which `file` has `layer` and a load of `loaded`
    /// blocks.
    fn update_cache(&self, file: u64, layer: &Layer, loaded: u64) {
        let directory = self.directory();
        let (cache, end) = (&directory.cache, self.end(file));
        let evict = |indexes: Range<u64>| {
            for index in indexes {
                cache.0.remove(&directory.cache_key(file, index));
            }
        };
        evict(layer.kept_blocks..end);
        let is_admitted = cache.admits_run_of(loaded);
        // Once a load turns out to be long, the blocks that were cached at its start are evicted
        // too.
        if !is_admitted && cache.admits_run_of(self.loaded(file)) {
            evict(end.saturating_sub(self.loaded(file))..end);
        }
        let cached_end = if is_admitted { u64::MAX } else { end };
        for (index, block) in layer.blocks.range(..cached_end) {
            let entry = Entry {
                since_flush: self.number + 1,
                block: Some(block.clone()),
            };
            cache.0.insert(directory.cache_key(file, *index), entry);
        }
    }

    pub(super) fn write(
        &self,
        mut flushed: FlushedState,
        layers: &BTreeMap<u64, Layer>,
    ) -> Result<Self> {
        families::assign(&mut flushed.files, &self.files);
        let directory = self.directory();
        let (rocks, path) = (&directory.rocks, &directory.path);
        let mut current = directory.flushed.lock();
        // Fetched blocks change nothing that a reader sees, so they need not be atomic with the state.
        let is_fill = flushed.bookmark == self.flushed.bookmark && self.remote.is_some();
        let first_ingested = |file: &StoredFile, layer: &Layer| {
            let end = self.end(file.id);
            let is_load = || layer.blocks.range(end..).count() >= MIN_INGESTED_BLOCKS;
            match file.is_shared {
                false if is_fill => 0,
                false if is_load() => end,
                _ => u64::MAX,
            }
        };
        let changes =
            || (flushed.files.iter()).filter_map(|file| Some((file, layers.get(&file.id)?)));
        let batched =
            |(file, layer): (_, &Layer)| layer.blocks.range(..first_ingested(file, layer)).count();
        let blocks: usize = changes().map(batched).sum();
        let mut batch = WriteBatch::with_capacity_bytes(buffers::capacity_for(
            (blocks + 1) * (BLOCK_BYTES + 16),
        ));
        let shared = directory.family(DEFAULT_FAMILY)?;
        let mut families = vec![shared.clone()];
        for (file, layer) in changes() {
            if self.stored(file.id).is_none() && !file.is_shared {
                let older_families = 1 + layers.range(..file.id).count();
                let _pass = Pass::new();
                rocks
                    .create_cf(family_name(file), &family_options(older_families))
                    .map_err(failure(path))?;
            }
            let family = directory.family(&family_name(file))?;
            let key = |index| BlockKey::new(file, index);
            let first_ingested = first_ingested(file, layer);
            let entry = |(index, block): (&u64, &Block)| (key(*index), block.clone());
            directory.ingest(&family, layer.blocks.range(first_ingested..).map(entry))?;
            let cut_off = layer.kept_blocks..self.end(file.id);
            if !cut_off.is_empty() {
                batch.delete_range_cf(&family, &*key(cut_off.start), &*key(cut_off.end));
            }
            for (index, block) in layer.blocks.range(..first_ingested) {
                batch.put_cf(&family, &*key(*index), &block[..]);
            }
            families.extend((!file.is_shared).then_some(family));
        }
        let dead = || (self.files.values()).filter(|file| !layers.contains_key(&file.id));
        for file in dead().filter(|file| file.is_shared) {
            let [start, end] = [0, self.end(file.id)].map(|index| BlockKey::new(file, index));
            batch.delete_range_cf(&shared, &*start, &*end);
        }
        let state = [vec![FORMAT_VERSION], flushed.encode_to_vec()].concat();
        batch.put(FLUSHED_STATE_KEY, state);
        rocks.write_opt(batch, &unlogged()).map_err(failure(path))?;
        let families: Vec<_> = families.iter().collect();
        rocks
            .flush_cfs_opt(&families, &FlushOptions::default())
            .map_err(failure(path))?;
        *current = flushed.clone();

        let mut loaded_blocks = BTreeMap::new();
        let number = self.number + 1;
        *directory.newest_flush.write() = number;
        for (&StoredFile { id, .. }, layer) in changes() {
            if is_fill {
                loaded_blocks.insert(id, self.loaded(id));
                continue;
            }
            let loaded = self.loaded_after(id, layer);
            loaded_blocks.insert(id, loaded);
            self.update_cache(id, layer, loaded);
        }
        // Older snapshots keep their handles, and RocksDB frees the space when the last is gone.
        for file in dead().filter(|file| !file.is_shared) {
            let _pass = Pass::new();
            rocks.drop_cf(&family_name(file)).map_err(failure(path))?;
        }
        Ok(Self {
            loaded_blocks,
            read_ahead: self.read_ahead.lock().for_next_flush().into(),
            ..Self::pin(directory, flushed, number)?
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    fn write(on_disk: &RocksSnapshot, indexes: Range<u64>, blocks: u64, byte: u8) -> RocksSnapshot {
        let file = StoredFile {
            name: "main.db".into(),
            id: 1,
            size: blocks * BLOCK_BYTES as u64,
            ..StoredFile::default()
        };
        let flushed = FlushedState {
            files: vec![file],
            ..FlushedState::default()
        };
        let block = |index| (index, Block::copy_of(&[byte; BLOCK_BYTES]));
        let layer = Layer {
            blocks: indexes.map(block).collect(),
            ..Layer::default()
        };
        on_disk.advance(flushed, &[(1, layer)].into()).unwrap()
    }

    fn open_with_cache_of_400_blocks() -> (tempfile::TempDir, Cache, RocksSnapshot) {
        let scratch = tempfile::tempdir().unwrap();
        let cache = Cache::new(400 * Block::MEMORY_BYTES);
        let opened =
            RocksSnapshot::open(&scratch.path().join("pages"), cache.clone(), Arc::new(()));
        (scratch, cache, opened.unwrap())
    }

    #[test]
    fn many_small_files_do_not_each_reserve_a_large_memtable() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("pages");
        let open = || RocksSnapshot::open(&path, Cache::new(0), Arc::new(())).unwrap();
        let large_memtables = || {
            let files = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
            let is_options = |file: &PathBuf| file.to_string_lossy().contains("/OPTIONS-");
            let newest = std::fs::read_to_string(files.filter(is_options).max().unwrap());
            let setting = format!("arena_block_size={}", buffers::ALWAYS_MAPPED_BYTES);
            newest.unwrap().matches(&setting).count()
        };
        let file = |id| StoredFile {
            name: format!("{id}.db"),
            id,
            ..StoredFile::default()
        };
        let flushed = FlushedState {
            files: (1..=20).map(file).collect(),
            ..FlushedState::default()
        };
        let layers = (1..=20).map(|id| (id, Layer::default())).collect();
        drop(open().advance(flushed, &layers).unwrap());
        assert_eq!(large_memtables(), 8);
        drop(open());
        assert_eq!(large_memtables(), 8);
    }

    #[test]
    fn a_long_load_leaves_the_cache_to_others() {
        let (_scratch, cache, mut on_disk) = open_with_cache_of_400_blocks();
        for start in (0..400).step_by(50) {
            on_disk = write(&on_disk, start..start + 50, start + 50, 1);
            let cached = if start < 100 { start + 50 } else { 0 };
            assert_eq!(cache.0.len() as u64, cached);
        }
        // A block that is cached must follow its changes, even in the midst of a load.
        assert_eq!(on_disk.block(1, 399).unwrap().unwrap()[0], 1);
        on_disk = write(&on_disk, 399..450, 450, 2);
        assert_eq!(cache.0.len(), 1);
        assert_eq!(on_disk.block(1, 399).unwrap().unwrap()[0], 2);
        on_disk = write(&on_disk, 440..460, 460, 3);
        assert_eq!(cache.0.len(), 21);
        assert_eq!(on_disk.block(1, 430).unwrap().unwrap()[0], 2);
    }

    #[test]
    fn a_long_scan_leaves_the_cache_to_others_though_flushes_come_between() {
        let (_scratch, cache, mut on_disk) = open_with_cache_of_400_blocks();
        on_disk = write(&on_disk, 0..400, 400, 1);
        for index in 0..300 {
            assert_eq!(on_disk.block(1, index).unwrap().unwrap()[0], 1);
            if index % 50 == 49 {
                on_disk = write(&on_disk, 399..400, 400, 2);
            }
        }
        assert_eq!(cache.0.len(), 101);
        // What was read ahead belongs to the previous flush.
        on_disk.block(1, 300).unwrap();
        on_disk = write(&on_disk, 301..302, 400, 3);
        cache.0.clear();
        assert_eq!(on_disk.block(1, 301).unwrap().unwrap()[0], 3);
    }
}
