//! Which blocks have changed since a snapshot, so that the next one need hold no others.
//!
//! Each flush notes its blocks in the flushed state, which keeps the notes until the catalog names
//! a later snapshot. Noting too much costs only room.

use std::collections::BTreeMap;

use pagewake_proto::{ChangedBlocks, ChangedFile, FlushedState};
use pagewake_recoverylog::Bookmark;

use super::block_set::{self, BlockSet};

/// Beyond this, the notes of neighbouring flushes are merged.
const MAX_NOTES: usize = 64;

/// By the file's name.
#[derive(Default)]
pub struct Changed(pub BTreeMap<String, FileChanges>);

#[derive(Clone, Default)]
pub struct FileChanges {
    /// The least that the file was cut to.
    pub kept_blocks: Option<u64>,
    pub blocks: BlockSet,
}

impl Changed {
    pub fn add(&mut self, files: &[ChangedFile]) -> Option<()> {
        for file in files {
            let changes = self.0.entry(file.name.clone()).or_default();
            changes.kept_blocks = changes
                .kept_blocks
                .into_iter()
                .chain(file.kept_blocks)
                .min();
            changes.blocks |= block_set::from_runs(&file.runs)?;
        }
        Some(())
    }

    fn into_files(self) -> Vec<ChangedFile> {
        let file = |(name, changes): (String, FileChanges)| ChangedFile {
            name,
            kept_blocks: changes.kept_blocks,
            runs: block_set::to_runs(changes.blocks),
        };
        self.0.into_iter().map(file).collect()
    }
}

fn note_of(until_position: u64, files: Vec<ChangedFile>) -> ChangedBlocks {
    ChangedBlocks {
        until_position,
        blocks: files.iter().map(|file| block_set::count(&file.runs)).sum(),
        files,
    }
}

/// The position of the newest snapshot in the state's catalog, or zero.
fn newest_snapshot(state: &FlushedState) -> u64 {
    let newest = (state.catalog.as_ref()).and_then(|catalog| catalog.snapshots.last());
    newest.map_or(0, |newest| {
        Bookmark::from(&newest.bookmark).chain.position.get()
    })
}

/// Gives `next` those notes of `previous` that are still needed, and one of `files`.
pub fn note(previous: &FlushedState, next: &mut FlushedState, files: Vec<ChangedFile>) {
    let position = |state: &FlushedState| Bookmark::from(&state.bookmark).chain.position.get();
    let mut notes = previous.changed.clone();
    notes.push(note_of(position(next), files));
    let needless = notes.partition_point(|note| note.until_position <= newest_snapshot(next));
    let dropped = notes.drain(..needless).next_back();
    let since = dropped.map(|note| note.until_position);
    next.changed_since = since
        .or(previous.changed_since)
        .or(Some(position(previous)));
    // A file that is made again is noted as cut to nothing.
    let exists =
        |name: &String| (next.files.binary_search_by_key(&name, |file| &file.name)).is_ok();
    for note in &mut notes {
        note.files.retain(|file| exists(&file.name));
    }
    notes.retain(|note| !note.files.is_empty());
    if notes.len() > MAX_NOTES {
        let size = |at: &usize| notes[*at].blocks + notes[at + 1].blocks;
        let smallest = (0..notes.len() - 1).min_by_key(size).unwrap_or(0);
        let (mut merged, earlier) = (Changed::default(), notes.remove(smallest));
        match (merged.add(&earlier.files)).and_then(|()| merged.add(&notes[smallest].files)) {
            Some(()) => {
                notes[smallest] = note_of(notes[smallest].until_position, merged.into_files())
            }
            None => (notes, next.changed_since) = (Vec::new(), None),
        }
    }
    next.changed = notes;
}
