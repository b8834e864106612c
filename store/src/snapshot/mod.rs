//! Snapshots, which bound the log and the time that recovery takes.
//!
//! A snapshot is a manifest that lists *packs*: immutable files of compressed blocks, which are read
//! in place. It shares most packs with the snapshot before. The order of the steps is what makes a
//! crash, or a fenced primary, harmless at any of them:
//!
//! 1. Write a pack of what has changed, then the manifest.
//! 2. List everything in the repository.
//! 3. Append a catalog record that names the snapshots to keep. Only a primary can.
//! 4. Read the pins. Delete what was listed and is neither named nor pinned, and trim the log.
//!
//! A primary that wakes at step 4 after a takeover deletes nothing of its successor's, since its
//! list is older than its last record.
//!
//! A full log can take no catalog record. `primary::freeing` then moves the horizon with a marker
//! in the repository, and the next catalog catches up with it.

pub mod borrowing;
pub mod checking;
pub mod envelope;
pub mod location;
pub mod manifest;
pub mod marker;
pub mod pack;
pub mod pack_set;
pub mod packing;
pub mod pins;
pub mod repository;
pub mod retention;
pub mod sweep;
pub mod taking;
pub mod transfer;
