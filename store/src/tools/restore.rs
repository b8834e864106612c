//! A new store from a moment in an old one's history.

use std::str::FromStr;
use std::sync::Arc;
use std::time::SystemTime;

use chrono::DateTime;
use pagewake_recoverylog::{Chain, Position};

use super::new_store::NewStore;
use super::time_search::{position_at, rfc3339};
use crate::config::Config;
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::recovery::base::Base;
use crate::recovery::follower::Follower;
use crate::recovery::history::History;
use crate::snapshot::checking;

/// A moment in a store's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::From)]
#[non_exhaustive]
pub enum RestorePoint {
    /// With every commit up to and including this position.
    Position(Position),
    /// With every commit made by this time. If a writer's clock was wrong, a time may fit several
    /// positions. It is then refused, with the candidates.
    Time(SystemTime),
}

/// Reads a position, or an RFC 3339 time.
impl FromStr for RestorePoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let position = text.parse().map(|number| Position::new(number).into());
        let time = |_| DateTime::parse_from_rfc3339(text).map(|time| Self::Time(time.into()));
        position.or_else(time).map_err(|_| {
            Error::config(
                "give a position such as 1042, or a time with its zone such as 2026-03-01T12:00:00Z",
            )
        })
    }
}

pub fn restore(config: Config, mut new: Config, at: RestorePoint) -> Result<Position> {
    let context = Arc::new(StoreContext::find_existing(config)?);
    new.cache.get_or_insert_with(|| context.cache.clone());
    new.key.default_to(&context.config.key);
    let new = NewStore::prepare(new)?;
    let view = follower_at(&context, at)?.page_store.view()?;
    new.fill(&view, &context.config.progress)?;
    Ok(view.position)
}

/// A follower that has replayed up to `at`.
pub(crate) fn follower_at(context: &Arc<StoreContext>, at: RestorePoint) -> Result<Follower> {
    let read_history = || History::read_despite_damage(context);
    let read_closely = || {
        let mut history = read_history()?;
        checking::find_unmarked_horizon(context, &mut history.catalog);
        Ok(history)
    };
    match follower_within(context, at, &read_history) {
        Err(error) if error.is_damage() => follower_within(context, at, &read_closely),
        found => found,
    }
}

fn follower_within(
    context: &Arc<StoreContext>,
    at: RestorePoint,
    read_history: &dyn Fn() -> Result<History>,
) -> Result<Follower> {
    let position = match at {
        RestorePoint::Position(position) => position,
        RestorePoint::Time(time) => {
            let history = read_history()?;
            position_at(context, &history, time)?
                .ok_or_else(|| outside(context, &history, &rfc3339(time)))?
        }
    };
    let follower = Follower::recover_from(context, position, |_| {
        let history = read_history()?;
        let oldest = history.horizon().chain.position.max(Position::new(1));
        if position < oldest || position > history.head.position && history.damage.is_none() {
            return Err(outside(context, &history, &format!("position {position}")));
        }
        let mut bases = history.bases_for(position);
        bases.extend(context.directory.pages().map(Base::Pages));
        Ok(bases)
    })?;
    if follower.position() != position {
        return Err(Error::config(format!(
            "position {position} is outside the horizon: the log ends at {}",
            follower.position()
        )));
    }
    Ok(follower)
}

fn outside(context: &StoreContext, history: &History, asked: &str) -> Error {
    let mut oldest = context.player(history.horizon());
    if oldest.tip().is_start()
        && let Err(error) = oldest.play_backlog()
    {
        return error.into();
    }
    let describe = |chain: Chain| {
        let time = rfc3339(chain.clock());
        format!("{} ({time})", chain.position)
    };
    let newest = match history.damage {
        Some(_) => "the damage in the log".into(),
        None => describe(history.head),
    };
    Error::config(format!(
        "{asked} is outside the horizon: what can be restored is positions {} to {newest}",
        describe(oldest.tip().chain)
    ))
}
