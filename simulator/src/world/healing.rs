//! A primary that outlives its fault, and what other connections can read meanwhile.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use pagewake_recoverylog::Environment;

use super::node::Session;
use super::state::World;
use super::stop::Stop;
use crate::machine::Trap;

/// Longer than a lease, and than any pause between two attempts.
pub const LONG_OUTAGE: Duration = Duration::from_secs(3600);

impl World {
    /// Whatever another connection reads must be in the log, as if it had been acknowledged.
    pub(super) fn peek(&mut self) -> Result<(), Stop> {
        if self.settings.exclusive || self.primary.is_lingering() {
            return Ok(());
        }
        let state = self.primary.peek(&self.settings)?;
        self.tally.count("reads beside the writer");
        let noted = self.model.note_read(&state);
        Ok(noted.context("on another connection")?)
    }

    /// Ends the fault. The same connections must then find every queued commit, and no refused one.
    pub(super) fn heal(&mut self) -> Result<()> {
        let process = self.primary.process.clone();
        process.sleep(LONG_OUTAGE);
        process.run_background();
        // That work can have met a second fault, which has killed the process.
        if process.is_dead() {
            return self.crash(self.plan);
        }
        for Trap { site, effect, .. } in process.end_faults() {
            self.tally
                .count(format!("faults healed: {effect:?} at {site:?}"));
        }
        if let Some(refused) = self.refused.take() {
            self.model.retract(refused);
        }
        match self.go_on() {
            Ok(()) => Ok(()),
            Err(Stop::Store(error)) => Err(anyhow!("healing: the store does not go on: {error}")),
            Err(Stop::Violation(violation)) => Err(violation.context("after healing")),
        }
    }

    fn go_on(&mut self) -> Result<(), Stop> {
        if !self.settings.can_roll_back() {
            self.primary.disconnect();
        } else if self.primary.is_lingering() {
            let db = self.primary.session(Session::Second, &self.settings)?;
            db.execute_batch("ROLLBACK")?;
        }
        self.acknowledge()?;
        self.primary.store.barrier().wait()?;
        let state = self.primary.state(&self.settings)?;
        // In exclusive locking mode that read took no lock, and so did not renew the lease.
        let db = self.primary.session(Session::Both, &self.settings)?;
        db.execute_batch("SELECT 1")?;
        let position = self.primary.store.barrier().wait()?;
        self.primary.store.check()?;
        self.model.rewind(&state, position)?;
        self.tally.count("healings");
        (self.copying).check(self.primary.session(Session::Both, &self.settings)?)
    }
}
