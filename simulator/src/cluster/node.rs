//! A machine whose program is started again whenever it ends, as a service manager would.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use pagewake::{Standby, Store, internals};
use pagewake_recoverylog::Environment;
use pagewake_recoverylog::scheduler::Signal;
use parking_lot::Mutex;

use super::network::client::Client;
use super::session::{Role, Session, tolerate};
use super::time::process::Process;
use super::time::timeline::NEVER;
use super::world::{Machine, World};

/// What a program does. A node's can be changed while it is [`Duty::Follow`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Duty {
    Read,
    /// A standby that does not try to take over.
    Follow,
    /// A standby that takes over when the primary is gone.
    Promote,
    /// A standby that fences the primary.
    TakeOver,
    /// Opens the store as its primary, unless there is a live one.
    Open,
    /// The same, and fences a live one.
    OpenByForce,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Close,
    Kill,
    KillAndLoseDirectory,
}

struct State {
    client: Option<Client>,
    session: Option<Arc<Session>>,
    duty: Duty,
    ending: Option<Ending>,
    next_duty: Duty,
    /// A true time.
    down_until: Duration,
}

pub struct Node {
    pub machine: Machine,
    world: Arc<World>,
    state: Mutex<State>,
}

impl Node {
    /// `manager` is a process that no fault touches.
    pub fn start(
        world: &Arc<World>,
        manager: &Arc<Process>,
        name: &str,
        duty: Duty,
    ) -> Result<Arc<Self>> {
        let node = Arc::new(Self {
            machine: world.machine(name)?,
            world: world.clone(),
            state: Mutex::new(State {
                client: None,
                session: None,
                duty,
                ending: None,
                next_duty: duty,
                down_until: Duration::ZERO,
            }),
        });
        let (this, own) = (node.clone(), manager.clone());
        manager.start_now(move || this.world.check(|| this.manage(&own)));
        Ok(node)
    }

    /// `None` while it is starting or ending.
    pub fn session(&self) -> Option<Arc<Session>> {
        let state = self.state.lock();
        state.session.clone().filter(|_| state.ending.is_none())
    }

    pub fn process(&self) -> Option<Arc<Process>> {
        Some(self.state.lock().client.as_ref()?.process.clone())
    }

    /// The duty that it has, or will have once it has started again.
    pub fn duty(&self) -> Duty {
        let state = self.state.lock();
        match state.client.is_some() && state.ending.is_none() {
            true => state.duty,
            false => state.next_duty,
        }
    }

    pub fn reassign(&self, duty: Duty) {
        self.state.lock().duty = duty;
        self.world.timeline.raise(Signal::of(&self.state));
    }

    /// Ends the program, which starts again with the duty `next`, but not before `down_until`.
    pub fn end(&self, ending: Ending, next: Duty, down_until: Duration) {
        let mut state = self.state.lock();
        (state.next_duty, state.down_until) = (next, down_until);
        let Some(client) = state.client.clone() else {
            return;
        };
        if ending == Ending::Close && state.ending.is_some() {
            return;
        }
        state.ending = Some(ending);
        if ending != Ending::Close {
            client.process.kill();
        }
        self.world.timeline.raise(Signal::of(&self.state));
        // The program's own thread may be waiting for its promotion.
        if let Some(session) = state.session.clone() {
            client.process.start_now(move || match &session.role {
                Role::Follower(standby) if ending == Ending::Close => drop(standby.clone().close()),
                Role::Follower(standby) => internals::crash_standby(standby),
                Role::Primary(_) => {}
            });
        }
    }

    fn manage(&self, manager: &Process) -> Result<()> {
        while !manager.is_dead() {
            let client = self.world.start_process(&self.machine);
            let mut state = self.state.lock();
            let duty = state.next_duty;
            (state.client, state.duty, state.ending) = (Some(client.clone()), duty, None);
            if duty != Duty::Read && duty != Duty::Follow {
                state.next_duty = Duty::Promote;
            }
            drop(state);
            self.trace(&client, format_args!("starts, to {duty:?}"));
            client.process.enter(|| {
                let outcome = self.live(&client, duty);
                let session = self.state.lock().session.take();
                client.process.kill();
                drop(session);
                outcome
            })?;
            manager.join(&client.process);
            self.trace(&client, format_args!("has ended"));
            self.state.lock().client = None;
            let ending = self.state.lock().ending;
            if ending == Some(Ending::KillAndLoseDirectory) && duty != Duty::Read {
                std::fs::remove_dir_all(&self.machine.directory)?;
            }
            manager.sleep(self.world.setup.lease / 16);
            self.stay_down(manager);
        }
        Ok(())
    }

    fn stay_down(&self, manager: &Process) {
        let until = || self.state.lock().down_until;
        while self.world.now() < until() && !manager.is_dead() {
            manager.wait_until(None, until());
        }
    }

    fn trace(&self, client: &Client, what: std::fmt::Arguments<'_>) {
        let (account, name) = (client.account, &self.machine.name);
        (self.world).trace(format_args!("process {account} on {name} {what}"));
    }

    fn live(&self, client: &Client, duty: Duty) -> Result<()> {
        let (world, started_at) = (&self.world, self.world.now());
        let builder = world.builder(&self.machine, client, world.setup.dirty_bytes);
        let opened = match duty {
            Duty::Read => builder.open_read_only().map(Role::Follower),
            Duty::Open => builder.open().map(Role::Primary),
            Duty::OpenByForce => {
                (self.by_force(client, || builder.takeover(true).open())).map(Role::Primary)
            }
            _ => builder.open_standby().map(Role::Follower),
        };
        let store = match opened {
            Ok(Role::Primary(store)) => Some(store),
            Ok(Role::Follower(standby)) => self.follow(client, standby, started_at)?,
            Err(error) => {
                self.trace(client, format_args!("cannot open: {error:?}"));
                return tolerate(&error);
            }
        };
        store.map_or(Ok(()), |store| self.lead(client, store))
    }

    fn by_force<T>(&self, client: &Client, take_over: impl FnOnce() -> T) -> T {
        self.world.server.lock().accounts[client.account].is_forcing = true;
        take_over()
    }

    fn publish(&self, client: &Client, role: Role, opened_at: Duration) {
        let session = Session::new(&self.world, client, role, opened_at);
        let earlier = self.state.lock().session.replace(session);
        self.world.timeline.raise(self.world.change());
        drop(earlier);
    }

    /// Waits until the program is told to end, or `is_over` holds for its duty.
    fn wait(&self, client: &Client, is_over: impl Fn(Duty) -> bool) -> (Option<Ending>, Duty) {
        loop {
            let state = self.state.lock();
            if state.ending.is_some() || is_over(state.duty) {
                return (state.ending, state.duty);
            }
            drop(state);
            (client.process).wait_until(Some(Signal::of(&self.state)), NEVER);
        }
    }

    fn follow(
        &self,
        client: &Client,
        standby: Standby,
        opened_at: Duration,
    ) -> Result<Option<Store>> {
        self.publish(client, Role::Follower(standby.clone()), opened_at);
        let (ending, duty) = self.wait(client, |duty| duty != Duty::Read && duty != Duty::Follow);
        let promoted = match (ending, duty) {
            (Some(Ending::Close), _) => standby.close().map(|()| None),
            (Some(_), _) => {
                internals::crash_standby(&standby);
                Ok(None)
            }
            (None, Duty::TakeOver) => self.by_force(client, || standby.take_over()).map(Some),
            (None, _) => standby.promote().map(Some),
        };
        promoted.or_else(|error| {
            self.trace(client, format_args!("stops following: {error:?}"));
            if duty == Duty::Promote && self.state.lock().ending.is_none() {
                bail!("healing: a standby gave up waiting to be promoted: {error:?}");
            }
            tolerate(&error).map(|()| None)
        })
    }

    fn lead(&self, client: &Client, store: Store) -> Result<()> {
        self.trace(client, format_args!("is the primary"));
        self.publish(client, Role::Primary(store.clone()), Duration::ZERO);
        if self.wait(client, |_| false).0 != Some(Ending::Close) {
            internals::crash(&store);
            return Ok(());
        }
        store.close().or_else(|error| tolerate(&error))
    }
}
