//! Bytes that a patch takes from elsewhere in its database or in the WAL, so that a frame is logged
//! as an edit of its page, and a checkpoint as a reference to the frame.

use pagewake_proto::Loan;
use pagewake_vfs::{BLOCK_BYTES, Block, Blocks, Origin, View, names};

use super::Image;
use super::image::MAX_FILE_BYTES;
use crate::Result;

/// A block has parts of at most nine frames, of the smallest pages.
const MOST_LOANS: usize = 16;

/// Leaves out what lies past the end of its file, as a new page does.
pub fn worth_taking(image: &Image, name: &str, origins: Vec<Origin>) -> Vec<Loan> {
    let loans = origins.into_iter().map(|Origin { in_block, source }| Loan {
        start: in_block.start as u32,
        length: in_block.len() as u32,
        is_from_wal: source.is_in_wal,
        offset: source.offset,
    });
    let exists =
        |loan: &Loan| (image.stat(&lender(name, loan))).is_some_and(|file| loan.offset < file.size);
    loans.filter(exists).take(MOST_LOANS).collect()
}

pub fn are_possible(loans: &[Loan]) -> bool {
    let fits = |loan: &Loan| {
        u64::from(loan.start) + u64::from(loan.length) <= BLOCK_BYTES as u64
            && loan.offset <= MAX_FILE_BYTES
    };
    loans.len() <= MOST_LOANS && loans.iter().all(fits)
}

/// `old` is fetched only if some of it may show.
pub fn lay_over(
    image: &Image,
    name: &str,
    old: impl FnOnce() -> Result<Option<Block>>,
    loans: &[Loan],
) -> Result<Block> {
    let is_covered = loans.iter().any(|loan| loan.length as usize == BLOCK_BYTES);
    let old = if is_covered { None } else { old()? };
    let mut block = old.unwrap_or_else(Block::zeros);
    let bytes = block.edit();
    for loan in loans {
        let part = &mut bytes[loan.start as usize..][..loan.length as usize];
        image.read_at(&lender(name, loan), part, loan.offset)?;
    }
    Ok(block)
}

fn lender(borrower: &str, loan: &Loan) -> String {
    let database = names::role(borrower).1;
    match loan.is_from_wal {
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
    use crate::ErrorKind;
    use crate::pages::{Cache, PageDirectory};

    /// Makes a file of zeros, out of loans from a WAL that does not exist.
    fn replay(start: u32, length: u32, offset: u64, count: usize) -> Result<(), ErrorKind> {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("pages");
        let mut image =
            Image::new(PageDirectory::open(&path, Cache::new(0), Arc::new(())).unwrap());
        let loan = Loan {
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
                loans: vec![loan; count],
                ..Patch::default()
            }],
            ..FileChange::default()
        };
        let changes = Changes {
            files: vec![file],
            commit: true,
        };
        image.replay(&changes).map_err(|error| error.kind())
    }

    #[test]
    fn an_impossible_loan_is_damage() {
        assert_eq!(replay(96, 4000, MAX_FILE_BYTES, MOST_LOANS), Ok(()));
        for (start, length, offset, count) in [
            (97, 4000, 0, 1),
            (u32::MAX, 2, 0, 1),
            (0, 4096, u64::MAX, 1),
            (0, 1, 0, MOST_LOANS + 1),
        ] {
            assert_eq!(
                replay(start, length, offset, count),
                Err(ErrorKind::Damaged)
            );
        }
    }
}
