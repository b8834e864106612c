//! A saved [`State`], in the database that takes the rows.
//!
//! Each save is a compare-and-swap on a version, in the rows' own transaction. A writer that holds
//! an old version, such as a primary that was paused through a takeover, therefore commits nothing.

use xxhash_rust::xxh3::xxh3_128;

use super::state::State;
use crate::driver::Transaction;
use crate::error::{Error, Result};
use crate::schema::{Column, TableName, Type};
use crate::value::OwnedValue;

pub(crate) const CURSORS: &str = "_pagewake_cursors";

/// A digest of some texts, which can stand in a table's name.
pub(crate) fn digest(parts: &[&str]) -> String {
    format!("{:032x}", xxh3_128(parts.join("\0").as_bytes()))
}

/// Refuses a database that cannot commit rows together with their cursor.
pub(crate) fn require_transactions(tx: &dyn Transaction) -> Result<()> {
    tx.dialect().why_no_sink().map_or(Ok(()), |why| {
        Err(Error::config(format!(
            "this system cannot be a sink: {why}"
        )))
    })
}

/// Creates the table of cursors if it is missing.
pub(crate) fn create_table(tx: &mut dyn Transaction, schema: Option<&String>) -> Result<()> {
    require_transactions(tx)?;
    let name = TableName {
        schema: schema.cloned(),
        name: CURSORS.to_owned(),
    };
    if tx.table(&name)?.is_none() {
        let column = |name| {
            Column::new(
                name,
                if name == "version" {
                    Type::Int
                } else {
                    Type::Text
                },
            )
        };
        let columns = ["id", "pipe", "part", "version", "state"].map(column);
        tx.run(
            &tx.dialect()
                .create_table(&name, &columns, &["id".to_owned()], false),
            &[],
        )?;
    }
    Ok(())
}

pub(crate) struct Cursor {
    pub id: String,
    pub state: State,
    table: TableName,
    pipe: String,
    /// Which of the pipe's tables or streams it belongs to.
    part: String,
    /// 0 until the first save.
    version: i64,
    saved: String,
}

impl Cursor {
    /// The saved cursor, or a new one. `sink` tells apart the places that a part may be sent to.
    pub fn load(
        tx: &mut dyn Transaction,
        schema: Option<&String>,
        [pipe, part, sink]: [&str; 3],
        epoch: i64,
    ) -> Result<Self> {
        let mut cursor = Self {
            id: digest(&[pipe, part, sink]),
            state: State::default(),
            table: TableName {
                schema: schema.cloned(),
                name: CURSORS.to_owned(),
            },
            pipe: pipe.to_owned(),
            part: part.to_owned(),
            version: 0,
            saved: String::new(),
        };
        let sql = format!(
            "SELECT version, state FROM {} WHERE id = :id",
            tx.dialect().table(&cursor.table)
        );
        if let Some(row) = tx
            .fetch(&sql, &[("id", OwnedValue::text(&cursor.id))])?
            .first()
        {
            cursor.version = row[0].borrow().as_int().unwrap_or(0);
            cursor.saved = row[1].to_text();
            cursor.state = State::decode(&cursor.saved)?;
        }
        if cursor.state.epoch < epoch {
            cursor.state.rewind();
            cursor.state.epoch = epoch;
        }
        Ok(cursor)
    }

    /// Refuses a cursor that was saved for another source, unless asked to start over.
    pub fn belongs_to(&mut self, system: String, relation: String, start_over: bool) -> Result<()> {
        let state = &mut self.state;
        let change = if !state.system.is_empty() && state.system != system {
            Some(format!(
                "it was read from {}, and now would be from {system}",
                state.system
            ))
        } else {
            (state.has_cursor() && state.relation != relation).then(|| {
                "its table, query or cursor column has changed since its cursor was saved"
                    .to_owned()
            })
        };
        match change {
            Some(_) if start_over => state.rewind(),
            Some(change) => return Err(self.changed(change)),
            None => {}
        }
        (state.system, state.relation) = (system, relation);
        Ok(())
    }

    pub fn changed(&self, change: impl std::fmt::Display) -> Error {
        Error::config(change).hint(format!(
            "undo the change, or start over after: pagewake reset STORE {:?}",
            self.pipe
        ))
    }

    fn parameters(&self, version: i64) -> [(&'static str, OwnedValue); 5] {
        [
            ("id", OwnedValue::text(&self.id)),
            ("pipe", OwnedValue::text(&self.pipe)),
            ("part", OwnedValue::text(&self.part)),
            ("version", OwnedValue::Int(version)),
            ("state", OwnedValue::text(&self.saved)),
        ]
    }

    /// Saves the state. After an error, or if the transaction fails, the cursor has to be loaded again.
    pub fn save(&mut self, tx: &mut dyn Transaction) -> Result<()> {
        self.saved = self.state.encode();
        let table = tx.dialect().table(&self.table);
        let sql = match self.version {
            0 => format!(
                "INSERT INTO {table} (id, pipe, part, version, state) VALUES (:id, :pipe, :part, 1, :state)"
            ),
            _ => format!(
                "UPDATE {table} SET version = version + 1, state = :state WHERE id = :id AND version = :version"
            ),
        };
        if tx.run(&sql, &self.parameters(self.version))? != 1 {
            return Err(Error::unavailable(
                "another process has moved this pipe's cursor, so the batch was not applied",
            ));
        }
        self.version += 1;
        Ok(())
    }

    /// Saves the state if it has changed, and says whether it had.
    pub fn save_if_changed(&mut self, tx: &mut dyn Transaction) -> Result<bool> {
        let changed = self.state.encode() != self.saved;
        if changed {
            self.save(tx).map(|()| true)
        } else {
            Ok(false)
        }
    }

    /// Copies what was last saved into the store, for `status`. The sink's copy is the one that counts.
    pub fn mirror(&self, store: &mut dyn Transaction) -> Result<()> {
        let sql = format!(
            "INSERT INTO {CURSORS} (id, pipe, part, version, state) VALUES (:id, :pipe, :part, :version, :state)
             ON CONFLICT (id) DO UPDATE SET version = excluded.version, state = excluded.state
             WHERE state != excluded.state"
        );
        let mut parameters = self.parameters(self.version);
        // Apart from any cursor that the same pipe had while its sink was the store.
        parameters[0].1 = OwnedValue::text(format!("outside:{}", self.id));
        if self.version > 0 {
            store.run(&sql, &parameters).map(drop)
        } else {
            Ok(())
        }
    }
}
