//! A handle on a rollback journal, a super-journal or a WAL.
//!
//! When SQLite reuses such a file, the old bytes are dead. The file then starts a new generation,
//! so that neither the page store nor a snapshot has to keep them.

use std::sync::Arc;

use super::database::Database;
use super::sealing::{IS_PARTLY_COMMITTED, WriterVfs};
use crate::block::{Blocks, available};
use crate::error::{Result, VfsError};
use crate::format::FRAME_HEADER_BYTES;
use crate::names::{self, Role};
use crate::traits::File;

pub struct JournalFile {
    vfs: Arc<WriterVfs>,
    database: Arc<Database>,
    name: Arc<str>,
    role: Role,
}

impl JournalFile {
    pub fn new(vfs: Arc<WriterVfs>, database: Arc<Database>, name: &str) -> Self {
        Self {
            vfs,
            database,
            name: name.into(),
            role: names::role(name).0,
        }
    }
}

/// An ordinary file's journal would name a super-journal that its own VFS cannot see. After a
/// crash SQLite would take that for a commit, and leave the file half written.
pub fn refuse_ordinary_file(entry: &[u8]) -> Result<()> {
    let journal = String::from_utf8_lossy(entry.strip_suffix(b"\0").unwrap_or(entry));
    let is_on_disk = || std::fs::metadata(&*journal).is_ok_and(|found| found.len() > 0);
    if journal.starts_with('/') && is_on_disk() {
        return Err(VfsError::NotAtomic);
    }
    Ok(())
}

impl File for JournalFile {
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        if self.role == Role::Wal {
            self.vfs.before_read(&self.database)?;
        }
        let count = available(self.size()?, offset, buffer.len());
        self.vfs.read_at(&self.name, &mut buffer[..count], offset)?;
        Ok(count)
    }

    fn size(&mut self) -> Result<u64> {
        self.vfs.size(&self.name)
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn write(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        // We declare safe appends, so a live header always has its magic: zeros retire a journal.
        if self.role == Role::Journal && offset == 0 && bytes.first() == Some(&0) {
            return self.truncate(0);
        }
        if self.role == Role::SuperJournal {
            refuse_ordinary_file(bytes)?;
        }
        let volume = &*self.vfs.volume;
        self.vfs.refuse_if_possible(volume.check_writable())?;
        let (copied, is_committing) = match self.role {
            Role::Wal => {
                let mut frames = self.database.frames.lock();
                (frames.note_write(bytes, offset), frames.is_committing)
            }
            _ => (None, false),
        };
        let mut pending = self.vfs.with_room(self.vfs.pending.lock())?;
        // A header is written only to start the file over.
        if offset == 0 {
            pending.delete(&self.name);
        }
        pending.edit_pending(volume, &self.name, |overlay, below| {
            overlay.write(bytes, offset, copied, below)
        })?;
        if self.role == Role::Wal {
            self.vfs.note_deciding_write(&self.database);
        }
        if is_committing {
            self.database.last_commit.note_unsealed();
            if bytes.len() == FRAME_HEADER_BYTES {
                IS_PARTLY_COMMITTED.set(true);
            }
        }
        Ok(())
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        if self.role == Role::Journal && size == 0 {
            self.vfs.retire_journal(&self.database);
            return Ok(());
        }
        let mut pending = self.vfs.pending.lock();
        if size >= pending.size(&self.name) {
            return Ok(());
        }
        pending.edit_pending(&*self.vfs.volume, &self.name, |overlay, below| {
            overlay.truncate(size, below);
            Ok(())
        })
    }

    // SQLite locks and controls only the database file.
}
