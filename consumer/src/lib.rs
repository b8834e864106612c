//! Stream consumers that apply each JetStream or Kafka message once, on a pool of nodes.
//!
//! You write one function of a [`Transaction`] and a [`Message`], and give it to a [`Consumer`].
//! Each partition of the stream is a *shard*, with a Pagewake store of its own.
//!
//! - A shard commits its offset in the same transaction as the function's changes, so a crash keeps
//!   both or neither. It starts the next batch while the log acknowledges the last.
//! - What the function [emits](Transaction::emit) is stored in that transaction too, and published
//!   only once the log holds it.
//! - Nodes announce themselves through the broker, and each works out the same owner and standby
//!   for every shard. That is only advice. If two nodes disagree, the store's fence lets one commit.
//!
//! `docs/consumers.md` is the manual, and `examples/totals.rs` is a whole consumer.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod broker;
mod checkpoint;
mod consumer;
mod error;
mod message;
mod node;
mod pool;
mod settings;
mod shard;
mod status;
mod transaction;

pub use consumer::Consumer;
pub use error::{BoxError, Error, ErrorKind, Result};
pub use message::Message;
pub use node::Node;
pub use pagewake;
pub use status::{Role, ShardStatus};
pub use transaction::Transaction;

/// For Pagewake's own jobs and command. Nothing here is promised to stay.
#[doc(hidden)]
pub mod internals {
    pub use crate::broker::interface::{Batch, Start};
    pub use crate::broker::merged::Merged;
    pub use crate::broker::source::Source;
    pub use crate::checkpoint::{Checkpoint, Saved};
}
