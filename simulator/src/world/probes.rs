//! Looks at the log and the snapshots from outside the primary.

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use futures::TryStreamExt;
use futures::executor::block_on;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use pagewake::internals::{self, decode_manifest};
use pagewake::{Builder, ErrorKind, Position, Store};
use pagewake_recoverylog::{Bookmark, Player, Slot};

use super::node::{DATABASES, Follower, Node};
use super::state::World;
use super::stop::Stop;
use crate::machine::{Flipped, Storage};
use crate::script::DamageKind;

impl World {
    /// Opens the primary's directory only to read.
    fn reader_builder(&mut self) -> Builder {
        let process = self.cluster.process();
        (self.cluster).builder(&self.cluster.storage, &process, &self.primary.directory)
    }

    pub(super) fn standby(&mut self) -> Result<&mut Follower> {
        let follower = match self.standby.take() {
            Some(follower) => follower,
            None => {
                let (process, directory) = (self.cluster.process(), self.cluster.new_directory());
                let builder = (self.cluster).builder(&self.cluster.storage, &process, &directory);
                Follower::new(builder.open_standby()?, process, directory)
            }
        };
        Ok(self.standby.insert(follower))
    }

    pub(super) fn follow(&mut self) -> Result<()> {
        let is_filling = self.cluster.rng.bool();
        let follower = self.standby()?;
        internals::catch_up(&follower.standby)?;
        if is_filling {
            follower.process.run_background();
        }
        let state = follower.state()?;
        self.tally.count("standby reads");
        self.model.place(&state).map(drop).context("on the standby")
    }

    /// A reader of an earlier commit, which `choice` picks.
    pub(super) fn look_back(&mut self, choice: u32) -> Result<Option<(Follower, Position)>> {
        let horizon = self.reader_builder().open_read_only()?.status()?.horizon;
        let inside = Vec::from_iter(self.model.positions().filter(|at| *at >= horizon));
        let Some(&position) = inside.get(choice as usize % inside.len().max(1)) else {
            return Ok(None);
        };
        let (process, directory) = (self.cluster.process(), &self.primary.directory);
        let builder = (self.cluster).builder(&self.cluster.storage, &process, directory);
        let past = Follower::new(builder.open_at(position)?, process, Default::default());
        Ok(Some((past, position)))
    }

    pub(super) fn restore(&mut self, choice: u32) -> Result<()> {
        let Some((mut past, position)) = self.look_back(choice)? else {
            return Ok(());
        };
        self.tally.count("earlier commits restored");
        self.model.check_at(position, &past.state()?)
    }

    pub(super) fn count_merge(&mut self) -> Result<()> {
        let storage = &self.cluster.storage;
        if let [.., earlier, newest] = &list(storage, Some(&"manifests".into()))?[..] {
            let read = |path: &Path| anyhow::Ok(decode_manifest("", &get(storage, path)?, None)?);
            let (earlier, newest) = (read(earlier)?, read(newest)?);
            if !earlier.files.iter().all(|pack| newest.files.contains(pack)) {
                self.tally.count("snapshots that merged packs");
            }
        }
        Ok(())
    }

    pub(super) fn verify(&mut self) -> Result<()> {
        self.tally.count("runs of verify");
        let verified = self.reader_builder().verify();
        verified.map(drop).context("promise 4: verify fails")
    }

    pub(super) fn damage(&mut self, kind: DamageKind, seed: u64) -> Result<(), Stop> {
        self.acknowledge()?;
        // After a failed append the last write may be no whole frame.
        if self.primary.is_sound() && self.primary.store.counters().unacknowledged_bytes == 0 {
            self.open_damaged_copy(kind, &mut Rng::with_seed(seed))?;
        }
        Ok(())
    }

    fn open_damaged_copy(&mut self, kind: DamageKind, rng: &mut Rng) -> Result<()> {
        let (copy, process) = (self.cluster.storage.fork(), self.cluster.process());
        let newest_snapshot = newest_snapshot(&copy)?;
        let head_slot = |from: Bookmark| -> Result<Slot> {
            let mut player = Player::new(copy.connect(&process), from);
            while player.play_backlog()?.is_some() {}
            Ok(player.tip().slot)
        };
        let head = head_slot(newest_snapshot)?;
        let flipped = match kind {
            DamageKind::Snapshot => flip_object(&copy, rng).map(|()| Flipped::Somewhere)?,
            _ => copy.flip(rng, kind == DamageKind::Record),
        };
        self.tally
            .count(format!("faults: a flipped bit in {kind:?}"));
        let directory = self.cluster.new_directory();
        let store = match self.cluster.builder(&copy, &process, &directory).open() {
            Err(error)
                if error.kind() == ErrorKind::Damaged
                    && !matches!(flipped, Flipped::LastAppend) =>
            {
                self.tally.count("damage reported");
                return Ok(());
            }
            opened => opened.context("promise 6: damage gives the wrong error")?,
        };
        let handoff = store.position();
        let reopened_at = head_slot(self::newest_snapshot(&copy).unwrap_or(newest_snapshot));
        let mut node = Node::new(store.clone(), process.clone(), directory);
        let state = match node.state(&self.settings) {
            Ok(state) => state,
            // A pack is checked as it is read, and `integrity_check` reports what it cannot read.
            Err(stop)
                if kind == DamageKind::Snapshot
                    && (matches!(&stop, Stop::Store(error) if error.starts_with("Damaged:"))
                        || is_export_refused(&store)) =>
            {
                self.tally.count("damage reported");
                return Ok(());
            }
            Err(Stop::Store(error)) => bail!("promise 6: damage was read: {error}"),
            Err(Stop::Violation(violation)) => {
                return Err(violation.context("promise 6: damage was read"));
            }
        };
        match flipped {
            Flipped::Slot(slot) if slot > newest_snapshot.slot => {
                bail!("promise 6: damage in slot {slot} went unreported")
            }
            Flipped::LastAppend => {
                ensure!(
                    reopened_at? >= head,
                    "promise 6: more than the last append was cut off"
                );
                self.tally.count("last appends cut off");
                self.model
                    .check_at(Position::new(handoff.get() - 1), &state)
            }
            _ => (self.model.place(&state).map(drop)).context("promise 6: damage was read"),
        }
    }
}

fn is_export_refused(store: &Store) -> bool {
    let scratch = tempfile::tempdir().expect("there is room for a scratch directory");
    let export = |name| store.export(name, scratch.path().join(name));
    (DATABASES.into_iter())
        .any(|name| export(name).is_err_and(|error| error.kind() == ErrorKind::Damaged))
}

fn list(storage: &Storage, folder: Option<&Path>) -> Result<Vec<Path>> {
    let listing = object_store::ObjectStore::list(&*storage.objects, folder);
    Ok(block_on(
        listing.map_ok(|meta| meta.location).try_collect(),
    )?)
}

fn get(storage: &Storage, path: &Path) -> Result<Vec<u8>> {
    Ok(block_on(block_on(storage.objects.get(path))?.bytes())?.into())
}

fn newest_snapshot(storage: &Storage) -> Result<Bookmark> {
    let Some(path) = list(storage, Some(&"manifests".into()))?.pop() else {
        return Ok(Bookmark::default());
    };
    Ok((&decode_manifest(path.as_ref(), &get(storage, &path)?, None)?.bookmark).into())
}

fn flip_object(storage: &Storage, rng: &mut Rng) -> Result<()> {
    let Some(path) = rng.choice(list(storage, None)?) else {
        return Ok(());
    };
    let mut bytes = get(storage, &path)?;
    if let Some(byte) = rng.choice(&mut bytes) {
        *byte ^= 1 << rng.u8(..8);
    }
    Ok(block_on(storage.objects.put(&path, bytes.into())).map(drop)?)
}
