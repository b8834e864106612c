//! Fetching all that a partial page directory lacks, a chunk at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use pagewake_proto::FlushedState;
use pagewake_recoverylog::{LogError, Task, catch_panic, runtime};
use pagewake_vfs::{BLOCK_BYTES, Block};

use super::layer::Layer;
use super::page_store::{Fill, PageStore};
use super::partial::{unfetched, unfetched_bytes};
use super::rocks_snapshot::RocksSnapshot;
use crate::error::Result;

/// Chunks start at this part of their full size, so that the first queries have the link to
/// themselves.
const FIRST_CHUNK_DIVISOR: u64 = 32;
const CHUNK_GROWTH: u64 = 4;
const FLUSH_WAIT: Duration = Duration::from_millis(50);
const PAUSES: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(60);

/// Consecutive blocks of one file.
struct Piece {
    file: u64,
    name: String,
    indexes: Range<u64>,
    blocks: Vec<Option<Block>>,
}

struct Filler {
    page_store: Weak<PageStore>,
    fill: Arc<Fill>,
    /// Fetched, and not yet written.
    chunk: Vec<Piece>,
    chunk_blocks: u64,
    max_chunk_blocks: u64,
    /// After a failure.
    pause: Option<Duration>,
}

impl PageStore {
    /// Starts to fetch what the page directory lacks after `delay`, and calls `when_whole` once it
    /// lacks nothing.
    pub fn fill_in_background(self: &Arc<Self>, delay: Duration, when_whole: Task) {
        match self.unfetched_bytes() {
            Ok(0) => when_whole(),
            Ok(_) => {
                let mut filler = Filler::new(self);
                filler.chunk_blocks = filler.max_chunk_blocks.div_ceil(FIRST_CHUNK_DIVISOR);
                filler.go_on_after(delay, when_whole);
            }
            Err(_) => {}
        }
    }

    /// Returns once the page directory lacks nothing. `progress` is told how much it still does.
    pub fn fill(self: &Arc<Self>, progress: impl Fn(u64)) -> Result<()> {
        let mut filler = Filler::new(self);
        while self.unfetched_bytes()? > 0 {
            filler.step()?;
            progress(self.unfetched_bytes()?);
        }
        Ok(())
    }

    pub fn unfetched_bytes(&self) -> Result<u64> {
        self.inspect(|version| unfetched_bytes(&version.on_disk.flushed))
    }
}

impl Filler {
    fn new(page_store: &Arc<PageStore>) -> Self {
        let usual_bytes = page_store.dirty_limit_bytes;
        let chunk_bytes = page_store.inspect(|version| version.table_bytes(usual_bytes));
        let max_chunk_blocks = chunk_bytes.unwrap_or(usual_bytes).div_ceil(BLOCK_BYTES) as u64;
        Self {
            page_store: Arc::downgrade(page_store),
            fill: page_store.fill.clone(),
            chunk: Vec::new(),
            chunk_blocks: max_chunk_blocks,
            max_chunk_blocks,
            pause: None,
        }
    }

    fn page_store(&self) -> Option<Arc<PageStore>> {
        (self.page_store.upgrade()).filter(|_| !self.fill.cancellation.is_cancelled())
    }

    fn go_on_after(mut self, delay: Duration, when_whole: Task) {
        let Some(page_store) = self.page_store() else {
            return;
        };
        let task = move || {
            let stepped = catch_panic(|| self.step()).unwrap_or_else(|bug| Err(bug.into()));
            let page_store = self.page_store();
            match page_store.and_then(|pages| pages.unfetched_bytes().ok()) {
                None => return,
                Some(0) => return when_whole(),
                Some(_) => {}
            }
            self.pause = stepped.as_ref().err().map(|error| match self.pause {
                Some(pause) => PAUSES.end.min(pause * 2),
                None => {
                    tracing::warn!(
                        "cannot fetch the rest of the store, and will try again: {error}"
                    );
                    PAUSES.start
                }
            });
            let delay = match stepped {
                Ok(true) => Duration::ZERO,
                _ => self.pause.unwrap_or(FLUSH_WAIT),
            };
            self.go_on_after(delay, when_whole);
        };
        match delay {
            Duration::ZERO => page_store.environment.spawn(Box::new(task)),
            _ => page_store.environment.spawn_after(delay, Box::new(task)),
        }
    }

    /// Writes the chunk in hand while it fetches the next. Returns false if a flush was in the way.
    fn step(&mut self) -> Result<bool> {
        let fill = self.fill.clone();
        let _running = fill.running.lock();
        let page_store = self.page_store().ok_or(LogError::Closed)?;
        let on_disk = page_store.inspect(|version| version.on_disk.clone())?;
        let Some(remote) = on_disk.remote.clone() else {
            return Ok(true);
        };
        let (mut next, as_of) = (
            self.plan(&on_disk.flushed),
            on_disk.bookmark().chain.position,
        );
        drop(on_disk);
        let fetch = move || {
            for piece in &mut next {
                let indexes = Vec::from_iter(piece.indexes.clone());
                piece.blocks = remote.source.fetch(&piece.name, &indexes, as_of)?;
            }
            Ok(next)
        };
        let chunk = &self.chunk;
        let write = move || match chunk.is_empty() {
            true => Ok(true),
            false => page_store.amend(FLUSH_WAIT, |on_disk| on_disk.write_fetched(chunk)),
        };
        let (written, fetched) = runtime::join(write, || fill.cancellation.applied_to(fetch));
        let fetched: Result<Vec<Piece>> = fetched;
        if written? {
            self.chunk.clear();
        }
        let was_written = self.chunk.is_empty();
        self.chunk.extend(fetched?);
        self.chunk_blocks = self.max_chunk_blocks.min(self.chunk_blocks * CHUNK_GROWTH);
        Ok(was_written)
    }

    /// The blocks that come after those in hand, unless two chunks are in hand already.
    fn plan(&self, state: &FlushedState) -> Vec<Piece> {
        let in_hand: u64 = self
            .chunk
            .iter()
            .map(|piece| piece.blocks.len() as u64)
            .sum();
        let mut room = (self.chunk_blocks).min((2 * self.max_chunk_blocks).saturating_sub(in_hand));
        let mut pieces = Vec::new();
        for file in &state.files {
            let last = self.chunk.iter().rfind(|piece| piece.file == file.id);
            let start = last
                .map_or(0, |piece| piece.indexes.end)
                .max(file.unfetched_start);
            let indexes = start..file.unfetched_end.min(start + room);
            if !indexes.is_empty() {
                room -= indexes.end - indexes.start;
                pieces.push(Piece {
                    file: file.id,
                    name: file.name.clone(),
                    indexes,
                    blocks: Vec::new(),
                });
            }
        }
        pieces
    }
}

impl RocksSnapshot {
    /// Writes those of the blocks that this state still lacks.
    fn write_fetched(&self, pieces: &[Piece]) -> Result<Self> {
        let (mut flushed, mut layers) = (self.flushed.clone(), BTreeMap::new());
        for file in &mut flushed.files {
            let mut layer = Layer::default();
            for piece in pieces.iter().filter(|piece| piece.file == file.id) {
                if !piece.indexes.contains(&file.unfetched_start) {
                    continue;
                }
                let newer = self.read_many(file.id, piece.indexes.clone())?;
                let newer = BTreeSet::from_iter(newer.into_iter().map(|(index, _)| index));
                for (index, block) in piece.indexes.clone().zip(&piece.blocks) {
                    if unfetched(file).contains(&index) && !newer.contains(&index) {
                        layer
                            .blocks
                            .extend(block.clone().map(|block| (index, block)));
                    }
                }
                file.unfetched_start = piece.indexes.end;
            }
            layers.insert(file.id, layer);
        }
        self.advance(flushed, &layers)
    }
}
