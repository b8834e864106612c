//! Finds what a run would do, in read-only transactions.

use pagewake::Standby;
use pagewake_etl_core::error::{Result, Within};
use pagewake_etl_core::schema::Table;

use super::check::{check_pipes, dependencies};
use super::context::{Context, PipeRun};
use super::messages;
use super::runner::with_reader;
use super::stream::Stream;
use super::table_sync::TableSync;
use super::tap::{self, Survey};
use super::vanished::Vanished;
use super::view::View;
use crate::job::file::Job;
use crate::job::spec::{Pipe, SinkKind, Source};
use crate::options::RunOptions;
use crate::pool::PooledConnection;
use crate::preview::{Change, ColumnPlan, TablePlan};
use crate::shape::Shape;
use crate::sink::{self, table::columns::TableSink, table::rebuild};
use crate::state::cursor::{self, CURSORS, Cursor};
use crate::state::pipes;
use crate::store::STORE;

impl Job {
    /// Tells what [`Job::run`] would do with these options, and creates and changes nothing.
    ///
    /// `store` is `None` if there is none yet. A database that is down is an error.
    pub fn dry_run(&self, store: Option<&Standby>, options: &RunOptions) -> Result<Vec<TablePlan>> {
        with_reader(self, store, options, |context| {
            check_pipes(context)?;
            let mut plans = Vec::new();
            for (pipe, waits) in self.pipes.iter().zip(dependencies(self)) {
                let exists = matches!(pipe.source, Source::Messages(_))
                    || context.systems[&pipe.system].spec.driver.exists();
                match exists.then(|| plan_pipe(context, pipe)) {
                    Some(Err(error)) if error.is_missing_table() && !waits.is_empty() => {}
                    Some(planned) => {
                        plans.extend(planned?);
                        continue;
                    }
                    None => {}
                }
                let name = pipe.sink_name().unwrap_or_default();
                plans.push(bare_plan(pipe, name, Change::Unknown));
            }
            Ok(plans)
        })
    }
}

fn bare_plan(pipe: &Pipe, table: &str, change: Change) -> TablePlan {
    TablePlan {
        pipe: pipe.name.clone(),
        table: table.to_owned(),
        source: None,
        rows: None,
        change,
        resumes_at: None,
        is_remasked: false,
        columns: Vec::new(),
    }
}

fn plan_pipe(context: &Context<'_>, pipe: &Pipe) -> Result<Vec<TablePlan>> {
    let (place, store) = (&pipe.place, &context.systems[STORE]);
    let epoch = match store.spec.driver.exists() {
        true => (store.acquire(&|| false)?).read(|tx| pipes::epoch(tx, &pipe.name))?,
        false => 0,
    };
    let run = &PipeRun::new(context, pipe, epoch);
    let exists = run.sink.spec.driver.exists();
    let sink = exists.then(|| run.sink.acquire(&|| false)).transpose();
    let mut sink = sink.within(place)?;
    if let Source::Messages(spec) = &pipe.source {
        messages::reach(spec).within(place)?;
        let shape = messages::shape(pipe, spec);
        return Ok(vec![plan_stream(run, &shape, &mut sink).within(place)?]);
    }
    let mut source = run.source.acquire(&|| false).within(place)?;
    if let Source::Stream(spec) = &pipe.source {
        let shape = source.read(|tx| Stream::resolve(tx, spec))?.shape;
        return Ok(vec![plan_stream(run, &shape, &mut sink).within(place)?]);
    }
    tap::in_view(run, &mut source, false, |source| {
        let survey = Survey::take(run, source, &mut Default::default())?;
        let cursors = match (&mut sink, &pipe.sink.kind) {
            (Some(sink), SinkKind::Table(_)) => {
                sink.read(|tx| cursor::of_tables(tx, run.schema()))?
            }
            _ => Vec::new(),
        };
        let mut plans = Vec::new();
        for sync in &survey.syncs {
            let plan = tap::refuse_other_copy(run, &cursors, sync)
                .and_then(|()| plan_table(run, sync, source, &mut sink));
            plans.push(plan.within(tap::place_of(run, sync))?);
        }
        let vanished =
            Vanished::find(run, source, &cursors, &survey.syncs, &survey.choice).within(place)?;
        survey
            .refuse_renamed(run, &cursors, &vanished)
            .within(place)?;
        for name in vanished.0.iter().filter(|name| !run.shares(name)) {
            let sink = sink.as_mut().expect("it has a cursor");
            let cursor = saved_cursor(run, sink, name)?;
            if sink.read(|tx| rebuild::has_made(tx, &run.sink_table(name), &cursor))? {
                plans.push(bare_plan(pipe, name, Change::Drop));
            }
        }
        Ok(plans)
    })
}

fn saved_cursor(run: &PipeRun<'_>, sink: &mut PooledConnection, name: &str) -> Result<Cursor> {
    let kind = sink::label(&run.pipe.sink.kind);
    match sink.read(|tx| tx.table(&run.sink_table(CURSORS)))? {
        Some(_) => run.load_cursor(sink, name, kind),
        None => Ok(Cursor::new(run.schema(), [&run.pipe.name, name, kind])),
    }
}

fn plan_table(
    run: &PipeRun<'_>,
    sync: &TableSync,
    source: &mut View<'_>,
    sink: &mut Option<PooledConnection>,
) -> Result<TablePlan> {
    let (spec, shape) = (&sync.relation.spec, &sync.relation.shape);
    let (mut table_sink, mut existing) = (sync.table_sink(run, &[]), None);
    let change = table_sink.as_ref().map_or(Change::Keep, |_| Change::Create);
    let mut plan = bare_plan(run.pipe, &sync.name, change);
    if let Some(table) = shape.table_name().filter(|_| spec.query.is_none()) {
        let rows = source.read_rows(&shape.masks, |tx| tx.count(table))?;
        plan.rows = Some(rows.min(spec.limit.unwrap_or(u64::MAX)));
        plan.source = Some(table.to_string());
    }
    if let Some(sink) = sink {
        let saved = saved_cursor(run, sink, &sync.name)?;
        plan.is_remasked =
            saved.state.rows > 0 && saved.state.table.masks != shape.masks.fingerprints();
        let mut cursor = sync.claim(run, sink, saved)?;
        if let Some(table_sink) = &mut table_sink {
            (plan.change, existing) = sink.read(|tx| table_sink.foresee(tx, &mut cursor))?;
        }
        let goes_on = plan.change == Change::Keep && run.full_request.is_none();
        plan.resumes_at = cursor.state.describe().filter(|_| goes_on);
    }
    plan.columns = plan_columns(run, shape, table_sink.as_ref(), existing.as_ref());
    Ok(plan)
}

fn plan_stream(
    run: &PipeRun<'_>,
    shape: &Shape,
    sink: &mut Option<PooledConnection>,
) -> Result<TablePlan> {
    let name = run.pipe.sink_name().unwrap_or_default();
    let mut plan = bare_plan(run.pipe, name, Change::Keep);
    let SinkKind::Table(spec) = &run.pipe.sink.kind else {
        plan.columns = plan_columns(run, shape, None, None);
        return Ok(plan);
    };
    let table_sink = TableSink::new(spec.clone(), name, shape, false, &[]);
    let find = |sink: &mut PooledConnection| sink.read(|tx| tx.table(&table_sink.name));
    let existing = sink.as_mut().map(find).transpose()?.flatten();
    let missing = |table| table_sink.missing(run.sink.dialect(), table);
    plan.change = match existing.as_ref().map(missing) {
        None => Change::Create,
        Some(missing) if missing.is_empty() || !spec.add_columns => Change::Keep,
        Some(missing) => Change::AddColumns(shape.names(&missing)),
    };
    plan.columns = plan_columns(run, shape, Some(&table_sink), existing.as_ref());
    Ok(plan)
}

fn plan_columns(
    run: &PipeRun<'_>,
    shape: &Shape,
    sink: Option<&TableSink<'_>>,
    existing: Option<&Table>,
) -> Vec<ColumnPlan> {
    let column = |pos: usize, sink_type| ColumnPlan {
        name: shape.name(pos).clone(),
        source_type: shape.source_column(pos).declared.clone(),
        sink_type,
        is_key: shape.key.contains(&pos),
        mask: shape.masks.method(pos).map(|method| method.name()),
    };
    let Some(sink) = sink else {
        return shape.kept.iter().map(|&pos| column(pos, None)).collect();
    };
    let types = sink.types(run.sink.dialect(), existing).into_iter();
    types.map(|(pos, ty)| column(pos, Some(ty))).collect()
}
