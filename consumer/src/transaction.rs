//! What a consumer's function works with.

use std::cell::RefCell;

use bytes::Bytes;
use pagewake::Connection;

use crate::broker::interface::Broker;
use crate::error::Result;
use crate::message::Output;

/// The open transaction of a shard. It dereferences to the [`Connection`], and the consumer commits
/// it together with the offset.
#[derive(derive_more::Deref)]
pub struct Transaction<'a> {
    #[deref(forward)]
    pub(crate) connection: &'a Connection,
    pub(crate) broker: &'a dyn Broker,
    pub(crate) outputs: RefCell<Vec<Output>>,
}

impl Transaction<'_> {
    /// Publishes `value` to a JetStream subject or a Kafka topic of the source's broker, once this
    /// transaction is in the log. A shard's outputs are published in order.
    ///
    /// It fails if the name is not valid, or if the message is larger than the broker takes.
    pub fn emit(&self, destination: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.push(destination, None, value.as_ref())
    }

    /// As [`emit`](Self::emit), with the key by which Kafka chooses a partition. JetStream has no
    /// keys, and refuses one.
    pub fn emit_with_key(
        &self,
        topic: &str,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<()> {
        self.push(topic, Some(key.as_ref()), value.as_ref())
    }

    fn push(&self, destination: &str, key: Option<&[u8]>, value: &[u8]) -> Result<()> {
        let output = Output {
            destination: destination.to_owned(),
            key: key.map(Bytes::copy_from_slice),
            value: Bytes::copy_from_slice(value),
        };
        self.broker.check(&output)?;
        self.outputs.borrow_mut().push(output);
        Ok(())
    }
}
