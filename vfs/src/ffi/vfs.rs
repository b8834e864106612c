//! The methods of `sqlite3_vfs`. The numbered promises are in the parent module.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use libsqlite3_sys::{self as sqlite, sqlite3_file, sqlite3_vfs};

use super::api::{SqliteApi, c_string, guard, text};
use super::file::{self, OpenFile, OpenedAt};
use super::registration::{Context, Entry, Registration};
use crate::error::{Result, VfsError};
use crate::traits::OpenRequest;

const MAX_PATH_BYTES: c_int = 1024;
const TEMPORARY: c_int = sqlite::SQLITE_OPEN_TEMP_DB
    | sqlite::SQLITE_OPEN_TEMP_JOURNAL
    | sqlite::SQLITE_OPEN_TRANSIENT_DB
    | sqlite::SQLITE_OPEN_SUBJOURNAL;

pub(super) fn describe(name: *const c_char, system_file_bytes: c_int) -> sqlite3_vfs {
    sqlite3_vfs {
        iVersion: 2,
        szOsFile: system_file_bytes.max(size_of::<OpenFile>() as c_int),
        mxPathname: MAX_PATH_BYTES,
        pNext: ptr::null_mut(),
        zName: name,
        pAppData: ptr::null_mut(),
        xOpen: Some(open),
        xDelete: Some(delete),
        xAccess: Some(access),
        xFullPathname: Some(full_pathname),
        xDlOpen: Some(dl_open),
        xDlError: Some(dl_error),
        xDlSym: Some(dl_sym),
        xDlClose: Some(dl_close),
        xRandomness: Some(randomness),
        xSleep: Some(sleep),
        xCurrentTime: Some(current_time),
        xGetLastError: Some(last_error),
        xCurrentTimeInt64: Some(current_time_int64),
        xSetSystemCall: None,
        xGetSystemCall: None,
        xNextSystemCall: None,
    }
}

/// # Safety
/// `vfs` is a registered pointer (promise 2).
unsafe fn context(vfs: *mut sqlite3_vfs) -> Context {
    // SAFETY: every registered VFS is the start of an `Entry`, and entries are never freed.
    unsafe { (*vfs.cast::<Entry>()).context.read().clone() }
}

/// # Safety
/// Promise 2 for `vfs`, and promise 3 for `name`.
unsafe fn with_name(
    vfs: *mut sqlite3_vfs,
    name: *const c_char,
    io_code: c_int,
    call: impl FnOnce(Arc<Registration>, &str) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    let context = unsafe { context(vfs) };
    let registration = context.registration.upgrade();
    // SAFETY: the caller's promise.
    let name = unsafe { text(name) }.map(Option::unwrap_or_default);
    let poison = |cause: &str| {
        if let (Some(registration), Ok(name)) = (&registration, &name) {
            registration.files.poison(name, cause);
        }
    };
    guard(&context.api, io_code, poison, || {
        let closed = || VfsError::CannotOpen("the store is closed".into());
        call(registration.clone().ok_or_else(closed)?, name.clone()?)?;
        Ok(sqlite::SQLITE_OK)
    })
}

unsafe extern "C" fn open(
    vfs: *mut sqlite3_vfs,
    name: *const c_char,
    slot: *mut sqlite3_file,
    flags: c_int,
    granted_flags: *mut c_int,
) -> c_int {
    // SAFETY: promises 1 to 3. The slot is large enough for the system VFS's file too.
    unsafe {
        (*slot).pMethods = ptr::null();
        if name.is_null() || flags & TEMPORARY != 0 {
            return open_temporary(vfs, name, slot, flags, granted_flags);
        }
        with_name(vfs, name, sqlite::SQLITE_CANTOPEN, |registration, path| {
            let is_database = flags & sqlite::SQLITE_OPEN_MAIN_DB != 0;
            let parameters = match is_database {
                true => uri_parameters(&registration.api, name)?,
                false => Vec::new(),
            };
            let file = registration.files.clone().open(&OpenRequest {
                name: path,
                create: flags & sqlite::SQLITE_OPEN_CREATE != 0,
                read_only: flags & sqlite::SQLITE_OPEN_READONLY != 0,
                parameters: &parameters,
            })?;
            if let Some(granted) = granted_flags.as_mut() {
                let writing = sqlite::SQLITE_OPEN_READWRITE | sqlite::SQLITE_OPEN_CREATE;
                let read_only = flags & !writing | sqlite::SQLITE_OPEN_READONLY;
                *granted = if file.is_writable() { flags } else { read_only };
            }
            let names_vfs = parameters.iter().any(|(name, _)| name == "vfs");
            let opened_at = OpenedAt {
                registration,
                name: path.into(),
            };
            slot.cast::<OpenFile>()
                .write(file::wrap(file, opened_at, is_database && !names_vfs));
            Ok(())
        })
    }
}

/// # Safety
/// `name` is a database's name as SQLite passed it to `xOpen`, which has the parameters behind it.
unsafe fn uri_parameters(api: &SqliteApi, name: *const c_char) -> Result<Vec<(String, String)>> {
    let mut parameters = Vec::new();
    // SAFETY: the caller's promise; keys and values live as long as the name.
    unsafe {
        while let key = (api.uri_key)(name, parameters.len() as c_int)
            && let Some(key_text) = text(key)?
        {
            let value = text((api.uri_parameter)(name, key))?.unwrap_or_default();
            parameters.push((key_text.into(), value.into()));
        }
    }
    Ok(parameters)
}

unsafe extern "C" fn delete(vfs: *mut sqlite3_vfs, name: *const c_char, sync: c_int) -> c_int {
    // SAFETY: promises 2 and 3.
    unsafe {
        with_name(vfs, name, sqlite::SQLITE_IOERR_DELETE, |found, name| {
            found.files.delete(name, sync != 0)
        })
    }
}

unsafe extern "C" fn access(
    vfs: *mut sqlite3_vfs,
    name: *const c_char,
    _: c_int,
    out: *mut c_int,
) -> c_int {
    // SAFETY: promises 2 and 3.
    unsafe {
        with_name(vfs, name, sqlite::SQLITE_IOERR_ACCESS, |found, name| {
            found.files.exists(name).map(|exists| *out = exists.into())
        })
    }
}

unsafe extern "C" fn full_pathname(
    vfs: *mut sqlite3_vfs,
    name: *const c_char,
    capacity: c_int,
    out: *mut c_char,
) -> c_int {
    // SAFETY: promises 2 and 3; the length is checked against the capacity.
    unsafe {
        with_name(vfs, name, sqlite::SQLITE_CANTOPEN, |registration, name| {
            let full = c_string(&registration.files.full_name(name)?);
            if full.count_bytes() >= capacity as usize {
                return Err(VfsError::CannotOpen(format!(
                    "a path is longer than {MAX_PATH_BYTES} bytes"
                )));
            }
            out.copy_from_nonoverlapping(full.as_ptr(), full.count_bytes() + 1);
            Ok(())
        })
    }
}

unsafe extern "C" fn sleep(vfs: *mut sqlite3_vfs, micros: c_int) -> c_int {
    let pause = Duration::from_micros(micros.try_into().unwrap_or(0));
    // SAFETY: promise 2.
    unsafe {
        match context(vfs).registration.upgrade() {
            Some(registration) if registration.files.take_pause(pause) => micros,
            _ => system_sleep(vfs, micros),
        }
    }
}

/// Defines methods that hand the call to the operating system's VFS.
macro_rules! delegate {
    ($($name:ident = $method:ident($($argument:ident: $kind:ty),*) -> $output:ty, else $absent:expr;)*) => {$(
        unsafe extern "C" fn $name(vfs: *mut sqlite3_vfs, $($argument: $kind),*) -> $output {
            // SAFETY: promise 2. The system VFS stays valid, and gets SQLite's own arguments.
            unsafe {
                let system = context(vfs).system;
                (*system).$method.map_or($absent, |method| method(system, $($argument),*))
            }
        }
    )*};
}

delegate! {
    open_temporary = xOpen(name: *const c_char, slot: *mut sqlite3_file, flags: c_int, granted: *mut c_int)
        -> c_int, else sqlite::SQLITE_CANTOPEN;
    dl_open = xDlOpen(path: *const c_char) -> *mut c_void, else ptr::null_mut();
    dl_error = xDlError(capacity: c_int, out: *mut c_char) -> (), else ();
    dl_sym = xDlSym(library: *mut c_void, symbol: *const c_char) -> Symbol, else None;
    dl_close = xDlClose(library: *mut c_void) -> (), else ();
    randomness = xRandomness(length: c_int, out: *mut c_char) -> c_int, else 0;
    system_sleep = xSleep(micros: c_int) -> c_int, else 0;
    current_time = xCurrentTime(out: *mut f64) -> c_int, else sqlite::SQLITE_ERROR;
    current_time_int64 = xCurrentTimeInt64(out: *mut i64) -> c_int, else sqlite::SQLITE_ERROR;
    last_error = xGetLastError(capacity: c_int, out: *mut c_char) -> c_int, else 0;
}

type Symbol = Option<unsafe extern "C" fn(*mut sqlite3_vfs, *mut c_void, *const c_char)>;
