//! What a running pipe can reach: its systems, the store's record of it, and its observer.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use pagewake::Store;
use pagewake_etl_core::driver::Transaction;
use pagewake_etl_core::error::{Error, Result};
use pagewake_etl_core::schema::TableName;
use parking_lot::Mutex;

use crate::job::file::Job;
use crate::job::spec::{Pipe, SinkKind, Source};
use crate::options::RunOptions;
use crate::pool::{PooledConnection, System};
use crate::progress::{Counts, Event};
use crate::state::cursor::{self, Cursor};
use crate::state::notes;
use crate::store::{STORE, store_error};

/// What all the pipes of a run share.
pub(super) struct Context<'a> {
    pub job: &'a Job,
    pub options: &'a RunOptions,
    /// `None` while the job is being checked without one.
    pub store: Option<&'a Store>,
    /// The store is among them, unless the job is being checked without one.
    pub systems: HashMap<String, Arc<System>>,
    /// The store as statement steps see it.
    pub store_for_statements: Option<Arc<System>>,
    /// The tables that several pipes write, by system and folded name.
    pub shared: Vec<(String, String)>,
    /// Set when the store has failed for good, or a thread has panicked.
    pub halted: AtomicBool,
    /// Identifies this run's `--full`, so that a retry does not repeat a full run that has
    /// committed.
    pub full_request: Option<i64>,
    pub counts: Mutex<Counts>,
    /// By cursor: when its forgotten gaps are next counted.
    pub next_counts: Mutex<HashMap<String, Instant>>,
    pub warned: Mutex<HashSet<String>>,
}

impl Context<'_> {
    pub fn is_stopping(&self) -> bool {
        self.options.stop.is_requested() || self.halted.load(Ordering::Acquire)
    }

    pub fn sink_of(&self, pipe: &Pipe) -> &System {
        match (&pipe.sink.kind, &self.store_for_statements) {
            (SinkKind::Statement(_), Some(store)) if pipe.sink.system == STORE => store,
            _ => &self.systems[&pipe.sink.system],
        }
    }

    /// Returns once the store's log has acknowledged every commit so far.
    pub fn wait_for_log(&self) -> Result<()> {
        let acknowledged = self.store.map(|store| store.barrier().wait());
        acknowledged.transpose().map(drop).map_err(store_error)
    }

    pub fn in_store<T>(&self, work: impl FnOnce(&mut dyn Transaction) -> Result<T>) -> Result<T> {
        self.systems[STORE].acquire(&|| false)?.write(work)
    }
}

/// One run of one pipe.
pub(super) struct PipeRun<'a> {
    pub context: &'a Context<'a>,
    pub pipe: &'a Pipe,
    pub source: &'a System,
    pub sink: &'a System,
    /// When the pipe was last reset.
    pub epoch: i64,
    /// Set until the pipe has had the full run that was asked for.
    pub full_request: Option<i64>,
    /// The pipe's last run has succeeded.
    pub is_current: bool,
    /// What it has committed.
    pub counts: Mutex<Counts>,
}

impl<'a> PipeRun<'a> {
    /// The pipe's first run.
    pub fn new(context: &'a Context<'a>, pipe: &'a Pipe, epoch: i64) -> Self {
        Self {
            context,
            pipe,
            source: &context.systems[&pipe.system],
            sink: context.sink_of(pipe),
            epoch,
            full_request: context.full_request,
            is_current: false,
            counts: Mutex::default(),
        }
    }

    /// Fails with [`Error::stopped`] once the run should end.
    pub fn proceed(&self) -> Result<()> {
        match self.context.is_stopping() {
            true => Err(Error::stopped()),
            false => Ok(()),
        }
    }

    /// Whether `--full` has yet to be obeyed for the relation that has this cursor.
    pub fn forces_full(&self, cursor: &Cursor) -> bool {
        self.full_request.is_some() && cursor.state.full_request != self.full_request
    }

    /// Whether checksums find a tap's changes in every run, and not only when one is resumed.
    pub fn keeps_checksums(&self) -> bool {
        let has_log = self.source.spec.driver.change_log().is_some();
        self.pipe.has_tap_cursor() || (self.pipe.follows() && !has_log)
    }

    fn notify(&self, event: Event<'_>) {
        if let Some(observer) = &self.context.options.observer {
            observer(event);
        }
    }

    pub fn started(
        &self,
        table: &str,
        resumed_at: Option<&str>,
        read_before: u64,
        expected: Option<u64>,
    ) {
        self.notify(Event::Started {
            pipe: &self.pipe.name,
            table,
            resumed_at,
            read_before,
            expected,
        });
    }

    pub fn following(&self, position: &str) {
        self.notify(Event::Following {
            pipe: &self.pipe.name,
            position,
        });
    }

    /// Whether another pipe of the job writes this table too.
    pub fn shares(&self, table: &str) -> bool {
        let (system, name) = (&self.pipe.sink.system, self.sink.dialect().fold(table));
        self.context.shared.contains(&(system.clone(), name))
    }

    fn sink_is_store(&self) -> bool {
        self.pipe.sink.system == STORE
    }

    /// The sink's schema. Cursors are kept there, where the job is known to be allowed to write.
    pub fn schema(&self) -> Option<&String> {
        match &self.pipe.sink.kind {
            SinkKind::Table(table) if !self.sink_is_store() => table.schema.as_ref(),
            _ => None,
        }
    }

    /// A table in the sink's schema.
    pub fn sink_table(&self, name: &str) -> TableName {
        TableName::in_schema(self.schema(), name)
    }

    /// A write transaction that may create tables. Only one runs in a system at a time.
    pub fn write_ddl(
        &self,
        sink: &mut PooledConnection,
        work: impl FnOnce(&mut dyn Transaction) -> Result<()>,
    ) -> Result<()> {
        let _creating = self.sink.creating.lock();
        sink.write(work)
    }

    pub fn create_cursor_table(&self, sink: &mut PooledConnection) -> Result<()> {
        if self.sink_is_store() {
            return Ok(());
        }
        self.write_ddl(sink, |tx| cursor::create_table(tx, self.schema()))
    }

    pub fn create_notes_table(&self, sink: &mut PooledConnection) -> Result<()> {
        self.write_ddl(sink, |tx| notes::create_table(tx, self.schema()))
    }

    pub fn load_cursor(
        &self,
        sink: &mut PooledConnection,
        part: &str,
        kind: &str,
    ) -> Result<Cursor> {
        sink.read(|tx| Cursor::load(tx, self.schema(), [&self.pipe.name, part, kind], self.epoch))
    }

    /// Shows an outside sink's cursor in the store. A primary that has been fenced learns of it
    /// here.
    pub fn mirror(&self, cursor: &Cursor) -> Result<()> {
        if self.sink_is_store() {
            return Ok(());
        }
        self.context.in_store(|tx| cursor.mirror(tx))
    }

    pub fn committed(&self, table: &str, cursor: &Cursor, counts: Counts) -> Result<()> {
        *self.counts.lock() += counts;
        *self.context.counts.lock() += counts;
        metrics::counter!("pagewake_pipe_rows_total", "pipe" => self.pipe.name.clone())
            .increment(counts.written);
        tracing::debug!(
            pipe = self.pipe.name,
            table,
            read = counts.read,
            cursor = cursor.state.describe(),
            "batch committed"
        );
        self.notify(Event::Advanced {
            pipe: &self.pipe.name,
            table,
            counts,
        });
        self.mirror(cursor)
    }

    pub fn finished(&self, table: &str, counts: Counts) {
        if counts.skipped > 0 {
            let which = match (&self.pipe.source, &self.pipe.sink.kind) {
                (Source::Messages(spec), _) if spec.rejects.is_some() => "that the sink rejected",
                (_, SinkKind::Statement(_)) => {
                    "for which the statement failed; _pagewake_rejects has them"
                }
                _ => "with no value in a key column",
            };
            let (place, rows) = (&self.pipe.place, counts.skipped);
            tracing::warn!("{place}: table {table:?}: skipped {rows} rows {which}");
        }
        self.notify(Event::Finished {
            pipe: &self.pipe.name,
            table,
            counts,
        });
    }

    /// A polling pipe would otherwise repeat the warning with each poll.
    pub fn warn_once(&self, warning: impl std::fmt::Display) {
        let warning = format!("{}: {warning}", self.pipe.place);
        if self.context.warned.lock().insert(warning.clone()) {
            tracing::warn!("{warning}");
        }
    }
}
