//! The stores that this process has reached. Their sessions outlive the connections that used them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use pagewake_client::protocol::Settings;
use pagewake_client::{Guarded, Link, begin_exit};
use pagewake_vfs::{OpenRequest, Result};

use crate::{options, owner};

static LINKS: Guarded<Option<HashMap<Settings, Arc<Link>>>> = Guarded::new(None);

pub fn find(directory: &Path, request: &OpenRequest<'_>) -> Result<Arc<Link>> {
    let settings = options::parse(directory, request)?;
    Ok(LINKS.with(|links| {
        let entry = links.get_or_insert_default().entry(settings);
        let link =
            entry.or_insert_with_key(|settings| Link::new(settings.clone(), Box::new(start)));
        link.clone()
    }))
}

fn all() -> Vec<Arc<Link>> {
    LINKS.with(|links| links.iter().flat_map(HashMap::values).cloned().collect())
}

fn start(settings: &Settings) -> Result<pagewake_client::Started, pagewake_client::Failure> {
    let is_writer = |settings: &Settings| !settings.read_only && !settings.standby;
    for link in all() {
        link.tidy();
        // An owner that only lingers for this process would keep the log from another directory.
        let theirs = &link.settings;
        let shares_log = theirs.log.is_some() && theirs.log == settings.log;
        let is_in_the_way = shares_log && theirs.directory != settings.directory;
        // Only the map and this loop hold it, so it has no connection.
        let is_idle = Arc::strong_count(&link) == 2 && theirs.linger.is_none();
        if is_in_the_way && is_idle && is_writer(settings) && is_writer(theirs) {
            link.leave();
        }
    }
    owner::start(settings)
}

/// Hands on each store that no other process is using, before this one ends.
pub fn leave_all() {
    begin_exit();
    all().iter().for_each(|link| link.leave());
}
