//! Decides, from the saved state, what one run of a relation reads, and follows how far it has got.

use super::cursor::Cursor;
use super::recent::{Expected, Recent};
use super::relation::{Query, Relation};
use super::state::{Pass, Range, Run, Since, State};
use super::updated::Updated;
use crate::batch::Batch;
use crate::driver::{Lease, Transaction};
use crate::error::{Error, Result};
use crate::sink::Traits;
use crate::time;
use crate::value::{Digits, Kind, OwnedValue, Value};

/// One reader outruns a sink on all but large tables, and rows in key order are the cheapest to insert.
const ROWS_PER_RANGE: u64 = 2_000_000;
const MOST_DEFAULT_RANGES: u64 = 4;

/// What one reader reads.
pub(super) enum Lane {
    Query(Query),
    Range(Range),
}

/// When a value of the updated column becomes the offset.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Offsets {
    EachBatch,
    GreatestAtEnd,
    LastAtEnd,
}

pub(super) struct Plan<'a> {
    relation: &'a Relation,
    merges: bool,
    pub full: bool,
    /// It carries on a full run that was stopped.
    pub resumed: bool,
    /// The table's row count, where a scan has given it.
    pub expected: Option<u64>,
    /// A later run is to append only the keys after this one's.
    keeps_tail: bool,
    following: Option<Following<'a>>,
}

struct Following<'a> {
    updated: &'a Updated,
    offsets: Offsets,
    offset: Option<OwnedValue>,
    /// The value in the last row, to check the order of a user's query.
    previous: Option<OwnedValue>,
    /// Only for a sink that appends.
    expected: Option<Expected>,
}

impl<'a> Plan<'a> {
    pub fn make(
        relation: &'a Relation,
        sink: Traits,
        cursor: &mut Cursor,
        forced: bool,
        source: &mut Lease,
    ) -> Result<(Self, Vec<Lane>)> {
        let updated = relation.updated.as_ref().filter(|_| !sink.always_full);
        if let Some((updated, saved)) = updated.zip(cursor.state.since.as_ref())
            && saved.column != relation.shape.columns[updated.place].name
        {
            if !forced {
                return Err(cursor.changed(format!(
                    "its saved cursor is of the column {:?}",
                    saved.column
                )));
            }
            cursor.state.read_again();
        }
        let saved = cursor.state.since.as_ref().map(|since| since.value.clone());
        let start =
            updated.and_then(|updated| saved.clone().or_else(|| updated.initial(&relation.shape)));
        let due = relation
            .spec
            .rescan_run_count
            .is_some_and(|count| cursor.state.runs_since_full + 1 >= count);
        let mut plan = Self {
            relation,
            merges: sink.merges,
            full: forced || due || start.is_none() || cursor.state.run.is_some(),
            resumed: false,
            expected: None,
            keeps_tail: false,
            following: None,
        };
        let follow = |updated: &'a Updated, ordered, offset, recent: &Recent| Following {
            updated,
            offsets: match (ordered, updated.spec.comparable) {
                (true, _) => Offsets::EachBatch,
                (false, true) => Offsets::GreatestAtEnd,
                (false, false) => Offsets::LastAtEnd,
            },
            offset,
            previous: None,
            expected: (!sink.merges).then(|| recent.expected()),
        };
        if let (false, Some(updated), Some(start)) = (plan.full, updated, start) {
            let from = if saved.is_some() {
                look_back(start, updated)?
            } else {
                start
            };
            plan.following = Some(follow(
                updated,
                updated.spec.chronological,
                saved,
                &cursor.state.recent,
            ));
            return Ok((plan, vec![Lane::Query(relation.since(updated, from)?)]));
        }

        // Reading by key takes its offset beforehand, and so reads some rows again in the next run.
        let by_key = !relation.order.is_empty()
            && updated.is_none_or(|updated| sink.merges && updated.spec.comparable);
        let wanted = match updated {
            Some(updated) if updated.spec.chronological_full => Pass::Ordered,
            _ if by_key => Pass::Keyed {
                order: relation.order_names(),
                ranges: Vec::new(),
            },
            // A tap's table without a key, or with a sink that appends.
            Some(updated) if updated.spec.optional => Pass::Ordered,
            _ => Pass::Single,
        };
        plan.keeps_tail =
            !sink.merges && !sink.clears && updated.is_none() && relation.integer_key().is_some();
        plan.resumed = match (cursor.state.run.as_ref().map(|run| &run.pass), &wanted) {
            (Some(Pass::Keyed { order: saved, .. }), Pass::Keyed { order, .. })
                if saved == order =>
            {
                true
            }
            (Some(Pass::Ordered), Pass::Ordered) => saved.is_some(),
            (Some(_), _) if !sink.merges && !sink.clears && !forced => {
                return Err(
                    cursor.changed("its key or its order has changed in the middle of a run")
                );
            }
            _ => false,
        };
        if let Some(table) = relation
            .shape
            .table
            .as_ref()
            .filter(|_| matches!(wanted, Pass::Keyed { .. }))
        {
            plan.expected = Some(source.read(|tx| tx.count(&table.name))?);
        }
        let state = &mut cursor.state;
        if !plan.resumed {
            if forced || due || sink.clears {
                (state.recent, state.tail) = (Recent::default(), None);
            }
            let pass = source.read(|tx| plan.start(tx, wanted, updated, state))?;
            state.run = Some(Run {
                pass,
                sweep: false,
                read: 0,
            });
        }
        let lanes = match (
            &state.run.as_ref().expect("a full run has begun").pass,
            updated,
        ) {
            (Pass::Keyed { ranges, .. }, _) => ranges.iter().cloned().map(Lane::Range).collect(),
            (Pass::Ordered, Some(updated)) => {
                let offset = saved.filter(|_| plan.resumed);
                let from = offset
                    .clone()
                    .map(|offset| look_back(offset, updated))
                    .transpose()?;
                plan.following = Some(follow(updated, true, offset, &state.recent));
                // Not by the user's incremental query, whose limit or filter would make the run less than full.
                vec![Lane::Query(relation.ordered(updated, from)?)]
            }
            _ => {
                plan.following = updated.map(|updated| follow(updated, false, None, &state.recent));
                vec![Lane::Query(relation.everything())]
            }
        };
        Ok((plan, lanes))
    }

    /// Sets up a new full run.
    fn start(
        &self,
        tx: &mut dyn Transaction,
        pass: Pass,
        updated: Option<&Updated>,
        state: &mut State,
    ) -> Result<Pass> {
        let relation = self.relation;
        let Pass::Keyed { order, .. } = pass else {
            if pass == Pass::Ordered {
                state.since = None;
            }
            return Ok(pass);
        };
        let mut first = |place: usize, direction: &str, rows| {
            let (column, from) = (relation.column(place), &relation.from);
            let sql = format!(
                "SELECT {column} FROM {from} WHERE {column} IS NOT NULL ORDER BY {column} {direction}"
            );
            Ok::<_, Error>(
                tx.fetch(&tx.dialect().limit(&sql, rows), &[])?
                    .into_iter()
                    .flatten(),
            )
        };
        if let Some(updated) = updated {
            // Whatever changes while the pass is under way gets at least this value.
            const PAST_INFINITIES: u64 = 1000;
            let greatest = first(updated.place, "DESC", PAST_INFINITIES)?
                .find(|value| value.borrow().is_finite());
            state.since = greatest.map(|value| Since {
                column: relation.shape.columns[updated.place].name.clone(),
                value,
            });
        }
        let by_count =
            (1 + self.expected.unwrap_or(0) / ROWS_PER_RANGE).min(MOST_DEFAULT_RANGES) as u32;
        let count = relation.spec.tuning.ranges.unwrap_or(by_count);
        let mut ranges = vec![Range::default()];
        if let Some(tail) = state.tail.filter(|_| self.keeps_tail) {
            ranges[0].after = Some(vec![OwnedValue::Int(tail)]);
        } else if let Some(key) = relation.integer_key().filter(|_| count > 1) {
            let mut end = |direction| {
                Ok::<_, Error>(
                    first(key, direction, 1)?
                        .next()
                        .and_then(|end| integer(end.borrow())),
                )
            };
            if let Some((min, max)) = end("ASC")?.zip(end("DESC")?) {
                ranges = Range::split(min, max, count);
            }
        }
        Ok(Pass::Keyed { order, ranges })
    }

    /// Whether the sink is known to have none of the keys that are still to be read.
    pub fn brings_only_new_keys(&self, state: &State) -> bool {
        !self.resumed
            && matches!(
                state.run,
                Some(Run {
                    pass: Pass::Keyed { .. },
                    sweep: false,
                    ..
                })
            )
    }

    /// Moves `state` past a batch. Returns the rows to write, and whether a commit may follow them.
    pub fn advance(
        &mut self,
        state: &mut State,
        lane: usize,
        mut batch: Batch,
    ) -> Result<(Batch, bool)> {
        if let Some(run) = &mut state.run {
            run.read += batch.len() as u64;
            if let Pass::Keyed { ranges, .. } = &mut run.pass {
                ranges[lane].after = Some(self.relation.last_key(&batch));
                return Ok((batch, true));
            }
        }
        let Some(following) = &mut self.following else {
            return Ok((batch, self.merges));
        };
        following.observe(&batch, self.full)?;
        if let Some(expected) = &mut following.expected {
            batch = state
                .recent
                .admit(expected, &batch, following.updated.place);
            let floor = following
                .offset
                .clone()
                .map(|offset| look_back(offset, following.updated))
                .transpose()?;
            state
                .recent
                .forget_below(floor.as_ref().map(OwnedValue::borrow))?;
        }
        let resumable = following.offsets == Offsets::EachBatch && following.offset.is_some();
        if resumable {
            self.save_offset(state);
        }
        Ok((batch, resumable || self.merges))
    }

    fn save_offset(&self, state: &mut State) {
        if let Some(Following {
            updated,
            offset: Some(value),
            ..
        }) = &self.following
        {
            let column = self.relation.shape.columns[updated.place].name.clone();
            state.since = Some(Since {
                column,
                value: value.clone(),
            });
        }
    }

    /// Moves `state` past the end of the run.
    pub fn finish(&self, state: &mut State) {
        self.save_offset(state);
        let counts_runs = !self.full && self.relation.spec.rescan_run_count.is_some();
        state.runs_since_full = if counts_runs {
            state.runs_since_full + 1
        } else {
            0
        };
        if let Some(Run {
            pass: Pass::Keyed { ranges, .. },
            ..
        }) = state.run.take()
        {
            let last = ranges
                .last()
                .and_then(|range| range.after.as_ref()?.first())
                .map(OwnedValue::borrow);
            state.tail = last
                .filter(|_| self.keeps_tail)
                .and_then(|key| key.to_text().parse().ok());
        }
    }
}

/// An integer key, held to the range that bounds are saved in.
fn integer(value: Value<'_>) -> Option<i64> {
    match value {
        Value::Int(n) => Some(n),
        Value::Bytes(Kind::Decimal, _) => value
            .to_text()
            .parse::<i128>()
            .ok()
            .map(|n| n.clamp(i64::MIN.into(), i64::MAX.into()) as i64),
        _ => None,
    }
}

impl Following<'_> {
    fn observe(&mut self, batch: &Batch, full: bool) -> Result<()> {
        let values = (0..batch.len())
            .map(|row| batch.get(row, self.updated.place))
            .filter(|value| value.is_finite());
        if self.offsets == Offsets::EachBatch && !full && self.updated.is_users_query() {
            let ordered =
                |value: &Value<'_>| !matches!(value, Value::Bytes(Kind::Text | Kind::Blob, _));
            let all: Vec<_> = values.clone().filter(ordered).collect();
            let behind = self
                .previous
                .as_ref()
                .zip(all.first())
                .is_some_and(|(last, first)| first.compare(last.borrow()).is_lt());
            if behind || !all.is_sorted_by(|a, b| a.compare(*b).is_le()) {
                return Err(Error::config("\"is_chronological\" is set, but the rows of \"updated_query\" are out of order")
                    .hint(format!("add ORDER BY {}", self.updated.spec.column.value)));
            }
            self.previous = all.last().map(|value| Value::to_owned(*value));
        }
        let (candidate, only_forward) = match self.offsets {
            Offsets::GreatestAtEnd => (values.max_by(|a, b| a.compare(*b)), true),
            _ => (values.clone().next_back(), self.updated.spec.lookback > 0.0),
        };
        let is_behind = |value: &Value<'_>| {
            self.offset
                .as_ref()
                .is_some_and(|old| value.compare(old.borrow()).is_lt())
        };
        if let Some(value) = candidate.filter(|value| !(only_forward && is_behind(value))) {
            self.offset = Some(value.to_owned());
        }
        Ok(())
    }
}

/// Where to read from, so as to meet the rows that committed late.
fn look_back(offset: OwnedValue, updated: &Updated) -> Result<OwnedValue> {
    let amount = updated.spec.lookback;
    let earlier = match offset.borrow() {
        _ if amount == 0.0 => return Ok(offset),
        Value::Int(n) => Some(OwnedValue::Int(n.saturating_sub(amount.ceil() as i64))),
        Value::Float(x) => Some(OwnedValue::Float(x - amount)),
        Value::Bytes(Kind::Decimal, text) => Digits::parse(text).and_then(|digits| {
            let whole: i128 = offset.to_text().split('.').next()?.parse().ok()?;
            let floor = whole - i128::from(digits.negative && !digits.fraction.is_empty());
            OwnedValue::number(&floor.saturating_sub(amount.ceil() as i128).to_string())
        }),
        Value::Bytes(kind, _) => match time::earlier(&offset.to_text(), amount) {
            // One of MySQL's days that no calendar has.
            None if kind == Kind::Timestamp => return Ok(offset),
            earlier => earlier.map(|text| OwnedValue::new(kind, text)),
        },
        _ => None,
    };
    earlier.ok_or_else(|| {
        Error::config(format!(
            "\"lookback\" needs a number, date or timestamp, and the offset is {}",
            offset.borrow()
        ))
    })
}
