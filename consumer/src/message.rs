//! Messages that come in, and messages that go out.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

/// One message of a stream.
#[derive(Clone, Debug)]
pub struct Message {
    pub(crate) partition: u32,
    pub(crate) offset: u64,
    /// Since 1970.
    pub(crate) nanos: u64,
    pub(crate) key: Option<Bytes>,
    pub(crate) value: Option<Bytes>,
    pub(crate) headers: Vec<(String, Bytes)>,
}

impl Message {
    /// The partition, and so the shard, that it belongs to.
    pub fn partition(&self) -> u32 {
        self.partition
    }

    /// Its offset in a Kafka partition, or its sequence in a JetStream stream.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The time that the broker keeps with it.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.nanos)
    }

    /// Its key on Kafka, or its subject on JetStream.
    pub fn key(&self) -> Option<&[u8]> {
        self.key.as_deref()
    }

    /// Its content, which is empty in a tombstone.
    pub fn value(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }

    /// Whether it is a Kafka message whose value is null.
    pub fn is_tombstone(&self) -> bool {
        self.value.is_none()
    }

    /// The first header of this name.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        let found = self.headers.iter().find(|(known, _)| known == name);
        found.map(|(_, value)| &value[..])
    }

    pub(crate) fn bytes(&self) -> usize {
        let headers = self.headers.iter().map(|(_, value)| value.len());
        self.key().map_or(0, <[u8]>::len) + self.value().len() + headers.sum::<usize>()
    }
}

/// A message that the function has emitted.
#[derive(Clone)]
pub struct Output {
    /// A subject or a topic.
    pub destination: String,
    pub key: Option<Bytes>,
    pub value: Bytes,
}

impl Output {
    pub fn bytes(&self) -> usize {
        self.destination.len() + self.key.as_ref().map_or(0, Bytes::len) + self.value.len()
    }
}
