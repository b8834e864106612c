//! The SQLite functions that the VFS calls, and the guard around each call from SQLite.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use libsqlite3_sys::{self as sqlite, sqlite3, sqlite3_stmt, sqlite3_vfs};

use crate::error::{self, Result, VfsError};

/// The few SQLite functions that the VFS calls. The loadable extension supplies its host's.
#[derive(Clone, Copy)]
pub struct SqliteApi {
    pub vfs_find: unsafe extern "C" fn(*const c_char) -> *mut sqlite3_vfs,
    pub vfs_register: unsafe extern "C" fn(*mut sqlite3_vfs, c_int) -> c_int,
    pub vfs_unregister: unsafe extern "C" fn(*mut sqlite3_vfs) -> c_int,
    pub uri_key: unsafe extern "C" fn(*const c_char, c_int) -> *const c_char,
    pub uri_parameter: unsafe extern "C" fn(*const c_char, *const c_char) -> *const c_char,
    pub mprintf: unsafe extern "C" fn(*const c_char, ...) -> *mut c_char,
    pub log: unsafe extern "C" fn(c_int, *const c_char, ...),
    /// Is called with each failure that SQLite will reduce to a code.
    pub report: fn(&VfsError),
    pub connections: Option<ConnectionApi>,
}

type Hook = unsafe extern "C" fn(*mut c_void) -> c_int;

type EntryPoint = unsafe extern "C" fn(
    *mut sqlite3,
    *mut *mut c_char,
    *const sqlite::sqlite3_api_routines,
) -> c_int;

/// The SQLite functions that these checks call. All are there from 3.39 on.
#[derive(Clone, Copy)]
pub struct ConnectionApi {
    pub auto_extension: unsafe extern "C" fn(Option<EntryPoint>) -> c_int,
    pub commit_hook: unsafe extern "C" fn(*mut sqlite3, Option<Hook>, *mut c_void) -> *mut c_void,
    pub db_cacheflush: unsafe extern "C" fn(*mut sqlite3) -> c_int,
    pub db_filename: unsafe extern "C" fn(*mut sqlite3, *const c_char) -> *const c_char,
    pub db_name: unsafe extern "C" fn(*mut sqlite3, c_int) -> *const c_char,
    pub file_control:
        unsafe extern "C" fn(*mut sqlite3, *const c_char, c_int, *mut c_void) -> c_int,
    pub next_stmt: unsafe extern "C" fn(*mut sqlite3, *mut sqlite3_stmt) -> *mut sqlite3_stmt,
    pub stmt_busy: unsafe extern "C" fn(*mut sqlite3_stmt) -> c_int,
    pub stmt_readonly: unsafe extern "C" fn(*mut sqlite3_stmt) -> c_int,
    pub txn_state: unsafe extern "C" fn(*mut sqlite3, *const c_char) -> c_int,
}

/// Runs one VFS call, and turns its error or panic into a code.
pub(super) fn guard(
    api: &SqliteApi,
    io_code: c_int,
    poison: impl FnOnce(&str),
    call: impl FnOnce() -> Result<c_int>,
) -> c_int {
    let error = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(code)) => return code,
        Ok(Err(error)) => error,
        Err(panic) => {
            let cause = panic_message::panic_message(&panic);
            let _ = catch_unwind(AssertUnwindSafe(|| poison(cause)));
            let message = format!("a bug in Pagewake caused a panic: {cause}");
            VfsError::Failed(Arc::new(std::io::Error::other(message)))
        }
    };
    let code = error.code(io_code);
    if !error.is_routine() {
        let text = c_string(&error.to_string());
        // SAFETY: the format takes exactly one string.
        unsafe { (api.log)(code, c"pagewake: %s".as_ptr(), text.as_ptr()) };
        (api.report)(&error);
        error::remember_error(code, error);
    }
    code
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// # Safety
/// `name` is null, or NUL-terminated and valid for `'a`.
pub(super) unsafe fn text<'a>(name: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    let utf8 = name.map(CStr::to_str).transpose();
    utf8.map_err(|_| VfsError::CannotOpen("a file name or URI is not valid UTF-8".into()))
}
