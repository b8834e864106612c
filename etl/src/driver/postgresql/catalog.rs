//! Scans PostgreSQL's catalog.

use super::Postgresql;
use crate::binder::Statement;
use crate::driver::{Dialect, Transaction, estimate_or_count};
use crate::error::Result;
use crate::schema::{Table, TableName, Type};
use crate::value::OwnedValue;

/// A relation `c` in the name space `n`, as [`TableName::from_row`] takes it.
const NAME: &str = "nullif(n.nspname, current_schema())::text, c.relname::text";
const RELATIONS: &str =
    "pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace";

/// A partitioned table is listed and its partitions are not. Nor are the tables of extensions.
pub(super) fn tables(tx: &mut dyn Transaction, schema: Option<&str>) -> Result<Vec<TableName>> {
    let sql = format!(
        r"SELECT {NAME} FROM {RELATIONS}
          WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
            AND coalesce(n.nspname = :schema, n.nspname NOT LIKE 'pg\_%' AND n.nspname != 'information_schema')
            AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE objid = c.oid AND deptype = 'e' AND classid = c.tableoid)
          ORDER BY 1 NULLS FIRST, 2"
    );
    let rows = tx.fetch(
        &sql,
        &[("schema", schema.map_or(OwnedValue::Null, OwnedValue::text))],
    )?;
    Ok(rows.iter().map(|row| TableName::from_row(row)).collect())
}

fn named(name: &TableName) -> [(&'static str, OwnedValue); 1] {
    [("name", OwnedValue::text(Postgresql.table(name)))]
}

pub(super) fn table(tx: &mut dyn Transaction, name: &TableName) -> Result<Option<Table>> {
    let named = named(name);
    let sql = format!(
        "SELECT {NAME} FROM {RELATIONS} WHERE c.oid = to_regclass(:name) AND c.relkind IN ('r', 'p', 'v', 'm', 'f')"
    );
    let Some(name) = tx
        .fetch(&sql, &named)?
        .first()
        .map(|row| TableName::from_row(row))
    else {
        return Ok(None);
    };
    // A query's description sees through domains, as the rows will.
    let mut columns = tx.describe(&Statement::plain(format!(
        "SELECT * FROM {}",
        Postgresql.table(&name)
    )))?;
    let attributes = tx.fetch(
        "SELECT format_type(atttypid, atttypmod), atttypid < 16384, attgenerated != '',
                (SELECT array_position(conkey, attnum) FROM pg_catalog.pg_constraint WHERE conrelid = attrelid AND contype = 'p')
         FROM pg_catalog.pg_attribute WHERE attrelid = to_regclass(:name) AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
        &named,
    )?;
    let (mut key, mut comparable) = (Vec::new(), true);
    for (column, row) in columns.iter_mut().zip(&attributes) {
        column.declared = row[0].to_text();
        column.portable = row[1] == OwnedValue::Bool(true) && !column.declared.starts_with("reg");
        column.generated = row[2] == OwnedValue::Bool(true);
        if let Some(place) = row[3].borrow().as_int() {
            key.push((place, column.name.clone()));
            // An array or a row is read as JSON, which is not how a parameter spells it.
            comparable &= column.ty != Type::Json;
        }
    }
    key.sort();
    let mut table = Table::new(
        name,
        columns,
        key.into_iter().map(|(_, name)| name).collect(),
    );
    if !comparable {
        table.order.clear();
    }
    let sql = format!(
        "SELECT {NAME} FROM {RELATIONS}
         WHERE c.oid IN (SELECT confrelid FROM pg_catalog.pg_constraint WHERE conrelid = to_regclass(:name))"
    );
    table.parents = tx
        .fetch(&sql, &named)?
        .iter()
        .map(|row| TableName::from_row(row))
        .collect();
    Ok(Some(table))
}

/// The planner's estimate, unless the table is small enough to count or has none.
pub(super) fn count(tx: &mut dyn Transaction, table: &TableName) -> Result<u64> {
    let rows = tx.fetch(
        "SELECT reltuples::bigint FROM pg_catalog.pg_class WHERE oid = to_regclass(:name)",
        &named(table),
    )?;
    estimate_or_count(tx, table, &rows)
}
