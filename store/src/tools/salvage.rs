//! A new store from whatever can still be read of a damaged one.

use std::sync::Arc;

use pagewake_recoverylog::file::FileLog;
use pagewake_recoverylog::{Backend, Location, LogError, Position};
use pagewake_vfs::Blocks;

use super::new_store::NewStore;
use crate::config::{Config, Progress};
use crate::context::StoreContext;
use crate::directory::Directory;
use crate::error::{Error, ErrorKind, Result};
use crate::pages::block_set::block_count;
use crate::pages::version::Version;
use crate::recovery::base::{Base, open_base};
use crate::recovery::follower::{Follower, HEAD};
use crate::snapshot::manifest;
use crate::snapshot::repository::SnapshotRepository;

/// What [`Builder::salvage`](crate::Builder::salvage) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Salvaged {
    /// The new store has every commit up to this position of the old one.
    pub position: Position,
    /// A later position that the old store had acknowledged, if its directory knows of one.
    pub acknowledged: Option<Position>,
    /// Why the log was not read to its end, for people to read.
    pub obstacle: Option<String>,
}

/// How far one base and the log after it lead.
struct Attempt {
    view: Arc<Version>,
    obstacle: Option<Error>,
    /// The log continued from the base, so no earlier base can get further.
    followed_log: bool,
}

pub fn salvage(mut config: Config, mut new: Config) -> Result<Salvaged> {
    config.check()?;
    config.pins = false;
    let mut directory = Directory::new(&config.directory)?;
    let resolve = |path| Location::directory(path).map(|found| found.to_stored() + "/");
    if resolve(&new.directory)?.starts_with(&resolve(&directory.path)?) {
        return Err(Error::config(
            "the new store must be outside the directory of the old one",
        ));
    }
    new.cache = new.cache.or(config.cache.clone());
    new.key.default_to(&config.key);
    let new = NewStore::prepare(new)?;
    directory.scratch_parent = Some(new.scratch().into());
    let no_log = Arc::new(FileLog::new(new.scratch().join("no-log")));
    let (context, log_fault) = find_parts(config, directory, no_log)?;
    let best = furthest(&context, log_fault.clone());
    (context.config.progress)(Progress::Finished);
    let Attempt { view, obstacle, .. } = best?;
    new.fill(&view, &context.config.progress)?;
    let acknowledged = context.acknowledged().map(|noted| noted.chain.position);
    Ok(Salvaged {
        position: view.position,
        acknowledged: acknowledged.filter(|noted| *noted > view.position),
        obstacle: log_fault.or(obstacle).map(|fault| fault.to_string()),
    })
}

/// The store's parts. If its log is out of reach or is another store's, the context has `no_log`,
/// and the reason is returned with it.
fn find_parts(
    config: Config,
    directory: Directory,
    no_log: Arc<dyn Backend>,
) -> Result<(Arc<StoreContext>, Option<Error>)> {
    let identity = match directory.identity() {
        Err(error) if matches!(error.log(), Some(LogError::NewerFormat { .. })) => {
            return Err(error);
        }
        read => read.unwrap_or_default(),
    };
    let location = StoreContext::locate_log(&config, &directory, identity.as_ref())?;
    config.check_key_against(identity.as_ref())?;
    let with_log =
        |log| StoreContext::new(config.clone(), directory.clone(), location.clone(), log);
    let connect = || {
        let context = with_log(config.open_log(&location)?);
        let ours = identity.and_then(|identity| identity.store);
        let fault = match context.identify_log() {
            Ok(None) => "is empty or missing",
            Ok(Some(found)) if ours.is_some_and(|ours| ours != found.to_string()) => {
                "holds another store"
            }
            Err(error) => match error.log() {
                Some(LogError::Unavailable(_) | LogError::Refused(_) | LogError::Key(_)) => {
                    return Err(error);
                }
                _ => return Ok(context),
            },
            Ok(Some(_)) => return Ok(context),
        };
        Err(Error::config(format!("the log {location} {fault}")))
    };
    Ok(match connect() {
        Ok(context) => (Arc::new(context), None),
        Err(fault) if fault.is_about_key() && !fault.is_damage() => return Err(fault),
        Err(fault) => (Arc::new(with_log(no_log)), Some(fault)),
    })
}

fn furthest(context: &Arc<StoreContext>, mut fault: Option<Error>) -> Result<Attempt> {
    let listed =
        (context.repository()).and_then(|repository| Ok((repository.manifests()?, repository)));
    let (manifests, repository) = listed.unwrap_or_else(|error| {
        tracing::warn!("salvaging without the snapshots: {error}");
        (Vec::new(), SnapshotRepository::empty())
    });
    let pages = context.directory.all_pages().into_iter().map(Base::Pages);
    let snapshots = manifests.into_iter().map(Base::Snapshot);
    let mut best: Option<Attempt> = None;
    for base in pages.chain(snapshots).chain([Base::Nothing]) {
        let reached = (best.as_ref()).map_or(Position::new(0), |best| best.view.position);
        let is_behind = match &base {
            Base::Pages(_) => false,
            Base::Snapshot(name) => manifest::position_of(name) <= reached,
            Base::Nothing => true,
        };
        if is_behind && best.as_ref().is_some_and(|best| best.followed_log) {
            continue;
        }
        let better = replay(context, &repository, &base, HEAD).and_then(|attempt| {
            let is_better = attempt.view.position > reached;
            is_better
                .then(|| read_all(&attempt.view).map(|()| attempt))
                .transpose()
        });
        match better {
            Ok(better) => best = better.or(best),
            // The new store's disk is full. Skipping this base could lose commits, so fail instead.
            Err(error) if error.kind() == ErrorKind::Full => return Err(error),
            Err(error) => {
                tracing::warn!("salvaging another way, because {error}");
                fault = fault.or(Some(error));
            }
        }
    }
    best.ok_or_else(|| {
        Error::config(format!(
            "nothing of {} can be salvaged: no page directory or snapshot is sound, and the log \
             cannot be read from its start{}. If the store still opens, SQL can read the tables that \
             the damage has spared",
            context.config.directory.display(),
            fault.map(|fault| format!(" ({fault})")).unwrap_or_default()
        ))
    })
}

fn replay(
    context: &Arc<StoreContext>,
    repository: &SnapshotRepository,
    base: &Base,
    last: Position,
) -> Result<Attempt> {
    let opened = open_base(context, repository, base, Position::default())?;
    let mut follower = Follower::new(context.clone(), base, opened);
    // A snapshot that cannot be read is not to be taken for an obstacle in the log.
    follower.fill()?;
    let start = follower.position();
    let obstacle = follower.replay_with_progress(last).err();
    match follower.page_store.view() {
        Ok(view) => Ok(Attempt {
            followed_log: obstacle.is_none() || view.position > start,
            view,
            obstacle,
        }),
        // A record that cannot be applied leaves the page store half changed.
        Err(error) if last == HEAD && error.is_damage() => Ok(Attempt {
            obstacle: Some(error),
            followed_log: false,
            ..replay(context, repository, base, follower.position())?
        }),
        Err(error) => Err(error),
    }
}

/// Has RocksDB check every block, so that damage is found before anything goes to the new log.
fn read_all(view: &Version) -> Result<()> {
    for (name, size) in view.sizes() {
        for index in 0..block_count(size) {
            view.block(&name, index)?;
        }
    }
    Ok(())
}
