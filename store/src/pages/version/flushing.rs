//! When and how a version is flushed, and what has changed in the flushes so far.

use std::sync::Arc;

use pagewake_proto::{ChangedBlocks, ChangedFile, FlushedState, StoredFile};
use pagewake_recoverylog::{Bookmark, Position};
use pagewake_vfs::BLOCK_BYTES;

use super::{File, Version};
use crate::error::Result;
use crate::pages::block_set::{block_count, to_runs};
use crate::pages::changed::{self, Changed};
use crate::pages::layer::Layer;
use crate::pages::rocks_snapshot::RocksSnapshot;
use crate::pages::tail::Tail;

/// A flush may grow to this multiple of its usual size.
const MAX_FLUSH_GROWTH: usize = 4;
/// Within that limit, it grows to this part of the store's size.
const FLUSHES_PER_STORE: u64 = 32;

impl Version {
    /// Blocks gather beyond `usual_bytes`, up to a share of the cache, in two cases. A large store
    /// would otherwise get too many small table files. And small edits all over an index dirty many
    /// blocks, and soon dirty the same ones again, so those gather while they are cheap to replay.
    /// A replay does not do the latter, since its flushes delay no commits.
    pub(in crate::pages) fn is_flush_due(&self, usual_bytes: usize) -> bool {
        let dirty_bytes = self.dirty_blocks * BLOCK_BYTES;
        let is_lightly_edited =
            || self.has_recorded && self.replay_cost - self.frozen_cost < usual_bytes as u64;
        dirty_bytes >= usual_bytes
            && dirty_bytes
                >= match is_lightly_edited() {
                    true => self.largest_flush_bytes(usual_bytes),
                    false => self.table_bytes(usual_bytes),
                }
    }

    /// How many new blocks to write at a time.
    pub(in crate::pages) fn table_bytes(&self, usual_bytes: usize) -> usize {
        let share = (self.total_bytes() / FLUSHES_PER_STORE) as usize;
        share.clamp(usual_bytes, self.largest_flush_bytes(usual_bytes))
    }

    fn largest_flush_bytes(&self, usual_bytes: usize) -> usize {
        let share = self.on_disk.directory().cache.share_blocks() as usize * BLOCK_BYTES;
        share.clamp(usual_bytes, usual_bytes.saturating_mul(MAX_FLUSH_GROWTH))
    }

    /// Sets the dirty blocks aside for a flush, and returns the version to flush.
    pub(in crate::pages) fn freeze(&mut self) -> Self {
        (self.frozen_cost, self.dirty_blocks) = (self.replay_cost, 0);
        for file in self.files.values_mut() {
            file.frozen = std::mem::take(&mut file.dirty);
        }
        self.clone()
    }

    /// Everything but the blocks. `bookmark` must be at this version's position.
    pub fn state(&self, bookmark: Bookmark) -> FlushedState {
        let stored = |(name, file): (&Arc<str>, &File)| StoredFile {
            name: name.to_string(),
            id: file.id,
            size: file.size,
            ..StoredFile::default()
        };
        FlushedState {
            bookmark: Some(bookmark.into()),
            files: self.files.iter().map(stored).collect(),
            next_file_id: self.next_file_id,
            replay_cost: self.replay_cost,
            catalog: Some((*self.catalog).clone()),
            handoff: Some((*self.handoff).clone()),
            ..FlushedState::default()
        }
    }

    /// Writes a frozen version out. The log must hold `bookmark`, which is at its position.
    pub(in crate::pages) fn flush(&self, bookmark: Bookmark) -> Result<RocksSnapshot> {
        let (mut flushed, previous) = (self.state(bookmark), &self.on_disk.flushed);
        flushed.partial_since = previous.partial_since;
        for (stored, file) in flushed.files.iter_mut().zip(self.files.values()) {
            if let Some(old) = self.on_disk.stored(file.id) {
                stored.unfetched_start = old.unfetched_start;
                stored.unfetched_end = old.unfetched_end.min(file.frozen.kept_blocks);
            }
        }
        changed::note(previous, &mut flushed, self.changed_in(|file| &file.frozen));
        let layers = (self.files.values()).map(|file| (file.id, file.frozen.clone()));
        self.on_disk.advance(flushed, &layers.collect())
    }

    /// Writes the state of a version whose records were deferred to an empty page directory, which
    /// then lacks every block.
    pub fn flush_partial(
        &self,
        bookmark: Bookmark,
        snapshot: &FlushedState,
        tail: &Tail,
    ) -> Result<RocksSnapshot> {
        let mut flushed = self.state(bookmark);
        flushed.partial_since = self.position.get();
        for file in &mut flushed.files {
            file.unfetched_end = block_count(file.size);
        }
        changed::note(snapshot, &mut flushed, tail.changed());
        let layers = (self.files.values()).map(|file| (file.id, Layer::default()));
        self.on_disk.advance(flushed, &layers.collect())
    }

    fn changed_in(&self, layer: impl Fn(&File) -> &Layer) -> Vec<ChangedFile> {
        let changed = self.files.iter().map(|(name, file)| ChangedFile {
            name: name.to_string(),
            kept_blocks: match self.on_disk.stored(file.id) {
                Some(_) => Some(layer(file).kept_blocks).filter(|kept| *kept < u64::MAX),
                None => Some(0),
            },
            runs: to_runs(layer(file).blocks.keys().copied()),
        });
        (changed.filter(|file| file.kept_blocks.is_some() || !file.runs.is_empty())).collect()
    }

    /// At least all that has changed since `position`, if that is known.
    pub fn changed_since(&self, position: Position) -> Option<Changed> {
        let (flushed, mut changed) = (&self.on_disk.flushed, Changed::default());
        let known_since = Position::new(flushed.changed_since?);
        if !(known_since..=self.position).contains(&position) {
            return None;
        }
        for note in self.notes_after(position) {
            changed.add(&note.files)?;
        }
        changed.add(&self.changed_in(|file| &file.frozen))?;
        changed.add(&self.changed_in(|file| &file.dirty))?;
        Some(changed)
    }

    fn notes_after(&self, position: Position) -> impl Iterator<Item = &ChangedBlocks> {
        let notes = self.on_disk.flushed.changed.iter();
        notes.filter(move |note| note.until_position > position.get())
    }

    /// Roughly what the next snapshot has to hold.
    pub fn changed_bytes(&self) -> u64 {
        let newest = (self.catalog.snapshots.last()).map(|newest| Bookmark::from(&newest.bookmark));
        let notes = self.notes_after(newest.unwrap_or_default().chain.position);
        let blocks = notes.map(|note| note.blocks).sum::<u64>() + self.dirty_blocks as u64;
        self.total_bytes().min(blocks * BLOCK_BYTES as u64)
    }

    /// Switches to the RocksDB snapshot that now holds the frozen blocks, and drops them.
    pub(in crate::pages) fn finish_flush(&mut self, on_disk: RocksSnapshot) {
        self.on_disk = on_disk.into();
        for file in self.files.values_mut() {
            file.frozen = Layer::default();
        }
    }
}
