//! Keeps `>= :since` from appending a row twice.
//!
//! Each run reads the rows at its offset again, and those within `lookback` of it. A sink that
//! merges does not mind. For one that appends, digests of those rows are saved with the offset.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::batch::Batch;
use crate::error::{Error, Result};
use crate::value::{OwnedValue, Value};

const MOST_ROWS: usize = 1_000_000;

/// Digests of appended rows, in runs that share a value of the updated column.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Recent(Vec<(OwnedValue, Vec<u64>)>);

/// How often each digest is still to be met in this run. Equal rows are each a row.
pub(super) struct Expected(HashMap<u64, u32>);

impl Recent {
    pub(super) fn expected(&self) -> Expected {
        let mut counts = HashMap::new();
        self.0
            .iter()
            .flat_map(|(_, digests)| digests)
            .for_each(|digest| *counts.entry(*digest).or_default() += 1);
        Expected(counts)
    }

    /// The rows of `batch` that are new, which are remembered from now on.
    pub(super) fn admit(
        &mut self,
        expected: &mut Expected,
        batch: &Batch,
        updated: usize,
    ) -> Batch {
        let mut encoded = Vec::new();
        batch.select((0..batch.len()).filter(|&row| {
            encoded.clear();
            batch
                .encode_row(row, &mut encoded)
                .expect("writing to memory");
            let digest = xxh3_64(&encoded);
            if let Some(count @ 1..) = expected.0.get_mut(&digest) {
                *count -= 1;
                return false;
            }
            match (self.0.last_mut(), batch.get(row, updated)) {
                (Some((last, digests)), value) if last.borrow() == value => digests.push(digest),
                (_, value) => self.0.push((value.to_owned(), vec![digest])),
            }
            true
        }))
    }

    /// Forgets the rows that a read from `floor` will not meet.
    pub(super) fn forget_below(&mut self, floor: Option<Value<'_>>) -> Result<()> {
        if let Some(floor) = floor {
            // The source's collation may tie or order texts otherwise than their bytes do.
            let folded = |value: Value<'_>| value.to_text().trim_end().to_lowercase();
            let lowest = folded(floor);
            self.0.retain(|(value, _)| match (value.borrow(), floor) {
                (value, _) if value.compare(floor).is_ge() => true,
                (value @ Value::Bytes(crate::value::Kind::Text, _), Value::Bytes(..)) => {
                    folded(value) == lowest
                }
                _ => false,
            });
        }
        if self
            .0
            .iter()
            .map(|(_, digests)| digests.len())
            .sum::<usize>()
            > MOST_ROWS
        {
            return Err(Error::config(format!(
                "over {MOST_ROWS} rows share the offset or lie within \"lookback\", too many to append exactly once"
            ))
            .hint("use load: merge, a shorter lookback, or a finer updated_column"));
        }
        Ok(())
    }
}
