//! Reads blocks straight from one of RocksDB's table files, in format 6.
//!
//! A block is larger than RocksDB's data blocks, so each gets one to itself, and all have the same
//! size. The file's index then gives every block's offset, and a read is one `pread` and a
//! checksum. Whatever is unexpected or damaged is answered with `None`, and left to RocksDB.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use pagewake_vfs::{BLOCK_BYTES, Block};
use prost::encoding::decode_varint;
use xxhash_rust::xxh3::xxh3_64;

const FOOTER_BYTES: usize = 53;
/// The checksum's type, XXH3, and a magic number.
const FOOTER_START: [u8; 5] = [4, 0x3e, 0, 0x7a, 0];
/// The format's version, and the magic number of a block-based table.
const FOOTER_END: [u8; 12] = [6, 0, 0, 0, 0xf7, 0xcf, 0xf4, 0x85, 0xb7, 0x41, 0xe2, 0x88];
/// After each data, index or meta block: its compression and its checksum.
const TRAILER_BYTES: usize = 5;
/// Far above the index of any table that RocksDB is set to write.
const MAX_INDEX_BYTES: u64 = 16 << 20;
const INDEX: &[u8] = b"rocksdb.index";
const RANGE_DELETIONS: &[u8] = b"rocksdb.range_del";

/// Varints: no shared prefix, 16 bytes of key, and a block.
const ENTRY_START: [u8; 4] = [0, 16, 0x80, 0x20];
/// After our key come the entry's type and seven bytes of sequence number.
const TYPE_VALUE: u8 = 1;
const SEQUENCE_BYTES: usize = 7;
/// With one restart point, the count of those, and the trailer.
const ENTRY_BYTES: usize = ENTRY_START.len() + 16 + BLOCK_BYTES + 8 + TRAILER_BYTES;
/// The buffer of one read stays in the processor's cache.
const ENTRIES_PER_READ: usize = 24;

pub struct Table {
    file: File,
    /// Mixed into each checksum, with the offset.
    salt: u32,
    runs: Vec<Run>,
}

/// Consecutive blocks in consecutive entries.
struct Run {
    blocks: Range<u64>,
    first_entry: u64,
}

impl Table {
    /// `None` too if the table deletes anything, since that hides blocks of older tables.
    pub fn open(path: &Path) -> Option<Self> {
        let (file, mut footer) = (File::open(path).ok()?, [0; FOOTER_BYTES]);
        let footer_at = (file.metadata().ok()?.len()).checked_sub(FOOTER_BYTES as u64)?;
        file.read_exact_at(&mut footer, footer_at).ok()?;
        let fields = footer.strip_prefix(&FOOTER_START)?;
        let [_, salt, meta_bytes, ..] = *fields.strip_suffix(&FOOTER_END)?.as_chunks().0 else {
            return None;
        };
        let mut table = Self {
            file,
            salt: u32::from_le_bytes(salt),
            runs: Vec::new(),
        };
        let meta_bytes = u64::from(u32::from_le_bytes(meta_bytes));
        let meta_at = footer_at.checked_sub(meta_bytes + TRAILER_BYTES as u64)?;
        let index = find_index(&table.read_entries(meta_at, meta_bytes)?)?;
        table.runs = parse_index(&table.read_entries(index.0, index.1)?)?;
        Some(table)
    }

    /// The entry that holds the newest version of a block, if the table has any.
    pub fn entry_of(&self, index: u64) -> Option<u64> {
        let run = (self.runs).get(self.runs.partition_point(|run| run.blocks.end <= index))?;
        Some(run.first_entry + index.checked_sub(run.blocks.start)?)
    }

    pub fn read_one(&self, index: u64, entry: u64) -> Option<Block> {
        let (mut bytes, offset) = ([0; ENTRY_BYTES], entry * ENTRY_BYTES as u64);
        self.file.read_exact_at(&mut bytes, offset).ok()?;
        self.block_in(&bytes, offset, index)
    }

    /// Reads blocks that lie in consecutive entries.
    pub fn read_run(
        &self,
        indexes: Range<u64>,
        first_entry: u64,
        blocks: &mut impl Extend<(u64, Block)>,
    ) -> Option<()> {
        let mut buffer = vec![0; indexes.clone().count().min(ENTRIES_PER_READ) * ENTRY_BYTES];
        for first in indexes.clone().step_by(ENTRIES_PER_READ) {
            let count = ENTRIES_PER_READ.min((indexes.end - first) as usize);
            let bytes = &mut buffer[..count * ENTRY_BYTES];
            let offset = |index| (first_entry + (index - indexes.start)) * ENTRY_BYTES as u64;
            self.file.read_exact_at(bytes, offset(first)).ok()?;
            for (index, entry) in (first..).zip(bytes.chunks(ENTRY_BYTES)) {
                blocks.extend([(index, self.block_in(entry, offset(index), index)?)]);
            }
        }
        Some(())
    }

    fn block_in(&self, bytes: &[u8], offset: u64, index: u64) -> Option<Block> {
        let key = (index * BLOCK_BYTES as u64).to_be_bytes();
        let entry = self.checked(bytes, offset)?.strip_prefix(&ENTRY_START)?;
        let rest = entry.strip_prefix(&key)?.strip_prefix(&[TYPE_VALUE])?;
        rest[SEQUENCE_BYTES..].first_chunk().map(Block::copy_of)
    }

    /// The bytes before the trailer, if they are uncompressed and pass their checksum.
    fn checked<'a>(&self, bytes: &'a [u8], offset: u64) -> Option<&'a [u8]> {
        let (contents, &[0, ref stored @ ..]) = bytes.split_last_chunk::<TRAILER_BYTES>()? else {
            return None;
        };
        let modifier = match self.salt {
            0 => 0,
            salt => salt ^ (offset as u32).wrapping_add((offset >> 32) as u32),
        };
        let checksum = (xxh3_64(contents) as u32).wrapping_add(modifier);
        (checksum == u32::from_le_bytes(*stored)).then_some(contents)
    }

    /// An index or meta block, without the restart points that follow its entries.
    fn read_entries(&self, offset: u64, length: u64) -> Option<Vec<u8>> {
        let length = (length <= MAX_INDEX_BYTES).then_some(length as usize)?;
        let mut bytes = vec![0; length + TRAILER_BYTES];
        self.file.read_exact_at(&mut bytes, offset).ok()?;
        let (rest, restarts) = self.checked(&bytes, offset)?.split_last_chunk()?;
        // Any other layout sets a high bit of the count, and so fails here.
        let restart_bytes = u64::from(u32::from_le_bytes(*restarts)) * 4;
        bytes.truncate((rest.len() as u64).checked_sub(restart_bytes)? as usize);
        Some(bytes)
    }
}

fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    decode_varint(bytes).ok()
}

fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    take_number(bytes)?.try_into().ok()
}

/// The offset and length of the index, from the entries of the meta block.
fn find_index(mut entries: &[u8]) -> Option<(u64, u64)> {
    let (entries, mut name, mut index) = (&mut entries, Vec::new(), None);
    while !entries.is_empty() {
        name.truncate(take_length(entries)?);
        let (name_bytes, value_bytes) = (take_length(entries)?, take_length(entries)?);
        name.extend(entries.split_off(..name_bytes)?);
        let value = &mut entries.split_off(..value_bytes)?;
        match &*name {
            INDEX => index = take_number(value).zip(take_number(value)),
            RANGE_DELETIONS => return None,
            _ => {}
        }
    }
    index
}

/// `None` unless each entry gives a block's whole key, and all have the usual size.
fn parse_index(mut entries: &[u8]) -> Option<Vec<Run>> {
    let (entries, mut key, mut runs) = (&mut entries, Vec::new(), Vec::<Run>::new());
    let mut entry = 0;
    while !entries.is_empty() {
        let (shared, own) = (take_length(entries)?, take_length(entries)?);
        key.truncate(shared);
        key.extend(entries.split_off(..own)?);
        // An entry that shares part of its key gives only the change in size.
        let expected: &[usize] = match shared {
            0 => &[entry as usize * ENTRY_BYTES, ENTRY_BYTES - TRAILER_BYTES],
            _ => &[0],
        };
        if !(expected.iter()).all(|number| take_length(entries) == Some(*number)) {
            return None;
        }
        // The keys include sequence numbers if a block has several versions, the newest first.
        let ([offset] | [offset, _], []) = key.as_chunks() else {
            return None;
        };
        let index = u64::from_be_bytes(*offset) / BLOCK_BYTES as u64;
        match runs.last_mut() {
            Some(run) if index < run.blocks.end => {}
            Some(run) if (index, entry) == run.next() => run.blocks.end += 1,
            _ => runs.push(Run {
                blocks: index..index + 1,
                first_entry: entry,
            }),
        }
        entry += 1;
    }
    Some(runs)
}

impl Run {
    /// The block and the entry that would continue it.
    fn next(&self) -> (u64, u64) {
        let length = self.blocks.end - self.blocks.start;
        (self.blocks.end, self.first_entry + length)
    }
}
