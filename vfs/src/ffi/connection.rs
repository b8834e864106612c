//! The checks that need a look at the whole connection, not at one file.
//!
//! Beyond the parent module's promises, this rests on these:
//!
//! 6. A connection stays valid while it has a file open, and during its commit hook. Calls on it
//!    from within its own call are allowed, and no other thread uses it then.
//! 7. A file that `SQLITE_FCNTL_FILE_POINTER` or `SQLITE_FCNTL_JOURNAL_POINTER` gives stays where
//!    it is for the length of the hook.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::OnceLock;

use libsqlite3_sys::{self as sqlite, sqlite3, sqlite3_file};

use super::api::{ConnectionApi, SqliteApi};
use crate::error::{Result, VfsError};
use crate::traits::Intent;

/// After `main` and `temp`.
pub(super) const FIRST_ATTACHED: c_int = 2;

/// One copy of this crate serves one SQLite.
pub(super) static API: OnceLock<(SqliteApi, ConnectionApi)> = OnceLock::new();

/// `VACUUM INTO` attaches its target as any other database, so a plain name would land in the
/// store.
///
/// # Safety
/// `slot` is an open file of `connection`.
pub(super) unsafe fn refuse_vacuum_target(
    connection: *mut sqlite3,
    slot: *mut sqlite3_file,
) -> Result<()> {
    let Some((_, calls)) = API.get() else {
        return Ok(());
    };
    let connection = Connection(calls, connection);
    let is_sqlites_own = |name: &CStr| match name.to_bytes().strip_prefix(b"vacuum_") {
        Some(rest) => rest == b"db" || rest.len() == 16 && rest.iter().all(u8::is_ascii_hexdigit),
        None => false,
    };
    // SAFETY: promise 6.
    let is_target = unsafe {
        connection.schemas_from(FIRST_ATTACHED).any(|name| {
            is_sqlites_own(name) && connection.file(name, sqlite::SQLITE_FCNTL_FILE_POINTER) == slot
        })
    };
    match is_target {
        true => Err(VfsError::CannotOpen(
            "VACUUM INTO would make a database inside the store. For a plain file, write \
             VACUUM INTO 'file:PATH?vfs=unix', or run `pagewake export`"
                .into(),
        )),
        false => Ok(()),
    }
}

/// Whether `is_outside` holds for any database file that the connection has attached.
///
/// # Safety
/// `connection` is open, or null.
pub(super) unsafe fn has_attached_file(
    connection: *mut sqlite3,
    is_outside: impl Fn(*mut sqlite3_file) -> bool,
) -> bool {
    let Some((_, calls)) = API.get().filter(|_| !connection.is_null()) else {
        return false;
    };
    let connection = Connection(calls, connection);
    // SAFETY: promise 6.
    unsafe {
        connection.schemas_from(FIRST_ATTACHED).any(|name| {
            let file = connection.file(name, sqlite::SQLITE_FCNTL_FILE_POINTER);
            connection.is_file(name) && is_outside(file)
        })
    }
}

/// What the connection's running statements do.
///
/// # Safety
/// `connection` is in a call on this thread, or null.
pub(super) unsafe fn intent(connection: *mut sqlite3) -> Intent {
    let Some((_, calls)) = API.get().filter(|_| !connection.is_null()) else {
        return Intent::Read;
    };
    // SAFETY: promise 6. No statement is finalized meanwhile.
    unsafe {
        let mut statement = (calls.next_stmt)(connection, ptr::null_mut());
        while !statement.is_null() {
            if (calls.stmt_readonly)(statement) == 0 && (calls.stmt_busy)(statement) != 0 {
                let is_alone = (calls.db_name)(connection, FIRST_ATTACHED).is_null()
                    && (calls.db_filename)(connection, c"temp".as_ptr()).is_null();
                return match is_alone {
                    true => Intent::WriteThis,
                    false => Intent::WriteAny,
                };
            }
            statement = (calls.next_stmt)(connection, statement);
        }
    }
    Intent::Read
}

/// Its methods need promise 6.
pub(super) struct Connection<'a>(pub &'a ConnectionApi, pub *mut sqlite3);

impl Connection<'_> {
    /// False for a temporary database, or one in memory.
    pub(super) unsafe fn is_file(&self, schema: &CStr) -> bool {
        // SAFETY: promise 6. The path is null or a string.
        let first = unsafe { (self.0.db_filename)(self.1, schema.as_ptr()).as_ref() };
        first.is_some_and(|first| *first != 0)
    }

    pub(super) unsafe fn schemas_from(&self, first: c_int) -> impl Iterator<Item = &CStr> {
        (first..).map_while(|index| {
            // SAFETY: promise 6. A name lasts until its database is detached.
            unsafe {
                let name = (self.0.db_name)(self.1, index);
                (!name.is_null()).then(|| CStr::from_ptr(name))
            }
        })
    }

    pub(super) unsafe fn file(&self, schema: &CStr, operation: c_int) -> *mut sqlite3_file {
        let mut file = ptr::null_mut::<sqlite3_file>();
        // SAFETY: promise 6. Both operations write one pointer.
        unsafe {
            (self.0.file_control)(self.1, schema.as_ptr(), operation, (&raw mut file).cast())
        };
        file
    }
}
