//! The life of one store, as an application leads it that repeats each step until it succeeds.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use futures::TryStreamExt;
use pagewake::{Connection, Error, ErrorKind, Position, Result, Standby, Store, internals};
use pagewake_recoverylog::runtime::block_on;
use pagewake_recoverylog::{LogError, Slot};

use crate::fault::{Fault, Phase};
use crate::ledger::{LARGE, Ledger, SMALL};
use crate::place::Place;
use crate::wrappers::PANIC;

const STEP_LIMIT: Duration = Duration::from_secs(90);
const PAUSE: Duration = Duration::from_millis(50);
const SHORT_LEASE: Duration = Duration::from_millis(50);
const MAX_OVERTIME_COMMITS: usize = 200;

pub struct Scenario<'a> {
    place: &'a Place<'a>,
    /// The directory of the node that is to be the primary.
    node: &'static str,
    primary: Option<(Connection, Store)>,
    ledger: Ledger,
    /// The branch's directory, and what it must hold.
    branch: (String, Ledger),
    errors: Vec<String>,
    complaints: Vec<String>,
}

impl<'a> Scenario<'a> {
    /// Runs it, and checks what it leaves. An error has every broken promise.
    pub fn run(place: &'a Place<'a>) -> anyhow::Result<()> {
        let mut this = Self {
            place,
            node: "first",
            primary: None,
            ledger: Ledger::default(),
            branch: Default::default(),
            errors: Vec::new(),
            complaints: Vec::new(),
        };
        if let Err(error) = this.live().and_then(|()| this.check()) {
            let phase = place.injector.phase();
            this.complaints.push(format!("in {phase:?}: {error:#}"));
        }
        this.errors.dedup();
        let (complaints, errors) = (this.complaints.join("\n  "), this.errors.join("\n    "));
        ensure!(complaints.is_empty(), "{complaints}\n  after\n    {errors}");
        Ok(())
    }

    fn live(&mut self) -> anyhow::Result<()> {
        let (place, injector) = (self.place, &self.place.injector);
        let create = |_: &mut Self| place.node("first", false)?.lease(SHORT_LEASE).open();
        internals::crash(&self.persist(create)?);

        injector.enter(Phase::Reopen);
        let mut is_repeat = false;
        self.persist(|this| {
            // An attempt that failed may have left a handoff, with a long lease.
            let takeover = std::mem::replace(&mut is_repeat, true);
            this.adopt(place.node("first", true)?.takeover(takeover).open()?)
        })?;

        injector.enter(Phase::Commit);
        self.commit(SMALL)?;
        self.commit(SMALL)?;

        injector.enter(Phase::LargeCommit);
        let before = place.last_slot();
        self.commit(LARGE)?;
        ensure!(place.last_slot() >= before + 3, "no commit was split");

        injector.enter(Phase::Snapshot);
        let first_snapshot = self.snapshot()?;

        injector.enter(Phase::Branch);
        self.make_branch()?;

        injector.enter(Phase::Trim);
        self.commit(LARGE)?;
        self.snapshot()?;

        injector.enter(Phase::Standby);
        let standby = self.persist(|_| place.node("second", false)?.open_standby())?;
        self.commit(SMALL)?;
        self.follow(&standby)?;

        injector.enter(Phase::Takeover);
        self.take_over(standby)?;

        injector.enter(Phase::Sweep);
        self.snapshot()?;
        self.commit(SMALL)?;
        self.crash();

        injector.enter(Phase::Recover);
        self.node = "third";
        self.compare()?;
        self.commit(SMALL)?;
        self.await_filling()?;

        injector.enter(Phase::Close);
        self.close()?;

        injector.enter(Phase::Overtime);
        for _ in (0..MAX_OVERTIME_COMMITS).take_while(|_| injector.is_pending()) {
            self.commit(LARGE)?;
        }
        ensure!(!injector.is_pending(), "the fault was never felt");
        self.close()?;
        injector.finish();
        self.ensure_trimmed_and_swept(first_snapshot)
    }

    /// With no more faults, and from empty directories.
    fn check(&mut self) -> anyhow::Result<()> {
        let verified = self.place.plain_node("verifier").verify();
        ensure!(verified.context("verify")?.databases == ["main.db"]);
        let store = self.place.plain_node("last").takeover(true).open()?;
        let mut connection = store.connect()?;
        self.ledger.commit(&mut connection, SMALL)?;
        self.complaints.extend(self.ledger.compare(&connection)?);
        drop(connection);
        store.close()?;

        let (directory, ledger) = &self.branch;
        let branch = Store::builder(self.place.path(directory)).open_read_only();
        let compared = branch.and_then(|branch| ledger.compare(&branch.connect()?));
        self.complaints.extend(compared.context("the branch")?);
        Ok(())
    }

    fn ensure_trimmed_and_swept(&self, first_snapshot: Position) -> anyhow::Result<()> {
        let log = self.place.connect()?;
        let first = log.read_backlog(Slot::FIRST).map(drop);
        let is_trimmed = matches!(first, Err(LogError::Trimmed { .. }));
        ensure!(is_trimmed, "the log was not trimmed: {first:?}");
        let listing = (log.snapshot_place()?.objects).list(Some(&"manifests".into()));
        let manifests: Vec<_> = block_on(listing.try_collect())?;
        let swept = format!("manifests/{:020}", first_snapshot.get());
        let mut names = manifests.iter().map(|found| found.location.as_ref());
        // A late repetition puts it back, for the next sweep to delete.
        let may_be_back = self.place.injector.fault().is_some_and(Fault::is_late);
        let is_swept = may_be_back || !names.any(|name| name.starts_with(&swept));
        ensure!(is_swept, "the first snapshot was not swept");
        Ok(())
    }

    fn adopt(&mut self, store: Store) -> Result<()> {
        self.primary = Some((store.connect()?, store));
        Ok(())
    }

    /// Opens the primary, unless it is open.
    fn open(&mut self) -> Result<()> {
        match self.primary {
            Some(_) => Ok(()),
            None => self.adopt(self.place.node(self.node, true)?.takeover(true).open()?),
        }
    }

    fn with_primary<T>(
        &mut self,
        mut work: impl FnMut(&Store, &mut Connection, &mut Ledger) -> Result<T>,
    ) -> anyhow::Result<T> {
        self.persist(|this| {
            this.open()?;
            let (connection, store) = this.primary.as_mut().unwrap();
            work(store, connection, &mut this.ledger)
        })
    }

    fn commit(&mut self, length: usize) -> anyhow::Result<()> {
        self.with_primary(|_, connection, ledger| ledger.commit(connection, length))
    }

    fn snapshot(&mut self) -> anyhow::Result<Position> {
        self.with_primary(|store, _, _| store.snapshot())
    }

    fn compare(&mut self) -> anyhow::Result<()> {
        let differences = self.with_primary(|_, connection, ledger| ledger.compare(connection))?;
        self.complaints.extend(differences);
        Ok(())
    }

    /// A node that starts from a snapshot fetches the rest in the background, whatever has failed.
    fn await_filling(&mut self) -> anyhow::Result<()> {
        let start = Instant::now();
        while self.with_primary(|store, _, _| internals::unfetched_bytes(store))? > 0 {
            ensure!(start.elapsed() < STEP_LIMIT, "the filling has stopped");
            // No call reports that it lacks room.
            self.place.injector.free_room();
            thread::sleep(PAUSE);
        }
        Ok(())
    }

    fn crash(&mut self) {
        (self.primary.take()).inspect(|(_, store)| internals::crash(store));
    }

    fn close(&mut self) -> anyhow::Result<()> {
        self.persist(|this| (this.primary.take()).map_or(Ok(()), |(_, store)| store.close()))
    }

    /// The branch pins the first snapshot's pack, which a sweep would otherwise delete.
    fn make_branch(&mut self) -> anyhow::Result<()> {
        let (place, mut attempts) = (self.place, 0);
        self.persist(|this| {
            attempts += 1;
            this.branch = (format!("branch{attempts}"), this.ledger.clone());
            let branch = Store::builder(place.path(&this.branch.0));
            place
                .node("brancher", false)?
                .branch(branch, None)
                .map(drop)
        })
    }

    fn follow(&mut self, standby: &Standby) -> anyhow::Result<()> {
        let differences = self.persist(|this| {
            internals::catch_up(standby)?;
            this.ledger.compare(&standby.connect()?)
        })?;
        self.complaints.extend(differences);
        Ok(())
    }

    fn take_over(&mut self, standby: Standby) -> anyhow::Result<()> {
        // A file log cannot be taken from a live primary.
        if self.place.has_file_log() {
            self.crash();
        }
        let (deposed, mut standby) = (self.primary.take(), Some(standby));
        self.node = "second";
        self.persist(|this| match standby.take() {
            Some(standby) => this.adopt(standby.take_over()?),
            None => this.open(),
        })?;
        if let Some((mut connection, _store)) = deposed {
            // If it is acknowledged, the ledger expects it in the store.
            self.persist(|this| Ok(this.ledger.commit(&mut connection, SMALL).is_ok()))?;
        }
        self.commit(LARGE)?;
        self.await_filling()
    }

    fn persist<T>(&mut self, mut step: impl FnMut(&mut Self) -> Result<T>) -> anyhow::Result<T> {
        let start = Instant::now();
        while start.elapsed() < STEP_LIMIT {
            match catch_unwind(AssertUnwindSafe(|| step(self))) {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => self.judge(&error)?,
                Err(panic) if panic.downcast_ref() == Some(&PANIC) => {
                    self.errors.push(PANIC.into())
                }
                Err(_) => bail!("a panic that is not the test's"),
            }
            self.place.injector.free_room();
            self.drop_stopped_primary();
            thread::sleep(PAUSE.max(start.elapsed() / 4));
        }
        bail!("a step still fails after {STEP_LIMIT:?}")
    }

    fn judge(&mut self, error: &Error) -> anyhow::Result<()> {
        let (phase, kind) = (self.place.injector.phase(), error.kind());
        self.errors.push(format!("in {phase:?}: {error:?}"));
        let is_expected = matches!(kind, ErrorKind::Unavailable | ErrorKind::OutcomeUnknown)
            || (self.place.injector.fault()).is_some_and(|fault| fault.explains(kind));
        if !is_expected {
            let complaint = format!("an error of the wrong kind: {error:?}");
            ensure!(!self.complaints.contains(&complaint), "it keeps coming");
            self.complaints.push(complaint);
        }
        Ok(())
    }

    fn drop_stopped_primary(&mut self) {
        let running = (self.primary.as_ref()).map(|(_, store)| internals::check_running(store));
        if let Some(Err(cause)) = running {
            if self.place.injector.fault() != Some(Fault::Panic) {
                self.complaints.push(format!("it stopped: {cause:?}"));
            }
            self.primary = None;
        }
    }
}
