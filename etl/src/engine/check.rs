//! Checks a whole job against its databases before anything is written.

use std::collections::HashMap;

use pagewake_etl_core::error::{Error, ErrorKind, Result, Within};
use pagewake_etl_core::sql::Dialect;
use pagewake_etl_core::sql::lexer::{self, Syntax};
use pagewake_etl_drivers::sqlite::Sqlite;

use super::context::Context;
use super::stream::Stream;
use super::{messages, scan};
use crate::job::file::Job;
use crate::job::spec::{Pipe, SinkKind, Source};
use crate::sink;
use crate::state::cursor::{self, Listed};
use crate::store::STORE;

/// Whether `reader` may read something that `writer` writes.
fn feeds(writer: &Pipe, reader: &Pipe) -> bool {
    if let (SinkKind::Table(_), SinkKind::Statement(_)) = (&writer.sink.kind, &reader.sink.kind)
        && writer.sink.system == reader.sink.system
    {
        return true;
    }
    if std::ptr::eq(writer, reader) || writer.sink.system != reader.system {
        return false;
    }
    match (&reader.source, writer.sink_name()) {
        (Source::Sql(read), Some(name)) if !matches!(writer.sink.kind, SinkKind::Statement(_)) => {
            let syntax = Syntax {
                backtick_names: true,
                bracket_names: true,
                ..Syntax::default()
            };
            let queries = read.query.iter().map(|query| &query.value);
            let words = queries.flat_map(|sql| lexer::tokens(sql, syntax).map(|(_, word)| word));
            let tables = read.table.iter().map(|table| table.value.name.as_str());
            let parts = tables.clone().flat_map(|name| name.rsplit('.'));
            words.chain(tables).chain(parts).any(|word| {
                word.trim_matches(['"', '`', '[', ']'])
                    .eq_ignore_ascii_case(name)
            })
        }
        _ => true,
    }
}

/// For each pipe, those whose first run it waits for. In a cycle, the file's order decides.
pub(super) fn dependencies(job: &Job) -> Vec<Vec<usize>> {
    let count = job.pipes.len();
    let mut waits = vec![Vec::new(); count];
    let pairs = (0..count).flat_map(|later| (0..later).map(move |earlier| (later, earlier)));
    let backwards = pairs.clone().map(|(later, earlier)| (earlier, later));
    for (reader, writer) in pairs.chain(backwards) {
        if feeds(&job.pipes[writer], &job.pipes[reader]) && !waits_for(&waits, writer, reader) {
            waits[reader].push(writer);
        }
    }
    waits
}

fn waits_for(waits: &[Vec<usize>], from: usize, to: usize) -> bool {
    let (mut reached, mut next) = (vec![false; waits.len()], vec![from]);
    while let Some(pipe) = next.pop() {
        let is_new = |&&other: &&usize| !std::mem::replace(&mut reached[other], true);
        next.extend(waits[pipe].iter().filter(is_new));
    }
    reached[to]
}

/// Checks every pipe that can be reached, and notes in `context` which tables several of them
/// write.
pub(super) fn check_pipes(context: &mut Context<'_>) -> Result<()> {
    let job = context.job;
    let mut writers: HashMap<(String, String, String), &Pipe> = HashMap::new();
    let mut shared = Vec::new();
    for (pipe, waits) in job.pipes.iter().zip(dependencies(job)) {
        // A standby that takes over a follower must not give up on a source that is down just then.
        let is_patient = job.waits_for_databases || (pipe.follows() && context.store.is_some());
        let mut names = match check_pipe(context, pipe, !waits.is_empty()) {
            // A job may be started before its databases are. The pipe is checked when it runs.
            Err(error) if error.kind() == ErrorKind::Unavailable && is_patient => Vec::new(),
            Err(error) if error.kind() == ErrorKind::Stopped => return Ok(()),
            names => names?,
        };
        if names.is_empty() {
            names.extend(pipe.sink_name().map(str::to_owned));
        }
        for name in names {
            let folded = sink_dialect(context, pipe).fold(&name);
            let (space, exclusive) = exclusivity(pipe);
            let key = (pipe.sink.system.clone(), space, folded.clone());
            let Some(other) = writers.insert(key, pipe) else {
                continue;
            };
            if exclusive || exclusivity(other).1 {
                return Err(Error::config(format!(
                    "pipe {:?} writes {name:?} too, and one would delete the other's rows",
                    other.name
                ))
                .hint("give each a sink of its own")
                .within(&pipe.sink.place));
            }
            if pipe.claims_its_tables() && other.claims_its_tables() {
                return Err(Error::config(format!(
                    "pipe {:?} copies a table to {name:?} too, and \
                     each would overwrite the other's rows",
                    other.name
                ))
                .hint(
                    "give each a sink of its own, or set \"load: \
                     merge\" on both to combine them",
                )
                .within(&pipe.sink.place));
            }
            shared.push((pipe.sink.system.clone(), folded));
        }
    }
    context.shared = shared;
    Ok(())
}

/// The name space of a pipe's sink, and whether it deletes rows without asking whose they are.
fn exclusivity(pipe: &Pipe) -> (String, bool) {
    match &pipe.sink.kind {
        SinkKind::Table(table) => (
            format!("table {}", table.schema.as_deref().unwrap_or("")),
            pipe.replaces(),
        ),
        SinkKind::Dataset => ("dataset".to_owned(), true),
        SinkKind::Statement(_) => (format!("statement of {}", pipe.name), false),
    }
}

fn sink_dialect(context: &Context<'_>, pipe: &Pipe) -> &'static dyn Dialect {
    let system = context.systems.get(&pipe.sink.system);
    system.map_or(&Sqlite, |system| system.dialect())
}

/// Returns the names that the pipe writes, as far as they can be known yet.
fn check_pipe(context: &Context<'_>, pipe: &Pipe, fed: bool) -> Result<Vec<String>> {
    let system = |name| context.systems.get(name);
    let existing = |name| system(name).filter(|system| system.spec.driver.exists());
    let allows_one = system(&pipe.system).is_some_and(|system| system.spec.connections < 2);
    if pipe.system == pipe.sink.system && allows_one {
        return Err(Error::config(
            "reading and writing one system takes two connections, and it allows one",
        )
        .within(&pipe.place));
    }
    let stopped = || context.is_stopping();
    let dialect = sink_dialect(context, pipe);
    let named = |shape| vec![(pipe.sink_name().unwrap_or_default().to_owned(), shape)];
    // The connection is given back at once, since the sink may need its slot.
    let shapes = match (&pipe.source, existing(&pipe.system)) {
        (Source::Messages(spec), _) => Ok(named(messages::shape(pipe, spec))),
        (_, None) => return Ok(Vec::new()),
        (_, Some(source)) => source.acquire(&stopped).within(&pipe.place)?.read(|tx| {
            if let Source::Stream(spec) = &pipe.source {
                return Ok(named(Stream::resolve(tx, spec)?.shape));
            }
            if let Some(log) = source.spec.driver.change_log().filter(|_| pipe.follows()) {
                log.check(tx).within(&pipe.place)?;
            }
            let syncs = scan::scan(tx, pipe, dialect)?.syncs.into_iter();
            Ok(syncs.map(|sync| (sync.name, sync.relation.shape)).collect())
        }),
    };
    let shapes = match shapes {
        // Its source may be a table that another pipe has yet to make.
        Err(error) if fed && error.is_missing_table() => return Ok(Vec::new()),
        // A table is being altered, or the like. The run will try again.
        Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(Vec::new()),
        // A follower starts beside schema changes, and its run reports an error that repeats.
        Err(error) if error.kind() == ErrorKind::Failed && pipe.follows() => return Ok(Vec::new()),
        shapes => shapes?,
    };
    let place = &pipe.sink.place;
    let target = existing(&pipe.sink.system).map(|sink| sink.acquire(&stopped));
    let mut target = target.transpose().within(place)?;
    let cursors = match (&mut target, &pipe.sink.kind) {
        (Some(target), SinkKind::Table(table)) if dialect.why_no_sink().is_none() => {
            let schema = table.schema.as_ref().filter(|_| pipe.sink.system != STORE);
            let cursors = target.read(|tx| cursor::of_tables(tx, schema));
            cursors.within(place)?
        }
        _ => Vec::new(),
    };
    for (name, shape) in &shapes {
        if let (Some(own), SinkKind::Table(sink)) = (shape.table_name(), &pipe.sink.kind)
            && pipe.system == pipe.sink.system
            && sink.schema == own.schema
            && dialect.fold(&own.name) == dialect.fold(name)
        {
            let error = Error::config(format!("table {name:?} is the pipe's own source"));
            return Err(error.hint("name another \"table\" in the sink")).within(place);
        }
        let is_own = |known: &Listed| known.pipe == pipe.name && known.part == *name;
        let sink = sink::open(&pipe.sink.kind, name, shape, false, &[]);
        let checked = match &mut target {
            // A read-only transaction would not even prepare a change.
            Some(target) if matches!(pipe.sink.kind, SinkKind::Statement(_)) => {
                match target.autocommit(|tx| sink.check(dialect, Some(tx))) {
                    Err(error) if fed && error.is_missing_table() => Ok(()),
                    checked => checked,
                }
            }
            // The table may be the pipe's own, which the run will bring in line with its source.
            Some(_) if cursors.iter().any(is_own) => sink.check(dialect, None),
            Some(target) => target.read(|tx| sink.check(dialect, Some(tx))),
            None => sink.check(dialect, None),
        };
        checked.within(format!("table {name:?}")).within(place)?;
    }
    Ok(shapes.into_iter().map(|(name, _)| name).collect())
}
