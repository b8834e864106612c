//! Bytes that a patch takes from elsewhere in its database or in the WAL, so that a frame is logged
//! as an edit of its page, and a checkpoint as a reference to the frame.

use pagewake_proto::CopyReference;
use pagewake_vfs::{BLOCK_BYTES, Block, Origin, View, names, pieces};

use super::layer::MAX_FILE_BYTES;
use crate::error::Result;

/// A block has parts of at most nine frames, of the smallest pages.
const MAX_REFERENCES: usize = 16;

/// Leaves out what lies past the end of its file, as a new page does.
pub fn from_origins(version: &impl View, name: &str, origins: Vec<Origin>) -> Vec<CopyReference> {
    let reference = |Origin { in_block, source }| CopyReference {
        start: in_block.start as u32,
        length: in_block.len() as u32,
        is_from_wal: source.is_in_wal,
        offset: source.offset,
    };
    let references = origins.into_iter().map(reference);
    let exists = |reference: &CopyReference| {
        (version.stat(&source_file(name, reference)))
            .is_some_and(|file| reference.offset < file.size)
    };
    references.filter(exists).take(MAX_REFERENCES).collect()
}

pub fn are_valid(references: &[CopyReference]) -> bool {
    let fits = |reference: &CopyReference| {
        u64::from(reference.start) + u64::from(reference.length) <= BLOCK_BYTES as u64
            && reference.offset <= MAX_FILE_BYTES
    };
    references.len() <= MAX_REFERENCES && references.iter().all(fits)
}

/// `old` is fetched only if some of it may show.
pub fn lay_over(
    version: &impl View,
    name: &str,
    old: impl FnOnce() -> Result<Option<Block>>,
    references: &[CopyReference],
) -> Result<Block> {
    let old = if cover_all(references) { None } else { old()? };
    let mut block = old.unwrap_or_else(Block::zeros);
    let bytes = block.edit();
    for reference in references {
        let part = &mut bytes[reference.start as usize..][..reference.length as usize];
        version.read_at(&source_file(name, reference), part, reference.offset)?;
    }
    Ok(block)
}

fn cover_all(references: &[CopyReference]) -> bool {
    (references.iter()).any(|reference| reference.length as usize == BLOCK_BYTES)
}

/// The blocks that are read to patch block `index` of `name`, each with its file.
pub fn blocks_read(name: &str, index: u64, references: &[CopyReference]) -> Vec<(String, u64)> {
    let mut blocks = Vec::from_iter((!cover_all(references)).then(|| (name.into(), index)));
    for reference in references {
        let parts = pieces(reference.offset, reference.length as usize);
        blocks.extend(parts.map(|part| (source_file(name, reference), part.index)));
    }
    blocks
}

pub fn source_file(target: &str, reference: &CopyReference) -> String {
    let database = names::role(target).1;
    match reference.is_from_wal {
        true => names::wal(database),
        false => database.into(),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pagewake_proto::{Action, Changes, FileChange, Patch};
    use pagewake_vfs::ZERO_BLOCK;

    use super::*;
    use crate::pages::rocks_snapshot::RocksSnapshot;
    use crate::pages::version::Version;
    use crate::{Cache, ErrorKind};

    /// Makes a file of zeros, out of copy references from a WAL that does not exist.
    fn replay(start: u32, length: u32, offset: u64, count: usize) -> Result<(), ErrorKind> {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("pages");
        let mut version =
            Version::new(RocksSnapshot::open(&path, Cache::new(0), Arc::new(())).unwrap());
        let reference = CopyReference {
            start,
            length,
            is_from_wal: true,
            offset,
        };
        let file = FileChange {
            name: "main.db".into(),
            action: Action::Create.into(),
            size: BLOCK_BYTES as u64,
            patches: vec![Patch {
                checksum: crc32fast::hash(&ZERO_BLOCK),
                references: vec![reference; count],
                ..Patch::default()
            }],
            ..FileChange::default()
        };
        let changes = Changes {
            files: vec![file],
            commit: true,
        };
        version.replay(&changes).map_err(|error| error.kind())
    }

    #[test]
    fn an_impossible_reference_is_damage() {
        assert_eq!(replay(96, 4000, MAX_FILE_BYTES, MAX_REFERENCES), Ok(()));
        for (start, length, offset, count) in [
            (97, 4000, 0, 1),
            (u32::MAX, 2, 0, 1),
            (0, 4096, u64::MAX, 1),
            (0, 1, 0, MAX_REFERENCES + 1),
        ] {
            assert_eq!(
                replay(start, length, offset, count),
                Err(ErrorKind::Damaged)
            );
        }
    }
}
