//! A database as of its last whole commit, at any record boundary.
//!
//! A reader may not write, so it cannot roll back a hot journal or checkpoint a WAL. Instead it
//! reads those files by SQLite's rules (<https://sqlite.org/fileformat2.html>), and takes from them
//! the pages that recovery would.

use std::ops::Range;
use std::sync::Arc;

use crate::block::{BLOCK_BYTES, Block, available};
use crate::error::Result;
use crate::format::{
    self, FRAME_HEADER_BYTES, JOURNAL_HEADER_BYTES, JOURNAL_TRAILER_BYTES, JournalHeader,
    WAL_HEADER_BYTES, WalHeader,
};
use crate::names;
use crate::traits::{FileStat, View};

const MAX_SUPER_NAME_BYTES: u64 = 4096;

pub struct Committed {
    view: Arc<dyn View>,
    name: String,
    size: u64,
    index: Option<PageIndex>,
}

/// Pages that come from a journal or a WAL. Within one generation it only grows, so a later view
/// reads on from where an earlier one stopped.
#[derive(Clone, Default)]
pub(super) struct PageIndex {
    file: String,
    generation: u64,
    page_bytes: u64,
    /// By page number, the offset in `file`.
    offsets: imbl::HashMap<u32, u64>,
    /// The database's size in pages, unless the WAL has no commit yet.
    pages: Option<u32>,
    /// Zero until the first page or commit has been read.
    scanned_to: u64,
    wal_checksum: Option<[u32; 2]>,
}

impl Committed {
    pub fn new(view: Arc<dyn View>, name: &str) -> Result<Self> {
        Self::resuming(view, name, None)
    }

    /// The same database in another view, without reading its WAL from the start again.
    pub fn in_view(&self, view: Arc<dyn View>) -> Result<Self> {
        let is_not_older = self.view.version() <= view.version();
        Self::resuming(view, &self.name, self.index().filter(|_| is_not_older))
    }

    pub fn view(&self) -> &Arc<dyn View> {
        &self.view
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

    /// `earlier` if it is of the same generation of `file`, and otherwise an empty index.
    fn resume(earlier: Option<&Self>, file: String, stat: FileStat, page_bytes: u32) -> Self {
        let same =
            earlier.filter(|index| index.generation == stat.generation && index.file == file);
        same.cloned().unwrap_or_else(|| Self {
            file,
            generation: stat.generation,
            page_bytes: page_bytes.into(),
            ..Self::default()
        })
    }
}

fn fetch(view: &dyn View, file: &str, offset: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    view.read_at(file, &mut bytes, offset)?;
    Ok(bytes)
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
    let Some(header) = JournalHeader::parse(&fetch(view, &file, 0, JOURNAL_HEADER_BYTES)?) else {
        return Ok(None);
    };
    if super_journal(view, &file, stat.size)?
        .is_some_and(|name| view.stat(names::leaf(&name)).is_none())
    {
        return Ok(None);
    }
    let mut index = PageIndex::resume(earlier, file, stat, header.page_bytes);
    index.pages.get_or_insert(header.old_pages);
    let mut at = index.scanned_to.max(header.sector_bytes.into());
    let entry_bytes = header.entry_bytes();
    while at + entry_bytes <= stat.size
        && let Some((number, start)) =
            header.parse_entry(&fetch(view, &index.file, at, entry_bytes)?)
    {
        index.offsets.insert(number, at + start);
        at += entry_bytes;
    }
    index.scanned_to = at;
    Ok(Some(index))
}

/// The super-journal that a journal names at its end. Once that is gone, the journal is dead.
fn super_journal(view: &dyn View, journal: &str, size: u64) -> Result<Option<String>> {
    let Some(trailer_at) = size.checked_sub(JOURNAL_TRAILER_BYTES) else {
        return Ok(None);
    };
    let trailer = fetch(view, journal, trailer_at, JOURNAL_TRAILER_BYTES)?;
    let fits = |length: &u64| *length <= trailer_at.min(MAX_SUPER_NAME_BYTES);
    let Some(length) = format::super_journal_name_bytes(&trailer).filter(fits) else {
        return Ok(None);
    };
    let name = fetch(view, journal, trailer_at - length, length)?;
    let is_sound = format::is_sound_super_journal_name(&name, &trailer);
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
    let Some(header) = WalHeader::parse(&fetch(view, &file, 0, WAL_HEADER_BYTES)?) else {
        return Ok(None);
    };
    let mut index = PageIndex::resume(earlier, file, stat, header.page_bytes);
    let frame_bytes = FRAME_HEADER_BYTES as u64 + index.page_bytes;
    let (mut at, mut uncommitted) = (index.scanned_to.max(WAL_HEADER_BYTES), Vec::new());
    let mut checksum = index.wal_checksum.unwrap_or(header.checksum);
    while at + frame_bytes <= stat.size
        && let frame = fetch(view, &index.file, at, frame_bytes)?
        && let Some(next) = header.check_frame(checksum, &frame)
    {
        uncommitted.push((format::frame_page(&frame), at + FRAME_HEADER_BYTES as u64));
        (at, checksum) = (at + frame_bytes, next);
        if let pages @ Some(_) = format::pages_after_commit(&frame) {
            index.offsets.extend(uncommitted.drain(..));
            (index.pages, index.scanned_to, index.wal_checksum) = (pages, at, Some(checksum));
        }
    }
    Ok(Some(index))
}
