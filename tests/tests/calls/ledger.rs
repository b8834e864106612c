//! What the application has committed and was told, and whether a store agrees.

use std::collections::BTreeMap;

use pagewake::{Connection, ErrorKind, Result};

use crate::wrappers::SLOT_BYTES;

pub const SMALL: usize = 20;
pub const LARGE: usize = SLOT_BYTES * 5 / 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Acknowledged,
    Unknown,
    Refused,
}

/// The outcome of each commit, by the id in its row. Nothing in the table keeps an id from being
/// there twice.
#[derive(Clone, Default)]
pub struct Ledger(Vec<Outcome>);

/// Bytes that do not compress.
fn body(id: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(id as u64).fill(&mut bytes);
    bytes
}

impl Ledger {
    /// Commits one row. As an application would, it repeats the last one if that was refused.
    pub fn commit(&mut self, connection: &mut Connection, length: usize) -> Result<()> {
        self.0.pop_if(|last| *last == Outcome::Refused);
        let id = self.0.len();
        // It stays so if the commit panics.
        self.0.push(Outcome::Unknown);
        let committed = insert(connection, id, length);
        self.0[id] = match &committed {
            Ok(()) => Outcome::Acknowledged,
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Outcome::Unknown,
            Err(_) => Outcome::Refused,
        };
        committed
    }

    /// How the rows differ from what was promised.
    pub fn compare(&self, connection: &Connection) -> Result<Vec<String>> {
        let (mut counts, mut differences) = (BTreeMap::<usize, usize>::new(), Vec::new());
        let mut select = connection.prepare("SELECT id, body FROM entries")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let (id, found) = (row.get::<_, u32>(0)? as usize, row.get::<_, Vec<u8>>(1)?);
            *counts.entry(id).or_default() += 1;
            if ![SMALL, LARGE].contains(&found.len()) || found != body(id, found.len()) {
                differences.push(format!("commit {id} has other bytes"));
            }
        }
        for (id, outcome) in self.0.iter().enumerate() {
            match (outcome, counts.remove(&id).unwrap_or(0)) {
                (Outcome::Acknowledged, 1) | (Outcome::Unknown, 0 | 1) | (Outcome::Refused, 0) => {}
                (_, count) => {
                    differences.push(format!("commit {id} ({outcome:?}) is there {count} times"))
                }
            }
        }
        differences.extend(counts.keys().map(|id| format!("commit {id} was not made")));
        Ok(differences)
    }
}

fn insert(connection: &mut Connection, id: usize, length: usize) -> Result<()> {
    let transaction = connection.begin()?;
    transaction.execute_batch("CREATE TABLE IF NOT EXISTS entries (id, body)")?;
    if length == LARGE {
        // Most of the last snapshot's pack dies, so that the next one does not share it.
        let shorten = "UPDATE entries SET body = substr(body, 1, ?1)";
        transaction.execute(shorten, [SMALL as u32])?;
    }
    let row = (id as u32, body(id, length));
    transaction.execute("INSERT INTO entries VALUES (?1, ?2)", row)?;
    transaction.commit().map(drop)
}
