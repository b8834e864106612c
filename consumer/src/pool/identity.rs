//! A node's identity. Its directory keeps it, so that a node which restarts gets the shards whose
//! stores it already has.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::path::Path;

use pagewake_recoverylog::{Environment, Machine};

use crate::error::{Error, Result};

pub struct Identity {
    pub id: u64,
    _lock: File,
}

impl Identity {
    pub fn lock(directory: &Path) -> Result<Self> {
        let path = directory.join("node");
        let failure = |cause| Error::config(format!("cannot use {}: {cause}", path.display()));
        fs::create_dir_all(directory).map_err(failure)?;
        let mut options = File::options();
        let opened = options.read(true).append(true).create(true).open(&path);
        let mut file = opened.map_err(failure)?;
        file.try_lock().map_err(|cause| match cause {
            TryLockError::Error(cause) => failure(cause),
            TryLockError::WouldBlock => Error::config(format!(
                "another node is running in {}: give each node a directory of its own",
                directory.display()
            )),
        })?;
        let mut saved = Vec::new();
        file.read_to_end(&mut saved).map_err(failure)?;
        let id = match u64::from_str_radix(String::from_utf8_lossy(&saved).trim(), 16) {
            Ok(id) => id,
            Err(_) => {
                let id = Machine.random();
                let written = file.set_len(0).and_then(|()| writeln!(file, "{id:016x}"));
                written.map(|()| id).map_err(failure)?
            }
        };
        Ok(Self { id, _lock: file })
    }
}
