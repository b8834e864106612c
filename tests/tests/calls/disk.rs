//! A real file system that is small enough to fill.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

const PAGE_BYTES: u64 = 4096;

/// A memory file system over a directory. It needs a mount namespace of the process's own.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(directory: &Path) -> Self {
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", "size=4m", "none"]);
        assert!(mount.arg(directory).status().unwrap().success());
        Self(directory.into())
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

/// A file that takes up a [`SmallDisk`] until it is dropped.
pub struct Ballast(PathBuf);

impl Ballast {
    pub fn fill(directory: &Path, free_pages: u64) -> Self {
        let path = directory.join("ballast");
        let mut file = File::create(&path).unwrap();
        let full = file.write_all(&vec![0; 5 << 20]).unwrap_err();
        assert_eq!(full.kind(), ErrorKind::StorageFull);
        let length = file.metadata().unwrap().len();
        file.set_len(length - free_pages * PAGE_BYTES).unwrap();
        Self(path)
    }
}

impl Drop for Ballast {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
