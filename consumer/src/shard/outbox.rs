//! Publishes what a shard has emitted, in order, once the log holds it.
//!
//! Outputs are numbered and stored by the transaction that made them. A later transaction deletes
//! those that the broker has taken. After a crash the rest are published again, under the same
//! identities.

use std::sync::Arc;

use bytes::Bytes;
use pagewake::{Commit, Connection};
use pagewake_recoverylog::runtime;
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;

use super::apply::Applied;
use super::context::Context;
use super::retry::Retry;
use crate::broker::interface::Numbered;
use crate::checkpoint::Saved;
use crate::error::{Error, Result};
use crate::message::Output;
use crate::status::Reporter;

/// A shard reads no more while this much is waiting to be acknowledged or published.
const MAX_BACKLOG_BYTES: u64 = 4 << 20;
/// What each commit and each output counts for, beside its content.
const OVERHEAD_BYTES: u64 = 256;

pub struct Committed {
    pub commit: Commit,
    pub saved: Saved,
    pub applied: Applied,
}

impl Committed {
    fn bytes(&self) -> u64 {
        let outputs = self.applied.outputs.iter();
        let bytes = outputs.map(|output| output.bytes() as u64 + OVERHEAD_BYTES);
        OVERHEAD_BYTES + bytes.sum::<u64>()
    }
}

#[derive(Default)]
struct Progress {
    /// The number of the last output that the broker has taken.
    published: u64,
    done_bytes: u64,
}

pub struct Outbox {
    commits: mpsc::UnboundedSender<Committed>,
    progress: watch::Receiver<Progress>,
    failure: watch::Receiver<Option<Error>>,
    publisher: AbortHandle,
    pushed_bytes: u64,
    /// The table has no output up to this number.
    trimmed: u64,
}

impl Outbox {
    /// Also returns the outputs that earlier owners have left.
    pub fn open(
        context: &Arc<Context>,
        reporter: &Arc<Reporter>,
        connection: &Connection,
        saved: &Saved,
    ) -> Result<(Self, Vec<Output>)> {
        connection.execute_batch(
            "CREATE TABLE IF NOT EXISTS _pagewake_outbox \
             (number INTEGER PRIMARY KEY, destination TEXT NOT NULL, key BLOB, value BLOB NOT NULL)",
        )?;
        let sql = "SELECT destination, key, value FROM _pagewake_outbox ORDER BY number";
        let mut select = connection.prepare(sql)?;
        let left = select.query_map([], |row| {
            Ok(Output {
                destination: row.get(0)?,
                key: row.get::<_, Option<Vec<u8>>>(1)?.map(Bytes::from),
                value: row.get::<_, Vec<u8>>(2)?.into(),
            })
        })?;
        let left = left.collect::<rusqlite::Result<Vec<_>>>()?;
        let trimmed = saved.emitted.saturating_sub(left.len() as u64);

        let (commits, queue) = mpsc::unbounded_channel();
        let (report, progress) = watch::channel(Progress {
            published: trimmed,
            done_bytes: 0,
        });
        let (fail, failure) = watch::channel(None);
        let publishing = publish(context.clone(), reporter.clone(), queue, report);
        let task = runtime::handle().spawn(async move { fail.send(publishing.await.err()) });
        let outbox = Self {
            commits,
            progress,
            failure,
            publisher: task.abort_handle(),
            pushed_bytes: 0,
            trimmed,
        };
        Ok((outbox, left))
    }

    /// Stores the outputs that follow number `last`, and deletes those that have been published.
    pub fn write(&mut self, connection: &Connection, last: u64, outputs: &[Output]) -> Result<()> {
        if self.can_trim() {
            self.trimmed = self.progress.borrow().published;
            let sql = "DELETE FROM _pagewake_outbox WHERE number <= ?1";
            (connection.prepare_cached(sql)?).execute([self.trimmed as i64])?;
        }
        for (number, output) in (last as i64 + 1..).zip(outputs) {
            let sql = "INSERT INTO _pagewake_outbox VALUES (?1, ?2, ?3, ?4)";
            let (key, value) = (output.key.as_deref(), &output.value[..]);
            (connection.prepare_cached(sql)?).execute((number, &output.destination, key, value))?;
        }
        Ok(())
    }

    pub fn push(&mut self, committed: Committed) {
        self.pushed_bytes += committed.bytes();
        // If the publisher has ended, `failure` says why.
        let _ = self.commits.send(committed);
    }

    pub fn can_trim(&self) -> bool {
        self.progress.borrow().published > self.trimmed
    }

    pub fn is_trimmed(&self, saved: &Saved) -> bool {
        self.trimmed == saved.emitted
    }

    pub fn wait_for_room(&self) -> impl Future<Output = ()> + use<> {
        self.wait_for_backlog(MAX_BACKLOG_BYTES)
    }

    /// Resolves once every commit is acknowledged, and every output published.
    pub async fn drain(&self) -> Result<()> {
        tokio::select! {
            () = self.wait_for_backlog(0) => Ok(()),
            error = self.failure() => Err(error),
        }
    }

    pub async fn failure(&self) -> Error {
        let mut failure = self.failure.clone();
        let found = failure.wait_for(Option::is_some).await;
        let found = found.ok().and_then(|error| error.clone());
        found.unwrap_or_else(|| Error::unavailable("its publisher has ended"))
    }

    /// It never resolves if the publisher fails first.
    fn wait_for_backlog(&self, most: u64) -> impl Future<Output = ()> + use<> {
        let (mut progress, pushed) = (self.progress.clone(), self.pushed_bytes);
        async move {
            let is_small = |progress: &Progress| pushed - progress.done_bytes <= most;
            if progress.wait_for(is_small).await.is_err() {
                std::future::pending().await
            }
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.publisher.abort();
    }
}

/// Waits out an outage of the log.
pub async fn acknowledged(commit: &Commit, retry: &mut Retry) -> Result<()> {
    while let Err(error) = commit.clone().await {
        // The commit stays queued in the store, which goes on trying.
        if error.kind() != pagewake::ErrorKind::OutcomeUnknown {
            return Err(error.into());
        }
        tokio::time::sleep(retry.failed(error.into())?).await;
    }
    retry.succeeded();
    Ok(())
}

async fn publish(
    context: Arc<Context>,
    reporter: Arc<Reporter>,
    mut queue: mpsc::UnboundedReceiver<Committed>,
    progress: watch::Sender<Progress>,
) -> Result<()> {
    let mut retry = Retry::new(&context, &reporter);
    while let Some(committed) = queue.recv().await {
        acknowledged(&committed.commit, &mut retry).await?;
        let Committed { saved, applied, .. } = &committed;
        let (messages, rejects) = (applied.messages as u64, applied.rejects as u64);
        reporter.committed(&saved.checkpoint, messages, rejects);
        let mut outputs = &applied.outputs[..];
        let mut has_failed = false;
        while !outputs.is_empty() {
            let first = saved.emitted + 1 - outputs.len() as u64;
            let numbered = Numbered {
                shard_id: &saved.shard_id,
                first,
                // Otherwise each attempt could store the later outputs once more.
                outputs: if has_failed { &outputs[..1] } else { outputs },
            };
            let published = context.broker.publish(numbered).await;
            has_failed = published.is_err();
            match published {
                Ok(count) => {
                    retry.succeeded();
                    outputs = &outputs[count..];
                    // Nobody waits for this figure, so nobody is woken.
                    progress.send_if_modified(|progress| {
                        progress.published = first - 1 + count as u64;
                        false
                    });
                }
                Err(error) => tokio::time::sleep(retry.failed(error)?).await,
            }
        }
        progress.send_modify(|progress| progress.done_bytes += committed.bytes());
    }
    Ok(())
}
