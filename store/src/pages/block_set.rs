//! Sets of block numbers, and the runs in which they are stored.

use pagewake_vfs::BLOCK_BYTES;

use super::layer::MAX_FILE_BYTES;

pub type BlockSet = roaring::RoaringTreemap;

/// How many blocks a file of this size has.
pub fn block_count(size: u64) -> u64 {
    size.div_ceil(BLOCK_BYTES as u64)
}

/// Alternately a gap and a length. The blocks must be in ascending order.
pub fn to_runs(blocks: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let (mut runs, mut end) = (Vec::new(), 0);
    for block in blocks {
        match runs.last_mut() {
            Some(length) if block == end => *length += 1,
            _ => runs.extend([block - end, 1]),
        }
        end = block + 1;
    }
    runs
}

/// How many blocks the runs hold.
pub fn count(runs: &[u64]) -> u64 {
    (runs.iter().skip(1).step_by(2)).fold(0, |sum, length| sum.saturating_add(*length))
}

/// `None` unless the runs are whole, and within a file's limit.
pub fn from_runs(runs: &[u64]) -> Option<BlockSet> {
    let (pairs, []) = runs.as_chunks() else {
        return None;
    };
    let (mut blocks, mut end) = (BlockSet::new(), 0u64);
    for [gap, length] in pairs {
        let start = end.checked_add(*gap)?;
        end = (start.checked_add(*length)).filter(|end| *end <= block_count(MAX_FILE_BYTES))?;
        blocks.insert_range(start..end);
    }
    Some(blocks)
}
