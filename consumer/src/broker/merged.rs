//! All the partitions of a stream in one queue, for a job's pipe, which has one sink for them all.

#![allow(missing_docs, reason = "only `internals` exports these")]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pagewake_recoverylog::runtime;
use tokio::sync::mpsc;

use super::interface::{Batch, Broker, Start};
use super::source::Source;
use crate::checkpoint::Checkpoint;
use crate::error::Result;

pub struct Merged {
    broker: Arc<dyn Broker>,
    saved: BTreeMap<u32, Checkpoint>,
    skip_lost: bool,
    sender: mpsc::Sender<Result<Batch>>,
    batches: mpsc::Receiver<Result<Batch>>,
    /// For each partition that is being read.
    is_caught_up: Vec<bool>,
}

impl Merged {
    pub fn open(
        source: &Source,
        saved: BTreeMap<u32, Checkpoint>,
        skip_lost: bool,
    ) -> Result<Self> {
        let (sender, batches) = mpsc::channel(2);
        Ok(Self {
            broker: source.connect()?,
            saved,
            skip_lost,
            sender,
            batches,
            is_caught_up: Vec::new(),
        })
    }

    /// The next batch, unless none comes within `wait`. It must not be called on an async runtime.
    pub fn next(&mut self, wait: Duration) -> Result<Option<Batch>> {
        // A saved partition that the topic lacks is read too, so that its reader reports the loss.
        let saved = self.saved.keys().next_back().map_or(0, |last| last + 1);
        for partition in self.is_caught_up.len() as u32..self.broker.partitions().max(saved) {
            let start = Start {
                partition,
                from: self.saved.remove(&partition).unwrap_or_default(),
                skip_lost: self.skip_lost,
            };
            self.broker.clone().read(start, self.sender.clone());
            self.is_caught_up.push(false);
        }
        let next = async { tokio::time::timeout(wait, self.batches.recv()).await };
        let batch = runtime::handle()
            .block_on(next)
            .ok()
            .flatten()
            .transpose()?;
        if let Some(batch) = &batch {
            self.is_caught_up[batch.partition as usize] |= batch.is_caught_up;
        }
        Ok(batch)
    }

    /// Whether `next` has given all that the stream held when reading began.
    pub fn is_caught_up(&self) -> bool {
        !self.is_caught_up.is_empty() && !self.is_caught_up.contains(&false)
    }
}
