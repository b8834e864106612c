//! Appends a guest's blocks to a WAL, and enters them in its index, as SQLite would.
//!
//! The index's layout is in <https://sqlite.org/walformat.html>. Its numbers are in this machine's
//! byte order. Only the holder of the write lock changes the parts that are written here.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::block::BLOCK_BYTES;
use crate::error::{Result, VfsError};
use crate::format::{FRAME_HEADER_BYTES, WAL_HEADER_BYTES, WalHeader, lock_page, wal_checksum};
use crate::traits::{File, Region};
use crate::writer::database::Database;
use crate::writer::journal_file::JournalFile;
use crate::writer::locks::{Held, Locks};
use crate::writer::sealing::WriterVfs;

pub const REGION_BYTES: usize = 32_768;
/// The first region starts with two copies of the header, and the checkpoint's marks.
const HEADER_BYTES: usize = 48;
const PREAMBLE_BYTES: usize = 136;
/// Each region has an array of page numbers, and then a hash table of places in that array.
const HASH_TABLE_AT: usize = 16_384;
const HASH_SLOTS: usize = 8192;
const HASH_FACTOR: usize = 383;

const CHANGE_COUNT_AT: usize = 8;
const IS_READY_AT: usize = 12;
const IS_BIG_ENDIAN_AT: usize = 13;
const PAGE_SIZE_AT: usize = 14;
const FRAME_COUNT_AT: usize = 16;
const PAGE_COUNT_AT: usize = 20;
const FRAME_CHECKSUM_AT: usize = 24;
const SALT_AT: usize = 32;
const CHECKSUM_AT: usize = 40;

struct IndexHeader([u8; HEADER_BYTES]);

/// The frames of one transaction.
pub struct Frames {
    file: JournalFile,
    wal: WalHeader,
    index: IndexHeader,
    /// The page of each frame so far.
    pages: Vec<u32>,
}

/// `None` until SQLite has built the index.
pub fn frame_count(first: &Region) -> Option<u32> {
    IndexHeader::read(first).map(|header| header.number(FRAME_COUNT_AT))
}

impl Frames {
    pub fn start(vfs: &Arc<WriterVfs>, database: &Arc<Database>, page_bytes: u32) -> Result<Self> {
        let index = (database.locks.lock().first_region()).and_then(IndexHeader::read);
        let mut index = index.ok_or(VfsError::Busy)?;
        let mut file = JournalFile::new(vfs.clone(), database.clone(), &database.wal);
        let salt = [SALT_AT, SALT_AT + 4].map(|at| u32::from_be(index.number(at)));
        let is_empty = index.number(FRAME_COUNT_AT) == 0;
        let mut wal = WalHeader::new(page_bytes, salt, index.0[IS_BIG_ENDIAN_AT] != 0);
        if is_empty {
            file.write(&wal.to_bytes(), 0)?;
            // A size of 65,536 is kept as 1.
            let size = (page_bytes & 0xff00 | page_bytes >> 16) as u16;
            index.0[PAGE_SIZE_AT..][..2].copy_from_slice(&size.to_ne_bytes());
        } else {
            wal.checksum = [FRAME_CHECKSUM_AT, FRAME_CHECKSUM_AT + 4].map(|at| index.number(at));
        }
        Ok(Self {
            file,
            wal,
            index,
            pages: Vec::new(),
        })
    }

    /// A page that is larger than a block must come whole.
    pub fn write(&mut self, blocks: &[u64], bytes: &[u8], size: u64, is_last: bool) -> Result<()> {
        let page_bytes = self.wal.page_bytes as usize;
        let page_count = (size / page_bytes as u64) as u32;
        let numbered = bytes
            .chunks_exact(page_bytes)
            .enumerate()
            .map(|(at, page)| {
                let (block, within) =
                    (at * page_bytes / BLOCK_BYTES, at * page_bytes % BLOCK_BYTES);
                let offset = blocks[block] * BLOCK_BYTES as u64 + within as u64;
                ((offset / page_bytes as u64) as u32 + 1, page)
            });
        let unused = lock_page(self.wal.page_bytes);
        let used = numbered.filter(|(number, _)| *number <= page_count && *number != unused);
        let mut pages = used.peekable();
        while let Some((number, page)) = pages.next() {
            let commit = (is_last && pages.peek().is_none()).then_some(page_count);
            let before = u64::from(self.index.number(FRAME_COUNT_AT)) + self.pages.len() as u64;
            let at = WAL_HEADER_BYTES + before * (FRAME_HEADER_BYTES + page_bytes) as u64;
            let header = self.wal.next_frame(number, commit, page);
            self.file.write(&header, at)?;
            self.file.write(page, at + FRAME_HEADER_BYTES as u64)?;
            self.pages.push(number);
        }
        self.index.set(PAGE_COUNT_AT, page_count);
        Ok(())
    }

    /// Shows the frames to this process's connections.
    pub fn publish(mut self, locks: &mut Locks, held: &mut Held) {
        if self.pages.is_empty() {
            return;
        }
        let mut region = |number| {
            let region = locks.map(held, number, REGION_BYTES, true);
            region.expect("a region that may be made is there")
        };
        let earlier = self.index.number(FRAME_COUNT_AT) as usize;
        for (frame, page) in (earlier..).zip(&self.pages) {
            // The preamble takes the room of the first page numbers.
            let place = PREAMBLE_BYTES + frame * 4;
            let (number, at) = (place / HASH_TABLE_AT, place % HASH_TABLE_AT);
            let start = if number == 0 { PREAMBLE_BYTES } else { 0 };
            enter(&region(number), start, (at - start) / 4, *page);
        }
        let index = &mut self.index;
        let changes = index.number(CHANGE_COUNT_AT);
        index.set(CHANGE_COUNT_AT, changes.wrapping_add(1));
        index.set(FRAME_COUNT_AT, (earlier + self.pages.len()) as u32);
        index.set_pair(FRAME_CHECKSUM_AT, self.wal.checksum);
        let is_big_endian = cfg!(target_endian = "big");
        let checksum = wal_checksum([0, 0], &index.0[..CHECKSUM_AT], is_big_endian);
        index.set_pair(CHECKSUM_AT, checksum);
        // A reader takes the first copy first, and starts over if the two differ.
        let first = region(0);
        for copy in [HEADER_BYTES, 0] {
            for (word, bytes) in first[copy / 8..].iter().zip(index.0.as_chunks().0) {
                word.store(u64::from_ne_bytes(*bytes), SeqCst);
            }
        }
    }
}

/// Enters `page` after the `count` pages of the array that begins at `start`.
fn enter(region: &Region, start: usize, count: usize, page: u32) {
    let slot_at = |slot: usize| HASH_TABLE_AT + slot % HASH_SLOTS * 2;
    let entry = |slot| usize::from(u16::from_ne_bytes(get(region, slot_at(slot))));
    let at = start + count * 4;
    // What lies beyond is left from an older WAL, or from a transaction that was rolled back.
    if count == 0 || get(region, at) != [0; 4] {
        for slot in (0..HASH_SLOTS).filter(|slot| entry(*slot) > count) {
            put(region, slot_at(slot), [0; 2]);
        }
        for stale in (at..HASH_TABLE_AT).step_by(4) {
            put(region, stale, [0; 4]);
        }
    }
    put(region, at, page.to_ne_bytes());
    let mut slot = page as usize * HASH_FACTOR;
    while entry(slot) != 0 {
        slot += 1;
    }
    put(region, slot_at(slot), (count as u16 + 1).to_ne_bytes());
}

fn get<const N: usize>(region: &Region, at: usize) -> [u8; N] {
    let word = region[at / 8].load(SeqCst).to_ne_bytes();
    std::array::from_fn(|index| word[at % 8 + index])
}

fn put<const N: usize>(region: &Region, at: usize, bytes: [u8; N]) {
    let mut word = region[at / 8].load(SeqCst).to_ne_bytes();
    word[at % 8..][..N].copy_from_slice(&bytes);
    region[at / 8].store(u64::from_ne_bytes(word), SeqCst);
}

impl IndexHeader {
    fn read(first: &Region) -> Option<Self> {
        let copy = |start| std::array::from_fn(|at| get::<1>(first, start + at)[0]);
        let header: [u8; HEADER_BYTES] = copy(0);
        (header == copy(HEADER_BYTES) && header[IS_READY_AT] != 0).then_some(Self(header))
    }

    fn number(&self, at: usize) -> u32 {
        u32::from_ne_bytes(self.0.as_chunks().0[at / 4])
    }

    fn set(&mut self, at: usize, number: u32) {
        self.0.as_chunks_mut().0[at / 4] = number.to_ne_bytes();
    }

    fn set_pair(&mut self, at: usize, [first, second]: [u32; 2]) {
        self.set(at, first);
        self.set(at + 4, second);
    }
}
