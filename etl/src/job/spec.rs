//! What a job asks for, once its file has been read and before any database has been asked.

use std::time::Duration;

use pagewake_etl_core::config::{Literal, Located};
use pagewake_etl_core::data::{Kind, OwnedValue, Value};
use pagewake_etl_core::schema::TableName;

use crate::mask::Method;
use crate::statement::program::Program;
use crate::store::STORE;

/// What runs on one thread: a pipe, or one stream of a receiver on one connection.
pub(crate) struct Pipe {
    pub name: String,
    /// Where the job defines it, and what it calls it.
    pub place: String,
    pub poll_interval: Option<Duration>,
    pub system: String,
    pub source: Source,
    pub sink: SinkSpec,
}

pub(crate) enum Source {
    Tap(TapSpec),
    Sql(Box<ReadSpec>),
    /// A receiver's.
    Stream(StreamSpec),
    /// A broker's, which the job calls `type: stream`.
    Messages(Box<MessagesSpec>),
}

pub(crate) struct MessagesSpec {
    pub stream: pagewake_consumer::internals::Source,
    /// Keys and values are bytes, not text.
    pub is_binary: bool,
    /// The table, beside the sink's, for the messages that the sink refuses.
    pub rejects: Option<String>,
    pub skip_lost: bool,
}

pub(crate) struct TapSpec {
    pub schema: Option<String>,
    /// Names and patterns. Empty for all of them.
    pub tables: Vec<TapTable>,
    pub exclude: Vec<String>,
    pub masks: Vec<MaskSpec>,
    /// Followed in the tables that have it.
    pub cursor: Option<Located<String>>,
    /// With a cursor: whether changes are found by checksums, or the column is trusted.
    pub verify: bool,
    /// It keeps the copy current after it has made it.
    pub follow: bool,
    pub tuning: Tuning,
}

pub(crate) struct TapTable {
    pub name: Located<String>,
    pub read_query: Option<Located<String>>,
    pub blacklist: Option<Located<Vec<String>>>,
    pub limit: Option<u64>,
}

impl TapTable {
    /// All the rows and columns of a table.
    pub fn whole(name: Located<String>) -> Self {
        Self {
            name,
            read_query: None,
            blacklist: None,
            limit: None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct MaskSpec {
    /// `TABLE.COLUMN`, which may be a pattern.
    pub column: Located<String>,
    pub method: Method,
}

/// The options that taps and SQL sources share.
#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    pub fetch_size: usize,
    /// `None` leaves it to the row count.
    pub ranges: Option<u32>,
    pub preserve_nulls: bool,
    pub fail_if_empty: bool,
    pub accepts_row_security: bool,
}

/// How to read one relation. A tap makes one of these for each table.
#[derive(Clone)]
pub(crate) struct ReadSpec {
    /// With `query`, only its primary key is used.
    pub table: Option<Located<TableName>>,
    pub query: Option<Located<String>>,
    /// Where the unqualified names of its queries are found.
    pub query_schema: Option<Located<String>>,
    pub limit: Option<u64>,
    pub primary_key: Option<Located<Vec<String>>>,
    pub whitelist: Option<Located<Vec<String>>>,
    pub blacklist: Option<Located<Vec<String>>>,
    /// Those of a SQL source. A tap's are for all its tables.
    pub masks: Vec<MaskSpec>,
    pub since: Option<SinceSpec>,
    pub rescan_run_count: Option<u64>,
    pub tuning: Tuning,
}

#[derive(Clone)]
pub(crate) struct SinceSpec {
    pub column: Located<String>,
    /// A relation without the column is read in full, instead of being an error.
    pub optional: bool,
    pub query: Option<Located<String>>,
    pub chronological: bool,
    pub chronological_full: bool,
    pub comparable: bool,
    pub initial: Option<Literal>,
    pub lookback: f64,
}

pub(crate) struct StreamSpec {
    /// Tells the stream from the receiver's others.
    pub label: String,
    pub asset: String,
    pub query: Located<String>,
    pub fields: Vec<StateField>,
    /// The identities of all the receiver's connections.
    pub connections: Vec<String>,
}

pub(crate) struct StateField {
    pub column: Located<String>,
    pub data_type: DataType,
    pub initial: OwnedValue,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DataType {
    Integer,
    Float,
    String,
    Timestamp,
}

impl DataType {
    /// A value as a state field of this type holds it, without rounding. `None` if it does not fit.
    pub fn convert(self, value: Value<'_>) -> Option<OwnedValue> {
        let text = value.to_text();
        match (self, value) {
            (Self::Float, Value::Float(_)) | (Self::String, Value::Bytes(Kind::Text, _)) => {
                Some(value.to_owned())
            }
            (Self::String, Value::Bytes(Kind::Blob, _)) => None,
            (Self::String, _) => Some(OwnedValue::text(text)),
            (Self::Integer, _) => {
                let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
                OwnedValue::number(text.trim())
                    .filter(|_| fraction.bytes().all(|digit| digit == b'0'))
            }
            (Self::Float, _) => {
                OwnedValue::number(text.trim()).or_else(|| text.parse().ok().map(OwnedValue::Float))
            }
            // SQLite may keep one as a number.
            (Self::Timestamp, Value::Int(_) | Value::Float(_)) => Some(value.to_owned()),
            (Self::Timestamp, _) => {
                let year = text.get(..4).and_then(|year| year.parse::<i32>().ok());
                match year.is_some() && text.contains('-') {
                    true => Some(OwnedValue::new(Kind::Timestamp, text)),
                    false => OwnedValue::number(&text),
                }
            }
        }
    }
}

pub(crate) struct SinkSpec {
    pub place: String,
    pub system: String,
    /// Of the table or dataset. `None` leaves it to the source.
    pub name: Option<String>,
    pub kind: SinkKind,
}

impl SinkSpec {
    /// A table in the store.
    pub fn in_store(place: String, load: Option<Load>, add_columns: bool) -> Self {
        Self {
            place,
            system: STORE.to_owned(),
            name: None,
            kind: SinkKind::Table(TableSinkSpec {
                schema: None,
                load,
                add_columns,
            }),
        }
    }
}

pub(crate) enum SinkKind {
    Table(TableSinkSpec),
    Dataset,
    Statement(Box<Program>),
}

#[derive(Clone)]
pub(crate) struct TableSinkSpec {
    pub schema: Option<String>,
    pub load: Option<Load>,
    pub add_columns: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Load {
    Append,
    Truncate,
    Drop,
    Update,
    Merge,
}

impl Pipe {
    /// Whether its sink takes each row as an event, and so never changes or deletes one.
    pub fn appends(&self) -> bool {
        match &self.sink.kind {
            SinkKind::Table(table) => table.load == Some(Load::Append),
            SinkKind::Dataset => false,
            SinkKind::Statement(_) => true,
        }
    }

    pub fn follows(&self) -> bool {
        matches!(&self.source, Source::Tap(tap) if tap.follow)
    }

    pub fn query_schema(&self) -> Option<&str> {
        match &self.source {
            Source::Sql(read) => Some(&read.query_schema.as_ref()?.value),
            _ => None,
        }
    }

    pub fn has_tap_cursor(&self) -> bool {
        matches!(&self.source, Source::Tap(tap) if tap.cursor.is_some())
    }

    /// If it is a tap: its `schema`, or the empty text for the whole database.
    pub fn listed_schema(&self) -> Option<String> {
        match &self.source {
            Source::Tap(tap) => Some(tap.schema.clone().unwrap_or_default()),
            _ => None,
        }
    }

    pub fn masks(&self) -> &[MaskSpec] {
        match &self.source {
            Source::Tap(tap) => &tap.masks,
            Source::Sql(spec) => &spec.masks,
            Source::Stream(_) | Source::Messages(_) => &[],
        }
    }

    /// `None` for a receiver or a stream.
    pub fn tuning(&self) -> Option<Tuning> {
        match &self.source {
            Source::Tap(tap) => Some(tap.tuning),
            Source::Sql(spec) => Some(spec.tuning),
            Source::Stream(_) | Source::Messages(_) => None,
        }
    }

    /// Whether each run replaces all the rows of its sink.
    pub fn replaces(&self) -> bool {
        let SinkKind::Table(table) = &self.sink.kind else {
            return false;
        };
        matches!(table.load, Some(Load::Truncate | Load::Drop))
    }

    /// Whether it trusts a column to show which rows are new.
    pub fn follows_column(&self) -> bool {
        match &self.source {
            Source::Sql(spec) => spec.since.is_some(),
            _ => self.has_tap_cursor() && !self.is_exact(),
        }
    }

    /// Whether it is a tap that writes each table under the source's name, as its only writer.
    pub fn claims_its_tables(&self) -> bool {
        matches!(self.source, Source::Tap(_)) && self.has_no_load() && self.sink.name.is_none()
    }

    /// Whether it writes tables, and leaves it to Pagewake how.
    pub fn has_no_load(&self) -> bool {
        matches!(&self.sink.kind, SinkKind::Table(table) if table.load.is_none())
    }

    /// Whether it is a tap that leaves its sink as the source was at one moment.
    pub fn is_exact(&self) -> bool {
        matches!(&self.source, Source::Tap(tap) if tap.verify && !self.appends())
    }

    /// The table or dataset that it writes, unless that depends on a scan.
    pub fn sink_name(&self) -> Option<&str> {
        let by_source = match (&self.source, &self.sink.kind) {
            (Source::Tap(_), _) => None,
            (Source::Sql(read), SinkKind::Table(_)) => {
                Some(read.table.as_ref().map_or(&self.name, |t| &t.value.name))
            }
            _ => Some(&self.name),
        };
        self.sink.name.as_ref().or(by_source).map(String::as_str)
    }
}
