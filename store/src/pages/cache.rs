//! The cache of blocks that RocksDB holds too.

use std::fmt;
use std::sync::{Arc, Weak};

use pagewake_vfs::Block;

/// A page cache. Clones share it, so many stores can live within one budget.
#[derive(Clone)]
pub struct Cache(pub(super) Arc<quick_cache::sync::Cache<Key, Entry>>);

/// Counts its holder among the users of a cache.
pub(super) type Membership = Weak<quick_cache::sync::Cache<Key, Entry>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    /// Unique in this process for each opening of a page directory.
    pub directory: u64,
    pub file: u64,
    pub block: u64,
}

/// The current version of a block.
#[derive(Clone)]
pub(super) struct Entry {
    /// The block has not changed since this cut, so no older cut may use it.
    pub since_cut: u64,
    pub block: Block,
}

impl Cache {
    /// A cache that grows to hold `bytes` of pages.
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(quick_cache::sync::Cache::new(
            (bytes / Block::MEMORY_BYTES).max(1),
        )))
    }

    pub(super) fn join(&self) -> Membership {
        Arc::downgrade(&self.0)
    }

    fn quarter_blocks(&self) -> u64 {
        self.0.capacity() / 4
    }

    /// Each member's part of a quarter of the cache.
    pub(super) fn share_blocks(&self) -> u64 {
        self.quarter_blocks() / Arc::weak_count(&self.0).max(1) as u64
    }

    /// One scan or one load may fill a quarter. A longer one would only push out what others want.
    pub(super) fn admits_run_of(&self, blocks: u64) -> bool {
        blocks <= self.quarter_blocks()
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Cache({} bytes)",
            self.0.capacity() * Block::MEMORY_BYTES as u64
        )
    }
}
