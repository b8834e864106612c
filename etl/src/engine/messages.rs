//! Runs a pipe whose source is a stream of messages. One cursor has the offsets of all partitions,
//! and commits with each batch in the sink's own database.

use std::ops::Range;
use std::time::{Duration, Instant};

use chrono::{DateTime, Datelike, Timelike, Utc};
use pagewake_consumer::Message;
use pagewake_consumer::internals::{Batch as Messages, Merged};
use pagewake_etl_core::data::{Batch, Kind, OwnedValue, Value, hex, time};
use pagewake_etl_core::driver::Transaction;
use pagewake_etl_core::error::{Error, ErrorKind, Result};
use pagewake_etl_core::schema::{Column, TableName, Type};
use pagewake_etl_core::sql::joined;

use super::context::PipeRun;
use crate::job::spec::{MessagesSpec, Pipe, SinkKind};
use crate::pool::PooledConnection;
use crate::progress::Counts;
use crate::shape::Shape;
use crate::sink;
use crate::sink::interface::Sink;
use crate::state::cursor::Cursor;
use crate::state::tables::create_own_table;

/// How soon a pipe that is waiting for messages notices that it is to stop.
const WAIT: Duration = Duration::from_millis(200);
/// An offset that has only passed messages for other readers is saved this often.
const IDLE_SAVE: Duration = Duration::from_secs(10);
const TIME: Type = Type::timestamp(true, 6);
const REJECT_COLUMNS: [(&str, Type); 8] = [
    ("id", Type::Text),
    ("pipe", Type::Text),
    ("partition", Type::Int),
    ("offset", Type::Int),
    ("time", TIME),
    ("key", Type::Blob),
    ("value", Type::Blob),
    ("cause", Type::Text),
];

/// A statement sees the fields of a message's JSON, so for it the columns are named apart.
pub(super) fn shape(pipe: &Pipe, spec: &MessagesSpec) -> Shape {
    let is_statement = matches!(pipe.sink.kind, SinkKind::Statement(_));
    let content = if spec.is_binary {
        Type::Blob
    } else {
        Type::Text
    };
    let columns = [
        ("partition", Type::Int),
        ("offset", Type::Int),
        ("time", TIME),
        ("key", content),
        ("value", content),
    ];
    let prefix = if is_statement { "_" } else { "" };
    let columns = columns.map(|(name, ty)| Column::new(format!("{prefix}{name}"), ty));
    Shape {
        key: vec![0, 1],
        follows: true,
        document: is_statement.then_some(4),
        ..Shape::plain(columns.into(), "stream")
    }
}

/// Fails unless the broker answers and has the stream. It reads no message.
pub(super) fn reach(spec: &MessagesSpec) -> Result<()> {
    let opened = Merged::open(&spec.stream, Default::default(), false);
    opened.map(drop).map_err(broker_error)
}

pub(super) fn run(
    run: &PipeRun<'_>,
    spec: &MessagesSpec,
    target: &mut PooledConnection,
) -> Result<()> {
    let (name, shape) = (
        run.pipe.sink_name().unwrap_or_default(),
        shape(run.pipe, spec),
    );
    let mut cursor = run.load_cursor(target, name, "messages")?;
    let saved = cursor.state.offsets.clone();
    let mut stream = Merged::open(&spec.stream, saved, spec.skip_lost).map_err(broker_error)?;
    let mut sink = sink::open(&run.pipe.sink.kind, name, &shape, run.shares(name), &[]);
    let mut rejects = None;
    run.write_ddl(target, |tx| {
        let create = |name| create_own_table(tx, run.schema(), name, &REJECT_COLUMNS, 1);
        rejects = spec.rejects.as_deref().map(create).transpose()?;
        sink.prepare(tx, &mut cursor)
    })?;
    let mut writer = Writer {
        run,
        spec,
        name,
        target,
        sink,
        cursor,
        rejects,
        total: Counts::default(),
        saved_at: Instant::now(),
    };
    run.started(name, None, 0, None);
    while !(run.context.options.once && stream.is_caught_up()) {
        if run.context.is_stopping() {
            writer.save_offsets()?;
            return Err(Error::stopped());
        }
        if let Some(messages) = stream.next(WAIT).map_err(broker_error)? {
            writer.take(&messages)?;
        }
        if writer.saved_at.elapsed() > IDLE_SAVE {
            writer.save_offsets()?;
        }
    }
    writer.save_offsets()?;
    run.finished(name, writer.total);
    Ok(())
}

struct Writer<'a> {
    run: &'a PipeRun<'a>,
    spec: &'a MessagesSpec,
    name: &'a str,
    target: &'a mut PooledConnection,
    sink: Box<dyn Sink + 'a>,
    cursor: Cursor,
    rejects: Option<TableName>,
    total: Counts,
    saved_at: Instant,
}

impl Writer<'_> {
    fn take(&mut self, messages: &Messages) -> Result<()> {
        let labels = [
            ("pipe", self.run.pipe.name.clone()),
            ("partition", messages.partition.to_string()),
        ];
        metrics::gauge!("pagewake_stream_lag_messages", &labels).set(messages.end.lag as f64);
        let offsets = &mut self.cursor.state.offsets;
        let offset = offsets.entry(messages.partition).or_default();
        let is_first = offset.next.is_none();
        if is_first || messages.messages.is_empty() {
            *offset = messages.checkpoint_after(0, offset);
        }
        // Otherwise a pipe that fails on its first message would not notice that message's loss.
        if is_first && offset.next.is_some() {
            self.save_offsets()?;
        }
        if messages.messages.is_empty() {
            return Ok(());
        }
        self.write(messages, 0..messages.messages.len())
    }

    /// If the sink refuses a batch, its halves are tried, and so on down to the message at fault.
    fn write(&mut self, messages: &Messages, range: Range<usize>) -> Result<()> {
        let part = &messages.messages[range.clone()];
        let rows = rows(part, self.spec, self.run.sink.dialect().name() == "sqlite");
        // A failure to begin or to commit says nothing about the messages.
        let mut is_refused = rows.is_err();
        let written = rows.and_then(|rows| {
            self.commit(messages, range.clone(), |tx, sink| {
                sink.begin(tx)?;
                (sink.write(tx, &rows, false))
                    .and_then(|counts| tx.check_deferred_constraints().map(|()| counts))
                    .inspect_err(|error| is_refused = may_be_about_a_row(error))
            })
        });
        let error = match written {
            Err(error) if is_refused => error,
            outcome => return outcome,
        };
        let [message] = part else {
            let middle = range.start + range.len() / 2;
            self.write(messages, range.start..middle)?;
            return self.write(messages, middle..range.end);
        };
        let (partition, offset) = (message.partition(), message.offset());
        let place = format!("the message at offset {offset} of partition {partition}");
        let Some(table) = self.rejects.clone() else {
            let hint = "to set such messages aside, name a table in the source's \"rejects\"";
            return Err(error.within(place).hint(hint));
        };
        let pipe = self.run.pipe;
        self.commit(messages, range, |tx, sink| {
            // A sink whose table has been altered would refuse every message.
            sink.check(tx.dialect(), Some(tx))?;
            keep_reject(tx, &table, &pipe.name, message, &error)
        })?;
        tracing::warn!("{}: {place} is rejected: {error}", pipe.place);
        Ok(())
    }

    fn commit(
        &mut self,
        messages: &Messages,
        range: Range<usize>,
        work: impl FnOnce(&mut dyn Transaction, &mut dyn Sink) -> Result<Counts>,
    ) -> Result<()> {
        let counts = self.target.write(|tx| {
            let mut counts = work(tx, self.sink.as_mut())?;
            counts.read = range.len() as u64;
            let state = &mut self.cursor.state;
            let offset = state.offsets.entry(messages.partition).or_default();
            *offset = messages.checkpoint_after(range.end, offset);
            state.rows += counts.written;
            self.cursor.save(tx).map(|()| counts)
        })?;
        self.total += counts;
        self.saved_at = Instant::now();
        self.run.committed(self.name, &self.cursor, counts)
    }

    fn save_offsets(&mut self) -> Result<()> {
        self.saved_at = Instant::now();
        self.target.write(|tx| self.cursor.save_if_changed(tx))?;
        self.run.mirror(&self.cursor)
    }
}

fn may_be_about_a_row(error: &Error) -> bool {
    error.kind() == ErrorKind::Failed && !error.is_missing_table() && !error.is_timed_out()
}

/// `has_any_type` says that the sink's columns of text can hold bytes too.
fn rows(messages: &[Message], spec: &MessagesSpec, has_any_type: bool) -> Result<Batch> {
    let mut batch = Batch::new(5);
    for message in messages {
        batch.push(Value::Int(message.partition().into()));
        batch.push(Value::Int(message.offset() as i64));
        batch.push_with(Kind::Timestamp, |out| write_time(out, message));
        for content in [message.key(), value(message)] {
            batch.push(match content {
                None => Value::Null,
                Some(bytes) if spec.is_binary => Value::Bytes(Kind::Blob, bytes),
                Some(bytes) if str::from_utf8(bytes).is_ok() => Value::Bytes(Kind::Text, bytes),
                Some(bytes) if has_any_type => Value::Bytes(Kind::Blob, bytes),
                Some(bytes) => {
                    let start = hex(&bytes[..bytes.len().min(8)]);
                    let error = Error::failed(format!("the bytes from {start} on are not UTF-8"));
                    return Err(error.hint("set the source's \"format: bytes\""));
                }
            });
        }
    }
    Ok(batch)
}

fn value(message: &Message) -> Option<&[u8]> {
    (!message.is_tombstone()).then(|| message.value())
}

fn write_time(out: &mut Vec<u8>, message: &Message) {
    let at = DateTime::<Utc>::from(message.time());
    time::write_date(out, at.year().into(), at.month(), at.day());
    out.push(b'T');
    let seconds = u64::from(at.num_seconds_from_midnight());
    time::write_time(
        out,
        seconds * 1_000_000 + u64::from(at.timestamp_subsec_micros()),
    );
    out.extend_from_slice(b"+00:00");
}

fn keep_reject(
    tx: &mut dyn Transaction,
    table: &TableName,
    pipe: &str,
    message: &Message,
    cause: &Error,
) -> Result<Counts> {
    let blob = |bytes: Option<&[u8]>| {
        bytes.map_or(OwnedValue::Null, |bytes| {
            Value::Bytes(Kind::Blob, bytes).to_owned()
        })
    };
    let mut time = Vec::new();
    write_time(&mut time, message);
    let values = [
        OwnedValue::text(format!("{:032x}", fastrand::u128(..))),
        OwnedValue::text(pipe),
        OwnedValue::Int(message.partition().into()),
        OwnedValue::Int(message.offset() as i64),
        Value::Bytes(Kind::Timestamp, &time).to_owned(),
        blob(message.key()),
        blob(value(message)),
        OwnedValue::text(cause.to_string().replace('\0', "\\0")),
    ];
    let (dialect, names) = (tx.dialect(), REJECT_COLUMNS.map(|(name, _)| name));
    let sql = format!(
        "INSERT INTO {} ({}) VALUES ({})",
        dialect.table(table),
        joined(names.iter().map(|name| dialect.quote(name)), ", "),
        joined(names.iter().map(|name| format!(":{name}")), ", "),
    );
    tx.run(&sql, &Vec::from_iter(names.into_iter().zip(values)))?;
    Ok(Counts {
        skipped: 1,
        ..Counts::default()
    })
}

fn broker_error(error: pagewake_consumer::Error) -> Error {
    use pagewake_consumer::ErrorKind as Kind;
    let converted = match error.kind() {
        Kind::Unavailable => Error::unavailable(&error),
        Kind::Lost => Error::unshortened(ErrorKind::Failed, error.to_string()).hint(
            "`pagewake reset` starts over from the oldest message, and \"if_messages_lost: accept\" \
             passes messages that have expired",
        ),
        _ => Error::unshortened(ErrorKind::Config, error.to_string()),
    };
    converted.with_source(error)
}
