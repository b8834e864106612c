//! A plain SQLite file, page for page, into a store.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use pagewake_vfs::VfsError;
use rusqlite::OpenFlags;
use rusqlite::backup::{Backup, StepResult};

use super::{Copying, PIECE_BYTES};
use crate::{Error, ErrorKind, Result, Store};

impl Store {
    /// Copies a plain SQLite file into the database `name`, which must not exist yet, as one
    /// commit. Other programs may have the file open. Returns its size.
    pub fn import(&self, name: &str, file: impl AsRef<Path>) -> Result<u64> {
        let (source, path) = open_source(name, file.as_ref())?;
        // Rolls back what an import that was cut short left behind.
        self.connect_to(name)?
            .query_row("PRAGMA schema_version", [], |_| Ok(()))?;

        // In WAL mode the file alone may lack commits, or change under a reader's lock.
        let mode: String = source.query_row("PRAGMA journal_mode", [], |row| row.get(0))?;
        let scratch = self.0.primary.site.directory.scratch()?;
        let merged = scratch.path().join("import.db");
        if mode == "wal" {
            let mut copy = rusqlite::Connection::open(&merged)?;
            if Backup::new(&source, &mut copy)?.step(-1)? != StepResult::Done {
                return Err(Error::new(
                    ErrorKind::Busy,
                    format_args!("cannot import {}: it is locked", path.display()),
                ));
            }
        }
        let path = if mode == "wal" { merged } else { path };
        let input = File::open(&path).map_err(Error::io("read", &path))?;
        let size = input.metadata().map_err(Error::io("read", &path))?.len();
        let mut copying = Copying::new(&self.0.primary.site.settings.progress, size);
        self.0.stream.load(name, || {
            let mut piece = Vec::with_capacity(PIECE_BYTES);
            let read = (&input).take(PIECE_BYTES as u64).read_to_end(&mut piece);
            copying.advance(read.map_err(|cause| VfsError::from(Error::io("read", &path)(cause)))?);
            Ok(piece)
        })?;
        Ok(copying.done_bytes)
    }
}

/// Checks both arguments of an import.
pub fn open_source(name: &str, file: &Path) -> Result<(rusqlite::Connection, PathBuf)> {
    pagewake_vfs::names::database(name)?;
    let refusal = |cause: &dyn Display| {
        Error::config(format_args!("cannot import {}: {cause}", file.display()))
    };
    let path = file.canonicalize().map_err(|cause| refusal(&cause))?;
    if !path.is_file() {
        return Err(refusal(&"it is not a file"));
    }
    Ok((
        open_for_one_read(&path).map_err(|cause| refusal(&cause))?,
        path,
    ))
}

/// Returns with a read transaction open, which keeps writers from changing what is copied.
fn open_for_one_read(path: &Path) -> rusqlite::Result<rusqlite::Connection> {
    let source = rusqlite::Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    source.execute_batch("BEGIN")?;
    source.query_row("SELECT count(*) FROM sqlite_schema", [], |_| Ok(()))?;
    Ok(source)
}
