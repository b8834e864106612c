//! What all the shards of a node share.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::broker::interface::Broker;
use crate::settings::{Function, Settings};

pub struct Context {
    pub settings: Settings,
    pub broker: Arc<dyn Broker>,
    pub function: Function,
    /// How recent the node's knowledge of the pool is.
    pub heard_at: Mutex<Instant>,
}

impl Context {
    /// Names a shard for an error or a trace.
    pub fn place(&self, partition: u32) -> String {
        format!("shard {partition} of {}", self.settings.name)
    }
}
