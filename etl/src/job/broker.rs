//! Reads a system that is a message broker, and a source of `type: stream`.

use std::collections::HashMap;
use std::sync::Arc;

use pagewake_consumer::internals::Source as Stream;
use pagewake_etl_core::config::Fields;
use pagewake_etl_core::driver::{Driver, Session};
use pagewake_etl_core::error::{Error, Result};
use pagewake_etl_core::sql::Dialect;
use pagewake_etl_drivers::sqlite::Sqlite;

use super::spec::{Load, MessagesSpec, Pipe, SinkKind, Source};
use crate::pool::SystemSpec;

pub(super) const KEYS: &[&str] = &[
    "type",
    "system",
    "stream",
    "subject",
    "format",
    "rejects",
    "if_messages_lost",
    "accept_stream",
];
const NO_DATABASE: &str = "a message broker can only be read, by a source of \"type: stream\"";

/// The URL of each system that is a broker, by name.
pub(super) type Brokers = HashMap<String, String>;

/// Stands for a broker among the systems. It has no connections to pool.
struct NoDatabase;

impl Driver for NoDatabase {
    fn dialect(&self) -> &'static dyn Dialect {
        &Sqlite
    }

    fn identity(&self) -> String {
        "a message broker".to_owned()
    }

    fn connect(&self) -> Result<Box<dyn Session>> {
        Err(Error::config(NO_DATABASE))
    }

    fn exists(&self) -> bool {
        false
    }
}

/// The system and its URL, if it is a broker.
pub(super) fn system(name: &str, fields: &Fields<'_>) -> Result<Option<(SystemSpec, String)>> {
    let url = fields.text("database_url")?.unwrap_or_default();
    let Some(("nats" | "kafka", rest)) = url.trim().split_once("://") else {
        return Ok(None);
    };
    fields.allow(&["database_url"])?;
    let place = rest
        .split('?')
        .next()
        .unwrap_or_default()
        .replace(",nats://", ",");
    if place.trim_end_matches('/').contains('/') {
        let error = fields.invalid("database_url", "has a path");
        return Err(error.hint("name the stream or topic in the source's \"stream\""));
    }
    let spec = SystemSpec::new(name, Arc::new(NoDatabase), 1);
    Ok(Some((spec, url.trim().to_owned())))
}

pub(super) fn source(fields: &Fields<'_>, system: &str, brokers: &Brokers) -> Result<Source> {
    let url = brokers.get(system).ok_or_else(|| {
        let error = fields.error_at("system", format!("{system:?} is not a message broker"));
        error.hint("give it a \"database_url\" that starts with nats:// or kafka://")
    })?;
    let name = fields.required("stream")?;
    if name.contains(['/', '?', '@']) {
        return Err(fields.invalid("stream", "is not the name of a stream or topic"));
    }
    let (servers, options) = url.split_at(url.find('?').unwrap_or(url.len()));
    let url = format!("{}/{name}{options}", servers.trim_end_matches('/'));
    let filter = fields.name("subject")?.map(|subject| (1, subject));
    let if_lost = fields.choice("if_messages_lost", &["fail", "accept"])?;
    let accepted = fields.name("accept_stream")?;
    let stream = Stream::parse(&url, filter).and_then(|stream| stream.accept(accepted));
    Ok(Source::Messages(Box::new(MessagesSpec {
        stream: stream.map_err(|error| fields.error(error))?,
        is_binary: fields.choice("format", &["text", "bytes"])? == Some("bytes"),
        rejects: fields.name("rejects")?,
        skip_lost: if_lost == Some("accept"),
    })))
}

/// Refuses what a pipe cannot do with a broker, and has a stream's table take each message as a
/// new row.
pub(super) fn settle(pipe: &mut Pipe, brokers: &Brokers) -> Result<()> {
    let is_stream = matches!(pipe.source, Source::Messages(_));
    let refuse = |why: &str| Err(Error::config(why).within(&pipe.place));
    if brokers.contains_key(&pipe.sink.system) || (brokers.contains_key(&pipe.system) && !is_stream)
    {
        return refuse(NO_DATABASE);
    }
    if is_stream && pipe.poll_interval.is_some() {
        return refuse("a stream is read as its messages come; remove \"poll_interval\"");
    }
    if let SinkKind::Table(table) = &mut pipe.sink.kind
        && (is_stream && *table.load.get_or_insert(Load::Append) != Load::Append)
    {
        return refuse("a stream's messages are appended; to merge them, use a statement sink");
    }
    Ok(())
}
