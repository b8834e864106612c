//! A store that another process owns.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pagewake_client::protocol::Call;
use pagewake_client::{Failure, Link, Router, Session, Started, Stores};
use pagewake_recoverylog::Position;
use pagewake_vfs::{Block, Blocks, FileStat, View, names};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::connector::Connector;
use super::owner::{Owner, Refusal};
use super::status::{Counters, Status};
use crate::config::Config;
use crate::directory::Directory;
use crate::error::{Error, ErrorKind, Result};
use crate::settings;
use crate::tools::export::export;
use crate::tools::import::{Source, import};

/// Dropping it waits for its commits.
pub struct Joined {
    pub link: Arc<Link>,
    pub connector: Arc<Connector>,
    config: Config,
    /// This process, once it has succeeded an owner. Its connections go on through the socket.
    successor: Arc<Mutex<Option<Arc<Owner>>>>,
    position: AtomicU64,
}

/// Which process has the store open.
#[derive(Clone)]
pub enum Backing {
    Owner(Arc<Owner>),
    Joined(Arc<Joined>),
}

impl Backing {
    /// Joins the directory's owner, or else becomes it.
    pub fn open(config: Config) -> Result<Self> {
        if !config.is_shared() {
            return Ok(Self::Owner(Owner::open(&config)?));
        }
        config.check()?;
        let successor = Arc::new(Mutex::new(None));
        let (template, place) = (config.clone(), successor.clone());
        let succeed = move |settings: &_| {
            let mut config = template.clone();
            settings::apply(settings, &mut config)?;
            let owner = Owner::open(&config).map_err(|refusal| Failure::from(&refusal))?;
            let earlier = place.lock().replace(owner);
            drop(earlier);
            Ok(Started::InStore)
        };
        let link = Link::new(settings::of(&config)?, Box::new(succeed));
        // Its own error has a source, which one from another process cannot have.
        let mut own_error = None;
        let owned = link.join_or(|| {
            Owner::open(&config).map_err(|refusal| {
                let failure = Failure::from(&refusal);
                if let Refusal::Failed(error) = refusal {
                    own_error = Some(error);
                }
                failure
            })
        });
        let owned = owned.map_err(|failure| own_error.unwrap_or_else(|| failure.into()))?;
        Ok(owned.map(Self::Owner).unwrap_or_else(|| {
            Self::Joined(Arc::new(Joined {
                connector: Connector::new(Arc::new(Router(Stores::One(link.clone())))),
                link,
                config,
                successor,
                position: AtomicU64::new(0),
            }))
        }))
    }
}

impl Joined {
    pub fn session(&self) -> Session {
        Session::new(&self.link)
    }

    /// If no owner answers, the last position that one has given.
    pub fn position(&self) -> Position {
        let told = self.session().state().map_or(0, |state| state.position);
        Position::new(self.position.fetch_max(told, Ordering::Relaxed).max(told))
    }

    pub fn check(&self) -> Result<()> {
        let state = self.session().state()?;
        match state.fault {
            Some(fault) => Err(fault.into()),
            None if state.role == "primary" => Ok(()),
            None => Err(pagewake_vfs::VfsError::Standby.into()),
        }
    }

    pub fn snapshot(&self) -> Result<Position> {
        Ok(Position::new(self.session().position(Call::Snapshot)?))
    }

    pub fn remove_database(&self, name: &str) -> Result<()> {
        let name = names::database(name)?.into();
        Ok(self.session().call(Call::Remove(name)).map(drop)?)
    }

    pub fn status(&self) -> Result<Status> {
        self.ask(Call::Status)
    }

    pub fn counters(&self) -> Counters {
        self.ask(Call::Counters).unwrap_or_default()
    }

    fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        serde_json::from_value(self.session().json(call)?).map_err(|cause| {
            let why = "the process that owns the store runs another version of Pagewake";
            Error::new(ErrorKind::Config, format_args!("{why}: {cause}"))
        })
    }

    pub fn export(&self, name: &str, file: &Path) -> Result<u64> {
        let name = names::database(name)?;
        let reading = Reading(Mutex::new(self.session().read_database(name)?), name.into());
        export(Arc::new(reading), name, file, &self.config.progress)
    }

    pub fn import(&self, name: &str, source: Source) -> Result<u64> {
        let (name, directory) = (
            names::database(name)?,
            Directory::new(self.link.directory())?,
        );
        import(&directory, &self.config.progress, source, |next| {
            self.session().load(name, next)
        })
    }

    pub fn close(&self) -> Result<()> {
        let mut pipelined = self.link.take_pipelined().into_iter();
        let waited = pipelined.try_for_each(|commit| self.session().wait(&commit));
        self.link.close();
        self.link.leave();
        let successor = self.successor.lock().take();
        let closed = successor.map_or(Ok(()), |owner| owner.close());
        waited.map_err(Error::from).and(closed)
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if self.link.check_open().is_ok()
            && let Err(error) = self.close()
        {
            tracing::warn!("the store did not close cleanly: {error}");
        }
    }
}

/// One database as of its last commit, as if it were the store's only file.
struct Reading(Mutex<pagewake_client::Reading>, String);

impl Blocks for Reading {
    fn block(&self, _: &str, index: u64) -> pagewake_vfs::Result<Option<Block>> {
        Ok(Some(self.0.lock().block(index)?))
    }
}

impl View for Reading {
    fn version(&self) -> u64 {
        0
    }

    fn stat(&self, name: &str) -> Option<FileStat> {
        let (generation, size) = (0, self.0.lock().size());
        (name == self.1 && size > 0).then_some(FileStat { generation, size })
    }
}
