//! Going on after RocksDB has failed to write.
//!
//! RocksDB then refuses all writes, and after most errors it does so until it is opened again.
//! Readers are still using it, though. So its files are linked into the next numbered directory,
//! that one is opened, and the old one is removed when its last reader has gone.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pagewake_proto::FlushedState;

use super::layer::Layer;
use super::partial::unfetched_bytes;
use super::rocks::{PageDirectory, RemoveOnDrop, copy_live};
use super::rocks_snapshot::RocksSnapshot;
use crate::directory::{UNFINISHED, remove_tree};
use crate::error::{Error, Result};

impl RocksSnapshot {
    /// Writes the next flushed state, durably. This must be the newest one, and `layers` all that
    /// changed since.
    pub(super) fn advance(
        &self,
        flushed: FlushedState,
        layers: &BTreeMap<u64, Layer>,
    ) -> Result<Self> {
        let written = self.write_or_replace(|on_disk| {
            let is_the_same = on_disk.flushed.bookmark == flushed.bookmark
                && unfetched_bytes(&on_disk.flushed) == unfetched_bytes(&flushed);
            match is_the_same && !std::ptr::eq(on_disk, self) {
                // The attempt that failed had already written this state.
                true => Self::pin(on_disk.directory(), on_disk.flushed.clone(), on_disk.number),
                false => on_disk.write(flushed.clone(), layers),
            }
        });
        Ok(written?.with_remote(&self.remote))
    }

    /// Runs `write` on this state, or after an earlier failure on a copy of it in a new directory.
    fn write_or_replace(&self, write: impl Fn(&Self) -> Result<Self>) -> Result<Self> {
        let old = self.directory();
        if !old.has_failed.load(Ordering::Relaxed) {
            return write(self).inspect_err(|_| {
                old.has_failed.store(true, Ordering::Relaxed);
                // Its own attempts to recover would change the files while they are copied.
                old.rocks.cancel_all_background_work(true);
            });
        }
        let name = old.path.file_name().and_then(|name| name.to_str());
        let number = name.and_then(|name| name.parse::<u64>().ok()).unwrap_or(0);
        let next = old.path.with_file_name((number + 1).to_string());
        let unfinished = old.path.with_file_name(UNFINISHED);
        let written = old
            .copy_to(&unfinished, &next)
            .and_then(|copy| write(&copy));
        match &written {
            Ok(_) => _ = old.obsolete.get_or_init(|| RemoveOnDrop(old.path.clone())),
            Err(_) => {
                let _ = fs::rename(&next, &unfinished);
                remove_tree(&unfinished);
            }
        }
        written
    }
}

impl PageDirectory {
    fn copy_to(self: &Arc<Self>, unfinished: &Path, next: &Path) -> Result<RocksSnapshot> {
        remove_tree(unfinished);
        let copy = || {
            copy_live(&self.path, unfinished)?;
            for entry in fs::read_dir(unfinished)? {
                fs::File::open(entry?.path())?.sync_all()?;
            }
            fs::File::open(unfinished)?.sync_all()?;
            fs::rename(unfinished, next)
        };
        copy().map_err(Error::io("create", next))?;
        // The original is still sound, so damage in the copy is a transient failure, not lost data.
        match RocksSnapshot::open(next, self.cache.clone(), self.keep.clone()) {
            Err(error) if error.is_damage() => Err(Error::unavailable(&error).caused_by(error)),
            opened => opened,
        }
    }
}
