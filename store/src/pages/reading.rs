//! Reading a flushed state's blocks: from the cache, from RocksDB, or from the block source.

use std::collections::{BTreeMap, HashMap};

use pagewake_proto::StoredFile;
use pagewake_recoverylog::runtime;
use pagewake_vfs::{Block, names};

use super::block_set::BlockSet;
use super::partial::{Remote, unfetched};
use super::read_ahead::{Background, Step};
use super::rocks::damage;
use super::rocks_snapshot::RocksSnapshot;
use crate::cache::Entry;
use crate::error::Result;

const MIN_ITERATED_RUN: usize = 8;
/// After this many blocks, another thread reads a scan's next window while SQLite works on this one.
const MIN_BACKGROUND_RUN: u64 = 512;
const BACKGROUND_WINDOW: u64 = 256;
/// A fetch costs a round trip, so a scan fetches ahead sooner and further than it reads ahead.
const MIN_FETCH_RUN: u64 = 4;
const FETCH_GROWTH: u64 = 8;
const MAX_FETCH_AHEAD: u64 = 2048;
/// How many blocks a replay fetches for the records that are to come.
pub(super) const MAX_HELD_BLOCKS: usize = 4096;

impl RocksSnapshot {
    pub(super) fn block(&self, file: u64, index: u64) -> Result<Option<Block>> {
        let directory = self.directory();
        if let Some(block) = self.cached(file, index) {
            directory.cache_hits.increment(1);
            return Ok(Some(block));
        }
        directory.cache_misses.increment(1);
        let advice = self.read_ahead.lock().advise(file, index);
        let block = match advice.step {
            Step::Take(block) => Some(block),
            _ if self.may_lack(file, index) => {
                self.read_or_fetch(file, index, advice.run_blocks)?
            }
            Step::ReadOne => self.read_one(file, index)?,
            Step::ReadMany(indexes, begun) => {
                let blocks = match begun.and_then(Background::finish) {
                    Some(blocks) => blocks,
                    None => self.read_many(file, indexes.clone())?,
                };
                let next = (advice.run_blocks >= MIN_BACKGROUND_RUN)
                    .then(|| self.read_in_background(file, indexes.end))
                    .flatten();
                self.read_ahead.lock().supply(file, index, blocks, next)
            }
        };
        let (cache, key) = (&directory.cache, directory.cache_key(file, index));
        if !(cache.admits_run_of(advice.run_blocks) && cache.admits_missed()) {
            return Ok(block);
        }
        let Some(block) = block else {
            return Ok(None);
        };
        let newest_flush = directory.newest_flush.read();
        if *newest_flush == self.number {
            let entry = Entry {
                since_flush: self.number,
                block: Some(block.clone()),
            };
            cache.0.insert(key, entry);
        }
        Ok(Some(block))
    }

    /// It goes through a listing only, so that no task keeps RocksDB open.
    fn read_in_background(&self, file: u64, start: u64) -> Option<Background> {
        let listing = self.listing()?;
        let indexes = self.within(file, start..start + BACKGROUND_WINDOW);
        let read = move |indexes| listing.read_many(file, indexes);
        (!indexes.is_empty()).then(|| Background::start(indexes, read))
    }

    /// Whether a block that is not in RocksDB is yet to be fetched.
    pub(super) fn may_lack(&self, file: u64, index: u64) -> bool {
        (self.stored(file)).is_some_and(|stored| unfetched(stored).contains(&index))
    }

    /// A block that may be yet to be fetched, for a reader that has asked for `run_blocks` in order.
    fn read_or_fetch(&self, file: u64, index: u64, run_blocks: u64) -> Result<Option<Block>> {
        if let Some(block) = self.read_one(file, index)? {
            return Ok(Some(block));
        }
        let (remote, stored) = self.remote(file)?;
        if let Some(held) = remote.held.lock().get(&(file, index)) {
            return Ok(held.clone());
        }
        let window = match run_blocks {
            // SQLite reads a journal or a WAL from end to end.
            _ if names::role(&stored.name).0 != names::Role::Database => MAX_FETCH_AHEAD,
            ..MIN_FETCH_RUN => 1,
            _ => (run_blocks * FETCH_GROWTH).min(MAX_FETCH_AHEAD),
        };
        let indexes = Vec::from_iter(index..stored.unfetched_end.min(index + window));
        let blocks = runtime::within(remote.timeout, || match self.read_all(file, &indexes) {
            // The damage may be in a block that nobody has asked for.
            Err(fault) if fault.is_damage() && indexes.len() > 1 => self.fetch(file, &[index]),
            read => read,
        })?;
        let blocks = blocks
            .into_iter()
            .map(|block| block.unwrap_or_else(Block::zeros));
        let blocks = indexes.into_iter().zip(blocks).collect();
        Ok(self.read_ahead.lock().supply(file, index, blocks, None))
    }

    /// Reads many blocks, which must be in order, and leaves the cache as it is.
    pub(super) fn read_all(&self, file: u64, indexes: &[u64]) -> Result<Vec<Option<Block>>> {
        let mut blocks = Vec::with_capacity(indexes.len());
        for run in indexes.chunk_by(|index, next| index + 1 == *next) {
            if run.len() < MIN_ITERATED_RUN {
                for index in run {
                    let cached = self.cached(file, *index).map(Some);
                    blocks.push(cached.map_or_else(|| self.read_one(file, *index), Ok)?);
                }
                continue;
            }
            let mut found = self.read_many(file, run[0]..run[0] + run.len() as u64)?;
            let mut take = |index| Some(found.pop_front_if(|(at, _)| *at == index)?.1);
            blocks.extend(run.iter().map(|index| take(*index)));
        }
        let is_lacking = |at: &usize| blocks[*at].is_none() && self.may_lack(file, indexes[*at]);
        let lacking = Vec::from_iter((0..indexes.len()).filter(is_lacking));
        if !lacking.is_empty() {
            let wanted = Vec::from_iter(lacking.iter().map(|at| indexes[*at]));
            for (at, block) in lacking.into_iter().zip(self.fetch(file, &wanted)?) {
                blocks[at] = block;
            }
        }
        Ok(blocks)
    }

    fn fetch(&self, file: u64, indexes: &[u64]) -> Result<Vec<Option<Block>>> {
        let (remote, stored) = self.remote(file)?;
        (remote.source).fetch(&stored.name, indexes, self.bookmark().chain.position)
    }

    fn remote(&self, file: u64) -> Result<(&Remote, &StoredFile)> {
        let found = self.remote.as_deref().zip(self.stored(file));
        found.ok_or_else(|| damage(&self.directory().path, "it is partial, and has no source"))
    }

    /// Makes sure that reading these blocks, given by file and in order, needs no fetch until the
    /// next call. Unless it `may_fetch`, it returns false if that takes one.
    pub(super) fn hold(&self, wanted: &BTreeMap<u64, BlockSet>, may_fetch: bool) -> Result<bool> {
        let Some(remote) = &self.remote else {
            return Ok(true);
        };
        let mut found = HashMap::new();
        for (&file, indexes) in wanted {
            let mut lacking = Vec::new();
            for index in indexes.iter().filter(|index| self.may_lack(file, *index)) {
                // Only a block that RocksDB lacks is the same in every flushed state.
                if self.read_one(file, index)?.is_some() {
                    continue;
                }
                let held = remote.held.lock().get(&(file, index)).cloned();
                match held.or_else(|| self.cached(file, index).map(Some)) {
                    Some(block) => drop(found.insert((file, index), block)),
                    None if may_fetch => lacking.push(index),
                    None => return Ok(false),
                }
            }
            if !lacking.is_empty() {
                let keys = lacking.iter().map(|index| (file, *index));
                found.extend(keys.zip(self.fetch(file, &lacking)?));
            }
        }
        let mut held = remote.held.lock();
        if may_fetch || held.len() > 2 * MAX_HELD_BLOCKS {
            held.clear();
        }
        held.extend(found);
        Ok(true)
    }
}
