//! How a consumer is to run.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pagewake::{Builder, Cache};
use pagewake_recoverylog::{Location, runtime};
use tokio::signal::unix::{SignalKind, signal};

use crate::broker::source::Source;
use crate::error::{BoxError, Error, Result};
use crate::message::Message;
use crate::node::Node;
use crate::settings::Settings;
use crate::transaction::Transaction;

const CACHE_BYTES: usize = 192 << 20;
const MAX_NAME_BYTES: usize = 100;
const LEASES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(200)..=Duration::from_secs(3600);

/// Names a consumer and says how it is to run. Every node of a pool gives the same settings, apart
/// from its [`directory`](Self::directory).
#[derive(Clone, derive_more::Debug)]
// The URLs are left out, since they may hold secrets.
#[debug("Consumer({:?})", settings.name)]
#[must_use]
pub struct Consumer {
    source: String,
    partitions: Option<(u32, String)>,
    accepted: Option<String>,
    settings: Settings,
}

impl Consumer {
    /// A consumer of `nats://HOST:PORT/STREAM` or `kafka://HOST:PORT/TOPIC`. The nodes that give
    /// the same `name` share its shards. A name has letters, digits, `-` and `_`.
    pub fn new(name: impl Into<String>, source: impl Into<String>) -> Self {
        let name = name.into();
        Self {
            source: source.into(),
            partitions: None,
            accepted: None,
            settings: Settings {
                directory: name.clone().into(),
                name,
                log: None,
                schema: String::new(),
                rejects: None,
                skip_lost: false,
                once: false,
                lease: Duration::from_secs(2),
                cache: Cache::new(CACHE_BYTES),
                customize: Arc::new(|builder| builder),
            },
        }
    }

    /// Divides a JetStream stream into `count` partitions, numbered from 0. Each has the subjects
    /// that match `filter` with its number in place of `{partition}`, as in `orders.{partition}.>`.
    /// By default the whole stream is one partition. A Kafka topic has its own, and refuses this.
    pub fn partitions(mut self, count: u32, filter: impl Into<String>) -> Self {
        self.partitions = Some((count, filter.into()));
        self
    }

    /// Where this node keeps its copies of the stores. By default it is the consumer's name, in the
    /// working directory. It is only a cache, and each node needs its own.
    pub fn directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.settings.directory = directory.into();
        self
    }

    /// Where the shards' logs are. Shard 3 of `nats://HOST/totals` is `nats://HOST/totals-3`. By
    /// default they are on the source's NATS servers, under the consumer's name. Kafka needs this.
    pub fn log(mut self, url: impl Into<String>) -> Self {
        self.settings.log = Some(url.into());
        self
    }

    /// SQL to run each time that a node takes a shard, such as `CREATE TABLE IF NOT EXISTS …`.
    pub fn schema(mut self, sql: impl Into<String>) -> Self {
        self.settings.schema = sql.into();
        self
    }

    /// Keeps the messages that the function rejects in this table of their shard, and goes on. By
    /// default such a message stops its shard.
    pub fn rejects(mut self, table: impl Into<String>) -> Self {
        self.settings.rejects = Some(table.into());
        self
    }

    /// Goes on from the oldest message if the broker has deleted some that were never read. By
    /// default that stops the shard.
    pub fn skip_lost(mut self, skip: bool) -> Self {
        self.settings.skip_lost = skip;
        self
    }

    /// Goes on with a JetStream stream that has been made again, or has lost its end. `created` is
    /// the stream's time of creation, as the error gives it. Each shard keeps its state, and reads
    /// from the first message that was stored after the last that it saw. Kafka refuses this.
    pub fn accept_stream(mut self, created: impl Into<String>) -> Self {
        self.accepted = Some(created.into());
        self
    }

    /// Ends the node once its shards have caught up and published their outputs.
    pub fn once(mut self, once: bool) -> Self {
        self.settings.once = once;
        self
    }

    /// How long a node may be silent before the others take its shards: 2 s by default, and between
    /// 200 ms and an hour. The safety of commits does not depend on it.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// Changes the settings of each shard's store, such as its retention. By default the stores
    /// share one cache of 192 MiB.
    pub fn stores(mut self, change: impl Fn(Builder) -> Builder + Send + Sync + 'static) -> Self {
        self.settings.customize = Arc::new(change);
        self
    }

    /// Joins the pool, and calls `function` with each message of this node's shards, in order
    /// within a shard. It returns once the broker has been reached.
    ///
    /// The function may see a message again, but its changes and outputs count once. An error or a
    /// panic rejects the message.
    pub fn start<F>(mut self, function: F) -> Result<Node>
    where
        F: Fn(&Transaction<'_>, &Message) -> Result<(), BoxError> + Send + Sync + 'static,
    {
        let name = &self.settings.name;
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_allowed) {
            return Err(Error::config(format!(
                "a consumer's name is up to {MAX_NAME_BYTES} letters, digits, - and _"
            )));
        }
        if !LEASES.contains(&self.settings.lease) {
            return Err(Error::config(
                "the lease must be between 200 ms and an hour",
            ));
        }
        let source = Source::parse(&self.source, self.partitions)?.accept(self.accepted)?;
        let log = self.settings.log.take().or_else(|| source.log_beside(name));
        let log = log.ok_or_else(|| {
            Error::config("Kafka cannot hold the shards' logs: give the consumer a log's URL")
        })?;
        Location::parse(&log)?;
        self.settings.log = Some(log);
        Node::start(self.settings, &source, Box::new(function))
    }

    /// As [`start`](Self::start), and then [waits](Node::wait). The first SIGINT or SIGTERM
    /// [stops](Node::stop) the node, which hands its shards over. A second ends the process.
    ///
    /// Unless the program has set a `tracing` subscriber, this sets one that writes warnings and
    /// errors to stderr.
    pub fn run<F>(self, function: F) -> Result<()>
    where
        F: Fn(&Transaction<'_>, &Message) -> Result<(), BoxError> + Send + Sync + 'static,
    {
        let printer = tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_ansi(false);
        let printer = printer.with_max_level(tracing::Level::WARN).finish();
        let _ = tracing::subscriber::set_global_default(printer);
        let node = self.start(function)?;
        let is_stopping = Arc::new(AtomicBool::new(false));
        let _inside = runtime::handle().enter();
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let (mut signals, stop) = (signal(kind).map_err(Error::config)?, node.stopper());
            let is_stopping = is_stopping.clone();
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    if is_stopping.swap(true, Ordering::Relaxed) {
                        // No exit handler runs, since one could wait for a store.
                        signal_hook::low_level::exit(128 + kind.as_raw_value());
                    }
                    stop.notify_one();
                }
            });
        }
        node.wait()
    }
}
