//! A reading client that remembers why it could not connect. A failed login or TLS handshake
//! reaches a call only as a failure of transport, and its cause comes apart, as an event.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

/// How long a client that has failed is polled for its events.
const EVENTS: Duration = Duration::from_millis(100);

pub type Client = BaseConsumer<LastError>;

#[derive(Default)]
pub struct LastError(Mutex<Option<String>>);

impl ClientContext for LastError {
    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::{AllBrokersDown, PartitionEOF};
        if !matches!(
            error.rdkafka_error_code(),
            Some(AllBrokersDown | PartitionEOF)
        ) {
            *self.0.lock() = Some(reason.into());
        }
    }
}

impl ConsumerContext for LastError {}

/// It discards messages, so the client must not be read from afterwards.
pub fn explain(client: &Client, cause: KafkaError) -> String {
    let began = Instant::now();
    while began.elapsed() < EVENTS {
        client.poll(EVENTS / 10);
    }
    match client.context().0.lock().take() {
        Some(reason) => format!("{cause}; the last error was: {reason}"),
        None => cause.to_string(),
    }
}
