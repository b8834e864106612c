//! What is saved with each batch of rows. This is a stored format: JSON, versioned by `format`.

use std::collections::BTreeMap;

use pagewake_consumer::internals::Checkpoint;
use pagewake_etl_core::data::{Kind, OwnedValue, Value};
use pagewake_etl_core::error::{Error, Result};
use pagewake_etl_core::schema::{Attachment, TableName};
use pagewake_etl_core::sql::{joined, list};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct State {
    format: u32,
    /// The pipe's last reset that this state has obeyed.
    pub epoch: i64,
    /// The identity of the source's database.
    pub system: String,
    /// A digest of the table's name or the query's text.
    pub relation: String,
    /// Rows written, in all runs.
    pub rows: u64,
    pub ownership: Option<Ownership>,
    pub table: TableState,
    /// The last `--full` that has been obeyed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub full_request: Option<i64>,
    pub runs_since_full: u64,
    /// The full run that is under way.
    pub run: Option<Run>,
    pub since: Option<Since>,
    pub recent: Recent,
    /// The last integer key that a finished run has appended.
    pub tail: Option<i64>,
    /// The keys below `tail` that have not been seen, and may yet be committed.
    pub gaps: Vec<Range>,
    /// What is left of the gaps that were too many to keep.
    pub forgotten_gaps: ForgottenGaps,
    /// The columns by which rows are known to have been appended.
    pub identity: Vec<String>,
    /// Their types when those rows were appended. The first release recorded none.
    pub identity_types: Vec<String>,
    /// What the cursor's notes are, if it has any.
    pub notes: Option<NoteKind>,
    /// A full run has ended. Without an offset the next one reads all rows again, but deletes none.
    pub is_loaded: bool,
    /// The next full run is only to refresh values, and deletes nothing.
    pub keeps_rows: bool,
    /// A receiver's state fields.
    pub fields: BTreeMap<String, OwnedValue>,
    /// How far each partition of a stream has been read.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub offsets: BTreeMap<u32, Checkpoint>,
    /// The indexes, views, triggers and virtual tables copied from SQLite.
    pub objects: Vec<String>,
    /// The table's rows are those at the pipe's position in its source's log, as long as the
    /// source's table has this digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub followed: Option<String>,
    /// In the cursor of a whole pipe that follows a log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub following: Option<Following>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Following {
    /// What the source knows the pipe by.
    pub name: String,
    /// The source's URL without secrets, while it may have a slot by that name.
    pub address: Option<String>,
    pub position: Option<String>,
    /// When the position and the figures below were saved.
    pub as_of: Option<String>,
    pub lag_millis: u64,
    pub retained_bytes: Option<u64>,
}

/// Of the keys from 1 to `last`, this many were `unused` when they were read.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForgottenGaps {
    pub last: i64,
    pub unused: i64,
}

/// What is known of a sink's table.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TableState {
    /// A digest of the source's columns, types and key. The first release recorded none.
    pub shape: String,
    /// The source's table, if this is a tap's copy of it.
    pub origin: Option<TableName>,
    /// The `schema`, or the empty text, of the tap that last found it in the catalog.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listed_in: Option<String>,
    /// What the pipe made the table from. `None` if the user made it.
    pub layout: Option<Layout>,
    /// The layout of the table that is being built to replace it.
    pub rebuilding: Option<Layout>,
    /// During the swap, where DDL commits by itself: what the user had attached to the old table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swapping: Option<Vec<Attachment>>,
    /// A digest of the columns of the table in which a full run's rows wait to replace this one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub staged: Option<String>,
    pub indexes: Vec<CarriedIndex>,
    /// By column: a fingerprint of the mask that its rows have, or are being given.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub masks: BTreeMap<String, String>,
    /// If it has masks: the columns that were last copied, in the source's order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
}

/// A table's definition, in parts that can be compared.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// Each one's name and definition.
    pub columns: Vec<(String, String)>,
    pub key: Vec<String>,
    /// A digest of all else: its foreign keys, or the whole of a SQLite source's own DDL.
    pub rest: String,
}

/// An index that the pipe has created, or has tried to.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct CarriedIndex {
    /// Its `CREATE INDEX`, under the source's name for it.
    pub definition: String,
    /// `None` if the sink refused it.
    pub name: Option<String>,
}

/// Whose rows are in a sink's table, and so which of them a full run may delete.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Ownership {
    /// The pipe made it from the source's own DDL.
    Copy,
    /// It was empty when the pipe first met it.
    Sole,
    /// It has other rows too. The keys that the pipe has written are kept in a table of their own.
    Shared,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Since {
    pub column: String,
    pub value: OwnedValue,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub pass: Pass,
    /// Whether it ends by deleting what it did not see.
    pub sweep: bool,
    pub read: u64,
}

/// How a full run goes through its relation.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pass {
    /// In the order of a unique key.
    Keyed {
        order: Vec<String>,
        ranges: Vec<Range>,
    },
    /// Through the key ranges whose checksums differ. These fields are only for people to read.
    Compared {
        order: Vec<String>,
        ranges: Vec<Range>,
    },
    /// In the order of the updated column, with `since` as its cursor.
    Ordered,
    /// With one cursor that cannot be saved.
    Single,
}

/// The keys above `after`, up to and including `last`. `None` is no bound.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Range {
    pub after: Option<Vec<OwnedValue>>,
    pub last: Option<i64>,
}

impl State {
    pub fn decode(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let unreadable = |error| Error::failed(format!("its saved cursor cannot be read: {error}"));
        let version: Version = serde_json::from_str(json).map_err(unreadable)?;
        match version.format {
            FORMAT => serde_json::from_str(json).map_err(unreadable),
            newer => Err(Error::config(format!(
                "its saved cursor has format {newer}, and this version reads {FORMAT}"
            ))
            .hint("use a newer Pagewake")),
        }
    }

    pub fn encode(&mut self) -> String {
        self.format = FORMAT;
        serde_json::to_string(self).expect("state is plain data")
    }

    /// Forgets where the source was, but not what was done to the sink.
    pub fn rewind(&mut self) {
        let old = std::mem::take(self);
        (self.epoch, self.rows, self.ownership) = (old.epoch, old.rows, old.ownership);
        (self.objects, self.table) = (old.objects, old.table);
        self.following = old.following.map(|old| Following {
            name: old.name,
            address: old.address,
            ..Following::default()
        });
    }

    /// Has the next run read its relation from the start. A receiver's state is not affected.
    pub fn read_again(&mut self) {
        (self.run, self.since, self.is_loaded) = (None, None, false);
        self.followed = None;
        self.forget_appended();
    }

    pub fn forget_appended(&mut self) {
        (self.tail, self.recent, self.notes) = (None, Recent::default(), None);
        self.forget_gaps();
        self.identity.clear();
        self.identity_types.clear();
    }

    /// Ends an appending run by rowids, which cannot be resumed. If it kept no digests, as the
    /// first release did not, its place becomes the `tail`.
    pub fn restart_by_rowid(&mut self) {
        if let Some(Pass::Keyed { ranges, .. }) = self.run.take().map(|run| run.pass)
            && self.notes.is_none()
        {
            let last_read = ranges.first().and_then(|range| range.start()?.as_int());
            self.tail = self.tail.max(last_read);
        }
    }

    /// Drops the notes if they are checksums, and says whether they were.
    pub fn forget_checksums(&mut self) -> bool {
        let is_checksums = |kind: &mut NoteKind| *kind == NoteKind::Checksums;
        self.notes.take_if(is_checksums).is_some()
    }

    pub fn is_reading_by_key(&self) -> bool {
        matches!(self.pass(), Some(Pass::Keyed { .. }))
    }

    /// How the full run that is under way reads.
    pub fn pass(&self) -> Option<&Pass> {
        self.run.as_ref().map(|run| &run.pass)
    }

    pub fn forget_gaps(&mut self) {
        (self.gaps, self.forgotten_gaps) = Default::default();
    }

    /// Whether the next run depends on what earlier ones have read.
    pub fn has_cursor(&self) -> bool {
        self.notes == Some(NoteKind::Delivered)
            || self.run.is_some()
            || self.since.is_some()
            || self.tail.is_some()
            || !self.fields.is_empty()
            || !self.offsets.is_empty()
    }

    /// Where the next read starts, for people.
    pub fn describe(&self) -> Option<String> {
        if let Some(Pass::Keyed { order, ranges } | Pass::Compared { order, ranges }) = self.pass()
        {
            let range = |range: &Range| match &range.after {
                Some(key) => list(key.iter().map(|value| value.borrow().to_string())),
                None => "start".to_owned(),
            };
            let ranges = joined(ranges.iter().map(range), " | ");
            return Some(format!("{} > {ranges}", list(order)));
        }
        let since = |since: &Since| format!("{} >= {}", since.column, since.value.borrow());
        let field = |(name, value): (_, &OwnedValue)| format!("{name} = {}", value.borrow());
        let tail = self.tail.map(|key| format!("key > {key}"));
        let offsets = self.offsets.values().map(Checkpoint::to_string);
        let parts = self.since.iter().map(since).chain(tail).chain(offsets);
        Some(list(parts.chain(self.fields.iter().map(field)))).filter(|text| !text.is_empty())
    }
}

pub(crate) type Key = Vec<OwnedValue>;

/// A [`Range`] of any kind of key.
#[derive(Clone, Default)]
pub(crate) struct Span {
    pub after: Option<Key>,
    pub last: Option<Key>,
}

impl From<&Range> for Span {
    fn from(range: &Range) -> Self {
        Self {
            after: range.after.clone(),
            last: range.last.map(|key| vec![OwnedValue::Int(key)]),
        }
    }
}

impl Range {
    pub fn of_integers(after: Option<i64>, last: Option<i64>) -> Self {
        let after = after.map(|key| vec![OwnedValue::Int(key)]);
        Self { after, last }
    }

    /// The first value of the key that it comes after.
    pub fn start(&self) -> Option<Value<'_>> {
        Some(self.after.as_ref()?.first()?.borrow())
    }

    /// Cuts `min..=max` evenly. The outer ranges are open, for keys that arrive meanwhile.
    pub fn split(min: i64, max: i64, count: u32) -> Vec<Self> {
        let span = i128::from(max) - i128::from(min) + 1;
        let count = i128::from(count).min(span).max(1);
        let end = |index: i128| {
            (index > 0 && index < count)
                .then(|| (i128::from(min) + span * index / count - 1) as i64)
        };
        let range = |i| Self::of_integers(end(i), end(i + 1));
        (0..count).map(range).collect()
    }
}

/// Digests of appended rows, in runs that share a value of the updated column.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Recent(pub Vec<(OwnedValue, Vec<u64>)>);

impl Recent {
    pub fn len(&self) -> usize {
        self.0.iter().map(|(_, digests)| digests.len()).sum()
    }

    pub fn push(&mut self, value: Value<'_>, digest: u64) {
        match self.0.last_mut() {
            Some((last, digests)) if last.borrow() == value => digests.push(digest),
            _ => self.0.push((value.to_owned(), vec![digest])),
        }
    }

    /// Forgets the rows that a read from `floor` will not meet.
    pub fn forget_below(&mut self, floor: Option<Value<'_>>) {
        if let Some(floor) = floor {
            // The source's collation may tie or order texts otherwise than their bytes do.
            let folded = |value: Value<'_>| value.to_text().trim_end().to_lowercase();
            let lowest = folded(floor);
            self.0.retain(|(value, _)| match (value.borrow(), floor) {
                (value, _) if value.compare(floor).is_ge() => true,
                (value @ Value::Bytes(Kind::Text, _), Value::Bytes(..)) => folded(value) == lowest,
                _ => false,
            });
        }
    }
}

/// A cursor's notes are all of one kind. This is a stored format.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NoteKind {
    Checksums,
    Recent,
    Delivered,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_meet_and_do_not_overflow() {
        let ends = |min, max, count| {
            Range::split(min, max, count)
                .iter()
                .map(|r| r.last)
                .collect::<Vec<_>>()
        };
        assert_eq!(ends(1, 100, 4), [Some(25), Some(50), Some(75), None]);
        assert_eq!(ends(i64::MIN, i64::MAX, 2), [Some(-1), None]);
        assert_eq!(ends(i64::MAX - 1, i64::MAX, 9), [Some(i64::MAX - 1), None]);
    }

    #[test]
    fn the_first_format_stays_readable() {
        let state = State::decode(
            r#"{"format":1,"epoch":0,"system":"a.db","relation":"00","rows":7,"ownership":"copy",
                "run":{"pass":{"keyed":{"order":["a","b"],"ranges":[{"after":[{"int":7},{"utf8":["text","x"]}],"last":null}]}},
                       "sweep":false,"read":7},
                "since":{"column":"u","value":{"float":"1.5"}},"recent":[[{"int":1},[5]]]}"#,
        );
        assert_eq!(state.unwrap().describe().unwrap(), r#"a, b > 7, "x""#);
        assert!(
            State::decode(r#"{"format":2,"run":1}"#)
                .err()
                .unwrap()
                .to_string()
                .contains("newer Pagewake")
        );
    }
}
