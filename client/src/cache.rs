//! The blocks of one database, as of one version.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pagewake_vfs::Block;

use crate::protocol::MAX_BLOCKS;

/// A cache may hold this many, whatever the others have taken.
const MIN_BLOCKS: usize = 2 * MAX_BLOCKS;
/// A full cache drops one block in this many.
const DROPPED_SHARE: u64 = 8;

/// In all caches of this process, which share one budget.
static TOTAL_BLOCKS: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub struct Cache {
    blocks: HashMap<u64, Block, BuildHasherDefault<IndexHasher>>,
    evictions: u64,
}

impl Cache {
    pub fn get(&self, index: u64) -> Option<&Block> {
        self.blocks.get(&index)
    }

    pub fn is_full(budget_bytes: u64) -> bool {
        (TOTAL_BLOCKS.load(Relaxed) * Block::MEMORY_BYTES) as u64 >= budget_bytes
    }

    /// Comes before each batch of insertions.
    pub fn make_room(&mut self, budget_bytes: u64) {
        if self.blocks.len() >= MIN_BLOCKS && Self::is_full(budget_bytes) {
            self.evictions += 1;
            let mut random = fastrand::Rng::with_seed(self.evictions);
            self.retain(|_| random.u64(..DROPPED_SHARE) > 0);
        }
    }

    pub fn insert(&mut self, index: u64, block: Block) {
        match self.blocks.insert(index, block) {
            Some(replaced) => replaced.recycle(),
            None => drop(TOTAL_BLOCKS.fetch_add(1, Relaxed)),
        }
    }

    pub fn remove(&mut self, index: u64) {
        if let Some(removed) = self.blocks.remove(&index) {
            TOTAL_BLOCKS.fetch_sub(1, Relaxed);
            removed.recycle();
        }
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(u64) -> bool) {
        let before = self.blocks.len();
        self.blocks.retain(|index, _| keeps(*index));
        TOTAL_BLOCKS.fetch_sub(before - self.blocks.len(), Relaxed);
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        TOTAL_BLOCKS.fetch_sub(self.blocks.len(), Relaxed);
    }
}

/// Nobody chooses the indexes, so they need only be spread.
#[derive(Default)]
struct IndexHasher(u64);

impl Hasher for IndexHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u64((*byte).into()));
    }

    fn write_u64(&mut self, index: u64) {
        self.0 = (self.0 ^ index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
