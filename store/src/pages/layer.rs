//! Blocks that have changed since RocksDB was last written.

use pagewake_vfs::Block;

/// SQLite's largest database: 2^32 pages of 64 KiB.
pub const MAX_FILE_BYTES: u64 = 1 << 48;

/// Blocks that are newer than what lies below.
#[derive(Clone)]
pub struct Layer {
    /// Below this layer, blocks from this index on were truncated away.
    pub kept_blocks: u64,
    pub blocks: imbl::OrdMap<u64, Block>,
}

impl Default for Layer {
    fn default() -> Self {
        Self {
            kept_blocks: u64::MAX,
            blocks: imbl::OrdMap::new(),
        }
    }
}
