//! The store as a whole: real SQLite, RocksDB and log files, with plain SQLite as the oracle.
//!
//! `make test` runs these twice, on a SQLite with batch-atomic writes and on one without.

mod attached;
mod branches;
mod clocks;
mod cold;
mod commits;
mod consumer;
mod damage;
mod differential;
mod encryption;
mod errors;
mod exiting;
mod full_log;
mod healing;
mod holds;
mod in_place;
mod pipelining;
mod salvage;
mod sharing;
mod snapshots;
mod still_sqlite;
mod support;
mod visibility;
mod wal_frames;
mod write_path;
