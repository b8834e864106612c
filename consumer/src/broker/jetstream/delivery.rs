//! A temporary pull consumer on the server, and the messages that it delivers.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{StatusCode, Subscriber};
use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use pagewake_recoverylog::{NatsLink, runtime};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::stream::{REQUEST_TIMEOUT, Stream};
use crate::broker::interface::{BATCH_BYTES, BATCH_MESSAGES};
use crate::error::{Error, Result};
use crate::message::Message;

/// How long the server holds a request for the next message.
const LONG_POLL: Duration = Duration::from_secs(50);
/// The server removes the consumer of a reader that has died after this long.
const INACTIVE_LIMIT: Duration = Duration::from_secs(30);
/// Room for what the server counts beside a message's payload.
const FRAMING_BYTES: usize = 16 << 10;

pub struct Delivery {
    stream: Arc<Stream>,
    link: Arc<NatsLink>,
    name: String,
    partition: u32,
    inbox: String,
    subscriber: Subscriber,
    /// How many requests have been sent. The last is the one whose status counts.
    requests: u64,
    /// The present request has ended if nothing comes by then.
    deadline: Instant,
    delivered: u64,
    /// How many messages were waiting behind the last one.
    pub pending: u64,
}

impl Delivery {
    pub async fn start(
        stream: &Arc<Stream>,
        link: &Arc<NatsLink>,
        partition: u32,
        filter: Option<&str>,
        from: Option<u64>,
    ) -> Result<Self> {
        #[derive(Deserialize)]
        struct Created {
            name: String,
            num_pending: u64,
        }
        let inbox = link.client().new_inbox();
        let subscriber = link.subscribe(format!("{inbox}.*")).await?;
        let config = json!({
            "description": "pagewake",
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": from.unwrap_or(1),
            "filter_subject": filter.unwrap_or_default(),
            "ack_policy": "none",
            "inactive_threshold": INACTIVE_LIMIT.as_nanos() as u64,
            "mem_storage": true,
            "num_replicas": 1,
        });
        let request = json!({ "stream_name": stream.name, "config": config });
        let created = stream.call::<Created>(link, "CONSUMER.CREATE", request);
        let created = created.await?.map_err(|error| {
            stream.unavailable(format!("cannot make a consumer: {}", error.description))
        })?;
        Ok(Self {
            stream: stream.clone(),
            link: link.clone(),
            name: created.name,
            partition,
            inbox,
            subscriber,
            requests: 0,
            deadline: Instant::now(),
            delivered: 0,
            pending: created.num_pending,
        })
    }

    /// Asks for one message, whenever it comes. [`Self::next`] gives it.
    pub async fn ask_for_one(&mut self) -> Result<()> {
        let request = json!({ "batch": 1, "expires": LONG_POLL.as_nanos() as u64 });
        self.ask(request, LONG_POLL).await
    }

    /// The messages that are ready, up to a batch.
    pub async fn fetch(&mut self) -> Result<Vec<Message>> {
        let count = self.pending.min(BATCH_MESSAGES as u64 / 2) as usize;
        let bytes = BATCH_BYTES.max(self.link.server().max_payload + FRAMING_BYTES);
        let request = json!({ "batch": count, "max_bytes": bytes, "no_wait": true });
        self.ask(request, Duration::ZERO).await?;
        let mut messages = Vec::with_capacity(count);
        while messages.len() < count {
            match self.next().await {
                Ok(Some(message)) => messages.push(message),
                Err(error) if messages.is_empty() => return Err(error),
                // The server says nothing if the messages fill `max_bytes` exactly.
                Err(_) if self.deadline <= Instant::now() => break,
                // The next message may be what has broken the link.
                Err(_) if !self.link.is_up() => break,
                Err(error) => return Err(error),
                Ok(None) => break,
            }
        }
        if messages.is_empty() {
            self.pending = 0;
        }
        Ok(messages)
    }

    /// `None` once the request has ended. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Option<Message>> {
        loop {
            let received = match self.subscriber.next().now_or_never() {
                Some(received) => received,
                None => {
                    if self.delivered > 0 {
                        self.deadline = self.deadline.max(Instant::now() + REQUEST_TIMEOUT);
                    }
                    tokio::select! {
                        biased;
                        received = timeout_at(self.deadline, self.subscriber.next()) => {
                            received.map_err(|_| self.failure("has gone silent"))?
                        }
                        () = self.link.broken() => None,
                    }
                }
            };
            let received = received.ok_or_else(|| self.failure("has lost its connection"))?;
            let Some(status) = received.status else {
                return self.accept(received).map(Some);
            };
            let text = received.description.unwrap_or_default();
            let is_end = [StatusCode::NOT_FOUND, StatusCode::TIMEOUT].contains(&status)
                || ["Message Size Exceeds MaxBytes", "Batch Completed"].contains(&&*text);
            if !is_end {
                return Err(self.failure(format_args!("has ended: {status} {text}")));
            }
            if received.subject.as_str() == self.reply_subject() {
                return Ok(None);
            }
        }
    }

    async fn ask(&mut self, request: Value, wait: Duration) -> Result<()> {
        self.requests += 1;
        self.deadline = Instant::now() + wait + REQUEST_TIMEOUT;
        let (subject, reply) = (self.api_subject("CONSUMER.MSG.NEXT"), self.reply_subject());
        let client = self.link.client();
        let sent = client.publish_with_reply(subject, reply, request.to_string().into());
        sent.await.map_err(|cause| self.failure(cause))
    }

    fn accept(&mut self, received: async_nats::Message) -> Result<Message> {
        let numbers = received.reply.as_deref().and_then(numbers_of);
        let [offset, delivered, nanos, pending] =
            numbers.ok_or_else(|| self.failure("has sent a message without a sequence"))?;
        // Nothing is sent twice, so a message that was dropped on its way shows only as a gap.
        if delivered != self.delivered + 1 {
            return Err(self.failure("has sent a message that did not arrive"));
        }
        (self.delivered, self.pending) = (delivered, pending);
        let mut headers = Vec::new();
        for (name, values) in received.headers.iter().flat_map(|headers| headers.iter()) {
            let values = values.iter().map(|value| Bytes::from(value.to_string()));
            headers.extend(values.map(|value| (name.to_string(), value)));
        }
        Ok(Message {
            partition: self.partition,
            offset,
            nanos,
            key: Some(received.subject.into_string().into()),
            value: Some(received.payload),
            headers,
        })
    }

    fn reply_subject(&self) -> String {
        format!("{}.{}", self.inbox, self.requests)
    }

    fn api_subject(&self, verb: &str) -> String {
        let consumer = format!("{}.{}", self.stream.name, self.name);
        self.stream.connection.api_subject(verb, &consumer)
    }

    pub fn failure(&self, what: impl std::fmt::Display) -> Error {
        (self.stream).unavailable(format_args!("the server's consumer {what}"))
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        let (stream, subject) = (self.stream.clone(), self.api_subject("CONSUMER.DELETE"));
        runtime::handle().spawn(async move {
            // Its own link may be the reason why it is dropped.
            if let Ok(link) = stream.connection.link().await {
                let _ = link
                    .request(&subject, Default::default(), REQUEST_TIMEOUT)
                    .await;
            }
        });
    }
}

/// The stream's sequence, the consumer's, the time and the pending count, from
/// `$JS.ACK.[DOMAIN.ACCOUNT.]STREAM.CONSUMER.DELIVERIES.SEQUENCE.SEQUENCE.TIME.PENDING[.…]`.
fn numbers_of(reply: &str) -> Option<[u64; 4]> {
    let is_short = reply.bytes().filter(|byte| *byte == b'.').count() == 8;
    let mut tokens = reply.split('.').skip(if is_short { 5 } else { 7 });
    let mut next = || tokens.next()?.parse().ok();
    Some([next()?, next()?, next()?, next()?])
}
