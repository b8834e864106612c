//! Makes a snapshot from a reader's replay, without a record in the log.

use crate::error::Result;
use crate::pages::version::Version;
use crate::recovery::follower::Follower;
use crate::snapshot::manifest;
use crate::snapshot::packing::Plan;
use crate::snapshot::repository::SnapshotRepository;

/// Puts a reader's state, which must be at the end of a slot, in the repository. It shares no file
/// with another snapshot. Returns its name.
pub(super) fn ship_snapshot(follower: Follower, repository: &SnapshotRepository) -> Result<String> {
    follower.flush()?;
    let flushed = Version::new((follower.page_store).inspect(|version| version.on_disk.clone())?);
    let bookmark = flushed.on_disk.bookmark();
    let state = flushed.state(bookmark);
    let mut manifest =
        Plan::whole(&flushed).write(&follower.context, repository, &flushed, state)?;
    if flushed.handoff.is_branch {
        manifest.parents = repository
            .dependence()
            .map_or(Vec::new(), |found| found.parents);
    }
    repository.put_manifest(&manifest)?;
    Ok(manifest::name(&bookmark))
}
