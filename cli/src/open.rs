//! The arguments that say where a store is and how to open it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use pagewake::{Builder, Cache, Standby, Store};

use crate::health::{self, Node};
use crate::{diagnostics, exit, progress};

/// A builder for `store`, with the log and the snapshots at these URLs if they are given.
///
/// Ends the command if `store` is a URL, before its password can reach a message or a file's name.
pub fn builder(store: &Path, log: Option<&str>, snapshots: Option<&str>) -> Builder {
    let name = store.to_string_lossy();
    // A job's `store` arrives with the job's directory in front.
    if name.contains("://") || name.split('/').any(|part| part.starts_with("jdbc:")) {
        exit::with_usage_error(
            "a store is a directory, not a URL\n  \
            to copy into a database, make it a job's sink and use `pagewake run`; a log's URL goes in --log",
        );
    }
    let mut builder = Store::builder(store);
    if let Some(url) = log {
        builder = builder.log(url);
    }
    if let Some(url) = snapshots {
        builder = builder.snapshots(url);
    }
    builder
}

/// Closes the store even if the work on it failed. The work's error takes precedence.
pub fn close_after<T>(store: Store, work: Result<T, impl Into<anyhow::Error>>) -> Result<T> {
    let closed = store.close();
    let value = work.map_err(Into::into)?;
    closed?;
    Ok(value)
}

/// For every command that names a store.
#[derive(Args)]
#[command(next_help_heading = "Store")]
pub struct Locate {
    /// The log: file://DIR, nats://HOST:PORT/NAME or s3://BUCKET/PREFIX. The store remembers it
    /// [default: inside the store]
    #[arg(long, value_name = "URL")]
    pub log: Option<String>,
    /// Keep snapshots here instead of beside the log
    #[arg(long, value_name = "URL")]
    snapshots: Option<String>,
    /// The key of an encrypted store, or the key to encrypt a new one with
    /// [default: the key in PAGEWAKE_KEY, if set]
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// Memory for the page cache [default: 192MiB]
    #[arg(long, value_name = "SIZE")]
    cache: Option<ByteSize>,
}

impl Locate {
    pub fn builder(&self, store: &Path) -> Builder {
        let (log, snapshots) = (self.log.as_deref(), self.snapshots.as_deref());
        let mut builder = builder(store, log, snapshots).on_progress(progress::recovery());
        if let Some(file) = &self.key_file {
            builder = builder.key_file(file);
        }
        if let Some(size) = self.cache {
            builder = builder.cache(Cache::new(size.as_u64() as usize));
        }
        builder
    }

    pub fn open_read_only(&self, store: &Path) -> pagewake::Result<Standby> {
        let reader = self.builder(store).open_read_only()?;
        health::register(Node::Reader(reader.clone()));
        Ok(reader)
    }
}

/// For a command that only reads, and so works beside a live primary.
#[derive(Args)]
pub struct Reading {
    #[command(flatten)]
    pub locate: Locate,
    /// What this command always is
    #[arg(long, hide = true)]
    read_only: bool,
}

impl Reading {
    pub fn open(&self, store: &Path) -> pagewake::Result<Standby> {
        self.locate.open_read_only(store)
    }
}

/// For a command that opens the store as its primary.
#[derive(Args)]
pub struct Writing {
    #[command(flatten)]
    pub locate: Locate,
    /// Fence a live primary at once (network logs)
    #[arg(long)]
    takeover: bool,
    /// Follow the log, and start when the primary closes or its lease lapses
    #[arg(long, conflicts_with = "takeover")]
    standby: bool,
    /// How long this primary may be silent before a standby takes over [default: 2s, or 60s on S3]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    lease: Option<Duration>,
    /// Keep every commit restorable for this long, such as 7d. The log remembers it
    /// [default: up to 24h, within a budget]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    retain: Option<Duration>,
    /// How long a statement waits for the log before it fails [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    commit_timeout: Option<Duration>,
}

impl Writing {
    /// The arguments that a reader cannot honour.
    pub const ONLY: [&str; 5] = ["takeover", "standby", "lease", "retain", "commit_timeout"];

    /// Opens the store, and creates it if need be.
    pub fn open(&self, store: &Path) -> pagewake::Result<Store> {
        self.open_with(self.locate.builder(store))
    }

    pub fn open_existing(&self, store: &Path) -> pagewake::Result<Store> {
        self.open_with(self.locate.builder(store).create(false))
    }

    fn open_with(&self, mut builder: Builder) -> pagewake::Result<Store> {
        if let Some(lease) = self.lease {
            builder = builder.lease(lease);
        }
        if let Some(retain) = self.retain {
            builder = builder.retain(retain);
        }
        if let Some(timeout) = self.commit_timeout {
            builder = builder.commit_timeout(timeout);
        }
        let store = if self.standby {
            stand_by(builder)?
        } else {
            builder.takeover(self.takeover).open()?
        };
        health::register(Node::Primary(store.clone()));
        Ok(store)
    }
}

fn stand_by(builder: Builder) -> pagewake::Result<Store> {
    let standby = builder.open_standby()?;
    health::register(Node::Standby(standby.clone()));
    diagnostics::say(format_args!(
        "standing by at position {}",
        standby.position()
    ));
    let store = standby.promote()?;
    diagnostics::say(format_args!("took over at position {}", store.position()));
    Ok(store)
}
