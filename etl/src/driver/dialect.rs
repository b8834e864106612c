//! How SQL is spelled. The provided methods give the standard's way.

use crate::binder::Syntax;
use crate::schema::{Column, OrderTerm, TableName};
use crate::value::Value;

/// Joins with commas.
pub(crate) fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.as_ref().to_owned())
        .collect::<Vec<_>>()
        .join(", ")
}

pub(crate) trait Dialect: Sync {
    /// The `database_type`.
    fn name(&self) -> &'static str;

    fn syntax(&self) -> Syntax;

    /// Stands for the statement's value `number`, counted from 1.
    fn placeholder(&self, number: usize, value: Value<'_>) -> String;

    /// Whether a placeholder can be repeated without giving its value again.
    fn numbers_placeholders(&self) -> bool {
        true
    }

    /// The type for a new column that can hold all the values of another database's `column`.
    fn column_type(&self, column: &Column, in_key: bool) -> String;

    /// Two names of columns or tables are the same to the database if these are equal.
    fn fold(&self, name: &str) -> String;

    /// True to read a table with one `LIMIT` query per chunk, false to stream one query.
    fn reads_in_pages(&self) -> bool {
        true
    }

    fn quote(&self, name: &str) -> String {
        format!("\"{}\"", name.replace('"', "\"\""))
    }

    fn table(&self, name: &TableName) -> String {
        match &name.schema {
            Some(schema) => format!("{}.{}", self.quote(schema), self.quote(&name.name)),
            None => self.quote(&name.name),
        }
    }

    fn limit(&self, select: &str, rows: u64) -> String {
        format!("{select} LIMIT {rows}")
    }

    /// An `ORDER BY` term that puts NULL before every value.
    fn nulls_first(&self, expression: &str) -> String {
        format!("{expression} NULLS FIRST")
    }

    /// `expression` under the collation of `term`.
    fn collated(&self, expression: &str, term: &OrderTerm) -> String {
        match &term.collation {
            Some(collation) => format!("{expression} COLLATE {}", self.quote(collation)),
            None => expression.to_owned(),
        }
    }

    /// The condition that the `columns`, in their order, come after the `values`.
    fn after(&self, columns: &[String], values: &[String]) -> String {
        format!("({}) > ({})", list(columns), list(values))
    }

    /// What follows the column list of `CREATE TABLE`.
    fn table_options(&self) -> &'static str {
        ""
    }

    /// Creates a table. `portable` says that the columns were declared in this make of database.
    fn create_table(
        &self,
        name: &TableName,
        columns: &[Column],
        key: &[String],
        portable: bool,
    ) -> String {
        let mut parts: Vec<String> = columns
            .iter()
            .map(|column| self.definition(column, key.contains(&column.name), portable))
            .collect();
        if !key.is_empty() {
            parts.push(format!(
                "PRIMARY KEY ({})",
                list(key.iter().map(|name| self.quote(name)))
            ));
        }
        format!(
            "CREATE TABLE {} ({}){}",
            self.table(name),
            list(parts),
            self.table_options()
        )
    }

    /// A column's name and type, as `CREATE TABLE` and `ADD COLUMN` take them.
    fn definition(&self, column: &Column, in_key: bool, portable: bool) -> String {
        let ty = if portable && column.portable {
            column.declared.clone()
        } else {
            self.column_type(column, in_key)
        };
        format!("{} {ty}", self.quote(&column.name))
            .trim_end()
            .to_owned()
    }

    /// Statements that make `seen` an empty table of this session alone, with `table`'s `key`.
    fn create_temporary(&self, seen: &str, table: &str, key: &[String]) -> Vec<String>;

    /// The condition on the rows of `table` that `other` has their `key`, or that it has not.
    fn key_in(&self, table: &str, other: &str, key: &[String], present: bool) -> String {
        let equal: Vec<String> = key.iter().map(|k| format!("{table}.{k} = o.{k}")).collect();
        let not = if present { "" } else { "NOT " };
        format!(
            "{not}EXISTS (SELECT 1 FROM {other} o WHERE {})",
            equal.join(" AND ")
        )
    }

    /// Where foreign keys are checked row by row: deletes the rows that no other refers to.
    fn delete_leaves(&self, _table: &str) -> Option<String> {
        None
    }

    /// A statement that tells the planner of a temporary table's size, if it needs telling.
    fn analyze(&self, _table: &str) -> Option<String> {
        None
    }
}
