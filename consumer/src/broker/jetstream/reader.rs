//! Reads one partition, and makes sure that nothing is missed.
//!
//! The server passes over deleted messages without a word. So whenever sequences are skipped, the
//! reader asks whether the stream still begins before them. The sequences of other partitions look
//! the same, so an idle reader keeps moving its offset past those. Otherwise the stream's limits
//! would in time overtake it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use pagewake_recoverylog::NatsLink;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, sleep};

use super::delivery::Delivery;
use super::recognition::recognize;
use super::stream::{Answer, Info, Stream};
use crate::broker::interface::{BATCH_BYTES, Batch, Start};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;

/// A cluster that is starting can miss a stream, or its end, for this long.
const RECOVERY: Duration = Duration::from_secs(10);
/// The least and the most time between looks at a stream that moves while the partition is idle.
const LOOK_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(8)];
/// After a lost link, messages are asked for singly until this many in a row were plain.
const PLAIN_RUN: usize = 64;
const RELINK_PAUSE: Duration = Duration::from_millis(100);

pub struct Reader {
    stream: Arc<Stream>,
    link: Arc<NatsLink>,
    partition: u32,
    filter: Option<String>,
    skip_lost: bool,
    accepted: Option<u64>,
    checkpoint: Checkpoint,
    /// The stream's last sequence when reading began.
    end: u64,
    batches: mpsc::Sender<Result<Batch>>,
}

impl Reader {
    pub async fn open(
        stream: Arc<Stream>,
        filter: Option<String>,
        accepted: Option<u64>,
        start: Start,
        batches: mpsc::Sender<Result<Batch>>,
    ) -> Result<Self> {
        let mut reader = Self {
            link: stream.connection.link().await?,
            stream,
            partition: start.partition,
            filter,
            skip_lost: start.skip_lost,
            accepted,
            checkpoint: start.from,
            end: 0,
            batches,
        };
        reader.check_stream().await?;
        Ok(reader)
    }

    async fn check_stream(&mut self) -> Result<()> {
        let info = self.find_stream().await?;
        recognize(
            &self.stream,
            &self.link,
            &info,
            self.accepted,
            &mut self.checkpoint,
        )
        .await?;
        self.end = info.state.last_seq;
        self.check_start(&info, self.checkpoint.next)
    }

    /// `fetches` limits how many readers have a batch on its way.
    pub async fn run(mut self, fetches: &Semaphore) -> Result<()> {
        let Err(mut error) = self.follow(fetches).await;
        loop {
            if error.kind() != ErrorKind::Unavailable {
                return Err(error);
            }
            sleep(RELINK_PAUSE).await;
            if self.link.is_up() {
                return Err(error);
            }
            self.link = self.stream.connection.link().await?;
            // Another partition's message may break this link too. A new reader would then break
            // the next one, and the two could keep each other from getting on.
            Err(error) = self.resume(fetches).await;
        }
    }

    async fn resume(&mut self, fetches: &Semaphore) -> Result<Infallible> {
        self.check_stream().await?;
        self.read_singly().await?;
        self.follow(fetches).await
    }

    /// The client drops its link when it is delivered a subject or headers that it cannot parse,
    /// such as ones that are not UTF-8. Asked for singly, such a message comes inside JSON.
    async fn read_singly(&mut self) -> Result<()> {
        let filter = self.filter.clone().unwrap_or_else(|| ">".into());
        let (mut plain, mut is_at_end) = (0, false);
        while plain < PLAIN_RUN && !is_at_end {
            let (mut messages, mut bytes) = (Vec::new(), 0);
            let mut next = self.checkpoint.next.unwrap_or(1);
            while messages.len() < PLAIN_RUN && bytes < BATCH_BYTES {
                let Some(mut message) = self.stream.find(&self.link, next, &filter).await? else {
                    is_at_end = true;
                    break;
                };
                message.partition = self.partition;
                plain = if is_plain(&message) { plain + 1 } else { 0 };
                (next, bytes) = (message.offset + 1, bytes + message.bytes());
                messages.push(message);
            }
            let lag = self.checkpoint.lag.saturating_sub(messages.len() as u64);
            self.hand_on(messages, lag).await?;
        }
        Ok(())
    }

    async fn follow(&mut self, fetches: &Semaphore) -> Result<Infallible> {
        let (filter, next) = (self.filter.as_deref(), self.checkpoint.next);
        let delivery = Delivery::start(&self.stream, &self.link, self.partition, filter, next);
        let mut delivery = delivery.await?;
        self.checkpoint.lag = delivery.pending;
        self.send(Vec::new()).await;
        loop {
            let messages = match delivery.pending {
                0 => Vec::from_iter(self.wait_for_one(&mut delivery).await?),
                _ => {
                    let _turn = fetches.acquire().await;
                    delivery.fetch().await?
                }
            };
            self.hand_on(messages, delivery.pending).await?;
        }
    }

    async fn hand_on(&mut self, mut messages: Vec<Message>, lag: u64) -> Result<()> {
        // The server may put the consumer on a replica that is behind. That one starts at its own
        // end, and then delivers all that it catches up with.
        messages.retain(|message| self.checkpoint.precedes(message));
        if let Some(skipped) = self.first_skipped(&messages) {
            let info = self.same_stream().await?;
            self.check_start(&info, Some(skipped))?;
        }
        if let Some(last) = messages.last() {
            self.checkpoint.pass(last);
            self.checkpoint.lag = lag;
            self.send(messages).await;
        }
        Ok(())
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
            self.checkpoint.seen = before.state.last().or(self.checkpoint.seen);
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

    /// Gives a cluster time to find the stream, and its end as far as the saved offset.
    async fn find_stream(&self) -> Result<Arc<Info>> {
        let deadline = Instant::now() + RECOVERY;
        let next = self.checkpoint.next.unwrap_or(1);
        loop {
            let info = self.stream.info().await?;
            if info
                .as_ref()
                .is_some_and(|info| next <= info.state.last_seq + 1)
                || self.link.server().cluster.is_none()
                || Instant::now() > deadline
            {
                let source = &self.checkpoint.source;
                return info.ok_or_else(|| Error::lost(format!("{source} has been deleted")));
            }
            sleep(LOOK_INTERVALS[0]).await;
        }
    }
}

/// Whether its subject and its headers were UTF-8.
fn is_plain(message: &Message) -> bool {
    let headers = message.headers.iter();
    let parts = headers.flat_map(|(name, value)| [name.as_bytes(), &value[..]]);
    let mut texts = parts.chain(message.key()).map(String::from_utf8_lossy);
    texts.all(|text| !text.contains(char::REPLACEMENT_CHARACTER))
}
