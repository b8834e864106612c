//! The nodes of a run, the calls that clients make on them, and the check that they recover.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use pagewake::{ErrorKind, Position, internals};

use super::node::{Duty, Ending, Node};
use super::session::{Role, Session};
use super::time::process::Process;
use super::time::timeline::NEVER;
use super::world::World;

pub type Fit = fn(&Session) -> bool;
pub type Call = fn(&Session) -> Result<()>;

#[derive(Clone)]
pub struct Nodes {
    pub world: Arc<World>,
    /// The process of the simulation's own threads.
    pub manager: Arc<Process>,
    pub all: Arc<[Arc<Node>]>,
}

impl Nodes {
    /// A primary, two standbys and a reader.
    pub fn start(world: &Arc<World>, manager: &Arc<Process>) -> Result<Self> {
        let first = Node::start(world, manager, "a", Duty::Open)?;
        let session = loop {
            match first.session() {
                Some(session) => break session,
                None => manager.wait_until(Some(world.change()), NEVER),
            };
        };
        session.client.process.enter(|| session.create_tables())?;
        let mut all = vec![first];
        for (name, duty) in [("b", Duty::Promote), ("c", Duty::Follow), ("r", Duty::Read)] {
            all.push(Node::start(world, manager, name, duty)?);
        }
        let nodes = Self {
            world: world.clone(),
            manager: manager.clone(),
            all: all.into(),
        };
        let shared = nodes.clone();
        manager.start_now(move || shared.probe_takeovers());
        Ok(nodes)
    }

    fn sessions(&self) -> impl Iterator<Item = Arc<Session>> {
        self.all.iter().filter_map(|node| node.session())
    }

    pub fn writer(&self) -> Option<Arc<Session>> {
        self.sessions().find(|session| session.is_writer())
    }

    /// The duty with which a node is to come back. One standby at most does not try to take over.
    pub fn next_duty(&self, node: &Node, rng: &mut Rng) -> Duty {
        let is_idle = |other: &Arc<Node>| other.duty() == Duty::Follow;
        match node.duty() {
            duty @ (Duty::Read | Duty::Follow) => duty,
            _ if rng.u8(..8) == 0 => Duty::Open,
            _ if !self.all.iter().any(is_idle) && rng.u8(..4) > 0 => Duty::Follow,
            _ => Duty::Promote,
        }
    }

    /// After `delay`, makes `call` on one of the nodes that `fit` by then.
    pub fn call_after(&self, delay: Duration, fit: Fit, call: Call) {
        let nodes = self.clone();
        self.world.timeline.after(delay, move || {
            let fitting = Vec::from_iter(nodes.sessions().filter(|session| fit(session)));
            if let Some(session) = nodes.world.timeline.random().choice(&fitting) {
                session.call_soon(call);
            }
        });
    }

    /// A stale read is most likely right after a takeover. So after every other one, a client
    /// commits on the new primary at once, and then reads on the old.
    fn probe_takeovers(&self) {
        let mut known = None;
        while !self.manager.is_dead() {
            self.manager.wait_until(Some(self.world.change()), NEVER);
            let Some(writer) = self.writer() else {
                continue;
            };
            let account = Some(writer.client.account);
            if std::mem::replace(&mut known, account) != account
                && self.world.timeline.random().bool()
            {
                let nodes = self.clone();
                writer.call_soon(move |writer| {
                    writer.write()?;
                    nodes.call_after(Duration::ZERO, Session::is_replaced, Session::read);
                    Ok(())
                });
            }
        }
    }

    /// With no fault left, a commit must be acknowledged within the bound. Within as long again,
    /// every node must be back, every other primary must have stopped, and every follower must
    /// show that commit.
    pub fn settle(&self, rng: &mut Rng) -> Result<()> {
        let (world, calm_since) = (&self.world, self.world.now());
        let bound = world.setup.progress_bound();
        let commit = self.within(bound, "no commit was acknowledged", rng, || {
            if let Some(writer) = self.writer() {
                writer.call_here(Session::write)?;
            }
            let last = world.history.lock().acknowledged.last().copied();
            Ok(last.filter(|last| last.started_at >= calm_since))
        })?;
        let failure = "a node has not caught up, or a replaced primary has not stopped";
        self.within(bound, failure, rng, || self.have_reached(commit.position))?;
        for session in self.sessions().filter(|_| rng.u8(..3) == 0) {
            session.expect(commit.token);
            session.call_here(Session::read)?;
        }
        world.history.lock().check_refused()
    }

    fn within<T>(
        &self,
        bound: Duration,
        failure: &str,
        rng: &mut Rng,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (setup, deadline) = (&self.world.setup, self.world.now() + bound);
        let mut pause = setup.latency * 2;
        loop {
            self.restart_fenced(rng)?;
            let outcome = attempt()?;
            let now = self.world.now();
            ensure!(now <= deadline, "progress: {failure} within {bound:?}");
            if let Some(outcome) = outcome {
                return Ok(outcome);
            }
            (self.manager).wait_until(Some(self.world.change()), now + pause);
            pause = (pause * 4).min(setup.lease / 4);
        }
    }

    /// Nothing but a takeover may stop a primary, and nothing at all a follower.
    fn restart_fenced(&self, rng: &mut Rng) -> Result<()> {
        for node in self.all.iter() {
            let Some(session) = node.session() else {
                continue;
            };
            match &session.role {
                Role::Primary(store) => match internals::check_running(store) {
                    Ok(()) => {}
                    Err(error) if error.kind() == ErrorKind::Fenced => {
                        node.end(Ending::Close, self.next_duty(node, rng), Duration::ZERO)
                    }
                    Err(error) => bail!("healing: a primary has stopped: {error:?}"),
                },
                Role::Follower(standby) if matches!(node.duty(), Duty::Read | Duty::Follow) => {
                    if let Err(error) = standby.check() {
                        bail!("healing: a follower has stopped: {error:?}");
                    }
                }
                Role::Follower(_) => {}
            }
        }
        Ok(())
    }

    fn have_reached(&self, position: Position) -> Result<Option<()>> {
        let (mut reached, mut has_writer) = (0, false);
        for session in self.sessions() {
            match &session.role {
                Role::Follower(standby) => reached += usize::from(standby.position() >= position),
                Role::Primary(_) if session.is_writer() => has_writer = true,
                Role::Primary(_) => session.call_here(Session::read)?,
            }
        }
        Ok((has_writer && reached + 1 == self.all.len()).then_some(()))
    }

    pub fn shut_down(&self) {
        for node in self.all.iter() {
            node.end(Ending::Kill, Duty::Read, NEVER);
        }
    }
}
