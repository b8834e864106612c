//! The store that a restore, a salvage or a branch makes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagewake_recoverylog::Location;
use pagewake_recoverylog::file::{Fs, RealFs};
use pagewake_vfs::Committed;

use super::export::{pieces, refuse_existing};
use crate::config::{Config, ProgressFn};
use crate::context::StoreContext;
use crate::directory::{Directory, Scratch, create_directory, make_scratch};
use crate::error::{Error, Result};
use crate::pages::version::Version;
use crate::primary::takeover;

/// The store is built in a scratch directory and then renamed, so that an unfinished one is never
/// opened.
pub struct NewStore {
    pub target: PathBuf,
    /// With the directory in which it is built.
    pub config: Config,
    scratch: Scratch,
}

impl NewStore {
    /// Refuses a directory that exists, and a log that holds a store.
    pub fn prepare(mut config: Config) -> Result<Self> {
        config.check()?;
        let directory = Directory::new(&config.directory)?;
        refuse_existing(&directory.path)?;
        (config.create, config.takeover) = (true, false);
        let context = StoreContext::find(config.clone()).map_err(|error| match &config.log {
            Some(_) if error.is_about_key() => log_in_use("of the new store"),
            _ => error,
        })?;
        if context.identify_log()?.is_some() {
            return Err(log_in_use(&context.log_url));
        }
        if context.log_url == Location::directory(&directory.default_log())?.to_string() {
            config.log = None;
        }
        let target = directory.path;
        let parent = target.parent().unwrap_or(&target);
        create_directory(parent)?;
        let scratch = make_scratch(parent)?;
        config.directory = scratch.path().join("store");
        Ok(Self {
            target,
            config,
            scratch,
        })
    }

    /// A place for temporary files, on the new store's disk.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Copies each database as of its last commit, and gives the store its name.
    pub fn fill(self, view: &Arc<Version>, progress: &ProgressFn) -> Result<()> {
        let store = takeover::open(self.config.clone())?;
        let log = store.primary.context.log_url.clone();
        if store.primary.recorder.acknowledged().get() > 1 {
            return Err(log_in_use(&log));
        }
        let copy = move || {
            for name in view.databases() {
                let database = Committed::new(view.clone(), name)?;
                store.vfs.load(name, pieces(&database, progress))?;
            }
            store.close()
        };
        self.finish(&log, copy())
    }

    /// Gives the store its name, if the `work` on its `log` has gone well.
    pub fn finish(self, log: &str, work: Result<()>) -> Result<()> {
        work.map_err(|error| match self.config.log {
            Some(_) => {
                let message = format!("{error}. The new log {log} is incomplete: delete it");
                Error::new(error.kind(), message).caused_by(error)
            }
            None => error,
        })?;
        refuse_existing(&self.target)?;
        let parent = self.target.parent().unwrap_or(&self.target);
        std::fs::rename(&self.config.directory, &self.target)
            .and_then(|()| RealFs.sync_directory(parent))
            .map_err(Error::io("create", &self.target))
    }
}

pub fn log_in_use(log: &str) -> Error {
    Error::config(format!(
        "the log {log} already holds a store, which is never overwritten: name a new log"
    ))
}
