//! Listens on a store's socket, from when its directory is locked until that is free again.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use pagewake_client::SlotState;
use pagewake_client::protocol::LINGER;
use pagewake_client::socket::{self, Rights, SocketFile};
use pagewake_recoverylog::runtime;
use tokio::task::JoinHandle;

use super::node::Node;
use super::registry::{Phase, Registry, wait_until};
use super::session;
use crate::context::StoreContext;
use crate::directory::Lock;
use crate::error::{Error, Result};

/// How long a closing owner waits for other processes' open transactions.
const DRAIN: Duration = Duration::from_secs(2);
/// How soon the socket follows when the directory's rights are widened. Narrowing counts at once.
const RIGHTS_POLL: Duration = Duration::from_secs(1);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Dropping it removes the socket, and only then lets go of the directory.
pub struct Server {
    registry: Arc<Registry>,
    file: SocketFile,
    accepting: JoinHandle<()>,
    lock: Option<Arc<Lock>>,
}

/// How much other processes need an owner that was started on demand.
pub struct Demand {
    /// `None` if no process is connected. Otherwise how long to stay if `uses` stands still.
    pub linger: Option<Duration>,
    pub uses: u64,
    pub was_visited: bool,
    pub should_end: bool,
}

impl Server {
    /// The server of a directory that has just been locked. Clients wait until it has a node.
    pub fn of(context: &StoreContext) -> Result<Option<Self>> {
        let config = &context.config;
        if !config.is_shared() {
            return Ok(None);
        }
        match Self::bind(context, &context.directory.path) {
            Err(error) if !config.is_on_demand => {
                tracing::warn!("{error}, so no other process can use the store meanwhile");
                Ok(None)
            }
            bound => bound.map(Some),
        }
    }

    pub fn bind(context: &StoreContext, directory: &Path) -> Result<Self> {
        let registry = Arc::new(Registry::new(context));
        let start = || {
            let (listener, file) = socket::listen(directory)?;
            let door = Door::new(listener, file.clone()).inspect_err(|_| file.remove())?;
            Ok(Self {
                accepting: runtime::handle().spawn(door.keep_accepting(registry.clone())),
                registry,
                file,
                lock: context.lock(),
            })
        };
        start().map_err(Error::io("listen in", directory))
    }

    pub fn serve(&self, node: Node) {
        self.registry.enter(Phase::Serving(node.clone()));
        // A standby's clients stay when it is promoted.
        (self.registry.clients().iter()).for_each(|client| client.show_tenure(&node));
    }

    pub fn is_in_use(&self, name: &str) -> bool {
        self.registry.is_in_use(name)
    }

    /// False once the directory has been deleted, moved or replaced.
    pub fn is_in_place(&self) -> bool {
        self.file.is_in_place()
    }

    pub fn node(&self) -> Option<Node> {
        self.registry.node().map(|(node, _)| node)
    }

    pub fn demand(&self, node: &Node) -> Demand {
        let mut clients = self.registry.clients();
        clients.retain(|client| client.needs(node));
        let lingers = clients.iter().map(|client| {
            let settings = &client.settings;
            let is_open = client.board.has_any(SlotState::Open);
            match is_open || settings.standby || settings.is_supervised {
                true => Duration::MAX,
                false => settings.linger.unwrap_or(LINGER),
            }
        });
        Demand {
            linger: lingers.max(),
            uses: (clients.iter()).fold(0, |sum, client| client.board.uses().wrapping_add(sum)),
            was_visited: self.registry.was_visited(),
            should_end: self.registry.should_end.load(Ordering::SeqCst),
        }
    }

    pub fn dismiss_all(&self) {
        self.registry
            .clients()
            .iter()
            .for_each(|client| client.dismiss());
    }

    /// Ends every session, after a short wait for open transactions. Clients that come from now on
    /// wait until the server is dropped, and then find the next owner.
    pub fn stop(&self) {
        let registry = &self.registry;
        let Some((node, _)) = registry.node() else {
            return;
        };
        registry.enter(Phase::Draining(node));
        registry.announce(u64::MAX);
        wait_until(DRAIN, || {
            let clients = registry.clients();
            !(clients.iter()).any(|client| client.board.has_any(SlotState::InTransaction))
        });
        self.dismiss_all();
        let has_ended = || registry.running.load(Ordering::SeqCst) == 0;
        // A thread may be writing to a client that is paused.
        while !wait_until(DRAIN, has_ended) {
            for client in registry.clients() {
                let _ = client.stream.shutdown(Shutdown::Both);
            }
        }
        registry.enter(Phase::Closing);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
        self.file.remove();
        self.accepting.abort();
        self.lock = None;
        self.registry.enter(Phase::Closed);
    }
}

struct Door {
    listener: tokio::net::UnixListener,
    file: SocketFile,
    rights: Rights,
}

impl Door {
    fn new(listener: UnixListener, file: SocketFile) -> io::Result<Self> {
        let rights = file.rights()?;
        file.restrict(&rights)?;
        listener.set_nonblocking(true)?;
        // Whoever has connected by now did so under the process's default permissions.
        while listener.accept().is_ok() {}
        let _inside = runtime::handle().enter();
        Ok(Self {
            listener: tokio::net::UnixListener::from_std(listener)?,
            file,
            rights,
        })
    }

    async fn keep_accepting(mut self, registry: Arc<Registry>) {
        loop {
            let accepted = tokio::time::timeout(RIGHTS_POLL, self.listener.accept()).await;
            let is_allowed = self.follow_rights().await;
            let Ok(accepted) = accepted else { continue };
            let started = accepted.and_then(|(stream, _)| {
                let (stream, registry) = (stream.into_std()?, registry.clone());
                stream.set_nonblocking(false)?;
                if is_allowed {
                    let thread = std::thread::Builder::new().name("pagewake-client".into());
                    thread.spawn(move || session::run(&registry, stream))?;
                }
                Ok(())
            });
            if let Err(error) = started {
                tracing::warn!("cannot accept another process's connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }

    /// Returns whether the socket's permissions were right. Clients that are turned away try again.
    async fn follow_rights(&mut self) -> bool {
        match self.file.rights() {
            Ok(rights) if rights == self.rights => return true,
            Ok(rights) if self.file.is_in_place() && self.file.restrict(&rights).is_ok() => {
                let next = || tokio::time::timeout(Duration::ZERO, self.listener.accept());
                while let Ok(Ok(_)) = next().await {}
                self.rights = rights;
            }
            _ => {}
        }
        false
    }
}
