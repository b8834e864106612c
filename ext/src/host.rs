//! The entry point, and the host's SQLite.
//!
//! Every `unsafe` block here rests on what SQLite promises an extension:
//!
//! 1. The entry point gets an open connection, a place for a message, and `sqlite3_api_routines`.
//! 2. That structure is an array of function pointers that lives as long as the process. Releases
//!    only add to its end. A function that was compiled out is null.
//! 3. A SQL function gets a context that is valid for the call.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::catch_unwind;
use std::path::PathBuf;
use std::ptr;
use std::sync::{Arc, OnceLock};

use libsqlite3_sys::{
    self as sqlite, sqlite3, sqlite3_context, sqlite3_destructor_type, sqlite3_value,
};
use pagewake_client::{Answer, Handle, Router, Stores};
use pagewake_vfs::{ConnectionApi, Registration, Result, SqliteApi, c_string};

use crate::{diagnostics, owner, stores};

/// The first release with `sqlite3_uri_key`.
const OLDEST_SQLITE: c_int = 3_031_000;
/// The first with `sqlite3_db_name`.
const FIRST_WITH_SCHEMA_NAMES: c_int = 3_039_000;

type Routines = *const *const c_void;
type EntryPoint = unsafe extern "C" fn(*mut sqlite3, *mut *mut c_char, Routines) -> c_int;
type SqlFunction = unsafe extern "C" fn(*mut sqlite3_context, c_int, *mut *mut sqlite3_value);
type CreateFunction = unsafe extern "C" fn(
    *mut sqlite3,
    *const c_char,
    c_int,
    c_int,
    *mut c_void,
    Option<SqlFunction>,
    Option<SqlFunction>,
    Option<unsafe extern "C" fn(*mut sqlite3_context)>,
) -> c_int;
type Mprintf = unsafe extern "C" fn(*const c_char, ...) -> *mut c_char;

/// Indexes into `sqlite3_api_routines`. `libsqlite3-sys` declares that structure only under a
/// feature that would change SQLite for the whole workspace.
#[derive(Clone, Copy, Debug)]
enum Routine {
    CommitHook = 40,
    CreateFunction = 45,
    LibversionNumber = 67,
    Mprintf = 69,
    ResultDouble = 79,
    ResultError = 80,
    ResultInt64 = 83,
    ResultText = 85,
    UserData = 101,
    ValueInt = 106,
    ValueText = 109,
    FileControl = 127,
    VfsFind = 141,
    VfsRegister = 142,
    VfsUnregister = 143,
    ContextDbHandle = 149,
    NextStmt = 152,
    Log = 167,
    DbFilename = 180,
    StmtBusy = 184,
    StmtReadonly = 185,
    UriParameter = 189,
    AutoExtension = 192,
    DbCacheflush = 212,
    UriKey = 245,
    TxnState = 252,
    DbName = 264,
}

struct Host {
    /// Tells this SQLite from another in the same process.
    routines_address: usize,
    create_function: CreateFunction,
    result_text:
        unsafe extern "C" fn(*mut sqlite3_context, *const c_char, c_int, sqlite3_destructor_type),
    result_int64: unsafe extern "C" fn(*mut sqlite3_context, i64),
    result_double: unsafe extern "C" fn(*mut sqlite3_context, f64),
    result_error: unsafe extern "C" fn(*mut sqlite3_context, *const c_char, c_int),
    user_data: unsafe extern "C" fn(*mut sqlite3_context) -> *mut c_void,
    value_int: unsafe extern "C" fn(*mut sqlite3_value) -> c_int,
    value_text: unsafe extern "C" fn(*mut sqlite3_value) -> *const c_char,
    context_db_handle: unsafe extern "C" fn(*mut sqlite3_context) -> *mut sqlite3,
    db_filename: unsafe extern "C" fn(*mut sqlite3, *const c_char) -> *const c_char,
    _vfs: Arc<Registration>,
}

static HOST: OnceLock<Result<Host, String>> = OnceLock::new();

fn host() -> Option<&'static Host> {
    HOST.get()?.as_ref().ok()
}

/// # Safety
/// Promise 2 for `routines`, which must reach as far as `routine`. `F` is that routine's type.
unsafe fn find<F>(routines: Routines, routine: Routine) -> Result<F, String> {
    // SAFETY: the caller's promise. An optional function pointer has the layout of a pointer.
    unsafe { routines.add(routine as usize).cast::<Option<F>>().read() }
        .ok_or_else(|| format!("this SQLite was built without {routine:?}, which Pagewake needs"))
}

/// # Safety
/// Promise 2.
unsafe fn install(routines: Routines) -> Result<Host, String> {
    // SAFETY: the version is checked before any late routine is read, and each type is as in
    // sqlite3ext.h.
    unsafe {
        let version = find::<extern "C" fn() -> c_int>(routines, Routine::LibversionNumber)?();
        if version < OLDEST_SQLITE {
            let (major, minor) = (version / 1_000_000, version / 1000 % 1000);
            return Err(format!(
                "Pagewake needs SQLite 3.31 or later, and this is {major}.{minor}"
            ));
        }
        let api = SqliteApi {
            vfs_find: find(routines, Routine::VfsFind)?,
            vfs_register: find(routines, Routine::VfsRegister)?,
            vfs_unregister: find(routines, Routine::VfsUnregister)?,
            uri_key: find(routines, Routine::UriKey)?,
            uri_parameter: find(routines, Routine::UriParameter)?,
            mprintf: find(routines, Routine::Mprintf)?,
            log: find(routines, Routine::Log)?,
            report: diagnostics::report,
            connections: match version {
                ..FIRST_WITH_SCHEMA_NAMES => None,
                _ => Some(ConnectionApi {
                    auto_extension: find(routines, Routine::AutoExtension)?,
                    commit_hook: find(routines, Routine::CommitHook)?,
                    db_cacheflush: find(routines, Routine::DbCacheflush)?,
                    db_filename: find(routines, Routine::DbFilename)?,
                    db_name: find(routines, Routine::DbName)?,
                    file_control: find(routines, Routine::FileControl)?,
                    next_stmt: find(routines, Routine::NextStmt)?,
                    stmt_busy: find(routines, Routine::StmtBusy)?,
                    stmt_readonly: find(routines, Routine::StmtReadonly)?,
                    txn_state: find(routines, Routine::TxnState)?,
                }),
            },
        };
        let auto_extension: unsafe extern "C" fn(EntryPoint) -> c_int =
            find(routines, Routine::AutoExtension)?;
        let files = Arc::new(Router(Stores::ByPath(stores::find)));
        let host = Host {
            routines_address: routines.addr(),
            create_function: find(routines, Routine::CreateFunction)?,
            result_text: find(routines, Routine::ResultText)?,
            result_int64: find(routines, Routine::ResultInt64)?,
            result_double: find(routines, Routine::ResultDouble)?,
            result_error: find(routines, Routine::ResultError)?,
            user_data: find(routines, Routine::UserData)?,
            value_int: find(routines, Routine::ValueInt)?,
            value_text: find(routines, Routine::ValueText)?,
            context_db_handle: find(routines, Routine::ContextDbHandle)?,
            db_filename: find(routines, Routine::DbFilename)?,
            _vfs: Registration::new(api, Some(c"pagewake"), files)
                .map_err(|error| error.to_string())?,
        };
        owner::look_beside(own_path());
        pagewake_client::at_exit(at_exit);
        auto_extension(add_functions);
        Ok(host)
    }
}

extern "C" fn at_exit() {
    let _ = catch_unwind(stores::leave_all);
}

/// Where this library was loaded from.
fn own_path() -> Option<PathBuf> {
    // SAFETY: zeros are a valid answer, and the name in a real one lives as long as the library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(own_path as *const c_void, &raw mut found) != 0;
        (is_found && !found.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

/// SQLite finds this name from the library's.
///
/// # Safety
/// Promises 1 and 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sqlite3_pagewake_init(
    connection: *mut sqlite3,
    message: *mut *mut c_char,
    routines: Routines,
) -> c_int {
    // SAFETY: the caller's promise.
    let installed = catch_unwind(|| HOST.get_or_init(|| unsafe { install(routines) }));
    let fault = match installed {
        Ok(Ok(host)) if host.routines_address == routines.addr() => {
            // SAFETY: the caller's promise.
            unsafe {
                add_functions(connection, message, routines);
                pagewake_vfs::check_commits(connection);
            }
            // The VFS outlives the connection that loaded it.
            return sqlite::SQLITE_OK_LOAD_PERMANENTLY;
        }
        Ok(Ok(_)) => "another copy of SQLite in this process has loaded Pagewake already",
        Ok(Err(fault)) => fault,
        Err(_) => "a bug in Pagewake caused a panic",
    };
    // SAFETY: the caller's promise. SQLite frees the message, so its own allocator makes it.
    unsafe {
        if let Ok(mprintf) = find::<Mprintf>(routines, Routine::Mprintf)
            && !message.is_null()
        {
            *message = mprintf(c"%s".as_ptr(), c_string(fault).as_ptr());
        }
    }
    sqlite::SQLITE_ERROR
}

/// Runs for the connection that loads the extension, and for each that is opened later.
unsafe extern "C" fn add_functions(
    connection: *mut sqlite3,
    _: *mut *mut c_char,
    _: Routines,
) -> c_int {
    let Some(host) = host() else {
        return sqlite::SQLITE_OK;
    };
    let add = |name: &CStr, data: usize, function: SqlFunction| {
        let (any_count, flags) = (-1, sqlite::SQLITE_UTF8 | sqlite::SQLITE_DIRECTONLY);
        let (name, data) = (name.as_ptr(), ptr::without_provenance_mut(data));
        // SAFETY: promise 1. It fails if the function is there already, which is as good.
        unsafe {
            (host.create_function)(
                connection,
                name,
                any_count,
                flags,
                data,
                Some(function),
                None,
                None,
            )
        };
    };
    add(c"pagewake_last_error", 0, last_error);
    for (index, name) in Answer::NAMES.iter().enumerate() {
        add(&c_string(&["pagewake_", name].concat()), index, answer);
    }
    sqlite::SQLITE_OK
}

/// Given a result code, it answers only for a failure with that code, and only once. So a driver's
/// wrapper never adds an old cause to a new error.
unsafe extern "C" fn last_error(
    context: *mut sqlite3_context,
    count: c_int,
    values: *mut *mut sqlite3_value,
) {
    let Some(host) = host() else { return };
    let error = match count {
        0 => diagnostics::last_error(),
        // SAFETY: promise 3, which covers `count` values.
        _ => diagnostics::take_cause(unsafe { (host.value_int)(*values) }),
    };
    if let Some(error) = error {
        let text = c_string(&error);
        // SAFETY: promise 3. SQLite copies the text before this returns.
        unsafe { (host.result_text)(context, text.as_ptr(), -1, sqlite::SQLITE_TRANSIENT()) };
    }
}

/// The functions that ask the store of the connection's main database.
unsafe extern "C" fn answer(
    context: *mut sqlite3_context,
    count: c_int,
    values: *mut *mut sqlite3_value,
) {
    let Some(host) = host() else { return };
    // SAFETY: promise 3, which covers `count` values. SQLite copies each text that it is given.
    unsafe {
        let text = |text: *const c_char| match text.is_null() {
            true => "",
            false => CStr::from_ptr(text).to_str().unwrap_or_default(),
        };
        let name = Answer::NAMES[(host.user_data)(context).addr()];
        let value = |index| text((host.value_text)(*values.add(index)));
        let arguments: Vec<_> = (0..count as usize).map(value).collect();
        let main = text((host.db_filename)(
            (host.context_db_handle)(context),
            c"main".as_ptr(),
        ));
        let answered = catch_unwind(|| match Handle::of(main) {
            Some(handle) => (handle.answer(name, &arguments)).map_err(|failure| failure.message),
            None => Err("the connection's main database is in no store".into()),
        });
        match answered.unwrap_or_else(|_| Err("a bug in Pagewake caused a panic".into())) {
            Ok(Answer::Integer(number)) => (host.result_int64)(context, number as i64),
            Ok(Answer::Real(number)) => (host.result_double)(context, number),
            Ok(Answer::Text(text)) => {
                let text = c_string(&text);
                (host.result_text)(context, text.as_ptr(), -1, sqlite::SQLITE_TRANSIENT());
            }
            Err(fault) => (host.result_error)(context, c_string(&fault).as_ptr(), -1),
        }
    }
}
