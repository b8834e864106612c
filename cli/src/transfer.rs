//! `import` and `export`.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;

use crate::diagnostics;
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
        // A mistyped file name is not to leave an empty store behind.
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
    /// The file to create. It must not exist
    file: PathBuf,
    /// The database to copy
    #[arg(long, value_name = "NAME", default_value = "main.db")]
    db: String,
    #[command(flatten)]
    reading: Reading,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let bytes = self
            .reading
            .open(&self.store)?
            .export(&self.db, &self.file)?;
        diagnostics::say(format_args!(
            "exported {} to {}",
            ByteSize(bytes),
            self.file.display()
        ));
        Ok(())
    }
}
