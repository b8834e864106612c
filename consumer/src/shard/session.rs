//! A shard from the opening of its store to the closing: read, apply, commit.

use std::sync::Arc;
use std::time::Duration;

use pagewake::{Commit, Connection, Store};
use pagewake_recoverylog::{Environment, Machine, runtime};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::apply::{Applied, Applier};
use super::context::Context;
use super::outbox::{Committed, Outbox, acknowledged};
use super::retry::Retry;
use crate::broker::interface::{Batch, Start};
use crate::checkpoint::{Checkpoint, Saved};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::assignment::Duty;
use crate::status::Reporter;

/// An offset that has only passed other partitions' messages is saved this often.
const IDLE_SAVE: Duration = Duration::from_secs(10);
/// How soon an idle shard deletes what it has published, so that no successor repeats it.
const IDLE_TRIM: Duration = Duration::from_millis(100);
/// How long a shard that is moving may publish. Its next owner publishes the rest.
const LAST_PUBLISHING: Duration = Duration::from_millis(500);

pub enum Ending {
    /// The node has given it another duty.
    Relieved,
    CaughtUp,
}

enum Event {
    Relieved,
    Read(Result<Batch>),
    Idle,
    Failed(Error),
}

pub struct Session<'a> {
    context: &'a Context,
    partition: u32,
    reporter: Arc<Reporter>,
    store: &'a Store,
    connection: Connection,
    applier: Applier<'a>,
    outbox: Outbox,
    saved: Saved,
    last_commit: Commit,
    /// The cause of a stop, which the next commit saves.
    stopped: Option<String>,
    /// It is ahead of the saved one only by offsets that hold nothing for this shard.
    read_to: Checkpoint,
    last_look: Instant,
    retry: Retry,
}

impl<'a> Session<'a> {
    pub fn start(
        context: &'a Arc<Context>,
        reporter: &Arc<Reporter>,
        store: &'a Store,
    ) -> Result<Self> {
        let (settings, partition) = (&context.settings, reporter.get().partition);
        let mut connection = store.connect()?;
        let mut saved = Saved::load(&connection)?.unwrap_or_else(|| Saved {
            consumer: settings.name.clone(),
            shard_id: format!("{:016x}", Machine.random()),
            emitted: 0,
            stopped: None,
            checkpoint: Checkpoint::default(),
        });
        if saved.consumer != settings.name {
            let other = saved.consumer;
            return Err(Error::config(format!(
                "its log belongs to the consumer {other:?}"
            )));
        }
        saved.stopped = None;
        let schema = connection.execute_batch(&settings.schema);
        schema.map_err(|error| Error::from(error).within("the schema"))?;
        let applier = Applier::new(context, &mut connection)?;
        let transaction = connection.begin()?;
        saved.save(&transaction)?;
        applier.create_table(&transaction)?;
        let (mut outbox, outputs) = Outbox::open(context, reporter, &transaction, &saved)?;
        let last_commit = transaction.start_commit()?;
        outbox.push(Committed {
            commit: last_commit.clone(),
            saved: saved.clone(),
            applied: Applied {
                outputs,
                ..Applied::default()
            },
        });
        Ok(Self {
            context,
            partition,
            reporter: reporter.clone(),
            last_commit,
            stopped: None,
            store,
            connection,
            applier,
            outbox,
            read_to: saved.checkpoint.clone(),
            saved,
            last_look: Instant::now(),
            retry: Retry::new(context, reporter),
        })
    }

    pub fn run(mut self, duties: &mut watch::Receiver<Duty>) -> Result<Ending> {
        let ending = match self.consume(duties) {
            Err(error) if error.kind() != ErrorKind::Unavailable => self.stop(error, duties),
            ending => ending,
        };
        let limit = match ending {
            Ok(Ending::Relieved) => LAST_PUBLISHING,
            // Another node may own the shard by now. It publishes the rest.
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            // What came before a bad message is published too, since no other node would do it.
            Ok(Ending::CaughtUp) | Err(_) => Duration::MAX,
        };
        let is_relieved = matches!(ending, Ok(Ending::Relieved));
        let drained = runtime::handle().block_on(async {
            tokio::select! {
                drained = self.outbox.drain() => drained,
                () = tokio::time::sleep(limit) => Ok(()),
                _ = duties.wait_for(|duty| *duty != Duty::Own), if !is_relieved => Ok(()),
            }
        });
        let saved = drained.and_then(|()| self.save_idle_progress());
        self.retry.succeeded();
        ending.and_then(|ending| saved.map(|()| ending))
    }

    /// A node that has been paused judges from an old offset, while another owns the shard. So an
    /// error stops the shard only once the log has taken a commit that was made after it.
    fn stop(&mut self, error: Error, duties: &mut watch::Receiver<Duty>) -> Result<Ending> {
        self.stopped = Some(error.to_string());
        let written = self.write(&Batch::empty(self.partition, self.read_to.clone()));
        let is_confirmed = written.and_then(|()| {
            runtime::handle().block_on(async {
                tokio::select! {
                    biased;
                    taken = acknowledged(&self.last_commit, &mut self.retry) => taken.map(|()| true),
                    _ = duties.wait_for(|duty| *duty != Duty::Own) => Ok(false),
                }
            })
        });
        match is_confirmed {
            Ok(false) => Ok(Ending::Relieved),
            Err(failure) if failure.kind() == ErrorKind::Unavailable => Err(failure),
            // A damaged store can confirm nothing.
            Ok(true) | Err(_) => {
                let place = self.context.place(self.partition);
                self.reporter.stop(Some(error.clone().within(place)));
                Err(error)
            }
        }
    }

    fn consume(&mut self, duties: &mut watch::Receiver<Duty>) -> Result<Ending> {
        let (mut batches, mut pause) = (None, Instant::now());
        loop {
            match runtime::handle().block_on(self.next_event(duties, &mut batches, pause)) {
                Event::Relieved => return Ok(Ending::Relieved),
                Event::Failed(error) => return Err(error),
                Event::Idle => {
                    self.last_look = Instant::now();
                    // A store that has been fenced says so here. An outage is waited out.
                    pagewake::internals::check_running(self.store)?;
                    self.save_idle_progress()?;
                }
                Event::Read(Err(error)) => {
                    (batches, pause) = (None, Instant::now() + self.retry.failed(error)?);
                }
                Event::Read(Ok(mut batch)) => {
                    self.retry.succeeded();
                    let reader = batches.as_mut().expect("it has given a batch");
                    let failure = batch.take_ready(reader);
                    self.commit(&batch)?;
                    if batch.is_caught_up && self.context.settings.once {
                        return Ok(Ending::CaughtUp);
                    }
                    if let Some(error) = failure {
                        (batches, pause) = (None, Instant::now() + self.retry.failed(error)?);
                    }
                }
            }
        }
    }

    async fn next_event(
        &mut self,
        duties: &mut watch::Receiver<Duty>,
        batches: &mut Option<mpsc::Receiver<Result<Batch>>>,
        pause: Instant,
    ) -> Event {
        let idle = match self.outbox.is_trimmed(&self.saved) {
            true => IDLE_SAVE,
            false => IDLE_TRIM,
        };
        let (context, partition, from) = (self.context, self.partition, &self.read_to);
        let room = self.outbox.wait_for_room();
        let read = async {
            room.await;
            if batches.is_none() {
                sleep_until(pause).await;
            }
            let batches = batches.get_or_insert_with(|| {
                let (sender, batches) = mpsc::channel(2);
                let start = Start {
                    partition,
                    from: from.clone(),
                    skip_lost: context.settings.skip_lost,
                };
                context.broker.clone().read(start, sender);
                batches
            });
            let ended = || Err(Error::unavailable("its reader has ended"));
            batches.recv().await.unwrap_or_else(ended)
        };
        tokio::select! {
            biased;
            _ = duties.wait_for(|duty| *duty != Duty::Own) => Event::Relieved,
            error = self.outbox.failure() => Event::Failed(error),
            () = sleep_until(self.last_look + idle) => Event::Idle,
            batch = read => Event::Read(batch),
        }
    }

    fn save_idle_progress(&mut self) -> Result<()> {
        if self.read_to == self.saved.checkpoint && !self.outbox.can_trim() {
            return Ok(());
        }
        self.write(&Batch::empty(self.partition, self.read_to.clone()))
    }

    fn commit(&mut self, batch: &Batch) -> Result<()> {
        // The first checkpoint is saved at once, since it ties the shard to its stream.
        let saved = &self.saved.checkpoint;
        if batch.messages.is_empty() && saved.next.is_some() && saved.lag == batch.end.lag {
            self.read_to = batch.end.clone();
            return Ok(());
        }
        self.write(batch)
    }

    /// Commits the batch, or as much as comes before a message that stops the shard.
    fn write(&mut self, batch: &Batch) -> Result<()> {
        let (saved, outbox, read_to) = (&mut self.saved, &mut self.outbox, &mut self.read_to);
        let (last_commit, stopped) = (&mut self.last_commit, self.stopped.clone());
        let commit = |transaction: pagewake::Transaction<'_>, applied: Applied| {
            // Writing over a checkpoint that this session does not know would repeat messages.
            if Saved::load(&transaction)?.as_ref() != Some(saved) {
                return Err(Error::config(
                    "its checkpoint has been changed from outside",
                ));
            }
            let next = Saved {
                emitted: saved.emitted + applied.outputs.len() as u64,
                checkpoint: batch.checkpoint_after(applied.messages, read_to),
                stopped,
                ..saved.clone()
            };
            outbox.write(&transaction, saved.emitted, &applied.outputs)?;
            next.save(&transaction)?;
            let commit = transaction.start_commit()?;
            *last_commit = commit.clone();
            (*read_to, *saved) = (next.checkpoint.clone(), next.clone());
            outbox.push(Committed {
                commit,
                saved: next,
                applied,
            });
            Ok(())
        };
        self.last_look = Instant::now();
        (self.applier).apply(self.store, &mut self.connection, &batch.messages, commit)
    }
}
