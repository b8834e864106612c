//! The layouts of SQLite's own files: the database header, the rollback journal and the WAL.
//!
//! They follow <https://sqlite.org/fileformat2.html>. All numbers in them are big-endian.

use std::ops::Range;

pub const DATABASE_HEADER_BYTES: usize = 100;
pub const DATABASE_MAGIC: &[u8] = b"SQLite format 3\0";
/// The header's write and read versions, which are 1 with a rollback journal and 2 in WAL mode.
pub const FORMAT_VERSIONS: Range<usize> = 18..20;
/// The header's change counter and what follows it. SQLite reads these to validate its cache.
pub const CHANGE_COUNTERS: Range<u64> = 24..40;

pub const JOURNAL_MAGIC: [u8; 8] = [0xd9, 0xd5, 0x05, 0xf9, 0x20, 0xa1, 0x63, 0xd7];
pub const JOURNAL_HEADER_BYTES: u64 = 28;
/// The sector size that this VFS declares. A journal's header fills one sector.
pub const SECTOR_BYTES: u32 = 512;
/// A journal that names a super-journal ends with the name's length, its checksum and the magic.
pub const JOURNAL_TRAILER_BYTES: u64 = 16;
/// SQLite's locks lie here, so the page is never used, and its number marks a super-journal's name.
const LOCK_BYTE: u32 = 1 << 30;

pub const WAL_HEADER_BYTES: u64 = 32;
pub const FRAME_HEADER_BYTES: usize = 24;
/// Its lowest bit is set if the checksums read the file as big-endian words.
const WAL_MAGIC: u32 = 0x377f_0682;

const WAL_VERSION: u32 = 3_007_000;

/// `None` for a database that is empty or encrypted.
pub fn page_bytes(header: &[u8]) -> Option<u32> {
    // A size of 65,536 is kept as 1.
    let bytes = u32::from(header[16]) << 8 | u32::from(header[17]) << 16;
    (header.starts_with(DATABASE_MAGIC) && is_page_size(bytes)).then_some(bytes)
}

pub fn is_in_wal_mode(header: &[u8]) -> bool {
    page_bytes(header).is_some() && header[FORMAT_VERSIONS] == [2, 2]
}

/// Makes `header` follow `old` as a commit with a rollback journal would.
pub fn count_change(header: &mut [u8], old: &[u8]) {
    let count = word(old, CHANGE_COUNTERS.start as usize).wrapping_add(1);
    // The second says for which count the database's size in the header is valid.
    for at in [CHANGE_COUNTERS.start as usize, 92] {
        header[at..at + 4].copy_from_slice(&count.to_be_bytes());
    }
}

pub struct JournalHeader {
    pub nonce: u32,
    /// The size of the database before the transaction.
    pub old_pages: u32,
    pub sector_bytes: u32,
    pub page_bytes: u32,
}

impl JournalHeader {
    pub fn new(old_pages: u32, page_bytes: u32) -> Self {
        Self {
            nonce: 0,
            old_pages,
            sector_bytes: SECTOR_BYTES,
            page_bytes,
        }
    }

    /// The start of a journal whose entries go on to its end.
    pub fn to_sector(&self) -> Vec<u8> {
        let (old_pages, sector_bytes) = (self.old_pages, self.sector_bytes);
        let fields = [
            u32::MAX,
            self.nonce,
            old_pages,
            sector_bytes,
            self.page_bytes,
        ];
        let mut sector = [&JOURNAL_MAGIC, fields.map(u32::to_be_bytes).as_flattened()].concat();
        sector.resize(sector_bytes as usize, 0);
        sector
    }

    /// `None` for the page that is never used.
    pub fn entry(&self, number: u32, page: &[u8]) -> Option<Vec<u8>> {
        let checksum = self.checksum(page).to_be_bytes();
        let entry = [&number.to_be_bytes(), page, &checksum].concat();
        (number != lock_page(self.page_bytes)).then_some(entry)
    }

    fn checksum(&self, page: &[u8]) -> u32 {
        let samples = page.iter().rev().skip(199).step_by(200);
        samples.fold(self.nonce, |sum, byte| sum.wrapping_add((*byte).into()))
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let header = Self {
            nonce: word(bytes, 12),
            old_pages: word(bytes, 16),
            sector_bytes: word(bytes, 20),
            page_bytes: word(bytes, 24),
        };
        (bytes.starts_with(&JOURNAL_MAGIC) && is_page_size(header.page_bytes)).then_some(header)
    }

    /// The page number and the offset of the page in one entry, unless the journal ends before it.
    pub fn parse_entry(&self, entry: &[u8]) -> Option<(u32, u64)> {
        let (number, page) = (word(entry, 0), &entry[4..entry.len() - 4]);
        let checksum = self.checksum(page);
        let is_page = number != 0 && number != lock_page(self.page_bytes);
        (is_page && checksum == word(entry, entry.len() - 4)).then_some((number, 4))
    }

    /// An entry is a page between its number and its checksum.
    pub fn entry_bytes(&self) -> u64 {
        u64::from(self.page_bytes) + 8
    }
}

/// A journal without pages that says the database was empty. Rolling it back empties the database.
pub fn journal_of_empty_database() -> Vec<u8> {
    JournalHeader::new(0, 4096).to_sector()
}

/// Whether a write to a journal is the page number that precedes a super-journal's name.
pub fn is_super_journal_mark(bytes: &[u8]) -> bool {
    let number = bytes.try_into().map(u32::from_be_bytes);
    number.is_ok_and(|number| (9..=16).any(|shift| number == lock_page(1 << shift)))
}

/// The length of the super-journal's name that comes before `trailer`.
pub fn super_journal_name_bytes(trailer: &[u8]) -> Option<u64> {
    trailer
        .ends_with(&JOURNAL_MAGIC)
        .then(|| word(trailer, 0).into())
}

/// SQLite adds the name up as C chars, which are signed on some machines.
pub fn is_sound_super_journal_name(name: &[u8], trailer: &[u8]) -> bool {
    let sum = |widen: fn(u8) -> u32| name.iter().copied().map(widen).fold(0, u32::wrapping_add);
    [sum(u32::from), sum(|byte| byte as i8 as u32)].contains(&word(trailer, 4))
}

pub struct WalHeader {
    pub page_bytes: u32,
    /// The first frame's checksum continues from this one.
    pub checksum: [u32; 2],
    salt: [u32; 2],
    is_big_endian: bool,
}

impl WalHeader {
    pub fn new(page_bytes: u32, salt: [u32; 2], is_big_endian: bool) -> Self {
        let mut header = Self {
            page_bytes,
            checksum: [0, 0],
            salt,
            is_big_endian,
        };
        header.checksum = wal_checksum([0, 0], &header.to_bytes()[..24], is_big_endian);
        header
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let magic = WAL_MAGIC | u32::from(self.is_big_endian);
        let start = [[magic, WAL_VERSION], [self.page_bytes, 0]];
        to_bytes(&[start[0], start[1], self.salt, self.checksum])
    }

    /// The header of the frame that follows [`Self::checksum`], which moves on past it. `commit` is
    /// the database's size in pages, if the frame ends a commit.
    pub fn next_frame(&mut self, number: u32, commit: Option<u32>, page: &[u8]) -> Vec<u8> {
        let start = [number, commit.unwrap_or(0)];
        let sum = wal_checksum(self.checksum, &to_bytes(&[start]), self.is_big_endian);
        self.checksum = wal_checksum(sum, page, self.is_big_endian);
        to_bytes(&[start, self.salt, self.checksum])
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (magic, page_bytes) = (word(bytes, 0), word(bytes, 8));
        (magic & !1 == WAL_MAGIC && is_page_size(page_bytes)).then(|| Self {
            page_bytes,
            checksum: two_words(bytes, 24),
            salt: two_words(bytes, 16),
            is_big_endian: magic & 1 == 1,
        })
    }

    /// The running checksum after `frame`, unless that frame is damaged or left from an older WAL.
    pub fn check_frame(&self, checksum: [u32; 2], frame: &[u8]) -> Option<[u32; 2]> {
        let checksum = wal_checksum(checksum, &frame[..8], self.is_big_endian);
        let checksum = wal_checksum(checksum, &frame[FRAME_HEADER_BYTES..], self.is_big_endian);
        let is_ours = frame_page(frame) != 0 && two_words(frame, 8) == self.salt;
        (is_ours && two_words(frame, 16) == checksum).then_some(checksum)
    }
}

pub fn wal_checksum([mut first, mut second]: [u32; 2], bytes: &[u8], big_endian: bool) -> [u32; 2] {
    let in_order = |word: u32| match big_endian {
        true => word,
        false => word.swap_bytes(),
    };
    for pair in bytes.chunks_exact(8) {
        let [left, right] = two_words(pair, 0).map(in_order);
        first = first.wrapping_add(left).wrapping_add(second);
        second = second.wrapping_add(right).wrapping_add(first);
    }
    [first, second]
}

fn to_bytes(pairs: &[[u32; 2]]) -> Vec<u8> {
    let words = pairs.as_flattened().iter();
    words.flat_map(|word| word.to_be_bytes()).collect()
}

/// The number of the page that follows a frame's header.
pub fn frame_page(header: &[u8]) -> u32 {
    word(header, 0)
}

/// The size of the database in pages, if the frame with this header ends a commit.
pub fn pages_after_commit(header: &[u8]) -> Option<u32> {
    Some(word(header, 4)).filter(|pages| *pages > 0)
}

pub fn lock_page(page_bytes: u32) -> u32 {
    LOCK_BYTE / page_bytes + 1
}

fn two_words(bytes: &[u8], at: usize) -> [u32; 2] {
    [word(bytes, at), word(bytes, at + 4)]
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn is_page_size(bytes: u32) -> bool {
    bytes.is_power_of_two() && (512..=65536).contains(&bytes)
}
