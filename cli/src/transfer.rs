//! `import` and `export`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use pagewake::RestorePoint;

use crate::diagnostics;
use crate::exit::BadUsage;
use crate::open::{Reading, Writing};

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake import shop.db ./shop")]
pub struct Import {
    /// A SQLite file. Other programs may have it open
    file: PathBuf,
    /// The store's directory
    store: PathBuf,
    /// The database to create in the store
    #[arg(long, value_name = "NAME", default_value = "main.db")]
    db: String,
    #[command(flatten)]
    writing: Writing,
}

impl Import {
    pub fn run(self) -> Result<()> {
        // Checked first, so that a mistyped file name does not leave an empty store behind.
        pagewake::internals::check_import(&self.db, &self.file)?;
        let store = self.writing.open(&self.store)?;
        let bytes = store.import(&self.db, &self.file)?;
        store.close()?;
        diagnostics::say(format_args!("imported {} as {}", ByteSize(bytes), self.db));
        Ok(())
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake export ./shop copy.db")]
pub struct Export {
    /// The store's directory
    store: PathBuf,
    /// The SQLite file to create. It must not exist
    file: PathBuf,
    /// The database to copy
    #[arg(long, value_name = "NAME", default_value = "main.db")]
    db: String,
    /// A position, as `log` lists them, or an RFC 3339 time [default: now]
    #[arg(long, value_name = "POSITION|TIME")]
    at: Option<RestorePoint>,
    #[command(flatten)]
    reading: Reading,
}

impl Export {
    pub fn run(self) -> Result<()> {
        refuse_other_format(&self.file)?;
        let reader = match self.at {
            Some(at) => self.reading.locate.builder(&self.store).open_at(at)?,
            None => self.reading.open(&self.store)?,
        };
        let bytes = reader.export(&self.db, &self.file)?;
        diagnostics::say(format_args!(
            "exported {} to {}",
            ByteSize(bytes),
            self.file.display()
        ));
        Ok(())
    }
}

/// Refuses a name such as `out.csv`: the user expects a format that `export` does not write.
fn refuse_other_format(file: &Path) -> Result<(), BadUsage> {
    const CSV: &str = "for CSV, use `pagewake sql STORE --read-only --csv \"SELECT …\"`";
    let extension = file.extension().unwrap_or_default().to_string_lossy();
    let advice = match extension.to_lowercase().as_str() {
        "csv" | "tsv" | "txt" | "xls" | "xlsx" | "xml" | "parquet" => CSV,
        "json" | "jsonl" | "ndjson" => {
            "for JSON, use `pagewake sql STORE --read-only --json \"SELECT …\"`"
        }
        "sql" => "for SQL text, export to copy.db and run `sqlite3 copy.db .dump`",
        "gz" | "zst" | "xz" | "bz2" | "zip" => "export to copy.db, and then compress that",
        _ => return Ok(()),
    };
    Err(BadUsage(format!(
        "export writes a SQLite database, not a .{extension} file: {advice}"
    )))
}
