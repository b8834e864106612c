//! Checks that the past stays readable: what the retention covers, and what a reader has pinned.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pagewake::Standby;
use pagewake_recoverylog::Environment;

use super::history::Acknowledged;
use super::network::client::Client;
use super::nodes::Nodes;
use super::session::read_state;
use super::world::{Machine, World};

/// So small that the store is read in place, and not fetched as it is opened.
const READER_DIRTY_BYTES: usize = 32 << 10;
const CYCLES_PER_RESTORE: u32 = 150;
const CYCLES_PER_PIN: u32 = 150;

/// A reader of an earlier commit.
struct Past {
    commit: Acknowledged,
    reader: Standby,
    client: Client,
}

pub struct Archive {
    world: Arc<World>,
    /// No fault touches it.
    machine: Machine,
    pinned: Option<Past>,
    far_jumps: u32,
    /// The true time from which every wall clock is about right again.
    far_until: Duration,
    /// The retention does not cover commits from before this true time.
    covered_since: Duration,
}

impl Archive {
    pub fn new(world: &Arc<World>) -> Result<Self> {
        Ok(Self {
            world: world.clone(),
            machine: world.machine("archive")?,
            pinned: None,
            far_jumps: 0,
            far_until: Duration::ZERO,
            covered_since: Duration::ZERO,
        })
    }

    /// The retention allows for one far jump, and a pin for none.
    pub fn allow_for_far_jump(&mut self, length: Duration) {
        self.far_jumps += 1;
        self.far_until = self.far_until.max(self.world.now() + length);
        if self.far_jumps > 1 {
            self.covered_since = self.far_until;
        }
        self.release_pin();
    }

    pub fn release_pin(&mut self) {
        if let Some(past) = self.pinned.take() {
            past.close();
        }
    }

    fn oldest_covered(&self) -> Option<Acknowledged> {
        let setup = &self.world.setup;
        let period = (setup.retain?).checked_sub(setup.skew * 2)?;
        let since = (self.world.now().saturating_sub(period)).max(self.covered_since);
        let history = self.world.history.lock();
        let recent =
            (history.acknowledged.iter().rev()).take_while(|commit| commit.started_at > since);
        recent.min_by_key(|commit| commit.position).copied()
    }

    pub fn check(&mut self, nodes: &Nodes, rng: &mut Rng) -> Result<()> {
        if let Some(commit) = self.oldest_covered() {
            let age = self.world.now() - commit.started_at;
            ensure!(
                !self.is_trimmed(&commit),
                "retention: the log has lost a commit that is only {age:?} old"
            );
            if rng.u32(..CYCLES_PER_RESTORE) == 0 {
                self.restore(commit)?;
            }
        }
        match self.pinned.take() {
            None if rng.u32(..CYCLES_PER_PIN) == 0 && self.world.now() > self.far_until => {
                self.pinned = self.pin(nodes)?
            }
            Some(past) if self.is_trimmed(&past.commit) && rng.u8(..20) == 0 => {
                past.check()
                    .context("pin: a pinned snapshot cannot be read")?;
                self.world
                    .count("pinned commits read after their log was trimmed");
            }
            kept => self.pinned = kept,
        }
        Ok(())
    }

    fn is_trimmed(&self, commit: &Acknowledged) -> bool {
        commit.slot < self.world.server.lock().first()
    }

    fn open(&self, commit: Acknowledged) -> pagewake::Result<Past> {
        let client = self.world.start_process(&self.machine);
        let builder = (self.world).builder(&self.machine, &client, READER_DIRTY_BYTES);
        // These requests follow one another in the simulation, where real ones overlap.
        let builder = builder.commit_timeout(Duration::from_secs(30));
        let reader = client.process.enter(|| builder.open_at(commit.position))?;
        Ok(Past {
            commit,
            reader,
            client,
        })
    }

    fn restore(&self, commit: Acknowledged) -> Result<()> {
        let restored = self.open(commit).map_err(Into::into).and_then(Past::check);
        // It may have expired meanwhile.
        if (self.oldest_covered()).is_some_and(|oldest| oldest.position <= commit.position) {
            restored.context("retention: a commit that it covers cannot be restored")?;
        }
        self.world
            .count("restores of the oldest commit that is retained");
        Ok(())
    }

    /// A pin is certain to hold if its snapshot is still kept once the pin is stored.
    fn pin(&self, nodes: &Nodes) -> Result<Option<Past>> {
        let last = self.world.history.lock().acknowledged.last().copied();
        let (Some(commit), Some(writer)) = (last, nodes.writer()) else {
            return Ok(None);
        };
        let kept = || {
            let store = writer.store()?;
            writer.client.process.enter(|| {
                let snapshots = store.status().ok()?.snapshots;
                store.barrier().wait().ok()?;
                writer.is_writer().then_some(snapshots)
            })
        };
        let (before, opened) = (kept(), self.open(commit));
        nodes
            .manager
            .sleep(self.world.setup.latency * 4 + Duration::from_millis(1));
        let is_certain = before.is_some() && before == kept();
        match opened {
            Ok(past) if is_certain => return Ok(Some(past)),
            Ok(past) => past.close(),
            Err(_) => {}
        }
        Ok(None)
    }
}

impl Past {
    fn check(self) -> Result<()> {
        let read = || read_state(&self.reader.connect()?);
        let (seen, token) = (self.client.process.enter(read), self.commit.token);
        self.close();
        ensure!(seen?.token == token, "it shows another commit");
        Ok(())
    }

    fn close(self) {
        drop(self.client.process.enter(|| self.reader.close()));
        self.client.process.kill();
    }
}
