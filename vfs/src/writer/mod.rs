//! The primary's file system: one ordered stream of writes, divided into records.
//!
//! A record is sealed at each commit point, after a rollback or a checkpoint, and whenever it has
//! grown large. `xSync` plays no part, so the promises hold under every `synchronous` setting.

mod database;
mod database_file;
mod deferral;
mod feed;
mod frames;
mod guest;
mod journal_file;
mod load;
mod locks;
mod overlay;
mod pending;
mod sealing;
mod turns;
mod visibility;
mod volume;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use self::database_file::DatabaseFile;
pub use self::deferral::{Deferred, locking, may_copy_out};
pub use self::feed::Feed;
use self::frames::Frames;
pub use self::guest::Guest;
use self::journal_file::JournalFile;
pub use self::journal_file::refuse_ordinary_file;
pub use self::locks::{WAL_READ_SLOTS, WAL_WRITE_SLOT};
pub use self::overlay::{Origin, Overlay};
pub use self::sealing::{Counters, WriterLimits, WriterVfs};
pub use self::volume::{Change, Receipt, Ticket, Volume};
use crate::error::Result;
use crate::names::{self, Role};
use crate::traits::{File, FileSystem, OpenRequest};

impl FileSystem for WriterVfs {
    fn open(self: Arc<Self>, request: &OpenRequest<'_>) -> Result<Box<dyn File>> {
        let name = names::leaf(request.name);
        let (role, database) = names::role(name);
        // Joined before the size is read, so that the database cannot be removed in between.
        let database = self.database(database);
        let size = self.size(name)?;
        if role != Role::Database {
            let opened = &self.counters.journals_opened;
            opened.fetch_add(u64::from(role == Role::Journal), Ordering::Relaxed);
            return Ok(Box::new(JournalFile::new(self, database, name)));
        }
        if size == 0 && !request.create && name != names::MAIN {
            return Err(names::missing(name));
        }
        self.check_room_for(name)?;
        Ok(Box::new(DatabaseFile::new(self, database)))
    }

    fn exists(&self, name: &str) -> Result<bool> {
        let name = names::leaf(name);
        match names::role(name).0 {
            // SQLite asks this as it rolls back after a wait that timed out. Only an error makes
            // it forget the pages of that commit.
            Role::SuperJournal => self.volume.check_on_time()?,
            Role::Wal if visibility::HIDES_WAL.take() => return Ok(false),
            _ => {}
        }
        Ok(self.size(name)? > 0)
    }

    fn delete(&self, name: &str, durably: bool) -> Result<()> {
        let name = names::leaf(name);
        match names::role(name) {
            // SQLite asks for durability only when this deletion is the commit. It ignores every
            // error after it, so the wait for the log has to be here.
            (Role::SuperJournal, _) if durably => return self.commit_prepared(name),
            (Role::Journal, database) => self.retire_journal(&self.database(database)),
            (Role::Wal, database) => {
                *self.database(database).frames.lock() = Frames::default();
                self.pending.lock().delete(name);
            }
            _ => self.pending.lock().delete(name),
        }
        Ok(())
    }

    fn poison(&self, _: &str, cause: &str) {
        self.volume.poison(cause);
    }
}
