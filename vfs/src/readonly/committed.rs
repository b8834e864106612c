//! A database as of its last whole commit, at any record boundary.
//!
//! A reader may not write, so it cannot roll back a hot journal or checkpoint a WAL. Instead it
//! reads those files by SQLite's rules (<https://sqlite.org/fileformat2.html>), and takes from them
//! the pages that recovery would.

use std::ops::Range;
use std::sync::Arc;

use super::View;
use crate::block::{BLOCK_BYTES, Block, available};
use crate::{Result, names};

pub(crate) const JOURNAL_MAGIC: [u8; 8] = [0xd9, 0xd5, 0x05, 0xf9, 0x20, 0xa1, 0x63, 0xd7];
const WAL_MAGIC: u32 = 0x377f_0682;
const WAL_HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: u64 = 24;
const MAX_SUPER_NAME_BYTES: u64 = 4096;
/// SQLite's locks lie here, so the page is never used, and its number marks a super-journal's name.
const LOCK_BYTE: u64 = 1 << 30;

pub struct Committed {
    view: Arc<dyn View>,
    name: String,
    size: u64,
    index: Option<PageIndex>,
}

/// Pages that come from a journal or a WAL. Within one generation it only grows, so a later view
/// reads on from where an earlier one stopped.
#[derive(Clone)]
pub(super) struct PageIndex {
    file: String,
    generation: u64,
    page_bytes: u64,
    /// By page number, the offset in `file`.
    offsets: imbl::HashMap<u32, u64>,
    /// The database's size in pages, unless the WAL has no commit yet.
    pages: Option<u32>,
    scanned_to: u64,
    wal_checksum: [u32; 2],
}

impl Committed {
    pub fn new(view: Arc<dyn View>, name: &str) -> Result<Self> {
        Self::resuming(view, name, None)
    }

    /// `earlier` must come from a view that is not newer than this one.
    pub(super) fn resuming(
        view: Arc<dyn View>,
        name: &str,
        earlier: Option<PageIndex>,
    ) -> Result<Self> {
        let index = match read_journal(&*view, names::journal(name), earlier.as_ref())? {
            Some(index) => Some(index),
            None => read_wal(&*view, names::wal(name), earlier.as_ref())?,
        };
        let indexed = index
            .as_ref()
            .and_then(|index| Some(u64::from(index.pages?) * index.page_bytes));
        Ok(Self {
            size: indexed.unwrap_or_else(|| view.stat(name).map_or(0, |stat| stat.size)),
            view,
            name: name.into(),
            index,
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn index(&self) -> Option<PageIndex> {
        self.index.clone()
    }

    /// As [`File::block_of`](crate::File::block_of). A journal's or a WAL's pages are not aligned.
    pub(super) fn block_of(&self, page: Range<u64>) -> Result<Option<Block>> {
        let is_elsewhere = |index: &PageIndex| {
            index.page_bytes != page.end - page.start || index.find(page.start).is_some()
        };
        match page.end > self.size || self.index.as_ref().is_some_and(is_elsewhere) {
            true => Ok(None),
            false => self.view.block(&self.name, page.start / BLOCK_BYTES as u64),
        }
    }

    /// Returns how many bytes lay inside the database.
    pub fn read(&self, buffer: &mut [u8], mut offset: u64) -> Result<usize> {
        let count = available(self.size, offset, buffer.len());
        let mut rest = &mut buffer[..count];
        let Some(index) = &self.index else {
            return self.view.read_at(&self.name, rest, offset).map(|()| count);
        };
        while !rest.is_empty() {
            let in_page = offset % index.page_bytes;
            let (piece, later) =
                rest.split_at_mut(available(index.page_bytes, in_page, rest.len()));
            match index.find(offset) {
                Some(start) => self.view.read_at(&index.file, piece, start + in_page)?,
                None => self.view.read_at(&self.name, piece, offset)?,
            }
            offset += piece.len() as u64;
            rest = later;
        }
        Ok(count)
    }
}

impl PageIndex {
    /// Where in `file` the page starts that has this offset of the database.
    fn find(&self, offset: u64) -> Option<&u64> {
        self.offsets.get(&((offset / self.page_bytes + 1) as u32))
    }

    fn resume(earlier: Option<&Self>, fresh: Self) -> Self {
        let is_same =
            |earlier: &&Self| earlier.generation == fresh.generation && earlier.file == fresh.file;
        earlier.filter(is_same).cloned().unwrap_or(fresh)
    }
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn fetch(view: &dyn View, file: &str, offset: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    view.read_at(file, &mut bytes, offset)?;
    Ok(bytes)
}

fn is_page_size(bytes: u32) -> bool {
    bytes.is_power_of_two() && (512..=65536).contains(&bytes)
}

/// The old pages in a hot journal. We declare safe appends, so it has one header and no page count.
fn read_journal(
    view: &dyn View,
    file: String,
    earlier: Option<&PageIndex>,
) -> Result<Option<PageIndex>> {
    let Some(stat) = view.stat(&file) else {
        return Ok(None);
    };
    let header = fetch(view, &file, 0, 28)?;
    let (nonce, sector_bytes, page_bytes) =
        (word(&header, 12), word(&header, 20), word(&header, 24));
    if !header.starts_with(&JOURNAL_MAGIC)
        || !is_page_size(page_bytes)
        || super_journal(view, &file, stat.size)?
            .is_some_and(|name| view.stat(names::leaf(&name)).is_none())
    {
        return Ok(None);
    }
    let fresh = PageIndex {
        file,
        generation: stat.generation,
        page_bytes: page_bytes.into(),
        offsets: imbl::HashMap::new(),
        pages: Some(word(&header, 16)),
        scanned_to: sector_bytes.into(),
        wal_checksum: [0; 2],
    };
    let mut index = PageIndex::resume(earlier, fresh);
    let entry_bytes = index.page_bytes + 8;
    while index.scanned_to + entry_bytes <= stat.size {
        let entry = fetch(view, &index.file, index.scanned_to, entry_bytes)?;
        let (number, page) = (word(&entry, 0), &entry[4..entry.len() - 4]);
        let samples = page.iter().rev().skip(199).step_by(200);
        let checksum = samples.fold(nonce, |sum, byte| sum.wrapping_add((*byte).into()));
        let is_page = number != 0 && u64::from(number) != LOCK_BYTE / index.page_bytes + 1;
        if !is_page || checksum != word(&entry, entry.len() - 4) {
            break;
        }
        index.offsets.insert(number, index.scanned_to + 4);
        index.scanned_to += entry_bytes;
    }
    Ok(Some(index))
}

/// The super-journal that a journal names at its end. Once that is gone, the journal is dead.
fn super_journal(view: &dyn View, journal: &str, size: u64) -> Result<Option<String>> {
    let Some(trailer_at) = size.checked_sub(16) else {
        return Ok(None);
    };
    let trailer = fetch(view, journal, trailer_at, 16)?;
    let length = u64::from(word(&trailer, 0));
    if !trailer.ends_with(&JOURNAL_MAGIC) || length > trailer_at.min(MAX_SUPER_NAME_BYTES) {
        return Ok(None);
    }
    let name = fetch(view, journal, trailer_at - length, length)?;
    // SQLite adds the name up as C chars, which are signed on some machines.
    let sum = |widen: fn(u8) -> u32| {
        name.iter()
            .fold(0, |sum: u32, byte| sum.wrapping_add(widen(*byte)))
    };
    let is_sound = [sum(u32::from), sum(|byte| byte as i8 as u32)].contains(&word(&trailer, 4));
    let name = String::from_utf8(name).unwrap_or_default();
    Ok((is_sound && names::role(&name).0 == names::Role::SuperJournal).then_some(name))
}

/// The pages in a WAL, up to its last commit frame whose checksums hold.
fn read_wal(
    view: &dyn View,
    file: String,
    earlier: Option<&PageIndex>,
) -> Result<Option<PageIndex>> {
    let Some(stat) = view.stat(&file) else {
        return Ok(None);
    };
    let header = fetch(view, &file, 0, WAL_HEADER_BYTES)?;
    let (magic, page_bytes, salt) = (word(&header, 0), word(&header, 8), &header[16..24]);
    if magic & !1 != WAL_MAGIC || !is_page_size(page_bytes) {
        return Ok(None);
    }
    let fresh = PageIndex {
        file,
        generation: stat.generation,
        page_bytes: page_bytes.into(),
        offsets: imbl::HashMap::new(),
        pages: None,
        scanned_to: WAL_HEADER_BYTES,
        wal_checksum: [word(&header, 24), word(&header, 28)],
    };
    let mut index = PageIndex::resume(earlier, fresh);
    let frame_bytes = FRAME_HEADER_BYTES + index.page_bytes;
    let (mut at, mut checksum, mut uncommitted) =
        (index.scanned_to, index.wal_checksum, Vec::new());
    while at + frame_bytes <= stat.size {
        let frame = fetch(view, &index.file, at, frame_bytes)?;
        let (number, pages_after_commit) = (word(&frame, 0), word(&frame, 4));
        checksum = wal_checksum(
            wal_checksum(checksum, &frame[..8], magic),
            &frame[24..],
            magic,
        );
        if number == 0 || &frame[8..16] != salt || checksum != [word(&frame, 16), word(&frame, 20)]
        {
            break;
        }
        uncommitted.push((number, at + FRAME_HEADER_BYTES));
        at += frame_bytes;
        if pages_after_commit > 0 {
            index.offsets.extend(uncommitted.drain(..));
            (index.pages, index.scanned_to, index.wal_checksum) =
                (Some(pages_after_commit), at, checksum);
        }
    }
    Ok(Some(index))
}

fn wal_checksum([mut first, mut second]: [u32; 2], bytes: &[u8], magic: u32) -> [u32; 2] {
    let in_order = |big_endian: u32| {
        if magic & 1 == 1 {
            big_endian
        } else {
            big_endian.swap_bytes()
        }
    };
    for pair in bytes.chunks_exact(8) {
        first = first
            .wrapping_add(in_order(word(pair, 0)))
            .wrapping_add(second);
        second = second
            .wrapping_add(in_order(word(pair, 4)))
            .wrapping_add(first);
    }
    [first, second]
}
