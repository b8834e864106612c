//! Finds a store's log, and checks that the directory, the log and the snapshots belong together.

use std::sync::Arc;

use pagewake_recoverylog::{
    Backend, Bookmark, DataKey, KeyFault, Location, LogError, Player, StoreId, encrypted,
};

use crate::config::Config;
use crate::context::StoreContext;
use crate::directory::{Directory, Identity};
use crate::error::{Error, Result};
use crate::snapshot::repository::SnapshotRepository;

impl Config {
    /// Connects to the log. Whether the key fits shows in [`StoreContext::identify_log`].
    pub fn open_log(&self, location: &Location) -> Result<Arc<dyn Backend>> {
        let log = (self.backend.clone()).map_or_else(|| location.open_log(), Ok)?;
        let Some(key) = self.key.resolve()? else {
            return Ok(log);
        };
        let data_key = self.data_key.clone().unwrap_or_else(DataKey::generate);
        Ok(encrypted::with_key(log, &key.0, data_key)?)
    }

    /// The directory knows whether its store is encrypted, even if the log is gone.
    pub fn check_key_against(&self, identity: Option<&Identity>) -> Result<()> {
        let bound = identity.filter(|identity| identity.store.is_some());
        let fault = match (bound.map(|bound| bound.encrypted), self.key.resolve()?) {
            (Some(true), None) => KeyFault::Missing,
            (Some(false), Some(_)) => KeyFault::NotEncrypted,
            _ => return Ok(()),
        };
        Err(LogError::from(fault).into())
    }

    /// Has the store that these settings create use `parent`'s data key, so that it can read that
    /// store's snapshots. The user's key that wraps it is the parent's, unless one was given.
    pub fn inherit_data_key(&mut self, parent: &StoreContext) -> Result<()> {
        self.key.default_to(&parent.config.key);
        self.data_key = (parent.log.keyring()).map(|keyring| keyring.data_key().clone());
        if self.key.resolve()?.is_some() != self.data_key.is_some() {
            return Err(Error::config(
                "a branch is encrypted if its parent is, and only then: use `restore` to change that",
            ));
        }
        Ok(())
    }
}

impl StoreContext {
    /// Connects to the log, and writes nothing anywhere.
    pub fn find(config: Config) -> Result<Self> {
        config.check()?;
        let directory = Directory::new(&config.directory)?;
        let identity = directory.identity()?;
        let location = Self::locate_log(&config, &directory, identity.as_ref())?;
        config.check_key_against(identity.as_ref())?;
        let log = config.open_log(&location)?;
        let context = Self::new(config, directory, location, log);
        if let Some(url) = &context.config.snapshots {
            SnapshotRepository::check_choice(&context, url)?;
        }
        let bound = identity.and_then(|identity| Some((identity.store?, identity.log)));
        let (url, path) = (&context.log_url, context.config.directory.display());
        match (context.identify_log(), bound) {
            // The page directory may be past the damage, and recovery checks that it fits this log.
            (Err(error), Some(_)) if error.is_damage() && !error.is_about_key() => {}
            (Err(error), _) => return Err(error),
            (Ok(None), Some((store, log))) if log == context.stored_log()? => {
                return Err(Error::damaged(format!(
                    "the log {url} is empty or missing, though {path} is store {store} and has used it"
                )));
            }
            (Ok(found), Some((store, _))) => context.refuse_other_log(&store, found)?,
            (Ok(None), None) if !context.config.create => {
                return Err(Error::config(format!(
                    "there is no store at {path}: the log {url} is empty or missing"
                )));
            }
            (Ok(_), None) => {}
        }
        Ok(context)
    }

    /// As [`Self::find`], for a store that must exist already.
    pub fn find_existing(config: Config) -> Result<Self> {
        Self::find(Config {
            create: false,
            ..config
        })
    }

    /// The store that the log belongs to, or `None` if nothing was ever written to it. This
    /// also unwraps the data key, and reports a key that does not fit.
    pub fn identify_log(&self) -> Result<Option<StoreId>> {
        let mut player = self.player(Bookmark::default());
        let unreadable = match self.has_first_record(&mut player) {
            Ok(true) => return Ok(Some(player.tip().store)),
            Ok(false) => None,
            Err(error) if error.is_damage() && !error.is_about_key() => Some(error),
            Err(error) => return Err(error),
        };
        if self.log.keyring().is_some()
            && (unreadable.is_some() || !self.repository()?.manifests()?.is_empty())
        {
            encrypted::unlock(&*self.log)?;
        }
        // Recovery may not need the log's beginning, and a snapshot names the store as well.
        let repository = self.repository()?;
        let mut failure = None;
        for name in repository.manifests()? {
            match repository.manifest(&name) {
                Ok(manifest) => return Ok(Some(Bookmark::from(&manifest.bookmark).store)),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        let failure = failure.or(unreadable);
        if failure.is_some() {
            encrypted::check_key(&*self.log)?;
        }
        match failure {
            Some(error) if error.is_trimmed() => Err(self.nothing_to_start_from()),
            Some(error) => Err(error),
            None => Ok(None),
        }
    }

    /// The wrapped key is fetched meanwhile, so that it adds no wait of its own.
    fn has_first_record(&self, player: &mut Player) -> Result<bool> {
        std::thread::scope(|scope| {
            if let Some(keyring) = self.log.keyring() {
                // Without the thread, the key is fetched when it is needed.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || keyring.prefetch());
            }
            Ok(player.play_backlog()?.is_some())
        })
    }

    pub fn nothing_to_start_from(&self) -> Error {
        Error::damaged(format!(
            "the log {} lacks its beginning, and no snapshot reaches what is left of it",
            self.log_url
        ))
    }

    fn refuse_other_log(&self, expected: &str, found: Option<StoreId>) -> Result<()> {
        let fault = match found {
            Some(found) if found.to_string() == expected => return Ok(()),
            Some(found) => format!("holds store {found}"),
            None => "is empty or missing".into(),
        };
        Err(Error::config(format!(
            "{} belongs to another log: it is store {expected}, and {} {fault}. \
             Name its own log, or use another directory",
            self.config.directory.display(),
            self.log_url
        )))
    }
}
