//! Kafka, through librdkafka.
//!
//! Partitions are assigned by hand and no offset is committed to Kafka, because a group would not
//! say which node is to have a partition next, and so which should stand by for it.

pub mod broker;
mod channel;
mod client;
mod producer;
mod reader;
pub mod url;
