//! Counts snapshots, trims and sweeps by their effect on the servers. It looks only now and then,
//! and not during an outage, so it misses some.

use std::collections::BTreeSet;
use std::sync::Weak;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use futures::TryStreamExt;
use pagewake_recoverylog::runtime::block_on;
use pagewake_recoverylog::{Backend, Location};

use super::journal::Journal;

const INTERVAL: Duration = Duration::from_millis(1500);

struct Stored {
    log_bytes: u64,
    files: BTreeSet<String>,
}

/// Watches the log at `url` for as long as the journal exists.
pub fn observe(url: &str, journal: Weak<Journal>) -> Result<()> {
    let log = Location::parse(url)?.open_log()?;
    let mut before = look(&*log)?;
    thread::spawn(move || {
        while journal.strong_count() > 0 {
            thread::sleep(INTERVAL);
            if let (Ok(now), Some(journal)) = (look(&*log), journal.upgrade()) {
                let mut facts = journal.facts();
                let added = now.files.difference(&before.files);
                facts.snapshots += added.filter(|name| name.contains("manifests/")).count();
                facts.trims += usize::from(now.log_bytes < before.log_bytes);
                let mut removed = before.files.difference(&now.files);
                facts.sweeps += usize::from(removed.any(|name| !name.contains("pins/")));
                before = now;
            }
        }
    });
    Ok(())
}

fn look(log: &dyn Backend) -> Result<Stored> {
    let listing = log.snapshot_place()?.objects.list(None);
    let names = listing.map_ok(|object| object.location.to_string());
    Ok(Stored {
        files: block_on(names.try_collect())?,
        log_bytes: log.stored_bytes()?,
    })
}
