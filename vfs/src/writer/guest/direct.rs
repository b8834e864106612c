//! Writes a guest's blocks straight into a database, under its exclusive lock.

use std::sync::Arc;

use crate::block::{BLOCK_BYTES, Blocks, available};
use crate::error::Result;
use crate::format::{JournalHeader, SECTOR_BYTES};
use crate::traits::File;
use crate::writer::database::Database;
use crate::writer::journal_file::JournalFile;
use crate::writer::overlay::{Below, Overlay};
use crate::writer::sealing::WriterVfs;

pub struct Direct {
    vfs: Arc<WriterVfs>,
    database: Arc<Database>,
    /// A transaction that comes in several parts goes to the log as it comes, and so needs one.
    journal: Option<Journal>,
}

struct Journal {
    file: JournalFile,
    header: JournalHeader,
    end: u64,
    /// No page before this index is written any more.
    next_page: u64,
}

impl Direct {
    /// `page_bytes` is unknown for a database that is empty or encrypted.
    pub fn start(
        vfs: &Arc<WriterVfs>,
        database: &Arc<Database>,
        page_bytes: Option<u32>,
        is_whole: bool,
    ) -> Result<Self> {
        vfs.check_room_for(&database.name)?;
        let mut direct = Self {
            vfs: vfs.clone(),
            database: database.clone(),
            journal: None,
        };
        if !is_whole {
            let size = vfs.size(&database.name)?;
            let page_bytes = page_bytes.unwrap_or(match size % BLOCK_BYTES as u64 {
                0 => BLOCK_BYTES as u32,
                _ => SECTOR_BYTES,
            });
            let header = JournalHeader::new(size.div_ceil(page_bytes.into()) as u32, page_bytes);
            let mut file = JournalFile::new(vfs.clone(), database.clone(), &database.journal);
            file.write(&header.to_sector(), 0)?;
            direct.journal = Some(Journal {
                file,
                header,
                end: SECTOR_BYTES.into(),
                next_page: 0,
            });
        }
        Ok(direct)
    }

    pub fn write(&mut self, blocks: &[u64], bytes: &[u8], size: u64, is_last: bool) -> Result<()> {
        let (vfs, name) = (&self.vfs, &self.database.name);
        for (index, block) in blocks.iter().zip(bytes.chunks_exact(BLOCK_BYTES)) {
            let offset = index * BLOCK_BYTES as u64;
            let block = &block[..available(size, offset, BLOCK_BYTES)];
            let write =
                |overlay: &mut Overlay, below: Below<'_>| overlay.write(block, offset, None, below);
            match &mut self.journal {
                Some(journal) => {
                    journal.save(vfs, name, offset)?;
                    let mut pending = vfs.with_room(vfs.pending.lock())?;
                    pending.edit_pending(&*vfs.volume, name, write)?;
                }
                None => (vfs.pending.lock()).edit_uncommitted(&*vfs.volume, name, write)?,
            }
        }
        // What is cut off is in no journal, so this waits for the commit.
        if is_last && vfs.size(name)? != size {
            let resize = |overlay: &mut Overlay, below: Below<'_>| {
                overlay.truncate(size, below);
                Ok(())
            };
            (vfs.pending.lock()).edit_uncommitted(&*vfs.volume, name, resize)?;
        }
        Ok(())
    }
}

impl Journal {
    /// Saves the old pages that overlap the block at `offset`.
    fn save(&mut self, vfs: &WriterVfs, name: &str, offset: u64) -> Result<()> {
        let page_bytes = u64::from(self.header.page_bytes);
        let end = (offset + BLOCK_BYTES as u64).div_ceil(page_bytes);
        let first = std::mem::replace(&mut self.next_page, end).max(offset / page_bytes);
        for index in first..end.min(self.header.old_pages.into()) {
            let mut page = vec![0; page_bytes as usize];
            vfs.read_at(name, &mut page, index * page_bytes)?;
            if let Some(entry) = self.header.entry(index as u32 + 1, &page) {
                self.file.write(&entry, self.end)?;
                self.end += entry.len() as u64;
            }
        }
        Ok(())
    }
}
