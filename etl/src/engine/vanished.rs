//! Drops the copies of tables that the source no longer has.
//!
//! Only a tap that finds its tables in the catalog does this, and only to tables that it made itself
//! and would still choose. A table that the account can no longer see is not gone, and fails the run.

use pagewake_etl_core::error::{Error, Result, Within};
use pagewake_etl_core::schema::TableName;
use pagewake_etl_core::sql::Statement;

use super::choice::Choice;
use super::context::PipeRun;
use super::query::fingerprint;
use super::scan::copy_name;
use super::table_sync::TableSync;
use super::view::View;
use crate::job::spec::{Load, SinkKind, Source};
use crate::pool::PooledConnection;
use crate::sink;
use crate::sink::table::rebuild;
use crate::state::cursor::Listed;

/// The names of the copies.
pub(super) struct Vanished(pub Vec<String>);

impl Vanished {
    pub fn find(
        run: &PipeRun<'_>,
        source: &mut View<'_>,
        cursors: &[Listed],
        syncs: &[TableSync],
        choice: &Choice,
    ) -> Result<Self> {
        let mut gone = Vec::new();
        let (Source::Tap(tap), SinkKind::Table(sink)) = (&run.pipe.source, &run.pipe.sink.kind)
        else {
            return Ok(Self(gone));
        };
        if !choice.lists()
            || run.pipe.sink.name.is_some()
            || matches!(sink.load, Some(Load::Append | Load::Update))
        {
            return Ok(Self(gone));
        }
        let system = run.source.identity();
        for listed in cursors.iter().filter(|listed| listed.pipe == run.pipe.name) {
            let (name, state) = (&listed.part, &listed.state);
            if state.system.is_empty() || syncs.iter().any(|sync| sync.name == *name) {
                continue;
            }
            let was_listed = state.table.listed_in == run.pipe.listed_schema();
            match origin(run, listed).filter(|table| state.system == system && choice.admits(table))
            {
                Some(origin)
                    if is_gone(source, choice, &origin, was_listed)
                        .within(format!("table {name:?}"))? =>
                {
                    gone.push(name.clone())
                }
                _ => run.warn_once(format!(
                    "table {name:?} is a copy from {}, and is no longer kept up to date",
                    state.system
                )),
            }
        }
        if !gone.is_empty() && (syncs.is_empty() || tap.tuning.fail_if_empty) {
            let why = if syncs.is_empty() {
                "it has no tables at all"
            } else {
                "\"if_source_empty\" is fail"
            };
            return Err(Error::failed(format!(
                "the source no longer has {:?}, and {why}; nothing was dropped",
                gone[0]
            ))
            .hint(format!(
                "if that is right, drop the copy and run: pagewake reset STORE {:?}",
                run.pipe.name
            )));
        }
        Ok(Self(gone))
    }

    /// As `find`, for a comparison, whose tap need not be the one that made the copies.
    pub fn among_all(
        run: &PipeRun<'_>,
        source: &mut View<'_>,
        cursors: &[Listed],
        syncs: &[TableSync],
        choice: &Choice,
    ) -> Result<Self> {
        let mut gone = Vec::new();
        let (Source::Tap(tap), None) = (&run.pipe.source, &run.pipe.sink.name) else {
            return Ok(Self(gone));
        };
        let is_compared = |listed: &&Listed| syncs.iter().any(|sync| sync.name == listed.part);
        // A source may be reached under another address. A tap that has none of its tables is
        // taken to read another database.
        let makers = Vec::from_iter(cursors.iter().filter(is_compared).map(|own| &own.pipe));
        let system = run.source.identity();
        for listed in cursors.iter().filter(|listed| !is_compared(listed)) {
            let (name, state) = (&listed.part, &listed.state);
            let mut others = (run.context.job.pipes.iter()).filter(|own| own.name != run.pipe.name);
            if (state.system != system && !makers.contains(&&listed.pipe))
                || others.any(|other| other.name == listed.pipe)
                || gone.contains(name)
            {
                continue;
            }
            let is_chosen = |table: &TableName| {
                let in_schema = [&tap.schema, &table.schema].contains(&&None);
                (in_schema || tap.schema == table.schema)
                    && copy_name(tap, table) == *name
                    && choice.admits(table)
            };
            let was_listed = state.table.listed_in == run.pipe.listed_schema();
            if let Some(table) = origin(run, listed).filter(is_chosen)
                && is_gone(source, choice, &table, was_listed).within(format!("table {name:?}"))?
            {
                gone.push(name.clone());
            }
        }
        Ok(Self(gone))
    }

    /// Drops those whose names the sink cannot tell from a new table's.
    pub fn drop_colliding(
        &mut self,
        run: &PipeRun<'_>,
        target: &mut PooledConnection,
        syncs: &[TableSync],
    ) -> Result<()> {
        let dialect = run.sink.dialect();
        let needed: Vec<_> = syncs.iter().map(|sync| dialect.fold(&sync.name)).collect();
        let is_needed = |name: &mut String| needed.contains(&dialect.fold(name));
        Self(self.0.extract_if(.., is_needed).collect()).drop_all(run, target)
    }

    pub fn drop_all(self, run: &PipeRun<'_>, target: &mut PooledConnection) -> Result<()> {
        for name in self.0.iter().filter(|name| !run.shares(name)) {
            let mut cursor = run.load_cursor(target, name, sink::label(&run.pipe.sink.kind))?;
            let table = run.sink_table(name);
            let dropped = target.write(|tx| rebuild::drop_copy(tx, &table, &mut cursor));
            let fate = match dropped.within(format!("table {name:?}"))? {
                true => "its copy is dropped",
                false => "nothing is dropped, since this pipe did not make the table",
            };
            run.warn_once(format!("the source no longer has {name:?}; {fate}"));
            run.mirror(&cursor)?;
        }
        Ok(())
    }
}

/// The first release recorded only a digest of the name, which can confirm a guess.
fn origin(run: &PipeRun<'_>, listed: &Listed) -> Option<TableName> {
    let (dialect, guess) = (run.source.dialect(), TableName::new(&listed.part));
    let is_confirmed =
        listed.state.relation == fingerprint(dialect, &[&format!("{} q", dialect.table(&guess))]);
    let table = &listed.state.table;
    let guess = (is_confirmed && table.shape.is_empty()).then_some(guess);
    table.origin.clone().or(guess)
}

fn is_gone(
    source: &mut View<'_>,
    choice: &Choice,
    table: &TableName,
    was_listed: bool,
) -> Result<bool> {
    // A catalog may hide a table that is forbidden, but a query tells the two cases apart.
    let probed = source.read(|tx| {
        let table = tx.dialect().table(table);
        let select = format!("SELECT 1 AS one FROM {table} WHERE 1 = 0");
        tx.query(&Statement::plain(select), 1, &mut |_| Ok(()))
    });
    match probed {
        Err(error) if error.is_missing_table() => source.recover().map(|()| true),
        Err(error) => {
            Err(error.hint("its copy is kept; grant access again, or name the tables to copy"))
        }
        // It is a view or a partition now, unless the catalog has missed it in the moment of a swap,
        // as MariaDB's can during ALTER TABLE.
        Ok(()) if was_listed => {
            let listed_now = source.read(|tx| tx.tables(table.schema.as_deref()))?;
            match listed_now.contains(table) && !choice.listed.contains(table) {
                true => Err(Error::unavailable("it was altered as the run began")),
                false => Ok(true),
            }
        }
        // Where case does not matter, the query may have found the table under its new name.
        Ok(()) => {
            Ok((source.read(|tx| tx.table(table))?).is_some_and(|now| now.name.name != table.name))
        }
    }
}
