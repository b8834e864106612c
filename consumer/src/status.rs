//! What a node knows of each shard, and what it tells the `metrics` facade.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use metrics::{Counter, Gauge, Label, counter, gauge};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::checkpoint::Checkpoint;
use crate::error::Error;

/// What a node does for a shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It owns the shard, and consumes its messages.
    Primary,
    /// It has caught up with the shard's store, and follows it.
    Standby,
    /// Nothing, or it has yet to catch up.
    #[default]
    None,
}

/// One shard, as one node sees it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShardStatus {
    /// The partition that it consumes.
    pub partition: u32,
    /// What this node does for it.
    pub role: Role,
    /// The host and process that own it, unless it is between owners.
    pub owner: Option<String>,
    /// On its owner: every message before this offset is applied, and in the store's log.
    pub next_offset: Option<u64>,
    /// On its owner: how many messages were waiting when that offset was read.
    pub lag: Option<u64>,
    /// Whether it has ended on this node, at an error or because it has caught up once.
    pub is_stopped: bool,
    /// Why it has stopped, or what it is trying to get past.
    pub error: Option<Error>,
}

/// The status of one shard, which its thread writes and the node reads.
pub(crate) struct Reporter {
    status: Mutex<ShardStatus>,
    /// It has stopped, and is not publishing any more either.
    has_ended: AtomicBool,
    is_directory_broken: AtomicBool,
    /// Told when the role changes or the shard stops.
    node: Arc<Notify>,
    lag: Gauge,
    is_primary: Gauge,
    is_standby: Gauge,
    is_stopped: Gauge,
    messages: Counter,
    rejects: Counter,
}

impl Reporter {
    pub fn new(consumer: &str, partition: u32, node: Arc<Notify>) -> Self {
        let labels = || {
            vec![
                Label::new("consumer", consumer.to_owned()),
                Label::new("partition", partition.to_string()),
            ]
        };
        Self {
            status: Mutex::new(ShardStatus {
                partition,
                ..ShardStatus::default()
            }),
            has_ended: AtomicBool::new(false),
            is_directory_broken: AtomicBool::new(false),
            node,
            lag: gauge!("pagewake_shard_lag_messages", labels()),
            is_primary: gauge!("pagewake_shard_primary", labels()),
            is_standby: gauge!("pagewake_shard_standby", labels()),
            is_stopped: gauge!("pagewake_shard_stopped", labels()),
            messages: counter!("pagewake_shard_messages_total", labels()),
            rejects: counter!("pagewake_shard_rejects_total", labels()),
        }
    }

    pub fn get(&self) -> ShardStatus {
        self.status.lock().clone()
    }

    pub fn set_owner(&self, owner: Option<&str>) {
        let mut status = self.status.lock();
        if status.owner.as_deref() != owner {
            status.owner = owner.map(String::from);
        }
    }

    pub fn set_role(&self, role: Role) {
        let mut status = self.status.lock();
        if status.role == role && !status.is_stopped {
            return;
        }
        *status = ShardStatus {
            partition: status.partition,
            role,
            owner: status.owner.take(),
            ..ShardStatus::default()
        };
        self.has_ended.store(false, SeqCst);
        self.is_primary.set(u8::from(role == Role::Primary));
        self.is_standby.set(u8::from(role == Role::Standby));
        self.is_stopped.set(0);
        self.lag.set(0);
        self.node.notify_one();
    }

    /// The cause of a stop is never replaced by a passing failure.
    pub fn set_error(&self, error: Option<Error>) {
        let mut status = self.status.lock();
        if !status.is_stopped {
            status.error = error;
        }
    }

    /// The shard reads no more, though it may have outputs left to publish.
    pub fn stop(&self, error: Option<Error>) {
        if let Some(error) = error.as_ref().filter(|_| !self.get().is_stopped) {
            tracing::error!("{error}");
        }
        self.is_stopped.set(u8::from(error.is_some()));
        let mut status = self.status.lock();
        (status.is_stopped, status.error) = (true, error);
    }

    pub fn end(&self, error: Option<Error>) {
        self.stop(error);
        self.has_ended.store(true, SeqCst);
        self.node.notify_one();
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn set_directory_broken(&self, is_broken: bool) {
        if self.is_directory_broken.swap(is_broken, SeqCst) != is_broken {
            self.node.notify_one();
        }
    }

    pub fn is_directory_broken(&self) -> bool {
        self.is_directory_broken.load(SeqCst)
    }

    /// The log has acknowledged a commit.
    pub fn committed(&self, checkpoint: &Checkpoint, messages: u64, rejects: u64) {
        self.messages.increment(messages);
        self.rejects.increment(rejects);
        self.lag.set(checkpoint.lag as f64);
        let mut status = self.status.lock();
        (status.next_offset, status.lag) = (checkpoint.next, Some(checkpoint.lag));
    }
}
