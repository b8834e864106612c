//! Where one store's parts are: its directory, its log and its snapshots, checked to belong together.

use std::sync::Arc;

use pagewake_proto::FORMAT_VERSION;
use pagewake_recoverylog::{Backend, Bookmark, Location, LogError, Player, Slot, StoreId};

use crate::directory::{Directory, Identity, Lock};
use crate::pages::PageDirectory;
use crate::snapshots::Shelf;
use crate::{Builder, Cache, Error, Result};

const DEFAULT_CACHE_BYTES: usize = 192 << 20;

pub struct Site {
    pub settings: Builder,
    pub directory: Directory,
    pub log: Arc<dyn Backend>,
    /// Without secrets.
    pub log_url: String,
    pub cache: Cache,
    /// Held by a primary or a standby. A reader has none, and works in scratch directories.
    lock: parking_lot::Mutex<Option<Arc<Lock>>>,
    is_default_log: bool,
}

impl Site {
    /// Connects to the log, and writes nothing anywhere.
    pub fn find(settings: Builder) -> Result<Self> {
        settings.check()?;
        let directory = Directory::new(&settings.directory)?;
        let identity = directory.identity()?;
        let remembered = identity.as_ref().and_then(|identity| identity.log.as_ref());
        let default = Location::directory(&directory.default_log())?;
        let location = match settings.log.as_ref().or(remembered) {
            Some(url) => Location::parse(url)?,
            None => default.clone(),
        };
        let log_url = location.to_string();
        if log_url == Location::directory(&directory.path)?.to_string() {
            return Err(Error::config(
                "the log needs a directory of its own, not the store's",
            ));
        }
        let site = Self {
            log: settings
                .backend
                .clone()
                .map_or_else(|| location.open_log(), Ok)?,
            is_default_log: log_url == default.to_string(),
            log_url,
            cache: settings
                .cache
                .clone()
                .unwrap_or_else(|| Cache::new(DEFAULT_CACHE_BYTES)),
            settings,
            directory,
            lock: Default::default(),
        };
        if let Some(url) = &site.settings.snapshots {
            Shelf::check_choice(&*site.log, url)?;
        }
        let found = site.identify_log()?;
        if let Some(expected) = identity.and_then(|identity| identity.store) {
            site.refuse_other_log(&expected, found)?;
        }
        if found.is_none() && !site.settings.create {
            return Err(Error::config(format_args!(
                "there is no store at {}: the log {} is empty or missing",
                site.settings.directory.display(),
                site.log_url
            )));
        }
        Ok(site)
    }

    /// As [`Self::find`], for a store that must exist already.
    pub fn find_existing(settings: Builder) -> Result<Self> {
        Self::find(settings.create(false))
    }

    /// Creates the directory if need be, and locks it.
    pub fn occupy(&mut self) -> Result<()> {
        let lock = self.directory.lock(&self.settings.environment.node())?;
        *self.lock.get_mut() = Some(Arc::new(lock));
        self.directory.sweep_scratch();
        Ok(())
    }

    pub fn lock(&self) -> Option<Arc<Lock>> {
        self.lock.lock().clone()
    }

    /// The lock goes once the page directory has closed too.
    pub fn vacate(&self) {
        *self.lock.lock() = None;
    }

    /// Binds the directory to this log, and to its store once it has one.
    pub fn remember(&self, head: &Bookmark) -> Result<()> {
        self.directory.remember(&Identity {
            format: FORMAT_VERSION,
            store: (!head.is_start()).then(|| head.store.to_string()),
            log: (!self.is_default_log).then(|| self.log_url.clone()),
        })
    }

    /// A damaged last append is cut off, though it was acknowledged, and the page directory may
    /// have it. That directory is kept under another name, as the only copy of those commits.
    pub fn set_aside_pages_that_end_at(&self, torn: Slot) {
        let (Some(pages), Some(lock)) = (self.directory.pages(), self.lock()) else {
            return;
        };
        let last_slot =
            PageDirectory::open(&pages, Cache::new(0), lock).map(|disk| disk.bookmark().slot);
        let aside = pages.with_extension(format!("ahead-of-slot-{torn}"));
        if last_slot.is_ok_and(|slot| slot == torn) && std::fs::rename(&pages, &aside).is_ok() {
            tracing::warn!(
                "the page directory held the append that was cut off, and is now {}",
                aside.display()
            );
        }
    }

    /// Looked up each time: a primary may have chosen the place since the last.
    pub fn shelf(&self) -> Result<Shelf> {
        Shelf::locate(&*self.log, self.settings.snapshots.as_deref())
    }

    /// The store that the log belongs to, or `None` if nothing was ever written to it.
    fn identify_log(&self) -> Result<Option<StoreId>> {
        let mut player = Player::new(self.log.clone(), Bookmark::default());
        let unreadable = match player.play_backlog() {
            Ok(Some(_)) => return Ok(Some(player.tip().store)),
            Ok(None) => None,
            Err(
                error @ (LogError::Trimmed { .. }
                | LogError::Damaged { .. }
                | LogError::Broken { .. }),
            ) => Some(error),
            Err(error) => return Err(error.into()),
        };
        // Recovery may not need the log's beginning, and a snapshot names the store as well.
        let shelf = self.shelf()?;
        let mut failure = None;
        for name in shelf.manifests()? {
            match shelf.manifest(&name) {
                Ok(manifest) => return Ok(Some(Bookmark::from(&manifest.bookmark).store)),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        match failure.or(unreadable.map(Error::from)) {
            Some(error) if error.is_trimmed() => Err(self.nothing_to_start_from()),
            Some(error) => Err(error),
            None => Ok(None),
        }
    }

    pub fn nothing_to_start_from(&self) -> Error {
        Error::damaged(format_args!(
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
        Err(Error::config(format_args!(
            "{} belongs to another log: it is store {expected}, and {} {fault}. \
             Name its own log, or use another directory",
            self.settings.directory.display(),
            self.log_url
        )))
    }
}
