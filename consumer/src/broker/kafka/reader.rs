//! Reads one partition, on a thread and a client of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers, Message as _};
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::mpsc;

use super::client::{Client, explain};
use super::url::{KafkaUrl, REQUEST_TIMEOUT};
use crate::broker::interface::{BATCH_BYTES, BATCH_MESSAGES, Batch, Start};
use crate::checkpoint::{Checkpoint, Mark};
use crate::error::{Error, Result};
use crate::message::Message;

/// How soon a reader notices that it is no longer wanted.
const POLL: Duration = Duration::from_millis(500);
/// How often a reader that is behind asks where the partition ends.
const LAG_INTERVAL: Duration = Duration::from_secs(5);
/// A broker that is starting can miss a topic for this long.
const RECOVERY: Duration = Duration::from_secs(10);

struct Reader<'a> {
    url: &'a KafkaUrl,
    client: Client,
    partition: u32,
    checkpoint: Checkpoint,
    /// Reading begins with this message again, to see that it is the same.
    expected: Option<Mark>,
    /// Where the partition began when reading did.
    low: u64,
}

pub fn read(url: &KafkaUrl, start: Start, batches: &mpsc::Sender<Result<Batch>>) -> Result<()> {
    let mut reader = Reader {
        url,
        client: url.consumer()?,
        partition: start.partition,
        checkpoint: start.from,
        expected: None,
        low: 0,
    };
    let source = format!("partition {} of topic {}", start.partition, url.topic);
    reader.checkpoint.belong_to(source)?;
    let end = reader.seek(start.skip_lost)?;
    let (mut high, mut asked, mut is_caught_up) = (end, Instant::now(), false);
    while !batches.is_closed() {
        let (messages, is_at_end) = reader.poll()?;
        if messages.is_empty() && !is_at_end {
            continue;
        }
        if !is_at_end && asked.elapsed() > LAG_INTERVAL {
            (high, asked) = (reader.watermarks()?.1, Instant::now());
        }
        let next = reader.checkpoint.next.unwrap_or(0);
        reader.checkpoint.lag = if is_at_end {
            0
        } else {
            high.saturating_sub(next)
        };
        is_caught_up |= is_at_end || next >= end;
        let _ = batches.blocking_send(Ok(Batch {
            partition: reader.partition,
            messages,
            end: reader.checkpoint.clone(),
            is_caught_up,
        }));
    }
    Ok(())
}

/// How many partitions the topic has, or `None` if there is no such topic.
pub fn count_partitions(url: &KafkaUrl, client: &Client, topic: &str) -> Result<Option<u32>> {
    let metadata = client.fetch_metadata(Some(topic), REQUEST_TIMEOUT);
    let metadata = metadata.map_err(|cause| url.unavailable(explain(client, cause)))?;
    let Some(found) = metadata.topics().first() else {
        return Ok(None);
    };
    match found.error().map(RDKafkaErrorCode::from) {
        None => Ok(Some(found.partitions().len() as u32)),
        Some(RDKafkaErrorCode::UnknownTopicOrPartition) => Ok(None),
        Some(code @ RDKafkaErrorCode::TopicAuthorizationFailed) => {
            Err(url.refused(format_args!("topic {topic}: {code}")))
        }
        Some(code) => Err(url.unavailable(format_args!("topic {topic}: {code}"))),
    }
}

impl Reader<'_> {
    /// Returns the offset at which the partition ends.
    fn seek(&mut self, skip_lost: bool) -> Result<u64> {
        let deadline = Instant::now() + RECOVERY;
        while count_partitions(self.url, &self.client, &self.url.topic)? <= Some(self.partition) {
            if Instant::now() > deadline {
                let source = &self.checkpoint.source;
                return Err(Error::lost(format!("{source} has been deleted")));
            }
            std::thread::sleep(POLL);
        }
        let (low, high) = self.watermarks()?;
        let checkpoint = &mut self.checkpoint;
        match checkpoint.next {
            Some(next) if next > high => {
                let evidence = format!("the next offset to read is {next}, but it ends at {high}");
                return Err(checkpoint.replaced(evidence));
            }
            Some(next) if next < low => checkpoint.skip_lost(next, low, skip_lost)?,
            _ => {}
        }
        self.low = low;
        self.expected = checkpoint.last.filter(|last| last.offset >= low);
        let from = self.expected.map(|last| last.offset).or(checkpoint.next);
        let mut assignment = TopicPartitionList::new();
        let offset = Offset::Offset(from.unwrap_or(low) as i64);
        let added = assignment.add_partition_offset(&self.url.topic, self.partition as i32, offset);
        let assigned = added.and_then(|()| self.client.assign(&assignment));
        assigned.map_err(|cause| self.url.unavailable(cause))?;
        Ok(high)
    }

    fn watermarks(&self) -> Result<(u64, u64)> {
        let (topic, partition) = (&self.url.topic, self.partition as i32);
        let found = (self.client).fetch_watermarks(topic, partition, REQUEST_TIMEOUT);
        let (low, high) =
            found.map_err(|cause| self.url.unavailable(explain(&self.client, cause)))?;
        Ok((low as u64, high as u64))
    }

    /// The messages that are ready, and whether they reach the end of the partition.
    fn poll(&mut self) -> Result<(Vec<Message>, bool)> {
        let (mut messages, mut bytes, mut is_at_end) = (Vec::new(), 0, false);
        while !is_at_end && messages.len() < BATCH_MESSAGES && bytes < BATCH_BYTES {
            let wait = if messages.is_empty() {
                POLL
            } else {
                Duration::ZERO
            };
            let message = match self.client.poll(wait) {
                None => break,
                Some(Ok(received)) => convert(&received),
                Some(Err(KafkaError::PartitionEOF(_))) => {
                    is_at_end = true;
                    continue;
                }
                // It concerns one broker, and the client finds its way round.
                Some(Err(KafkaError::MessageConsumption(
                    RDKafkaErrorCode::BrokerTransportFailure | RDKafkaErrorCode::Resolve,
                ))) => continue,
                // After an offset that is out of range, the next reader finds out why.
                Some(Err(cause)) => return Err(self.url.unavailable(explain(&self.client, cause))),
            };
            // Compaction may have removed it.
            if let Some(last) = self.expected.take()
                && (last.offset == message.offset && last != Mark::of(&message))
            {
                let evidence = format!("it has another message at offset {}", last.offset);
                return Err(self.checkpoint.replaced(evidence));
            }
            if self.checkpoint.precedes(&message) {
                bytes += message.bytes();
                messages.push(message);
            }
        }
        if let Some(last) = messages.last() {
            self.checkpoint.pass(last);
        }
        if is_at_end {
            self.pass_markers()?;
        }
        Ok((messages, is_at_end))
    }

    /// The markers of transactions, and aborted messages, have offsets but are never delivered.
    fn pass_markers(&mut self) -> Result<()> {
        let positions = self.client.position();
        let positions = positions.map_err(|cause| self.url.unavailable(cause))?;
        for position in positions.elements() {
            if let Offset::Offset(next) = position.offset() {
                self.checkpoint.next = self.checkpoint.next.max(Some(next as u64));
            }
        }
        // A partition that has been empty must not later begin further on without notice.
        self.checkpoint.next.get_or_insert(self.low);
        Ok(())
    }
}

fn convert(received: &BorrowedMessage<'_>) -> Message {
    let millis = received.timestamp().to_millis().unwrap_or(0).max(0) as u64;
    let headers = received.headers().into_iter().flat_map(|headers| {
        // rdkafka panics at a name that is not UTF-8. No caller could ask for such a header.
        (0..headers.count()).filter_map(move |index| {
            catch_unwind(AssertUnwindSafe(|| headers.try_get(index))).unwrap_or_else(|_| {
                let (offset, partition) = (received.offset(), received.partition());
                tracing::warn!(
                    "the message at offset {offset} of partition {partition} has a header whose name is not UTF-8, which is left out"
                );
                None
            })
        })
    });
    let headers = headers.map(|header| {
        let value = Bytes::copy_from_slice(header.value.unwrap_or_default());
        (header.key.to_owned(), value)
    });
    Message {
        partition: received.partition() as u32,
        offset: received.offset() as u64,
        nanos: millis.saturating_mul(1_000_000),
        key: received.key().map(Bytes::copy_from_slice),
        value: received.payload().map(Bytes::copy_from_slice),
        headers: headers.collect(),
    }
}
