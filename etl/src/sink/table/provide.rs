//! Creates a sink's table, widens it, and keeps the ledger of a shared one.

use super::TableSink;
use crate::binder::{self, Statement, Token};
use crate::driver::{Dialect, Target, Transaction, WriteMode};
use crate::engine::cursor::Cursor;
use crate::engine::state::Ownership;
use crate::error::{Error, Result};
use crate::schema::{Column, OWN_PREFIX, Table, TableName};
use crate::sink::{Sink, seen};

impl TableSink<'_> {
    /// The source's own `CREATE TABLE`, under the sink's name.
    fn own_ddl(&self, dialect: &dyn Dialect) -> Option<String> {
        let suits = self.shape.whole
            && dialect.name() == self.shape.dialect
            && self.key() == self.shape.key;
        let table = self.shape.table.as_ref().filter(|_| suits)?;
        let ddl = table.ddl.as_ref()?;
        if table.name.name == self.name.name {
            return Some(ddl.clone());
        }
        let body = binder::tokens(ddl, dialect.syntax())
            .skip_while(|token| *token != (Token::Symbol, "("));
        Some(format!(
            "CREATE TABLE {} {}",
            dialect.table(&self.name),
            body.map(|(_, text)| text).collect::<String>()
        ))
    }

    fn create(&self, tx: &mut dyn Transaction) -> Result<()> {
        let dialect = tx.dialect();
        let sql = self.own_ddl(dialect).unwrap_or_else(|| {
            let columns: Vec<Column> = self
                .offered()
                .map(|place| self.shape.columns[place].clone())
                .collect();
            let key: Vec<String> = self
                .key()
                .iter()
                .map(|&place| self.shape.columns[place].name.clone())
                .collect();
            dialect.create_table(
                &self.name,
                &columns,
                &key,
                dialect.name() == self.shape.dialect,
            )
        });
        tx.execute(&Statement::plain(sql)).map(drop)
    }

    /// Creates, recreates or widens the table.
    pub(super) fn provide(&self, tx: &mut dyn Transaction, cursor: &mut Cursor) -> Result<Table> {
        let dialect = tx.dialect();
        let existing = tx.table(&self.name)?;
        let recreates = self.discards_on_prepare() && cursor.state.run.is_none();
        match &existing {
            Some(table) if !recreates => {
                if cursor.state.ownership.is_none() || table.shadow {
                    cursor.state.ownership = Some(match table.shadow && self.shape.whole {
                        true => Ownership::Copy,
                        false if tx.is_empty(&dialect.table(&self.name))? => Ownership::Sole,
                        false => Ownership::Shared,
                    });
                }
                let missing = self
                    .matched(dialect, table)
                    .into_iter()
                    .filter(|(_, column)| column.is_none());
                let missing: Vec<usize> = missing
                    .map(|(place, _)| place)
                    .filter(|_| self.spec.add_columns)
                    .collect();
                if missing.is_empty() {
                    return Ok(table.clone());
                }
                if self
                    .target(
                        dialect,
                        table,
                        cursor.state.ownership.unwrap_or(Ownership::Shared),
                    )
                    .is_ok_and(|(_, t)| t.merges)
                {
                    // The rows that it already has get their new values too.
                    cursor.state.read_again();
                }
                cursor.save(tx)?;
                for place in missing {
                    let column = dialect.definition(
                        &self.shape.columns[place],
                        false,
                        dialect.name() == self.shape.dialect,
                    );
                    tx.run(
                        &dialect.add_column(&dialect.table(&self.name), &column),
                        &[],
                    )?;
                }
            }
            _ => {
                tx.lock_across_ddl(&cursor.id)?;
                cursor.state.read_again();
                cursor.state.ownership = Some(if self.own_ddl(dialect).is_some() {
                    Ownership::Copy
                } else {
                    Ownership::Sole
                });
                cursor.save(tx)?;
                existing.map(|_| self.drop_table(tx)).transpose()?;
                self.create(tx)?;
            }
        }
        tx.table(&self.name)?
            .ok_or_else(|| Error::failed("the table is gone again after it was created"))
    }

    pub(super) fn provide_ledger(
        &self,
        tx: &mut dyn Transaction,
        cursor: &Cursor,
        target: &Target,
    ) -> Result<Target> {
        let mut name = TableName {
            schema: self.name.schema.clone(),
            name: format!("{OWN_PREFIX}keys_{}", cursor.id),
        };
        name.name.truncate(tx.dialect().longest_name());
        let ledger = seen::keys_of(target, name, WriteMode::Merge);
        if tx.table(&ledger.table)?.is_none() {
            // In the very same database, every declared type is known.
            let columns: Vec<_> = ledger
                .columns
                .iter()
                .map(|(c, _)| Column {
                    portable: true,
                    ..c.clone()
                })
                .collect();
            let key: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
            tx.execute(&Statement::plain(tx.dialect().create_table(
                &ledger.table,
                &columns,
                &key,
                true,
            )))?;
        }
        Ok(ledger)
    }
}
