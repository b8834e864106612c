//! A shard's thread. It does the duty that the node gives it, and tries again after an outage.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pagewake::{Builder, Standby};
use pagewake_recoverylog::runtime;
use tokio::sync::watch;

use super::context::Context;
use super::retry::Retry;
use super::session::{Ending, Session};
use crate::error::{Error, ErrorKind, Result};
use crate::pool::assignment::Duty;
use crate::status::{Reporter, Role};

const STANDBY_CHECK: Duration = Duration::from_secs(10);
const SECOND_OPENING: Duration = Duration::from_millis(200);
/// Damage that is met again within this time was not mended by opening the store anew.
const LASTING_DAMAGE: Duration = Duration::from_secs(600);

struct Worker {
    context: Arc<Context>,
    partition: u32,
    reporter: Arc<Reporter>,
    retry: Retry,
    standby: Option<Standby>,
    damaged_at: Option<Instant>,
    // Last, because the node takes its closing to mean that the store is closed.
    duties: watch::Receiver<Duty>,
}

pub fn spawn(
    context: Arc<Context>,
    reporter: Arc<Reporter>,
    duties: watch::Receiver<Duty>,
) -> std::io::Result<()> {
    let worker = Worker {
        partition: reporter.get().partition,
        retry: Retry::new(&context, &reporter),
        context,
        reporter,
        standby: None,
        damaged_at: None,
        duties,
    };
    let thread = std::thread::Builder::new().name("pagewake-shard".into());
    thread.spawn(move || worker.run()).map(drop)
}

impl Worker {
    fn run(mut self) {
        while self.duties.has_changed().is_ok() {
            let duty = *self.duties.borrow_and_update();
            let work = AssertUnwindSafe(|| match duty {
                Duty::Own => self.own(),
                Duty::StandBy => self.stand_by(),
                Duty::Rest | Duty::End => self.rest(),
            });
            let outcome = catch_unwind(work)
                .unwrap_or_else(|panic| Err(Error::panicked("its thread", &panic)));
            if duty == Duty::End {
                return;
            }
            let is_broken = (outcome.is_err() || self.reporter.is_directory_broken())
                && (self.context.settings.probe_directory(self.partition)).is_err();
            self.reporter.set_directory_broken(is_broken);
            let pause = outcome.or_else(|error| self.failed(error));
            let mut pause = pause.unwrap_or_else(|error| {
                self.retry.succeeded();
                self.reporter
                    .end(Some(error.within(self.context.place(self.partition))));
                Duration::MAX
            });
            // Another node has the shard only until the directory is mended.
            if is_broken && duty != Duty::Own {
                pause = pause.min(STANDBY_CHECK);
            }
            self.wait_for_other_duty(duty, pause);
        }
    }

    /// The directory is only a cache, so damage to it may be gone at the next opening.
    fn failed(&mut self, error: Error) -> Result<Duration> {
        if error.kind() == ErrorKind::Damaged {
            let before = self.damaged_at.replace(Instant::now());
            if before.is_none_or(|at| at.elapsed() > LASTING_DAMAGE) {
                return self.retry.failed(Error::unavailable(error));
            }
        }
        self.retry.failed(error)
    }

    fn wait_for_other_duty(&mut self, duty: Duty, limit: Duration) {
        let other = self.duties.wait_for(|new| *new != duty);
        runtime::handle().block_on(async { drop(tokio::time::timeout(limit, other).await) });
    }

    /// A refusal stops the shard, so it is confirmed: the directory may have been half deleted.
    fn open<T>(&self, open: impl Fn(Builder) -> pagewake::Result<T>) -> Result<T> {
        let attempt = || Ok(open(self.context.settings.store(self.partition))?);
        attempt().or_else(|error: Error| match error.kind() {
            ErrorKind::Unavailable => Err(error),
            _ => {
                std::thread::sleep(SECOND_OPENING);
                attempt()
            }
        })
    }

    // Each duty returns how long to wait before it is done again.

    fn own(&mut self) -> Result<Duration> {
        self.reporter.set_role(Role::Primary);
        // Such a node would take a shard back each time that its rightful owner fenced it.
        if self.context.heard_at.lock().elapsed() > self.context.settings.lease {
            return Err(Error::unavailable(
                "this node is out of touch with the pool",
            ));
        }
        // Whatever is wrong with the standby's copy, opening anew rebuilds it from the log.
        let store = match self.standby.take().map(Standby::take_over) {
            Some(Ok(store)) => store,
            _ => self.open(|builder| builder.takeover(true).open())?,
        };
        let session = Session::start(&self.context, &self.reporter, &store);
        let ending = session.and_then(|session| {
            self.retry.succeeded();
            session.run(&mut self.duties)
        });
        match (ending, store.close().map_err(Error::from)) {
            // The store may have been fenced, and then what it holds is no ground for a stop.
            (Err(error), Err(closing))
                if error.kind() != ErrorKind::Unavailable
                    && closing.kind() == ErrorKind::Unavailable =>
            {
                Err(closing.within(error))
            }
            (Err(error), _) | (_, Err(error)) => Err(error),
            (Ok(Ending::CaughtUp), Ok(())) => {
                self.reporter.end(None);
                Ok(Duration::MAX)
            }
            (Ok(Ending::Relieved), Ok(())) => Ok(Duration::ZERO),
        }
    }

    fn stand_by(&mut self) -> Result<Duration> {
        self.standby.take_if(|standby| standby.check().is_err());
        if self.standby.is_none() {
            self.reporter.set_role(Role::None);
            self.standby = Some(self.open(Builder::open_standby)?);
            self.retry.succeeded();
            self.reporter.set_role(Role::Standby);
        }
        Ok(STANDBY_CHECK)
    }

    fn rest(&mut self) -> Result<Duration> {
        self.standby = None;
        self.retry.succeeded();
        self.reporter.set_role(Role::None);
        Ok(Duration::MAX)
    }
}
