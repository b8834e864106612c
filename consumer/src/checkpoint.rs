//! How far a partition has been read. This is a stored format: JSON.

#![allow(missing_docs, reason = "only `internals` exports these")]

use pagewake::Connection;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;

const NAME: &str = "pagewake-consumer";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoint {
    /// The stream and the partition, in words. Servers are left out, since their addresses change.
    pub source: String,
    /// When JetStream made the stream.
    pub created: String,
    /// The offset at which to go on. `None` is the oldest that the broker has.
    pub next: Option<u64>,
    /// The last message read. It is looked up again, to tell a stream from one of the same name.
    pub last: Option<Mark>,
    /// A later message that was seen and not read, such as another partition's. It vouches for the
    /// offsets between `last` and `next`.
    pub seen: Option<Stamp>,
    /// How many messages were waiting after it.
    pub lag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub offset: u64,
    pub nanos: u64,
    pub checksum: u32,
}

impl Mark {
    pub fn of(message: &Message) -> Self {
        Self {
            offset: message.offset,
            nanos: message.nanos,
            checksum: crc32fast::hash(message.value()),
        }
    }
}

/// Where a message is, and its time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub offset: u64,
    pub nanos: u64,
}

impl std::fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.next {
            Some(next) => write!(f, "{} at offset {next} with lag {}", self.source, self.lag),
            None => write!(f, "{} at its start with lag {}", self.source, self.lag),
        }
    }
}

impl Checkpoint {
    /// Refuses a checkpoint that was saved for another source.
    pub(crate) fn belong_to(&mut self, source: String) -> Result<()> {
        if !self.source.is_empty() && self.source != source {
            return Err(Error::config(format!(
                "the saved offset is for {}, and cannot be used for {source}: to start over, \
                 run `pagewake reset` for a job, or give a consumer a new name",
                self.source
            )));
        }
        self.source = source;
        Ok(())
    }

    /// Whether the message has yet to be read. A broker may begin earlier than it was asked to.
    pub(crate) fn precedes(&self, message: &Message) -> bool {
        self.next <= Some(message.offset)
    }

    pub(crate) fn pass(&mut self, message: &Message) {
        self.next = self.next.max(Some(message.offset + 1));
        (self.last, self.seen) = (Some(Mark::of(message)), None);
    }

    /// The messages by which the stream can be recognized.
    pub(crate) fn stamps(&self) -> impl Iterator<Item = Stamp> + use<> {
        let last = (self.last).map(|Mark { offset, nanos, .. }| Stamp { offset, nanos });
        last.into_iter().chain(self.seen)
    }

    /// The broker has nothing before `oldest`, though reading was to go on at `wanted`.
    pub(crate) fn skip_lost(&mut self, wanted: u64, oldest: u64, is_allowed: bool) -> Result<()> {
        let loss = format!(
            "the next offset to read is {wanted}, but {} now begins at {oldest}",
            self.source
        );
        if !is_allowed {
            return Err(Error::lost(format!(
                "{loss}, so messages may have been deleted before they were read"
            )));
        }
        tracing::warn!("{loss}: going on from there");
        self.next = self.next.max(Some(oldest));
        Ok(())
    }

    pub(crate) fn replaced(&self, evidence: impl std::fmt::Display) -> Error {
        Error::lost(format!(
            "{} has been deleted and made again, or has lost its end: {evidence}",
            self.source
        ))
    }
}

/// What a shard commits with each batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub consumer: String,
    /// Chosen at random by the first commit. It begins the identity of each output.
    pub shard_id: String,
    /// The number of the last output.
    pub emitted: u64,
    /// Why its last owner has stopped it.
    #[serde(default)]
    pub stopped: Option<String>,
    #[serde(flatten)]
    pub checkpoint: Checkpoint,
}

impl Saved {
    /// `None` if the store is no shard, or has yet to commit.
    pub fn load(connection: &Connection) -> Result<Option<Self>> {
        let decode = |json: Vec<u8>| {
            serde_json::from_slice(&json).map_err(|cause| {
                Error::caused_by(ErrorKind::Damaged, cause).within("the checkpoint cannot be read")
            })
        };
        connection.checkpoint(NAME)?.map(decode).transpose()
    }

    /// How many of the shard's outputs are not noted as published.
    pub fn count_waiting_outputs(connection: &Connection) -> Result<i64> {
        let sql = "SELECT count(*) FROM _pagewake_outbox";
        Ok(connection.query_row(sql, [], |row| row.get(0))?)
    }

    pub(crate) fn save(&self, transaction: &pagewake::Transaction<'_>) -> Result<()> {
        let json = serde_json::to_vec(self).expect("a checkpoint is plain data");
        Ok(transaction.set_checkpoint(NAME, json)?)
    }
}
