//! What a consumer asks of a broker.

#![allow(missing_docs, reason = "only `internals` exports these")]

use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::sync::{mpsc, watch};

use crate::checkpoint::{Checkpoint, Mark, Stamp};
use crate::error::{Error, Result};
use crate::message::{Message, Output};

/// A transaction takes no further batch once it has this much.
pub const BATCH_MESSAGES: usize = 8192;
pub const BATCH_BYTES: usize = 2 << 20;

pub trait Broker: Send + Sync {
    /// How many partitions the stream had when it was last asked. It does no I/O.
    fn partitions(&self) -> u32;

    /// Reads a partition in the background, until `batches` is closed or has been sent an error.
    /// The first batch comes without waiting for a message.
    fn read(self: Arc<Self>, start: Start, batches: mpsc::Sender<Result<Batch>>);

    /// Refuses an output that could never be published.
    fn check(&self, output: &Output) -> Result<()>;

    /// Publishes at least the first of the outputs, in order, and returns how many.
    fn publish<'a>(&'a self, outputs: Numbered<'a>) -> BoxFuture<'a, Result<usize>>;

    /// Opens the channel on which the nodes of this consumer announce themselves.
    fn join(&self, consumer: &str) -> Result<Channel>;
}

#[derive(Clone)]
pub struct Start {
    pub partition: u32,
    pub from: Checkpoint,
    pub skip_lost: bool,
}

/// Consecutive messages of one partition. Without any, it only moves the checkpoint.
pub struct Batch {
    pub partition: u32,
    pub messages: Vec<Message>,
    pub end: Checkpoint,
    /// Nothing is left of what the partition held when reading began.
    pub is_caught_up: bool,
}

impl Batch {
    pub(crate) fn empty(partition: u32, end: Checkpoint) -> Self {
        Self {
            partition,
            messages: Vec::new(),
            end,
            is_caught_up: false,
        }
    }

    /// The checkpoint after its first `count` messages, given one from before it or within them.
    pub fn checkpoint_after(&self, count: usize, earlier: &Checkpoint) -> Checkpoint {
        let Some(next) = self.messages.get(count) else {
            return self.end.clone();
        };
        let last = self.messages[..count].last().map(Mark::of);
        Checkpoint {
            next: Some(next.offset),
            last: last.or(earlier.last),
            seen: Some(Stamp {
                offset: next.offset,
                nanos: next.nanos,
            }),
            lag: self.end.lag + (self.messages.len() - count) as u64,
            ..self.end.clone()
        }
    }

    /// Adds the batches that are ready, and returns the reader's error if it comes to one.
    pub(crate) fn take_ready(&mut self, ready: &mut mpsc::Receiver<Result<Self>>) -> Option<Error> {
        let bytes = |batch: &Self| batch.messages.iter().map(Message::bytes).sum::<usize>();
        while self.messages.len() < BATCH_MESSAGES && !ready.is_empty() && bytes(self) < BATCH_BYTES
        {
            match ready.try_recv().ok()? {
                Ok(mut next) => {
                    self.messages.append(&mut next.messages);
                    (self.end, self.is_caught_up) = (next.end, next.is_caught_up);
                }
                Err(error) => return Some(error),
            }
        }
        None
    }
}

/// Consecutive outputs of one shard.
#[derive(Clone, Copy)]
pub struct Numbered<'a> {
    pub shard_id: &'a str,
    pub first: u64,
    pub outputs: &'a [Output],
}

impl Numbered<'_> {
    /// The same whichever node publishes the output, and however often.
    pub fn identity(&self, index: usize) -> String {
        format!("{}-{}", self.shard_id, self.first + index as u64)
    }
}

/// Carries announcements to every node, including the sender. It may lose some.
pub struct Channel {
    /// The subject or the topic.
    pub name: String,
    pub outgoing: watch::Sender<Bytes>,
    pub incoming: mpsc::UnboundedReceiver<Bytes>,
}

impl Channel {
    /// A channel, and the broker's ends of it.
    pub fn new(name: String) -> (Self, watch::Receiver<Bytes>, mpsc::UnboundedSender<Bytes>) {
        let (outgoing, to_send) = watch::channel(Bytes::new());
        let (heard, incoming) = mpsc::unbounded_channel();
        let channel = Self {
            name,
            outgoing,
            incoming,
        };
        (channel, to_send, heard)
    }
}
