//! The topic in which the nodes of a consumer announce themselves.

use std::time::Duration;

use bytes::Bytes;
use pagewake_recoverylog::runtime;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::FutureRecord;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::producer::Producer;
use super::reader::count_partitions;
use super::url::{KafkaUrl, REQUEST_TIMEOUT};
use crate::broker::interface::Channel;
use crate::error::Result;

const POLL: Duration = Duration::from_millis(500);
/// An announcement is of no use after a few seconds.
const RETENTION_MILLIS: &str = "600000";

pub fn open(url: &KafkaUrl, consumer: &str) -> Result<Channel> {
    let topic = format!("pagewake.{consumer}.nodes");
    let client = url.consumer()?;
    if count_partitions(url, &client, &topic)?.is_none() {
        create(url, &topic)?;
    }
    // On the outputs' producer, announcements would wait behind them.
    let producer = Producer::new(url)?;
    let mut from_end = TopicPartitionList::new();
    let added = from_end.add_partition_offset(&topic, 0, Offset::End);
    let assigned = added.and_then(|()| client.assign(&from_end));
    assigned.map_err(|cause| url.unavailable(cause))?;

    let (channel, mut to_send, heard) = Channel::new(topic.clone());
    runtime::handle().spawn(async move {
        while to_send.changed().await.is_ok() {
            let announcement = to_send.borrow_and_update().clone();
            let record = FutureRecord::<(), _>::to(&topic).partition(0);
            let client = producer.client();
            let sent = client.send(record.payload(&announcement[..]), Duration::ZERO);
            if let Err((cause, _)) = sent.await {
                producer.failed(&client, &cause);
            }
        }
    });
    let listen = move || {
        while !heard.is_closed() {
            match client.poll(POLL) {
                Some(Ok(message)) => {
                    let announcement = message.payload().unwrap_or_default();
                    let _ = heard.send(Bytes::copy_from_slice(announcement));
                }
                // After a long pause the offset is out of range, and the client stops reading.
                Some(Err(KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset))) => {
                    let _ = client.assign(&from_end);
                }
                _ => {}
            }
        }
    };
    let thread = std::thread::Builder::new().name("pagewake-kafka".into());
    thread
        .spawn(listen)
        .map_err(|cause| url.unavailable(cause))?;
    Ok(channel)
}

fn create(url: &KafkaUrl, name: &str) -> Result<()> {
    let admin: AdminClient<DefaultClientContext> = url.producer()?;
    // With -1 the broker's own default applies.
    let topic = NewTopic::new(name, 1, TopicReplication::Fixed(-1))
        .set("retention.ms", RETENTION_MILLIS)
        .set("segment.ms", RETENTION_MILLIS);
    let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
    let cause = match futures::executor::block_on(admin.create_topics([&topic], &options)) {
        Ok(results) => match results.into_iter().find_map(Result::err) {
            None | Some((_, RDKafkaErrorCode::TopicAlreadyExists)) => return Ok(()),
            Some((_, code)) => code.to_string(),
        },
        Err(error) => error.to_string(),
    };
    Err(url.refused(format_args!(
        "cannot create the topic {name}, in which nodes announce themselves ({cause}): \
         create it with one partition and a short retention"
    )))
}
