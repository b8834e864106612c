//! Reads one partition, and makes sure that nothing is missed.
//!
//! The server passes over deleted messages without a word. So whenever sequences are skipped, the
//! reader asks whether the stream still begins before them. The sequences of other partitions look
//! the same, so an idle reader keeps moving its offset past those. Otherwise the stream's limits
//! would in time overtake it.

use std::sync::Arc;
use std::time::Duration;

use pagewake_recoverylog::NatsLink;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, sleep};

use super::delivery::Delivery;
use super::stream::{Answer, Info, Stream};
use crate::broker::interface::{Batch, Start};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::message::Message;

/// A cluster that is starting can miss a stream, or its end, for this long.
const RECOVERY: Duration = Duration::from_secs(10);
/// The least and the most time between looks at a stream that moves while the partition is idle.
const LOOK_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(8)];

pub struct Reader {
    stream: Arc<Stream>,
    link: Arc<NatsLink>,
    partition: u32,
    filter: Option<String>,
    skip_lost: bool,
    checkpoint: Checkpoint,
    /// The stream's last sequence when reading began.
    end: u64,
    batches: mpsc::Sender<Result<Batch>>,
}

impl Reader {
    pub async fn open(
        stream: Arc<Stream>,
        filter: Option<String>,
        start: Start,
        batches: mpsc::Sender<Result<Batch>>,
    ) -> Result<Self> {
        let mut reader = Self {
            link: stream.connection.link().await?,
            stream,
            partition: start.partition,
            filter,
            skip_lost: start.skip_lost,
            checkpoint: start.from,
            end: 0,
            batches,
        };
        let info = reader.find_stream().await?;
        reader.recognize(&info).await?;
        reader.check_start(&info, reader.checkpoint.next)?;
        reader.end = info.state.last_seq;
        Ok(reader)
    }

    /// `fetches` limits how many readers have a batch on its way.
    pub async fn run(mut self, fetches: &Semaphore) -> Result<()> {
        let (filter, next) = (self.filter.as_deref(), self.checkpoint.next);
        let delivery = Delivery::start(&self.stream, &self.link, self.partition, filter, next);
        let mut delivery = delivery.await?;
        self.checkpoint.lag = delivery.pending;
        self.send(Vec::new()).await;
        loop {
            let mut messages = match delivery.pending {
                0 => Vec::from_iter(self.wait_for_one(&mut delivery).await?),
                _ => {
                    let _turn = fetches.acquire().await;
                    delivery.fetch().await?
                }
            };
            // The server may put the consumer on a replica that is behind. That one starts at its
            // own end, and then delivers all that it catches up with.
            messages.retain(|message| self.checkpoint.precedes(message));
            if let Some(skipped) = self.first_skipped(&messages) {
                let info = self.same_stream().await?;
                self.check_start(&info, Some(skipped))?;
            }
            if let Some(last) = messages.last() {
                self.checkpoint.pass(last);
                self.checkpoint.lag = delivery.pending;
                self.send(messages).await;
            }
        }
    }

    async fn send(&self, messages: Vec<Message>) {
        let batch = Batch {
            partition: self.partition,
            messages,
            end: self.checkpoint.clone(),
            is_caught_up: self.is_caught_up(),
        };
        // If nobody takes it, this task is about to be cancelled.
        let _ = self.batches.send(Ok(batch)).await;
    }

    fn is_caught_up(&self) -> bool {
        self.checkpoint.next.is_some_and(|next| next > self.end)
    }

    fn first_skipped(&self, messages: &[Message]) -> Option<u64> {
        let expected = self.checkpoint.next.unwrap_or(messages.first()?.offset)..;
        let mut pairs = expected.zip(messages);
        pairs.find_map(|(expected, message)| (message.offset > expected).then_some(expected))
    }

    async fn wait_for_one(&mut self, delivery: &mut Delivery) -> Result<Option<Message>> {
        delivery.ask_for_one().await?;
        let mut latest = self.stream.latest.subscribe();
        let (mut was_withheld, mut interval) = (false, LOOK_INTERVALS[0]);
        loop {
            let (checkpoint, is_urgent) = (&self.checkpoint, !self.is_caught_up() && !was_withheld);
            let has_moved = |answer: &Answer| {
                answer.as_ref().is_none_or(|info| {
                    Some(info.state.last_seq + 1) != checkpoint.next
                        || info.created != checkpoint.created
                })
            };
            let look = async {
                if !is_urgent {
                    drop(latest.wait_for(has_moved).await);
                    sleep(interval).await;
                }
            };
            tokio::select! {
                biased;
                message = delivery.next() => return message,
                () = look => {}
            }
            let is_withheld = self.pass_others().await?;
            if is_withheld && was_withheld {
                return Err(delivery.failure("does not deliver"));
            }
            was_withheld = is_withheld;
            interval = match is_withheld {
                true => LOOK_INTERVALS[0],
                false => (interval * 2).min(LOOK_INTERVALS[1]),
            };
        }
    }

    /// Moves the offset to the stream's end, unless a message of this partition is waiting.
    async fn pass_others(&mut self) -> Result<bool> {
        let before = self.same_stream().await?;
        let next = self.checkpoint.next;
        if next.is_none_or(|next| next <= before.state.last_seq) {
            let filter = self.filter.as_deref().unwrap_or(">");
            let found = self.stream.find(&self.link, next.unwrap_or(1), filter);
            if found.await?.is_some() {
                return Ok(true);
            }
            let after = self.same_stream().await?;
            if after.cluster.leader != before.cluster.leader {
                return Err(self.stream.unavailable("its leader is changing"));
            }
            self.check_start(&after, next)?;
        } else if !self.is_caught_up() || next > Some(before.state.last_seq + 1) {
            return Err(self.stream.unavailable("its end has moved back"));
        }
        self.checkpoint.next = self.checkpoint.next.max(Some(before.state.last_seq + 1));
        self.checkpoint.lag = 0;
        self.send(Vec::new()).await;
        Ok(false)
    }

    /// If the stream seems to be another, the next reader finds out whether it is.
    async fn same_stream(&self) -> Result<Arc<Info>> {
        let info = self.stream.info().await?;
        let same = info.filter(|info| info.created == self.checkpoint.created);
        same.ok_or_else(|| self.stream.unavailable("it has been deleted"))
    }

    fn check_start(&mut self, info: &Info, wanted: Option<u64>) -> Result<()> {
        let oldest = info.state.first_seq;
        match wanted.filter(|wanted| *wanted < oldest) {
            Some(wanted) => self.checkpoint.skip_lost(wanted, oldest, self.skip_lost),
            None => Ok(()),
        }
    }

    /// The stream, if it reaches the saved offset.
    async fn find_stream(&self) -> Result<Arc<Info>> {
        let deadline = Instant::now() + RECOVERY;
        let next = self.checkpoint.next.unwrap_or(1);
        loop {
            let error = match self.stream.info().await? {
                Some(info) if next <= info.state.last_seq + 1 => return Ok(info),
                Some(info) => self.checkpoint.replaced(format_args!(
                    "the next offset to read is {next}, but it ends at {}",
                    info.state.last_seq
                )),
                None => Error::lost(format!("{} has been deleted", self.checkpoint.source)),
            };
            if self.link.server().cluster.is_none() || Instant::now() > deadline {
                return Err(error);
            }
            sleep(LOOK_INTERVALS[0]).await;
        }
    }

    /// The last message that was read is the best evidence, since a stream that is restored from a
    /// backup has a new time of creation.
    async fn recognize(&mut self, info: &Info) -> Result<()> {
        let checkpoint = &mut self.checkpoint;
        let mut is_known = checkpoint.created.is_empty() || checkpoint.created == info.created;
        if let Some(last) = checkpoint.last
            && let Some(found) = self.stream.find(&self.link, last.offset, ">").await?
            && found.sequence == last.offset
        {
            if found.nanos != last.nanos {
                let evidence = format!("it has another message at offset {}", last.offset);
                return Err(checkpoint.replaced(evidence));
            }
            is_known = true;
        }
        if !is_known {
            let evidence = format!(
                "it was made at {}, not {}",
                info.created, checkpoint.created
            );
            return Err(checkpoint.replaced(evidence));
        }
        checkpoint.created.clone_from(&info.created);
        Ok(())
    }
}
