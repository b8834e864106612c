//! A rollback journal or a super-journal. Only its own connection ever reads it.

use std::sync::Arc;

use pagewake_vfs::{File, Result, VfsError, refuse_ordinary_file};

use super::route::Handle;
use crate::link::Link;
use crate::spool::Spool;

pub struct JournalFile {
    bytes: Spool,
    link: Arc<Link>,
    /// For a super-journal, the database that it is named after.
    super_of: Option<Handle>,
}

impl JournalFile {
    pub fn open(handle: Handle, is_super_journal: bool) -> Self {
        let mut session = handle.lock();
        session.has_super_journal |= is_super_journal;
        let link = session.link.clone();
        drop(session);
        Self {
            bytes: Spool::default(),
            link,
            super_of: is_super_journal.then_some(handle),
        }
    }
}

impl File for JournalFile {
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        Ok(self.bytes.read(buffer, offset)?)
    }

    fn size(&mut self) -> Result<u64> {
        Ok(self.bytes.size())
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn write(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        // Each write to a super-journal names the journal of one database in the transaction.
        if let Some(ours) = &self.super_of {
            match Handle::of(&String::from_utf8_lossy(bytes)) {
                Some(theirs) if !theirs.shares_session(ours) => return Err(VfsError::NotAtomic),
                Some(_) => {}
                None => refuse_ordinary_file(bytes)?,
            }
        }
        Ok(self.bytes.write(bytes, offset, self.link.directory())?)
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.bytes.truncate(size);
        Ok(())
    }
}
