//! Streams rows out of Firebird and writes batches into it.

use rsfbclient_core::{
    Dialect::D3, FbError, FirebirdClientSqlOps, FreeStmtOp, SqlType, StmtType, TrOp,
};
use rsfbclient_rust::{RustFbClient, TrHandle};

use super::connect::Attachment;
use super::{Firebird, catalog, convert, explain, perform, probe};
use crate::batch::{Batch, Emit};
use crate::binder::Statement;
use crate::driver::typed::Rows;
use crate::driver::{
    Access, Dialect, Outcome, Request, Session, Target, Transaction, WriteMode, list, upper_case,
};
use crate::error::{Error, ErrorKind, Result};
use crate::schema::{Column, Table, TableName, Type};
use crate::value::OwnedValue;

type Prepared = <RustFbClient as FirebirdClientSqlOps>::StmtHandle;
pub(super) type Row = Vec<rsfbclient_core::Column>;

pub(super) struct FirebirdTransaction<'a> {
    pub attachment: &'a mut Attachment,
    pub handle: TrHandle,
}

fn parameters(values: &[OwnedValue]) -> Result<Vec<SqlType>> {
    let bind =
        |value: &OwnedValue| convert::parameter(value.borrow(), Type::Any).map_err(Error::failed);
    values.iter().map(bind).collect()
}

impl FirebirdTransaction<'_> {
    pub fn end(&mut self, how: TrOp) -> Result<()> {
        self.attachment.usable()?;
        let client = &mut self.attachment.client;
        client
            .transaction_operation(&mut self.handle, how)
            .map_err(explain)
    }

    /// A prepared statement keeps its tables from being altered, so none outlives its use.
    pub fn prepared<T>(
        &mut self,
        sql: &str,
        work: impl FnOnce(&mut Self, StmtType, &mut Prepared) -> Result<T>,
    ) -> Result<T> {
        self.attachment.usable()?;
        let Attachment {
            client, database, ..
        } = self.attachment;
        let prepared = client.prepare_statement(database, &mut self.handle, D3, sql);
        let (kind, mut statement) = prepared.map_err(explain)?;
        let result = work(self, kind, &mut statement);
        let freed = self
            .attachment
            .client
            .free_statement(&mut statement, FreeStmtOp::Drop);
        result.and_then(|value| freed.map(|()| value).map_err(explain))
    }

    fn start(&mut self, statement: &mut Prepared, values: Vec<SqlType>) -> Result<u64> {
        let Attachment {
            client, database, ..
        } = self.attachment;
        let changed = client.execute(database, &mut self.handle, statement, values);
        Ok(changed.map_err(explain)? as u64)
    }

    pub fn each_row(
        &mut self,
        sql: &str,
        values: &[OwnedValue],
        visit: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        self.prepared(sql, |tx, _, statement| {
            tx.start(statement, parameters(values)?)?;
            let Attachment {
                client, database, ..
            } = tx.attachment;
            while let Some(row) = client
                .fetch(database, &mut tx.handle, statement)
                .map_err(explain)?
            {
                visit(row)?;
            }
            Ok(())
        })
    }

    /// Streams the rows of a query whose `columns` have been probed.
    pub fn select(
        &mut self,
        query: &Statement,
        columns: &[Column],
        rows: usize,
        emit: Emit<'_>,
    ) -> Result<()> {
        let mut out = Rows::new(columns.len(), rows, emit);
        self.each_row(
            &probe::exactly(&query.sql, columns),
            &query.values,
            &mut |row| {
                let mut cells = row.into_iter().zip(columns);
                cells.try_for_each(|(cell, column)| {
                    out.push(convert::value(cell.value, column.ty), column.ty)
                })
            },
        )?;
        out.finish()
    }

    /// Runs a statement that gives one row without a cursor.
    pub fn single_row(&mut self, statement: &Statement) -> Result<Row> {
        let values = parameters(&statement.values)?;
        self.prepared(&statement.sql, |tx, _, prepared| {
            let Attachment {
                client, database, ..
            } = tx.attachment;
            match client.execute2(database, &mut tx.handle, prepared, values) {
                // The client stops reading just before the server's error. It is then one answer
                // behind for good, and takes that error for the answer to the rollback.
                Err(FbError::Other(message)) if message == "Fetch returned no columns" => {
                    let cause = tx
                        .end(TrOp::Rollback)
                        .err()
                        .unwrap_or_else(|| Error::failed(message));
                    tx.attachment.spoiled = Some(cause.clone());
                    Err(cause)
                }
                row => row.map_err(explain),
            }
        })
    }

    /// The names and numbers of a query of the catalog, without their padding.
    pub fn texts<const N: usize>(
        &mut self,
        sql: &str,
        values: &[OwnedValue],
    ) -> Result<Vec<[String; N]>> {
        let mut rows = Vec::new();
        self.each_row(sql, values, &mut |row| {
            rows.push(std::array::from_fn(|i| match &row[i].value {
                SqlType::Text(text) => text.trim_end_matches(' ').to_owned(),
                SqlType::Integer(n) => n.to_string(),
                _ => String::new(),
            }));
            Ok(())
        })?;
        Ok(rows)
    }
}

/// Writes one row, given in the order of the target's columns.
fn write_sql(target: &Target) -> String {
    let (table, names) = (Firebird.table(&target.table), target.names(&Firebird));
    if target.mode == WriteMode::Insert {
        let marks = list(names.iter().map(|_| "?"));
        return format!("INSERT INTO {table} ({}) VALUES ({marks})", list(&names));
    }
    let source = list(
        names
            .iter()
            .map(|c| format!("CAST(? AS TYPE OF COLUMN {table}.{c}) AS {c}")),
    );
    let same_key: Vec<_> = target
        .key_names(&Firebird)
        .iter()
        .map(|c| format!("t.{c} = s.{c}"))
        .collect();
    // By their bytes: a collation or trailing spaces must not hide a change.
    let differs = |((column, _), c): (&(Column, usize), &String)| match column.ty {
        Type::Text | Type::Blob => format!(
            "OCTET_LENGTH(t.{c}) IS DISTINCT FROM OCTET_LENGTH(s.{c}) \
             OR CAST(t.{c} AS BLOB SUB_TYPE BINARY) <> CAST(s.{c} AS BLOB SUB_TYPE BINARY)"
        ),
        _ => format!("t.{c} IS DISTINCT FROM s.{c}"),
    };
    let differences: Vec<_> = target.columns.iter().zip(&names).map(differs).collect();
    let mut sql = format!(
        "MERGE INTO {table} t USING (SELECT {source} FROM RDB$DATABASE) s ON {} \
         WHEN MATCHED AND ({}) THEN UPDATE SET {}",
        same_key.join(" AND "),
        differences.join(" OR "),
        list(names.iter().map(|c| format!("{c} = s.{c}"))),
    );
    if target.mode == WriteMode::Merge {
        let values = list(names.iter().map(|c| format!("s.{c}")));
        sql += &format!(
            " WHEN NOT MATCHED THEN INSERT ({}) VALUES ({values})",
            list(&names)
        );
    }
    sql
}

impl Transaction for FirebirdTransaction<'_> {
    fn dialect(&self) -> &'static dyn Dialect {
        &Firebird
    }

    fn tables(&mut self, schema: Option<&str>) -> Result<Vec<TableName>> {
        catalog::tables(self, schema)
    }

    fn table(&mut self, name: &TableName) -> Result<Option<Table>> {
        catalog::table(self, name)
    }

    fn describe(&mut self, query: &Statement) -> Result<Vec<Column>> {
        // Alone first, so that a mistake is reported at its own line and column.
        self.prepared(&query.sql, |_, _, _| Ok(()))?;
        probe::columns(self, query).map_err(|error| match error.kind() {
            ErrorKind::Failed => {
                error.hint("write one SELECT, and give each column its own name with AS")
            }
            _ => error,
        })
    }

    fn query(&mut self, query: &Statement, rows: usize, emit: Emit<'_>) -> Result<()> {
        let columns = probe::columns(self, query)?;
        self.select(query, &columns, rows, emit)
    }

    fn execute(&mut self, statement: &Statement) -> Result<u64> {
        let values = parameters(&statement.values)?;
        self.prepared(&statement.sql, |tx, _, prepared| tx.start(prepared, values))
    }

    fn validate(&mut self, statement: &Statement) -> Result<()> {
        self.prepared(&statement.sql, |_, _, _| Ok(()))
    }

    fn perform(&mut self, request: &Request, emit: Emit<'_>) -> Result<Outcome> {
        perform::perform(self, &request.statement, emit)
    }

    fn write(&mut self, target: &Target, batch: &Batch) -> Result<u64> {
        self.prepared(&write_sql(target), |tx, _, statement| {
            (0..batch.len()).try_fold(0, |written, row| {
                let values = target.columns.iter().map(|(column, place)| {
                    convert::parameter(batch.get(row, *place), column.ty)
                        .map_err(|problem| Error::value(row, &column.name, problem))
                });
                let changed = tx.start(statement, values.collect::<Result<_>>()?);
                Ok(written + changed.map_err(|error| error.at_row(row))?)
            })
        })
    }

    fn create_temporary(&mut self, name: &str, target: &Target) -> Result<()> {
        if self.table(&TableName::new(name))?.is_none() {
            // A table cannot be used before its creation commits, so that has a transaction of its own.
            let statements = upper_case::create_temporary(&Firebird, name, target);
            let created = self.attachment.transact(Access::Write, &mut |tx| {
                statements
                    .iter()
                    .try_for_each(|sql| tx.execute(&Statement::plain(sql)).map(drop))
            });
            // Another pipe may have been first.
            if self.table(&TableName::new(name))?.is_none() {
                created?;
            }
        }
        self.run(&format!("DELETE FROM {}", Firebird.quote(name)), &[])
            .map(drop)
    }
}
