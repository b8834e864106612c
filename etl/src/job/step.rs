//! Reads a statement step: a file of its own, or a pipe's sink.

use std::path::PathBuf;
use std::time::Duration;

use pagewake_etl_core::config::{Document, Fields, Located};
use pagewake_etl_core::driver::{Direction, Use};
use pagewake_etl_core::error::{Result, Within};
use pagewake_etl_drivers::sqlite::Sqlite;

use super::system;
use crate::pool::SystemSpec;
use crate::statement::files::Files;
use crate::statement::program::{Program, Sql};
use crate::statement::reference::{Reference, Root};
use crate::statement::template::Template;
use crate::statement::types::{Property, SqlType};
use crate::store::STORE;

const STATEMENT_KEYS: &[&str] = &[
    "operation",
    "sql",
    "globals",
    "workers",
    "raw_sql",
    "batch",
    "batch_items",
    "rollback_on_error",
    "fail_on_error",
    "type_properties",
    "blob_as_file",
    "clob_as_file",
    "charset",
    "files_dir",
    "connection_test_query",
    "pre_query",
    "output_column_from_label",
    "system",
];
const CONNECTION_KEYS: &[&str] = &[
    "database_url",
    "account",
    "connection_properties",
    "timeout",
];
const POOL_KEYS: &[&str] = &[
    "keep_connection",
    "pool_size",
    "pool_size_by_actual_consumers",
    "exclusive_pool",
];
const MAX_WORKERS: u32 = 1000;
const SHORT_LIFETIME: Duration = Duration::from_secs(5 * 60);

/// A step file.
pub(crate) struct StepFile {
    pub program: Program,
    /// `None` for the store.
    pub system: Option<SystemSpec>,
    pub store: Option<PathBuf>,
    pub log: Option<String>,
    pub key_file: Option<PathBuf>,
}

pub(crate) fn read_file(document: &Document) -> Result<StepFile> {
    let fields = Fields::root(document)?;
    let file_keys = &["type", "systems", "store", "log", "key_file"];
    fields.allow(&[STATEMENT_KEYS, CONNECTION_KEYS, POOL_KEYS, file_keys].concat())?;
    fields.choice("type", &["statement"])?;
    let own = fields.only(CONNECTION_KEYS);
    let connection = if fields.has_map("system") {
        fields.map("system")?
    } else {
        let systems = fields.map("systems")?;
        let names: Vec<&str> = systems.iter().flat_map(Fields::keys).collect();
        match (system::system_name(&fields, &names)?, systems) {
            (Some(name), Some(systems)) if name != STORE => Some(system::entry(&systems, &name)?),
            _ => None,
        }
    };
    let connection = match connection {
        _ if fields.has("system") && fields.has("database_url") => {
            let message = "a step has a \"database_url\" or a \"system\", not both";
            return Err(fields.error_at("system", message));
        }
        Some(system) => Some(system.and(&own)?),
        None => fields.has("database_url").then_some(own),
    };
    let connection_keys = [CONNECTION_KEYS, POOL_KEYS].concat();
    match connection {
        Some(_) => refuse(
            &fields,
            &["store", "log", "key_file"],
            "a step on another database",
        )?,
        None => refuse(&fields, &connection_keys, "a step on the store")?,
    }
    let system = connection
        .map(|connection| pool(&fields, &connection, Use::Step))
        .transpose()?;
    Ok(StepFile {
        program: program(&fields, system.as_ref())?,
        system,
        store: fields.path("store")?,
        log: system::log_url(&fields)?,
        key_file: fields.path("key_file")?,
    })
}

/// The system of a sink that has a `database_url` of its own.
pub(super) fn own_system(fields: &Fields<'_>) -> Result<Option<SystemSpec>> {
    fields.allow(&[STATEMENT_KEYS, CONNECTION_KEYS, POOL_KEYS, &["type"]].concat())?;
    if !fields.has("database_url") {
        let why = "a sink without a \"database_url\", which uses its system's connections";
        return refuse(fields, &[CONNECTION_KEYS, POOL_KEYS].concat(), why).map(|()| None);
    }
    refuse(fields, &["system"], "a sink with a \"database_url\"")?;
    let own = fields.only(CONNECTION_KEYS);
    Ok(Some(SystemSpec {
        name: fields.place(),
        ..pool(fields, &own, Use::Sink)?
    }))
}

pub(super) fn sink_program(fields: &Fields<'_>, system: Option<&SystemSpec>) -> Result<Program> {
    let mut program = program(fields, system)?;
    // Nobody reads a sink's replies, so a failure has to stop it unless the job says otherwise.
    program.fail_on_error = fields.flag("fail_on_error")?.unwrap_or(true);
    if program.workers > 1 {
        return Err(fields.error_at(
            "workers",
            "a sink runs its rows in order, in their cursor's transaction, so \"workers\" is 1",
        ));
    }
    if system.is_some_and(|system| !system.driver.has_transactions()) {
        return Err(fields
            .error("this database has no transactions, so it cannot keep a cursor with its rows"));
    }
    Ok(program)
}

fn refuse(fields: &Fields<'_>, keys: &[&str], context: &str) -> Result<()> {
    match keys.iter().find(|key| fields.has(key)) {
        Some(key) => Err(fields.invalid(key, format!("does not go with {context}"))),
        None => Ok(()),
    }
}

fn workers(fields: &Fields<'_>) -> Result<u32> {
    Ok(fields.integer("workers", 1..=MAX_WORKERS)?.unwrap_or(1))
}

fn pool(step: &Fields<'_>, connection: &Fields<'_>, used: Use) -> Result<SystemSpec> {
    let read = system::read(String::new(), connection, used)?;
    let size = step.text("pool_size")?;
    let size = match size.map(|size| size.trim().to_ascii_lowercase()).as_deref() {
        _ if step.is_on("pool_size_by_actual_consumers")? => {
            refuse(step, &["pool_size"], "\"pool_size_by_actual_consumers\"")?;
            workers(step)?
        }
        None => read.connections,
        Some("small") => 10,
        Some("medium") => 20,
        Some("large") => 40,
        Some(_) => step
            .integer("pool_size", 1..=MAX_WORKERS)
            .map_err(|error| error.hint("or small, medium or large"))?
            .unwrap_or(1),
    };
    let mut settings = Vec::new();
    for key in connection.keys() {
        settings.push((key.to_ascii_lowercase(), connection.json(key)?));
    }
    settings.sort();
    // Relative paths lead elsewhere from another directory.
    let directory = std::path::absolute(step.directory().join(".")).ok();
    let relative = read.driver.dialect().name() == "sqlite";
    let key = format!("{settings:?} {:?}", directory.filter(|_| relative));
    Ok(SystemSpec {
        wait: read.wait,
        lifetime: match step.is_on("keep_connection")? {
            true => SystemSpec::LIFETIME,
            false => SHORT_LIFETIME,
        },
        sharing: (!step.is_on("exclusive_pool")?).then_some(key),
        ..SystemSpec::new(read.driver.identity(), read.driver, size)
    })
}

/// The reference that is a key's whole value.
fn reference(fields: &Fields<'_>, key: &str) -> Result<Option<Reference>> {
    if fields.has_map(key) {
        return Err(fields.invalid(key, "starts with {{, so YAML needs it in quotes"));
    }
    let parse = |sql: Located<String>| Reference::parse_whole(&sql.value).within(sql.place);
    fields.sql(key)?.map(parse).transpose()
}

fn program(fields: &Fields<'_>, system: Option<&SystemSpec>) -> Result<Program> {
    let dialect = system.map_or(&Sqlite as _, |system| system.driver.dialect());
    let procedure = fields.choice("operation", &["query", "procedure"])? == Some("procedure");
    if procedure && dialect.name() == "sqlite" {
        return Err(fields.error_at("operation", "SQLite has no procedures"));
    }
    let template = |key: &str, procedure| -> Result<_> {
        if fields.has_map(key) {
            reference(fields, key)?;
        }
        let parse = |sql: Located<String>| {
            Template::parse(&sql.value, dialect, procedure).within(&sql.place)
        };
        fields.sql(key)?.map(parse).transpose()
    };
    let sql = if fields.is_on("raw_sql")? {
        reference(fields, "sql")?.map(Sql::Raw)
    } else {
        template("sql", procedure)?.map(Sql::Fixed)
    };
    let items = match (fields.is_on("batch")?, reference(fields, "batch_items")?) {
        (true, None) => {
            return Err(fields
                .missing("batch_items")
                .hint("name an array, as in \"{{ message.people }}\""));
        }
        (false, Some(_)) => {
            return Err(fields.invalid("batch_items", "needs \"batch: true\""));
        }
        (_, Some(items)) if items.root == Root::Item => {
            return Err(fields.invalid("batch_items", "cannot come from an item"));
        }
        (_, items) => items,
    };
    let rollback_on_error = fields.is_on("rollback_on_error")?;
    if rollback_on_error && system.is_some_and(|system| !system.driver.has_transactions()) {
        let message = "this database has no transactions to roll back";
        return Err(fields.error_at("rollback_on_error", message));
    }
    fields.map("globals")?;
    let program = Program {
        dialect,
        procedure,
        sql: sql.ok_or_else(|| fields.missing("sql"))?,
        globals: fields.json("globals")?.unwrap_or_else(|| "{}".to_owned()),
        workers: workers(fields)?,
        items,
        rollback_on_error,
        fail_on_error: fields.is_on("fail_on_error")?,
        properties: properties(fields, procedure)?,
        files: files(fields)?,
        test_query: fields.sql("connection_test_query")?.map(|sql| sql.value),
        pre_query: template("pre_query", false)?,
        labels: fields.flag("output_column_from_label")?.unwrap_or(true),
    };
    program.check().within(fields.place_at("sql"))?;
    Ok(program)
}

fn properties(step: &Fields<'_>, procedure: bool) -> Result<Vec<Property>> {
    let mut properties: Vec<Property> = Vec::new();
    for fields in step.maps("type_properties")? {
        fields.allow(&["index", "type", "parameter_type", "out_parameter_name"])?;
        let names: Vec<_> = SqlType::ALL.iter().map(|ty| ty.name).collect();
        let ty = fields.choice("type", &names)?;
        let property = Property {
            index: fields
                .integer("index", 0..=usize::from(u16::MAX))?
                .ok_or_else(|| fields.missing("index"))?,
            ty: SqlType::ALL.iter().copied().find(|t| Some(t.name) == ty),
            direction: match fields.choice("parameter_type", &["IN", "OUT", "INOUT"])? {
                Some("OUT") => Direction::Out,
                Some("INOUT") => Direction::InOut,
                _ => Direction::In,
            },
            name: fields
                .text("out_parameter_name")?
                .filter(|name| !name.is_empty()),
        };
        if properties.iter().any(|other| other.index == property.index) {
            let message = format!("index {} is described twice", property.index);
            return Err(fields.error_at("index", message));
        }
        match property.direction {
            Direction::In if property.name.is_some() => {
                let problem = "needs a \"parameter_type\" of OUT or INOUT";
                return Err(fields.invalid("out_parameter_name", problem));
            }
            Direction::Out | Direction::InOut if !procedure => {
                let message = "OUT and INOUT need \"operation: procedure\"";
                return Err(fields.error_at("parameter_type", message));
            }
            _ => properties.push(property),
        }
    }
    properties.sort_by_key(|property| property.index);
    Ok(properties)
}

fn files(fields: &Fields<'_>) -> Result<Files> {
    let blobs = fields.is_on("blob_as_file")?;
    let clobs = fields.is_on("clob_as_file")?;
    let directory = match fields.path("files_dir")? {
        Some(path) => path,
        None if blobs || clobs => {
            return Err(fields
                .missing("files_dir")
                .hint("name the directory that files are confined to"));
        }
        None => PathBuf::new(),
    };
    let label = fields
        .text("charset")?
        .unwrap_or_else(|| "UTF-8".to_owned());
    let charset =
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
            fields
                .error_at("charset", format!("unknown charset {label:?}"))
                .hint("use a name such as UTF-8, UTF-16LE, ISO-8859-1, windows-1252 or Shift_JIS")
        })?;
    Ok(Files {
        directory,
        blobs,
        clobs,
        charset,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_has_the_size_and_lifetime_that_its_keys_give() {
        for (keys, size, minutes) in [
            ("", 10, 5),
            ("pool_size: small, keep_connection: true", 10, 30),
            ("pool_size: Medium", 20, 5),
            ("pool_size: large", 40, 5),
            ("pool_size: '7'", 7, 5),
            ("pool_size_by_actual_consumers: true, workers: 3", 3, 5),
        ] {
            let text = format!("{{ database_url: 'sqlite:///a.db', sql: SELECT 1, {keys} }}");
            let document = Document::parse(&text, String::new(), "".as_ref()).unwrap();
            let pool = read_file(&document).unwrap().system.unwrap();
            assert_eq!(
                (pool.connections, pool.lifetime.as_secs() / 60),
                (size, minutes),
                "{keys}"
            );
        }
    }
}
