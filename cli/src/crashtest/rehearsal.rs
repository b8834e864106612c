//! Runs the script on a store, and notes which statement made which part of the log.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pagewake::internals::{self, Tuning};
use pagewake::{Position, Store};
use rusqlite::Connection;
use rusqlite::functions::FunctionFlags;

use crate::sql::script::Statement;
use crate::sql::without_sql;

const NOT_DETERMINISTIC: [(&str, i32); 5] = [
    ("random", 0),
    ("randomblob", 1),
    ("current_timestamp", 0),
    ("current_time", 0),
    ("current_date", 0),
];

pub struct Rehearsal {
    pub directory: PathBuf,
    /// By alias, the databases that the script attached.
    pub attached: BTreeMap<String, String>,
    /// How things stood at the start, and after each statement.
    marks: Vec<Mark>,
}

struct Mark {
    position: Position,
    is_between_transactions: bool,
    is_atomic: bool,
}

/// What a crash at one position interrupts.
pub struct Moment {
    pub statement: Option<usize>,
    /// Recovery must give the state after one of these numbers of statements.
    pub boundaries: Vec<usize>,
    /// Otherwise each database may be at either boundary.
    pub is_atomic: bool,
}

impl Rehearsal {
    pub fn run(statements: &[Statement], directory: &Path) -> Result<Self> {
        // Small records, so that there are crashes inside transactions too.
        let tuning = Tuning {
            record_bytes: 16 << 10,
            snapshot_tail_bytes: u64::MAX,
            ..Tuning::default()
        };
        let store = internals::tune(Store::builder(directory.join("store")), tuning).open()?;
        let db = store.connect()?;
        for (name, arguments) in NOT_DETERMINISTIC {
            db.create_scalar_function(name, arguments, FunctionFlags::SQLITE_INNOCUOUS, move |_| {
                let cause = format!("{name} is not deterministic, so no two runs can be compared: use fixed values");
                Err::<bool, _>(rusqlite::Error::UserFunctionError(cause.into()))
            })?;
        }
        let start = Mark {
            position: store.position(),
            is_between_transactions: true,
            is_atomic: true,
        };
        let mut rehearsal = Self {
            directory: directory.into(),
            attached: BTreeMap::new(),
            marks: vec![start],
        };
        for statement in statements {
            execute(&db, statement)?;
            let attached = attached_files(&db)?;
            rehearsal.marks.push(Mark {
                position: store.barrier().wait()?,
                is_between_transactions: db.is_autocommit(),
                is_atomic: attached.len() < 2 || commits_as_one(&db, attached.keys())?,
            });
            rehearsal
                .attached
                .extend(attached.into_iter().filter(|(alias, _)| alias != "main"));
        }
        internals::crash(&store);
        Ok(rehearsal)
    }

    pub fn log(&self) -> PathBuf {
        self.directory.join("store/log")
    }

    pub fn last_position(&self) -> Position {
        self.marks[self.marks.len() - 1].position
    }

    pub fn moment(&self, position: Position) -> Moment {
        let done = self.marks.partition_point(|mark| mark.position < position);
        let mark = &self.marks[done];
        let before = self.marks[..done]
            .iter()
            .rposition(|mark| mark.is_between_transactions);
        let after = mark.is_between_transactions.then_some(done);
        let is_acknowledged = after.is_some() && mark.position == position;
        Moment {
            statement: done.checked_sub(1),
            boundaries: before
                .filter(|_| !is_acknowledged)
                .into_iter()
                .chain(after)
                .collect(),
            is_atomic: mark.is_atomic,
        }
    }
}

pub fn execute(db: &Connection, statement: &Statement) -> Result<()> {
    let run = || {
        let mut prepared = db.prepare(&statement.sql)?;
        let mut rows = prepared.query([])?;
        while rows.next()?.is_some() {}
        Ok(())
    };
    run()
        .map_err(without_sql)
        .with_context(|| format!("line {}", statement.line))
}

/// By alias, the names of a connection's files.
pub fn attached_files(db: &Connection) -> Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    db.pragma_query(None, "database_list", |row| {
        if let Some(name) = Path::new(row.get_ref(2)?.as_str()?).file_name() {
            files.insert(row.get(1)?, name.to_string_lossy().into());
        }
        Ok(())
    })?;
    Ok(files)
}

/// SQLite's own condition for a transaction over several databases to be atomic.
fn commits_as_one<'a>(db: &Connection, aliases: impl Iterator<Item = &'a String>) -> Result<bool> {
    for alias in aliases.map(|alias| Some(alias.as_str())) {
        let mode: String = db.pragma_query_value(alias, "journal_mode", |row| row.get(0))?;
        let syncs: bool = db.pragma_query_value(alias, "synchronous", |row| row.get(0))?;
        if !syncs || !["delete", "truncate", "persist"].contains(&mode.as_str()) {
            return Ok(false);
        }
    }
    Ok(true)
}
