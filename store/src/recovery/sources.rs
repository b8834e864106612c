//! A block source that finds another copy of the store when its own is damaged or deleted, or when
//! it has none, because a partial page directory has been opened again.

use std::sync::Arc;

use pagewake_recoverylog::scheduler::SlowMutex;
use pagewake_recoverylog::{Bookmark, Position};
use pagewake_vfs::Block;

use super::base::Base;
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::pages::partial::BlockSource;
use crate::pages::version::Version;
use crate::snapshot::manifest;

/// Recovers from one base, up to a position.
pub type Recover = fn(&Arc<StoreContext>, &Base, Position) -> Result<Arc<Version>>;

/// The store as of one position.
#[derive(Clone)]
pub struct Copy {
    pub base: Base,
    pub position: Position,
    pub source: Arc<dyn BlockSource>,
}

pub struct Sources {
    /// A reader that does not replace damage itself.
    context: Arc<StoreContext>,
    /// No older copy will do.
    since: Position,
    recover: Recover,
    current: SlowMutex<Option<Copy>>,
}

impl BlockSource for Version {
    fn fetch(&self, name: &str, indexes: &[u64], _: Position) -> Result<Vec<Option<Block>>> {
        self.read_all(name, indexes)
    }
}

impl BlockSource for Sources {
    fn fetch(&self, name: &str, indexes: &[u64], as_of: Position) -> Result<Vec<Option<Block>>> {
        let (mut failed, mut faults) = (Vec::new(), Vec::new());
        while let Some(copy) = self.copy_for(as_of, &mut failed, &mut faults)? {
            match copy.source.fetch(name, indexes, as_of) {
                Err(fault) if fault.is_damage() => {
                    failed.push(copy.base);
                    faults.push(fault);
                }
                fetched => {
                    self.warn_of(failed.first().zip(faults.first()));
                    return fetched;
                }
            }
        }
        let none = || self.context.nothing_to_start_from();
        Err(faults.into_iter().next().unwrap_or_else(none))
    }
}

impl Sources {
    pub fn new(
        context: &StoreContext,
        since: Position,
        first: Option<Copy>,
        recover: Recover,
    ) -> Self {
        let mut config = context.config.clone();
        config.replaces_damage = false;
        Self {
            context: context.reader_with(config),
            since,
            recover,
            current: SlowMutex::new(first),
        }
    }

    /// A copy that is not newer than `as_of`, from a base that has not `failed`.
    fn copy_for(
        &self,
        as_of: Position,
        failed: &mut Vec<Base>,
        faults: &mut Vec<Error>,
    ) -> Result<Option<Copy>> {
        let busy = || Error::unavailable("the snapshots did not answer in time");
        let current = self
            .current
            .try_lock_for(self.context.config.commit_timeout);
        let mut current = current.ok_or_else(busy)?;
        let will_do = |copy: &Copy| copy.position <= as_of && !failed.contains(&copy.base);
        if current.as_ref().is_some_and(will_do) {
            return Ok(current.clone());
        }
        let mut names = self.context.repository()?.manifests()?;
        names.retain(|name| manifest::position_of(name) <= as_of);
        for base in names.into_iter().map(Base::Snapshot).chain([Base::Nothing]) {
            if failed.contains(&base) {
                continue;
            }
            match self.copy_from(&base) {
                Err(fault) if fault.is_damage() => {
                    failed.push(base);
                    faults.push(fault);
                }
                copy => return Ok(Some(current.insert(copy?).clone())),
            }
        }
        Ok(None)
    }

    fn copy_from(&self, base: &Base) -> Result<Copy> {
        let start = match base {
            Base::Snapshot(name) => (&self.context.repository()?.manifest(name)?.bookmark).into(),
            _ => Bookmark::default(),
        };
        // There may be no record to replay, which would prove that the snapshot is this log's.
        self.context.player(start).prove()?;
        let position = self.since.max(start.chain.position);
        Ok(Copy {
            base: base.clone(),
            position,
            source: (self.recover)(&self.context, base, position)?,
        })
    }

    fn warn_of(&self, failure: Option<(&Base, &Error)>) {
        let manifests = || self.context.repository()?.manifests();
        // What a primary has deleted meanwhile was not damaged.
        if let Some((Base::Snapshot(name), fault)) = failure
            && manifests().is_ok_and(|names| names.contains(name))
        {
            tracing::warn!("reading the store another way, because {fault}");
        }
    }
}
