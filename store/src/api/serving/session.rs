//! One session's thread: admits the client, and then answers its requests one by one.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pagewake_client::channel::Channel;
use pagewake_client::protocol::{Reply, Request, Settings, Welcome};
use pagewake_client::spin::Spin;
use pagewake_client::{Board, Failure, FailureKind, SlotState};
use pagewake_recoverylog::catch_panic;
use pagewake_vfs::{Lock, Ticket, Volume};

use super::admission::{Seat, admit};
use super::node::Node;
use super::registry::{Client, Phase, Registry, wait_until};
use super::state::{Result, Session, standby};
use crate::primary::waiting::{in_call, limit_calls};

/// How often a waiting client hears from the owner, and an idle one's versions are let go. It is
/// far longer than a client trusts its board.
const TICK: Duration = Duration::from_secs(1);
/// How long a standby that is taking over keeps a writer waiting at most. After that, the log is
/// probably down, and the client is told that the owner is a standby.
const PROMOTION_WAIT: Duration = Duration::from_secs(5);
const LEAVE_WAIT: Duration = Duration::from_secs(2);

pub fn run(registry: &Arc<Registry>, stream: UnixStream) {
    let mut channel = Channel::new(stream);
    let mut converse = || {
        channel.stream()?.set_read_timeout(Some(TICK))?;
        let board = channel.greet()?;
        match channel.receive_patiently()? {
            Request::Hello { process, settings } => {
                welcome(registry, &mut channel, (process, *settings, board))
            }
            Request::Leave { process } => {
                leave(registry, process);
                Ok(())
            }
            _ => Ok(()),
        }
    };
    if let Err(error) = converse()
        && error.kind() != io::ErrorKind::UnexpectedEof
    {
        tracing::debug!(%error, "another process's session has ended");
    }
}

fn leave(registry: &Registry, process: u64) {
    let is_theirs = |client: &Arc<Client>| client.process == process;
    let theirs = registry.clients().into_iter().filter(is_theirs);
    theirs.for_each(|client| client.dismiss());
    wait_until(LEAVE_WAIT, || !registry.clients().iter().any(is_theirs));
    let is_needed = match &*registry.phase.lock() {
        Phase::Opening => true,
        Phase::Serving(node) => registry.clients().iter().any(|client| client.needs(node)),
        _ => false,
    };
    if registry.is_on_demand && !is_needed {
        registry.should_end.store(true, Ordering::SeqCst);
        let mut phase = registry.phase.lock();
        (registry.changed).wait_while(&mut phase, |phase| !matches!(phase, Phase::Closed));
    }
}

fn welcome(
    registry: &Arc<Registry>,
    channel: &mut Channel,
    (process, settings, board): (u64, Settings, Board),
) -> io::Result<()> {
    let _seat = match Seat::take() {
        Ok(seat) => seat,
        Err(refusal) => return channel.send(&Reply::Failed(refusal.into()), &[]),
    };
    // This node may be waiting for the lease of the owner that the client has lost.
    registry.witnessed.lock().extend(settings.succeeds);
    let client = Arc::new(Client {
        process,
        settings,
        board,
        stream: channel.stream()?.try_clone()?,
        names: Default::default(),
    });
    let arrived = Instant::now();
    let patience = PROMOTION_WAIT.min(client.settings.commit_timeout());
    let is_too_early = |node: &Node| {
        !client.settings.read_only && node.is_taking_over() && arrived.elapsed() < patience
    };
    let node = loop {
        let mut phase = registry.phase.lock();
        match &*phase {
            // Both are noted under this lock, so that a server that stops does not miss them.
            Phase::Serving(node) if !registry.is_making_way(node) && !is_too_early(node) => {
                registry.add(&client);
                registry.running.fetch_add(1, Ordering::SeqCst);
                break node.clone();
            }
            Phase::Closed => return Ok(()),
            _ => {}
        }
        if registry.changed.wait_for(&mut phase, TICK).timed_out() {
            drop(phase);
            channel.send(&Reply::Pending, &[])?;
        }
    };
    scopeguard::defer! {
        registry.running.fetch_sub(1, Ordering::SeqCst);
    }
    client.show_tenure(&node);
    limit_calls(client.settings.commit_timeout());
    match introduce(registry, node, &client.settings) {
        Ok(None) => return Ok(()),
        Ok(Some(welcome)) => channel.send(&Reply::Welcome(welcome), &[])?,
        Err(failure) => return channel.send(&Reply::Failed(failure), &[]),
    }
    let mut session = Session {
        registry: registry.clone(),
        client,
        slots: Vec::new(),
        feed: None,
        pipelined: 0,
        hold: None,
        payload: Vec::new(),
    };
    let served = catch_panic(|| session.serve(channel));
    if let (Err(bug), Some((Node::Primary(local), _))) = (&served, registry.node()) {
        local.open.primary.poison(&bug.to_string());
    }
    session.finish();
    served.unwrap_or(Ok(()))
}

/// `None` if the client is to find the next owner.
fn introduce(registry: &Registry, node: Node, settings: &Settings) -> Result<Option<Welcome>> {
    admit(registry, &node, settings)?;
    let tip = node.tip();
    let welcome = Welcome {
        owner: registry.id,
        store: (!tip.is_start()).then(|| tip.store.to_string()),
    };
    Ok((!registry.is_making_way(&node)).then_some(welcome))
}

impl Session {
    fn serve(&mut self, channel: &mut Channel) -> io::Result<()> {
        let mut spin = Spin::for_messages();
        loop {
            channel.expect_soon(&mut spin);
            if !channel.wait()? {
                self.rest();
                continue;
            }
            let request = channel.receive_patiently()?;
            let Some((node, is_draining)) = self.registry.node() else {
                return Ok(());
            };
            let is_commit = matches!(request, Request::Commit { .. });
            if is_draining && self.is_new_transaction(&request) {
                return Ok(());
            }
            self.payload.clear();
            let outcome = in_call(|| self.answer(&node, request, channel.payload()));
            let outcome = outcome.map_err(|failure| match (failure.kind, &node) {
                (FailureKind::Damaged, Node::Primary(local)) if !is_commit => {
                    (local.open.primary.fenced_instead()).map_or(failure, Failure::from)
                }
                _ => failure,
            });
            self.note_progress(&node);
            let is_failed = matches!(outcome, Err(_) | Ok(Some(Reply::State(_))));
            match outcome {
                // The client asks the next owner.
                Err(failure) if failure.kind == FailureKind::Gone => return Ok(()),
                _ if is_failed && !is_commit && self.registry.is_making_way(&node) => return Ok(()),
                Ok(None) => {}
                Ok(Some(reply)) => channel.send(&reply, &self.payload)?,
                Err(failure) => channel.send(&Reply::Failed(failure), &[])?,
            }
        }
    }

    fn is_new_transaction(&self, request: &Request) -> bool {
        let Request::Begin(begin) = request else {
            return false;
        };
        let mut others = (0..self.slots.len()).filter(|index| *index != begin.slot);
        !others.any(|index| self.client.board.is(index, SlotState::InTransaction))
    }

    fn answer(&mut self, node: &Node, request: Request, bytes: &[u8]) -> Result<Option<Reply>> {
        let primary = || match node {
            Node::Primary(local) => Ok(local),
            Node::Following(_) => Err(standby()),
        };
        let gone = |failure| FailureKind::Gone.saying(failure);
        Ok(Some(match request {
            Request::Begin(begin) => self.begin(node, &begin)?,
            Request::Read { slot, first, count } => self.read(slot, first, count)?,
            Request::Reserve { slot, turn } => self.reserve(primary()?, slot, turn)?,
            Request::Exclude { slot } => self.exclude(slot)?,
            Request::Commit { parts, waits } => self.commit(primary()?, (&parts, bytes), waits)?,
            Request::Call(call) => self.call(node, call)?,
            // These two have no reply, so a fault in them ends the session.
            Request::Write(part) => return self.write(&part, bytes).map(|()| None).map_err(gone),
            Request::Release { slot, goes_on } => {
                let level = if goes_on { Lock::Shared } else { Lock::None };
                self.slot(slot).map_err(gone)?.release(level);
                return Ok(None);
            }
            Request::Hello { .. } | Request::Leave { .. } => Err(gone(Failure::unexpected()))?,
        }))
    }

    fn note_progress(&self, node: &Node) {
        if let Node::Primary(local) = node {
            self.client.board.acknowledge(local.position().get());
        }
    }

    /// An idle client must not keep old pages alive.
    fn rest(&mut self) {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if !self.client.board.is(index, SlotState::InTransaction) {
                slot.pinned = None;
            }
            if !self.client.board.is(index, SlotState::Open) {
                slot.keeper = None;
            }
        }
        if let Some((node, _)) = self.registry.node() {
            self.note_progress(&node);
        }
    }

    /// Releases its locks, and leaves word on the board of how far its commits have come.
    fn finish(mut self) {
        self.client.board.close();
        self.slots.clear();
        self.hold = None;
        if let Some((Node::Primary(local), is_draining)) = self.registry.node() {
            if is_draining {
                let _ = in_call(|| local.open.primary.wait_to_read(Ticket(self.pipelined)));
            }
            self.client.board.acknowledge(local.position().get());
        }
    }
}
