//! One segment file: a header, then frames, then zeros up to a length that never changes.

use std::io;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut, Bytes};
use pagewake_proto::FORMAT_VERSION;

use super::disk::{Disk, DiskFile};
use crate::planted::{self, Fault};
use crate::{LogError, Result, Slot, buffers};

const MAGIC: &[u8; 8] = b"PAGEWAKE";
pub const HEADER_BYTES: u64 = 40;
pub const FRAME_HEADER_BYTES: u64 = 20;
const FRAME_ALIGNMENT: u64 = 4;
const READ_AHEAD_BYTES: u64 = 256 << 10;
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

pub enum Found {
    Frame(Bytes),
    /// An empty frame: the log goes on in a segment that starts with this slot.
    Continued,
    Zeros,
    Junk,
}

/// A segment, and a place in it.
pub struct Segment {
    file: Box<dyn DiskFile>,
    path: PathBuf,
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
    pub fn create(disk: &dyn Disk, directory: &Path, first: Slot, length: u64) -> Result<Self> {
        let mut header = MAGIC.to_vec();
        header.put_u32_le(FORMAT_VERSION.into());
        header.put_u64_le(first.0);
        header.put_u64_le(length);
        header.put_u32_le(getrandom::u32().map_err(|cause| LogError::Io(cause.to_string()))?);
        header.put_u32_le(0);
        header.put_u32_le(crc32fast::hash(&header));
        let (unfinished, path) = (directory.join(UNFINISHED), directory.join(name(first)));
        let make = || -> io::Result<()> {
            let file = disk.create(&unfinished, length)?;
            file.write(&header, 0)?;
            file.sync()?;
            disk.rename(&unfinished, &path)?;
            disk.sync_directory(directory)
        };
        make().map_err(LogError::io("create", &path))?;
        Self::open(disk, directory, first, true)
    }

    /// Fails with [`LogError::Trimmed`] if there is no such file.
    pub fn open(disk: &dyn Disk, directory: &Path, first: Slot, writable: bool) -> Result<Self> {
        let path = directory.join(name(first));
        let file = disk
            .open(&path, writable)
            .map_err(|cause| match cause.kind() {
                io::ErrorKind::NotFound => LogError::Trimmed { wanted: first },
                _ => LogError::io("open", &path)(cause),
            })?;
        let mut segment = Self {
            length: file.length().map_err(LogError::io("read", &path))?,
            file,
            path,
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
        let (mut fields, mut checksum) = header.split_at(header.len() - 4);
        if checksum.get_u32_le() != crc32fast::hash(fields) || !fields.starts_with(MAGIC) {
            return Err(self.damaged("the segment's header fails its checksum"));
        }
        fields.advance(MAGIC.len());
        let version = fields.get_u32_le();
        if version > FORMAT_VERSION.into() {
            return Err(LogError::NewerFormat {
                what: format!("the log segment {}", self.path.display()),
                found: version.try_into().unwrap_or(u8::MAX),
            });
        }
        if fields.get_u64_le() != self.first.0 {
            return Err(self.damaged("the file holds another segment than its name says"));
        }
        let length = fields.get_u64_le();
        if length != self.length {
            let what = format!(
                "the file has {} bytes and should have {length}",
                self.length
            );
            return Err(self.damaged(&what));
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

    /// What lies here right now.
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
        (checksum.get_u32_le() == self.salted_checksum(fields)).then(|| {
            (
                Slot(fields.get_u64_le()),
                fields.get_u32_le(),
                fields.get_u32_le(),
            )
        })
    }

    fn salted_checksum(&self, fields: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.salt);
        hasher.update(fields);
        hasher.finalize()
    }

    /// Looks at everything from here on. Returns how many bytes reach to the last that is not
    /// zero, or `None` if a later frame is among them: then this is no torn end.
    pub fn inspect_tail(&self) -> Result<Option<u64>> {
        let tail = self.read(self.offset, self.length - self.offset)?;
        const ZEROS: &[u8] = &[0; 4096];
        let mut chunks = tail.chunks(ZEROS.len());
        let dirty_chunks = chunks.rposition(|chunk| chunk != &ZEROS[..chunk.len()]);
        let dirty =
            &tail[..dirty_chunks.map_or(0, |last| tail.len().min((last + 1) * ZEROS.len()))];
        let junk_bytes = dirty
            .iter()
            .rposition(|byte| *byte != 0)
            .map_or(0, |last| last + 1);
        let most_frames = self.length / FRAME_HEADER_BYTES;
        let has_later_frame = (tail.windows(FRAME_HEADER_BYTES as usize).take(junk_bytes))
            .step_by(FRAME_ALIGNMENT as usize)
            .any(|header| {
                let ahead = (&header[..]).get_u64_le().wrapping_sub(self.next.0);
                (1..=most_frames).contains(&ahead) && self.parse_frame_header(header).is_some()
            });
        Ok((!has_later_frame).then_some(junk_bytes as u64))
    }

    /// Whether a frame fits, with room left for the one that says "continued".
    pub fn has_room(&self, payload_bytes: usize) -> bool {
        self.offset + frame_bytes(payload_bytes) + FRAME_HEADER_BYTES <= self.length
    }

    /// Writes the next frame, followed by `zeros` zero bytes, and syncs.
    pub fn write_frame(&mut self, payload: &[u8], zeros: u64) -> Result<()> {
        let frame_bytes = frame_bytes(payload.len());
        let mut frame = buffers::take(frame_bytes as usize);
        frame.put_u64_le(self.next.0);
        frame.put_u32_le(payload.len() as u32);
        frame.put_u32_le(crc32fast::hash(payload));
        frame.put_u32_le(self.salted_checksum(&frame));
        frame.put_slice(payload);
        frame.resize(frame_bytes as usize, 0);
        let end = self.offset + frame_bytes;
        (self.file.write_zeros(end..end + zeros)).map_err(LogError::io("write", &self.path))?;
        self.write(&frame, self.offset)?;
        buffers::give_back(frame);
        if !planted::is(Fault::AckBeforeSync) {
            self.sync()?;
        }
        self.offset += frame_bytes;
        self.next = self.next.next();
        Ok(())
    }

    pub fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.file
            .read(&mut bytes, offset)
            .map_err(LogError::io("read", &self.path))?;
        Ok(bytes)
    }

    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file
            .write(bytes, offset)
            .map_err(LogError::io("write", &self.path))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().map_err(LogError::io("sync", &self.path))
    }

    pub fn damaged(&self, what: &str) -> LogError {
        LogError::Damaged {
            place: format!(
                "slot {} ({}, byte {})",
                self.next,
                self.path.display(),
                self.offset
            ),
            what: what.into(),
        }
    }

    /// The next `length` bytes, unless the file ends first.
    fn peek(&mut self, length: u64) -> Result<Option<Bytes>> {
        let left = self.length.saturating_sub(self.offset);
        if length > left {
            return Ok(None);
        }
        if (self.buffer.len() as u64) < length {
            // A lone header is all that a poll of an idle log reads.
            let ahead = if length > HEADER_BYTES {
                READ_AHEAD_BYTES
            } else {
                0
            };
            self.buffer = self.read(self.offset, left.min(length + ahead))?.into();
        }
        Ok(Some(self.buffer.slice(..length as usize)))
    }

    fn skip(&mut self, length: u64) {
        self.offset = self.length.min(self.offset + length);
        self.buffer.advance(self.buffer.len().min(length as usize));
    }
}
