//! A connection's own WAL and its index.
//!
//! In WAL mode SQLite runs as usual, but its WAL holds only this connection's commits, and the
//! database file shows those too. So checkpoints have nothing to do. When another connection has
//! committed, the WAL and its index are emptied. SQLite then finds the index invalid, rebuilds it,
//! and drops its cache.

use std::sync::atomic::{AtomicU64, Ordering};

use pagewake_vfs::format::{self, FRAME_HEADER_BYTES, WAL_HEADER_BYTES, WalHeader};
use pagewake_vfs::{File, Region, Result};

use super::route::Handle;
use crate::failure::{self, FailureKind};
use crate::session::Session;

/// The index's two headers and the checkpoint's marks.
const PREAMBLE_WORDS: usize = 17;

#[derive(Default)]
pub struct WalIndex {
    regions: Vec<Region>,
    /// Where the last commit that was read ends.
    read_to: Option<u64>,
}

impl WalIndex {
    pub fn map(&mut self, index: usize, bytes: usize, extend: bool) -> Option<Region> {
        while extend && self.regions.len() <= index {
            let words = (0..bytes.div_ceil(8)).map(|_| AtomicU64::new(0));
            self.regions.push(words.collect());
        }
        self.regions.get(index).cloned()
    }

    /// Empties the WAL, and makes SQLite notice.
    pub fn start_over(&mut self, session: &mut Session, slot: usize) {
        let first = self.regions.iter().take(1);
        for word in first.flat_map(|first| &first[..PREAMBLE_WORDS]) {
            word.store(0, Ordering::Relaxed);
        }
        if let Some(wal) = &mut session.slots[slot].wal {
            wal.truncate(0);
        }
    }

    /// Turns the frames of the commit that SQLite has just written into changes of the database.
    ///
    /// Their checksums do not count. Older versions of SQLite leave them out once a savepoint has
    /// been rolled back over pages that were spilled twice.
    pub fn take_commit(&mut self, session: &mut Session, slot: usize) -> failure::Result<()> {
        let missing =
            || FailureKind::Damaged.saying("a commit is missing from the connection's WAL");
        let read = |session: &Session, bytes: &mut [u8], at| match &session.slots[slot].wal {
            Some(wal) if wal.read(bytes, at)? == bytes.len() => Ok(()),
            _ => Err(missing()),
        };
        let last = session.slots[slot]
            .commit_frame
            .take()
            .ok_or_else(missing)?;
        let mut header = [0; WAL_HEADER_BYTES as usize];
        read(session, &mut header, 0)?;
        let page_bytes = u64::from(WalHeader::parse(&header).ok_or_else(missing)?.page_bytes);
        if std::mem::take(&mut session.slots[slot].is_wal_new) {
            self.read_to = None;
        }
        let mut at = self.read_to.unwrap_or(WAL_HEADER_BYTES);
        let mut frame = vec![0; FRAME_HEADER_BYTES + page_bytes as usize];
        while at <= last {
            read(session, &mut frame, at)?;
            let index = (format::frame_page(&frame).checked_sub(1)).ok_or_else(missing)?;
            session.write(
                slot,
                &frame[FRAME_HEADER_BYTES..],
                u64::from(index) * page_bytes,
            )?;
            at += frame.len() as u64;
        }
        let pages = format::pages_after_commit(&frame).filter(|_| at == last + frame.len() as u64);
        session.truncate(slot, u64::from(pages.ok_or_else(missing)?) * page_bytes);
        self.read_to = Some(at);
        count_change_if_needed(session, slot)
    }
}

/// If the database has left WAL mode, others learn of a commit only by the count in its header.
fn count_change_if_needed(session: &mut Session, slot: usize) -> failure::Result<()> {
    let old = session.block(slot, 0)?.clone();
    if format::page_bytes(&*old).is_none() || format::is_in_wal_mode(&*old) {
        return Ok(());
    }
    let mut header = [0; format::DATABASE_HEADER_BYTES];
    session.read(slot, &mut header, 0)?;
    format::count_change(&mut header, &*old);
    session.write(slot, &header, 0)
}

pub struct WalFile(Handle);

impl WalFile {
    pub fn open(handle: Handle) -> Self {
        handle.lock().slots[handle.slot].wal = Some(Default::default());
        Self(handle)
    }
}

impl File for WalFile {
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let session = self.0.lock();
        let wal = session.slots[self.0.slot].wal.as_ref();
        Ok(wal.map_or(Ok(0), |wal| wal.read(buffer, offset))?)
    }

    fn size(&mut self) -> Result<u64> {
        let session = self.0.lock();
        Ok((session.slots[self.0.slot].wal.as_ref()).map_or(0, |wal| wal.size()))
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn write(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        let session = &mut *self.0.lock();
        let slot = &mut session.slots[self.0.slot];
        let wal = slot.wal.get_or_insert_default();
        // A header is written only to start the file over.
        if offset == 0 {
            wal.truncate(0);
            slot.is_wal_new = true;
        }
        let written = wal.write(bytes, offset, session.link.directory());
        // SQLite gives up the commit, even if it has begun the last frame.
        written.inspect_err(|_| (slot.is_prepared, slot.commit_frame) = (false, None))?;
        if bytes.len() == FRAME_HEADER_BYTES && format::pages_after_commit(bytes).is_some() {
            (slot.is_prepared, slot.commit_frame) = (true, Some(offset));
        }
        Ok(())
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        if let Some(wal) = &mut self.0.lock().slots[self.0.slot].wal {
            wal.truncate(size);
        }
        Ok(())
    }
}

impl Drop for WalFile {
    fn drop(&mut self) {
        self.0.lock().slots[self.0.slot].wal = None;
    }
}
