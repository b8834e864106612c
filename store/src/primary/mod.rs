//! The primary: takes the VFS's records, applies them to its pages and queues them for the log.
//!
//! `takeover` makes a node the primary, `volume` is the path of its commits, and `closing` ends it.

pub mod claiming;
mod closing;
pub mod freeing;
mod lease;
mod lease_term;
mod observer;
pub mod open;
mod shipping;
mod snapshots;
pub mod state;
pub mod takeover;
mod volume;
pub mod waiting;
pub mod watch;
