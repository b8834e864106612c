//! The bytes of a pack: frames of neighbouring blocks, each compressed by itself, and an index.
//! `docs/format.md` has the layout.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use pagewake_proto::{ManifestFile, PackIndex, PackedFile};
use pagewake_recoverylog::{Cipher, runtime};
use pagewake_vfs::BLOCK_BYTES;
use prost::Message;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};
use zstd::bulk::{Compressor, Decompressor};

use crate::buffers;
use crate::error::{Error, Result};
use crate::pages::block_set::{self, BlockSet};

/// Smaller frames compress less well, and larger ones make each random read slower.
pub const FRAME_BLOCKS: usize = 16;
/// 1 GiB, which keeps an index small and an upload within every server's limits.
pub const MAX_PACK_BLOCKS: u64 = 1 << 18;
/// Snapshots are made beside commits, so speed counts for more than the last tenth of their size.
const LEVEL: i32 = 1;
const FRAME_BYTES: usize = FRAME_BLOCKS * BLOCK_BYTES;
/// This many frames are gathered, and then compressed on two threads.
const BATCH_FRAMES: usize = 32;

/// Ties encrypted bytes to one place in one pack.
fn place(pack: &str, offset: u64) -> Vec<u8> {
    format!("pack/{pack}/{offset}").into_bytes()
}

/// Makes one pack. Blocks must come file by file, and in order.
pub struct PackWriter {
    name: String,
    cipher: Option<Arc<Cipher>>,
    compressors: [Compressor<'static>; 2],
    index: PackIndex,
    /// The current file's blocks, and the bytes of those that are in no frame yet.
    blocks: Vec<u64>,
    unframed: Vec<u8>,
    pub block_count: u64,
    size: u64,
    checksum: Xxh3,
    /// The pack's next bytes, for the caller to take.
    pub output: Vec<u8>,
}

impl PackWriter {
    pub fn new(name: String, cipher: Option<Arc<Cipher>>) -> Result<Self> {
        let compressor = || Compressor::new(LEVEL).map_err(Error::unavailable);
        Ok(Self {
            name,
            cipher,
            compressors: [compressor()?, compressor()?],
            index: PackIndex::default(),
            blocks: Vec::new(),
            unframed: Vec::new(),
            block_count: 0,
            size: 0,
            checksum: Xxh3::new(),
            output: Vec::new(),
        })
    }

    pub fn add(&mut self, file: &str, index: u64, block: &[u8; BLOCK_BYTES]) -> Result<()> {
        if self.index.files.last().is_none_or(|last| last.name != file) {
            self.end_file()?;
            self.index.files.push(PackedFile {
                name: file.into(),
                ..PackedFile::default()
            });
        }
        self.blocks.push(index);
        self.block_count += 1;
        buffers::append(&mut self.unframed, block);
        match self.blocks.len() % (BATCH_FRAMES * FRAME_BLOCKS) {
            0 => self.end_frames(),
            _ => Ok(()),
        }
    }

    /// Adds the index to the output. Returns the pack's entry for a manifest.
    pub fn finish(&mut self) -> Result<ManifestFile> {
        self.end_file()?;
        let index = self.put(&self.index.encode_to_vec());
        let (index_bytes, index_checksum) = (index.len() as u64, xxh3_64(index));
        Ok(ManifestFile {
            name: self.name.clone(),
            object: self.name.clone(),
            size: self.size,
            checksum: self.checksum.digest(),
            index_bytes,
            index_checksum,
            borrowed: None,
        })
    }

    fn end_frames(&mut self) -> Result<()> {
        let compress = |zstd: &mut Compressor<'_>, bytes: &[u8]| {
            Vec::from_iter(bytes.chunks(FRAME_BYTES).map(|frame| zstd.compress(frame)))
        };
        let ([one, other], half) = (&mut self.compressors, BATCH_FRAMES / 2 * FRAME_BYTES);
        let (first, second) = match self.unframed.split_at_checked(half) {
            Some((first, second)) => {
                runtime::join_at_low_priority(|| compress(one, first), || compress(other, second))
            }
            None => (compress(one, &self.unframed), Vec::new()),
        };
        self.unframed.clear();
        for compressed in first.into_iter().chain(second) {
            let frame = self.put(&compressed.map_err(Error::unavailable)?);
            let (bytes, checksum) = (frame.len() as u32, crc32fast::hash(frame));
            if let Some(file) = self.index.files.last_mut() {
                file.frame_bytes.push(bytes);
                file.frame_checksums.push(checksum);
            }
        }
        Ok(())
    }

    fn end_file(&mut self) -> Result<()> {
        self.end_frames()?;
        if let Some(file) = self.index.files.last_mut() {
            file.runs = block_set::to_runs(self.blocks.drain(..));
        }
        Ok(())
    }

    /// Returns the bytes as they are stored.
    fn put(&mut self, bytes: &[u8]) -> &[u8] {
        let start = self.output.len();
        buffers::append(&mut self.output, bytes);
        if let Some(cipher) = &self.cipher {
            cipher.encrypt(&place(&self.name, self.size), &mut self.output, start);
        }
        let stored = &self.output[start..];
        self.checksum.update(stored);
        self.size += stored.len() as u64;
        stored
    }
}

/// A pack whose index has been read.
pub struct Pack {
    pub entry: ManifestFile,
    cipher: Option<Arc<Cipher>>,
    /// By name, the blocks that it has of each file, and the number of their first frame.
    files: BTreeMap<String, (BlockSet, usize)>,
    pub frames: Vec<Frame>,
}

pub struct Frame {
    pub bytes: Range<u64>,
    checksum: u32,
    blocks: usize,
}

impl Pack {
    pub fn index_range(entry: &ManifestFile) -> Range<u64> {
        entry.size.saturating_sub(entry.index_bytes)..entry.size
    }

    pub fn open(entry: ManifestFile, index: &[u8], cipher: Option<Arc<Cipher>>) -> Result<Self> {
        let mut pack = Self {
            entry,
            cipher,
            files: BTreeMap::new(),
            frames: Vec::new(),
        };
        if xxh3_64(index) != pack.entry.index_checksum {
            return Err(pack.damaged("fails the checksum of its index"));
        }
        let offset = Self::index_range(&pack.entry).start;
        let index = pack.decrypted(offset, index, |plain| PackIndex::decode(plain).ok());
        match index.and_then(|index| pack.take_in(index)) {
            Some(end) if end == offset => Ok(pack),
            _ => Err(pack.damaged("has an impossible index")),
        }
    }

    /// Returns where the last frame ends.
    fn take_in(&mut self, index: PackIndex) -> Option<u64> {
        let (mut offset, mut room) = (0, MAX_PACK_BLOCKS);
        for file in index.files {
            let count = block_set::count(&file.runs);
            room = room.checked_sub(count)?;
            let frames = count.div_ceil(FRAME_BLOCKS as u64) as usize;
            if file.frame_bytes.len() != frames || file.frame_checksums.len() != frames {
                return None;
            }
            let located = (block_set::from_runs(&file.runs)?, self.frames.len());
            if self.files.insert(file.name, located).is_some() {
                return None;
            }
            let lengths = file.frame_bytes.into_iter().map(u64::from);
            for (number, (length, checksum)) in lengths.zip(file.frame_checksums).enumerate() {
                self.frames.push(Frame {
                    bytes: offset..offset + length,
                    checksum,
                    blocks: FRAME_BLOCKS.min(count as usize - number * FRAME_BLOCKS),
                });
                offset += length;
            }
        }
        Some(offset)
    }

    pub fn files(&self) -> impl Iterator<Item = (&String, &BlockSet)> {
        self.files.iter().map(|(name, (blocks, _))| (name, blocks))
    }

    pub fn blocks(&self, file: &str) -> Option<&BlockSet> {
        self.files.get(file).map(|(blocks, _)| blocks)
    }

    /// The number of the frame that has a block, and the block's place in it.
    pub fn locate(&self, file: &str, index: u64) -> Option<(usize, usize)> {
        let (blocks, first_frame) = self.files.get(file)?;
        let before = blocks
            .contains(index)
            .then(|| blocks.rank(index) as usize - 1)?;
        Some((first_frame + before / FRAME_BLOCKS, before % FRAME_BLOCKS))
    }

    /// A frame's blocks, from its stored bytes.
    pub fn decode(&self, frame: &Frame, stored: &[u8], zstd: &mut Decompressor) -> Result<Vec<u8>> {
        let size = frame.blocks * BLOCK_BYTES;
        let decompress = |plain: &[u8]| zstd.decompress(plain, size).ok();
        let decoded = (crc32fast::hash(stored) == frame.checksum)
            .then(|| self.decrypted(frame.bytes.start, stored, decompress));
        (decoded.flatten().filter(|blocks| blocks.len() == size))
            .ok_or_else(|| self.damaged(&format!("fails its check at byte {}", frame.bytes.start)))
    }

    fn decrypted<T>(
        &self,
        offset: u64,
        stored: &[u8],
        read: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Option<T> {
        match &self.cipher {
            Some(cipher) => read(&cipher.decrypt(&place(&self.entry.name, offset), stored)?),
            None => read(stored),
        }
    }

    fn damaged(&self, what: &str) -> Error {
        Error::damaged(format!("the snapshot file {} {what}", self.entry.name))
    }
}
