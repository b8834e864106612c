//! The socket in a store's directory.
//!
//! To connect, a process needs the right to write the socket and to enter the directory. The socket
//! is given the directory's owner, group and permissions, so that this means: to write the
//! directory.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{ErrorKind, Result};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, lchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use crate::protocol::TRUST;
use crate::sys;

pub const NAME: &str = "socket";
/// What fits in a socket's address.
const MAX_PATH_BYTES: usize = 107;

/// A socket as a file. Its inode is not used again while its listener lives.
#[derive(Clone)]
pub struct SocketFile {
    path: PathBuf,
    inode: (u64, u64),
}

/// Who may use a directory.
#[derive(PartialEq)]
pub struct Rights {
    user: u32,
    group: u32,
    mode: u32,
    list: Option<Vec<u8>>,
}

pub(crate) fn connect(directory: &Path) -> Result<(UnixStream, SocketFile)> {
    let file = SocketFile::find(directory)?;
    Ok((with_address(directory, |at| UnixStream::connect(at))?, file))
}

/// To be called with the directory locked. Nobody may be accepted before [`SocketFile::restrict`].
pub fn listen(directory: &Path) -> Result<(UnixListener, SocketFile)> {
    // A copy of a directory may have a plain file in its place.
    if fs::remove_file(directory.join(NAME)).is_ok() {
        // The last owner died, and its clients may still begin transactions without asking.
        std::thread::sleep(TRUST);
    }
    let listener = with_address(directory, |at| UnixListener::bind(at))?;
    Ok((listener, SocketFile::find(directory)?))
}

fn with_address<T>(directory: &Path, call: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let path = directory.join(NAME);
    if path.as_os_str().len() <= MAX_PATH_BYTES {
        return call(&path);
    }
    let open = File::open(directory)?;
    call(format!("/proc/self/fd/{}/{NAME}", open.as_raw_fd()).as_ref())
}

impl SocketFile {
    fn find(directory: &Path) -> Result<Self> {
        let path = directory.join(NAME);
        let inode = inode(&path)?;
        Ok(Self { path, inode })
    }

    /// False once the directory has been deleted, moved or replaced.
    pub fn is_in_place(&self) -> bool {
        match inode(&self.path) {
            Ok(inode) => inode == self.inode,
            Err(error) => !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
        }
    }

    pub fn remove(&self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }

    /// The directory's rights as they are now.
    pub fn rights(&self) -> Result<Rights> {
        let directory = self.path.parent().unwrap_or(&self.path);
        let found = fs::metadata(directory)?;
        Ok(Rights {
            user: found.uid(),
            group: found.gid(),
            mode: found.mode(),
            list: sys::access_list(&c_path(directory)?),
        })
    }

    /// Lets only those connect who have all rights to the directory.
    pub fn restrict(&self, rights: &Rights) -> Result<()> {
        let path = c_path(&self.path)?;
        // Only root can give a file away, and anybody else owns the store by those same rights.
        let _ = lchown(&self.path, Some(rights.user), None);
        let has_group = lchown(&self.path, None, Some(rights.group)).is_ok();
        let is_full = |class: &u32| rights.mode & class == *class;
        // In another group, the directory's own group would count among the others.
        let mode: u32 = match has_group || rights.mode & 0o077 == 0o077 {
            true => [0o700, 0o070, 0o007].into_iter().filter(is_full).sum(),
            false => 0o700,
        };
        sys::set_access_list(&path, rights.list.as_deref().filter(|_| has_group))?;
        sys::set_mode(&path, mode)
    }
}

fn inode(path: &Path) -> Result<(u64, u64)> {
    let found = fs::symlink_metadata(path)?;
    match found.file_type().is_socket() {
        true => Ok((found.dev(), found.ino())),
        false => Err(ErrorKind::NotFound.into()),
    }
}

fn c_path(path: &Path) -> Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}
