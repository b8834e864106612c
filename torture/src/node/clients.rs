//! Clients that run random transactions, and record each before it starts and after it ends.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use pagewake::{Connection, Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::event::Event;
use super::lists::{self, OPEN_LISTS, newest_list};
use crate::history::{Clock, Outcome, Step, Transaction};

/// Many clusters share a core, so a client rests for up to this long between transactions.
const MAX_REST_MILLIS: u64 = 300;

pub struct Clients {
    node: usize,
    clock: Clock,
    /// Starts at the time in milliseconds, which an earlier process of this node cannot have reached.
    counter: AtomicU64,
    only_read_until: Mutex<Duration>,
}

impl Clients {
    pub fn new(node: usize, clock: Clock) -> Self {
        Self {
            node,
            clock,
            counter: AtomicU64::new(clock.now().as_millis() as u64),
            only_read_until: Mutex::default(),
        }
    }

    /// A primary with a commit in flight makes its reads wait, which would hide a stale one.
    pub fn only_read_until(&self, time: Duration) {
        *self.only_read_until.lock() = time;
    }

    /// Reads until `is_running` fails.
    pub fn read(
        &self,
        connection: Connection,
        on_primary: bool,
        is_running: impl Fn() -> Result<()>,
    ) -> Result<()> {
        loop {
            is_running()?;
            let newest = newest_list(self.clock.now());
            // An old list is likely to be in a page that has yet to be fetched.
            let lists = (0..OPEN_LISTS).map(|age| newest - age);
            let lists = lists.chain([fastrand::u32(..newest)]);
            let steps = lists.map(|list| Step::Read(list, Vec::new())).collect();
            self.record(on_primary, steps, |steps| lists::read(&connection, steps));
            rest();
        }
    }

    /// Appends until `is_running` fails. As the manual allows, it repeats what has changed nothing.
    pub fn write(&self, mut connection: Connection, is_running: impl Fn() -> Result<()>) {
        let mut failed = None;
        while is_running().is_ok() {
            if self.clock.now() >= *self.only_read_until.lock() {
                let steps = failed.take().unwrap_or_else(|| self.random_steps());
                let outcome = self.record(true, steps.clone(), |steps| {
                    let transaction = connection.begin()?;
                    lists::perform(&transaction, steps)?;
                    match fastrand::bool() {
                        true => transaction.commit().map(drop),
                        false => transaction.start_commit()?.wait().map(drop),
                    }
                });
                failed = (outcome == Outcome::Failed).then_some(steps);
            }
            rest();
        }
    }

    fn random_steps(&self) -> Vec<Step> {
        let newest = newest_list(self.clock.now());
        let list = || newest - fastrand::u32(..OPEN_LISTS);
        let append = || Step::Append(list(), self.unique_number());
        let mut steps = vec![append()];
        steps.extend((0..fastrand::u8(..4)).map(|_| match fastrand::bool() {
            true => append(),
            false => Step::Read(list(), Vec::new()),
        }));
        fastrand::shuffle(&mut steps);
        steps
    }

    /// Its last digit is the node.
    fn unique_number(&self) -> u64 {
        self.counter.fetch_add(1, Ordering::Relaxed) * 10 + self.node as u64
    }

    fn record(
        &self,
        on_primary: bool,
        steps: Vec<Step>,
        run: impl FnOnce(&mut [Step]) -> Result<()>,
    ) -> Outcome {
        let number = self.unique_number();
        let mut transaction = Transaction {
            node: self.node,
            on_primary,
            invoked: self.clock.now(),
            completed: None,
            outcome: Outcome::Unknown,
            steps,
        };
        if transaction.appends().next().is_some() {
            Event::Transaction(number, transaction.clone()).emit();
        }
        let result = run(&mut transaction.steps);
        transaction.completed = Some(self.clock.now());
        let outcome = result.map_or_else(|error| outcome_of(&error), |()| Outcome::Ok);
        transaction.outcome = outcome;
        Event::Transaction(number, transaction).emit();
        outcome
    }
}

/// Takes each kind of error at its documented word.
fn outcome_of(error: &Error) -> Outcome {
    eprintln!("a transaction ended with {error:?}");
    match error.kind() {
        ErrorKind::Unavailable | ErrorKind::Fenced | ErrorKind::Busy => Outcome::Failed,
        ErrorKind::OutcomeUnknown | ErrorKind::Closed => Outcome::Unknown,
        _ => {
            Event::of(error).emit();
            Outcome::Unknown
        }
    }
}

fn rest() {
    thread::sleep(Duration::from_millis(fastrand::u64(..MAX_REST_MILLIS)));
}
