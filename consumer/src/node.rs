//! One process's part in a pool: it listens to the others, and tells each shard what to do.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use pagewake_recoverylog::{Environment, Machine, runtime};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::broker::source::Source;
use crate::error::{Error, Result};
use crate::pool::assignment::{Duty, Member, assign};
use crate::pool::identity::Identity;
use crate::pool::membership::Membership;
use crate::settings::{Function, Settings};
use crate::shard::context::Context;
use crate::shard::worker;
use crate::status::{Reporter, Role, ShardStatus};

/// How long a node that is leaving keeps a shard whose next owner has not caught up.
const HANDOVER_LIMIT: Duration = Duration::from_secs(20);
/// Shards change their roles in bursts, which are announced together.
const GATHER: Duration = Duration::from_millis(5);

/// A running consumer. Dropping it stops it, and waits until it has handed its shards over.
#[derive(derive_more::Debug)]
#[debug("Node")]
#[must_use = "dropping a node stops it"]
pub struct Node {
    reporters: Arc<Mutex<Vec<Arc<Reporter>>>>,
    stop: Arc<Notify>,
    task: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Node {
    pub(crate) fn start(settings: Settings, source: &Source, function: Function) -> Result<Self> {
        let broker = source.connect()?;
        let channel = broker.join(&settings.name)?;
        let identity = Identity::lock(&settings.directory)?;
        let me = Member {
            id: identity.id,
            instance: Machine.random(),
            name: Machine.node(),
            ..Member::default()
        };
        let mut coordinator = Coordinator {
            membership: Membership::new(me, channel, settings.lease),
            context: Arc::new(Context {
                settings,
                broker,
                function,
                heard_at: Mutex::new(Instant::now()),
            }),
            reporters: Arc::default(),
            changed: Arc::default(),
            shards: Vec::new(),
            _identity: identity,
        };
        coordinator.add_partitions();
        let stop = Arc::<Notify>::default();
        Ok(Self {
            reporters: coordinator.reporters.clone(),
            task: Mutex::new(Some(runtime::handle().spawn(coordinator.run(stop.clone())))),
            stop,
        })
    }

    /// Every shard of the consumer, in order. It does no I/O.
    pub fn status(&self) -> Vec<ShardStatus> {
        let reporters = self.reporters.lock();
        reporters.iter().map(|shard| shard.get()).collect()
    }

    /// Asks the node to leave the pool. It keeps each shard until the next owner has caught up.
    pub fn stop(&self) {
        self.stop.notify_one();
    }

    pub(crate) fn stopper(&self) -> Arc<Notify> {
        self.stop.clone()
    }

    /// Blocks until the node has left the pool: after [`stop`](Self::stop), or because every shard
    /// that it owns has stopped and published its outputs. The first call returns the error of a
    /// shard that had failed.
    pub fn wait(&self) -> Result<()> {
        let mut slot = self.task.lock();
        match slot.take().map(runtime::block_on) {
            Some(Err(failure)) => std::panic::resume_unwind(failure.into_panic()),
            Some(Ok(outcome)) => outcome,
            None => Ok(()),
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.stop();
        // Each failure has been traced already.
        let _ = self.wait();
    }
}

struct Coordinator {
    context: Arc<Context>,
    membership: Membership,
    reporters: Arc<Mutex<Vec<Arc<Reporter>>>>,
    changed: Arc<Notify>,
    shards: Vec<Shard>,
    _identity: Identity,
}

struct Shard {
    reporter: Arc<Reporter>,
    /// A shard gets its thread with its first duty.
    duty: Option<watch::Sender<Duty>>,
    /// Whether this node ranks first for it.
    is_mine: bool,
}

impl Coordinator {
    async fn run(mut self, stop: Arc<Notify>) -> Result<()> {
        let outcome = self.serve(&stop).await;
        for duty in self.shards.iter().flat_map(|shard| &shard.duty) {
            duty.send_replace(Duty::End);
        }
        for duty in self.shards.iter().flat_map(|shard| &shard.duty) {
            duty.closed().await;
        }
        self.membership.say_goodbye().await;
        // Kafka's clients block while they close.
        let _ = tokio::task::spawn_blocking(move || drop(self)).await;
        outcome
    }

    async fn serve(&mut self, stop: &Notify) -> Result<()> {
        tokio::select! {
            joined = self.membership.join() => joined?,
            () = stop.notified() => return Ok(()),
        }
        let mut is_stale = true;
        loop {
            if is_stale | self.add_partitions() {
                self.reassign()?;
                if self.has_ended() {
                    break;
                }
            }
            *self.context.heard_at.lock() = self.membership.heard_at();
            is_stale = tokio::select! {
                has_changed = self.membership.listen() => has_changed?,
                () = self.changed.notified() => {
                    tokio::time::sleep(GATHER).await;
                    true
                }
                () = stop.notified() => break,
            };
        }
        let mut statuses = self.shards.iter().map(|shard| shard.reporter.get());
        let failure = statuses.find_map(|status| status.error.filter(|_| status.is_stopped));
        self.hand_over().await?;
        failure.map_or(Ok(()), Err)
    }

    async fn hand_over(&mut self) -> Result<()> {
        let deadline = Instant::now() + HANDOVER_LIMIT;
        self.membership.update(|me| me.is_leaving = true);
        loop {
            self.reassign()?;
            if self.membership.me().owns.is_empty() {
                return Ok(());
            }
            tokio::select! {
                heard = self.membership.listen() => drop(heard?),
                () = self.changed.notified() => tokio::time::sleep(GATHER).await,
                () = tokio::time::sleep_until(deadline) => return Ok(()),
            }
        }
    }

    /// Kafka topics can grow. Returns whether this one has.
    fn add_partitions(&mut self) -> bool {
        let new = self.shards.len() as u32..self.context.broker.partitions();
        for partition in new.clone() {
            let name = &self.context.settings.name;
            let reporter = Arc::new(Reporter::new(name, partition, self.changed.clone()));
            self.reporters.lock().push(reporter.clone());
            self.shards.push(Shard {
                reporter,
                duty: None,
                is_mine: false,
            });
        }
        !new.is_empty()
    }

    fn reassign(&mut self) -> Result<()> {
        let in_role = |role| -> BTreeSet<u32> {
            let statuses = self.shards.iter().map(|shard| shard.reporter.get());
            let found = statuses.filter(|status| status.role == role);
            found.map(|status| status.partition).collect()
        };
        let roles = (in_role(Role::Primary), in_role(Role::Standby));
        let broken = (0..)
            .zip(&self.shards)
            .filter(|(_, shard)| shard.reporter.is_directory_broken());
        let broken = broken.map(|(partition, _)| partition).collect();
        self.membership
            .update(|me| ((me.owns, me.follows), me.broken) = (roles, broken));
        let (me, peers) = (self.membership.me(), self.membership.peers());
        for (partition, shard) in (0..).zip(&mut self.shards) {
            let assignment = assign(partition, me, &peers);
            shard.is_mine = assignment.is_mine;
            shard.reporter.set_owner(assignment.owner);
            match (&shard.duty, assignment.duty) {
                (Some(duty), new) => {
                    duty.send_if_modified(|old| std::mem::replace(old, new) != new);
                }
                (None, Duty::Rest) => {}
                (None, first) => {
                    let (duty, duties) = watch::channel(first);
                    worker::spawn(self.context.clone(), shard.reporter.clone(), duties).map_err(
                        |cause| Error::unavailable(format!("cannot start a thread: {cause}")),
                    )?;
                    shard.duty = Some(duty);
                }
            }
        }
        Ok(())
    }

    /// A node without shards stays as a spare, unless it was only to catch up.
    fn has_ended(&self) -> bool {
        let mut mine = (0..)
            .zip(&self.shards)
            .filter(|(_, shard)| shard.is_mine)
            .peekable();
        let ranked_as_broken = &self.membership.me().broken;
        (mine.peek().is_some() || self.context.settings.once)
            && mine.all(|(partition, Shard { reporter, .. })| {
                // A shard whose directory has only just broken may be about to move.
                reporter.has_ended()
                    && reporter.is_directory_broken() == ranked_as_broken.contains(&partition)
            })
    }
}
