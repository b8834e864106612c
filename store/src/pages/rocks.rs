//! The page directory: RocksDB, with a column family for each generation of each file, up to a
//! point.
//!
//! RocksDB's own write-ahead log is off. Each state is written as one batch and one atomic flush,
//! so after a crash the directory holds some earlier state, whole. Only blocks that the earlier state
//! does not show can go ahead of the batch: those that a load appends, and those that were fetched.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fs, io};

use pagewake_proto::{FlushedState, StoredFile};
use pagewake_recoverylog::check_format;
use pagewake_recoverylog::file::{Fs, RealFs};
use pagewake_vfs::{BLOCK_BYTES, Block};
use parking_lot::{Mutex, RwLock};
use prost::Message;
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{
    BlockBasedOptions, BoundColumnFamily, ColumnFamilyDescriptor, DBCompressionType,
    DBWithThreadMode, IngestExternalFileOptions, LogLevel, MultiThreaded, Options, SstFileWriter,
    WriteOptions,
};

use super::block_set::block_count;
use super::exit_gate::{self, Pass};
use super::families::{BlockKey, DEFAULT_FAMILY, family_name};
use super::layer::MAX_FILE_BYTES;
use super::listing::Listings;
use crate::buffers::ALWAYS_MAPPED_BYTES;
use crate::cache::{Cache, Key, Membership};
use crate::directory::{Scratch, remove_tree};
use crate::error::{Error, ErrorKind, Result};

pub(super) type Rocks = DBWithThreadMode<MultiThreaded>;

/// RocksDB compacts a file once it has been flushed this many times.
const FLUSHES_PER_COMPACTION: i32 = 5;
/// Each of those compactions rewrites the first level, so that is kept small.
const FIRST_LEVEL_BYTES: u64 = 96 << 20;
pub(super) const FLUSHED_STATE_KEY: &[u8] = b"cut";
const INGESTED: &str = "ingested";
/// A mapped memtable takes address space however little it holds, so only the oldest files get one.
const MAX_MAPPED_MEMTABLES: usize = 8;
/// For each of the table files that are read side by side.
const READ_AHEAD_BYTES: usize = 128 << 10;

pub struct PageDirectory {
    pub(super) rocks: Rocks,
    /// Held while `rocks` closes, and so it comes next.
    closing: Option<Pass>,
    pub(super) path: PathBuf,
    pub(super) cache: Cache,
    cache_id: u64,
    _membership: Membership,
    pub(super) listings: Listings,
    pub(super) cache_hits: metrics::Counter,
    pub(super) cache_misses: metrics::Counter,
    /// Counts the flushes since opening. A read of an older state must not fill the cache.
    pub(super) newest_flush: RwLock<u64>,
    /// The state that RocksDB holds. Locked while it changes.
    pub(super) flushed: Mutex<FlushedState>,
    /// Set after a failed write. The next write then goes to a copy of this directory.
    pub(super) has_failed: AtomicBool,
    /// Set once that copy has taken over. It comes after `rocks`, so that RocksDB closes first.
    pub(super) obsolete: OnceLock<RemoveOnDrop>,
    /// Whatever must outlive RocksDB: the directory's lock, or a scratch directory.
    pub(super) keep: Arc<dyn Any + Send + Sync>,
}

impl Drop for PageDirectory {
    fn drop(&mut self) {
        self.closing = Some(Pass::new());
    }
}

pub(super) struct RemoveOnDrop(pub PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        remove_tree(&self.0);
    }
}

impl PageDirectory {
    /// Opens the directory, or creates an empty one.
    pub fn open(path: &Path, cache: Cache, keep: Arc<dyn Any + Send + Sync>) -> Result<Arc<Self>> {
        let _pass = Pass::new();
        let mut options = options();
        options.create_if_missing(!path.exists());
        let names = Rocks::list_cf(&options, path).unwrap_or_else(|_| vec![DEFAULT_FAMILY.into()]);
        let rocks = Rocks::open_cf_descriptors(&options, path, descriptors(&names));
        let directory = Self::wrap(rocks, path, cache, keep)?;
        let flushed = directory.flushed.lock().clone();
        // A crash can come between making or dropping a column family and the flush that records
        // it.
        for name in names.iter().filter(|name| *name != DEFAULT_FAMILY) {
            if !flushed.files.iter().any(|file| family_name(file) == *name) {
                directory.rocks.drop_cf(name).map_err(failure(path))?;
            }
        }
        remove_ingested(path)?;
        for file in flushed.files.iter().filter(|file| !file.is_shared) {
            directory.delete_beyond_end(file)?;
        }
        Ok(directory)
    }

    /// A crash can come between a load's blocks and the flush that records them. They would
    /// otherwise show in place of zeros once the file grows.
    fn delete_beyond_end(&self, file: &StoredFile) -> Result<()> {
        let family = self.family(&family_name(file))?;
        let [end, limit] =
            [file.size, MAX_FILE_BYTES].map(|size| BlockKey::new(file, block_count(size)));
        let delete = || {
            let mut beyond = self.rocks.raw_iterator_cf(&family);
            beyond.seek(&*end);
            if !beyond.valid() {
                return beyond.status();
            }
            (self.rocks).delete_range_cf_opt(&family, &*end, &*limit, &unlogged())?;
            self.rocks.flush_cf(&family)
        };
        delete().map_err(failure(&self.path))
    }

    /// Reads a directory that another process may be writing, through a copy whose table files are
    /// links. It fails if the writer deletes one meanwhile.
    pub fn observe(path: &Path, scratch: Scratch) -> Result<Arc<Self>> {
        let copy = scratch.path().join("pages");
        copy_live(path, &copy).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => damage(path, &cause).caused_by(cause),
            _ => Error::io("copy", path)(cause),
        })?;
        let _pass = Pass::new();
        let rocks = open_read_only(&copy, &options());
        Self::wrap(rocks, path, Cache::new(0), Arc::new(scratch))
    }

    fn wrap(
        rocks: Result<Rocks, rocksdb::Error>,
        path: &Path,
        cache: Cache,
        keep: Arc<dyn Any + Send + Sync>,
    ) -> Result<Arc<Self>> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        exit_gate::note_opening(rocks.is_ok());
        let rocks = rocks.map_err(failure(path))?;
        let stored = rocks.get(FLUSHED_STATE_KEY).map_err(failure(path))?;
        let flushed = match stored.as_deref() {
            None | Some([]) => FlushedState::default(),
            Some([version, flushed @ ..]) => {
                check_format(*version, format!("the page directory {}", path.display()))?;
                FlushedState::decode(flushed).map_err(|cause| damage(path, cause))?
            }
        };
        Ok(Arc::new(Self {
            rocks,
            closing: None,
            path: path.into(),
            _membership: cache.join(),
            cache,
            cache_id: OPENED.fetch_add(1, Ordering::Relaxed),
            listings: Listings::default(),
            cache_hits: metrics::counter!("pagewake_cache_hits_total"),
            cache_misses: metrics::counter!("pagewake_cache_misses_total"),
            newest_flush: RwLock::new(0),
            flushed: Mutex::new(flushed),
            has_failed: false.into(),
            obsolete: OnceLock::new(),
            keep,
        }))
    }

    /// Links the newest files into `target`, which must not exist.
    pub fn checkpoint(&self, target: &Path) -> Result<()> {
        let _pass = Pass::new();
        let made = Checkpoint::new(&self.rocks)
            .and_then(|checkpoint| checkpoint.create_checkpoint(target));
        made.map_err(failure(&self.path))
    }

    /// Adds blocks, in order, as one table file. A batch and a memtable would each copy them into
    /// fresh memory, which takes most of the time of a large write. And unless the file overlaps
    /// another, it goes to the last level, and needs no compaction.
    pub(super) fn ingest(
        &self,
        family: &Arc<BoundColumnFamily<'_>>,
        blocks: impl Iterator<Item = (BlockKey, Block)>,
    ) -> Result<()> {
        let mut blocks = blocks.peekable();
        if blocks.peek().is_none() {
            return Ok(());
        }
        let _pass = Pass::new();
        let (path, options) = (self.path.join(INGESTED), options());
        let write = || {
            let mut table = SstFileWriter::create(&options);
            table.open(&path)?;
            for (key, block) in blocks {
                table.put(&*key, &block[..])?;
            }
            table.finish()?;
            let mut moving = IngestExternalFileOptions::default();
            moving.set_move_files(true);
            (self.rocks).ingest_external_file_cf_opts(family, &moving, vec![&path])
        };
        let written = write().map_err(failure(&self.path));
        // Half a file could keep the disk full, and the next one must not be written through a link.
        remove_ingested(&self.path).and(written)
    }

    pub(super) fn family(&self, name: &str) -> Result<Arc<BoundColumnFamily<'_>>> {
        let missing = || damage(&self.path, format!("the column family {name} is missing"));
        self.rocks.cf_handle(name).ok_or_else(missing)
    }

    pub(super) fn cache_key(&self, file: u64, block: u64) -> Key {
        Key {
            directory: self.cache_id,
            file,
            block,
        }
    }
}

fn remove_ingested(directory: &Path) -> Result<()> {
    let path = directory.join(INGESTED);
    match fs::remove_file(&path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::io("delete", &path)(cause))
        }
        _ => Ok(()),
    }
}

pub(super) fn unlogged() -> WriteOptions {
    let mut options = WriteOptions::default();
    options.disable_wal(true);
    options
}

fn open_read_only(path: &Path, options: &Options) -> Result<Rocks, rocksdb::Error> {
    let names = Rocks::list_cf(options, path)?;
    Rocks::open_cf_descriptors_read_only(options, path, descriptors(&names), false)
}

/// RocksDB's manifest goes first, so that the table files it names are there or gone, never to
/// come.
pub(super) fn copy_live(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    let current = fs::read_to_string(from.join("CURRENT")).map_err(|cause| match cause.kind() {
        io::ErrorKind::InvalidData => io::Error::new(io::ErrorKind::NotFound, cause),
        _ => cause,
    })?;
    fs::write(to.join("CURRENT"), &current)?;
    let names = || RealFs.list(from);
    for name in names()?.iter().filter(|name| *name == current.trim()) {
        fs::copy(from.join(name), to.join(name))?;
    }
    for name in names()?.iter().filter(|name| name.ends_with(".sst")) {
        let (source, target) = (from.join(name), to.join(name));
        match fs::hard_link(&source, &target).or_else(|_| fs::copy(&source, &target).map(drop)) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
    }
    Ok(())
}

fn descriptors(names: &[String]) -> impl Iterator<Item = ColumnFamilyDescriptor> {
    let describe = |(older, name)| ColumnFamilyDescriptor::new(name, family_options(older));
    names.iter().enumerate().map(describe)
}

pub(super) fn family_options(older_families: usize) -> Options {
    let mut options = options();
    options.set_arena_block_size(match older_families {
        ..MAX_MAPPED_MEMTABLES => ALWAYS_MAPPED_BYTES,
        _ => 16 * BLOCK_BYTES,
    });
    options
}

fn options() -> Options {
    let mut table = BlockBasedOptions::default();
    // The page cache above does this job, without a lookup in each level.
    table.disable_cache();
    table.set_bloom_filter(10.0, false);
    // Indexes stay in memory, and this makes them a quarter of the size.
    table.set_index_block_restart_interval(16);
    // Part of the stored format: a newer RocksDB must not change it unasked.
    table.set_format_version(6);
    let mut options = Options::default();
    options.set_block_based_table_factory(&table);
    // The crate has no setters for these. Without the delay each table file is written again once
    // no reader pins an older snapshot, only to zero its sequence numbers. And whole keys in the
    // index tell a reader of the file which blocks it has.
    let mut options = options
        .get_options_from_string(
            "bottommost_file_compaction_delay=2592000;\
             block_based_table_factory={index_shortening=kNoShortening}",
        )
        .expect("RocksDB knows these options");
    options.set_atomic_flush(true);
    options.set_compression_type(DBCompressionType::None);
    options.set_level_zero_file_num_compaction_trigger(FLUSHES_PER_COMPACTION);
    options.set_max_bytes_for_level_base(FIRST_LEVEL_BYTES);
    options.set_compaction_readahead_size(READ_AHEAD_BYTES);
    // A table that went to the disk all at once would hold up the log's syncs.
    options.set_bytes_per_sync(1 << 20);
    options.set_max_open_files(512);
    options.set_max_file_opening_threads(2);
    // A reader of a live directory copies the manifest.
    options.set_max_manifest_file_size(256 << 10);
    options.set_manifest_preallocation_size(16 << 10);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(1);
    options.set_stats_dump_period_sec(0);
    options.set_stats_persist_period_sec(0);
    options
}

pub(super) fn damage(path: &Path, cause: impl std::fmt::Display) -> Error {
    let path = path.display();
    Error::damaged(format!("the page directory {path} is damaged: {cause}"))
}

pub(super) fn failure(path: &Path) -> impl FnOnce(rocksdb::Error) -> Error {
    // RocksDB passes on only the system's words for an error.
    const NO_ROOM: [&str; 3] = ["No space left", "quota exceeded", "File too large"];
    move |cause| {
        let text = cause.as_ref();
        let error = match cause.kind() {
            rocksdb::ErrorKind::IOError if !text.contains("No such file") => Error::new(
                ErrorKind::full_if(NO_ROOM.iter().any(|words| text.contains(words))),
                format!("cannot use the page directory {}: {cause}", path.display()),
            ),
            _ => damage(path, &cause),
        };
        error.caused_by(cause)
    }
}
