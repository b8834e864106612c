//! The primary's file system: one ordered stream of writes, cut into records.
//!
//! A record is sealed at each commit point, after a rollback or a checkpoint, and whenever it has
//! grown large. `xSync` plays no part, so the promises hold under every `synchronous` setting.

mod database;
mod draft;
mod frames;
mod journal;
mod load;
mod locks;
mod overlay;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use self::database::{Database, DatabaseFile};
use self::draft::Draft;
use self::frames::Frames;
use self::journal::JournalFile;
pub use self::overlay::{Origin, Overlay};
use crate::block::{Block, Blocks, available};
use crate::names::{self, Role};
use crate::{File, FileSystem, OpenRequest, Result, VfsError};

/// One file's part of a record.
pub struct Change {
    pub name: Arc<str>,
    /// `None` deletes the file.
    pub overlay: Option<Overlay>,
}

/// The volume's name for a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// What to wait for after a commit point.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub ticket: Ticket,
    /// The write that decides the commit went out in an earlier record, so a refusal of this one
    /// does not prove that the commit is lost.
    pub decided_earlier: bool,
}

/// Keeps sealed records. Its blocks are those of the last record, durable or not.
pub trait Volume: Blocks + Send + Sync {
    /// Fails for good once any record has failed. SQLite retries a failed batch with a journal,
    /// and without this the retry could commit the same transaction twice.
    fn check(&self) -> Result<()>;
    /// Blocks until there is room for another record.
    fn admit(&self) -> Result<()>;
    /// Queues a record, unless it changes nothing. Returns the last record's ticket either way.
    fn append(&self, changes: Vec<Change>, commit: bool) -> Result<Ticket>;
    /// Lets queued records go to the log with nobody waiting.
    fn proceed(&self);
    fn wait(&self, receipt: Receipt) -> Result<()>;
    /// Words a failure for a commit that an earlier record may have decided.
    fn doubt(&self, error: VfsError) -> VfsError;
}

#[derive(Clone, Copy, Debug)]
pub struct StreamLimits {
    /// The open record is sealed once it holds this much.
    pub record_bytes: usize,
    /// The most that one database may hold in private writes.
    pub private_bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub commits: u64,
    pub batches: u64,
    pub journals_opened: u64,
}

pub struct Stream {
    volume: Arc<dyn Volume>,
    limits: StreamLimits,
    draft: Mutex<Draft>,
    databases: Mutex<BTreeMap<Arc<str>, Weak<Database>>>,
    /// How often a record has been sealed. It changes only under the draft's lock.
    seals: AtomicU64,
    commits: AtomicU64,
    batches: AtomicU64,
    journals_opened: AtomicU64,
}

#[derive(Clone, Copy)]
struct Deferral {
    stream: usize,
    receipt: Option<Receipt>,
    /// The receipt is a super-journal's.
    settled: bool,
}

/// What a commit point does for its transaction.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Commits,
    /// Deletes a super-journal, and so commits several databases.
    Settles,
    /// Follows that deletion. The transaction stands whatever becomes of this record.
    Tidies,
}

thread_local! {
    static DEFERRAL: Cell<Option<Deferral>> = const { Cell::new(None) };
}

impl Stream {
    /// `files` are the volume's files and their sizes.
    pub fn new(
        volume: Arc<dyn Volume>,
        files: BTreeMap<Arc<str>, u64>,
        limits: StreamLimits,
    ) -> Self {
        Self {
            volume,
            limits,
            draft: Mutex::new(Draft::new(files)),
            databases: Mutex::default(),
            seals: AtomicU64::new(0),
            commits: AtomicU64::new(0),
            batches: AtomicU64::new(0),
            journals_opened: AtomicU64::new(0),
        }
    }

    pub fn counters(&self) -> Counters {
        Counters {
            commits: self.commits.load(Ordering::Relaxed),
            batches: self.batches.load(Ordering::Relaxed),
            journals_opened: self.journals_opened.load(Ordering::Relaxed),
        }
    }

    /// Runs `work`, in which this thread's commit points do not wait for the log. The caller
    /// waits instead, after SQLite has released its locks, or lets the volume proceed.
    pub fn deferring<T>(&self, work: impl FnOnce() -> T) -> (T, Option<Receipt>) {
        struct Restore(Option<Deferral>);
        impl Drop for Restore {
            fn drop(&mut self) {
                DEFERRAL.set(self.0);
            }
        }
        let _restore = Restore(DEFERRAL.replace(Some(Deferral {
            stream: std::ptr::from_ref(self).addr(),
            receipt: None,
            settled: false,
        })));
        (work(), DEFERRAL.get().and_then(|deferral| deferral.receipt))
    }

    /// Seals whatever is in the open record, as no commit.
    pub fn seal(&self) -> Result<()> {
        if self.draft.lock().has_open_changes() {
            self.volume.admit()?;
            self.seal_draft(&mut self.draft.lock(), false)?;
            self.volume.proceed();
        }
        Ok(())
    }

    /// As [`Self::seal`], without waiting for room. A WAL commit can be read before its commit
    /// point has come, and this gives it a place in the log.
    pub fn seal_now(&self) -> Result<()> {
        let mut draft = self.draft.lock();
        if draft.has_open_changes() {
            self.seal_draft(&mut draft, false)?;
        }
        Ok(())
    }

    fn seal_draft(&self, draft: &mut Draft, commit: bool) -> Result<Ticket> {
        self.seals.fetch_add(1, Ordering::Relaxed);
        self.volume.append(draft.seal(), commit)
    }

    /// Streams a large transaction out, so that it needs bounded memory.
    fn seal_if_large(&self, draft: MutexGuard<'_, Draft>) -> Result<()> {
        let is_large = draft.open_bytes() >= self.limits.record_bytes;
        drop(draft);
        if is_large { self.seal() } else { Ok(()) }
    }

    /// A commit point. `last_step` brings the commit's last changes into the open record.
    /// `decided_at` is the count of seals when its deciding write was made, if that was earlier.
    fn commit(
        &self,
        decided_at: Option<u64>,
        step: Step,
        last_step: impl FnOnce(&mut Draft),
    ) -> Result<()> {
        let admitted = self.volume.admit();
        let mut draft = self.draft.lock();
        let decided_earlier = decided_at.is_some_and(|at| at < self.seals.load(Ordering::Relaxed));
        last_step(&mut draft);
        let sealed = admitted.and_then(|()| self.seal_draft(&mut draft, true));
        drop(draft);
        let receipt = match sealed {
            Ok(ticket) => Receipt {
                ticket,
                decided_earlier,
            },
            Err(error) if decided_earlier => return Err(self.volume.doubt(error)),
            Err(error) => return Err(error),
        };
        self.commits.fetch_add(1, Ordering::Relaxed);
        match DEFERRAL.get() {
            Some(deferral) if deferral.stream == std::ptr::from_ref(self).addr() => {
                if !(deferral.settled && step == Step::Tidies) {
                    DEFERRAL.set(Some(Deferral {
                        receipt: Some(receipt),
                        settled: step == Step::Settles,
                        ..deferral
                    }));
                }
                Ok(())
            }
            _ => self.volume.wait(receipt),
        }
    }

    fn size(&self, name: &str) -> Result<u64> {
        self.volume.check()?;
        Ok(self.draft.lock().size(name))
    }

    fn read(&self, name: &str, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let count = available(self.size(name)?, offset, buffer.len());
        self.read_at(name, &mut buffer[..count], offset)?;
        Ok(count)
    }

    /// The state that all connections to one database share.
    fn database(&self, name: &str) -> Arc<Database> {
        let mut databases = self.databases.lock();
        databases
            .get(name)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                databases.retain(|_, database| database.strong_count() > 0);
                let database = Arc::new(Database::new(name));
                databases.insert(database.name.clone(), Arc::downgrade(&database));
                database
            })
    }

    /// Ends a journal's generation, which is what commits in rollback modes.
    fn retire_journal(&self, database: &Database) {
        let mut draft = self.draft.lock();
        if draft.size(&database.journal) > 0 {
            draft.delete(&database.journal);
            database.note_deciding_write(self);
        }
    }
}

impl Blocks for Stream {
    fn block(&self, name: &str, index: u64) -> Result<Option<Block>> {
        // The volume may go to disk, so the lock is let go first. A seal in between can only bring
        // bytes that SQLite's own locks keep this reader away from.
        let drafted = self.draft.lock().block(name, index);
        drafted.map_or_else(|| self.volume.block(name, index), Ok)
    }
}

impl FileSystem for Stream {
    fn open(self: Arc<Self>, request: &OpenRequest<'_>) -> Result<Box<dyn File>> {
        let name = names::leaf(request.name);
        let (role, database) = names::role(name);
        // Joined before the size is read, so that the database cannot be removed in between.
        let database = self.database(database);
        let size = self.size(name)?;
        match role {
            Role::Database if size == 0 && !request.create && name != names::MAIN => {
                Err(names::missing(name))
            }
            Role::Database => Ok(Box::new(DatabaseFile::new(self, database))),
            _ => {
                self.journals_opened
                    .fetch_add(u64::from(role == Role::Journal), Ordering::Relaxed);
                Ok(Box::new(JournalFile::new(
                    self,
                    database,
                    name.into(),
                    role,
                )))
            }
        }
    }

    fn exists(&self, name: &str) -> Result<bool> {
        Ok(self.size(names::leaf(name))? > 0)
    }

    fn delete(&self, name: &str, durably: bool) -> Result<()> {
        let name = names::leaf(name);
        match names::role(name) {
            // SQLite asks for durability only when this deletion is the commit. It ignores every
            // error after it, so the wait for the log has to be here.
            (Role::SuperJournal, _) if durably => {
                return self.commit(None, Step::Settles, |draft| {
                    draft.delete(name);
                    draft.publish_prepared(name);
                });
            }
            (Role::Journal, database) => self.retire_journal(&self.database(database)),
            (Role::Wal, database) => {
                *self.database(database).frames.lock() = Frames::default();
                self.draft.lock().delete(name);
            }
            _ => self.draft.lock().delete(name),
        }
        Ok(())
    }
}
