//! A plain SQLite file, page for page, into a store.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use pagewake_vfs::VfsError;
use rusqlite::backup::{Backup, StepResult};
use rusqlite::{ErrorCode, OpenFlags};

use super::copying::{Copying, PIECE_BYTES};
use crate::config::ProgressFn;
use crate::directory::Directory;
use crate::error::{Error, Result};

/// A plain SQLite file that has been checked, and a connection that keeps it from changing.
pub type Source = (Option<rusqlite::Connection>, PathBuf);

/// Gives a database piece by piece, and then an empty piece.
type Pieces<'a> = &'a mut dyn FnMut() -> Result<Vec<u8>, VfsError>;

/// Has `load` write the database into the store in `directory`, and returns its size.
pub fn import(
    directory: &Directory,
    progress: &ProgressFn,
    (source, path): Source,
    load: impl FnOnce(Pieces<'_>) -> Result<(), VfsError>,
) -> Result<u64> {
    let scratch = directory.scratch()?;
    let (source, path) = match source {
        Some(source) => (source, path),
        None => recover_copy(&path, scratch.path())?,
    };
    // In WAL mode the file alone may lack commits, or change under a reader's lock.
    let mode: String = source.query_row("PRAGMA journal_mode", [], |row| row.get(0))?;
    let merged = scratch.path().join("import.db");
    if mode == "wal" {
        let mut copy = rusqlite::Connection::open(&merged)?;
        if Backup::new(&source, &mut copy)?.step(-1)? != StepResult::Done {
            return Err(Error::busy(format!(
                "cannot import {}: it is locked",
                path.display()
            )));
        }
    }
    let path = if mode == "wal" { merged } else { path };
    let input = File::open(&path).map_err(Error::io("read", &path))?;
    let size = input.metadata().map_err(Error::io("read", &path))?.len();
    let mut copying = Copying::new(progress, size);
    load(&mut || {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        let read = (&input).take(PIECE_BYTES as u64).read_to_end(&mut piece);
        copying.advance(read.map_err(|cause| VfsError::from(Error::io("read", &path)(cause)))?);
        Ok(piece)
    })?;
    Ok(copying.done_bytes)
}

/// Checks both arguments of an import. There is no connection if SQLite would first have to write
/// to the file or beside it, as it must after a crash.
pub fn open_source(name: &str, file: &Path) -> Result<Source> {
    pagewake_vfs::names::database(name)?;
    let path = file.canonicalize().map_err(|cause| refusal(file, cause))?;
    if !path.is_file() {
        return Err(refusal(file, "it is not a file"));
    }
    match open_for_one_read(&path, OpenFlags::SQLITE_OPEN_READ_ONLY) {
        Ok(source) => Ok((Some(source), path)),
        Err(cause) => match cause.sqlite_error_code() {
            Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen) => File::open(&path)
                .map(|_| (None, path))
                .map_err(|cause| refusal(file, cause)),
            _ => Err(refusal(file, cause)),
        },
    }
}

/// Copies a database with its journal or WAL into `scratch`, and has SQLite recover the copy.
fn recover_copy(path: &Path, scratch: &Path) -> Result<(rusqlite::Connection, PathBuf)> {
    const SUFFIXES: [&str; 3] = ["", "-journal", "-wal"];
    let with_suffix = |path: &Path, suffix| {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        PathBuf::from(name)
    };
    let versions = || {
        SUFFIXES.map(|suffix| {
            let found = with_suffix(path, suffix).metadata().ok()?;
            Some((found.len(), found.modified().ok()))
        })
    };
    let (copy, before) = (scratch.join("recovered.db"), versions());
    for (suffix, _) in (SUFFIXES.iter().zip(&before)).filter(|(_, found)| found.is_some()) {
        let (from, to) = (with_suffix(path, suffix), with_suffix(&copy, suffix));
        // Not `fs::copy`, which would make the copy of a read-only file read-only.
        let copied =
            File::open(&from).and_then(|mut from| std::io::copy(&mut from, &mut File::create(to)?));
        copied.map_err(Error::io("copy", &from))?;
    }
    // No lock can be held on a file in this state.
    if versions() != before {
        return Err(Error::busy(format!(
            "cannot import {}: it changed while it was copied. Try again",
            path.display()
        )));
    }
    let source = open_for_one_read(&copy, OpenFlags::SQLITE_OPEN_READ_WRITE);
    Ok((source.map_err(|cause| refusal(path, cause))?, copy))
}

/// Returns with a read transaction open, which keeps writers from changing what is copied.
fn open_for_one_read(path: &Path, flags: OpenFlags) -> rusqlite::Result<rusqlite::Connection> {
    let source = rusqlite::Connection::open_with_flags(path, flags)?;
    source.execute_batch("BEGIN")?;
    source.query_row("SELECT count(*) FROM sqlite_schema", [], |_| Ok(()))?;
    Ok(source)
}

fn refusal(file: &Path, cause: impl Display) -> Error {
    Error::config(format!("cannot import {}: {cause}", file.display()))
}
