//! One segment file: a header, then frames, then zeros up to a length that never changes.

use std::io;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut, Bytes};
use pagewake_proto::FORMAT_VERSION;

use super::fs::{FileId, Fs, FsFile};
use crate::buffers;
use crate::error::{LogError, Result, check_format};
use crate::ids::Slot;

const MAGIC: &[u8; 8] = b"PAGEWAKE";
pub const HEADER_BYTES: u64 = 40;
pub const FRAME_HEADER_BYTES: u64 = 20;
const FRAME_ALIGNMENT: u64 = 4;
const READ_AHEAD_BYTES: u64 = 256 << 10;
const ZERO_SCAN_BYTES: usize = 64 << 10;
const SUFFIX: &str = ".segment";
/// A segment is made under this name and renamed when whole.
pub const UNFINISHED: &str = "segment.new";

pub fn name(first: Slot) -> String {
    format!("{:020}{SUFFIX}", first.0)
}

pub fn first_slot(name: &str) -> Option<Slot> {
    name.strip_suffix(SUFFIX)?.parse().ok().map(Slot)
}

pub fn frame_bytes(payload_bytes: usize) -> u64 {
    (FRAME_HEADER_BYTES + payload_bytes as u64).next_multiple_of(FRAME_ALIGNMENT)
}

type FrameHeader = [u8; FRAME_HEADER_BYTES as usize];

pub enum Found {
    Frame(Bytes),
    /// An empty frame: the log goes on in a segment that starts with this slot.
    Continued,
    Zeros,
    Junk,
}

/// What follows the place where a frame was expected and not found.
pub enum Tail {
    /// Only the last append can be torn, so what lies before this frame is damaged.
    LaterFrame { slot: Slot, offset: u64 },
    /// The end of the segment's frames. The count reaches to the last byte that is not zero.
    End { junk_bytes: u64 },
}

/// A segment, and a place in it.
pub struct Segment {
    file: Box<dyn FsFile>,
    path: PathBuf,
    id: FileId,
    /// The offset and header of the last frame that this process wrote here.
    last_written: Option<(u64, FrameHeader)>,
    /// Mixed into frame checksums, so that no stored data can pass for a frame.
    salt: u32,
    pub first: Slot,
    pub length: u64,
    /// The slot that the frame at `offset` must have.
    pub next: Slot,
    pub offset: u64,
    /// Bytes read ahead, from `offset` on.
    buffer: Bytes,
}

impl Segment {
    pub fn create(fs: &dyn Fs, directory: &Path, first: Slot, length: u64) -> Result<Self> {
        let mut header = MAGIC.to_vec();
        header.put_u32_le(FORMAT_VERSION.into());
        header.put_u64_le(first.0);
        header.put_u64_le(length);
        header
            .put_u32_le(getrandom::u32().map_err(|cause| LogError::Io(cause.to_string().into()))?);
        header.put_u32_le(0);
        header.put_u32_le(crc32fast::hash(&header));
        let (unfinished, path) = (directory.join(UNFINISHED), directory.join(name(first)));
        let make = || -> io::Result<()> {
            let file = fs.create(&unfinished, length)?;
            file.write(&header, 0)?;
            file.sync()?;
            fs.rename(&unfinished, &path)?;
            fs.sync_directory(directory)
        };
        make().map_err(LogError::io("create", &path))?;
        Self::open(fs, directory, first, true)
    }

    /// Fails with [`LogError::Trimmed`] if there is no such file.
    pub fn open(fs: &dyn Fs, directory: &Path, first: Slot, writable: bool) -> Result<Self> {
        let path = directory.join(name(first));
        let (id, file) = (fs.identify(&path))
            .and_then(|id| Ok((id, fs.open(&path, writable)?)))
            .map_err(|cause| match cause.kind() {
                io::ErrorKind::NotFound => LogError::Trimmed { wanted: first },
                _ => LogError::io("open", &path)(cause),
            })?;
        let mut segment = Self {
            length: file.length().map_err(LogError::io("read", &path))?,
            file,
            path,
            id,
            last_written: None,
            salt: 0,
            first,
            next: first,
            offset: 0,
            buffer: Bytes::new(),
        };
        segment.read_header()?;
        Ok(segment)
    }

    fn read_header(&mut self) -> Result<()> {
        let Some(header) = self.peek(HEADER_BYTES)? else {
            return Err(self.damaged("the file is cut short"));
        };
        let Some(header) = corrected(&header).filter(|header| header.starts_with(MAGIC)) else {
            return Err(self.damaged("the segment's header fails its checksum"));
        };
        let mut fields = &header[MAGIC.len()..];
        let version = fields.get_u32_le().try_into().unwrap_or(u8::MAX);
        check_format(version, format!("the log segment {}", self.path.display()))?;
        if fields.get_u64_le() != self.first.0 {
            return Err(self.damaged("the file holds another segment than its name says"));
        }
        let length = fields.get_u64_le();
        if length != self.length {
            let found = self.length;
            return Err(self.damaged(&format!(
                "the file has {found} bytes and should have {length}"
            )));
        }
        self.salt = fields.get_u32_le();
        self.skip(HEADER_BYTES);
        Ok(())
    }

    /// Reads the next frame and moves past it, or stays and says what is there instead.
    pub fn read_frame(&mut self) -> Result<Found> {
        let found = self.parse_frame()?;
        match &found {
            Found::Frame(payload) => {
                self.skip(frame_bytes(payload.len()));
                self.next = self.next.next();
            }
            // A writer may be at work here, so look afresh next time.
            _ => self.buffer.clear(),
        }
        Ok(found)
    }

    /// Moves past every sound frame, and says what comes after them.
    pub fn skip_frames(&mut self) -> Result<Found> {
        loop {
            match self.read_frame()? {
                Found::Frame(_) => {}
                end => return Ok(end),
            }
        }
    }

    /// Moves over damage to the next frame, if there is one and its slot is not after `limit`.
    pub fn skip_damage(&mut self, limit: Slot) -> Result<bool> {
        match self.inspect_tail()? {
            Tail::LaterFrame { slot, offset } if slot <= limit => {
                (self.next, self.offset) = (slot, offset);
                self.buffer.clear();
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    /// Reads what is at this offset now, without moving.
    pub fn peek_frame(&mut self) -> Result<Found> {
        let found = self.parse_frame();
        self.buffer.clear();
        found
    }

    fn parse_frame(&mut self) -> Result<Found> {
        let Some(header) = self.peek(FRAME_HEADER_BYTES)? else {
            return Ok(Found::Junk);
        };
        let (length, checksum) = match self.parse_frame_header(&header) {
            Some((slot, length, checksum)) if slot == self.next => (length, checksum),
            _ if header.iter().all(|byte| *byte == 0) => return Ok(Found::Zeros),
            _ => return Ok(Found::Junk),
        };
        let payload = self.peek(FRAME_HEADER_BYTES + u64::from(length))?;
        Ok(match payload.map(|frame| frame.slice(header.len()..)) {
            Some(payload) if payload.is_empty() => Found::Continued,
            Some(payload) if crc32fast::hash(&payload) == checksum => Found::Frame(payload),
            _ => Found::Junk,
        })
    }

    fn parse_frame_header(&self, header: &[u8]) -> Option<(Slot, u32, u32)> {
        let (mut fields, mut checksum) = header.split_at(header.len() - 4);
        let is_sound = checksum.get_u32_le() == self.salted_checksum(fields);
        let slot = Slot(fields.get_u64_le());
        is_sound.then(|| (slot, fields.get_u32_le(), fields.get_u32_le()))
    }

    fn salted_checksum(&self, fields: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.salt);
        hasher.update(fields);
        hasher.finalize()
    }

    /// Scans the rest of the segment for later frames and for junk.
    pub fn inspect_tail(&self) -> Result<Tail> {
        let end = (self.end_of_written()? + FRAME_HEADER_BYTES).min(self.length);
        let tail = self.read(self.offset, end - self.offset)?;
        let last_junk = tail.iter().rposition(|byte| *byte != 0);
        let junk_bytes = last_junk.map_or(0, |last| last + 1);
        let max_frames = self.length / FRAME_HEADER_BYTES;
        let later_frame = (self.offset..)
            .zip(tail.windows(FRAME_HEADER_BYTES as usize).take(junk_bytes))
            .step_by(FRAME_ALIGNMENT as usize)
            .filter(|(_, header)| {
                let ahead = (&header[..]).get_u64_le().wrapping_sub(self.next.0);
                (1..=max_frames).contains(&ahead)
            })
            .find_map(|(offset, header)| {
                let (slot, ..) = self.parse_frame_header(header)?;
                Some(Tail::LaterFrame { slot, offset })
            });
        Ok(later_frame.unwrap_or(Tail::End {
            junk_bytes: junk_bytes as u64,
        }))
    }

    /// An offset from which there are only zeros. Every opening looks for it, in up to 16 MiB that
    /// it would be slow to allocate.
    fn end_of_written(&self) -> Result<u64> {
        let mut buffer = vec![0; ZERO_SCAN_BYTES];
        let (zeros, mut end) = (buffer.clone(), self.length);
        while end > self.offset {
            let start = end.saturating_sub(ZERO_SCAN_BYTES as u64).max(self.offset);
            let piece = &mut buffer[..(end - start) as usize];
            (self.file.read(piece, start)).map_err(LogError::io("read", &self.path))?;
            if *piece != zeros[..piece.len()] {
                break;
            }
            end = start;
        }
        Ok(end)
    }

    /// Whether a frame fits, with room left for the one that says "continued".
    pub fn has_room(&self, payload_bytes: usize) -> bool {
        self.offset + frame_bytes(payload_bytes) + FRAME_HEADER_BYTES <= self.length
    }

    /// Writes the next frame, followed by `zeros` zero bytes, and syncs. After a failure the place
    /// is unchanged, so the next call writes every byte again, as a failed sync requires.
    pub fn write_frame(&mut self, fs: &dyn Fs, payload: &[u8], zeros: u64) -> Result<()> {
        let frame_bytes = frame_bytes(payload.len());
        let mut frame = buffers::take(frame_bytes as usize);
        frame.put_u64_le(self.next.0);
        frame.put_u32_le(payload.len() as u32);
        frame.put_u32_le(crc32fast::hash(payload));
        frame.put_u32_le(self.salted_checksum(&frame));
        frame.put_slice(payload);
        frame.resize(frame_bytes as usize, 0);
        let end = self.offset + frame_bytes;
        match (self.file.write_zeros(end..end + zeros)).map_err(LogError::io("write", &self.path)) {
            // The zeros only speed up later syncs, and there may still be room for the frame.
            Ok(()) | Err(LogError::Full(_)) => {}
            Err(error) => return Err(error),
        }
        self.write(&frame, self.offset)?;
        let header = frame.first_chunk().copied();
        buffers::give_back(frame);
        self.sync()?;
        self.check_in_place(fs)?;
        self.last_written = header.map(|header| (self.offset, header));
        self.offset += frame_bytes;
        self.next = self.next.next();
        Ok(())
    }

    /// An open file takes writes and syncs even after it has been deleted or replaced, and nobody
    /// could recover them. A copy written over it keeps the inode, but lacks the latest frames.
    pub fn check_in_place(&self, fs: &dyn Fs) -> Result<()> {
        use io::ErrorKind::{NotADirectory, NotFound, UnexpectedEof};
        let is_in_place = || {
            let mut found = FrameHeader::default();
            Ok::<_, io::Error>(match self.last_written {
                _ if fs.identify(&self.path)? != self.id => false,
                Some((offset, header)) => {
                    self.file.read(&mut found, offset).map(|()| found)? == header
                }
                None => true,
            })
        };
        match is_in_place() {
            Ok(true) => Ok(()),
            Err(cause) if !matches!(cause.kind(), NotFound | NotADirectory | UnexpectedEof) => {
                Err(LogError::io("check", &self.path)(cause))
            }
            _ => Err(self.damaged("the file was deleted, moved or replaced while it was in use")),
        }
    }

    pub fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        (self.file.read(&mut bytes, offset)).map_err(LogError::io("read", &self.path))?;
        Ok(bytes)
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        (self.file.write(bytes, offset)).map_err(LogError::io("write", &self.path))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().map_err(LogError::io("sync", &self.path))
    }

    pub fn uncache(&self) {
        self.file.uncache();
    }

    pub fn damaged(&self, what: &str) -> LogError {
        let (slot, path, offset) = (self.next, self.path.display(), self.offset);
        LogError::damaged(format!("slot {slot} ({path}, byte {offset})"), what)
    }

    /// The next `length` bytes, unless the file ends first.
    fn peek(&mut self, length: u64) -> Result<Option<Bytes>> {
        let left = self.length.saturating_sub(self.offset);
        if length > left {
            return Ok(None);
        }
        if (self.buffer.len() as u64) < length {
            // A lone header is all that a poll of an idle log reads.
            let ahead = u64::from(length > HEADER_BYTES) * READ_AHEAD_BYTES;
            self.buffer = self.read(self.offset, left.min(length + ahead))?.into();
        }
        Ok(Some(self.buffer.slice(..length as usize)))
    }

    fn skip(&mut self, length: u64) {
        self.offset = self.length.min(self.offset + length);
        self.buffer.advance(self.buffer.len().min(length as usize));
    }
}

/// The header as it was written, if at most one bit has flipped. Over so few bytes the checksum
/// identifies that bit, and every frame of the segment depends on the header's salt.
fn corrected(header: &[u8]) -> Option<Vec<u8>> {
    let flipped = (0..header.len() * 8).map(|bit| {
        let mut header = header.to_vec();
        header[bit / 8] ^= 1 << (bit % 8);
        header
    });
    std::iter::once(header.to_vec())
        .chain(flipped)
        .find(|header| {
            let (fields, mut checksum) = header.split_at(header.len() - 4);
            checksum.get_u32_le() == crc32fast::hash(fields)
        })
}
