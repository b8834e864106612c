//! A block as edits of its previous version.
//!
//! Edits build the new block from front to back. Each starts with a varint, `length << 2 | kind`,
//! and what they do not reach stays as it was.

use std::ops::Range;

use pagewake_vfs::BLOCK_BYTES;
use prost::encoding::{decode_varint, encode_varint};

type Bytes = [u8; BLOCK_BYTES];

const KEEP: usize = 0;
/// The bytes follow.
const LITERAL: usize = 1;
/// A varint follows: where in the old block the bytes are.
const MOVE: usize = 2;
const ZEROS: usize = 3;

/// Matches are found a word at a time. Shorter ones would hardly pay for their edit.
const WORD: usize = 8;
/// Inserting or deleting a cell shifts the later cell pointers by this much.
const POINTER_BYTES: usize = 2;
/// The old block is indexed only once this many bytes in a row have matched nothing nearby.
const INDEX_AFTER_BYTES: usize = 16;
const INDEX_STRIDE: usize = 4;
const INDEX_BITS: u32 = 11;
const USUAL_EDIT_BYTES: usize = 256;

/// Empty if the blocks are equal.
pub fn diff(old: &Bytes, new: &Bytes) -> Vec<u8> {
    let mut edits = Vec::with_capacity(USUAL_EDIT_BYTES);
    let mut index: Option<Box<[u16]>> = None;
    let (mut done, mut at) = (0, 0);
    while at + WORD <= BLOCK_BYTES {
        let wanted = word(new, at);
        let is_at = |source: &usize| *source <= BLOCK_BYTES - WORD && word(old, *source) == wanted;
        let was_free = word(old, at) == 0;
        let nearby = [at, at.wrapping_sub(POINTER_BYTES), at + POINTER_BYTES];
        let mut source = nearby.into_iter().find(is_at);
        // A new cell fills free space up to its neighbour, and its last word is not worth an index.
        let may_have_moved = || !was_free && word(old, at - WORD) != 0;
        if source.is_none() && wanted != 0 && at - done >= INDEX_AFTER_BYTES && may_have_moved() {
            let index = index.get_or_insert_with(|| index_words(old));
            source = Some(index[hash(wanted)].into()).filter(is_at);
        }
        let (kind, from, source) = match source {
            Some(source) if source == at => (KEEP, old, source),
            _ if wanted == 0 => (ZEROS, &pagewake_vfs::ZERO_BLOCK, at),
            Some(source) => (MOVE, old, source),
            None => {
                // New data is passed over faster the longer it goes on. An odd step still meets
                // every alignment of the index.
                at += if was_free {
                    WORD * (1 + (at - done) / 256)
                } else {
                    ((at - done) / 64) | 1
                };
                continue;
            }
        };
        let earlier = new[done..at].iter().rev().zip(from[..source].iter().rev());
        let back = earlier.take_while(|(left, right)| left == right).count();
        let length = back + common_prefix(&new[at..], &from[source..]);
        put_literal(&mut edits, &new[done..at - back]);
        done = at - back + length;
        at = done;
        if kind != KEEP || done < BLOCK_BYTES {
            put_edit(&mut edits, kind, length);
        }
        if kind == MOVE {
            encode_varint((source - back) as u64, &mut edits);
        }
    }
    if new[done..] != old[done..] {
        put_literal(&mut edits, &new[done..]);
    }
    edits
}

/// Edits that give `new` whatever the old block is.
pub(super) fn replace(new: &Bytes) -> Vec<u8> {
    let mut edits = Vec::new();
    put_literal(&mut edits, new);
    edits
}

/// Where a part of the new block comes from.
pub(super) enum Edit<'a> {
    /// The old block, from this offset on.
    Old(usize),
    Literal(&'a [u8]),
    Zeros,
}

/// Gives `visit` each part of the new block, in order. `None` if the edits are malformed.
pub(super) fn parse<'a>(
    mut edits: &'a [u8],
    mut visit: impl FnMut(Range<usize>, Edit<'a>),
) -> Option<()> {
    let take_number = |edits: &mut &[u8]| {
        u16::try_from(decode_varint(edits).ok()?)
            .ok()
            .map(usize::from)
    };
    let mut at = 0;
    while !edits.is_empty() {
        let header = take_number(&mut edits)?;
        let length = header >> 2;
        let fitting = |start: usize| (start + length <= BLOCK_BYTES).then_some(start);
        let edit = match header & 3 {
            KEEP => Edit::Old(at),
            LITERAL => Edit::Literal(edits.split_off(..length)?),
            MOVE => Edit::Old(fitting(take_number(&mut edits)?)?),
            _ => Edit::Zeros,
        };
        visit(fitting(at)?..at + length, edit);
        at += length;
    }
    visit(at..BLOCK_BYTES, Edit::Old(at));
    Some(())
}

/// Edits `new`, which must start as a copy of `old`. `None` if the edits are malformed.
pub fn apply(old: &Bytes, edits: &[u8], new: &mut Bytes) -> Option<()> {
    parse(edits, |part, edit| match edit {
        Edit::Old(start) if start == part.start => {}
        Edit::Old(start) => new[part.clone()].copy_from_slice(&old[start..][..part.len()]),
        Edit::Literal(bytes) => new[part].copy_from_slice(bytes),
        Edit::Zeros => new[part].fill(0),
    })
}

fn put_edit(edits: &mut Vec<u8>, kind: usize, length: usize) {
    encode_varint((length << 2 | kind) as u64, edits);
}

fn put_literal(edits: &mut Vec<u8>, bytes: &[u8]) {
    if !bytes.is_empty() {
        // With room for the few small edits that usually follow.
        edits.reserve(bytes.len() + 32);
        put_edit(edits, LITERAL, bytes.len());
        edits.extend_from_slice(bytes);
    }
}

fn word(bytes: &[u8], at: usize) -> u64 {
    bytes[at..]
        .first_chunk()
        .map_or(0, |word| u64::from_le_bytes(*word))
}

fn hash(word: u64) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - INDEX_BITS)) as usize
}

fn index_words(block: &Bytes) -> Box<[u16]> {
    let mut index = vec![0; 1 << INDEX_BITS].into_boxed_slice();
    for at in (0..=BLOCK_BYTES - WORD).step_by(INDEX_STRIDE) {
        index[hash(word(block, at))] = at as u16;
    }
    index
}

fn common_prefix(left: &[u8], right: &[u8]) -> usize {
    fn equal_chunks<const N: usize>(left: &[u8], right: &[u8]) -> usize {
        let pairs = left.as_chunks::<N>().0.iter().zip(right.as_chunks::<N>().0);
        pairs.take_while(|(left, right)| left == right).count() * N
    }
    let mut length = equal_chunks::<256>(left, right);
    length += equal_chunks::<16>(&left[length..], &right[length..]);
    length + equal_chunks::<1>(&left[length..], &right[length..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(rng: &mut fastrand::Rng) -> Bytes {
        std::array::from_fn(|_| rng.u8(..))
    }

    fn round_trip(old: &Bytes, new: &Bytes) -> usize {
        let edits = diff(old, new);
        let mut rebuilt = *old;
        apply(old, &edits, &mut rebuilt).unwrap();
        assert!(rebuilt == *new);
        assert_eq!(edits.is_empty(), old == new);
        edits.len()
    }

    #[test]
    fn any_change_round_trips() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let mut old = [0; BLOCK_BYTES];
        for _ in 0..5000 {
            let mut new = old;
            for _ in 0..rng.usize(..4) {
                let scale = 1 << rng.usize(..13);
                let length = rng.usize(..=scale);
                let last = BLOCK_BYTES - length;
                let mut place = || {
                    if rng.u8(..8) == 0 {
                        last
                    } else {
                        rng.usize(..=last)
                    }
                };
                let (to, from) = (place(), place());
                match rng.u8(..3) {
                    0 => rng.fill(&mut new[to..to + length]),
                    1 => new[to..to + length].fill(0),
                    _ => new.copy_within(from..from + length, to),
                }
            }
            assert!(round_trip(&old, &new) <= BLOCK_BYTES + 8);
            old = new;
        }
    }

    #[test]
    fn moved_bytes_are_not_logged_again() {
        let old = noise(&mut fastrand::Rng::with_seed(2));
        for (from, to) in [(20, 22), (22, 20), (1001, 2400), (2503, 900)] {
            let mut new = old;
            new.copy_within(from..from + 600, to);
            assert!(round_trip(&old, &new) <= 8, "{from} to {to}");
        }
    }

    #[test]
    fn edits_that_leave_the_block_are_refused() {
        let edit = |kind, length, rest: &[u8]| {
            let mut edits = Vec::new();
            put_edit(&mut edits, kind, length);
            edits.extend(rest);
            apply(&[0; BLOCK_BYTES], &edits, &mut [0; BLOCK_BYTES])
        };
        assert_eq!(edit(KEEP, BLOCK_BYTES + 1, &[]), None);
        assert_eq!(edit(LITERAL, 3, &[1, 2]), None);
        assert_eq!(edit(MOVE, BLOCK_BYTES, &[1]), None);
        assert_eq!(edit(MOVE, BLOCK_BYTES, &[0]), Some(()));
    }
}
