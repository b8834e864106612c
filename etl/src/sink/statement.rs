//! A statement step as a sink: each row is a message, run in the transaction of its cursor.

use super::{Shape, Sink, Traits};
use crate::batch::Batch;
use crate::driver::{Dialect, Transaction};
use crate::engine::Counts;
use crate::engine::cursor::Cursor;
use crate::error::Result;
use crate::step::{Message, Program};

pub(super) struct StatementSink<'a> {
    pub name: String,
    pub program: &'a Program,
    pub shape: &'a Shape,
}

impl Sink for StatementSink<'_> {
    fn check(&self, _: &dyn Dialect, tx: Option<&mut dyn Transaction>) -> Result<()> {
        self.program.check_columns(self.shape)?;
        tx.map_or(Ok(()), |tx| self.program.validate(tx))
    }

    fn prepare(&mut self, tx: &mut dyn Transaction, _: &mut Cursor) -> Result<()> {
        self.check(tx.dialect(), Some(tx))
    }

    /// Nothing is known of the statement, so no row may reach it twice.
    fn traits(&self) -> Traits {
        Traits {
            merges: false,
            clears: false,
            always_full: false,
        }
    }

    fn write(&mut self, tx: &mut dyn Transaction, batch: &Batch, _: bool) -> Result<Counts> {
        let mut counts = Counts::default();
        for row in 0..batch.len() {
            let result = match self.program.bind(Message::Row(self.shape, batch, row)) {
                Ok(bound) => self.program.run_row(tx, &bound),
                Err(error) if self.program.fail_on_error => Err(error),
                Err(error) => Ok(Err(error)),
            };
            match result.map_err(|error| error.at_row(row))? {
                Ok(()) => counts.written += 1,
                // It would fail for every row, and the cursor would pass them all.
                Err(error) if error.is_missing_table() => return Err(error.at_row(row)),
                Err(error) => {
                    counts.skipped += 1;
                    tracing::warn!(
                        "{}: {}: {error}",
                        self.name,
                        self.shape.name_row(&self.shape.key, batch, row)
                    );
                }
            }
        }
        Ok(counts)
    }
}
