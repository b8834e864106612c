//! Reading a snapshot's blocks in place, with few requests.

use std::collections::BTreeMap;
use std::sync::Arc;

use pagewake_proto::Manifest;
use pagewake_vfs::{BLOCK_BYTES, Block};
use zstd::bulk::Decompressor;

use super::borrowing::Home;
use super::pack::{FRAME_BLOCKS, Pack};
use super::repository::SnapshotRepository;
use super::transfer::read_ranges;
use crate::error::{Error, Result};

/// Frames this near to each other are fetched together.
const MAX_GAP_BYTES: u64 = 64 << 10;
const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// So many requests are made at once, which also bounds the memory that their answers take.
const PARALLEL_REQUESTS: usize = 32;
/// A reader of one block often wants its neighbour next. Larger reads pass the cache by.
const MAX_FRAMES_TO_CACHE: usize = 8;

/// The numbers of a pack and of one of its frames.
type FrameId = (usize, usize);

/// The packs of one snapshot, oldest first. The newest that has a block is right about it.
pub struct PackSet {
    pub packs: Vec<Pack>,
    homes: Vec<Home>,
    frames: quick_cache::sync::Cache<FrameId, Arc<Vec<u8>>>,
}

impl PackSet {
    /// Fetches the indexes.
    pub fn open(
        repository: &SnapshotRepository,
        manifest: &Manifest,
        cache_bytes: usize,
    ) -> Result<Self> {
        let homes = repository.homes(&manifest.files)?;
        let ranges = homes
            .iter()
            .zip(manifest.files.iter().map(Pack::index_range));
        let indexes = read_ranges(ranges, PARALLEL_REQUESTS)?;
        let packs = (manifest.files.iter().zip(indexes))
            .map(|(entry, index)| Pack::open(entry.clone(), &index, repository.cipher.clone()));
        Ok(Self {
            packs: packs.collect::<Result<_>>()?,
            homes,
            frames: quick_cache::sync::Cache::new(cache_bytes / (FRAME_BLOCKS * BLOCK_BYTES)),
        })
    }

    /// `None` for a block that no pack has, which is zeros.
    pub fn read(&self, file: &str, indexes: &[u64]) -> Result<Vec<Option<Block>>> {
        let mut wanted = BTreeMap::<FrameId, Vec<(usize, usize)>>::new();
        for (at, index) in indexes.iter().enumerate() {
            let mut packs = self.packs.iter().enumerate().rev();
            let found = packs.find_map(|(number, pack)| Some((number, pack.locate(file, *index)?)));
            if let Some((pack, (frame, in_frame))) = found {
                wanted
                    .entry((pack, frame))
                    .or_default()
                    .push((at, in_frame));
            }
        }
        let mut blocks = vec![None; indexes.len()];
        let mut take = |id: &FrameId, frame: &[u8]| {
            for (at, in_frame) in &wanted[id] {
                blocks[*at] = Some(Block::copy_of(
                    &frame.as_chunks::<BLOCK_BYTES>().0[*in_frame],
                ));
            }
        };
        let mut requests = Vec::<Vec<FrameId>>::new();
        for id in wanted.keys() {
            match (self.frames.get(id), requests.last_mut()) {
                (Some(frame), _) => take(id, &frame),
                (None, Some(request)) if self.continues(request, *id) => request.push(*id),
                _ => requests.push(vec![*id]),
            }
        }
        for requests in requests.chunks(PARALLEL_REQUESTS) {
            let ranges = requests.iter().map(|ids| {
                let range = self.bytes(ids[0]).start..self.bytes(ids[ids.len() - 1]).end;
                (&self.homes[ids[0].0], range)
            });
            let answers = read_ranges(ranges, PARALLEL_REQUESTS)?;
            let mut zstd = Decompressor::new().map_err(Error::unavailable)?;
            for (ids, answer) in requests.iter().zip(answers) {
                let (pack, start) = (&self.packs[ids[0].0], self.bytes(ids[0]).start);
                for id in ids {
                    let frame = &pack.frames[id.1];
                    let stored =
                        (frame.bytes.start - start) as usize..(frame.bytes.end - start) as usize;
                    let decoded = pack.decode(frame, &answer[stored], &mut zstd)?;
                    take(id, &decoded);
                    if wanted.len() <= MAX_FRAMES_TO_CACHE {
                        self.frames.insert(*id, decoded.into());
                    }
                }
            }
        }
        Ok(blocks)
    }

    fn bytes(&self, (pack, frame): FrameId) -> &std::ops::Range<u64> {
        &self.packs[pack].frames[frame].bytes
    }

    fn continues(&self, request: &[FrameId], next: FrameId) -> bool {
        let (first, last) = (request[0], request[request.len() - 1]);
        first.0 == next.0
            && self.bytes(next).start - self.bytes(last).end <= MAX_GAP_BYTES
            && self.bytes(next).end - self.bytes(first).start <= MAX_REQUEST_BYTES
    }
}
