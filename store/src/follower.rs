//! Recovery: start from the page directory, a snapshot or nothing, and replay the log from there.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pagewake_proto::Record;
use pagewake_recoverylog::planted::{self, Fault};
use pagewake_recoverylog::{Bookmark, LogError, Played, Player};
use pagewake_vfs::names::{self, Role};

use crate::builder::Progress;
use crate::directory::remove_tree;
use crate::pages::{Disk, Durability, Image, PageDirectory, Replica};
use crate::site::Site;
use crate::snapshots::Shelf;
use crate::{Error, ErrorKind, Result};

/// How often recovery starts again because a primary's trimming overtook it.
const MOST_RESTARTS: usize = 20;

/// What a replay starts from.
#[derive(Clone, Debug, PartialEq)]
pub enum Base {
    Pages(PathBuf),
    Snapshot(String),
    Nothing,
}

/// A replica, and the player that feeds it.
pub struct Follower {
    pub site: Arc<Site>,
    pub replica: Arc<Replica>,
    player: Player,
    /// Read from the player, and not yet wanted.
    held_back: Option<Played>,
    /// Where the replica stands, if that is the end of a slot.
    bookmark: Option<Bookmark>,
    replayed_bytes: u64,
}

impl Follower {
    /// Recovers up to the head of the log.
    pub fn recover(site: Arc<Site>) -> Result<Self> {
        let follower = Self::recover_from(&site, &|_| true, |manifests| {
            let mut bases: Vec<_> = manifests.iter().cloned().map(Base::Snapshot).collect();
            bases.push(Base::Nothing);
            if let Some(pages) = site.lock().and(site.directory.pages()) {
                bases.insert(0, Base::Pages(pages));
            }
            Ok(bases)
        })?;
        if site.lock().is_some() {
            (site.remember(&follower.tip())).inspect_err(|_| follower.replica.shut_down())?;
        }
        Ok(follower)
    }

    /// Replays the records that are `wanted` onto the first base that proves sound. `bases` picks
    /// those from the manifests on the shelf, which come newest first.
    pub fn recover_from(
        site: &Arc<Site>,
        wanted: &dyn Fn(&Record) -> bool,
        bases: impl Fn(&[String]) -> Result<Vec<Base>>,
    ) -> Result<Self> {
        let mut restarts = 0;
        let outcome = loop {
            let shelf = site.shelf()?;
            let manifests = shelf.manifests()?;
            match Self::try_each(site, &shelf, &manifests, bases(&manifests)?, wanted) {
                Err(error) if error.kind() == ErrorKind::Damaged && restarts < MOST_RESTARTS => {
                    if site.shelf()?.manifests()? == manifests {
                        break Err(error);
                    }
                    restarts += 1;
                }
                outcome => break outcome,
            }
        };
        (site.settings.progress)(Progress::Finished);
        outcome
    }

    fn try_each(
        site: &Arc<Site>,
        shelf: &Shelf,
        manifests: &[String],
        bases: Vec<Base>,
        wanted: &dyn Fn(&Record) -> bool,
    ) -> Result<Self> {
        let (mut faults, mut gap): (Vec<Error>, _) = (Vec::new(), None);
        for base in bases {
            let (mut disk, path) = match open_base(site, shelf, &base) {
                Ok(opened) => opened,
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    faults.push(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
            let is_own = matches!(base, Base::Pages(_));
            if planted::is(Fault::SnapshotWithoutJournal) && !is_own {
                (disk.cut.files).retain(|file| names::role(&file.name).0 != Role::Journal);
            }
            // With a long retention the log may still reach it, but its tail has no bound.
            let position = disk.bookmark().chain.position;
            if is_own
                && manifests
                    .get(2)
                    .is_some_and(|third| position < Shelf::position_of(third))
            {
                continue;
            }
            let mut follower = Self::new(site.clone(), disk);
            let Err(error) = follower.replay_with_progress(wanted) else {
                if site.lock().is_some() {
                    site.directory.remove_pages_except(&path);
                }
                // What a primary deleted meanwhile was not damaged.
                if !faults.is_empty() && shelf.manifests()? == manifests {
                    faults
                        .iter()
                        .for_each(|fault| tracing::warn!("recovered another way, because {fault}"));
                }
                return Ok(follower);
            };
            follower.replica.shut_down();
            if !is_own {
                remove_tree(&path);
            }
            match error.log() {
                Some(LogError::Trimmed { wanted }) if matches!(base, Base::Snapshot(_)) => {
                    gap.get_or_insert((*wanted, position));
                }
                Some(LogError::Trimmed { .. }) => {}
                // An older base would open, without commits that this one proves were made.
                Some(LogError::Diverged { position }) => {
                    return Err(ahead_of_log(site, &base, *position));
                }
                _ if error.kind() == ErrorKind::Damaged => faults.push(error),
                _ => return Err(error),
            }
        }
        // A fault in the log is what every base ran into, so it is the one to name.
        let in_log = faults.iter().position(|fault| fault.log().is_some());
        Err(faults
            .into_iter()
            .nth(in_log.unwrap_or(0))
            .unwrap_or_else(|| match gap {
                Some((slot, position)) => Error::damaged(format_args!(
                    "the log {} lacks slot {slot}, which the snapshot at position {position} needs",
                    site.log_url
                )),
                None => site.nothing_to_start_from(),
            }))
    }

    fn new(site: Arc<Site>, disk: Disk) -> Self {
        let (bookmark, settings) = (disk.bookmark(), &site.settings);
        Self {
            replica: Replica::new(
                Image::new(disk),
                settings.tuning.dirty_bytes,
                settings.environment.clone(),
            ),
            player: Player::new(site.log.clone(), bookmark),
            held_back: None,
            bookmark: Some(bookmark),
            replayed_bytes: 0,
            site,
        }
    }

    /// Where the player stands.
    pub fn tip(&self) -> Bookmark {
        self.player.tip()
    }

    /// Replays records until the head as it is now, or until one is not `wanted`.
    pub fn replay_with_progress(&mut self, wanted: &dyn Fn(&Record) -> bool) -> Result<()> {
        self.player.renew_backlog();
        while self.step(Player::play_backlog, wanted)? {
            if self.bookmark.is_some() {
                let done_bytes = self.replayed_bytes;
                (self.site.settings.progress)(Progress::Replaying { done_bytes });
            }
        }
        Ok(())
    }

    /// Replays the next record, waiting up to `wait` for it. If trimming has passed this follower,
    /// it starts again from a snapshot, with a new replica. Returns whether it moved.
    pub fn follow(&mut self, wait: Duration) -> Result<bool> {
        let moved = self.step(|player| player.play(wait), &|_| true);
        self.outrun_trimming(moved)
    }

    /// As [`Self::follow`], for all that the log holds now.
    pub fn catch_up(&mut self) -> Result<()> {
        let mut replay = || {
            self.player.renew_backlog();
            while self.step(Player::play_backlog, &|_| true)? {}
            Ok(true)
        };
        let moved = replay();
        self.outrun_trimming(moved).map(drop)
    }

    fn outrun_trimming(&mut self, moved: Result<bool>) -> Result<bool> {
        match moved {
            Err(error) if error.is_trimmed() => {
                tracing::info!(
                    "trimming has passed this standby, which starts again from a snapshot"
                );
                let snapshots = |manifests: &[String]| {
                    Ok(manifests.iter().cloned().map(Base::Snapshot).collect())
                };
                *self = Self::recover_from(&self.site, &|_| true, snapshots)?;
                Ok(true)
            }
            moved => moved,
        }
    }

    fn step(
        &mut self,
        play: impl FnOnce(&mut Player) -> Result<Option<Played>, LogError>,
        wanted: &dyn Fn(&Record) -> bool,
    ) -> Result<bool> {
        let next = self
            .held_back
            .take()
            .map_or_else(|| play(&mut self.player), |played| Ok(Some(played)));
        let Some(played) = next? else {
            return Ok(false);
        };
        if !wanted(&played.record) {
            self.held_back = Some(played);
            return Ok(false);
        }
        self.replica.replay(&played.record)?;
        self.replayed_bytes += played.stored_bytes as u64;
        self.bookmark = played.bookmark;
        if let Some(bookmark) = self.bookmark {
            self.replica.make_room(true, || in_log(bookmark))?;
        }
        Ok(true)
    }

    /// Brings the page directory up to date, so that the next opening replays less.
    pub fn flush(&self) -> Result<()> {
        self.bookmark
            .map_or(Ok(()), |bookmark| self.replica.flush(|| in_log(bookmark)))
    }
}

fn in_log(bookmark: Bookmark) -> Durability {
    Box::new(move || Ok(bookmark))
}

/// Opens a base as a page directory: the store's own if the site holds its lock, or else a scratch one.
pub fn open_base(site: &Site, shelf: &Shelf, base: &Base) -> Result<(Disk, PathBuf)> {
    let fill = |path: &PathBuf, sync| match base {
        Base::Snapshot(name) => {
            shelf.fetch(&shelf.manifest(name)?, path, sync, &site.settings.progress)
        }
        _ => Ok(()),
    };
    let Some(lock) = site.lock() else {
        let scratch = site.directory.scratch()?;
        let path = scratch.path().join("pages");
        fill(&path, false)?;
        return Ok((
            PageDirectory::open(&path, site.cache.clone(), Arc::new(scratch))?,
            path,
        ));
    };
    if let Base::Pages(path) = base {
        return Ok((
            PageDirectory::open(path, site.cache.clone(), lock)?,
            path.clone(),
        ));
    }
    let unfinished = site.directory.unfinished_pages()?;
    fill(&unfinished, true).inspect_err(|_| remove_tree(&unfinished))?;
    let path = site.directory.adopt_pages()?;
    let disk =
        PageDirectory::open(&path, site.cache.clone(), lock).inspect_err(|_| remove_tree(&path))?;
    Ok((disk, path))
}

fn ahead_of_log(site: &Site, base: &Base, position: pagewake_recoverylog::Position) -> Error {
    let (what, obstacle) = match base {
        Base::Snapshot(name) => ("a snapshot", format!("the snapshots' manifests/{name}")),
        _ => (
            "the page directory",
            format!("{}/pages", site.settings.directory.display()),
        ),
    };
    Error::damaged(format_args!(
        "{what} is at position {position}, which the log {} does not hold: the log has lost \
         records, or is an older copy. To go on from the log as it is, move {obstacle} away",
        site.log_url
    ))
}
