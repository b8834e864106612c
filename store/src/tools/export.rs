//! A database, page for page, into a plain SQLite file.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use pagewake_recoverylog::file::{Fs, RealFs};
use pagewake_vfs::{Committed, View, names};

use super::copying::{Copying, PIECE_BYTES};
use crate::config::ProgressFn;
use crate::error::{Error, Result};

pub fn export(view: Arc<dyn View>, name: &str, file: &Path, report: &ProgressFn) -> Result<u64> {
    let name = names::database(name)?;
    if view.stat(name).is_none() && name != names::MAIN {
        return Err(names::missing(name).into());
    }
    let file = std::path::absolute(file).map_err(Error::io("resolve", file))?;
    // SQLite would apply a leftover journal or WAL to the new file.
    for suffix in ["", "-journal", "-wal"] {
        let mut path = file.clone().into_os_string();
        path.push(suffix);
        refuse_existing(path.as_ref())?;
    }
    let parent = file.parent().unwrap_or(&file);
    let database = Committed::new(view, name)?;
    let mut output = tempfile::Builder::new()
        .prefix(".pagewake-export-")
        .permissions(std::fs::Permissions::from_mode(0o644))
        .tempfile_in(parent)
        .map_err(|cause| Error::io("create a file in", parent)(cause.kind().into()))?;
    let mut pieces = pieces(&database, report);
    while let piece = pieces()?
        && !piece.is_empty()
    {
        (output.as_file_mut().write_all(&piece)).map_err(Error::io("write", &file))?;
    }
    let finish = || -> io::Result<()> {
        output.as_file().sync_all()?;
        output.persist_noclobber(&file)?;
        RealFs.sync_directory(parent)
    };
    finish().map_err(Error::io("write", &file))?;
    Ok(database.size())
}

/// Gives the database piece by piece, and then empty pieces.
pub fn pieces(
    database: &Committed,
    report: &ProgressFn,
) -> impl FnMut() -> pagewake_vfs::Result<Vec<u8>> {
    let mut copying = Copying::new(report, database.size());
    move || {
        let mut piece = vec![0; PIECE_BYTES];
        let count = database.read(&mut piece, copying.done_bytes)?;
        piece.truncate(count);
        copying.advance(count);
        Ok(piece)
    }
}

pub fn refuse_existing(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Ok(_) => Err(Error::config(format!(
            "{} already exists, and is never overwritten",
            path.display()
        ))),
        Err(_) => Ok(()),
    }
}
