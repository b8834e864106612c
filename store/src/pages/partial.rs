//! Where a partial page directory gets the blocks that it lacks.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use pagewake_proto::{FlushedState, StoredFile};
use pagewake_recoverylog::Position;
use pagewake_vfs::{BLOCK_BYTES, Block};
use parking_lot::Mutex;

use crate::error::Result;

/// A block that the directory lacks has not changed since the directory was started. So any copy of
/// the store from between then and now has the right bytes.
pub trait BlockSource: Send + Sync {
    /// These blocks of a file, from a copy that is not newer than `as_of`. `None` stands for zeros.
    fn fetch(&self, name: &str, indexes: &[u64], as_of: Position) -> Result<Vec<Option<Block>>>;
}

/// What the flushed states of one partial directory share.
pub struct Remote {
    pub(super) source: Arc<dyn BlockSource>,
    /// How long a statement waits for a block.
    pub(super) timeout: Duration,
    /// Blocks that a record is about to patch, by file and index. An error while a record is being
    /// applied would stop the page store, so they are fetched before.
    pub(super) held: Mutex<HashMap<(u64, u64), Option<Block>>>,
}

pub(super) fn unfetched(file: &StoredFile) -> Range<u64> {
    file.unfetched_start..file.unfetched_end
}

/// At most this much is yet to be fetched.
pub fn unfetched_bytes(state: &FlushedState) -> u64 {
    let blocks = |file: &StoredFile| file.unfetched_end.saturating_sub(file.unfetched_start);
    state.files.iter().map(blocks).sum::<u64>() * BLOCK_BYTES as u64
}
