//! The calls into C that the standard library does not wrap.

use std::ffi::{CStr, OsStr, c_int};
use std::fs::File;
use std::io::{Error, ErrorKind, Result};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

const PAGE_BYTES: usize = 4096;
const ACCESS_LIST: &CStr = c"system.posix_acl_access";
const MAX_ACCESS_LIST_BYTES: usize = 65_536;

/// How many files this process may have open.
pub fn open_file_limit() -> u64 {
    // SAFETY: the call takes a number, and gives -1 if there is no limit.
    u64::try_from(unsafe { libc::sysconf(libc::_SC_OPEN_MAX) }).unwrap_or(u64::MAX)
}

/// A page of memory that two processes share.
pub struct SharedPage(NonNull<[AtomicU64; PAGE_BYTES / 8]>);

// SAFETY: the page is only reached as atomics.
unsafe impl Send for SharedPage {}

// SAFETY: as for `Send`.
unsafe impl Sync for SharedPage {}

impl SharedPage {
    /// A page of zeros, and the descriptor with which another process maps it.
    pub fn new() -> Result<(Self, OwnedFd)> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is a string, and a new descriptor has no other owner.
        let file =
            unsafe { File::from_raw_fd(checked(libc::memfd_create(c"pagewake".as_ptr(), flags))?) };
        file.set_len(PAGE_BYTES as u64)?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: this command takes one number.
        checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) })?;
        Ok((Self::map(&file)?, file.into()))
    }

    pub fn map(file: &File) -> Result<Self> {
        // If the other side could shrink the file, a read of the page would kill this process.
        // SAFETY: this command takes no argument.
        let seals = checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) })?;
        if seals & libc::F_SEAL_SHRINK == 0 || file.metadata()?.len() != PAGE_BYTES as u64 {
            return Err(ErrorKind::InvalidData.into());
        }
        let (access, file) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: the kernel chooses a free address.
        let page = unsafe {
            libc::mmap(
                ptr::null_mut(),
                PAGE_BYTES,
                access,
                libc::MAP_SHARED,
                file,
                0,
            )
        };
        let mapped = NonNull::new(page.cast()).filter(|_| page != libc::MAP_FAILED);
        mapped.map(Self).ok_or_else(Error::last_os_error)
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the page stays mapped until this is dropped, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedPage {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no reference to it is left.
        unsafe { libc::munmap(self.0.as_ptr().cast(), PAGE_BYTES) };
    }
}

/// A control message that carries one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: RawFd,
}

const RIGHTS_BYTES: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

/// Calls `call` with a message of the `length` bytes at `bytes`, and of `rights`.
fn with_message(
    (bytes, length): (*mut u8, usize),
    rights: Option<&mut Rights>,
    mut call: impl FnMut(&mut libc::msghdr) -> isize,
) -> Result<usize> {
    let mut part = libc::iovec {
        iov_base: bytes.cast(),
        iov_len: length,
    };
    // SAFETY: zeros are a message without parts.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
    if let Some(rights) = rights {
        message.msg_control = ptr::from_mut(rights).cast();
        message.msg_controllen = RIGHTS_BYTES as _;
    }
    loop {
        match usize::try_from(call(&mut message)).map_err(|_| Error::last_os_error()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

fn rights(descriptor: RawFd) -> Rights {
    // SAFETY: zeros are a valid header.
    let mut header: libc::cmsghdr = unsafe { std::mem::zeroed() };
    header.cmsg_len = RIGHTS_BYTES as _;
    (header.cmsg_level, header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    Rights { header, descriptor }
}

/// Sends all of `bytes`. It raises no `SIGPIPE`, which would end a host that has not ignored it.
pub fn send(stream: &UnixStream, mut bytes: &[u8], file: Option<BorrowedFd<'_>>) -> Result<()> {
    let mut attached = file.map(|file| rights(file.as_raw_fd()));
    while !bytes.is_empty() {
        let part = (bytes.as_ptr().cast_mut(), bytes.len());
        let sent = with_message(part, attached.take().as_mut(), |message| {
            // SAFETY: the message's parts outlive the call, which only reads them.
            unsafe { libc::sendmsg(stream.as_raw_fd(), message, libc::MSG_NOSIGNAL) }
        })?;
        bytes = &bytes[sent..];
    }
    Ok(())
}

/// Whether a read would return at once.
pub fn is_readable(stream: &UnixStream) -> bool {
    let mut watched = libc::pollfd {
        fd: stream.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: it is given one valid entry.
    unsafe { libc::poll(&raw mut watched, 1, 0) != 0 }
}

/// Receives some bytes, and the descriptor that came with them.
pub fn receive(stream: &UnixStream, buffer: &mut [u8]) -> Result<(usize, Option<File>)> {
    let (part, mut attached) = ((buffer.as_mut_ptr(), buffer.len()), rights(-1));
    let count = with_message(part, Some(&mut attached), |message| {
        // SAFETY: the message's parts outlive the call, and have the sizes that it gives.
        unsafe { libc::recvmsg(stream.as_raw_fd(), message, libc::MSG_CMSG_CLOEXEC) }
    })?;
    let Rights { header, descriptor } = attached;
    let has_file = descriptor >= 0 && header.cmsg_type == libc::SCM_RIGHTS;
    // SAFETY: the kernel has just made this descriptor.
    Ok((
        count,
        has_file.then(|| unsafe { File::from_raw_fd(descriptor) }),
    ))
}

/// A clock that runs on while the machine is suspended, as a lease does.
pub fn uptime() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn at_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    // SAFETY: the handlers do not unwind, and this library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler does not unwind, and this library is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// Closes a descriptor in a forked child, whose owner then forgets it.
pub fn close_inherited(descriptor: RawFd) {
    // SAFETY: `Socket` neither uses nor closes a descriptor from before a fork.
    unsafe { libc::close(descriptor) };
}

/// A file's POSIX access list, if it has one.
pub fn access_list(path: &CStr) -> Option<Vec<u8>> {
    let (path, name) = (path.as_ptr(), ACCESS_LIST.as_ptr());
    let read = |list: &mut [u8]| {
        // SAFETY: both names are strings, and the buffer has that much room.
        let length = unsafe { libc::getxattr(path, name, list.as_mut_ptr().cast(), list.len()) };
        usize::try_from(length).ok()
    };
    // Without room it only says whether there is a list.
    read(&mut [])?;
    let mut list = vec![0; MAX_ACCESS_LIST_BYTES];
    let length = read(&mut list)?;
    Some(list[..length].to_vec())
}

/// Gives a file this access list, or none. It does not follow a link.
pub fn set_access_list(path: &CStr, list: Option<&[u8]>) -> Result<()> {
    let (path, name) = (path.as_ptr(), ACCESS_LIST.as_ptr());
    // SAFETY: both names are strings, and the list has that length.
    let done = checked(unsafe {
        match list {
            Some(list) => libc::lsetxattr(path, name, list.as_ptr().cast(), list.len(), 0),
            None => libc::lremovexattr(path, name),
        }
    });
    match done.as_ref().map_err(Error::raw_os_error) {
        Err(Some(libc::ENODATA | libc::ENOTSUP)) if list.is_none() => Ok(()),
        _ => done.map(drop),
    }
}

/// Changes a file's mode. It does not follow a link.
pub fn set_mode(path: &CStr, mode: u32) -> Result<()> {
    let (here, no_links) = (libc::AT_FDCWD, libc::AT_SYMLINK_NOFOLLOW);
    // SAFETY: the path is a string.
    let change = |flags| checked(unsafe { libc::fchmodat(here, path.as_ptr(), mode, flags) });
    let is_link = || Path::new(OsStr::from_bytes(path.to_bytes())).is_symlink();
    match change(no_links) {
        // Before 2.32, glibc refuses the flag.
        Err(error) if error.raw_os_error() == Some(libc::ENOTSUP) && !is_link() => change(0),
        changed => changed,
    }
    .map(drop)
}

fn checked(result: c_int) -> Result<c_int> {
    match result {
        ..0 => Err(Error::last_os_error()),
        _ => Ok(result),
    }
}
