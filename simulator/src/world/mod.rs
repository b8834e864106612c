//! Runs a script.

mod copying;
mod fetching;
mod healing;
pub mod migration;
mod node;
mod probes;
mod recovery;
mod state;
mod stop;
mod work;

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, ensure};

use self::state::World;
use self::stop::Stop;
use crate::script::{Directory, Script, Step};
use crate::tally::Tally;

/// Fails with the promise that was broken, and the step at which that showed.
pub fn run(script: &Script) -> Result<Tally> {
    let run = || {
        let mut world = World::new(script.setup)?;

        let ending = [
            Step::Wake,
            Step::Crash(Directory::Lost.into()),
            Step::Verify,
        ];
        for (number, step) in (1..).zip(script.steps.iter().chain(&ending)) {
            world
                .perform(step)
                .with_context(|| format!("step {number}, {:.60}", format!("{step:?}")))?;
        }
        world.tally.count("seeds");
        Ok(world.tally)
    };
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(anyhow!("a panic")))
}

impl World {
    fn perform(&mut self, step: &Step) -> Result<()> {
        self.refused = None;
        match self.attempt(step) {
            Err(Stop::Violation(violation)) => Err(violation),
            Err(Stop::Store(error)) if !self.primary.process.has_met_fault() => {
                Err(anyhow!("an error without a fault: {error}"))
            }
            // A snapshot that fails must leave the store at work.
            Err(_) if matches!(step, Step::Snapshot) && self.primary.is_sound() => Ok(()),
            Ok(()) if self.primary.is_sound() => Ok(()),
            _ if !self.primary.process.has_met_fault() => Err(anyhow!(
                "the store stopped without a fault: {:?}",
                self.primary.store.check()
            )),
            _ if matches!(step, Step::Close(_)) => self.crash(self.plan),
            _ => self.outlast_fault(),
        }
    }

    fn outlast_fault(&mut self) -> Result<()> {
        if !self.primary.process.is_dead() {
            ensure!(
                self.primary.is_sound(),
                "healing: a passing fault has stopped the store: {:?}",
                self.primary.store.check()
            );
            if let Err(Stop::Violation(violation)) = self.peek() {
                return Err(violation);
            }
        }
        // The read can have met a fault too.
        match self.plan.heals && !self.primary.process.is_dead() {
            true => self.heal(),
            false => self.crash(self.plan),
        }
    }

    fn attempt(&mut self, step: &Step) -> Result<(), Stop> {
        match step {
            Step::Configure(settings) => self.configure(settings)?,
            Step::Transact(statements, end) => self.transact(statements, *end)?,
            Step::Linger(statements) => self.linger(statements)?,
            Step::Settle(end) => self.settle(*end)?,
            Step::Upkeep(sql) => self.upkeep(sql)?,
            Step::Acknowledge => self.acknowledge()?,
            Step::Peek => self.peek()?,
            Step::Background => self.primary.process.run_background(),
            Step::Snapshot => {
                self.last_snapshot = self.primary.store.snapshot()?;
                self.tally.count("snapshots on request");
                self.count_merge()?;
            }
            Step::Copy(rows) => self.copy(*rows)?,
            Step::Follow => self.follow()?,
            Step::FollowThroughFault(after, is_new) => {
                self.follow_through_fault(*after, *is_new)?
            }
            Step::Pin(choice) => self.pin(*choice)?,
            Step::ReadPinned => self.read_pinned()?,
            Step::Restore(choice) => self.restore(*choice)?,
            Step::Verify => self.verify()?,
            Step::Damage(kind, seed) => self.damage(*kind, *seed)?,
            Step::Arm(trap, plan) => {
                self.primary.process.arm(Some(*trap));
                self.plan = *plan;
            }
            Step::Crash(recovery) => self.crash(*recovery)?,
            Step::Close(directory) => self.close(*directory)?,
            Step::TakeOver => self.take_over()?,
            Step::Wake => self.wake()?,
        }
        Ok(())
    }
}
