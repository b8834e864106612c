//! The file operations that the file log needs, so that a simulation can lose power under it.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use crate::error::Result;

/// A device and an inode.
pub type FileId = (u64, u64);

pub trait Fs: Send + Sync {
    /// Creates the directory and its parents, durably.
    fn create_directory(&self, path: &Path) -> io::Result<()>;
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    /// Creates, or replaces, a file of `length` zeros.
    fn create(&self, path: &Path, length: u64) -> io::Result<Box<dyn FsFile>>;
    fn open(&self, path: &Path, writable: bool) -> io::Result<Box<dyn FsFile>>;
    /// Which file is at `path` now. No other file gets the identity of one that is open.
    fn identify(&self, path: &Path) -> io::Result<FileId>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn sync_directory(&self, path: &Path) -> io::Result<()>;
    /// Takes an exclusive lock on the file and on its directory, held until the value is dropped,
    /// or names who has it. Deleting the file therefore does not free the lock.
    fn lock(&self, path: &Path, holder: &str) -> io::Result<Result<Box<dyn Send + Sync>, String>>;
}

pub trait FsFile: Send + Sync {
    fn length(&self) -> io::Result<u64>;
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Says that the file is unlikely to be read, so that its memory goes to better use.
    fn uncache(&self) {}

    /// Page by page: after one large write the kernel keeps large folios, which slow every sync.
    fn write_zeros(&self, range: Range<u64>) -> io::Result<()> {
        const PAGE: [u8; 4096] = [0; 4096];
        let mut at = range.start;
        while at < range.end {
            let next = (at + 1).next_multiple_of(PAGE.len() as u64).min(range.end);
            self.write(&PAGE[..(next - at) as usize], at)?;
            at = next;
        }
        Ok(())
    }
}

/// The machine's own file system.
pub struct RealFs;

impl Fs for RealFs {
    fn create_directory(&self, path: &Path) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let missing = path.ancestors().take_while(|at| !at.is_dir()).count();
        fs::create_dir_all(&path)?;
        let mut parents = path.ancestors().skip(1).take(missing);
        parents.try_for_each(|parent| self.sync_directory(parent))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(directory)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn create(&self, path: &Path, length: u64) -> io::Result<Box<dyn FsFile>> {
        let file = read_write().create(true).truncate(true).open(path)?;
        file.set_len(length)?;
        Ok(Box::new(file))
    }

    fn open(&self, path: &Path, writable: bool) -> io::Result<Box<dyn FsFile>> {
        Ok(Box::new(read_write().write(writable).open(path)?))
    }

    fn identify(&self, path: &Path) -> io::Result<FileId> {
        // Once a file's times have been asked for, Linux updates them on the very next write, and
        // that slows its sync. So this asks for the inode alone where it can.
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
            if let Ok(found) = statx(CWD, path, AtFlags::empty(), StatxFlags::INO) {
                let device = makedev(found.stx_dev_major, found.stx_dev_minor);
                return Ok((device, found.stx_ino));
            }
        }
        fs::metadata(path).map(|found| (found.dev(), found.ino()))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn lock(&self, path: &Path, holder: &str) -> io::Result<Result<Box<dyn Send + Sync>, String>> {
        let file = read_write().create(true).truncate(false).open(path)?;
        let directory = File::open(path.parent().unwrap_or(path))?;
        // Closing would not unlock them: a child between fork and exec shares the descriptors.
        let lock = scopeguard::guard([directory, file], |files| {
            files.iter().for_each(|file| drop(file.unlock()))
        });
        let [directory, file] = &*lock;
        let locked = file.try_lock().and_then(|()| match directory.try_lock() {
            // Some network file systems can lock only a file that is open for writing.
            Err(TryLockError::Error(_)) => Ok(()),
            locked => locked,
        });
        match locked {
            Ok(()) => {
                // The holder's name only improves an error message, and a full disk must not keep
                // the store from opening.
                let _ = file
                    .set_len(0)
                    .and_then(|()| file.write_all_at(holder.as_bytes(), 0));
                Ok(Ok(Box::new(lock)))
            }
            Err(TryLockError::WouldBlock) => Ok(Err(match io::read_to_string(file) {
                Ok(holder) if !holder.is_empty() => holder,
                _ => "another process".into(),
            })),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

fn read_write() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true);
    options
}

impl FsFile for File {
    fn length(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    #[cfg(target_os = "linux")]
    fn uncache(&self) {
        let _ = rustix::fs::fadvise(self, 0, None, rustix::fs::Advice::DontNeed);
    }
}
