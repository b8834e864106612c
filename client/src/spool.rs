//! A private file: in memory while it is small, and then on disk, without a name.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use pagewake_vfs::available;

use crate::failure::{Failure, FailureKind, Result};
use crate::process;

/// Above the size at which SQLite starts a WAL over.
const MAX_MEMORY_BYTES: u64 = 8 << 20;
const KEPT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Spool {
    memory: Vec<u8>,
    file: Option<OwnFile>,
    size: u64,
}

/// A forked child shares the file, in which its parent's transaction goes on.
struct OwnFile {
    file: File,
    process: u64,
}

impl OwnFile {
    fn get(&self) -> Result<&File> {
        match self.process == process::identity() {
            true => Ok(&self.file),
            false => Err(FailureKind::Gone.saying(process::FORKED)),
        }
    }
}

impl Spool {
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns how many bytes lay inside the file.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let count = available(self.size, offset, buffer.len());
        match &self.file {
            _ if count == 0 => {}
            Some(file) => {
                (file.get()?.read_exact_at(&mut buffer[..count], offset)).map_err(failure)?
            }
            None => buffer[..count].copy_from_slice(&self.memory[offset as usize..][..count]),
        }
        Ok(count)
    }

    /// If it moves to disk, it is to the store's `directory`, where its bytes are going anyway.
    pub fn write(&mut self, bytes: &[u8], offset: u64, directory: &Path) -> Result<()> {
        let size = self.size.max(offset + bytes.len() as u64);
        if size > MAX_MEMORY_BYTES && self.file.is_none() {
            let file = tempfile::tempfile_in(directory).map_err(failure)?;
            file.write_all_at(&self.memory, 0).map_err(failure)?;
            let process = process::identity();
            (self.file, self.memory) = (Some(OwnFile { file, process }), Vec::new());
        }
        match &self.file {
            Some(file) => file.get()?.write_all_at(bytes, offset).map_err(failure)?,
            None if offset == self.size => self.memory.extend_from_slice(bytes),
            None => {
                self.memory.resize(size as usize, 0);
                self.memory[offset as usize..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        self.size = size;
        Ok(())
    }

    /// It never makes the file longer. Nor does it change the one on disk, which a fork may share.
    pub fn truncate(&mut self, size: u64) {
        self.size = self.size.min(size);
        self.memory.truncate(self.size as usize);
        if self.size == 0 {
            self.file = None;
            self.memory.shrink_to(KEPT_BYTES);
        }
    }
}

fn failure(cause: std::io::Error) -> Failure {
    use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let kind = match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => FailureKind::Full,
        _ => FailureKind::Unavailable,
    };
    kind.saying(format_args!(
        "cannot keep a large transaction in the store's directory: {cause}"
    ))
}
