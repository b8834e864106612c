//! Runs the consumer's function on a batch, and deals with the messages that it rejects.
//!
//! A savepoint for each message would slow every batch. So a batch is first run without any, and
//! only if the function fails is it rolled back and run again with them.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use chrono::{DateTime, SecondsFormat, Utc};
use pagewake::{Connection, Store};
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};

use super::blame::blame;
use super::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Message, Output};
use crate::transaction::Transaction;

#[derive(Default)]
pub struct Applied {
    /// How many of the batch's messages are done with, including the rejected ones.
    pub messages: usize,
    pub rejects: usize,
    pub outputs: Vec<Output>,
}

enum Pass {
    /// With the error of the message that it stopped at, if any.
    Done(Applied, Option<Error>),
    Again,
}

/// What the connection's hooks share with the applier.
#[derive(Default)]
struct Guard {
    is_in_function: AtomicBool,
    /// The batch's transaction has been rolled back.
    has_ended: AtomicBool,
}

impl Guard {
    /// Only the consumer may commit, since anything else would keep changes without their offset.
    fn install(connection: &mut Connection) -> Result<Arc<Self>> {
        let guard = Arc::<Self>::default();
        let [asking, committing, undoing] = [(); 3].map(|()| guard.clone());
        connection.authorizer(Some(move |asked: AuthContext<'_>| match asked.action {
            AuthAction::Transaction { .. } if asking.is_in_function.load(Relaxed) => {
                Authorization::Deny
            }
            _ => Authorization::Allow,
        }))?;
        // The authorizer sees neither a cached `COMMIT`, nor a statement that commits by itself
        // after the function has ignored a rollback.
        connection.commit_hook(Some(move || committing.is_in_function.load(Relaxed)))?;
        connection.rollback_hook(Some(move || undoing.has_ended.store(true, Relaxed)))?;
        Ok(guard)
    }

    fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }
}

pub struct Applier<'a> {
    context: &'a Context,
    guard: Arc<Guard>,
    /// Quoted.
    rejects: Option<String>,
}

impl<'a> Applier<'a> {
    pub fn new(context: &'a Context, connection: &mut Connection) -> Result<Self> {
        let quote = |name: &String| format!("\"{}\"", name.replace('"', "\"\""));
        Ok(Self {
            context,
            guard: Guard::install(connection)?,
            rejects: context.settings.rejects.as_ref().map(quote),
        })
    }

    pub fn create_table(&self, connection: &Connection) -> Result<()> {
        if let Some(table) = &self.rejects {
            connection.execute_batch(&format!(
                "CREATE TABLE IF NOT EXISTS {table} (\"partition\" INTEGER, \"offset\" INTEGER, \
                 time TEXT, key BLOB, value BLOB, cause TEXT)"
            ))?;
        }
        Ok(())
    }

    /// Has `commit` end the transaction, even if a message then stops the shard.
    pub fn apply(
        &self,
        store: &Store,
        connection: &mut Connection,
        messages: &[Message],
        commit: impl FnOnce(pagewake::Transaction<'_>, Applied) -> Result<()>,
    ) -> Result<()> {
        // By index: the failures that have ended a whole transaction, as `OR ROLLBACK` does.
        let mut known: Option<BTreeMap<usize, Error>> = None;
        loop {
            let transaction = connection.begin()?;
            self.guard.has_ended.store(false, Relaxed);
            match self.pass(store, &transaction, messages, known.as_mut())? {
                Pass::Done(applied, stop) => {
                    commit(transaction, applied).map_err(|error| match messages {
                        // A deferred constraint fails only here.
                        [first, ..] if error.kind() == ErrorKind::Config => {
                            error.within(format_args!("the batch from offset {}", first.offset))
                        }
                        _ => error,
                    })?;
                    return stop.map_or(Ok(()), Err);
                }
                Pass::Again => transaction.rollback()?,
            }
            known.get_or_insert_default();
        }
    }

    /// It uses savepoints if failures are `known`.
    fn pass(
        &self,
        store: &Store,
        connection: &Connection,
        messages: &[Message],
        mut known: Option<&mut BTreeMap<usize, Error>>,
    ) -> Result<Pass> {
        let mut transaction = Transaction {
            connection,
            broker: &*self.context.broker,
            outputs: Default::default(),
        };
        let (mut applied, mut stop) = (Applied::default(), None);
        for (index, message) in messages.iter().enumerate() {
            let failure = match &mut known {
                None => match self.call(store, &transaction, message)? {
                    Some(_) => return Ok(Pass::Again),
                    None => None,
                },
                Some(known) if known.contains_key(&index) => known.get(&index).cloned(),
                Some(known) => match self.call_in_savepoint(store, &mut transaction, message)? {
                    Some(error) if self.guard.has_ended() => {
                        known.insert(index, error);
                        return Ok(Pass::Again);
                    }
                    failure => failure,
                },
            };
            match (failure, &self.rejects) {
                (None, _) => {}
                (Some(error), Some(table)) if error.kind() == ErrorKind::Rejected => {
                    keep_reject(connection, table, message, &error)?;
                    applied.rejects += 1;
                }
                (Some(error), _) => {
                    let place = format!("the message at offset {}", message.offset);
                    stop = Some(error.within(place));
                    break;
                }
            }
            applied.messages += 1;
        }
        applied.outputs = transaction.outputs.take();
        Ok(Pass::Done(applied, stop))
    }

    fn call_in_savepoint(
        &self,
        store: &Store,
        transaction: &mut Transaction<'_>,
        message: &Message,
    ) -> Result<Option<Error>> {
        let connection = transaction.connection;
        let run = |sql| connection.prepare_cached(sql)?.execute([]);
        let outputs = transaction.outputs.get_mut().len();
        run("SAVEPOINT _pagewake_message")?;
        let failure = self.call(store, transaction, message)?;
        if self.guard.has_ended() {
            return Ok(failure);
        }
        if failure.is_some() {
            transaction.outputs.get_mut().truncate(outputs);
            run("ROLLBACK TO _pagewake_message")?;
        }
        run("RELEASE _pagewake_message")?;
        Ok(failure)
    }

    /// Returns the function's own failure, and fails if the store has.
    fn call(
        &self,
        store: &Store,
        transaction: &Transaction<'_>,
        message: &Message,
    ) -> Result<Option<Error>> {
        self.guard.is_in_function.store(true, Relaxed);
        let call = AssertUnwindSafe(|| (self.context.function)(transaction, message));
        let outcome = catch_unwind(call).unwrap_or_else(|panic| {
            let message = panic_message::panic_message(&panic);
            Err(format!("the function has panicked: {message}").into())
        });
        self.guard.is_in_function.store(false, Relaxed);
        let error = match outcome {
            Ok(()) if !self.guard.has_ended() => return Ok(None),
            Ok(()) => Error::config("the function has gone on after its transaction ended"),
            Err(cause) => Error::caused_by(blame(&cause), cause),
        };
        // The function may have hidden the store's error in one of its own.
        store.check()?;
        match error.kind() {
            ErrorKind::Rejected | ErrorKind::Config => Ok(Some(error)),
            _ => Err(error),
        }
    }
}

fn keep_reject(
    connection: &Connection,
    table: &str,
    message: &Message,
    cause: &Error,
) -> Result<()> {
    let time = DateTime::<Utc>::from(message.time()).to_rfc3339_opts(SecondsFormat::Micros, true);
    let sql = format!(
        "INSERT INTO {table} (\"partition\", \"offset\", time, key, value, cause) \
         VALUES (?1, ?2, ?3, ?4, ?5, ?6)"
    );
    connection.prepare_cached(&sql)?.execute((
        message.partition,
        message.offset as i64,
        time,
        message.key(),
        message.value.as_deref(),
        cause.to_string(),
    ))?;
    Ok(())
}
