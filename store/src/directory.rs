//! A store's directory.
//!
//! ```text
//! pagewake.json   which store this is, and where its log is
//! lock            held by the primary or standby that uses `pages`
//! socket          where that process listens for the others
//! serve.log       its warnings, if the extension has started it
//! acknowledged    the last record that the log is known to have held
//! pages/N/        RocksDB; each rebuild takes the next number
//! log/            the log, unless it is elsewhere
//! scratch/        readers' page directories and snapshots under way
//! ```

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use pagewake_client::protocol::FileId;
use pagewake_recoverylog::check_format;
use pagewake_recoverylog::file::{Fs, RealFs};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::error::{Error, Result};

const IDENTITY: &str = "pagewake.json";
/// Beside this file, the names that a store uses are taken to be its own.
pub const LOCK: &str = "lock";
const ACKNOWLEDGED: &str = "acknowledged";
const SOCKET: &str = pagewake_client::socket::NAME;
/// The file of an owner that the extension has started, for its warnings.
pub const SERVE_LOG: &str = "serve.log";
const PAGES: &str = "pages";
const LOG: &str = "log";
const SCRATCH: &str = "scratch";
/// Recovery ignores, and removes, a page directory of this name.
pub const UNFINISHED: &str = "unfinished";
const SCRATCH_PREFIX: &str = "pagewake-scratch-";
const UNLOCKED_GRACE: Duration = Duration::from_secs(60);

pub type Lock = Box<dyn Send + Sync>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub format: u8,
    /// Unknown until the log has its first record.
    pub store: Option<String>,
    /// Absent for the log inside the directory, so that the directory can be moved.
    pub log: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub encrypted: bool,
}

#[derive(Clone)]
pub struct Directory {
    pub path: PathBuf,
    /// Where scratch directories go, if nothing may be written in the store.
    pub scratch_parent: Option<PathBuf>,
}

/// A directory that is removed when dropped, or by a later one's maker if this process dies.
pub struct Scratch {
    directory: TempDir,
    _lock: Option<Lock>,
}

impl Scratch {
    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

impl Directory {
    pub fn new(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::io("resolve", path))?;
        Ok(Self {
            path,
            scratch_parent: None,
        })
    }

    pub fn default_log(&self) -> PathBuf {
        self.path.join(LOG)
    }

    pub fn acknowledged(&self) -> PathBuf {
        self.path.join(ACKNOWLEDGED)
    }

    /// `None` for a directory that is missing, empty or only half set up.
    pub fn identity(&self) -> Result<Option<Identity>> {
        let path = self.path.join(IDENTITY);
        let shown = self.path.display();
        let not_a_store =
            |why: &str| Error::config(format!("{shown} is not a Pagewake store: {why}"));
        let bytes = match fs::read(&path) {
            Ok(bytes) => bytes,
            Err(cause) if cause.kind() == io::ErrorKind::NotADirectory => {
                return Err(not_a_store(
                    "a store is a directory (`import` copies a SQLite file into one)",
                ));
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                let names = RealFs.list(&self.path).unwrap_or_default();
                // Opening sweeps `pages` and `scratch`, so without our lock file beside them they
                // are another program's, and must be left alone.
                let has_lock = names.iter().any(|name| name == LOCK);
                let is_ours = |name: &str| match name {
                    LOCK | LOG | "lost+found" => true,
                    _ => {
                        has_lock
                            && [
                                IDENTITY,
                                ACKNOWLEDGED,
                                PAGES,
                                SCRATCH,
                                UNFINISHED,
                                SOCKET,
                                SERVE_LOG,
                            ]
                            .contains(&name)
                    }
                };
                return match names.iter().find(|name| !is_ours(name)) {
                    Some(name) => Err(not_a_store(&format!(
                        "it holds other files, such as {name:?}"
                    ))),
                    None => Ok(None),
                };
            }
            Err(cause) => return Err(Error::io("read", &path)(cause)),
        };
        #[derive(Deserialize)]
        struct Version {
            format: u8,
        }
        let unreadable = |cause| Error::damaged(format!("{} is damaged: {cause}", path.display()));
        let Version { format } = serde_json::from_slice(&bytes).map_err(unreadable)?;
        check_format(format, format!("the store {shown}"))?;
        serde_json::from_slice(&bytes).map_err(unreadable)
    }

    /// To be called with the lock held.
    pub fn remember(&self, identity: &Identity) -> Result<()> {
        if self.identity()?.as_ref() == Some(identity) {
            return Ok(());
        }
        let (unfinished, path) = (self.path.join(UNFINISHED), self.path.join(IDENTITY));
        let write = || {
            let mut file = fs::File::create(&unfinished)?;
            writeln!(file, "{}", serde_json::to_string_pretty(identity)?)?;
            file.sync_all()?;
            fs::rename(&unfinished, &path)?;
            RealFs.sync_directory(&self.path)
        };
        write().map_err(Error::io("write", &path))
    }

    /// Creates the directory if need be, and takes it.
    pub fn lock(&self, holder: &str) -> Result<Lock> {
        create_directory(&self.path)?;
        let locked = RealFs.lock(&self.path.join(LOCK), holder);
        locked.map_err(Error::io("lock", &self.path))?.map_err(|holder| {
            let message = format_args!(
                "the store {} is already open for writes by {holder}: read it with --read-only, \
                 or give a standby a directory of its own",
                self.path.display()
            );
            Error::busy(message)
        })
    }

    pub fn lock_file(&self) -> Option<FileId> {
        RealFs
            .identify(&self.path.join(LOCK))
            .ok()
            .map(FileId::from)
    }

    /// The page directory in use, if there is one.
    pub fn pages(&self) -> Option<PathBuf> {
        self.newest_pages_number()
            .map(|number| self.pages_at(number))
    }

    /// Every whole page directory, also those that have been replaced or set aside.
    pub fn all_pages(&self) -> Vec<PathBuf> {
        let pages = self.path.join(PAGES);
        let names = RealFs.list(&pages).unwrap_or_default();
        let whole = names.iter().filter(|name| *name != UNFINISHED);
        whole.map(|name| pages.join(name)).collect()
    }

    /// An unused path at which to put a page directory together.
    pub fn unfinished_pages(&self) -> Result<PathBuf> {
        let pages = self.path.join(PAGES);
        create_directory(&pages)?;
        let path = pages.join(UNFINISHED);
        remove_tree(&path);
        Ok(path)
    }

    /// Makes the unfinished page directory the one in use.
    pub fn adopt_pages(&self) -> Result<PathBuf> {
        let pages = self.path.join(PAGES);
        let path = self.pages_at(self.newest_pages_number().map_or(1, |newest| newest + 1));
        let unfinished = pages.join(UNFINISHED);
        if unfinished.exists() {
            (RealFs.sync_directory(&unfinished)).map_err(Error::io("sync", &unfinished))?;
            fs::rename(&unfinished, &path).map_err(Error::io("create", &path))?;
        }
        Ok(path)
    }

    /// The page directories that the one in use has replaced, oldest first.
    pub fn replaced_pages(&self) -> Vec<PathBuf> {
        let names = RealFs.list(&self.path.join(PAGES)).unwrap_or_default();
        let mut numbers = Vec::from_iter(names.iter().flat_map(|name| name.parse::<u64>()));
        numbers.sort();
        numbers.pop();
        numbers.into_iter().map(|old| self.pages_at(old)).collect()
    }

    pub fn remove_unfinished_pages(&self) {
        remove_tree(&self.path.join(PAGES).join(UNFINISHED));
    }

    /// Inside the store if it can be, which is on a disk with room for its data.
    pub fn scratch(&self) -> Result<Scratch> {
        if let Some(parent) = &self.scratch_parent {
            return make_scratch(parent);
        }
        let inside = self.path.join(SCRATCH);
        let is_usable = self.path.join(LOCK).exists() && fs::create_dir_all(&inside).is_ok();
        let made = is_usable.then(|| make_scratch(&inside).ok()).flatten();
        made.map_or_else(|| make_scratch(&std::env::temp_dir()), Ok)
    }

    pub fn sweep_scratch(&self) {
        sweep_scratch(&self.path.join(SCRATCH));
    }

    fn pages_at(&self, number: u64) -> PathBuf {
        self.path.join(PAGES).join(number.to_string())
    }

    fn newest_pages_number(&self) -> Option<u64> {
        let names = RealFs.list(&self.path.join(PAGES)).ok()?;
        names.iter().filter_map(|name| name.parse().ok()).max()
    }
}

/// Creates a directory and its parents, durably.
pub fn create_directory(path: &Path) -> Result<()> {
    (RealFs.create_directory(path)).map_err(Error::io("create", path))
}

/// A scratch directory in `parent`.
pub fn make_scratch(parent: &Path) -> Result<Scratch> {
    sweep_scratch(parent);
    let make = || {
        let directory = TempDir::with_prefix_in(SCRATCH_PREFIX, parent)?;
        // Locked before it gets its name, so that no sweep takes this for a leftover.
        let unnamed = directory.path().join(UNFINISHED);
        let _lock = RealFs.lock(&unnamed, "")?.ok();
        fs::rename(unnamed, directory.path().join(LOCK))?;
        Ok(Scratch { directory, _lock })
    };
    make().map_err(Error::io("make a scratch directory in", parent))
}

fn sweep_scratch(parent: &Path) {
    for name in RealFs.list(parent).unwrap_or_default() {
        let path = parent.join(&name);
        let is_abandoned = || match fs::File::open(path.join(LOCK)) {
            Ok(lock) => lock.try_lock().is_ok(),
            // Its maker died before it took the lock, or halfway through removing it.
            Err(_) => (fs::metadata(&path).and_then(|found| found.modified()))
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > UNLOCKED_GRACE)),
        };
        if name.starts_with(SCRATCH_PREFIX) && is_abandoned() {
            remove_tree(&path);
        }
    }
}

/// A failure is ignored, since the next opening removes what is left.
pub fn remove_tree(path: &Path) {
    if let Err(error) = fs::remove_dir_all(path)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::debug!(path = %path.display(), %error, "cannot remove a leftover");
    }
}
