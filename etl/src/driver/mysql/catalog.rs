//! Scans `information_schema`.

use crate::binder::Statement;
use crate::driver::{Transaction, estimate_or_count, list};
use crate::error::Result;
use crate::schema::{Table, TableName};
use crate::value::OwnedValue;

const THIS_TABLE: &str = "table_schema = :schema AND table_name = :name";

/// With the schema spelled out, the server opens one table and not all.
fn named(
    tx: &mut dyn Transaction,
    schema: Option<&str>,
    name: &str,
) -> Result<[(&'static str, OwnedValue); 2]> {
    let schema = match schema {
        Some(schema) => OwnedValue::text(schema),
        None => tx
            .fetch("SELECT database()", &[])?
            .into_iter()
            .flatten()
            .next()
            .unwrap_or(OwnedValue::Null),
    };
    Ok([("schema", schema), ("name", OwnedValue::text(name))])
}

pub(super) fn tables(tx: &mut dyn Transaction, schema: Option<&str>) -> Result<Vec<TableName>> {
    let sql = "SELECT nullif(table_schema, database()), table_name FROM information_schema.tables
               WHERE table_schema = :schema AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') ORDER BY table_name";
    let named = named(tx, schema, "")?;
    Ok(tx
        .fetch(sql, &named)?
        .iter()
        .map(|row| TableName::from_row(row))
        .collect())
}

pub(super) fn table(tx: &mut dyn Transaction, name: &TableName) -> Result<Option<Table>> {
    let named = named(tx, name.schema.as_deref(), &name.name)?;
    let sql = format!(
        "SELECT nullif(table_schema, database()), table_name,
                (SELECT transactions FROM information_schema.engines e WHERE e.engine = t.engine)
         FROM information_schema.tables t WHERE {THIS_TABLE}"
    );
    let Some(found) = tx.fetch(&sql, &named)?.into_iter().next() else {
        return Ok(None);
    };
    let name = TableName::from_row(&found);
    let sql = format!(
        "SELECT column_name, column_type, collation_name, extra, data_type FROM information_schema.columns
         WHERE {THIS_TABLE} ORDER BY ordinal_position"
    );
    let rows: Vec<[String; 5]> = tx
        .fetch(&sql, &named)?
        .iter()
        .map(|row| std::array::from_fn(|i| row[i].to_text()))
        .collect();
    let dialect = tx.dialect();
    // By name, since `*` leaves out invisible columns.
    let select = format!(
        "SELECT {} FROM {}",
        list(rows.iter().map(|[name, ..]| dialect.quote(name))),
        dialect.table(&name)
    );
    let mut columns = tx.describe(&Statement::plain(select))?;
    for (column, [_, declared, collation, extra, _]) in columns.iter_mut().zip(&rows) {
        column.declared = if collation.is_empty() {
            declared.clone()
        } else {
            format!("{declared} COLLATE {collation}")
        };
        column.portable = true;
        column.generated = extra.contains(" GENERATED");
    }
    let sql = format!(
        "SELECT nullif(referenced_table_schema, database()), referenced_table_name, column_name, constraint_name
         FROM information_schema.key_column_usage WHERE {THIS_TABLE} ORDER BY ordinal_position"
    );
    let keys = tx.fetch(&sql, &named)?;
    let primary = keys
        .iter()
        .filter(|row| row[3].to_text() == "PRIMARY")
        .map(|row| row[2].to_text());
    // A system-versioned table's key also has a column that is not listed.
    let mut table = Table::new(
        name,
        columns,
        primary
            .filter(|key| rows.iter().any(|[name, ..]| name == key))
            .collect(),
    );
    table.parents = keys
        .iter()
        .filter(|row| row[1] != OwnedValue::Null)
        .map(|row| TableName::from_row(row))
        .collect();
    table.transactional = found[2].to_text() != "NO";
    // These sort one way and compare with a parameter another.
    let erratic = |[name, .., ty]: &[String; 5]| {
        table.primary_key.contains(name) && ["enum", "set", "float", "bit"].contains(&&**ty)
    };
    if rows.iter().any(erratic) {
        table.order.clear();
    }
    Ok(Some(table))
}

/// The engine's estimate, unless the table is small enough to count.
pub(super) fn count(tx: &mut dyn Transaction, table: &TableName) -> Result<u64> {
    let named = named(tx, table.schema.as_deref(), &table.name)?;
    let estimate = tx.fetch(
        &format!("SELECT table_rows FROM information_schema.tables WHERE {THIS_TABLE}"),
        &named,
    )?;
    estimate_or_count(tx, table, &estimate)
}
