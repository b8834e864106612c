//! Kafka as a [`Broker`].

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use rdkafka::error::KafkaError;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::FutureRecord;
use tokio::sync::mpsc;

use super::client::Client;
use super::producer::Producer;
use super::url::{KafkaUrl, is_topic};
use super::{channel, reader};
use crate::broker::interface::{Batch, Broker, Channel, Numbered, Start};
use crate::error::{Error, Result};
use crate::message::Output;

const IDENTITY_HEADER: &str = "pagewake-id";
/// Room in a message for its identity and its framing.
const HEADER_BYTES: usize = 256;
/// The most outputs of one shard that are on their way.
const PUBLISH_WINDOW: usize = 1000;
const RECOUNT_INTERVAL: Duration = Duration::from_secs(10);

pub struct Kafka {
    url: KafkaUrl,
    partitions: Arc<AtomicU32>,
    producer: Producer,
    max_output_bytes: usize,
}

impl Kafka {
    pub fn open(url: KafkaUrl) -> Result<Arc<Self>> {
        let client = url.consumer()?;
        let count = reader::count_partitions(&url, &client, &url.topic)?;
        let missing = || url.refused(format_args!("there is no topic {}", url.topic));
        let partitions = Arc::new(AtomicU32::new(count.ok_or_else(missing)?));
        let (address, counted) = (url.clone(), Arc::downgrade(&partitions));
        let spawned = new_thread().spawn(move || keep_counting(&address, &client, &counted));
        spawned.map_err(|cause| url.unavailable(cause))?;
        Ok(Arc::new(Self {
            partitions,
            producer: Producer::new(&url)?,
            max_output_bytes: url.max_message_bytes().saturating_sub(HEADER_BYTES),
            url,
        }))
    }

    async fn publish_some(&self, numbered: Numbered<'_>) -> Result<usize> {
        let client = self.producer.client();
        let failure = |cause: &KafkaError| {
            self.producer.failed(&client, cause);
            let topic = &numbered.outputs[0].destination;
            (self.url).unavailable(format!("cannot publish to {topic}: {cause}"))
        };
        let mut deliveries = Vec::new();
        for (index, output) in numbered.outputs.iter().take(PUBLISH_WINDOW).enumerate() {
            let identity = numbered.identity(index);
            let header = Header {
                key: IDENTITY_HEADER,
                value: Some(&identity),
            };
            // Kafka keeps order only within a partition, so outputs without a key share one.
            let key = (output.key.as_deref()).unwrap_or(numbered.shard_id.as_bytes());
            let record = FutureRecord::to(&output.destination)
                .key(key)
                .payload(&output.value[..])
                .headers(OwnedHeaders::new().insert(header));
            match client.send_result(record) {
                Ok(delivery) => deliveries.push(delivery),
                Err((cause, _)) if index == 0 => return Err(failure(&cause)),
                Err(_) => break,
            }
        }
        let outcomes = join_all(deliveries).await;
        match &outcomes[0] {
            Ok(Ok(_)) => {
                let stored = outcomes.iter().take_while(|sent| matches!(sent, Ok(Ok(_))));
                Ok(stored.count())
            }
            Ok(Err((cause, _))) => Err(failure(cause)),
            Err(_) => Err(failure(&KafkaError::Canceled)),
        }
    }
}

impl Broker for Kafka {
    fn partitions(&self) -> u32 {
        self.partitions.load(Ordering::Relaxed)
    }

    fn read(self: Arc<Self>, start: Start, batches: mpsc::Sender<Result<Batch>>) {
        let (url, sender) = (self.url.clone(), batches.clone());
        let spawned = new_thread().spawn(move || {
            let read = catch_unwind(AssertUnwindSafe(|| reader::read(&url, start, &sender)));
            if let Err(error) =
                read.unwrap_or_else(|panic| Err(Error::panicked("its reader", &panic)))
            {
                let _ = sender.blocking_send(Err(error));
            }
        });
        if let Err(cause) = spawned {
            let error = self.url.unavailable(cause);
            let report = async move { drop(batches.send(Err(error)).await) };
            pagewake_recoverylog::runtime::handle().spawn(report);
        }
    }

    fn check(&self, output: &Output) -> Result<()> {
        let (topic, limit) = (&output.destination, self.max_output_bytes);
        let fault = if !is_topic(topic) {
            "it is not a topic's name".into()
        } else if output.bytes() > limit {
            format!("the message is over the limit of {limit} bytes that message.max.bytes sets")
        } else {
            return Ok(());
        };
        Err(Error::config(format!("cannot emit to {topic:?}: {fault}")))
    }

    fn publish<'a>(&'a self, numbered: Numbered<'a>) -> BoxFuture<'a, Result<usize>> {
        Box::pin(self.publish_some(numbered))
    }

    fn join(&self, consumer: &str) -> Result<Channel> {
        channel::open(&self.url, consumer)
    }
}

fn new_thread() -> thread::Builder {
    thread::Builder::new().name("pagewake-kafka".into())
}

/// Partitions can be added to a topic at any time.
fn keep_counting(url: &KafkaUrl, client: &Client, partitions: &Weak<AtomicU32>) -> Option<()> {
    loop {
        thread::sleep(RECOUNT_INTERVAL);
        let partitions = partitions.upgrade()?;
        // The client's reports of errors would otherwise pile up.
        while client.poll(Duration::ZERO).is_some() {}
        if let Ok(Some(count)) = reader::count_partitions(url, client, &url.topic) {
            partitions.fetch_max(count, Ordering::Relaxed);
        }
    }
}
