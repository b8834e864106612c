//! `snapshot`, `restore`, `salvage`, `verify` and `remove`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pagewake::{Builder, RestorePoint};

use crate::open::{Reading, Writing};

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake snapshot ./shop --retain 24h")]
pub struct Snapshot {
    /// The store's directory
    store: PathBuf,
    #[command(flatten)]
    writing: Writing,
}

impl Snapshot {
    pub fn run(self) -> Result<()> {
        let store = self.writing.open_existing(&self.store)?;
        let position = store.snapshot()?;
        let horizon = store.status()?.horizon;
        store.close()?;
        Ok(writeln!(
            stdout(),
            "snapshot at position {position}; the horizon is position {horizon}"
        )?)
    }
}

/// The store that `restore`, `salvage` or `branch` makes.
#[derive(Args)]
pub struct NewStore {
    /// The new store's directory. It must not exist
    pub new: PathBuf,
    /// The new store's log, which must be empty [default: inside the new store]
    #[arg(long, value_name = "URL")]
    new_log: Option<String>,
    /// Keep the new store's snapshots here instead of beside its log
    #[arg(long, value_name = "URL")]
    new_snapshots: Option<String>,
    /// Encrypt the new store with this key [default: the old store's key, if it has one]
    #[arg(long, value_name = "FILE")]
    new_key_file: Option<PathBuf>,
    /// Do not encrypt the new store, even if the old one is
    #[arg(long, conflicts_with = "new_key_file")]
    new_unencrypted: bool,
}

impl NewStore {
    pub fn builder(&self) -> Builder {
        let (log, snapshots) = (self.new_log.as_deref(), self.new_snapshots.as_deref());
        let builder = crate::open::builder(&self.new, log, snapshots);
        match &self.new_key_file {
            Some(file) => builder.key_file(file),
            None if self.new_unencrypted => builder.unencrypted(),
            None => builder,
        }
    }
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  pagewake restore ./shop ./before --at 1042\n  \
    pagewake restore ./shop ./at-noon --at 2026-03-01T12:00:00Z --new-log nats://a,b,c/at-noon"
)]
pub struct Restore {
    /// The store's directory
    store: PathBuf,
    #[command(flatten)]
    target: NewStore,
    /// A position, as `log` lists them, or an RFC 3339 time
    #[arg(long, value_name = "POSITION|TIME")]
    at: RestorePoint,
    #[command(flatten)]
    reading: Reading,
}

impl Restore {
    pub fn run(self) -> Result<()> {
        let source = self.reading.locate.builder(&self.store);
        let position = source.restore_into(self.target.builder(), self.at)?;
        Ok(writeln!(
            stdout(),
            "restored position {position} to {}",
            self.target.new.display()
        )?)
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake salvage ./shop ./saved")]
pub struct Salvage {
    /// The damaged store's directory. Nothing in it is changed
    store: PathBuf,
    #[command(flatten)]
    target: NewStore,
    #[command(flatten)]
    reading: Reading,
}

impl Salvage {
    pub fn run(self) -> Result<()> {
        let damaged = self.reading.locate.builder(&self.store);
        let salvaged = damaged.salvage(self.target.builder())?;
        let (mut out, new) = (stdout(), self.target.new.display());
        writeln!(out, "salvaged position {} to {new}", salvaged.position)?;
        if let Some(obstacle) = salvaged.obstacle {
            writeln!(out, "  stopped because {obstacle}")?;
        }
        if let Some(later) = salvaged.acknowledged {
            writeln!(
                out,
                "  position {later} had been acknowledged, so later commits are missing"
            )?;
        }
        Ok(())
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake verify ./shop")]
pub struct Verify {
    /// The store's directory
    store: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        let verified = self.reading.locate.builder(&self.store).verify()?;
        let pages = if verified.page_directory {
            "compared"
        } else {
            "none inside the horizon"
        };
        Ok(writeln!(
            stdout(),
            "ok up to position {}\n  records replayed  {}\n  snapshots checked {}\n  \
             page directory    {pages}\n  blocks compared   {}\n  integrity_check   {}",
            verified.position,
            verified.records,
            verified.snapshots,
            verified.blocks,
            verified.databases.join(", ")
        )?)
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake remove ./shop --db archive.db")]
pub struct Remove {
    /// The store's directory
    store: PathBuf,
    /// The database to delete
    #[arg(long, value_name = "NAME")]
    db: String,
    #[command(flatten)]
    writing: Writing,
}

impl Remove {
    pub fn run(self) -> Result<()> {
        let store = self.writing.open_existing(&self.store)?;
        store.remove_database(&self.db)?;
        Ok(store.close()?)
    }
}
