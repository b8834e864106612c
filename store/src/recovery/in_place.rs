//! Starting a page directory from a snapshot and the log after it, without fetching any block.

use std::sync::Arc;

use pagewake_proto::{FlushedState, Manifest};
use pagewake_recoverylog::{Bookmark, Player, Position};
use pagewake_vfs::Block;

use crate::config::{Progress, Tuning};
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::pages::partial::BlockSource;
use crate::pages::rocks_snapshot::RocksSnapshot;
use crate::pages::tail::Tail;
use crate::pages::version::Version;
use crate::snapshot::pack_set::PackSet;
use crate::snapshot::pins::ReaderPin;
use crate::snapshot::repository::SnapshotRepository;

/// The deferred patches are held in memory, so a longer tail than this many of the usual size is
/// replayed.
const MAX_DEFERRED_TAILS: u64 = 2;
/// A store of at most this part of a flush is fetched as it is opened.
const SMALL_PER_FLUSH: u64 = 4;

/// Fetching all of a small store takes no more round trips than one query would.
pub fn is_small(state: &FlushedState, tuning: &Tuning) -> bool {
    let sizes = state.files.iter().map(|file| file.size);
    sizes.fold(0, u64::saturating_add) <= tuning.dirty_bytes as u64 / SMALL_PER_FLUSH
}

/// The store as of one position: a snapshot, and the patches since.
pub struct InPlace {
    packs: PackSet,
    tail: Tail,
    _pin: Option<Arc<ReaderPin>>,
}

impl BlockSource for InPlace {
    fn fetch(&self, name: &str, indexes: &[u64], _: Position) -> Result<Vec<Option<Block>>> {
        (self.tail).read(name, indexes, |name, indexes| {
            self.packs.read(name, indexes)
        })
    }
}

impl InPlace {
    pub fn open(
        context: &StoreContext,
        repository: &SnapshotRepository,
        manifest: &Manifest,
        state: &FlushedState,
    ) -> Result<Self> {
        let config = &context.config;
        let pin = (config.pins && !is_small(state, &config.tuning))
            .then(|| ReaderPin::start(repository, manifest, &config.environment));
        Ok(Self {
            packs: PackSet::open(repository, manifest, config.tuning.dirty_bytes / 2)?,
            tail: Tail::new(&state.files),
            _pin: pin,
        })
    }

    /// Takes in the records after the snapshot, up to `last` at most, and makes the `empty` page
    /// directory a partial one. If that is at the head of the log, its player is returned with it.
    pub fn start(
        &mut self,
        context: &StoreContext,
        snapshot: &FlushedState,
        empty: RocksSnapshot,
        last: Position,
    ) -> Result<(RocksSnapshot, Option<Player>)> {
        let tuning = &context.config.tuning;
        let mut version = Version::with_state(empty.into(), snapshot);
        let mut bookmark = Bookmark::from(&snapshot.bookmark);
        let max_cost = match is_small(snapshot, tuning) {
            true => 0,
            false => (tuning.snapshot_tail_bytes).saturating_mul(MAX_DEFERRED_TAILS),
        };
        let (mut player, mut slot, mut done_bytes) = (context.player(bookmark), Vec::new(), 0);
        let is_at_head = loop {
            let cost = version.replay_cost - snapshot.replay_cost;
            if player.tip().chain.position >= last || cost >= max_cost {
                break false;
            }
            let played = match player.play_backlog().map_err(Error::from) {
                Ok(Some(played)) => played,
                Ok(None) => break slot.is_empty(),
                // The replay meets it again, and knows what to do.
                Err(error) if error.is_damage() => break false,
                Err(error) => return Err(error),
            };
            done_bytes += played.stored_bytes as u64;
            slot.extend(played.record.body);
            // A flushed state is always at the end of a slot.
            if let Some(end) = played.bookmark {
                (slot.drain(..)).try_for_each(|body| version.defer(&body, &mut self.tail))?;
                bookmark = end;
                (context.config.progress)(Progress::Replaying { done_bytes });
            }
        };
        let on_disk = version.flush_partial(bookmark, snapshot, &self.tail)?;
        Ok((on_disk, is_at_head.then_some(player)))
    }
}
