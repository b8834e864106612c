//! A store that this process owns, and serves to the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pagewake_client::protocol::LINGER;
use pagewake_client::{Failure, FailureKind};
use pagewake_vfs::names;
use parking_lot::Mutex;

use super::local::{Local, in_use};
use super::serving::node::Node;
use super::serving::server::Server;
use crate::config::Config;
use crate::context::StoreContext;
use crate::error::{Error, ErrorKind, Result};
use crate::primary::open::OpenPrimary;
use crate::primary::takeover;

/// In the name of a process that was started on demand, and will end when it is idle.
pub const ON_DEMAND: &str = "pagewake serve";
/// How long it takes such a process to end once its last client has died.
const ENDING: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// Dropping it closes the store.
#[derive(derive_more::Deref)]
pub struct Owner {
    #[deref]
    local: Local,
    // After `local`, so that the socket stays until the store has closed.
    pub server: Mutex<Option<Server>>,
}

/// Why a directory could not be opened.
pub enum Refusal {
    /// Another process holds it.
    Taken(Error),
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Refusal> for Error {
    fn from((Refusal::Taken(error) | Refusal::Failed(error)): Refusal) -> Self {
        error
    }
}

impl From<&Refusal> for Failure {
    fn from(refusal: &Refusal) -> Self {
        match refusal {
            Refusal::Taken(error) => FailureKind::Contended.saying(error),
            Refusal::Failed(error) => error.clone().into(),
        }
    }
}

/// Locks the store's directory, and listens in it.
pub fn take_directory(config: Config) -> Result<(StoreContext, Option<Server>), Refusal> {
    let mut context = StoreContext::find(config)?;
    context
        .lock_directory()
        .map_err(|error| match error.kind() {
            ErrorKind::Busy => Refusal::Taken(error),
            _ => Refusal::Failed(error),
        })?;
    let server = Server::of(&context)?;
    Ok((context, server))
}

impl Owner {
    /// If the log's primary is only lingering in another directory, this waits for it to end.
    pub fn open(config: &Config) -> Result<Arc<Self>, Refusal> {
        let start = Instant::now();
        let patience = config.succeeds.map_or(LINGER + ENDING * 2, |_| ENDING / 4);
        loop {
            let (context, server) = take_directory(config.clone())?;
            match takeover::open_locked(context) {
                Err(error)
                    if error.kind() == ErrorKind::Busy
                        && error.to_string().contains(ON_DEMAND)
                        && start.elapsed() < patience =>
                {
                    drop(server);
                    std::thread::sleep(RETRY_PAUSE);
                }
                opened => return Ok(Self::new(opened?, server)),
            }
        }
    }

    pub fn new(open: OpenPrimary, server: Option<Server>) -> Arc<Self> {
        let local = Local::new(open);
        if let Some(server) = &server {
            server.serve(Node::Primary(local.clone()));
        }
        let server = Mutex::new(server);
        Arc::new(Self { local, server })
    }

    pub fn remove_database(&self, name: &str) -> Result<()> {
        let name = names::database(name)?;
        let is_in_use = (self.server.lock().as_ref()).is_some_and(|server| server.is_in_use(name));
        match is_in_use {
            true => Err(in_use(name)),
            false => self.local.remove_database(name),
        }
    }

    pub fn close(&self) -> Result<()> {
        let mut server = self.server.lock();
        server.iter().for_each(Server::stop);
        let closed = self.open.close();
        *server = None;
        closed
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.server.get_mut().iter().for_each(Server::stop);
    }
}
