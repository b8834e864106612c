//! Runs the script on a store, and notes which statement made which part of the log.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use pagewake::internals::{self, Tuning};
use pagewake::{Position, Store};
use rusqlite::functions::FunctionFlags;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::{Connection, ErrorCode, ffi};

use crate::sql::script::Statement;
use crate::sql::session::without_sql;

const NOT_DETERMINISTIC: [(&str, i32); 5] = [
    ("random", 0),
    ("randomblob", 1),
    ("current_timestamp", 0),
    ("current_time", 0),
    ("current_date", 0),
];

pub struct Recording {
    pub directory: PathBuf,
    /// The state at the start, and after each statement.
    marks: Vec<Mark>,
}

struct Mark {
    position: Position,
    is_between_transactions: bool,
    is_atomic: bool,
    attached: Attachments,
}

/// By alias, the database that the script last attached under it.
pub type Attachments = BTreeMap<String, String>;

/// What a crash at one position interrupts.
pub struct CrashPoint {
    pub statement: Option<usize>,
    /// Recovery must give the state after one of these numbers of statements.
    pub boundaries: Vec<usize>,
    /// If not set, each database may be at a different one of the boundaries.
    pub is_atomic: bool,
    pub attached: Attachments,
}

impl Recording {
    pub fn run(statements: &[Statement], directory: &Path) -> Result<Self> {
        // Small records, so that there are crashes inside transactions too.
        let tuning = Tuning {
            record_bytes: 16 << 10,
            snapshot_tail_bytes: u64::MAX,
            ..Tuning::default()
        };
        let store = internals::tune(
            Store::builder(directory.join("store")).unencrypted(),
            tuning,
        )
        .open()?;
        let mut db = store.connect()?;
        for (name, arguments) in NOT_DETERMINISTIC {
            db.create_scalar_function(name, arguments, FunctionFlags::SQLITE_INNOCUOUS, move |_| {
                let cause = format!("{name} is not deterministic, so no two runs can be compared: use fixed values");
                Err::<bool, _>(rusqlite::Error::UserFunctionError(cause.into()))
            })?;
        }
        db.authorizer(Some(keep_inside_the_store))?;
        let mut aliases = Attachments::new();
        let start = Mark {
            position: store.position(),
            is_between_transactions: true,
            is_atomic: true,
            attached: Attachments::new(),
        };
        let mut recording = Self {
            directory: directory.into(),
            marks: vec![start],
        };
        for statement in statements {
            execute(&db, statement)?;
            let attached = attached_files(&db)?;
            aliases.extend(attached.clone());
            aliases.remove("main");
            recording.marks.push(Mark {
                position: store.barrier().wait()?,
                is_between_transactions: db.is_autocommit(),
                is_atomic: attached.len() < 2 || commits_as_one(&db, attached.keys())?,
                attached: aliases.clone(),
            });
        }
        internals::crash(&store);
        Ok(recording)
    }

    pub fn log(&self) -> PathBuf {
        self.directory.join("store/log")
    }

    pub fn last_position(&self) -> Position {
        self.marks[self.marks.len() - 1].position
    }

    pub fn crash_point(&self, position: Position) -> CrashPoint {
        let done = self.marks.partition_point(|mark| mark.position < position);
        let mark = &self.marks[done];
        let before = self.marks[..done]
            .iter()
            .rposition(|mark| mark.is_between_transactions);
        let after = mark.is_between_transactions.then_some(done);
        let is_acknowledged = after.is_some() && mark.position == position;
        CrashPoint {
            statement: done.checked_sub(1),
            boundaries: before
                .filter(|_| !is_acknowledged)
                .into_iter()
                .chain(after)
                .collect(),
            is_atomic: mark.is_atomic,
            attached: mark.attached.clone(),
        }
    }
}

/// A URI can name another VFS, and so a real file. `VACUUM INTO` attaches its target too.
fn keep_inside_the_store(context: AuthContext<'_>) -> Authorization {
    match context.action {
        AuthAction::Attach { filename } if filename.starts_with("file:") => Authorization::Deny,
        // The name is an expression, whose value SQLite does not tell.
        AuthAction::Unknown {
            code: ffi::SQLITE_ATTACH,
            ..
        } => Authorization::Deny,
        _ => Authorization::Allow,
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
        .map_err(|error: rusqlite::Error| match error.sqlite_error_code() {
            Some(ErrorCode::AuthorizationForStatementDenied) => anyhow!(
                "a file outside the store could be changed, and more than once: \
                 give a plain name in quotes, such as 'other.db'"
            ),
            _ => without_sql(error).into(),
        })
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
