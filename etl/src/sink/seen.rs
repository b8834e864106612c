//! Tables of keys, kept in the sink's database so that it is the sink that compares them.

use crate::batch::Batch;
use crate::driver::{Target, Transaction, WriteMode};
use crate::error::Result;
use crate::schema::TableName;

const SEEN: &str = "_pagewake_seen";

/// The key columns of `target`, to be written to `table`.
pub(super) fn keys_of(target: &Target, table: TableName, mode: WriteMode) -> Target {
    let columns: Vec<_> = target
        .key
        .iter()
        .map(|&i| target.columns[i].clone())
        .collect();
    Target {
        table,
        key: (0..columns.len()).collect(),
        columns,
        mode,
        mirror: false,
    }
}

pub(super) fn start(tx: &mut dyn Transaction, target: &Target) -> Result<()> {
    let dialect = tx.dialect();
    let statements = dialect.create_temporary(
        SEEN,
        &dialect.table(&target.table),
        &target.key_names(dialect),
    );
    statements
        .iter()
        .try_for_each(|sql| tx.run(sql, &[]).map(drop))
}

pub(super) fn add(tx: &mut dyn Transaction, target: &Target, batch: &Batch) -> Result<()> {
    if batch.is_empty() {
        return Ok(());
    }
    tx.write(
        &keys_of(target, TableName::new(SEEN), WriteMode::Insert),
        batch,
    )
    .map(drop)
}

/// The condition on the rows of `table`, which has `target`'s key, that they have not been seen.
pub(super) fn unseen(tx: &mut dyn Transaction, target: &Target, table: &str) -> Result<String> {
    let dialect = tx.dialect();
    dialect
        .analyze(SEEN)
        .map(|sql| tx.run(&sql, &[]))
        .transpose()?;
    Ok(dialect.key_in(table, SEEN, &target.key_names(dialect), false))
}

/// Gives the space back.
pub(super) fn finish(tx: &mut dyn Transaction) -> Result<()> {
    tx.run(&format!("DELETE FROM {SEEN}"), &[]).map(drop)
}
