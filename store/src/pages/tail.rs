//! The patches that follow a snapshot, kept by block and applied only when the block is read.
//!
//! Replaying a patch needs its old block, and the patches of a few minutes can touch most of a
//! store. Deferring them lets a cold node open before it has fetched any block.
//!
//! A block is rebuilt from its newest patch backwards, by following each range of its bytes to
//! where it comes from. Following whole blocks instead would reach most of the store in WAL mode,
//! where each block of the WAL has parts of two pages.

use std::collections::BTreeMap;
use std::ops::Range;

use pagewake_proto::{Action, ChangedFile, FileChange, Patch, StoredFile};
use pagewake_vfs::{BLOCK_BYTES, Block, pieces};

use super::block_set::{block_count, to_runs};
use super::copy_references::source_file;
use super::delta::{self, Edit};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct Tail {
    /// The snapshot's files.
    names: Vec<String>,
    files: BTreeMap<String, File>,
    patches: Vec<Deferred>,
    edits: Vec<u8>,
    references: Vec<Reference>,
}

#[derive(Default)]
struct File {
    size: u64,
    /// Its place in `names`.
    in_snapshot: usize,
    /// How many of the snapshot's blocks are left.
    snapshot_blocks: u64,
    is_cut: bool,
    /// For each block, its newest patch.
    patches: BTreeMap<u64, usize>,
}

/// One version of one block.
#[derive(Clone, Copy)]
enum Origin {
    Zeros,
    Patch(usize),
    Snapshot { file: u32, block: u64 },
}

struct Deferred {
    old: Origin,
    edits: Range<usize>,
    references: Range<usize>,
    checksum: u32,
}

/// The part of a copy reference that reads one block.
struct Reference {
    covered: Range<usize>,
    origin: Origin,
    start: usize,
}

/// These bytes of some version of a block go to `target` in the block that is being rebuilt.
#[derive(Clone)]
struct Span {
    bytes: Range<usize>,
    target: usize,
}

impl Span {
    /// The part of this that lies in `range`.
    fn within(&self, range: Range<usize>) -> Option<Self> {
        let bytes = self.bytes.start.max(range.start)..self.bytes.end.min(range.end);
        (!bytes.is_empty()).then(|| Self {
            target: self.target + bytes.start - self.bytes.start,
            bytes,
        })
    }

    /// The same bytes in a block that has at `to` what this one has at `from`.
    fn moved(self, from: usize, to: usize) -> Self {
        let bytes = self.bytes.start - from + to..self.bytes.end - from + to;
        Self { bytes, ..self }
    }
}

/// Where the bytes of one block have yet to be looked for.
#[derive(Default)]
struct Search {
    in_patches: BTreeMap<usize, Vec<Span>>,
    in_snapshot: Vec<(u32, u64, Span)>,
}

impl Search {
    fn look_in(&mut self, origin: Origin, span: Span) {
        match origin {
            Origin::Zeros => {}
            Origin::Patch(number) => self.in_patches.entry(number).or_default().push(span),
            Origin::Snapshot { file, block } => self.in_snapshot.push((file, block, span)),
        }
    }

    /// Looks in the block that a patch edits: `old`, with these references laid over it.
    fn look_beneath(&mut self, old: Origin, references: &[Reference], span: Span) {
        let Some((top, below)) = references.split_last() else {
            return self.look_in(old, span);
        };
        if let Some(covered) = span.within(top.covered.clone()) {
            self.look_in(top.origin, covered.moved(top.covered.start, top.start));
        }
        for beside in [0..top.covered.start, top.covered.end..BLOCK_BYTES] {
            if let Some(part) = span.within(beside) {
                self.look_beneath(old, below, part);
            }
        }
    }
}

impl Tail {
    /// No patches yet, on a snapshot of these files.
    pub fn new(stored: &[StoredFile]) -> Self {
        let file = |(in_snapshot, stored): (usize, &StoredFile)| {
            let file = File {
                size: stored.size,
                in_snapshot,
                snapshot_blocks: block_count(stored.size),
                ..File::default()
            };
            (stored.name.clone(), file)
        };
        Self {
            names: stored.iter().map(|file| file.name.clone()).collect(),
            files: stored.iter().enumerate().map(file).collect(),
            ..Self::default()
        }
    }

    /// Takes a change that a version has accepted, in the steps that its replay would take.
    pub fn add(&mut self, change: &FileChange) {
        let name = &change.name;
        if change.action() != Action::Modify {
            self.files.remove(name);
        }
        if change.action() == Action::Delete {
            return;
        }
        let file = self.file(name);
        file.is_cut |= change.action() == Action::Create;
        if let Some(kept) = change.kept_blocks {
            (file.snapshot_blocks, file.is_cut) = (file.snapshot_blocks.min(kept), true);
            file.patches.split_off(&kept);
        }
        for patch in &change.patches {
            let number = self.defer(name, patch);
            self.file(name).patches.insert(patch.block, number);
        }
        self.file(name).size = change.size;
    }

    fn file(&mut self, name: &str) -> &mut File {
        self.files.entry(name.into()).or_default()
    }

    fn defer(&mut self, name: &str, patch: &Patch) -> usize {
        let (first_edit, first_reference) = (self.edits.len(), self.references.len());
        self.edits.extend_from_slice(&patch.edits);
        for reference in &patch.references {
            let (source, start) = (source_file(name, reference), reference.start as usize);
            for piece in pieces(reference.offset, reference.length as usize) {
                self.references.push(Reference {
                    covered: start + piece.in_buffer.start..start + piece.in_buffer.end,
                    origin: self.origin(&source, piece.index),
                    start: piece.in_block.start,
                });
            }
        }
        self.patches.push(Deferred {
            old: self.origin(name, patch.block),
            edits: first_edit..self.edits.len(),
            references: first_reference..self.references.len(),
            checksum: patch.checksum,
        });
        self.patches.len() - 1
    }

    fn origin(&self, name: &str, block: u64) -> Origin {
        let Some(file) = (self.files.get(name)).filter(|file| block < block_count(file.size))
        else {
            return Origin::Zeros;
        };
        match file.patches.get(&block) {
            Some(number) => Origin::Patch(*number),
            None if block < file.snapshot_blocks => Origin::Snapshot {
                file: file.in_snapshot as u32,
                block,
            },
            None => Origin::Zeros,
        }
    }

    /// What differs from the snapshot.
    pub fn changed(&self) -> Vec<ChangedFile> {
        let changed = |(name, file): (&String, &File)| ChangedFile {
            name: name.clone(),
            kept_blocks: file.is_cut.then_some(file.snapshot_blocks),
            runs: to_runs(file.patches.keys().copied()),
        };
        self.files.iter().map(changed).collect()
    }

    /// These blocks after the last patch. `snapshot` reads blocks of the snapshot, in order.
    pub fn read(
        &self,
        name: &str,
        indexes: &[u64],
        snapshot: impl Fn(&str, &[u64]) -> Result<Vec<Option<Block>>>,
    ) -> Result<Vec<Option<Block>>> {
        let misfit = |index| {
            Error::damaged(format!(
                "the records after a snapshot do not fit its block {index} of {name}"
            ))
        };
        let origins = Vec::from_iter(indexes.iter().map(|index| self.origin(name, *index)));
        let mut blocks = vec![None; indexes.len()];
        // By file and block of the snapshot: which of `blocks` take which of its bytes.
        let mut takers = BTreeMap::<u32, BTreeMap<u64, Vec<(usize, Span)>>>::new();
        for (at, origin) in origins.iter().enumerate() {
            let (mut search, bytes) = (Search::default(), 0..BLOCK_BYTES);
            search.look_in(*origin, Span { bytes, target: 0 });
            if !search.in_patches.is_empty() {
                let block = self.follow_patches(&mut search);
                blocks[at] = Some(block.ok_or_else(|| misfit(indexes[at]))?);
            }
            for (file, block, span) in search.in_snapshot {
                let of_file = takers.entry(file).or_default();
                of_file.entry(block).or_default().push((at, span));
            }
        }
        for (file, takers) in takers {
            let wanted = Vec::from_iter(takers.keys().copied());
            let found = snapshot(&self.names[file as usize], &wanted)?;
            for (old, takers) in found.into_iter().zip(takers.into_values()) {
                for (at, Span { bytes, target }) in takers {
                    match (&mut blocks[at], &old) {
                        (Some(new), Some(old)) => {
                            new.edit()[target..][..bytes.len()].copy_from_slice(&old[bytes])
                        }
                        (Some(_), None) => {}
                        (unpatched, _) => *unpatched = old.clone(),
                    }
                }
            }
        }
        for ((origin, block), index) in origins.iter().zip(&blocks).zip(indexes) {
            if let (Origin::Patch(number), Some(block)) = (origin, block)
                && crc32fast::hash(&block[..]) != self.patches[*number].checksum
            {
                return Err(misfit(*index));
            }
        }
        Ok(blocks)
    }

    /// A block with the bytes that the patches hold themselves. `None` if one is malformed.
    fn follow_patches(&self, search: &mut Search) -> Option<Block> {
        let (mut block, mut parts) = (Block::zeros(), Vec::new());
        let result = block.edit();
        while let Some((number, spans)) = search.in_patches.pop_last() {
            let patch = &self.patches[number];
            let references = &self.references[patch.references.clone()];
            parts.clear();
            delta::parse(&self.edits[patch.edits.clone()], |part, edit| {
                parts.push((part, edit))
            })?;
            for span in spans {
                let first = parts.partition_point(|(part, _)| part.end <= span.bytes.start);
                let touched = parts[first..].iter();
                for (part, edit) in touched.take_while(|(part, _)| part.start < span.bytes.end) {
                    match (span.within(part.clone()), edit) {
                        (Some(span), Edit::Old(start)) => search.look_beneath(
                            patch.old,
                            references,
                            span.moved(part.start, *start),
                        ),
                        (Some(span), Edit::Literal(literal)) => {
                            let Span { bytes, target } = span.moved(part.start, 0);
                            result[target..][..bytes.len()].copy_from_slice(&literal[bytes]);
                        }
                        _ => {}
                    }
                }
            }
        }
        Some(block)
    }
}
