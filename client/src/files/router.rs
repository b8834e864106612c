//! A client's file system.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use pagewake_vfs::names::{self, Role};
use pagewake_vfs::{File, FileSystem, OpenRequest, Result, VfsError};

use super::journal::JournalFile;
use super::opening::{RoutedFile, Stores, no_store_named};
use super::pause;
use super::route::{Handle, Route};
use super::wal::WalFile;

thread_local! {
    /// The path that the user gave, from `xFullPathname` until the `xOpen` that follows it.
    static GIVEN_PATH: Cell<Option<(Route, String)>> = const { Cell::new(None) };
}

pub struct Router(pub Stores);

fn resolve(name: &str) -> Result<Handle> {
    Handle::of(name).ok_or_else(|| VfsError::CannotOpen(format!("{name} is in no open store")))
}

fn role(name: &str) -> Role {
    names::role(names::leaf(name)).0
}

impl FileSystem for Router {
    fn full_name(&self, given: &str) -> Result<String> {
        let leaf = match (&self.0, names::leaf(given)) {
            (Stores::One(_), _) => names::database(given)?,
            (_, "") => return Err(no_store_named(given.trim_end_matches('/'))),
            (_, leaf) => names::database(leaf)?,
        };
        let route = Route::next();
        let _ = GIVEN_PATH.try_with(|path| path.set(Some((route, given.into()))));
        Ok(route.name(leaf))
    }

    fn open(self: Arc<Self>, request: &OpenRequest<'_>) -> Result<Box<dyn File>> {
        Ok(match role(request.name) {
            Role::Database => {
                let given = GIVEN_PATH.try_with(Cell::take).ok().flatten();
                let unasked = "a database was opened without asking for its full name first";
                let (route, path) = given
                    .filter(|(route, _)| Route::of(request.name) == Some(*route))
                    .ok_or_else(|| VfsError::CannotOpen(unasked.into()))?;
                Box::new(RoutedFile::open(self.0.clone(), route, path, request)?)
            }
            Role::Wal => Box::new(WalFile::open(resolve(request.name)?)),
            role => {
                let is_super_journal = role == Role::SuperJournal;
                Box::new(JournalFile::open(resolve(request.name)?, is_super_journal))
            }
        })
    }

    /// No journal outlives its transaction, so SQLite is never shown one to recover from.
    fn exists(&self, name: &str) -> Result<bool> {
        let is_there = |handle: Handle| handle.lock().has_super_journal;
        Ok(role(name) == Role::SuperJournal && Handle::of(name).is_some_and(is_there))
    }

    fn delete(&self, name: &str, durably: bool) -> Result<()> {
        if role(name) != Role::SuperJournal {
            return Ok(());
        }
        let handle = resolve(name)?;
        let mut session = handle.lock();
        // SQLite asks for durability only when this deletion is the commit.
        if durably {
            let slots = session.slots.iter().enumerate();
            let prepared = slots.filter(|(_, slot)| slot.is_prepared && slot.wal.is_none());
            let prepared: Vec<_> = prepared.map(|(index, _)| index).collect();
            if !prepared.is_empty() {
                session.commit(&prepared)?;
            }
        }
        session.has_super_journal = false;
        Ok(())
    }

    fn poison(&self, name: &str, _: &str) {
        if let Some(handle) = Handle::of(name) {
            handle.lock().lose("a bug in Pagewake caused a panic");
        }
    }

    fn take_pause(&self, pause: Duration) -> bool {
        pause::take_pause(pause)
    }
}
