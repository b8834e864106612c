//! Changes to one file that have not been sealed into a record.

use std::collections::BTreeMap;
use std::ops::Range;

use super::frames::{Copied, Source};
use crate::block::{BLOCK_BYTES, Block, ZERO_BLOCK, pieces};
use crate::error::Result;

#[derive(Clone)]
pub struct Overlay {
    /// This is a new generation of the file, with nothing below it.
    pub created: bool,
    /// Set by a truncation: blocks below the overlay count only up to this index.
    pub kept_blocks: Option<u64>,
    pub blocks: BTreeMap<u64, Block>,
    /// For some blocks, the parts that are more like bytes elsewhere than like what they replace.
    pub origins: BTreeMap<u64, Vec<Origin>>,
    pub size: u64,
}

#[derive(Clone)]
pub struct Origin {
    pub in_block: Range<usize>,
    pub source: Source,
}

/// Fetches a block from below an overlay.
pub(super) type Below<'a> = &'a dyn Fn(u64) -> Result<Option<Block>>;

impl Overlay {
    pub(super) fn over(size: u64) -> Self {
        Self {
            created: size == 0,
            kept_blocks: None,
            blocks: BTreeMap::new(),
            origins: BTreeMap::new(),
            size,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.blocks.len() * BLOCK_BYTES
    }

    /// Whether the block at `index` comes from the layer below, if the overlay lacks it.
    pub fn shows_below(&self, index: u64) -> bool {
        !self.created && self.kept_blocks.is_none_or(|kept| index < kept)
    }

    /// The block, or `None` if it has to be read from the layer below.
    pub(super) fn get(&self, index: u64) -> Option<Option<Block>> {
        match self.blocks.get(&index) {
            Some(block) => Some(Some(block.clone())),
            None => (!self.shows_below(index)).then_some(None),
        }
    }

    pub(super) fn write(
        &mut self,
        bytes: &[u8],
        offset: u64,
        copied: Option<Copied>,
        below: Below<'_>,
    ) -> Result<()> {
        // Reading a block can fail, and half a WAL frame could complete the bytes of an old one.
        let ends = pieces(offset, bytes.len()).filter(|piece| piece.in_block.len() < BLOCK_BYTES);
        for piece in ends {
            self.edit(piece.index, below)?;
        }
        if let Some(copied) = copied {
            self.note_origin(copied);
        }
        for piece in pieces(offset, bytes.len()) {
            let part = &bytes[piece.in_buffer];
            if let Ok(whole) = <&[u8; BLOCK_BYTES]>::try_from(part) {
                self.blocks.insert(piece.index, Block::copy_of(whole));
            } else {
                self.edit(piece.index, below)?[piece.in_block].copy_from_slice(part);
            }
        }
        self.size = self.size.max(offset + bytes.len() as u64);
        Ok(())
    }

    fn note_origin(&mut self, Copied { at, length, source }: Copied) {
        for piece in pieces(at, length) {
            let origins = self.origins.entry(piece.index).or_default();
            origins.retain(|earlier| earlier.in_block != piece.in_block);
            origins.push(Origin {
                in_block: piece.in_block,
                source: Source {
                    offset: source.offset + piece.in_buffer.start as u64,
                    ..source
                },
            });
        }
    }

    /// This can follow the write that decides a commit, so it must not fail. If the last block cannot
    /// be read, all of that block stays. SQLite goes by its headers, and ignores the extra bytes.
    pub(super) fn truncate(&mut self, mut size: u64, below: Below<'_>) {
        if size < self.size {
            let kept = size.div_ceil(BLOCK_BYTES as u64);
            let last_bytes = (size % BLOCK_BYTES as u64) as usize;
            if last_bytes > 0 {
                match self.edit(kept - 1, below) {
                    Ok(last) => last[last_bytes..].fill(0),
                    Err(_) => size = self.size.min(kept * BLOCK_BYTES as u64),
                }
            }
            self.keep(kept);
        }
        self.size = size;
    }

    /// Merges in a newer overlay.
    pub(super) fn absorb(&mut self, mut upper: Self) {
        if let Some(kept) = upper.kept_blocks {
            self.keep(kept);
        }
        self.blocks.append(&mut upper.blocks);
        self.size = upper.size;
    }

    /// Forgets the blocks that hold the same as what lies below.
    pub(super) fn prune(&mut self, below: Below<'_>) -> Result<()> {
        let mut unchanged = Vec::new();
        for (index, block) in &self.blocks {
            if self.shows_below(*index)
                && below(*index)?.as_deref().unwrap_or(&ZERO_BLOCK) == &**block
            {
                unchanged.push(*index);
            }
        }
        for index in unchanged {
            self.blocks.remove(&index);
        }
        Ok(())
    }

    fn keep(&mut self, kept: u64) {
        self.blocks.split_off(&kept);
        self.origins.split_off(&kept);
        self.kept_blocks = Some(self.kept_blocks.map_or(kept, |earlier| earlier.min(kept)));
    }

    fn edit(&mut self, index: u64, below: Below<'_>) -> Result<&mut [u8; BLOCK_BYTES]> {
        let is_new = !self.blocks.contains_key(&index);
        let old = match is_new && self.shows_below(index) {
            true => below(index)?,
            false => None,
        };
        let block = self.blocks.entry(index);
        Ok(block
            .or_insert_with(|| old.unwrap_or_else(Block::zeros))
            .edit())
    }
}
