//! The cache of blocks that RocksDB holds too.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use pagewake_vfs::Block;

/// A full cache takes one in this many of the blocks that it misses.
const MISSES_PER_ADMISSION: u64 = 8;
/// Counting the entries takes a lock for each shard, so it is done once for this many misses.
const MISSES_PER_COUNT: u64 = 64;

/// A page cache. Clones share it, so many stores can live within one budget.
#[derive(Clone, derive_more::Debug)]
#[debug("Cache({} bytes)", _0.capacity() * Block::MEMORY_BYTES as u64)]
pub struct Cache(pub(crate) Arc<Shared>);

/// A page directory holds one of these, so that the cache can count its users.
pub(crate) type Membership = Weak<Shared>;

#[derive(derive_more::Deref)]
pub(crate) struct Shared {
    #[deref]
    entries: quick_cache::sync::Cache<Key, Entry>,
    misses: AtomicU64,
    is_full: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    /// Unique in this process for each opening of a page directory.
    pub directory: u64,
    pub file: u64,
    pub block: u64,
}

/// The current version of a block.
#[derive(Clone)]
pub(crate) struct Entry {
    /// The number of the flush since which the block is unchanged. A reader of an older flush must
    /// not use it.
    pub since_flush: u64,
    /// `None` while a changed version of the block takes up this entry's share of the memory.
    pub block: Option<Block>,
}

impl Cache {
    /// A cache that grows to hold `bytes` of pages.
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Shared {
            entries: quick_cache::sync::Cache::new((bytes / Block::MEMORY_BYTES).max(1)),
            misses: AtomicU64::new(0),
            is_full: AtomicBool::new(false),
        }))
    }

    /// Replacing an entry adds half to the cost of a miss, and most blocks would leave again
    /// unread. One that is read often still gets in soon.
    pub(crate) fn admits_missed(&self) -> bool {
        let (shared, miss) = (&*self.0, self.0.misses.fetch_add(1, Relaxed));
        if miss.is_multiple_of(MISSES_PER_COUNT) {
            // The shards do not fill quite evenly.
            let is_full = shared.len() as u64 >= shared.capacity() - shared.capacity() / 32;
            shared.is_full.store(is_full, Relaxed);
        }
        // A loop over some blocks must not draw the same ones each time.
        let draw = xxhash_rust::xxh3::xxh3_64(&miss.to_le_bytes());
        !shared.is_full.load(Relaxed) || draw.is_multiple_of(MISSES_PER_ADMISSION)
    }

    /// Frees a block that has been changed, and keeps its place for the next flush.
    pub(crate) fn vacate(&self, key: Key) {
        let (since_flush, block) = (0, None);
        let _ = self.0.replace(key, Entry { since_flush, block }, true);
    }

    pub(crate) fn join(&self) -> Membership {
        Arc::downgrade(&self.0)
    }

    fn quarter_blocks(&self) -> u64 {
        self.0.capacity() / 4
    }

    /// A quarter of the cache, divided by the number of stores that share it.
    pub(crate) fn share_blocks(&self) -> u64 {
        self.quarter_blocks() / Arc::weak_count(&self.0).max(1) as u64
    }

    /// Large scans and bulk loads use at most a quarter of the cache, so they do not evict hot
    /// pages.
    pub(crate) fn admits_run_of(&self, blocks: u64) -> bool {
        blocks <= self.quarter_blocks()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether the block was there.
    fn read(cache: &Cache, block: u64) -> bool {
        let key = Key {
            directory: 0,
            file: 0,
            block,
        };
        let is_hit = cache.0.get(&key).is_some();
        if !is_hit && cache.admits_missed() {
            let (since_flush, block) = (0, Some(Block::zeros()));
            cache.0.insert(key, Entry { since_flush, block });
        }
        is_hit
    }

    #[test]
    fn a_cache_fills_at_once_and_then_follows_a_new_working_set() {
        let cache = Cache::new(2000 * Block::MEMORY_BYTES);
        let hits = |blocks: std::ops::Range<u64>| blocks.filter(|at| read(&cache, *at)).count();
        assert_eq!((hits(0..1000), hits(0..1000)), (0, 1000));
        hits(1000..5000);
        let rounds = [(); 32].map(|()| hits(5000..5512));
        assert!(rounds[1] < 128 && rounds[31] > 460, "{rounds:?}");
    }
}
