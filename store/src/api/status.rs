//! What a store says about itself.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};
use pagewake_proto::PinningBranch;
use pagewake_recoverylog::{Bookmark, Position};
use pagewake_vfs::Committed;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::context::StoreContext;
use crate::error::Result;
use crate::pages::partial::unfetched_bytes;
use crate::pages::version::Version;
use crate::snapshot::retention::{Retention, bookmarks, horizon};

/// How a store is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display, Serialize, Deserialize)]
#[display("{}", format!("{self:?}").to_lowercase())]
#[non_exhaustive]
pub enum Role {
    /// For writes.
    Primary,
    /// Following the log, and able to take over.
    Standby,
    /// Following the log, only to read.
    Reader,
}

/// Positions and sizes of a store.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The role of the node that gives this status.
    pub role: Role,
    /// The identity that the log's first record gave the store.
    pub store: String,
    /// The log's URL, without secrets.
    pub log: String,
    /// Whether the log and the snapshots are encrypted.
    pub encrypted: bool,
    /// The last acknowledged record that this node knows of.
    pub position: Position,
    /// When that record was written, by its writer's clock.
    pub time: SystemTime,
    /// The oldest position that can be restored.
    pub horizon: Position,
    /// How long history is kept, beyond the last two snapshots.
    pub retain: Duration,
    /// Unless a retention was set: less is kept if log and snapshots would take up more than this.
    pub retain_budget_bytes: Option<u64>,
    /// The process that last opened the store for writes, unless it has closed it. It may have
    /// died.
    pub primary: Option<String>,
    /// Whether that process's SQLite was built with batch-atomic writes.
    pub batch_atomic: bool,
    /// Each database's name and size in bytes.
    pub databases: Vec<(String, u64)>,
    /// The position and time of each kept snapshot, oldest first.
    pub snapshots: Vec<(Position, SystemTime)>,
    /// What the log takes up.
    pub log_bytes: u64,
    /// What the snapshots take up, without what a branch reads from its parent.
    pub snapshot_bytes: u64,
    /// At most this much of the data is not on this node yet, and is read from a snapshot.
    pub unfetched_bytes: u64,
    /// The branches that were made of this store, and are neither detached nor dropped.
    pub branches: Vec<Branch>,
    /// For a branch: the URLs of the snapshots that it still depends on.
    pub depends_on: Vec<String>,
}

/// A branch, as its parent knows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Branch {
    /// Tells it from others of the same name.
    pub id: String,
    /// The name of its directory.
    pub name: String,
    /// Its log's URL, without secrets.
    pub log: String,
}

/// Running totals of one primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Commit points that SQLite has reached.
    pub commits: u64,
    /// Commits that SQLite wrote as one atomic batch, without a journal.
    pub batches: u64,
    /// How often SQLite opened a rollback journal.
    pub journals_opened: u64,
    /// Bytes appended to the log.
    pub log_bytes: u64,
    /// Bytes now queued for the log.
    pub unacknowledged_bytes: u64,
}

impl Status {
    pub(crate) fn gather(
        context: &StoreContext,
        version: Arc<Version>,
        tip: Bookmark,
        role: Role,
    ) -> Result<Self> {
        let size = |name: &str| Ok((name.into(), Committed::new(version.clone(), name)?.size()));
        let repository = context.repository()?;
        let catalog = repository.apply_marker(&version.catalog, repository.marker()?.as_deref())?;
        let retention = Retention::of(version.handoff.retain_seconds);
        let snapshots = bookmarks(&catalog).map(|end| (end.chain.position, end.chain.clock()));
        let branch = |(id, PinningBranch { name, log })| Branch { id, name, log };
        let parents = match version.handoff.is_branch {
            true => repository.dependence()?.needed_parents(),
            false => Vec::new(),
        };
        Ok(Self {
            role,
            store: tip.store.to_string(),
            log: context.log_url.clone(),
            encrypted: context.log.keyring().is_some(),
            position: tip.chain.position,
            time: tip.chain.clock(),
            horizon: horizon(&catalog).map_or(Position::new(1), |oldest| oldest.chain.position),
            retain: retention.period(),
            retain_budget_bytes: retention
                .budget_bytes(&context.config.tuning, version.total_bytes()),
            primary: (!tip.chain.closed && !tip.is_start()).then(|| version.handoff.node.clone()),
            batch_atomic: version.handoff.batch_atomic,
            databases: version.databases().map(size).collect::<Result<_>>()?,
            snapshots: snapshots.collect(),
            log_bytes: context.log.stored_bytes()?,
            snapshot_bytes: repository.stored_bytes()?,
            unfetched_bytes: unfetched_bytes(&version.on_disk.flushed),
            branches: repository.branches()?.into_iter().map(branch).collect(),
            depends_on: parents.into_iter().map(|place| place.url).collect(),
        })
    }
}

/// What `status --json` and the extension's PRAGMA print.
pub fn as_json(status: &Status) -> Value {
    let time = |time| DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true);
    let database = |(name, bytes): &(String, u64)| json!({ "name": name, "bytes": bytes });
    let snapshot =
        |&(at, taken): &(Position, _)| json!({ "position": at.get(), "time": time(taken) });
    let branch = |Branch { id, name, log }: &Branch| json!({ "id": id, "name": name, "log": log });
    json!({
        "store": status.store,
        "log": status.log,
        "encrypted": status.encrypted,
        "role": status.role.to_string(),
        "primary": status.primary,
        "position": status.position.get(),
        "time": time(status.time),
        "horizon": status.horizon.get(),
        "retain_seconds": status.retain.as_secs(),
        "retain_budget_bytes": status.retain_budget_bytes,
        "batch_atomic": status.batch_atomic,
        "databases": Value::from_iter(status.databases.iter().map(database)),
        "snapshots": Value::from_iter(status.snapshots.iter().map(snapshot)),
        "log_bytes": status.log_bytes,
        "snapshot_bytes": status.snapshot_bytes,
        "unfetched_bytes": status.unfetched_bytes,
        "branches": Value::from_iter(status.branches.iter().map(branch)),
        "depends_on": status.depends_on,
    })
}
