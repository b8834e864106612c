//! Making a branch: a new log whose first snapshot borrows the packs of another store.

use std::sync::Arc;
use std::time::Duration;

use pagewake_proto::record::Body;
use pagewake_proto::{Catalog, Close, FlushedState, ManifestFile, Place, SnapshotRef};
use pagewake_recoverylog::{Bookmark, Location, Position, WaitLimit};

use super::new_store::{NewStore, log_in_use};
use super::restore::{RestorePoint, follower_at};
use crate::config::Config;
use crate::context::StoreContext;
use crate::directory::Directory;
use crate::error::{Error, Result};
use crate::pages::version::Version;
use crate::primary::claiming::claim_repository;
use crate::primary::takeover::{self, Claim, HandedOff};
use crate::recovery::history::History;
use crate::snapshot::manifest;
use crate::snapshot::packing::Plan;
use crate::snapshot::pins::BranchPins;
use crate::snapshot::repository::SnapshotRepository;
use crate::snapshot::retention::bookmarks;

/// How often a branch starts again because its parent has just given up the snapshot.
const MAX_ATTEMPTS: usize = 10;

/// Returns the parent's position that the branch starts from: `at`, or else the head.
pub fn branch(config: Config, mut new: Config, at: Option<RestorePoint>) -> Result<Position> {
    let parent = Arc::new(StoreContext::find_existing(config)?);
    new.inherit_data_key(&parent)?;
    let new = NewStore::prepare(new)?;
    let origin = Origin::find(&parent, at)?;
    let mut context = StoreContext::find(new.config.clone())?;
    origin.check_reachable(&context)?;
    context.lock_directory()?;
    let (permit, context) = (
        takeover::prepare(&context, Claim::IfFree)?,
        Arc::new(context),
    );
    let handed = takeover::append_handoff(&context, Bookmark::default(), true)?;
    let handed = handed.ok_or_else(|| log_in_use(&context.log_url))?;
    let log = match new.config.log {
        Some(_) => context.log_location.clone(),
        None => Location::directory(&Directory::new(&new.target)?.default_log())?,
    };
    let branch = NewBranch {
        pins: BranchPins::of(handed.recorder.durable().store, &new.target, &log),
        context: &context,
        handed: &handed,
    };
    let started = branch.start(&parent, origin, at);
    handed.recorder.shut_down(Duration::ZERO);
    context.unlock_directory();
    drop(permit);
    new.finish(&context.log_url, started.clone().map(drop))?;
    started
}

/// The parent as of one position.
struct Origin {
    view: Arc<Version>,
    plan: Plan,
    /// The snapshot whose packs the plan keeps.
    snapshot: Option<String>,
    /// Those packs, as the branch names them.
    borrowed: Vec<ManifestFile>,
    /// The parent's place, and any other that those packs are in.
    places: Vec<Place>,
}

impl Origin {
    fn find(parent: &Arc<StoreContext>, at: Option<RestorePoint>) -> Result<Self> {
        let repository = parent.own_repository()?;
        let history = History::read_despite_damage(parent)?;
        let head = || {
            history
                .damage
                .clone()
                .map_or(Ok(history.head.position.into()), Err)
        };
        let view = follower_at(parent, at.map_or_else(head, Ok)?)?
            .page_store
            .view()?;
        let nearest = bookmarks(&history.catalog).rfind(|end| end.chain.position <= view.position);
        let snapshot = nearest.map(|end| manifest::name(&end));
        let manifest = snapshot
            .as_ref()
            .map(|name| repository.sound_manifest(name));
        let plan = Plan::after(manifest.transpose()?.flatten().as_ref(), &view, &repository)?;
        let borrowed = Self::borrow(&repository, &plan)?;
        let mut places = vec![repository.place];
        for place in borrowed
            .iter()
            .flat_map(|file| file.borrowed.clone()?.place)
        {
            if !places.contains(&place) {
                places.push(place);
            }
        }
        Ok(Self {
            snapshot: snapshot.filter(|_| !borrowed.is_empty()),
            view,
            plan,
            borrowed,
            places,
        })
    }

    fn borrow(repository: &SnapshotRepository, plan: &Plan) -> Result<Vec<ManifestFile>> {
        let packs = plan.kept().zip(repository.homes(plan.kept())?);
        let borrowed = packs.map(|(pack, home)| ManifestFile {
            // The name that a copy would get. At position zero, any sweep may delete it.
            object: format!("{:020}-{}", 0, pack.name),
            borrowed: Some(home.as_borrowed()),
            ..pack.clone()
        });
        Ok(borrowed.collect())
    }

    /// A branch remembers its parents without the secrets in their URLs.
    fn check_reachable(&self, branch: &StoreContext) -> Result<()> {
        let repository = branch.repository_beside_log()?;
        (self.places.iter()).try_for_each(|place| repository.parent(place)?.is_empty().map(drop))
    }

    /// Whether the packs are still kept, so that no sweep has missed pins that are stored by now.
    fn is_kept(&self, parent: &StoreContext) -> Result<bool> {
        let Some(name) = &self.snapshot else {
            return Ok(true);
        };
        let catalog = History::read_despite_damage(parent)?.catalog;
        let repository = parent.repository()?;
        // A snapshot that is taken again at the same position may have other packs.
        let has_same_packs = (repository.sound_manifest(name)?)
            .is_some_and(|now| self.plan.kept().all(|file| now.files.contains(file)));
        Ok(has_same_packs
            && bookmarks(&catalog).any(|end| manifest::name(&end) == *name)
            && Self::borrow(&repository, &self.plan)? == self.borrowed)
    }
}

/// A branch whose log has its first record.
struct NewBranch<'a> {
    context: &'a StoreContext,
    handed: &'a HandedOff,
    pins: BranchPins,
}

impl NewBranch<'_> {
    fn start(
        &self,
        parent: &Arc<StoreContext>,
        mut origin: Origin,
        at: Option<RestorePoint>,
    ) -> Result<Position> {
        takeover::remember(self.context, &self.handed.recorder.durable())?;
        let repository = claim_repository(self.context)?;
        for _ in 0..MAX_ATTEMPTS {
            let (position, places) = (origin.view.position, origin.places.clone());
            let started = self.start_from(parent, origin, &repository);
            if let Ok(true) = started {
                return Ok(position);
            }
            let unpinned = self.pins.unpin(&repository, &places);
            started.and(unpinned)?;
            origin = Origin::find(parent, at)?;
        }
        Err(Error::unavailable(
            "the store gives up its snapshots too quickly to be branched",
        ))
    }

    /// Returns false if the pins came too late.
    fn start_from(
        &self,
        parent: &StoreContext,
        origin: Origin,
        repository: &SnapshotRepository,
    ) -> Result<bool> {
        self.pins.pin(
            repository,
            &origin.places,
            &repository.homes(&origin.borrowed)?,
        )?;
        if !origin.is_kept(parent)? {
            return Ok(false);
        }
        let recorder = &self.handed.recorder;
        let state = FlushedState {
            replay_cost: 0,
            catalog: None,
            handoff: Some(self.handed.handoff.clone()),
            ..origin.view.state(recorder.durable())
        };
        let mut manifest = (origin.plan).write(self.context, repository, &origin.view, state)?;
        manifest
            .files
            .splice(..origin.borrowed.len(), origin.borrowed);
        manifest.parents = origin.places;
        repository.put_manifest(&manifest)?;
        recorder.push(Body::Catalog(Catalog {
            snapshots: vec![SnapshotRef::from(&manifest)],
            trimmed: true,
        }))?;
        let last = recorder.push(Body::Close(Close {}))?;
        recorder.wait_until_logged(last, WaitLimit::Background)?;
        Ok(true)
    }
}
