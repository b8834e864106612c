//! What all threads of one server share: its node, and who is connected.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use pagewake_client::protocol::{Settings, Tenure};
use pagewake_client::{Board, SlotState};
use parking_lot::{Condvar, Mutex, RwLock};

use super::node::Node;
use crate::context::{StoreContext, Witnessed};
use crate::error::ErrorKind;

const POLL: Duration = Duration::from_millis(1);

pub struct Registry {
    pub id: u64,
    /// The process is there only to serve.
    pub is_on_demand: bool,
    pub witnessed: Arc<Witnessed>,
    pub phase: Mutex<Phase>,
    pub changed: Condvar,
    clients: RwLock<Vec<Weak<Client>>>,
    /// Sessions' threads that have not yet let go of the node.
    pub running: AtomicU64,
    /// A client wants this process to end, so that another can start.
    pub should_end: AtomicBool,
    /// Some session has read under a shared lock, so writers do not take the exclusive one early.
    pub has_locking_readers: AtomicBool,
    /// How long the last commit waited for the log.
    pub commit_micros: AtomicU64,
}

#[derive(Clone)]
pub enum Phase {
    Opening,
    Serving(Node),
    /// Open transactions may finish.
    Draining(Node),
    Closing,
    /// The directory is free.
    Closed,
}

/// A session, as other threads see it.
pub struct Client {
    pub process: u64,
    pub settings: Settings,
    pub board: Board,
    pub stream: UnixStream,
    /// The database of each slot.
    pub names: Mutex<Vec<Option<Arc<str>>>>,
}

impl Client {
    /// Its thread finishes the request in hand, and then ends.
    pub fn dismiss(&self) {
        self.board.close();
        let _ = self.stream.shutdown(Shutdown::Read);
    }

    /// With this, its process can succeed this one without waiting for the lease.
    pub fn show_tenure(&self, node: &Node) {
        if let (Node::Primary(_), Some(lock)) = (node, node.context().lock_file) {
            let writer = node.tip().chain.writer.0;
            self.board.set_tenure(Tenure { writer, lock });
        }
    }

    /// A reader can go elsewhere, and so does not keep a standby from taking over.
    pub fn needs(&self, node: &Node) -> bool {
        !self.settings.read_only
            || node.context().lock().is_none()
            || self.board.has_any(SlotState::InTransaction)
    }
}

impl Registry {
    pub fn new(context: &StoreContext) -> Self {
        Self {
            id: context.config.environment.random(),
            is_on_demand: context.config.is_on_demand,
            witnessed: context.witnessed.clone(),
            phase: Mutex::new(Phase::Opening),
            changed: Condvar::new(),
            clients: RwLock::default(),
            running: AtomicU64::new(0),
            should_end: false.into(),
            has_locking_readers: false.into(),
            commit_micros: AtomicU64::new(0),
        }
    }

    pub fn enter(&self, phase: Phase) {
        let earlier = std::mem::replace(&mut *self.phase.lock(), phase);
        self.changed.notify_all();
        drop(earlier);
    }

    /// The node, and whether it is draining.
    pub fn node(&self) -> Option<(Node, bool)> {
        match &*self.phase.lock() {
            Phase::Serving(node) => Some((node.clone(), false)),
            Phase::Draining(node) => Some((node.clone(), true)),
            _ => None,
        }
    }

    /// Whether this process is about to end, after which its clients start another.
    pub fn is_making_way(&self, node: &Node) -> bool {
        let is_fenced = || (node.check_running()).is_err_and(|e| e.kind() == ErrorKind::Fenced);
        self.is_on_demand && (self.should_end.load(Ordering::SeqCst) || is_fenced())
    }

    pub fn add(&self, client: &Arc<Client>) {
        let mut clients = self.clients.write();
        clients.retain(|client| client.strong_count() > 0);
        clients.push(Arc::downgrade(client));
    }

    /// Whether any client has ever come. The last one's entry is never cleared away.
    pub fn was_visited(&self) -> bool {
        !self.clients.read().is_empty()
    }

    pub fn clients(&self) -> Vec<Arc<Client>> {
        let clients = self.clients.read();
        clients.iter().filter_map(Weak::upgrade).collect()
    }

    /// Puts the versions before this one out of date.
    pub fn announce(&self, version: u64) {
        for client in self.clients.read().iter().filter_map(Weak::upgrade) {
            client.board.announce(version);
        }
    }

    /// Whether another process has a connection to this database.
    pub fn is_in_use(&self, name: &str) -> bool {
        self.clients().iter().any(|client| {
            let is_it = |(slot, found): (usize, &Option<Arc<str>>)| {
                found.as_deref() == Some(name) && client.board.is(slot, SlotState::Open)
            };
            client.names.lock().iter().enumerate().any(is_it)
        })
    }
}

/// Returns whether it came true in time.
pub fn wait_until(limit: Duration, is_done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        if start.elapsed() >= limit {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}
