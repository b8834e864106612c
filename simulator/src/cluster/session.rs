//! The application's calls on an open store, and the checks of what each returns.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use pagewake::{Commit, Connection, ErrorKind, Position, Standby, Store, internals};
use pagewake_recoverylog::Environment;
use pagewake_recoverylog::scheduler::{Scheduler, Signal};
use parking_lot::Mutex;

use super::history::{Acknowledged, RING, Seen, Token};
use super::network::client::Client;
use super::time::process::Process;
use super::time::timeline::NEVER;
use super::world::World;

const READ: &str = "SELECT number, token, (SELECT sum(token) FROM ring) FROM head";
/// What a call may take beyond its timeout, for a thread to start.
const LATENESS: Duration = Duration::from_millis(1);
/// A transaction first waits this long at most for another that is beginning.
const TURNSTILE: Duration = Duration::from_millis(250);

pub enum Role {
    Primary(Store),
    Follower(Standby),
}

/// A store or a standby, with its idle connections.
pub struct Session {
    connections: Mutex<Vec<Connection>>,
    pub role: Role,
    pub client: Client,
    world: Arc<World>,
    /// No read may show fewer commits.
    floor: AtomicUsize,
}

/// Why a call did not finish.
enum Stop {
    Store(pagewake::Error),
    Violation(anyhow::Error),
}

pub fn read_state(db: &Connection) -> pagewake::Result<Seen> {
    Ok(db.prepare_cached(READ)?.query_row([], |row| {
        let number = |column| row.get::<_, u32>(column).map(|value| value as usize);
        Ok(Seen {
            number: number(0)?,
            token: number(1)?,
            ring_sum: number(2)?,
        })
    })?)
}

/// Nothing here damages a store or misuses it, so only some kinds of error can be right.
pub fn tolerate(error: &pagewake::Error) -> Result<()> {
    use ErrorKind::{Config, Damaged, Sql};
    if matches!(error.kind(), Config | Damaged | Sql) || error.to_string().contains("bug in") {
        bail!("error: {error:?}");
    }
    Ok(())
}

impl Session {
    /// `opened_at` is the true time at which the opening began.
    pub fn new(world: &Arc<World>, client: &Client, role: Role, opened_at: Duration) -> Arc<Self> {
        Arc::new(Self {
            connections: Mutex::default(),
            role,
            client: client.clone(),
            floor: world.history.lock().confirmed_before(opened_at).into(),
            world: world.clone(),
        })
    }

    pub fn store(&self) -> Option<&Store> {
        match &self.role {
            Role::Primary(store) => Some(store),
            Role::Follower(_) => None,
        }
    }

    pub fn is_primary(&self) -> bool {
        self.store().is_some()
    }

    pub fn is_follower(&self) -> bool {
        !self.is_primary()
    }

    pub fn is_replaced(&self) -> bool {
        self.is_primary() && !self.is_writer()
    }

    /// Whether it is a primary that the log has not replaced.
    pub fn is_writer(&self) -> bool {
        self.is_primary() && self.world.server.lock().writer == Some(self.client.account)
    }

    pub fn create_tables(&self) -> Result<()> {
        let store = self.store().context("only a primary can write")?;
        store.connect()?.execute_batch(&format!(
            "BEGIN;
             CREATE TABLE head (number, token);
             INSERT INTO head VALUES (0, 0);
             CREATE TABLE ring (slot INTEGER PRIMARY KEY, filler, token);
             WITH RECURSIVE slots(slot) AS (SELECT 0 UNION SELECT (slot + 1) % {RING} FROM slots)
             INSERT INTO ring SELECT slot, zeroblob(2500), 0 FROM slots;
             COMMIT"
        ))?;
        Ok(())
    }

    /// Runs one call of the library, which must keep to its timeout while the process is awake.
    fn timed<T, E: Into<pagewake::Error>>(
        &self,
        grace: Duration,
        call: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, Stop> {
        let awake = || self.client.process.clock.awake(self.world.now());
        // Each page that has to be fetched has a timeout of its own.
        let is_whole = |store| internals::unfetched_bytes(store).is_ok_and(|bytes| bytes == 0);
        let (is_bound, start) = (self.store().is_some_and(is_whole), awake());
        let outcome = call().map_err(|error| Stop::Store(error.into()));
        let (took, limit) = (awake() - start, self.world.setup.commit_timeout);
        if is_bound && took > limit + grace + LATENESS && !self.client.process.is_dead() {
            let late = anyhow::anyhow!("timeout: a call took {took:?}, with a limit of {limit:?}");
            return Err(Stop::Violation(late));
        }
        outcome
    }

    fn with_connection(
        &self,
        what: &str,
        work: impl FnOnce(&mut Connection) -> Result<(), Stop>,
    ) -> Result<()> {
        let connect = || {
            let db = match &self.role {
                Role::Primary(store) => store.connect()?,
                Role::Follower(standby) => standby.connect()?,
            };
            // SQLite's wait for a lock would take real time.
            db.busy_timeout(Duration::ZERO)?;
            Ok::<_, pagewake::Error>(db)
        };
        let idle = self.connections.lock().pop();
        let connected = idle.map_or_else(|| self.timed(Duration::ZERO, connect), Ok);
        let outcome = connected.and_then(|mut db| {
            let outcome = work(&mut db);
            self.connections.lock().push(db);
            outcome
        });
        match outcome {
            Ok(()) => Ok(()),
            Err(Stop::Violation(violation)) => Err(violation.context(what.to_string())),
            Err(Stop::Store(error)) => {
                self.trace(format_args!("{what} fails: {error:?}"));
                self.world.count(format!("{what}: {:?}", error.kind()));
                tolerate(&error)
            }
        }
    }

    fn trace(&self, what: std::fmt::Arguments<'_>) {
        (self.world).trace(format_args!("process {}: {what}", self.client.account));
    }

    fn query(&self, db: &Connection) -> Result<Seen, Stop> {
        // Preparing is a call of its own, which may have to read the schema.
        self.timed(Duration::ZERO, || db.prepare_cached(READ).map(drop))?;
        self.timed(Duration::ZERO, || read_state(db))
    }

    pub fn read(&self) -> Result<()> {
        let what = match self.role {
            Role::Primary(_) => "reads on a primary",
            Role::Follower(_) => "reads on a follower",
        };
        self.with_connection(what, |db| {
            let (began_at, uptime) = (self.world.now(), self.client.process.uptime());
            let floor = self.floor.load(Relaxed);
            let seen = self.query(db)?;
            if self.client.process.is_dead() {
                return Ok(());
            }
            self.trace(format_args!("reads {seen:?}"));
            self.world.count(what);
            (self.check_read(seen, floor, began_at, uptime)).map_err(Stop::Violation)
        })
    }

    fn check_read(
        &self,
        seen: Seen,
        floor: usize,
        began_at: Duration,
        uptime: Duration,
    ) -> Result<()> {
        let (setup, number) = (&self.world.setup, seen.number);
        let mut history = self.world.history.lock();
        history.observe(seen, self.world.now())?;
        ensure!(
            number >= floor,
            "prefix: a read went back to commit {number}, from {floor}"
        );
        self.floor.fetch_max(number, Relaxed);
        if self.is_follower() {
            return Ok(());
        }
        let account = self.world.server.lock().accounts[self.client.account];
        let silence = uptime.saturating_sub(account.last_sign);
        ensure!(
            silence < setup.lease * 4 / 5,
            "lease: a primary answered {silence:?} after its last sign of life"
        );
        let known = history.confirmed_before(began_at);
        ensure!(
            number >= known || account.was_forced_out,
            "stale: a primary showed commit {number}, after {known} was known to be durable"
        );
        Ok(())
    }

    /// For a session that has reached the position of this commit.
    pub fn expect(&self, token: Token) {
        let number = self.world.history.lock().number(token);
        self.floor.fetch_max(number, Relaxed);
    }

    /// Makes a call on a new thread. Until that has begun, it does not keep the store open.
    pub fn call_soon(self: &Arc<Self>, call: impl FnOnce(&Self) -> Result<()> + Send + 'static) {
        let this = Arc::downgrade(self);
        self.client.process.spawn(Box::new(move || {
            if let Some(session) = this.upgrade() {
                session.world.check(|| call(&session));
            }
        }));
    }

    /// Makes a call on this thread. The process must not be frozen.
    pub fn call_here(&self, call: fn(&Self) -> Result<()>) -> Result<()> {
        self.client.process.enter(|| call(self))
    }

    pub fn write(&self) -> Result<()> {
        let (world, started_at) = (&self.world, self.world.now());
        self.with_connection("commits", |db| {
            let txn = self.timed(TURNSTILE, || db.begin())?;
            let seen = self.query(&txn)?;
            let token = (world.history.lock().attempt_after(seen)).map_err(Stop::Violation)?;
            let committed = self.update(txn, seen.number + 1, token);
            match committed {
                _ if self.client.process.is_dead() => Ok(()),
                Ok(position) => {
                    self.trace(format_args!("commits {} at {position}", seen.number + 1));
                    world.count("commits");
                    let commit = Acknowledged {
                        token,
                        position,
                        started_at,
                        slot: world.server.lock().head(),
                    };
                    (world.history.lock().acknowledge(commit, world.now())).map_err(Stop::Violation)
                }
                Err(Stop::Store(error)) if error.kind() != ErrorKind::OutcomeUnknown => {
                    world.history.lock().refuse(token);
                    Err(Stop::Store(error))
                }
                Err(stop) => Err(stop),
            }
        })
    }

    fn update(
        &self,
        txn: pagewake::Transaction<'_>,
        number: usize,
        token: Token,
    ) -> Result<Position, Stop> {
        for (sql, key) in [
            ("UPDATE head SET number = ?1, token = ?2", number),
            ("UPDATE ring SET token = ?2 WHERE slot = ?1", number % RING),
        ] {
            let values = (key as i64, token as i64);
            self.timed(Duration::ZERO, || txn.prepare_cached(sql)?.execute(values))?;
        }
        let way = self.world.timeline.random().u8(..4);
        if way > 1 {
            return self.timed(Duration::ZERO, || txn.commit());
        }
        let commit = self.timed(Duration::ZERO, || txn.start_commit())?;
        self.timed(Duration::ZERO, || match way {
            0 => commit.wait(),
            _ => await_commit(&self.client.process, commit),
        })
    }

    /// Two snapshots, with commits before each, let the log be trimmed up to the first.
    pub fn outrun_others(&self) -> Result<()> {
        (0..2).try_for_each(|_| self.write().and_then(|()| self.snapshot()))
    }

    pub fn snapshot(&self) -> Result<()> {
        match self.store().map(Store::snapshot) {
            Some(Err(error)) => tolerate(&error),
            _ => Ok(()),
        }
    }
}

struct Alarm(Arc<Process>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.raise(Signal::of(&*self));
    }
}

fn await_commit(process: &Arc<Process>, commit: Commit) -> pagewake::Result<Position> {
    let (alarm, mut commit) = (Arc::new(Alarm(process.clone())), pin!(commit));
    let waker = Waker::from(alarm.clone());
    loop {
        match commit.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            // No task of a dead process would wake it.
            Poll::Pending if process.is_dead() => process.sleep(Duration::from_secs(1)),
            Poll::Pending => process.wait(Some(Signal::of(&*alarm)), NEVER),
        }
    }
}
