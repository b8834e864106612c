//! Finds the store and the session of a database that SQLite opens.
//!
//! `ATTACH 'other.db'` names no store, and the databases that one connection has in one store must
//! share a session. SQLite says which connection a file belongs to just after opening it, so both
//! are settled only then.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use pagewake_vfs::{
    Block, Control, File, Intent, Lock, OpenRequest, Region, Result, ShmLock, VfsError, names,
};

use super::database::DatabaseFile;
use super::route::{Handle, Route, handles_of};
use crate::link::Link;
use crate::session::Session;

/// The URI parameters of SQLite and SQLCipher, which are no settings of a store.
pub const NOT_SETTINGS: [&str; 6] = ["vfs", "mode", "cache", "key", "hexkey", "textkey"];

/// Gives the link to the store in a directory, for a database that is opened as in the request.
pub type FindStore = fn(&Path, &OpenRequest<'_>) -> Result<Arc<Link>>;

/// The stores that one VFS reaches.
#[derive(Clone)]
pub enum Stores {
    One(Arc<Link>),
    /// A database's directory is its store.
    ByPath(FindStore),
}

pub struct RoutedFile {
    stores: Stores,
    route: Route,
    /// As the user gave it.
    path: String,
    create: bool,
    read_only: bool,
    parameters: Vec<(String, String)>,
    /// SQLite ignores an error from the call that names the connection, so every later call
    /// returns it.
    file: Option<Result<DatabaseFile>>,
}

pub fn no_store_named(path: &str) -> VfsError {
    VfsError::CannotOpen(format!(
        "{path:?} names no database of a store: write file:{path}/main.db?vfs=pagewake"
    ))
}

impl RoutedFile {
    pub fn open(stores: Stores, route: Route, path: String, request: &OpenRequest) -> Result<Self> {
        let names_vfs = request.parameters.iter().any(|(name, _)| name == "vfs");
        let is_settled = names_vfs || matches!(stores, Stores::One(_));
        let mut routed = Self {
            stores,
            route,
            path,
            create: request.create,
            read_only: request.read_only,
            parameters: request.parameters.into(),
            file: None,
        };
        if is_settled {
            routed.file = Some(Ok(routed.open_by_path()?));
        }
        Ok(routed)
    }

    fn open_by_path(&self) -> Result<DatabaseFile> {
        let directory = Path::new(&self.path).parent();
        let link = match (&self.stores, directory) {
            (Stores::One(link), _) => link.clone(),
            (Stores::ByPath(find), Some(directory)) if directory != Path::new("") => {
                find(directory, &self.request())?
            }
            _ => return Err(no_store_named(&self.path)),
        };
        let is_writable = !link.settings.read_only;
        self.open_in(Arc::new(Mutex::new(Session::new(&link))), is_writable)
    }

    fn request(&self) -> OpenRequest<'_> {
        OpenRequest {
            name: &self.path,
            create: self.create,
            read_only: self.read_only,
            parameters: &self.parameters,
        }
    }

    fn open_in(&self, session: Arc<Mutex<Session>>, is_writable: bool) -> Result<DatabaseFile> {
        let (name, is_writable) = (names::leaf(&self.path), is_writable && !self.read_only);
        DatabaseFile::open(session, name, is_writable, self.create && is_writable)
    }

    fn attach_to(&self, sibling: &Handle) -> Result<DatabaseFile> {
        let is_writable = !sibling.lock().link.settings.read_only;
        self.open_in(sibling.session.clone(), is_writable)
    }

    fn settle(&mut self, connection: usize) -> Result<DatabaseFile> {
        let siblings = handles_of(connection);
        let file = match (self.file.take(), siblings.first()) {
            (Some(file), _) => file?,
            (None, None) => self.open_by_path()?,
            (None, Some(main)) => {
                names::database(&self.path)?;
                if self
                    .parameters
                    .iter()
                    .any(|(name, _)| !NOT_SETTINGS.contains(&&**name))
                {
                    let why = "an attached database of the same store takes no settings of its own";
                    return Err(VfsError::CannotOpen(why.into()));
                }
                return self.attach_to(main);
            }
        };
        let (owner, is_writable) = (file.handle.lock().owner(), file.is_writable());
        let is_alike = |sibling: &&Handle| {
            let mut session = sibling.lock();
            // It may not have noticed yet that its owner has changed.
            let is_reached = session.state().is_ok();
            let may_write = !session.link.settings.read_only;
            is_reached && session.owner() == owner && (may_write || !is_writable)
        };
        match siblings.iter().find(is_alike) {
            Some(sibling) => self.open_in(sibling.session.clone(), is_writable),
            None => Ok(file),
        }
    }

    fn file(&mut self) -> Result<&mut DatabaseFile> {
        match &mut self.file {
            Some(file) => file.as_mut().map_err(|error| error.clone()),
            None => Err(no_store_named(&self.path)),
        }
    }

    fn opened(&self) -> Option<&DatabaseFile> {
        self.file.as_ref()?.as_ref().ok()
    }
}

impl File for RoutedFile {
    delegate::delegate! {
        to self.file()? {
            fn block_of(&mut self, page: Range<u64>) -> Result<Option<Block>>;
            fn size(&mut self) -> Result<u64>;
            fn lock(&mut self, level: Lock) -> Result<()>;
            fn write(&mut self, bytes: &[u8], offset: u64) -> Result<()>;
            fn truncate(&mut self, size: u64) -> Result<()>;
            fn shm_map(&mut self, index: usize, bytes: usize, extend: bool) -> Result<Option<Region>>;
            fn shm_lock(&mut self, slots: Range<usize>, lock: ShmLock) -> Result<()>;
        }
    }

    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        match self.file {
            // SQLite's first look at the header is only a guess, which it repeats under a lock.
            None => Ok(0),
            _ => self.file()?.read(buffer, offset),
        }
    }

    fn unlock(&mut self, level: Lock) {
        if let Ok(file) = self.file() {
            file.unlock(level);
        }
    }

    fn control(&mut self, control: Control<'_>) -> Result<()> {
        if let Control::Connection(connection) = control {
            let settled = self.settle(connection);
            if let Ok(file) = &settled {
                self.route.bind(file.handle.clone(), connection);
            }
            self.file = Some(settled.map_err(|error| VfsError::CannotOpen(error.to_string())));
        }
        self.file()?.control(control)
    }

    fn is_writable(&self) -> bool {
        self.opened().map_or(!self.read_only, File::is_writable)
    }

    fn store(&self) -> usize {
        self.opened().map_or(0, File::store)
    }

    fn asks_intent(&self) -> bool {
        self.opened().is_some_and(File::asks_intent)
    }

    fn note_intent(&mut self, intent: Intent) {
        if let Ok(file) = self.file() {
            file.note_intent(intent);
        }
    }

    fn pragma(&mut self, name: &str, argument: Option<&str>) -> Option<Result<String>> {
        match self.file() {
            Ok(file) => file.pragma(name, argument),
            Err(error) => Some(Err(error)),
        }
    }

    fn shm_unmap(&mut self) {
        if let Ok(file) = self.file() {
            file.shm_unmap();
        }
    }
}

impl Drop for RoutedFile {
    fn drop(&mut self) {
        self.route.end();
    }
}
