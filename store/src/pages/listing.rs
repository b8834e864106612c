//! Which table file holds each block, so that a cache miss need not go through RocksDB's lookup.
//!
//! RocksDB is flushed after every write, so until the next one its table files are exactly the
//! newest flushed state. They never change, so a listing of them stays right for that state even
//! after a compaction has replaced them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pagewake_client::open_file_limit;
use pagewake_proto::StoredFile;
use pagewake_recoverylog::{Environment, Machine};
use pagewake_vfs::Block;
use parking_lot::RwLock;
use rocksdb::{DBWithThreadMode, LiveFile, MultiThreaded};

use super::families::{BlockKey, family_name};
use super::table::Table;

/// The tables are listed once RocksDB has been asked for this many blocks, and some more for each
/// table, so that listing takes a small part of the time.
const LOOKUPS_PER_LISTING: u64 = 256;
const LOOKUPS_PER_TABLE: u64 = 16;
/// An open table keeps its room on the disk after a compaction, so it is not kept open for long.
const LIFETIME: Duration = Duration::from_secs(10);
/// Of the files that the process may open, one in this many is for tables.
const FILES_PER_TABLE: u64 = 8;

/// In all stores of this process.
static OPEN_TABLES: AtomicU64 = AtomicU64::new(0);

/// The latest listing of one page directory.
#[derive(Default)]
pub struct Listings {
    latest: Arc<RwLock<Option<Arc<Listing>>>>,
    lookups: AtomicU64,
    tables: AtomicU64,
}

pub struct Listing {
    /// RocksDB's sequence number, which each write raises.
    sequence: u64,
    /// For each file with a column family of its own, its levels from newest to oldest. The tables
    /// of a level are in order, and do not overlap.
    files: BTreeMap<u64, Vec<Vec<Arc<Listed>>>>,
}

struct Listed {
    path: PathBuf,
    blocks: RangeInclusive<u64>,
    table: OnceLock<Option<Table>>,
}

impl Listings {
    pub fn get(&self, sequence: u64) -> Option<Arc<Listing>> {
        let latest = self.latest.read();
        (latest.as_ref())
            .filter(|listing| listing.sequence == sequence)
            .cloned()
    }

    /// Notes that RocksDB has been asked for `blocks` of the state at `sequence`.
    pub fn note_lookups(
        &self,
        blocks: u64,
        rocks: &DBWithThreadMode<MultiThreaded>,
        (sequence, files): (u64, &[StoredFile]),
    ) {
        let due = LOOKUPS_PER_LISTING + LOOKUPS_PER_TABLE * self.tables.load(Ordering::Relaxed);
        if self.lookups.fetch_add(blocks, Ordering::Relaxed) + blocks < due {
            return;
        }
        self.lookups.store(0, Ordering::Relaxed);
        let live = rocks.live_files().unwrap_or_default();
        self.tables.store(live.len() as u64, Ordering::Relaxed);
        if live.is_empty() || rocks.latest_sequence_number() != sequence {
            return;
        }
        let earlier = self.latest.read().clone();
        let known = (earlier.iter()).flat_map(|listing| listing.files.values().flatten().flatten());
        let known: HashMap<_, _> = known.map(|listed| (&listed.path, listed)).collect();
        let list = |table: &&LiveFile| {
            let path = rocks.path().join(table.name.trim_start_matches('/'));
            let index = |key: &Option<Vec<u8>>| key.as_deref().map(BlockKey::index_of);
            let blocks = index(&table.start_key)?..=index(&table.end_key)?;
            Some(match known.get(&path) {
                Some(&listed) => listed.clone(),
                None => Arc::new(Listed {
                    path,
                    blocks,
                    table: OnceLock::new(),
                }),
            })
        };
        // RocksDB lists a family's tables in the order in which it searches them.
        let levels = |file: &StoredFile| {
            let family = family_name(file);
            let own = Vec::from_iter((live.iter()).filter(|t| t.column_family_name == family));
            let levels = own.chunk_by(|left, right| left.level == right.level && left.level > 0);
            let levels = levels.map(|level| level.iter().map(list).collect());
            Some((file.id, levels.collect::<Option<_>>()?))
        };
        let files = files.iter().filter(|file| !file.is_shared);
        let files = files.filter_map(levels).collect();
        self.keep(Listing { sequence, files });
    }

    fn keep(&self, listing: Listing) {
        let earlier = self.latest.write().replace(listing.into());
        if earlier.is_none() {
            let latest = Arc::downgrade(&self.latest);
            let expire = move || drop(latest.upgrade().and_then(|latest| latest.write().take()));
            Machine.spawn_after(LIFETIME, Box::new(expire));
        }
    }
}

/// Each method returns `None` if RocksDB has to be asked.
impl Listing {
    pub fn read_one(&self, file: u64, index: u64) -> Option<Option<Block>> {
        match self.locate(file, index)? {
            Some((table, entry)) => table.read_one(index, entry).map(Some),
            None => Some(None),
        }
    }

    /// Those of the blocks that exist.
    pub fn read_many(&self, file: u64, indexes: Range<u64>) -> Option<VecDeque<(u64, Block)>> {
        let mut places = Vec::with_capacity(indexes.clone().count());
        for index in indexes {
            places.extend((self.locate(file, index)?).map(|(table, entry)| (index, table, entry)));
        }
        let mut blocks = VecDeque::with_capacity(places.len());
        for run in places.chunk_by(|(index, table, entry), next| {
            (index + 1, entry + 1) == (next.0, next.2) && std::ptr::eq(*table, next.1)
        }) {
            let (first, table, entry) = run[0];
            table.read_run(first..first + run.len() as u64, entry, &mut blocks)?;
        }
        Some(blocks)
    }

    fn locate(&self, file: u64, index: u64) -> Option<Option<(&Table, u64)>> {
        for level in self.files.get(&file)? {
            let listed = level.get(level.partition_point(|listed| *listed.blocks.end() < index));
            if let Some(listed) = listed.filter(|listed| listed.blocks.contains(&index)) {
                let table = listed.table()?;
                if let Some(entry) = table.entry_of(index) {
                    return Some(Some((table, entry)));
                }
            }
        }
        Some(None)
    }
}

impl Listed {
    fn table(&self) -> Option<&Table> {
        let open = || {
            let allowed = open_file_limit() / FILES_PER_TABLE;
            let has_room = OPEN_TABLES.fetch_add(1, Ordering::Relaxed) < allowed;
            let table = has_room.then(|| Table::open(&self.path)).flatten();
            OPEN_TABLES.fetch_sub(table.is_none().into(), Ordering::Relaxed);
            table
        };
        self.table.get_or_init(open).as_ref()
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let is_open = self.table.get().is_some_and(Option::is_some);
        OPEN_TABLES.fetch_sub(is_open.into(), Ordering::Relaxed);
    }
}
