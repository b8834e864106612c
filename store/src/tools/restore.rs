//! A new store from a moment in an old one's history.

use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use chrono::{DateTime, SecondsFormat};
use pagewake_recoverylog::file::{Disk, RealDisk};
use pagewake_recoverylog::{Chain, Player, Position};
use pagewake_vfs::Committed;

use super::export::{pieces, refuse_existing};
use super::history::History;
use crate::directory::make_scratch;
use crate::follower::Follower;
use crate::site::Site;
use crate::{Builder, Error, Result, Store};

/// A moment in a store's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RestorePoint {
    /// With every commit up to and including this position.
    Position(Position),
    /// With every commit made by this time.
    Time(SystemTime),
}

impl From<Position> for RestorePoint {
    fn from(position: Position) -> Self {
        Self::Position(position)
    }
}

impl From<SystemTime> for RestorePoint {
    fn from(time: SystemTime) -> Self {
        Self::Time(time)
    }
}

impl RestorePoint {
    fn includes(self, position: u64, time_micros: u64) -> bool {
        match self {
            Self::Position(last) => position <= last.get(),
            Self::Time(last) => crate::status::time(time_micros) <= last,
        }
    }
}

impl Builder {
    /// Makes an independent store in `directory`, which must not exist, with this one's databases
    /// as they were `at` a position or time. Returns the position that it took. The new store has
    /// its own log, inside its directory. This works beside a live primary.
    pub fn restore(
        self,
        directory: impl AsRef<Path>,
        at: impl Into<RestorePoint>,
    ) -> Result<Position> {
        let target =
            std::path::absolute(&directory).map_err(Error::io("resolve", directory.as_ref()))?;
        refuse_existing(&target)?;
        let site = Arc::new(Site::find_existing(self)?);
        let view = follower_at(&site, at.into())?.replica.view()?;

        // Built aside and renamed, so that half a restore is never taken for a store.
        let parent = target.parent().unwrap_or(&target);
        RealDisk
            .create_directory(parent)
            .map_err(Error::io("create", parent))?;
        let scratch = make_scratch(parent)?;
        let unfinished = scratch.path().join("store");
        let store = Store::builder(&unfinished)
            .cache(site.cache.clone())
            .open()?;
        for name in view.databases() {
            let database = Committed::new(view.clone(), name)?;
            (store.0.stream).load(name, pieces(&database, &site.settings.progress))?;
        }
        store.close()?;
        refuse_existing(&target)?;
        let moved =
            std::fs::rename(&unfinished, &target).and_then(|()| RealDisk.sync_directory(parent));
        moved.map_err(Error::io("create", &target))?;
        Ok(view.position)
    }
}

/// A follower that has replayed up to `at`.
pub(crate) fn follower_at(site: &Arc<Site>, at: RestorePoint) -> Result<Follower> {
    Follower::recover_from(
        site,
        &|record| at.includes(record.position, record.time_micros),
        |_| {
            let history = History::read(site)?;
            refuse_outside(site, &history, at)?;
            let usable = history
                .bases()
                .rev()
                .filter(|(_, end)| at.includes(end.position.get(), end.time_micros));
            Ok(usable.map(|(base, _)| base).collect())
        },
    )
}

fn refuse_outside(site: &Site, history: &History, at: RestorePoint) -> Result<()> {
    let mut oldest = Player::new(site.log.clone(), history.horizon());
    if oldest.tip().is_start() {
        oldest.play_backlog()?;
    }
    let (oldest, head) = (oldest.tip().chain, history.head);
    let (asked, is_future) = match at {
        RestorePoint::Position(position) => {
            (format!("position {position}"), position > head.position)
        }
        RestorePoint::Time(time) => {
            let latest = site
                .settings
                .environment
                .now()
                .max(crate::status::time(head.time_micros));
            (rfc3339(time), time > latest)
        }
    };
    if !is_future && at.includes(oldest.position.get(), oldest.time_micros) {
        return Ok(());
    }
    let describe = |chain: Chain| {
        format!(
            "{} ({})",
            chain.position,
            rfc3339(crate::status::time(chain.time_micros))
        )
    };
    Err(Error::config(format_args!(
        "{asked} is outside the horizon: what can be restored is positions {} to {}",
        describe(oldest),
        describe(head)
    )))
}

fn rfc3339(time: SystemTime) -> String {
    let micros = time
        .duration_since(UNIX_EPOCH)
        .ok()
        .and_then(|since| since.as_micros().try_into().ok());
    let time = micros.and_then(DateTime::from_timestamp_micros);
    time.map_or("that time".into(), |time| {
        time.to_rfc3339_opts(SecondsFormat::Micros, true)
    })
}
