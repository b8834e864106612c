//! For Pagewake's own command, extension, simulator and tests. Nothing here is promised to stay.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pagewake_proto::ManifestFile;
use pagewake_recoverylog::file::FileLog;
use pagewake_recoverylog::{Backend, Environment, Position, copy_prefix};
use pagewake_vfs::{BLOCK_BYTES, FileSystem};

use crate::api::builder::Builder;
use crate::api::joined::Backing;
pub use crate::api::on_demand::serve;
use crate::api::standby::Standby;
pub use crate::api::status::as_json as status_json;
use crate::api::store::Store;
pub use crate::config::Tuning;
use crate::context::StoreContext;
pub use crate::directory::{LOCK, SERVE_LOG};
use crate::error::Result;
use crate::key::Key;
pub use crate::pages::delta;
use crate::pages::partial;
use crate::primary::freeing;
use crate::primary::state::Primary;
use crate::recovery::base::observe_pages;
pub use crate::snapshot::manifest::decode as decode_manifest;
use crate::snapshot::pack::Pack;
pub use crate::tools::contents::Contents;

pub fn tune(mut builder: Builder, tuning: Tuning) -> Builder {
    builder.0.tuning = tuning;
    builder
}

/// Keeps the store to one process: it has no socket, and a directory that is open is refused.
pub fn exclusive(mut builder: Builder) -> Builder {
    builder.0.is_exclusive = true;
    builder
}

/// Uses `backend` in place of the one that the log's URL names.
pub fn with_backend(mut builder: Builder, backend: Arc<dyn Backend>) -> Builder {
    builder.0.backend = Some(backend);
    builder
}

/// Has the store that `new` creates use the data key of `parent`.
pub fn with_data_key_of(mut new: Builder, parent: Builder) -> Result<Builder> {
    (new.0).inherit_data_key(&StoreContext::find_existing(parent.0)?)?;
    Ok(new)
}

/// Reads the contents of a key file.
pub fn parse_key(text: &[u8]) -> Result<Key> {
    Key::parse(text, "the text")
}

pub fn with_environment(mut builder: Builder, environment: Arc<dyn Environment>) -> Builder {
    builder.0.environment = environment;
    builder
}

/// Puts `wrap`'s result between a primary's connections and its VFS.
pub fn with_files(
    mut builder: Builder,
    wrap: impl Fn(Arc<dyn FileSystem>) -> Arc<dyn FileSystem> + Send + Sync + 'static,
) -> Builder {
    builder.0.wrap_files = Arc::new(wrap);
    builder
}

/// The owner's primary. It panics in a process that has joined another.
fn primary(store: &Store) -> &Primary {
    match &store.0 {
        Backing::Owner(owner) => &owner.open.primary,
        Backing::Joined(_) => panic!("another process owns the store"),
    }
}

/// Whether the store has stopped for good, where [`Store::check`] also fails during an outage.
pub fn check_running(store: &Store) -> Result<()> {
    match &store.0 {
        Backing::Owner(owner) => owner.open.primary.check(),
        Backing::Joined(joined) => Ok(joined.session().state().map(drop)?),
    }
}

/// Stops as a killed process would: queued records and dirty pages are lost.
pub fn crash(store: &Store) {
    primary(store).recorder.shut_down(Duration::MAX);
    if let Backing::Owner(owner) = &store.0 {
        let server = owner.server.lock().take();
        server.iter().for_each(|server| server.dismiss_all());
        primary(store).abandon();
    }
}

/// Stops as a killed process would: dirty pages are lost.
pub fn crash_standby(standby: &Standby) {
    standby.abandon();
}

/// Replays to the head of the log, on this thread.
pub fn catch_up(standby: &Standby) -> Result<()> {
    standby.catch_up()
}

/// Does what a primary does when its log is full.
pub fn free_log_space(store: &Store) -> Result<bool> {
    freeing::free_log_space(&primary(store).context)
}

/// What the primary's page directory lacks.
pub fn unfetched_bytes(store: &Store) -> Result<u64> {
    primary(store).page_store.unfetched_bytes()
}

/// Reads each block of a pack that ends in an index of `index_bytes`, and counts those.
pub fn read_pack(bytes: &[u8], index_bytes: usize) -> Result<u64> {
    let index = &bytes[bytes.len().saturating_sub(index_bytes)..];
    let entry = ManifestFile {
        size: bytes.len() as u64,
        index_bytes: index.len() as u64,
        index_checksum: xxhash_rust::xxh3::xxh3_64(index),
        ..ManifestFile::default()
    };
    let (pack, mut zstd, mut count) = (Pack::open(entry, index, None)?, Default::default(), 0);
    for (name, blocks) in pack.files() {
        for index in blocks {
            let (frame, in_frame) = pack.locate(name, index).expect("a pack has its own blocks");
            let frame = &pack.frames[frame];
            let stored = &bytes[frame.bytes.start as usize..frame.bytes.end as usize];
            let decoded = pack.decode(frame, stored, &mut zstd)?;
            count += u64::from(!decoded[in_frame * BLOCK_BYTES..][..BLOCK_BYTES].is_empty());
        }
    }
    Ok(count)
}

/// What the page directory in a reader's store lacks, where the reader's status tells of its own.
pub fn unfetched_in_directory(reader: &Standby) -> Option<u64> {
    let context = reader.context();
    let pages = observe_pages(context, &context.directory.pages()?).ok()?;
    Some(partial::unfetched_bytes(&pages.flushed))
}

/// Makes the file log `to`, as a crash right after position `last` would have left `from`.
pub fn cut_log(from: &Path, to: &Path, last: Position) -> Result<()> {
    let [from, to] = [from, to].map(|path| FileLog::new(path.into()));
    Ok(copy_prefix(Arc::new(from), &to, last)?)
}

/// Refuses what [`Store::import`] would, before any store is opened.
pub fn check_import(name: &str, file: &Path) -> Result<()> {
    crate::tools::import::open_source(name, file).map(drop)
}
