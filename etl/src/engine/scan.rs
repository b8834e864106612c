//! Finds the relations of a tap or a SQL source, and names their sinks.

use std::collections::HashMap;

use pagewake_etl_core::config::Located;
use pagewake_etl_core::driver::Transaction;
use pagewake_etl_core::error::{Error, ErrorKind, Result};
use pagewake_etl_core::schema::TableName;
use pagewake_etl_core::sql::Dialect;

use super::choice::{Choice, Chosen};
use super::masking;
use super::relation::Relation;
use super::table_sync::TableSync;
use crate::job::spec::{Pipe, ReadSpec, SinceSpec, Source, TapSpec};

pub(super) struct Scan {
    pub syncs: Vec<TableSync>,
    pub choice: Choice,
}

/// What a tap calls its copy of a table.
pub(super) fn copy_name(tap: &TapSpec, table: &TableName) -> String {
    match table.schema.as_ref().filter(|_| tap.schema.is_none()) {
        Some(schema) => format!("{schema}_{}", table.name),
        None => table.name.clone(),
    }
}

/// The pipe's relations, as its source has them now.
pub(super) fn scan(tx: &mut dyn Transaction, pipe: &Pipe, sink: &dyn Dialect) -> Result<Scan> {
    let (choice, specs) = match &pipe.source {
        Source::Tap(tap) => {
            let (choice, chosen) = Choice::make(tx, pipe, tap, sink)?;
            let spec = |table: Chosen<'_>| (table.is_listed, tap_spec(pipe, tap, table));
            (choice, chosen.into_iter().map(spec).collect())
        }
        Source::Sql(spec) => (Choice::default(), vec![(false, (**spec).clone())]),
        Source::Stream(_) | Source::Messages(_) => unreachable!("a stream has no relations"),
    };
    if specs.len() > 1 && pipe.sink.name.is_some() {
        return Err(Error::config(format!(
            "the tap has {} tables, and the sink names one",
            specs.len()
        ))
        .hint("narrow \"tables\" to one, or leave the sink's name out")
        .within(&pipe.sink.place));
    }
    let (mut syncs, mut taken) = (Vec::new(), HashMap::new());
    for (is_listed, spec) in specs {
        let asked = spec.table.as_ref().map(|table| table.value.clone());
        let listed = asked.as_ref().filter(|_| is_listed);
        let relation = match (Relation::resolve(tx, spec), listed) {
            // It was listed a moment ago, so the next attempt will list it no longer.
            (Err(error), Some(_)) if error.is_missing_table() => {
                return Err(error.with_kind(ErrorKind::Unavailable));
            }
            // PostgreSQL allows a table without columns, which has nothing to copy.
            (Err(error), Some(name))
                if error.kind() == ErrorKind::Config
                    && matches!(tx.table(name), Ok(Some(table)) if table.columns.is_empty()) =>
            {
                continue;
            }
            (relation, _) => relation?,
        };
        let found = relation.shape.table_name().cloned().or(asked);
        let name = match (&pipe.source, &found) {
            (Source::Tap(tap), Some(table)) if pipe.sink.name.is_none() => copy_name(tap, table),
            _ => pipe
                .sink_name()
                .expect("only a tap leaves the name open")
                .to_owned(),
        };
        let origin = found.map(|name| name.to_string()).unwrap_or_default();
        if let Some(other) = taken.insert(sink.fold(&name), origin.clone()) {
            return Err(Error::config(format!(
                "the tables {other:?} and {origin:?} would both be written to {name:?}"
            ))
            .hint("copy one of them in a pipe of its own, with another sink table")
            .within(&pipe.place));
        }
        syncs.push(TableSync {
            relation,
            name,
            indexes: Vec::new(),
            not_carried: Vec::new(),
            is_linked: false,
            is_listed,
        });
    }
    if let Source::Tap(tap) = &pipe.source
        && let Some(cursor) = &tap.cursor
        && syncs.iter().all(|sync| sync.relation.updated.is_none())
    {
        let columns = syncs.iter().flat_map(|sync| &sync.relation.shape.columns);
        let columns = columns.map(|column| column.name.as_str());
        let error = Error::config(format!("no table has the cursor column {:?}", cursor.value));
        return Err(error.suggest(&cursor.value, columns).within(&cursor.place));
    }
    if matches!(pipe.source, Source::Tap(_)) && !pipe.appends() {
        for TableSync { relation, .. } in &mut syncs {
            // Without a key, a row that the column shows to have changed could only be added again.
            let is_keyless = relation.shape.key.is_empty()
                && (relation.shape.rowid.is_none() || sink.name() != "sqlite");
            if pipe.is_exact() || is_keyless {
                relation.ignore_updated_column();
            }
        }
    }
    if !pipe.masks().is_empty() {
        masking::apply(tx, pipe, sink, &choice, &mut syncs)?;
    }
    Ok(Scan { syncs, choice })
}

fn tap_spec(pipe: &Pipe, tap: &TapSpec, Chosen { name, entry, .. }: Chosen<'_>) -> ReadSpec {
    ReadSpec {
        table: Some(Located {
            value: name,
            place: entry.map_or(&pipe.place, |entry| &entry.name.place).clone(),
        }),
        query_schema: None,
        query: entry.and_then(|entry| entry.read_query.clone()),
        limit: entry.and_then(|entry| entry.limit),
        primary_key: None,
        whitelist: None,
        blacklist: entry.and_then(|entry| entry.blacklist.clone()),
        masks: Vec::new(),
        since: tap.cursor.clone().map(|column| SinceSpec {
            column,
            optional: true,
            query: None,
            chronological: true,
            chronological_full: false,
            comparable: true,
            initial: None,
            lookback: 0.0,
        }),
        rescan_run_count: None,
        tuning: tap.tuning,
    }
}
