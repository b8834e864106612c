//! The order of each list's values, and the anomalies that need no graph.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::anomaly::{Anomaly, AnomalyKind};
use crate::history::{List, Outcome, Step, Transaction, Value};

/// Transactions are named by their index.
pub struct Versions<'h> {
    pub transactions: &'h [&'h Transaction],
    /// The longest read of each list, and who made it.
    pub longest: BTreeMap<List, (&'h [Value], usize)>,
    /// The attempt that can have appended a value, or else one that failed to.
    pub writers: HashMap<(List, Value), usize>,
}

impl<'h> Versions<'h> {
    pub fn of(transactions: &'h [&'h Transaction]) -> Self {
        let (mut longest, mut writers) = (BTreeMap::new(), HashMap::new());
        for (index, transaction) in transactions.iter().enumerate() {
            for append in transaction.appends() {
                let writer = writers.entry(append).or_insert(index);
                if transaction.outcome != Outcome::Failed {
                    *writer = index;
                }
            }
            for (list, values) in transaction.reads() {
                let known = longest.entry(list).or_insert((values, index));
                if values.len() > known.0.len() {
                    *known = (values, index);
                }
            }
        }
        Self {
            transactions,
            longest,
            writers,
        }
    }

    pub fn wrong_reads(&self) -> Vec<Anomaly> {
        let orders = (self.longest.keys()).filter_map(|list| self.wrong_order(*list));
        let readers = (0..self.transactions.len()).filter_map(|index| self.wrong_read(index));
        orders.chain(readers).collect()
    }

    /// Every other read has to be a prefix of the longest, so only that one's values are examined.
    fn wrong_order(&self, list: List) -> Option<Anomaly> {
        let (values, reader) = self.longest[&list];
        let mut seen = HashSet::new();
        values.iter().find_map(|&value| {
            let writer = (self.writers.get(&(list, value))).map(|&at| self.transactions[at]);
            let is_ordered = |writer| {
                let own = appended_to(list, writer);
                (own.iter().take_while(|own| **own != value)).all(|own| seen.contains(own))
            };
            let kind = match writer {
                None => AnomalyKind::Garbage,
                Some(_) if seen.contains(&value) => AnomalyKind::Duplicate,
                Some(writer) if writer.outcome == Outcome::Failed => AnomalyKind::AbortedRead,
                Some(writer) if !is_ordered(writer) => AnomalyKind::Internal,
                Some(_) => {
                    seen.insert(value);
                    return None;
                }
            };
            let writer = writer.map_or("nobody".into(), Transaction::to_string);
            let reader = self.transactions[reader];
            Some(kind.because(format!(
                "{reader} saw {value} in list {list}, appended by {writer}"
            )))
        })
    }

    fn wrong_read(&self, index: usize) -> Option<Anomaly> {
        let reader = Some(self.transactions[index]).filter(|reader| reader.is_ok())?;
        let mut own = HashMap::<List, Vec<Value>>::new();
        for step in &reader.steps {
            let (list, values) = match step {
                Step::Append(list, value) => {
                    own.entry(*list).or_default().push(*value);
                    continue;
                }
                Step::Read(list, values) => (*list, values),
            };
            let (longest, rival) = self.longest[&list];
            if let Some((at, (one, other))) =
                (values.iter().zip(longest).enumerate()).find(|(_, (one, other))| one != other)
            {
                let rival = self.transactions[rival];
                return Some(AnomalyKind::Divergence.because(format!(
                    "at index {at} of list {list}, {reader} saw {one} and {rival} saw {other}"
                )));
            }
            let writer_of = |value: &Value| self.writers.get(&(list, *value)).copied();
            let Some(others) = (values.strip_suffix(&own.entry(list).or_default()[..]))
                .filter(|others| others.iter().all(|value| writer_of(value) != Some(index)))
            else {
                let evidence = format!("{reader} saw {values:?} in list {list}");
                return Some(AnomalyKind::Internal.because(evidence));
            };
            if let Some(writer) = others.last().and_then(writer_of)
                && appended_to(list, self.transactions[writer]).last() != others.last()
            {
                let writer = self.transactions[writer];
                let evidence = format!("{reader} saw only a part of {writer} in list {list}");
                return Some(AnomalyKind::IntermediateRead.because(evidence));
            }
        }
        None
    }

    /// A transaction has committed if it was acknowledged, or if anyone has seen a value of it.
    pub fn lost_appends(&self, last_read: &Transaction) -> Vec<Anomaly> {
        let values_in = |transaction: &Transaction| -> Vec<_> {
            let reads = transaction.reads();
            (reads.flat_map(|(list, values)| values.iter().map(move |value| (list, *value))))
                .collect()
        };
        let kept: HashSet<_> = values_in(last_read).into_iter().collect();
        let seen: HashSet<_> = self
            .transactions
            .iter()
            .flat_map(|t| values_in(t))
            .collect();
        let has_committed = |writer: &&&Transaction| match writer.outcome {
            Outcome::Ok => true,
            Outcome::Failed => false,
            Outcome::Unknown => writer.appends().any(|append| seen.contains(&append)),
        };
        let lost = |writer: &&Transaction| {
            let (list, value) = writer.appends().find(|append| !kept.contains(append))?;
            let evidence = format!("list {list} ends up without {value}, appended by {writer}");
            Some(AnomalyKind::LostAppend.because(evidence))
        };
        let committed = self.transactions.iter().filter(has_committed);
        committed.filter_map(lost).collect()
    }
}

fn appended_to(list: List, writer: &Transaction) -> Vec<Value> {
    let there = writer.appends().filter(|(other, _)| *other == list);
    there.map(|(_, value)| value).collect()
}
