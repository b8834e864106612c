//! Replays the log onto the first base that proves sound, and follows the log from there.

use std::sync::Arc;
use std::time::Duration;

use pagewake_proto::record::Body;
use pagewake_recoverylog::{Bookmark, LogError, Played, Player, Position, encrypted};

use super::base::{Base, Opened, open_base};
use super::in_place::is_small;
use super::lost_records;
use super::sources::{Copy, Sources};
use crate::config::Progress;
use crate::context::{LastHandoff, StoreContext};
use crate::directory::remove_tree;
use crate::error::{Error, Result};
use crate::pages::page_store::{Durability, PageStore};
use crate::pages::partial::BlockSource;
use crate::pages::rocks_snapshot::RocksSnapshot;
use crate::pages::version::Version;
use crate::snapshot::manifest;
use crate::snapshot::repository::SnapshotRepository;

/// How often recovery starts again because a primary's trimming overtook it.
const MAX_RESTARTS: usize = 20;
/// Most readers answer one query and end, so theirs is no directory worth filling at once.
const READER_FILL_DELAY: Duration = Duration::from_secs(2);
/// As the last position to replay: all that the log holds.
pub const HEAD: Position = Position::new(u64::MAX);

/// A page store, and the player that feeds it.
pub struct Follower {
    pub context: Arc<StoreContext>,
    pub page_store: Arc<PageStore>,
    player: Player,
    /// The position of the page store's last record.
    position: Position,
    /// Where the page store stands, if that is the end of a slot.
    bookmark: Option<Bookmark>,
    replayed_bytes: u64,
    /// A record whose old blocks could not be fetched, to be tried again.
    unapplied: Option<Played>,
    /// A catalog has been applied since the last flush.
    has_new_catalog: bool,
}

impl Follower {
    /// Recovers up to the head of the log.
    pub fn recover(context: Arc<StoreContext>) -> Result<Self> {
        lost_records::check_acknowledged(&context)?;
        let follower = Self::recover_from(&context, HEAD, |manifests| {
            let mut bases: Vec<_> = manifests.iter().cloned().map(Base::Snapshot).collect();
            bases.push(Base::Nothing);
            // A reader has to copy the page directory, and does so only if nothing else will do.
            let rank = context.lock().map_or(bases.len(), |_| 0);
            bases.splice(rank..rank, context.directory.pages().map(Base::Pages));
            Ok(bases)
        })?;
        if context.lock().is_some() {
            (context.bind(&follower.tip())).inspect_err(|_| follower.page_store.shut_down())?;
        }
        follower.fill_in_background();
        Ok(follower)
    }

    /// A page directory that has been replaced may hold the only sound copy of a page. So the oldest,
    /// which was whole, stays for `salvage` until its successor is whole too.
    fn fill_in_background(&self) {
        let (directory, mut replaced) = (&self.context.directory, Vec::new());
        let delay = (self.context.lock()).map_or(READER_FILL_DELAY, |_| Duration::ZERO);
        if self.context.lock().is_some() {
            directory.remove_unfinished_pages();
            replaced = directory.replaced_pages();
        }
        replaced.iter().skip(1).for_each(|path| remove_tree(path));
        let when_whole = move || replaced.iter().for_each(|path| remove_tree(path));
        (self.page_store).fill_in_background(delay, Box::new(when_whole));
    }

    /// Replays the records up to `last` onto the first base that proves sound. `bases` picks
    /// those from the manifests in the repository, which come newest first.
    pub fn recover_from(
        context: &Arc<StoreContext>,
        last: Position,
        bases: impl Fn(&[String]) -> Result<Vec<Base>>,
    ) -> Result<Self> {
        let mut restarts = 0;
        let outcome = loop {
            let repository = context.repository()?;
            let manifests = repository.manifests()?;
            match Self::try_each(context, &repository, &manifests, bases(&manifests)?, last) {
                Err(error) if error.is_damage() && restarts < MAX_RESTARTS => {
                    if context.repository()?.manifests()? == manifests {
                        break Err(error);
                    }
                    restarts += 1;
                }
                outcome => break outcome,
            }
        };
        (context.config.progress)(Progress::Finished);
        outcome
    }

    fn try_each(
        context: &Arc<StoreContext>,
        repository: &SnapshotRepository,
        manifests: &[String],
        bases: Vec<Base>,
        last: Position,
    ) -> Result<Self> {
        let (mut faults, mut gap): (Vec<Error>, _) = (Vec::new(), None);
        for base in bases {
            let opened = match open_base(context, repository, &base, last) {
                Ok(opened) => opened,
                Err(error) if error.is_damage() => {
                    faults.push(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
            let is_own = matches!(base, Base::Pages(_));

            // A page directory older than the third snapshot is skipped. The log may still reach
            // it, but the replay could take any time. So could that of a partial one, which has to
            // fetch what it patches, and gives way to any later snapshot.
            let (position, path) = (
                opened.on_disk.bookmark().chain.position,
                opened.path.clone(),
            );
            let rival = manifests.get(if opened.on_disk.is_partial() { 0 } else { 2 });
            let is_stale = rival.is_some_and(|name| position < manifest::position_of(name));
            if position > last || is_own && context.lock().is_some() && is_stale {
                continue;
            }
            let is_at_head = opened.player.is_some();
            let is_small = is_small(&opened.on_disk.flushed, &context.config.tuning);
            let mut follower = Self::new(context.clone(), &base, opened);
            let replayed = match is_at_head {
                true => Ok(()),
                false if is_small => {
                    (follower.fill()).and_then(|()| follower.replay_with_progress(last))
                }
                false => follower.replay_with_progress(last),
            };
            let Err(error) = replayed else {
                // What a primary deleted meanwhile was not damaged.
                if !faults.is_empty() && repository.manifests()? == manifests {
                    for fault in &faults {
                        tracing::warn!("recovered another way, because {fault}");
                    }
                }
                return Ok(follower);
            };
            follower.page_store.shut_down();
            if !is_own {
                remove_tree(&path);
            }
            match error.log() {
                Some(LogError::Trimmed { wanted }) if matches!(base, Base::Snapshot(_)) => {
                    gap.get_or_insert((*wanted, position));
                }
                Some(LogError::Trimmed { .. }) => {}
                // Do not fall back to an older base: it would open without commits that this one
                // proves were made.
                Some(LogError::Diverged { position }) => {
                    return Err(lost_records::base_is_ahead(context, &base, *position));
                }
                _ if error.is_damage() => faults.push(error),
                _ => return Err(error),
            }
        }
        // Prefer a fault in the log, since it is what stopped every base.
        let in_log = faults.iter().position(|fault| fault.log().is_some());
        let fault = faults.into_iter().nth(in_log.unwrap_or(0));
        Err(fault.unwrap_or_else(|| match gap {
            Some((slot, position)) => Error::damaged(format!(
                "the log {} lacks slot {slot}, which the snapshot at position {position} needs",
                context.log_url
            )),
            None => context.nothing_to_start_from(),
        }))
    }

    pub fn new(context: Arc<StoreContext>, base: &Base, opened: Opened) -> Self {
        let (bookmark, config) = (opened.on_disk.bookmark(), &context.config);
        let version = Version::new(attach_source(&context, base, opened.on_disk, opened.source));
        if opened.player.is_some() {
            context.note_acknowledged(&bookmark);
        }
        *context.last_handoff.lock() = LastHandoff {
            position: bookmark.chain.epoch,
            retain_seconds: version.handoff.retain_seconds,
        };
        Self {
            page_store: PageStore::new(version, config),
            player: opened.player.unwrap_or_else(|| context.player(bookmark)),
            position: bookmark.chain.position,
            bookmark: Some(bookmark),
            replayed_bytes: 0,
            unapplied: None,
            has_new_catalog: false,
            context,
        }
    }

    /// Fetches all that the page directory lacks.
    pub fn fill(&self) -> Result<()> {
        let total_bytes = self.page_store.unfetched_bytes()?;
        self.page_store.fill(|left| {
            (self.context.config.progress)(Progress::Fetching {
                done_bytes: total_bytes.saturating_sub(left),
                total_bytes,
            })
        })
    }

    /// The position of the last record that has been applied.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Where the player stands.
    pub fn tip(&self) -> Bookmark {
        self.player.tip()
    }

    /// Replays records up to `last`, or to the head as it is now, and reads none after that.
    pub fn replay_with_progress(&mut self, last: Position) -> Result<()> {
        self.player.renew_backlog();
        while self.position < last && self.step(Player::play_backlog)? {
            if self.bookmark.is_some() {
                let done_bytes = self.replayed_bytes;
                (self.context.config.progress)(Progress::Replaying { done_bytes });
            }
        }
        Ok(())
    }

    /// Replays the next record, waiting up to `wait` for it. If trimming has passed this follower,
    /// it starts again from a snapshot, with a new page store. Returns whether it moved.
    pub fn follow(&mut self, wait: Duration) -> Result<bool> {
        let moved = self.step(|player| player.play(wait));
        self.restart_if_trimmed(moved)
    }

    /// As [`Self::follow`], for all that the log holds now.
    pub fn catch_up(&mut self) -> Result<()> {
        let mut replay = || {
            self.player.renew_backlog();
            while self.step(Player::play_backlog)? {}
            Ok(true)
        };
        let moved = replay();
        self.restart_if_trimmed(moved).map(drop)
    }

    /// Whether `error` is of packs that the next record needs, and that a later snapshot replaces.
    /// A sweep can come before this follower's pin, and after it has read that record.
    fn is_swept(&self, error: &Error) -> Result<bool> {
        if !error.is_damage() || self.unapplied.is_none() {
            return Ok(false);
        }
        let names = self.context.repository()?.manifests()?;
        Ok((names.iter()).any(|name| manifest::position_of(name) > self.position))
    }

    fn restart_if_trimmed(&mut self, moved: Result<bool>) -> Result<bool> {
        match moved {
            Err(error) if error.is_trimmed() || self.is_swept(&error)? => {
                tracing::info!(
                    "trimming has passed this standby, which starts again from a snapshot"
                );
                // The log may have been empty when this follower last read it.
                encrypted::unlock(&*self.context.log)?;
                let snapshots = |manifests: &[String]| {
                    Ok(manifests.iter().cloned().map(Base::Snapshot).collect())
                };
                let restarted = Self::recover_from(&self.context, HEAD, snapshots)?;
                // Its background work would keep the directory locked after the store has closed.
                std::mem::replace(self, restarted).page_store.retire();
                self.fill_in_background();
                Ok(true)
            }
            moved => moved,
        }
    }

    fn step(
        &mut self,
        play: impl FnOnce(&mut Player) -> Result<Option<Played>, LogError>,
    ) -> Result<bool> {
        if self.unapplied.is_none() {
            self.unapplied = play(&mut self.player)?;
        }
        // The record stays in place meanwhile, so that not even a panic can make this skip it.
        if let Some(played) = &self.unapplied {
            (self.page_store).fetch_for(&played.record, || self.player.upcoming())?;
        }
        let Some(played) = self.unapplied.take() else {
            return Ok(false);
        };
        if matches!(&played.record.body, Some(Body::Handoff(handoff)) if handoff.is_branch) {
            return Err(self.context.nothing_to_start_from());
        }
        self.page_store.replay(&played.record)?;
        self.position = self.position.next();
        self.replayed_bytes += played.stored_bytes as u64;
        self.bookmark = played.bookmark;
        if let Some(Body::Handoff(handoff)) = &played.record.body {
            let mut last = self.context.last_handoff.lock();
            last.position = self.position;
            last.retain_seconds = handoff.retain_seconds.or(last.retain_seconds);
        }
        self.has_new_catalog |= matches!(played.record.body, Some(Body::Catalog(_)));
        if let Some(bookmark) = self.bookmark {
            self.context.note_acknowledged(&bookmark);
            // Older snapshots may go now, and only one up to the flushed state can replace them.
            if std::mem::take(&mut self.has_new_catalog) && self.page_store.unfetched_bytes()? > 0 {
                self.flush()?;
            }
            self.page_store.make_room(true, || in_log(bookmark))?;
        }
        Ok(true)
    }

    /// Brings the page directory up to date, so that the next opening replays less.
    pub fn flush(&self) -> Result<()> {
        self.bookmark.map_or(Ok(()), |bookmark| {
            self.page_store.flush(|| in_log(bookmark))
        })
    }
}

/// Tells a partial page directory where to fetch from. `first` has the store as `on_disk` does.
pub fn attach_source(
    context: &StoreContext,
    base: &Base,
    on_disk: RocksSnapshot,
    first: Option<Arc<dyn BlockSource>>,
) -> RocksSnapshot {
    if !on_disk.is_partial() {
        return on_disk;
    }
    let position = Position::new(on_disk.flushed.partial_since);
    let source = match first {
        Some(source) if !context.config.replaces_damage => source,
        first => {
            let first = first.map(|source| Copy {
                base: base.clone(),
                position,
                source,
            });
            Arc::new(Sources::new(context, position, first, recover_exactly))
        }
    };
    on_disk.with_source(source, context.config.commit_timeout)
}

fn recover_exactly(context: &Arc<StoreContext>, base: &Base, at: Position) -> Result<Arc<Version>> {
    let follower = Follower::recover_from(context, at, |_| Ok(vec![base.clone()]))?;
    match follower.position == at {
        true => follower.page_store.view(),
        false => Err(LogError::Diverged { position: at }.into()),
    }
}

fn in_log(bookmark: Bookmark) -> Durability {
    Box::new(move || Ok(bookmark))
}
