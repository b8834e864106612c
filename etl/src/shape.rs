//! What a source's batches look like.

use std::collections::BTreeMap;

use pagewake_etl_core::data::{Batch, digest};
use pagewake_etl_core::schema::{Column, Table, TableName};
use pagewake_etl_core::sql::list;

use crate::mask::Masks;

/// The columns of a source's batches, and what is known of its rows.
#[derive(Default)]
pub(crate) struct Shape {
    /// As they are once masked.
    pub columns: Vec<Column>,
    pub masks: Masks,
    /// The positions of the columns that the job wants. Others are read only for their keys or
    /// order.
    pub kept: Vec<usize>,
    pub key: Vec<usize>,
    /// The source enforces the key. Otherwise it is only declared by the job.
    pub key_is_unique: bool,
    /// A column of the key is on the blacklist.
    pub key_withheld: bool,
    /// The position of a SQLite rowid that no column stands for.
    pub rowid: Option<usize>,
    /// The position of a column that the job did not ask for, which a table need not have.
    pub implied: Option<usize>,
    /// The position of a JSON document, in which a statement finds whatever is not a column.
    pub document: Option<usize>,
    /// The kind of database that declared the columns.
    pub dialect: &'static str,
    pub table: Option<Table>,
    /// The batches have all of `table`'s columns unmasked, and its key.
    pub whole: bool,
    /// Later runs read only the rows that have changed.
    pub follows: bool,
    /// Between full runs the sink keeps the rows that the source deletes, and the job may rely on
    /// that.
    pub archives: bool,
    /// Constraints for a new table, in the sink's SQL.
    pub foreign_keys: Vec<String>,
    /// By position: the collations that a new SQLite table gives its columns.
    pub collations: BTreeMap<usize, String>,
    /// A new table will get some of the source's unique indexes.
    pub has_unique_indexes: bool,
    pub preserve_nulls: bool,
}

impl Shape {
    /// The rows of a query, without a key.
    pub fn plain(columns: Vec<Column>, dialect: &'static str) -> Self {
        Self {
            kept: (0..columns.len()).collect(),
            columns,
            dialect,
            ..Self::default()
        }
    }

    /// The name of the column at this position.
    pub fn name(&self, pos: usize) -> &String {
        &self.columns[pos].name
    }

    /// The column at this position, as the source gives it.
    pub fn source_column(&self, pos: usize) -> &Column {
        let masked = self.masks.0.get(&pos);
        masked.map_or(&self.columns[pos], |masked| &masked.original)
    }

    pub fn source_columns(&self) -> Vec<Column> {
        let positions = 0..self.columns.len();
        Vec::from_iter(positions.map(|pos| self.source_column(pos).clone()))
    }

    pub fn names(&self, positions: &[usize]) -> Vec<String> {
        positions
            .iter()
            .map(|&pos| self.name(pos).clone())
            .collect()
    }

    /// Changes whenever the rows that have been copied may no longer be what the source would give.
    pub fn digest(&self) -> String {
        let columns = self.source_columns();
        let columns = Vec::from_iter(columns.iter().map(|c| (&c.name, &c.declared, c.ty)));
        let mut text = format!("{columns:?} {:?} {:?}", self.kept, self.key);
        if !self.masks.is_empty() {
            text += &format!(" {:?}", self.masks.fingerprints());
        }
        digest(&[&text])
    }

    pub fn table_name(&self) -> Option<&TableName> {
        self.table.as_ref().map(|table| &table.name)
    }

    /// Names a row for an error, by the columns at `positions` or else by its first.
    pub fn name_row(&self, positions: &[usize], batch: &Batch, row: usize) -> String {
        let positions = if positions.is_empty() {
            &self.kept[..1]
        } else {
            positions
        };
        let value = |&pos: &usize| format!("{} = {}", self.name(pos), batch.get(row, pos));
        format!("row with {}", list(positions.iter().map(value)))
    }
}
