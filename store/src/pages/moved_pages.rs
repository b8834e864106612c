//! When SQLite splits a page, it renumbers that page's neighbours to keep them in order. Each then
//! looks wholly rewritten, though it is a small edit of what another block held before.

use pagewake_proto::CopyReference;
use pagewake_vfs::{BLOCK_BYTES, Block};

use super::delta;

/// Blocks are compared in pairs, so this is only for changes of a few.
pub const MAX_BLOCKS: usize = 64;
/// Shorter edits are not worth a search.
pub const MIN_EDIT_BYTES: usize = BLOCK_BYTES / 4;
/// Two blocks are compared at this many places, and must agree at a quarter of them.
const SAMPLES: usize = 32;

/// One block's change.
pub struct Edited {
    pub index: u64,
    /// What `edits` apply to, unless there are `references`.
    pub old: Option<Block>,
    pub new: Block,
    pub edits: Vec<u8>,
    pub references: Vec<CopyReference>,
}

/// Makes blocks edits of each other's old bytes where that is shorter. They must be applied in the
/// order returned, in which no block is changed before those that refer to it.
pub fn refer_to_each_other(blocks: Vec<Edited>) -> Vec<Edited> {
    let source_of = |block: &Edited| {
        let others = blocks.iter().filter(|other| other.index != block.index);
        let olds = others.filter_map(|other| Some((other.index, other.old.as_ref()?)));
        let rated = olds.map(|(index, old)| (likeness(old, &block.new), index, old));
        let (likeness, index, old) = rated.max_by_key(|(likeness, ..)| *likeness)?;
        (likeness >= SAMPLES / 4).then(|| (index, old.clone()))
    };
    let sources = Vec::from_iter(blocks.iter().map(source_of));
    let mut waiting = Vec::from_iter(blocks.into_iter().zip(sources));
    let mut ordered = Vec::<Edited>::with_capacity(waiting.len());
    while !waiting.is_empty() {
        let is_needed = |index| {
            (waiting.iter()).any(|(_, source)| source.as_ref().is_some_and(|(at, _)| *at == index))
        };
        // In a cycle, some block has to lose its source.
        let next = (waiting.iter()).position(|(block, _)| !is_needed(block.index));
        let (mut block, source) = waiting.remove(next.unwrap_or(0));
        if let Some((index, old)) = source
            && ordered.iter().all(|earlier| earlier.index != index)
            && let edits = delta::diff(&old, &block.new)
            && edits.len() < block.edits.len()
        {
            block.edits = edits;
            block.references = vec![CopyReference {
                start: 0,
                length: BLOCK_BYTES as u32,
                is_from_wal: false,
                offset: index * BLOCK_BYTES as u64,
            }];
        }
        ordered.push(block);
    }
    ordered
}

fn likeness(left: &Block, right: &Block) -> usize {
    let pairs = left.as_chunks::<8>().0.iter().zip(right.as_chunks().0);
    let samples = pairs.step_by(BLOCK_BYTES / 8 / SAMPLES);
    (samples.filter(|(left, right)| left == right && **left != [0; 8])).count()
}
