//! Checks a new client's settings against those with which the store is open.

use std::sync::atomic::{AtomicU64, Ordering};

use pagewake_client::open_file_limit;
use pagewake_client::protocol::Settings;
use pagewake_recoverylog::Location;

use super::node::Node;
use super::registry::Registry;
use crate::api::status::Role;
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::settings;
use crate::snapshot::repository::SnapshotRepository;

const FILES_PER_SESSION: u64 = 2;

/// The sessions of all stores that this process owns.
static SEATS: AtomicU64 = AtomicU64::new(0);

/// One session's share of the process's open files.
pub struct Seat(());

impl Seat {
    pub fn take() -> Result<Self> {
        let files = open_file_limit();
        // The other half is kept for pages, the log and snapshots.
        let seats = files / 2 / FILES_PER_SESSION;
        let (taken, seat) = (SEATS.fetch_add(1, Ordering::SeqCst), Self(()));
        match taken < seats {
            true => Ok(seat),
            false => Err(Error::unavailable(format_args!(
                "the process that owns the store has {seats} connections, which is all that its \
                 limit of {files} open files allows: close some, or raise `ulimit -n`"
            ))),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        SEATS.fetch_sub(1, Ordering::SeqCst);
    }
}

pub fn admit(registry: &Registry, node: &Node, theirs: &Settings) -> Result<()> {
    let context = node.context();
    check_key(context, theirs)?;
    if let Some(name) = conflict(context, theirs)? {
        return Err(Error::config(format!(
            "the store {} is open with another {name}: give every connection the same, \
             or leave it out of the later ones",
            context.directory.path.display()
        )));
    }
    let Node::Following(follower) = node else {
        return Ok(());
    };
    if node.role() == Role::Reader && theirs.at.is_none() {
        return follower.catch_up();
    }
    let is_new_writer = theirs.is_supervised && !theirs.is_returning;
    if theirs.takeover && registry.is_on_demand {
        registry.should_end.store(true, Ordering::SeqCst);
    } else if theirs.takeover || is_new_writer {
        return Err(Error::busy(format!(
            "the store {} is held by a standby, {}: read it with --read-only",
            context.directory.path.display(),
            context.config.environment.node()
        )));
    }
    Ok(())
}

fn check_key(context: &StoreContext, theirs: &Settings) -> Result<()> {
    let mut config = context.config.clone();
    let ours = std::mem::replace(&mut config.key, settings::key(theirs));
    let bytes = |key: Option<Key>| key.map(|key| key.0);
    if bytes(ours.resolve()?) == bytes(config.key.resolve()?) {
        return Ok(());
    }
    // The key may have been changed since the store was opened, so the log decides.
    StoreContext::find_existing(config).map(drop)
}

/// A setting that comes too late to have an effect.
fn conflict(context: &StoreContext, theirs: &Settings) -> Result<Option<&'static str>> {
    let ours = &context.config;
    if let Some(url) = settings::absolute_url(theirs, &theirs.log)? {
        let log = Location::parse_or_recall(&url, Some(&context.log_location.to_stored()))?;
        if log.to_string() != context.log_url {
            return Ok(Some("log"));
        }
    }
    if let Some(url) = settings::absolute_url(theirs, &theirs.snapshots)?
        && ours.snapshots.as_ref() != Some(&url)
        && !SnapshotRepository::is_chosen(context, &url)?
    {
        return Ok(Some("place for snapshots"));
    }
    let lease = ours.lease.unwrap_or_else(|| context.log.default_lease());
    let remembered = context.last_handoff.lock().retain_seconds;
    let seconds = |retain: std::time::Duration| retain.as_secs_f64().ceil() as u64;
    let retain = ours.retain.map(seconds).or(remembered);
    Ok(if theirs.lease.is_some_and(|theirs| theirs != lease) {
        Some("lease")
    } else if theirs.retain.is_some() && theirs.retain.map(seconds) != retain {
        Some("retain")
    } else {
        None
    })
}
