//! The writing side of the file log.

use bytes::Bytes;

use super::directory::{Directory, LOCK_FILE, SNAPSHOTS};
use super::segment::{self, FRAME_HEADER_BYTES, Found, HEADER_BYTES, Segment, Tail};
use crate::backend::Appended;
use crate::error::{LogError, Result};
use crate::ids::Slot;

const FIRST_SEGMENT_BYTES: u64 = 64 << 10;
/// Zeros are written ahead of small frames, so that their syncs write no file metadata. For a
/// larger frame that saving is not worth writing the bytes twice.
const SMALL_FRAME_BYTES: u64 = 64 << 10;
const MAX_ZEROS_AHEAD: u64 = 1 << 20;

pub struct Appender {
    _lock: Box<dyn Send + Sync>,
    segment: Option<Segment>,
    next: Slot,
    /// What an append to `next` failed to write. Any part of it may be in the file, and a reader
    /// may have seen it, so nothing else can go into that slot.
    unconfirmed: Option<Bytes>,
    largest_segment_bytes: u64,
    /// The segment has been written up to here, with frames or zeros.
    filled: u64,
    zeros_ahead: u64,
}

impl Appender {
    /// Takes the lock and finds the head. Also returns the slot of a torn append that it cut off.
    pub fn open(
        directory: &Directory,
        holder: &str,
        largest_segment_bytes: u64,
    ) -> Result<(Self, Option<Slot>)> {
        let Directory { fs, path } = directory;
        refuse_foreign_directory(directory)?;
        fs.create_directory(path)
            .map_err(LogError::io("create", path))?;
        let lock = fs
            .lock(&path.join(LOCK_FILE), holder)
            .map_err(LogError::io("lock", path))?
            .map_err(|holder| LogError::Locked { holder })?;
        // The last writer may have died between a rename and its sync.
        fs.sync_directory(path)
            .map_err(LogError::io("sync", path))?;
        let last = directory.segments()?.pop();
        let mut segment = last.map(|first| directory.open(first, true)).transpose()?;
        let torn = segment.as_mut().map(repair_end).transpose()?.flatten();
        let appender = Self {
            _lock: lock,
            next: segment.as_ref().map_or(Slot::FIRST, |last| last.next),
            segment,
            unconfirmed: None,
            largest_segment_bytes,
            filled: 0,
            zeros_ahead: 16 << 10,
        };
        Ok((appender, torn))
    }

    pub fn append(&mut self, directory: &Directory, slot: Slot, bytes: Bytes) -> Result<Appended> {
        if let Some(earlier) = self.unconfirmed.clone()
            && (slot, &bytes) != (self.next, &earlier)
        {
            self.write(directory, earlier)?;
        }
        if slot < self.next {
            return Ok(Appended::Taken);
        }
        if slot > self.next {
            let place = format!("slot {} ({})", self.next, directory.path.display());
            let what = "the log ends there, and has lost appends that were read from it";
            return Err(LogError::damaged(place, what));
        }
        if bytes.is_empty() {
            return Err(LogError::Io(
                format!("an append to slot {slot} is empty").into(),
            ));
        }
        self.write(directory, bytes).map(|()| Appended::Written)
    }

    /// Fills the next slot. Whichever step fails, a second call repeats it and goes on from there.
    fn write(&mut self, directory: &Directory, bytes: Bytes) -> Result<()> {
        self.unconfirmed = Some(bytes.clone());
        let frame_bytes = segment::frame_bytes(bytes.len());
        let segment = match &mut self.segment {
            Some(segment) if segment.has_room(bytes.len()) => segment,
            _ => {
                let fresh = self.start_segment(directory, frame_bytes)?;
                self.filled = 0;
                self.segment.insert(fresh)
            }
        };
        let end = segment.offset + frame_bytes;
        let mut zeros = 0;
        if end > self.filled && frame_bytes <= SMALL_FRAME_BYTES {
            zeros = self.zeros_ahead.min(segment.length - end);
            self.zeros_ahead = MAX_ZEROS_AHEAD.min(self.zeros_ahead * 2);
            self.filled = end + zeros;
        }
        segment.write_frame(&*directory.fs, &bytes, zeros)?;
        (self.next, self.unconfirmed) = (segment.next, None);
        Ok(())
    }

    fn start_segment(&mut self, directory: &Directory, frame_bytes: u64) -> Result<Segment> {
        let (fs, mut grown) = (&*directory.fs, FIRST_SEGMENT_BYTES);
        if let Some(full) = &self.segment {
            // A directory that has taken the log's place must not get a segment of ours.
            full.check_in_place(fs)?;
            grown = full.length * 4;
        }
        // A segment without frames has the new one's name, and is replaced by it.
        self.segment.take_if(|empty| empty.first == self.next);
        let needed = HEADER_BYTES + frame_bytes + FRAME_HEADER_BYTES;
        let length = grown.min(self.largest_segment_bytes).max(needed);
        let fresh = Segment::create(fs, &directory.path, self.next, length)?;
        // Written only once the next segment exists. The marker is how a reader notices its loss.
        if let Some(full) = &mut self.segment {
            full.write_frame(fs, &[], 0)?;
            full.uncache();
        }
        Ok(fresh)
    }
}

fn refuse_foreign_directory(directory: &Directory) -> Result<()> {
    let names = directory.names()?;
    let is_ours = |name: &String| name == LOCK_FILE || segment::first_slot(name).is_some();
    let is_harmless = |name: &String| name == SNAPSHOTS || name == "lost+found";
    if names.iter().any(is_ours) || names.iter().all(is_harmless) {
        return Ok(());
    }
    Err(LogError::refused(format!(
        "{} holds other files and no Pagewake log: name a new or empty directory",
        directory.path.display()
    )))
}

/// Moves to the end of the last segment, and leaves it durable with only zeros after it.
fn repair_end(segment: &mut Segment) -> Result<Option<Slot>> {
    let mut last_frame = segment.offset;
    let junk_bytes = loop {
        let offset = segment.offset;
        match segment.read_frame()? {
            Found::Frame(_) => last_frame = offset,
            Found::Continued => return Err(segment.damaged("the next segment is missing")),
            Found::Zeros | Found::Junk => match segment.inspect_tail()? {
                Tail::End { junk_bytes } => break junk_bytes,
                // Recovery fails if it needs the damaged append, and otherwise nothing does.
                Tail::LaterFrame { slot, .. } => {
                    let damage = segment.damaged("an append fails its checksum");
                    tracing::warn!("{damage}. A new snapshot makes recovery independent of it");
                    segment.skip_damage(slot)?;
                    last_frame = segment.offset;
                }
            },
        }
    };
    // After a failed sync the kernel may hold the last frame as clean, though the disk lacks it.
    let mut end = segment.read(last_frame, segment.offset - last_frame)?;
    end.resize(end.len() + junk_bytes as usize, 0);
    segment.write(&end, last_frame)?;
    segment.sync()?;
    if junk_bytes == 0 {
        return Ok(None);
    }
    tracing::warn!(
        "the log's last append (slot {}, {junk_bytes} bytes) is torn or damaged, and was cut off",
        segment.next
    );
    Ok(Some(segment.next))
}
