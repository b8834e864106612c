//! Recovery: start from the page directory, a snapshot or nothing, and replay the log from there.
//!
//! A snapshot is read in place, so a recovery from it waits for none of its blocks. A standby is a
//! recovery that keeps following the log.

pub mod base;
pub mod follower;
pub mod history;
mod in_place;
pub mod lost_records;
pub mod opening;
mod sources;
