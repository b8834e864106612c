//! Notices scans among cache misses, since RocksDB gives a run of blocks far faster than each
//! alone.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use pagewake_recoverylog::{Environment, Machine};
use pagewake_vfs::Block;
use parking_lot::Mutex;

type Blocks = VecDeque<(u64, Block)>;

/// How many scans are followed at once.
const RUNS: usize = 4;
/// A scan of one table passes over the pages of others, and over those that are cached.
const MAX_SKIP: u64 = 8;
/// Reading ahead starts after this many blocks in order, and grows with the run.
const MIN_WINDOW: u64 = 8;
const MAX_WINDOW: u64 = 64;

/// Most recently used first.
#[derive(Default)]
pub struct ReadAhead(VecDeque<Run>);

struct Run {
    file: u64,
    last: u64,
    blocks: u64,
    ahead: Blocks,
    /// What follows `ahead`.
    next: Option<Background>,
}

/// Blocks that another thread is reading.
pub struct Background {
    indexes: Range<u64>,
    state: Arc<Mutex<Progress>>,
}

enum Progress {
    Queued,
    Read(Option<Blocks>),
    Taken,
}

impl Background {
    pub fn start(
        indexes: Range<u64>,
        read: impl FnOnce(Range<u64>) -> Option<Blocks> + Send + 'static,
    ) -> Self {
        let state = Arc::new(Mutex::new(Progress::Queued));
        let (shared, wanted) = (state.clone(), indexes.clone());
        // No result depends on when this runs, so a simulation need not control it.
        Machine.spawn(Box::new(move || {
            if let state @ Progress::Queued = &mut *shared.lock() {
                *state = Progress::Read(read(wanted));
            }
        }));
        Self { indexes, state }
    }

    /// Waits for a read that has begun. `None` if it has failed, or has not begun.
    pub fn finish(self) -> Option<Blocks> {
        match std::mem::replace(&mut *self.state.lock(), Progress::Taken) {
            Progress::Read(blocks) => blocks,
            _ => None,
        }
    }
}

pub struct Advice {
    pub step: Step,
    /// How many blocks the reader has asked for in order.
    pub run_blocks: u64,
}

pub enum Step {
    Take(Block),
    ReadOne,
    /// Read these, unless another thread has, and give them to [`ReadAhead::supply`].
    ReadMany(Range<u64>, Option<Background>),
}

impl ReadAhead {
    pub fn advise(&mut self, file: u64, index: u64) -> Advice {
        let continues = |run: &Run| {
            run.file == file && (run.last + 1..=run.last + 1 + MAX_SKIP).contains(&index)
        };
        let found = self.0.iter().position(continues);
        let mut run = found.and_then(|at| self.0.remove(at)).unwrap_or(Run {
            file,
            last: index,
            blocks: 0,
            ahead: VecDeque::new(),
            next: None,
        });
        (run.last, run.blocks) = (index, run.blocks + 1);
        let step = match take(&mut run.ahead, index) {
            Some(block) => Step::Take(block),
            None if run.blocks < MIN_WINDOW => Step::ReadOne,
            None => match run.next.take().filter(|next| next.indexes.contains(&index)) {
                Some(next) => Step::ReadMany(next.indexes.clone(), Some(next)),
                None => Step::ReadMany(index..index + run.blocks.min(MAX_WINDOW), None),
            },
        };
        let run_blocks = run.blocks;
        self.0.truncate(RUNS - 1);
        self.0.push_front(run);
        Advice { step, run_blocks }
    }

    /// The same scans, without the blocks that were read for them.
    pub fn for_next_flush(&self) -> Self {
        let emptied = |run: &Run| Run {
            ahead: VecDeque::new(),
            next: None,
            ..*run
        };
        Self(self.0.iter().map(emptied).collect())
    }

    /// Keeps what was read from `index` on, and returns the block at `index`.
    pub fn supply(
        &mut self,
        file: u64,
        index: u64,
        mut blocks: Blocks,
        next: Option<Background>,
    ) -> Option<Block> {
        let wanted = take(&mut blocks, index);
        let is_asker = |run: &&mut Run| (run.file, run.last) == (file, index);
        if let Some(run) = self.0.iter_mut().find(is_asker) {
            (run.ahead, run.next) = (blocks, next);
        }
        wanted
    }
}

fn take(blocks: &mut Blocks, index: u64) -> Option<Block> {
    while blocks.pop_front_if(|(at, _)| *at < index).is_some() {}
    let (_, block) = blocks.pop_front_if(|(at, _)| *at == index)?;
    Some(block)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `wanted` from files whose blocks name their place, and counts the trips to the disk.
    fn trips(wanted: impl Iterator<Item = (u64, u64)>) -> usize {
        let stored = |file: u64, index: u64| Block::copy_of(&[(file * 100 + index) as u8; 4096]);
        let (mut reader, mut trips) = (ReadAhead::default(), 0);
        for (file, index) in wanted {
            let step = reader.advise(file, index).step;
            trips += usize::from(!matches!(step, Step::Take(_)));
            let found = match step {
                Step::Take(block) => Some(block),
                Step::ReadOne => Some(stored(file, index)),
                Step::ReadMany(run, _) => {
                    let blocks = run.map(|at| (at, stored(file, at))).collect();
                    reader.supply(file, index, blocks, None)
                }
            };
            assert!(found.as_deref() == Some(&*stored(file, index)));
        }
        trips
    }

    #[test]
    fn interleaved_scans_are_read_in_runs_and_random_reads_are_not() {
        assert!(trips((0..2000).map(|turn| (turn % 2, turn / 2))) < 60);
        assert!(trips((0..1000).map(|turn| (0, turn * 3))) < 80);
        assert_eq!(trips((0..1000).map(|turn| (0, turn * 7919 % 10_007))), 1000);
    }
}
