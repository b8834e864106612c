//! The bridge between SQLite's C interface and [`FileSystem`] and [`File`](crate::File).
//!
//! Every `unsafe` block here rests on what SQLite promises a VFS:
//!
//! 1. `xOpen` gets `szOsFile` writable, aligned bytes. If it sets `pMethods`, that same pointer is
//!    passed to the file's methods, one call at a time, until one last call of `xClose`.
//! 2. VFS methods get the pointer that was registered.
//! 3. Names are NUL-terminated, and buffers and out-parameters are valid for their stated sizes,
//!    for the length of the call.
//! 4. A file control's argument has the type that its documentation gives.
//! 5. A page from `xFetch` is only read, and not after its `xUnfetch` or the file's `xClose`.
//!
//! No panic crosses into C: [`guard`] stops the store, and turns it into an error code.

mod api;
mod commit_hook;
mod connection;
mod file;
mod in_place;
mod registration;
mod vfs;

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libsqlite3_sys as sqlite;
use parking_lot::RwLock;

pub use self::api::{ConnectionApi, SqliteApi, c_string};
pub use self::commit_hook::check_commits;
pub use self::registration::Registration;
use self::registration::{Context, Entry, EntryPointer, SPARE_ENTRIES};
use crate::error::{Result, VfsError};
use crate::traits::FileSystem;

impl Registration {
    /// Registers `files` under `name`, or under a name that nothing else in this process has.
    pub fn new(
        api: SqliteApi,
        name: Option<&CStr>,
        files: Arc<dyn FileSystem>,
    ) -> Result<Arc<Self>> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let unique = || c_string(&format!("pagewake-{}", COUNT.fetch_add(1, Relaxed)));
        let name = name.map_or_else(unique, CString::from);
        // SAFETY: a null name asks for the default VFS.
        let system = unsafe { (api.vfs_find)(ptr::null()) };
        // SAFETY: SQLite returns null or a VFS that stays valid.
        let Some(system_file_bytes) = unsafe { system.as_ref() }.map(|system| system.szOsFile)
        else {
            return Err(VfsError::CannotOpen("SQLite has no default VFS".into()));
        };
        commit_hook::check_new_connections(api);
        let vfs = vfs::describe(name.as_ptr(), system_file_bytes);
        let registration = Arc::new_cyclic(|registration| {
            let context = Context {
                api,
                system,
                registration: registration.clone(),
            };
            let entry = match SPARE_ENTRIES.lock().pop() {
                Some(EntryPointer(spare)) => {
                    // SAFETY: a spare entry is valid, not registered, and has no open file.
                    unsafe {
                        (*spare.as_ptr()).vfs = vfs;
                        *(*spare.as_ptr()).context.write() = context;
                    }
                    spare
                }
                None => {
                    let context = RwLock::new(context);
                    Box::leak(Box::new(Entry { vfs, context })).into()
                }
            };
            Self {
                entry: EntryPointer(entry),
                name,
                api,
                files,
            }
        });
        // SAFETY: the entry starts with a VFS, and its name lives until `drop` has unregistered it.
        match unsafe { (api.vfs_register)(registration.entry.0.as_ptr().cast(), 0) } {
            sqlite::SQLITE_OK => Ok(registration),
            code => Err(VfsError::CannotOpen(format!(
                "SQLite refused the VFS with code {code}"
            ))),
        }
    }
}
