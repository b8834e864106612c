//! The files of a store, as of one position.
//!
//! A block is looked for in the dirty layer, in the frozen layer that is being flushed, in the
//! cache, and then in RocksDB. RocksDB always holds one exact *flushed state*: every file as of one
//! record that the log has acknowledged. A page directory that started from a snapshot is *partial*
//! at first. It knows which blocks it lacks, and fetches those from a block source.

pub mod block_set;
pub mod changed;
mod compaction;
mod copy_references;
pub mod delta;
#[cfg(test)]
mod direct_tests;
mod exit_gate;
mod families;
pub mod filling;
pub mod layer;
mod listing;
mod moved_pages;
pub mod page_store;
pub mod partial;
mod read_ahead;
mod reading;
mod replacing;
pub mod rocks;
pub mod rocks_snapshot;
mod table;
pub mod tail;
pub mod version;
