//! A workload that the group `growth` runs at two sizes.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

/// `rows` is the smaller size. `prepare` fills a directory, and is not measured.
pub struct Work {
    pub name: &'static str,
    pub rows: u64,
    pub prepare: fn(&Path, u64) -> Result<()>,
    pub kind: Kind,
    /// The same work on plain SQLite, if it has any such.
    pub plain: Option<Run>,
}

pub type Run = fn(&Path, &Path, u64) -> Result<()>;

/// The part that is measured. It is given the prepared directory and an empty one.
pub enum Kind {
    Library(Run),
    Command(fn(&Path, &Path) -> Result<Command>),
}

/// A process that does the library's work of this name.
pub fn library_command(name: &str, rows: u64, prepared: &Path, empty: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--work", name, &rows.to_string()]);
    command.args([prepared, empty]);
    Ok(command)
}

pub fn nothing_to_prepare(_: &Path, _: u64) -> Result<()> {
    Ok(())
}
