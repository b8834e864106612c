//! The methods of `sqlite3_file`. The numbered promises are in the parent module.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::{ptr, slice};

use libsqlite3_sys::{self as sqlite, SQLITE_OK, sqlite3, sqlite3_file, sqlite3_io_methods};

use super::api::{SqliteApi, c_string, guard, text};
use super::connection;
use super::in_place::InPlace;
use super::registration::Registration;
use crate::error::Result;
use crate::format::SECTOR_BYTES;
use crate::traits::{Control, File, Lock, ShmLock};
use crate::writer::locking;

#[repr(C)]
pub(super) struct OpenFile {
    base: sqlite3_file,
    file: Box<dyn File>,
    in_place: InPlace,
    opened_at: OpenedAt,
    /// Null until SQLite has named it.
    connection: *mut sqlite3,
    may_be_vacuum_target: bool,
}

/// Where a file was opened.
pub(super) struct OpenedAt {
    pub registration: Arc<Registration>,
    pub name: Box<str>,
}

impl OpenedAt {
    fn guard(&self, io_code: c_int, call: impl FnOnce() -> Result<c_int>) -> c_int {
        let Registration { api, files, .. } = &*self.registration;
        guard(api, io_code, |cause| files.poison(&self.name, cause), call)
    }
}

pub(super) fn wrap(
    file: Box<dyn File>,
    opened_at: OpenedAt,
    may_be_vacuum_target: bool,
) -> OpenFile {
    OpenFile {
        base: sqlite3_file { pMethods: &METHODS },
        file,
        in_place: InPlace::default(),
        opened_at,
        connection: ptr::null_mut(),
        may_be_vacuum_target,
    }
}

/// `None` for a file of another VFS.
///
/// # Safety
/// `slot` is null, or a file that no call is using.
pub(super) unsafe fn store_of(slot: *mut sqlite3_file) -> Option<usize> {
    // SAFETY: the caller's promise. Only an `OpenFile` has these methods.
    unsafe {
        let is_ours = ptr::eq(slot.as_ref()?.pMethods, &METHODS);
        is_ours.then(|| (*slot.cast::<OpenFile>()).file.store())
    }
}

static METHODS: sqlite3_io_methods = sqlite3_io_methods {
    iVersion: 3,
    xClose: Some(close),
    xRead: Some(read),
    xWrite: Some(write),
    xTruncate: Some(truncate),
    xSync: Some(sync),
    xFileSize: Some(file_size),
    xLock: Some(lock),
    xUnlock: Some(unlock),
    xCheckReservedLock: Some(check_reserved_lock),
    xFileControl: Some(file_control),
    xSectorSize: Some(sector_size),
    xDeviceCharacteristics: Some(device_characteristics),
    xShmMap: Some(shm_map),
    xShmLock: Some(shm_lock),
    xShmBarrier: Some(shm_barrier),
    xShmUnmap: Some(shm_unmap),
    xFetch: Some(fetch),
    xUnfetch: Some(unfetch),
};

/// # Safety
/// `slot` is an open file of this VFS, and no other call is using it (promise 1).
unsafe fn with_file(
    slot: *mut sqlite3_file,
    io_code: c_int,
    call: impl FnOnce(&mut dyn File) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    let open = unsafe { &mut *slot.cast::<OpenFile>() };
    open.opened_at
        .guard(io_code, || done(call(&mut *open.file)))
}

/// Comes before a lock that may begin a transaction. Returns whether the connection has attached a
/// database that is not in the same store as `slot`.
///
/// # Safety
/// As for [`with_file`].
unsafe fn before_shared_lock(slot: *mut sqlite3_file) -> bool {
    // SAFETY: the caller's promise. Promise 4 gave the connection.
    unsafe {
        let connection = (*slot.cast::<OpenFile>()).connection;
        if (*slot.cast::<OpenFile>()).file.asks_intent() {
            let intent = connection::intent(connection);
            (*slot.cast::<OpenFile>()).file.note_intent(intent);
        }
        connection::has_attached_file(connection, |file| store_of(file) != store_of(slot))
    }
}

fn done(outcome: Result<()>) -> Result<c_int> {
    outcome.map(|()| SQLITE_OK)
}

unsafe extern "C" fn close(slot: *mut sqlite3_file) -> c_int {
    // SAFETY: promise 1: this is the last call, so the value can be moved out.
    let OpenFile {
        file, opened_at, ..
    } = unsafe { slot.cast::<OpenFile>().read() };
    opened_at.guard(sqlite::SQLITE_IOERR_CLOSE, || {
        drop(file);
        Ok(SQLITE_OK)
    })
}

unsafe extern "C" fn read(
    slot: *mut sqlite3_file,
    out: *mut c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: promise 3. The buffer is only written to.
    let buffer = unsafe { slice::from_raw_parts_mut(out.cast::<u8>(), length as usize) };
    // SAFETY: promise 1.
    let open = unsafe { &mut *slot.cast::<OpenFile>() };
    open.opened_at.guard(sqlite::SQLITE_IOERR_READ, || {
        let count = open.file.read(buffer, offset as u64)?;
        buffer[count..].fill(0);
        Ok(match count < buffer.len() {
            true => sqlite::SQLITE_IOERR_SHORT_READ,
            false => SQLITE_OK,
        })
    })
}

unsafe extern "C" fn fetch(
    slot: *mut sqlite3_file,
    offset: i64,
    length: c_int,
    out: *mut *mut c_void,
) -> c_int {
    // SAFETY: promises 1 and 3.
    let (open, out) = unsafe { (&mut *slot.cast::<OpenFile>(), &mut *out) };
    *out = ptr::null_mut();
    open.opened_at.guard(sqlite::SQLITE_IOERR_READ, || {
        let page = offset as u64..offset as u64 + length as u64;
        // Promise 5 is what lets SQLite have the address of a shared block.
        if let Some(address) = open.in_place.hold(page, |page| open.file.block_of(page))? {
            *out = address.cast_mut().cast();
        }
        Ok(SQLITE_OK)
    })
}

/// A null page asks to forget a mapping, and there is none.
unsafe extern "C" fn unfetch(slot: *mut sqlite3_file, _: i64, page: *mut c_void) -> c_int {
    // SAFETY: promise 1.
    let open = unsafe { &mut *slot.cast::<OpenFile>() };
    open.in_place.release(page.cast());
    SQLITE_OK
}

unsafe extern "C" fn write(
    slot: *mut sqlite3_file,
    bytes: *const c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: promise 3.
    let bytes = unsafe { slice::from_raw_parts(bytes.cast::<u8>(), length as usize) };
    let write = |file: &mut dyn File| file.write(bytes, offset as u64);
    // SAFETY: promise 1.
    unsafe { with_file(slot, sqlite::SQLITE_IOERR_WRITE, write) }
}

unsafe extern "C" fn truncate(slot: *mut sqlite3_file, size: i64) -> c_int {
    let truncate = |file: &mut dyn File| file.truncate(size as u64);
    // SAFETY: promise 1.
    unsafe { with_file(slot, sqlite::SQLITE_IOERR_TRUNCATE, truncate) }
}

/// Does nothing: writes reach the log in order, and the commit point waits for the log.
extern "C" fn sync(_: *mut sqlite3_file, _: c_int) -> c_int {
    SQLITE_OK
}

unsafe extern "C" fn file_size(slot: *mut sqlite3_file, out: *mut i64) -> c_int {
    // SAFETY: promises 1 and 3.
    unsafe {
        with_file(slot, sqlite::SQLITE_IOERR_FSTAT, |file| {
            file.size().map(|size| *out = size as i64)
        })
    }
}

fn lock_level(level: c_int) -> Lock {
    match level {
        sqlite::SQLITE_LOCK_NONE => Lock::None,
        sqlite::SQLITE_LOCK_SHARED => Lock::Shared,
        sqlite::SQLITE_LOCK_RESERVED => Lock::Reserved,
        _ => Lock::Exclusive,
    }
}

unsafe extern "C" fn lock(slot: *mut sqlite3_file, level: c_int) -> c_int {
    // SAFETY: promise 1.
    let (may_copy_out, open) = unsafe {
        let may_copy_out = level == sqlite::SQLITE_LOCK_SHARED && before_shared_lock(slot);
        (may_copy_out, &mut *slot.cast::<OpenFile>())
    };
    open.opened_at.guard(sqlite::SQLITE_IOERR_LOCK, || {
        if open.may_be_vacuum_target && !open.connection.is_null() {
            // SAFETY: promise 4 gave the connection, and it has this file open.
            unsafe { connection::refuse_vacuum_target(open.connection, slot) }?;
            open.may_be_vacuum_target = false;
        }
        done(locking(may_copy_out, || open.file.lock(lock_level(level))))
    })
}

unsafe extern "C" fn unlock(slot: *mut sqlite3_file, level: c_int) -> c_int {
    // SAFETY: promise 1.
    unsafe {
        with_file(slot, sqlite::SQLITE_IOERR_UNLOCK, |file| {
            file.unlock(lock_level(level));
            Ok(())
        })
    }
}

unsafe extern "C" fn check_reserved_lock(slot: *mut sqlite3_file, out: *mut c_int) -> c_int {
    // SAFETY: promises 1 and 3.
    unsafe {
        with_file(slot, sqlite::SQLITE_IOERR_CHECKRESERVEDLOCK, |file| {
            *out = file.is_reserved().into();
            Ok(())
        })
    }
}

unsafe extern "C" fn file_control(
    slot: *mut sqlite3_file,
    operation: c_int,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: promises 1 and 4.
    unsafe {
        let open = &mut *slot.cast::<OpenFile>();
        let api = &open.opened_at.registration.api;
        let (file, in_place) = (&mut *open.file, &mut open.in_place);
        open.opened_at.guard(sqlite::SQLITE_IOERR_FSYNC, || {
            let control = match operation {
                sqlite::SQLITE_FCNTL_PDB => {
                    open.connection = argument.cast::<*mut sqlite3>().read();
                    Control::Connection(open.connection.addr())
                }
                sqlite::SQLITE_FCNTL_BEGIN_ATOMIC_WRITE => Control::BeginBatch,
                sqlite::SQLITE_FCNTL_COMMIT_ATOMIC_WRITE => Control::CommitBatch,
                sqlite::SQLITE_FCNTL_ROLLBACK_ATOMIC_WRITE => Control::RollbackBatch,
                sqlite::SQLITE_FCNTL_COMMIT_PHASETWO => Control::Committed,
                sqlite::SQLITE_FCNTL_SYNC => match text(argument.cast())? {
                    Some(super_journal) => Control::Prepared(super_journal),
                    None => return Ok(SQLITE_OK),
                },
                sqlite::SQLITE_FCNTL_PRAGMA => {
                    return Ok(pragma(api, file, in_place, argument.cast()));
                }
                sqlite::SQLITE_FCNTL_MMAP_SIZE => {
                    let size = &mut *argument.cast::<i64>();
                    *size = in_place.exchange_mmap_size(*size);
                    return Ok(SQLITE_OK);
                }
                _ => return Ok(sqlite::SQLITE_NOTFOUND),
            };
            done(file.control(control))
        })
    }
}

/// # Safety
/// `words` is the argument of `SQLITE_FCNTL_PRAGMA`: the answer, the name and the argument.
unsafe fn pragma(
    api: &SqliteApi,
    file: &mut dyn File,
    in_place: &mut InPlace,
    words: *mut *mut c_char,
) -> c_int {
    // SAFETY: the caller's promise. SQLite frees the answer, so its own allocator makes it.
    unsafe {
        let (Ok(Some(name)), Ok(argument)) = (text(*words.add(1)), text(*words.add(2))) else {
            return sqlite::SQLITE_NOTFOUND;
        };
        in_place.note_pragma(name, argument);
        let (code, answer) = match file.pragma(name, argument) {
            None => return sqlite::SQLITE_NOTFOUND,
            Some(Ok(value)) => (SQLITE_OK, value),
            Some(Err(error)) => (sqlite::SQLITE_ERROR, error.to_string()),
        };
        *words = (api.mprintf)(c"%s".as_ptr(), c_string(&answer).as_ptr());
        code
    }
}

extern "C" fn sector_size(_: *mut sqlite3_file) -> c_int {
    SECTOR_BYTES as c_int
}

extern "C" fn device_characteristics(_: *mut sqlite3_file) -> c_int {
    sqlite::SQLITE_IOCAP_BATCH_ATOMIC
        | sqlite::SQLITE_IOCAP_SAFE_APPEND
        | sqlite::SQLITE_IOCAP_SEQUENTIAL
        | sqlite::SQLITE_IOCAP_POWERSAFE_OVERWRITE
}

unsafe extern "C" fn shm_map(
    slot: *mut sqlite3_file,
    index: c_int,
    bytes: c_int,
    extend: c_int,
    out: *mut *mut c_void,
) -> c_int {
    // SAFETY: promises 1 and 3. The region is made of atomics, so SQLite may write through the
    // pointer, and the file keeps it alive until it is unmapped.
    unsafe {
        with_file(slot, sqlite::SQLITE_IOERR_SHMMAP, |file| {
            let region = file.shm_map(index as usize, bytes as usize, extend != 0)?;
            *out = region.map_or(ptr::null_mut(), |region| region.as_ptr().cast_mut().cast());
            Ok(())
        })
    }
}

unsafe extern "C" fn shm_lock(
    slot: *mut sqlite3_file,
    first: c_int,
    count: c_int,
    flags: c_int,
) -> c_int {
    let lock = match flags {
        _ if flags & sqlite::SQLITE_SHM_UNLOCK != 0 => ShmLock::Unlock,
        _ if flags & sqlite::SQLITE_SHM_SHARED != 0 => ShmLock::Shared,
        _ => ShmLock::Exclusive,
    };
    let slots = first as usize..(first + count) as usize;
    // SAFETY: promise 1.
    unsafe {
        let may_copy_out = lock == ShmLock::Shared && before_shared_lock(slot);
        with_file(slot, sqlite::SQLITE_IOERR_SHMLOCK, |file| {
            locking(may_copy_out, || file.shm_lock(slots, lock))
        })
    }
}

extern "C" fn shm_barrier(_: *mut sqlite3_file) {
    fence(Ordering::SeqCst);
}

unsafe extern "C" fn shm_unmap(slot: *mut sqlite3_file, _: c_int) -> c_int {
    // SAFETY: promise 1.
    unsafe {
        with_file(slot, sqlite::SQLITE_IOERR_SHMOPEN, |file| {
            file.shm_unmap();
            Ok(())
        })
    }
}
