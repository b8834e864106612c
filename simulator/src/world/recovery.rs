//! The ways in which a primary ends, and what is checked when the next has started.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::FutureExt;
use pagewake::{ErrorKind, Progress, internals};
use pagewake_recoverylog::Environment;

use super::healing::LONG_OUTAGE;
use super::node::{Node, Session};
use super::state::World;
use super::stop::Stop;
use crate::machine::{Process, Trap};
use crate::script::{Directory, Recovery};
use crate::tally::CYCLES;

impl World {
    pub(super) fn crash(&mut self, recovery: Recovery) -> Result<()> {
        let process = self.primary.process.clone();
        process.kill();
        self.note_acknowledged();
        self.primary.kill();
        self.count_death(&process, recovery.power_loss);
        self.recover(recovery, false)
    }

    pub(super) fn close(&mut self, directory: Directory) -> Result<(), Stop> {
        self.disconnect()?;
        self.primary.store.clone().close()?;
        self.acknowledge()?;
        self.tally.count("clean closes");
        Ok(self.recover(directory.into(), false)?)
    }

    pub(super) fn take_over(&mut self) -> Result<()> {
        if !self.cluster.setup.network {
            return Ok(());
        }
        self.wake()?;
        self.primary.process.arm(None);
        self.note_acknowledged();
        self.recover(Directory::Stale.into(), true)
    }

    pub(super) fn wake(&mut self) -> Result<()> {
        let Some((mut paused, handoff)) = self.paused.take() else {
            return Ok(());
        };
        paused.process.run_background();
        for (commit, _) in std::mem::take(&mut paused.pending) {
            let acknowledged = commit.wait().ok().filter(|position| *position >= handoff);
            ensure!(
                acknowledged.is_none(),
                "promise 3: the old primary acknowledged a queued commit"
            );
        }
        paused.disconnect();
        // Half of them sleep past their lease. The others learn of the takeover from their append.
        if handoff.get().is_multiple_of(2) {
            paused.process.sleep(LONG_OUTAGE);
            ensure!(
                paused.state(&self.settings).is_err(),
                "promise 8: the old primary answered a read after its lease"
            );
        }
        let mut write = || -> pagewake::Result<()> {
            let db = paused.session(Session::Both, &self.settings)?;
            Ok(db.execute_batch("CREATE TABLE too_late (n)")?)
        };
        let refusal = write()
            .err()
            .context("promise 3: the old primary acknowledged a commit")?;
        ensure!(
            paused.store.snapshot().is_err(),
            "promise 3: the old primary took a snapshot"
        );
        let is_told = matches!(
            refusal.kind(),
            ErrorKind::Fenced | ErrorKind::OutcomeUnknown
        );
        ensure!(
            is_told || paused.process.has_met_fault(),
            "the old primary is not told why: {refusal:?}"
        );
        self.tally.count("paused primaries woken after a takeover");
        self.stale = Some(paused.directory.clone());
        Ok(())
    }

    /// Takes in the acknowledgements that have arrived, without waiting for more.
    fn note_acknowledged(&mut self) {
        for (commit, serial) in &self.primary.pending {
            if let Some(Ok(position)) = commit.clone().now_or_never() {
                self.model.acknowledge(*serial, position);
            }
        }
    }

    fn count_death(&mut self, process: &Process, power_loss: bool) {
        self.tally.count(CYCLES);
        for Trap { site, effect, .. } in process.triggered() {
            self.tally.count(format!("faults: {effect:?} at {site:?}"));
        }
        if power_loss && !self.cluster.setup.network {
            self.standby = None;
            self.cluster.storage.lose_power(&mut self.cluster.rng);
            self.tally.count("faults: power loss");
        }
    }

    fn choose_directory(&mut self, choice: Directory, is_in_use: bool) -> PathBuf {
        let last = self.primary.directory.clone();
        let chosen = match choice {
            Directory::Kept | Directory::Standby => return last,
            Directory::Lost => {
                let _ = self.stale.take().map(std::fs::remove_dir_all);
                None
            }
            Directory::Stale => self.stale.take(),
        };
        self.stale = (!is_in_use).then_some(last);
        let fault = if chosen.is_some() { "stale" } else { "lost" };
        self.tally.count(format!("faults: {fault} directory"));
        chosen.unwrap_or_else(|| self.cluster.new_directory())
    }

    fn recover(&mut self, recovery: Recovery, is_takeover: bool) -> Result<()> {
        if recovery.directory == Directory::Standby
            && let Some(follower) = self.standby.take()
        {
            let promoted = follower.standby.promote();
            let store = promoted.context("the standby cannot take over")?;
            self.stale = Some(self.primary.directory.clone());
            self.tally.count("standbys promoted");
            let mut node = Node::new(store, follower.process, follower.directory);
            return match self.inspect(&mut node) {
                Ok(()) => {
                    self.primary = node;
                    Ok(())
                }
                Err(Stop::Store(error)) => Err(anyhow!(error)),
                Err(Stop::Violation(violation)) => Err(violation),
            };
        }
        let directory = self.choose_directory(recovery.directory, is_takeover);
        let mut trap = recovery.trap;
        loop {
            let process = self.cluster.process();
            process.arm(trap.take());
            match self.start(&process, directory.clone(), is_takeover) {
                Ok(node) if node.is_sound() && !process.has_met_fault() => {
                    process.arm(None);
                    let old = std::mem::replace(&mut self.primary, node);
                    if is_takeover {
                        self.paused = Some((old, self.handoff));
                    }
                    return Ok(());
                }
                Err(Stop::Violation(violation)) => return Err(violation),
                Err(Stop::Store(error)) if !process.has_met_fault() => {
                    bail!("promise 4: recovery fails: {error}")
                }
                failed => drop(failed),
            }
            process.kill();
            self.tally.count("crashes inside recovery");
            self.count_death(&process, recovery.power_loss);
        }
    }

    fn start(
        &mut self,
        process: &Arc<Process>,
        directory: PathBuf,
        is_takeover: bool,
    ) -> Result<Node, Stop> {
        let (is_cold, slots) = (!directory.exists(), Arc::new(AtomicU64::new(0)));
        let replayed = slots.clone();
        let builder = (self.cluster).builder(&self.cluster.storage, process, &directory);
        let builder = builder.takeover(is_takeover).on_progress(move |progress| {
            let is_slot = matches!(progress, Progress::Replaying { .. });
            replayed.fetch_add(is_slot.into(), Ordering::Relaxed);
        });
        let store = match builder.clone().open() {
            // A dead primary's late append looks like a sign of life, once.
            Err(error) if error.kind() == ErrorKind::Busy && self.cluster.setup.network => {
                slots.store(0, Ordering::Relaxed);
                builder.open()?
            }
            opened => opened?,
        };
        if internals::unfetched_bytes(&store)? > 0 {
            let how = if is_cold {
                "started"
            } else {
                "kept or started"
            };
            self.tally.count(format!("partial page directories {how}"));
        }
        let mut node = Node::new(store, process.clone(), directory);
        let tail = (node.store.position().get()).saturating_sub(self.last_snapshot.get());
        if is_cold && slots.load(Ordering::Relaxed) > tail {
            return Err(
                anyhow!("promise 5: recovery replayed more than the last snapshot's tail").into(),
            );
        }
        self.inspect(&mut node)?;
        Ok(node)
    }

    fn inspect(&mut self, node: &mut Node) -> Result<(), Stop> {
        self.handoff = node.store.position();
        if self.handoff <= self.model.acknowledged_position() {
            return Err(anyhow!("promise 1: the log ends before an acknowledged position").into());
        }
        let state = node.state(&self.settings)?;
        self.model.rewind(&state, self.handoff)?;
        self.copying
            .check(node.session(Session::Both, &self.settings)?)
    }
}
