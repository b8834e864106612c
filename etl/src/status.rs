//! The store's record of its pipes: what `status` shows and `reset` changes.

use std::collections::BTreeMap;

use chrono::{SecondsFormat, Utc};
use pagewake::{Connection, Store};
use serde::Serialize;

use crate::driver::sqlite::StoreDriver;
use crate::driver::{System, Transaction};
use crate::engine::cursor::{self, CURSORS};
use crate::engine::state::State;
use crate::error::{Error, Result, store_error};
use crate::value::OwnedValue;

/// One row for each pipe, and for each stream and connection of a receiver.
pub(crate) const PIPES: &str = "_pagewake_pipes";

/// A pipe or receiver that has run on a store.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PipeStatus {
    /// Its name in the job, or `sync`.
    pub name: String,
    /// Rows that it has inserted or changed, in all its runs.
    pub rows: u64,
    /// When a run last ended, in RFC 3339. Polls that find nothing are noted once a minute.
    pub last_run: Option<String>,
    /// Why that run failed, if it did.
    pub last_error: Option<String>,
    /// One for each table, dataset or stream.
    pub cursors: Vec<CursorStatus>,
}

/// How far one table, dataset or stream of a pipe has got.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CursorStatus {
    /// The table or dataset that is written, or the stream and its connection.
    pub name: String,
    /// Where the next read starts, in words for people. `None` is the beginning.
    pub cursor: Option<String>,
    /// Rows inserted or changed, in all runs.
    pub rows: u64,
    /// Whether a full run has begun and not ended.
    pub unfinished: bool,
}

pub(crate) fn has_table(store: &Connection, name: &str) -> Result<bool> {
    store.table_exists(None, name).map_err(store_error)
}

/// The pipes that have run on a store, by name. The connection may be a standby's.
///
/// For a sink outside the store this shows the store's copy of the cursor, which after a crash
/// may be a few batches behind the sink's own.
pub fn status(store: &Connection) -> Result<Vec<PipeStatus>> {
    if !has_table(store, PIPES)? {
        return Ok(Vec::new());
    }
    type Row = (String, Option<String>, Option<String>);
    let rows = |sql: String| -> rusqlite::Result<Vec<Row>> {
        store
            .prepare(&sql)?
            .query_map([], |row| row.try_into())?
            .collect()
    };
    let mut pipes = BTreeMap::new();
    let sql = format!(
        "SELECT name, max(last_run), group_concat(last_error, char(10)) FROM {PIPES} GROUP BY name"
    );
    for (name, last_run, last_error) in rows(sql).map_err(store_error)? {
        pipes.insert(
            name.clone(),
            PipeStatus {
                name,
                rows: 0,
                last_run,
                last_error,
                cursors: Vec::new(),
            },
        );
    }
    let sql = format!("SELECT pipe, part, state FROM {CURSORS} WHERE part != '' ORDER BY part");
    for (pipe, part, state) in rows(sql).map_err(store_error)? {
        let state = State::decode(&state.unwrap_or_default())
            .map_err(|error| error.within(format!("pipe {pipe:?}")))?;
        if let Some(pipe) = pipes.get_mut(&pipe) {
            pipe.rows += state.rows;
            let (name, unfinished) = (part.unwrap_or_default(), state.run.is_some());
            pipe.cursors.push(CursorStatus {
                name,
                cursor: state.describe(),
                rows: state.rows,
                unfinished,
            });
        }
    }
    Ok(pipes.into_values().collect())
}

/// Forgets a pipe's cursors, so that its next run starts from the beginning. Its rows stay.
///
/// A cursor in a sink outside the store is reset when the pipe next runs. Call this while the pipe
/// is not running.
pub fn reset(store: &Store, pipe: &str) -> Result<()> {
    let known = status(&store.connect()?)?;
    if !known.iter().any(|known| known.name == pipe) {
        let error = Error::config(format!("no pipe named {pipe:?} has run on this store"));
        return Err(error.suggest(pipe, known.iter().map(|known| known.name.as_str())));
    }
    let system = System::open(StoreDriver::for_copies(store, 1));
    system.lease(&|| false)?.write(|tx| {
        // A time, not a count, so that it is also past the resets that an earlier store has made.
        let values = [("pipe", OwnedValue::text(pipe)), ("now", OwnedValue::Int(Utc::now().timestamp_micros()))];
        let sql = format!(
            "UPDATE {PIPES} SET epoch = max(epoch + 1, :now), scope = NULL, round = NULL, last_error = NULL WHERE name = :pipe"
        );
        tx.run(&sql, &values)?;
        for row in tx.fetch(&format!("SELECT id, state FROM {CURSORS} WHERE pipe = :pipe"), &values)? {
            let mut state = State::decode(&row[1].to_text())?;
            state.rewind();
            let sql = format!("UPDATE {CURSORS} SET version = version + 1, state = :state WHERE id = :id");
            tx.run(&sql, &[("id", row[0].clone()), ("state", OwnedValue::text(state.encode()))])?;
        }
        Ok(())
    })?;
    store.barrier().wait()?;
    Ok(())
}

/// Gives each part of each pipe its row, and returns when each was last reset.
pub(crate) fn register<'a>(
    tx: &mut dyn Transaction,
    parts: impl Iterator<Item = (&'a str, &'a String)> + Clone,
) -> Result<Vec<i64>> {
    cursor::create_table(tx, None)?;
    let sql = format!(
        "CREATE TABLE IF NOT EXISTS {PIPES} (name TEXT NOT NULL, part TEXT NOT NULL, epoch INTEGER NOT NULL DEFAULT 0, \
         scope TEXT, round INTEGER, last_run TEXT, last_error TEXT, PRIMARY KEY (name, part)) WITHOUT ROWID"
    );
    tx.run(&sql, &[])?;
    let mut epochs = Vec::new();
    for (name, part) in parts.clone() {
        let current: Vec<_> = parts
            .clone()
            .filter(|(other, _)| *other == name)
            .map(|(_, part)| part)
            .collect();
        let current = serde_json::to_string(&current).expect("a list of texts");
        let values = [("name", name), ("part", part), ("current", &current)]
            .map(|(key, text)| (key, OwnedValue::text(text)));
        tx.run(
            &format!("INSERT OR IGNORE INTO {PIPES} (name, part) VALUES (:name, :part)"),
            &values,
        )?;
        // The error of a stream that the job no longer has would otherwise stand for ever.
        tx.run(&format!("DELETE FROM {PIPES} WHERE name = :name AND part NOT IN (SELECT value FROM json_each(:current))"), &values)?;
        let epoch = tx.fetch(
            &format!("SELECT epoch FROM {PIPES} WHERE name = :name AND part = :part"),
            &values,
        )?;
        epochs.push(
            epoch
                .first()
                .and_then(|row| row[0].borrow().as_int())
                .unwrap_or(0),
        );
    }
    Ok(epochs)
}

pub(crate) fn note_run(
    tx: &mut dyn Transaction,
    name: &str,
    part: &str,
    error: Option<&str>,
) -> Result<()> {
    let values = [
        ("name", OwnedValue::text(name)),
        ("part", OwnedValue::text(part)),
        (
            "now",
            OwnedValue::text(Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true)),
        ),
        ("error", error.map_or(OwnedValue::Null, OwnedValue::text)),
    ];
    let sql = format!(
        "UPDATE {PIPES} SET last_run = :now, last_error = :error WHERE name = :name AND part = :part"
    );
    tx.run(&sql, &values).map(drop)
}
