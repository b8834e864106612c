//! The statement step: JSON in, SQL, JSON out.

mod messages;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagewake::Store;
use pagewake_etl_core::config::Document;
use pagewake_etl_core::error::{Error, ErrorKind, Result};
use serde_json::value::RawValue;

use crate::job::step::{StepFile, read_file};
use crate::pool::{System, off_runtime};
use crate::statement::program::Program;
use crate::statement::reference::Message;
use crate::statement::reply::Reply;
use crate::store::{StoreDriver, store_error};

/// One SQL statement that is run for JSON messages. `docs/statements.md` describes its file.
///
/// ```no_run
/// # fn main() -> pagewake_etl::Result<()> {
/// let step = pagewake_etl::Step::load("add-people.yaml")?;
/// println!("{}", step.run(r#"{"people": [{"name": "Ada"}]}"#)?);
/// # Ok(()) }
/// ```
pub struct Step {
    program: Program,
    /// `None` for a step on the store, until it is given one.
    system: Option<Arc<System>>,
    store: Option<Store>,
    directory: Option<PathBuf>,
    log: Option<String>,
    key_file: Option<PathBuf>,
}

impl Step {
    /// Reads a YAML or JSON file, and the environment variables that it names. It does not connect.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(read_file(&Document::load(path.as_ref())?)?)
    }

    /// As [`Step::load`], from text whose paths are relative to `directory`.
    pub fn parse(text: &str, directory: impl AsRef<Path>) -> Result<Self> {
        let document = Document::parse(text, "step".to_owned(), directory.as_ref())?;
        Self::new(read_file(&document)?)
    }

    fn new(file: StepFile) -> Result<Self> {
        file.program.files.check()?;
        Ok(Self {
            program: file.program,
            system: file.system.map(System::open),
            store: None,
            directory: file.store,
            log: file.log,
            key_file: file.key_file,
        })
    }

    /// Whether it names no other database, and has yet to be given a store with [`Step::on`].
    pub fn needs_store(&self) -> bool {
        self.system.is_none()
    }

    /// The store's directory, if the file names one.
    pub fn store(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    /// The URL of the store's log, if the file names one.
    pub fn log(&self) -> Option<&str> {
        self.log.as_deref()
    }

    /// The store's key file, if the file names one.
    pub fn key_file(&self) -> Option<&Path> {
        self.key_file.as_deref()
    }

    /// Gives it the store to run on, if it [needs one](Step::needs_store).
    pub fn on(mut self, store: &Store) -> Self {
        if self.needs_store() {
            let spec = StoreDriver::for_statements(store, self.program.workers);
            self.system = Some(System::open(spec));
            self.store = Some(store.clone());
        }
        self
    }

    /// Runs one JSON message, and returns once its changes are committed and acknowledged.
    ///
    /// A message that fails gets a reply that says so or, with `fail_on_error`, an error. Text that
    /// is not JSON and a store that has failed are always errors. Many threads may call this at
    /// once.
    pub fn run(&self, message: &str) -> Result<Reply> {
        if message.len() > messages::MAX_MESSAGE_BYTES {
            return Err(messages::too_large());
        }
        let message: &RawValue = serde_json::from_str(message).map_err(messages::not_json)?;
        let reply = off_runtime(|| self.answer(message.get()))?;
        self.verdict(&reply).map(|()| reply)
    }

    /// Runs each JSON message in `input`, `workers` at a time, and hands `each` the replies in
    /// order.
    ///
    /// It ends at the first error that [`Step::run`] would return, after handing on that reply too.
    pub fn run_all(
        &self,
        input: impl Read + Send + 'static,
        each: impl FnMut(&Reply) -> io::Result<()>,
    ) -> Result<()> {
        let run = |text: &str| self.answer(text);
        let verdict = |reply: &Reply| self.verdict(reply);
        messages::run_all(self.program.workers as usize, run, verdict, input, each)
    }

    fn verdict(&self, reply: &Reply) -> Result<()> {
        let error = reply.error().filter(|_| self.program.fail_on_error);
        error.map_or(Ok(()), |error| {
            Err(error.clone().with_kind(ErrorKind::Failed))
        })
    }

    fn answer(&self, message: &str) -> Result<Reply> {
        let no_store = || Error::config("the step runs on a store, and has been given none");
        let system = self.system.as_ref().ok_or_else(no_store)?;
        let attempt = || {
            let bound = self.program.bind(Message::Json(message));
            let bound = bound.map_err(|error| ("the message does not fit the step", error))?;
            let connection = system
                .acquire(&|| false)
                .and_then(|connection| self.program.tested(system, connection));
            let mut connection =
                connection.map_err(|error| ("no connection to the database", error))?;
            let reply = self.program.run(&mut connection, &bound);
            let interrupted = "the statement was interrupted, and may have been applied";
            reply.map_err(|error| match error.kind() {
                ErrorKind::Unavailable => (interrupted, error),
                _ => ("the statement failed", error),
            })
        };
        let reply = match attempt() {
            Ok(reply) => reply,
            Err((_, error)) if error.is_fatal() => return Err(error),
            Err((message, error)) => Reply::failure(message, error),
        };
        // Neither a change nor a row is reported before it is safe.
        if let Some(store) = &self.store {
            store.barrier().wait().map_err(store_error)?;
        }
        Ok(reply)
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        let system = self.system.take();
        off_runtime(|| drop(system));
    }
}
