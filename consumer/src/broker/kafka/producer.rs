//! A producer that is replaced when it has stopped delivering. An idempotent one never gets past a
//! fatal error, such as a broker that has lost its sequence numbers.

use std::sync::Arc;

use pagewake_recoverylog::runtime;
use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{FutureProducer, Producer as _};

use super::url::KafkaUrl;
use crate::error::Result;

pub struct Producer {
    url: KafkaUrl,
    current: Mutex<Arc<Client>>,
}

/// It is empty only while it is dropped.
pub struct Client(Option<FutureProducer>);

impl std::ops::Deref for Client {
    type Target = FutureProducer;

    fn deref(&self) -> &FutureProducer {
        self.0.as_ref().expect("it has not been dropped")
    }
}

impl Producer {
    pub fn new(url: &KafkaUrl) -> Result<Self> {
        Ok(Self {
            current: Mutex::new(Arc::new(Client(Some(url.producer()?)))),
            url: url.clone(),
        })
    }

    pub fn client(&self) -> Arc<Client> {
        self.current.lock().clone()
    }

    /// Reports that `client` has failed to deliver a message.
    pub fn failed(&self, client: &Arc<Client>, cause: &KafkaError) {
        let is_spent = client.client().fatal_error().is_some()
            || cause.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageTimedOut);
        let mut current = self.current.lock();
        if is_spent
            && Arc::ptr_eq(&current, client)
            && let Ok(next) = self.url.producer()
        {
            *current = Arc::new(Client(Some(next)));
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Closing blocks.
        let producer = self.0.take();
        runtime::handle().spawn_blocking(move || drop(producer));
    }
}
