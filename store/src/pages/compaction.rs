//! When RocksDB compacts.

use rocksdb::{BottommostLevelCompaction, CompactOptions, properties};

use super::exit_gate::Pass;
use super::families::family_name;
use super::rocks::PageDirectory;

/// What a few flushes add to any file before RocksDB compacts them by itself.
const UNCOMPACTED_BYTES: u64 = 96 << 20;

impl PageDirectory {
    /// RocksDB compacts only as more is written, so a file that has shrunk would keep its old size.
    pub fn compact_shrunk_files(&self) {
        let files = self.flushed.lock().files.clone();
        for file in files.iter().filter(|file| !file.is_shared) {
            // The file may have been deleted meanwhile.
            let Ok(family) = self.family(&family_name(file)) else {
                continue;
            };
            let pass = Pass::new();
            let stored =
                (self.rocks).property_int_value_cf(&family, properties::LIVE_SST_FILES_SIZE);
            drop(pass);
            if stored.is_ok_and(|bytes| bytes > Some(2 * file.size + UNCOMPACTED_BYTES)) {
                let mut all_levels = CompactOptions::default();
                all_levels.set_bottommost_level_compaction(BottommostLevelCompaction::Force);
                let everything = None::<&[u8]>;
                (self.rocks).compact_range_cf_opt(&family, everything, everything, &all_levels);
            }
        }
    }
}
