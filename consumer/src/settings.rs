//! The settings of one node, as its shards hold them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pagewake::{Builder, Cache, Store};

use crate::error::BoxError;
use crate::message::Message;
use crate::transaction::Transaction;

/// Nodes watch each other, and fence a dead one's stores without waiting for their leases. So those
/// can be long, and an idle shard costs almost nothing.
const STORE_LEASE: Duration = Duration::from_secs(300);
/// A disk that cannot take this much counts as full.
const PROBE_BYTES: usize = 256 << 10;

pub type Function = Box<dyn Fn(&Transaction<'_>, &Message) -> Result<(), BoxError> + Send + Sync>;
pub type Customize = Arc<dyn Fn(Builder) -> Builder + Send + Sync>;

/// [`Consumer`](crate::Consumer) documents the fields.
#[derive(Clone)]
pub struct Settings {
    pub name: String,
    pub directory: PathBuf,
    /// The URL that each shard's own is made from.
    pub log: Option<String>,
    pub schema: String,
    pub rejects: Option<String>,
    pub skip_lost: bool,
    pub once: bool,
    pub lease: Duration,
    pub cache: Cache,
    pub customize: Customize,
}

impl Settings {
    /// Fails if this machine cannot write in the shard's directory.
    pub fn probe_directory(&self, partition: u32) -> io::Result<()> {
        let directory = self.directory.join(partition.to_string());
        fs::create_dir_all(&directory)?;
        tempfile::tempfile_in(directory)?.write_all(&vec![1; PROBE_BYTES])
    }

    pub fn store(&self, partition: u32) -> Builder {
        let directory = self.directory.join(partition.to_string());
        // If the directory was deleted while it was open, closing may have written a part of it
        // again. Without this file, that part would be refused as another program's.
        let _ = File::create_new(directory.join(pagewake::internals::LOCK));
        let builder = Store::builder(directory)
            .cache(self.cache.clone())
            .lease(STORE_LEASE);
        let log = self.log.as_deref().expect("a node that runs has a log");
        let (place, options) = log.split_at(log.find('?').unwrap_or(log.len()));
        let place = place.trim_end_matches('/');
        let builder = (self.customize)(builder).log(format!("{place}-{partition}{options}"));
        // A client of the store would become its owner whenever the shard moved away.
        pagewake::internals::exclusive(builder)
    }
}
