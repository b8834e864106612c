//! Reads one entry of `pipes`.

use pagewake_etl_core::config::Fields;
use pagewake_etl_core::error::Result;
use pagewake_etl_core::schema::TableName;

use super::broker::{self, Brokers};
use super::spec::{
    Load, Pipe, ReadSpec, SinceSpec, SinkKind, SinkSpec, Source, TableSinkSpec, Tuning,
};
use super::system::system_name;
use super::tap::{self, one_of};
use super::{follow, step};
use crate::pool::SystemSpec;
use crate::store::STORE;

pub(super) const MAX_RANGES: u32 = 256;
pub(super) const MAX_FETCH_SIZE: usize = 1 << 30;
pub(super) const TAP_FETCH_SIZE: usize = 5000;
const SQL_FETCH_SIZE: usize = 1000;

const KEYS: &[&str] = &[
    "name",
    "_id",
    "type",
    "comment",
    "description",
    "source",
    "sink",
    "poll_interval",
];
const SOURCE_KEYS: &[&str] = &[
    "type",
    "system",
    "schema",
    "fetch_size",
    "ranges",
    "preserve_null_values",
    "if_source_empty",
    "row_security",
    "mask",
];
const SQL_KEYS: &[&str] = &[
    "table",
    "query",
    "primary_key",
    "whitelist",
    "blacklist",
    "rescan_run_count",
    "updated_column",
    "supports_since",
];
/// These mean nothing without `updated_column`.
const SINCE_KEYS: &[&str] = &[
    "updated_query",
    "is_chronological",
    "is_since_comparable",
    "is_chronological_full",
    "initial_since_value",
    "lookback",
];

pub(super) fn fail_if_empty(fields: &Fields<'_>) -> Result<Option<bool>> {
    let choice = fields.choice("if_source_empty", &["accept", "fail"])?;
    Ok(choice.map(|choice| choice == "fail"))
}

/// `systems` are the names that it may use. A sink with a connection of its own adds that to
/// `specs`.
pub(super) fn read(
    fields: Fields<'_>,
    systems: &[&str],
    brokers: &Brokers,
    specs: &mut Vec<SystemSpec>,
    fail_by_default: bool,
) -> Result<Pipe> {
    fields.allow(KEYS)?;
    fields.choice("type", &["pipe"])?;
    // Beside an `_id`, the `name` is only a label.
    let name = fields
        .name("_id")?
        .map_or_else(|| fields.required("name"), Ok)?;
    let fields = fields.about(format!("pipe {name:?}"));
    let from = fields
        .map("source")?
        .ok_or_else(|| fields.missing("source"))?;
    let kind = from.choice("type", &["tap", "sql", "stream"])?;
    from.allow(&match kind {
        Some("tap") => [SOURCE_KEYS, tap::KEYS].concat(),
        Some("sql") => [SOURCE_KEYS, SQL_KEYS, SINCE_KEYS].concat(),
        Some(_) => broker::KEYS.to_vec(),
        None => [SOURCE_KEYS, tap::KEYS, SQL_KEYS, SINCE_KEYS, broker::KEYS].concat(),
    })?;
    let system = || system_name(&from, systems)?.ok_or_else(|| from.missing("system"));
    let source = match kind {
        Some("tap") => Source::Tap(tap::read(
            &from,
            tuning(&from, TAP_FETCH_SIZE, fail_by_default)?,
        )?),
        Some("sql") => Source::Sql(Box::new(sql(
            &from,
            tuning(&from, SQL_FETCH_SIZE, fail_by_default)?,
        )?)),
        Some(_) => broker::source(&from, &system()?, brokers)?,
        None => {
            return Err(from
                .missing("type")
                .hint("a source's type is tap, sql or stream"));
        }
    };
    let sink = match fields.map("sink")? {
        Some(to) => sink(&to, systems, specs)?,
        None => SinkSpec::in_store(fields.place(), None, false),
    };
    let mut pipe = Pipe {
        name,
        place: fields.place(),
        poll_interval: fields.seconds("poll_interval")?,
        system: system()?,
        source,
        sink,
    };
    broker::settle(&mut pipe, brokers)?;
    follow::refuse_conflicts(&pipe, specs).map(|()| pipe)
}

fn tuning(from: &Fields<'_>, usual_fetch_size: usize, fail_by_default: bool) -> Result<Tuning> {
    let fetch_size = from.integer("fetch_size", 1..=MAX_FETCH_SIZE)?;
    Ok(Tuning {
        fetch_size: fetch_size.unwrap_or(usual_fetch_size),
        ranges: from.integer("ranges", 1..=MAX_RANGES)?,
        preserve_nulls: from.is_on("preserve_null_values")?,
        fail_if_empty: fail_if_empty(from)?.unwrap_or(fail_by_default),
        accepts_row_security: from.choice("row_security", &["fail", "accept"])? == Some("accept"),
    })
}

fn sql(fields: &Fields<'_>, tuning: Tuning) -> Result<ReadSpec> {
    let names = |key| -> Result<_> {
        Ok(fields.locate(key, fields.texts(key)?.filter(|names| !names.is_empty())))
    };
    let mut schema = fields.name("schema")?;
    let mut query = fields.sql("query")?;
    let primary_key = names("primary_key")?;
    let table = match fields.name("table")? {
        Some(name) => {
            if query.take().is_some() {
                tracing::warn!(
                    "{}: \"table\" is read, so \"query\" is not",
                    fields.place_at("query")
                );
            }
            fields.locate(
                "table",
                Some(TableName {
                    schema: schema.take(),
                    name,
                }),
            )
        }
        None if query.is_none() => {
            return Err(fields.error("a sql source needs a \"table\" or a \"query\""));
        }
        None if primary_key.is_none() => {
            return Err(fields
                .error_at("query", "a \"query\" needs a \"primary_key\"")
                .hint("name the column, or list the columns, that tell its rows apart"));
        }
        None if fields.has("ranges") => {
            return Err(fields.invalid("ranges", "goes with \"table\", not with \"query\""));
        }
        None => None,
    };
    Ok(ReadSpec {
        since: since(fields, table.is_some())?,
        table,
        query,
        query_schema: fields.locate("schema", schema),
        limit: None,
        masks: super::mask::read(fields)?,
        primary_key,
        whitelist: names("whitelist")?,
        blacklist: names("blacklist")?,
        rescan_run_count: fields.integer("rescan_run_count", 1..=u64::from(u32::MAX))?,
        tuning,
    })
}

fn since(fields: &Fields<'_>, is_table: bool) -> Result<Option<SinceSpec>> {
    let supported = fields.flag("supports_since")?;
    let Some(column) = fields.locate("updated_column", fields.name("updated_column")?) else {
        // Settings pasted from elsewhere spell out their defaults, which ask for nothing.
        let is_default = |key| fields.flag(key).ok() == Some(Some(key == "is_since_comparable"));
        let mut keys = SINCE_KEYS.iter().copied().chain(["supports_since"]);
        let Some(key) = keys.find(|&key| fields.has(key) && !is_default(key)) else {
            return Ok(None);
        };
        let error = fields.invalid(key, "needs an \"updated_column\"");
        return Err(error.hint("name the column whose value becomes :since"));
    };
    let chronological = fields.flag("is_chronological")?.unwrap_or(is_table);
    let since = SinceSpec {
        column,
        optional: false,
        query: fields.sql("updated_query")?,
        chronological,
        chronological_full: fields
            .flag("is_chronological_full")?
            .unwrap_or(chronological),
        comparable: fields.flag("is_since_comparable")?.unwrap_or(true),
        initial: fields.literal("initial_since_value")?,
        lookback: fields.amount("lookback")?.unwrap_or(0.0),
    };
    Ok((supported != Some(false)).then_some(since))
}

fn sink(fields: &Fields<'_>, systems: &[&str], specs: &mut Vec<SystemSpec>) -> Result<SinkSpec> {
    let mut system = system_name(fields, systems)?.unwrap_or_else(|| STORE.to_owned());
    let (name, kind) = match fields.choice("type", &["table", "dataset", "statement"])? {
        Some("statement") => {
            if let Some(own) = step::own_system(fields)? {
                system = own.name.clone();
                specs.push(own);
            }
            let spec = specs.iter().find(|spec| spec.name == system);
            let program = step::sink_program(fields, spec)?;
            (None, SinkKind::Statement(Box::new(program)))
        }
        Some("dataset") => {
            fields.allow(&["type", "dataset", "name", "system"])?;
            if fields.name("system")?.is_some_and(|system| system != STORE) {
                let message = "a dataset is kept in the store, not in another system";
                return Err(fields.error_at("system", message));
            }
            (one_of(fields, &["dataset", "name"])?, SinkKind::Dataset)
        }
        _ => {
            fields.allow(&["type", "system", "table", "schema", "load", "add_columns"])?;
            let load = fields
                .choice("load", &["append", "truncate", "drop", "update", "merge"])?
                .map(|load| match load {
                    "append" => Load::Append,
                    "truncate" => Load::Truncate,
                    "drop" => Load::Drop,
                    "update" => Load::Update,
                    _ => Load::Merge,
                });
            let add_columns = fields.is_on("add_columns")?;
            let (name, schema) = (fields.name("table")?, fields.name("schema")?);
            let table = TableSinkSpec {
                schema,
                load,
                add_columns,
            };
            (name, SinkKind::Table(table))
        }
    };
    Ok(SinkSpec {
        place: fields.place(),
        system,
        name,
        kind,
    })
}
