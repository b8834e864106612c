//! Compares a source with its copy in a store, row by row, and changes neither.
//!
//! Both sides are read at once, and each row becomes a `digest` of its key and one of its values.
//! The `matcher` pairs them. Nothing depends on how either side sorts, and no saved checksum is
//! trusted.

mod digest;
mod matcher;
pub(crate) mod report;
mod table;

use pagewake::Standby;
use pagewake_etl_core::error::{Error, Result, Within};

use self::report::{Comparison, TableComparison};
use super::context::PipeRun;
use super::runner::with_reader;
use super::tap::{self, Survey};
use super::vanished::Vanished;
use crate::job::file::Job;
use crate::job::spec::{SinkKind, Source};
use crate::options::RunOptions;
use crate::state::cursor;
use crate::store::{STORE, store_error, store_sql_error};

impl Job {
    /// Compares each table of the source with its copy in the store, and changes nothing.
    ///
    /// Every pipe has to be a tap or a SQL source that writes tables in the store. Each reads one
    /// snapshot of its source and one of the store.
    pub fn compare(&self, store: &Standby) -> Result<Comparison> {
        with_reader(self, Some(store), &RunOptions::default(), |context| {
            let mut tables = Vec::new();
            for pipe in &self.pipes {
                if pipe.sink.system != STORE
                    || !matches!(pipe.sink.kind, SinkKind::Table(_))
                    || matches!(pipe.source, Source::Stream(_) | Source::Messages(_))
                {
                    let message = "only a tap or SQL source with tables in the store is compared";
                    return Err(Error::config(message).within(&pipe.place));
                }
                tables.extend(compare_pipe(&PipeRun::new(context, pipe, 0), store)?);
            }
            Ok(Comparison { tables })
        })
    }
}

fn compare_pipe(run: &PipeRun<'_>, store: &Standby) -> Result<Vec<TableComparison>> {
    let place = &run.pipe.place;
    let mut sink = run.sink.acquire(&|| false)?;
    let mut source = run.source.acquire(&|| false).within(place)?;
    tap::in_view(run, &mut source, true, |source| {
        let survey = Survey::take(run, source, &mut Default::default())?;
        let mut copy = store.connect().map_err(store_error)?;
        copy.execute_batch("BEGIN").map_err(store_sql_error)?;
        let cursors = sink.read(|tx| cursor::of_tables(tx, None))?;
        let vanished = Vanished::among_all(run, source, &cursors, &survey.syncs, &survey.choice)
            .within(place)?;
        let mut tables = Vec::new();
        for sync in &survey.syncs {
            let mut own = cursors.iter().filter(|own| own.part == sync.name);
            let is_made = own.any(|own| own.state.table.layout.is_some());
            let compared = table::compare(run, sync, is_made, source, &mut copy);
            tables.push(compared.within(tap::place_of(run, sync))?);
        }
        for name in vanished.0 {
            tables.extend(table::extra(&copy, name)?);
        }
        Ok(tables)
    })
}
