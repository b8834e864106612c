//! Recovers from the log as a crash would have left it.

use std::path::Path;

use anyhow::{Result, bail};
use pagewake::{Position, Store, internals};
use rusqlite::types::ValueRef;

use super::oracle::{self, State};
use super::recording::{Attachments, Recording};
use crate::exit::BadUsage;
use crate::sql::session::without_sql;

pub fn after_crash(
    recording: &Recording,
    position: Position,
    directory: &Path,
) -> Result<(Store, State)> {
    internals::cut_log(&recording.log(), &directory.join("log"), position)?;
    let (store, mut state) = (
        Store::builder(directory).unencrypted().open()?,
        State::new(),
    );
    for (name, _) in store.status()?.databases {
        oracle::read_into(&mut state, &*store.connect_to(&name)?, &name)?;
    }
    Ok((store, state))
}

/// Whether the invariant holds, or what it needs that the script has not made yet.
pub fn check_invariant(
    store: &Store,
    attached: &Attachments,
    query: &str,
) -> Result<Result<bool, String>> {
    let bad = |cause: &dyn std::fmt::Display| BadUsage(format!("the invariant: {cause}"));
    let db = store.connect()?;
    // While it is empty, the main database has no encoding yet, and attached ones must agree with it.
    for name in attached.values() {
        let other = store.connect_to(name)?;
        if other.pragma_query_value(None, "schema_version", |row| row.get::<_, bool>(0))? {
            let encoding: String = other.pragma_query_value(None, "encoding", |row| row.get(0))?;
            db.pragma_update(None, "encoding", encoding)?;
        }
    }
    for (alias, name) in attached {
        db.execute("ATTACH ?1 AS ?2", [name, alias])?;
    }
    let mut statement = match db.prepare(query).map_err(without_sql) {
        Ok(statement) if statement.readonly() && statement.column_count() == 1 => statement,
        Ok(_) => bail!(bad(&"it must be a query that gives one column")),
        Err(error) if error.to_string().starts_with("no such") => {
            return Ok(Err(error.to_string()));
        }
        Err(error) => bail!(bad(&error)),
    };
    let mut rows = statement.query([]).map_err(|error| bad(&error))?;
    while let Some(row) = rows.next().map_err(|error| bad(&error))? {
        match row.get_ref(0)? {
            ValueRef::Integer(0) => return Ok(Ok(false)),
            ValueRef::Integer(_) | ValueRef::Null => {}
            _ => bail!(bad(
                &"it must give true or false, as in SELECT sum(n) = 100 FROM t"
            )),
        }
    }
    Ok(Ok(true))
}
