//! Readers whose page directories are partial, under failed fetches and sweeps.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pagewake::internals;
use pagewake_recoverylog::Environment;

use super::node::DATABASES;
use super::state::{Pinned, World};
use crate::machine::{CallKind, Effect, Trap};

/// A pin that is not renewed lasts longer than this.
const PIN_TERM: Duration = Duration::from_secs(3000);

impl World {
    /// What is read despite a failed fetch must be right, and a second try must work.
    pub(super) fn follow_through_fault(&mut self, after: u32, is_new: bool) -> Result<()> {
        if is_new {
            self.standby = None;
        }
        let scratch = tempfile::tempdir()?;
        let follower = self.standby()?;
        follower.process.arm(Some(Trap {
            site: CallKind::Fetch,
            after,
            effect: Effect::IoError,
        }));
        // An export shows every byte, where SQLite would take a page of zeros for an error.
        let export = |attempt: &str| -> Result<Vec<Vec<u8>>> {
            internals::catch_up(&follower.standby)?;
            let read = |name: &str| {
                let file = scratch.path().join(format!("{attempt}-{name}"));
                follower.standby.export(name, &file)?;
                Ok(std::fs::read(file)?)
            };
            DATABASES.into_iter().map(read).collect()
        };
        let first = export("first");
        let has_failed = !follower.process.end_faults().is_empty();
        let second = export("second").context("a fetch that is tried again fails")?;
        match first {
            Ok(first) => ensure!(first == second, "a failed fetch gave wrong pages"),
            Err(_) if has_failed => self.tally.count("failed fetches on a standby"),
            Err(error) => return Err(error.context("an error without a fault")),
        }
        self.follow()
    }

    pub(super) fn pin(&mut self, choice: u32) -> Result<()> {
        self.pinned = self.look_back(choice)?.map(|(reader, position)| {
            reader.process.run_background();
            Pinned {
                since: reader.process.uptime(),
                reader,
                position,
            }
        });
        Ok(())
    }

    pub(super) fn read_pinned(&mut self) -> Result<()> {
        let is_held = |pinned: &Pinned| pinned.reader.process.uptime() < pinned.since + PIN_TERM;
        let Some(mut pinned) = self.pinned.take().filter(is_held) else {
            return Ok(());
        };
        self.tally.count("pinned reads after sweeps");
        let state = pinned.reader.state().context("a pinned snapshot is lost")?;
        self.model.check_at(pinned.position, &state)
    }
}
