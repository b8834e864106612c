//! What ties a registered `sqlite3_vfs` to its file system.

use std::ffi::{CStr, CString};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use libsqlite3_sys::sqlite3_vfs;
use parking_lot::{Mutex, RwLock};

use super::api::SqliteApi;
use crate::traits::FileSystem;

/// What SQLite is given. It is never freed, only used again: a connection may still look at its
/// VFS just after closing its last file.
#[repr(C)]
pub(super) struct Entry {
    pub vfs: sqlite3_vfs,
    /// Readers never wait for each other, so a fork cannot leave the child waiting for one.
    pub context: RwLock<Context>,
}

#[derive(Clone)]
pub(super) struct Context {
    pub api: SqliteApi,
    /// The operating system's VFS, for temporary files, time and randomness.
    pub system: *mut sqlite3_vfs,
    pub registration: Weak<Registration>,
}

pub(super) struct EntryPointer(pub NonNull<Entry>);

// SAFETY: an entry is never freed. Its context is behind a lock, and its `vfs` is written only by
// SQLite under its own mutex, or by us while it is not registered.
unsafe impl Send for EntryPointer {}

// SAFETY: as for `Send`.
unsafe impl Sync for EntryPointer {}

pub(super) static SPARE_ENTRIES: Mutex<Vec<EntryPointer>> = Mutex::new(Vec::new());

/// A file system that SQLite knows by name, for as long as this value or any open file lives.
pub struct Registration {
    pub(super) entry: EntryPointer,
    pub(super) name: CString,
    pub(super) api: SqliteApi,
    pub(super) files: Arc<dyn FileSystem>,
}

impl Registration {
    pub fn name(&self) -> &CStr {
        &self.name
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: this is the pointer that was registered.
        unsafe { (self.api.vfs_unregister)(self.entry.0.as_ptr().cast()) };
        SPARE_ENTRIES.lock().push(EntryPointer(self.entry.0));
    }
}
