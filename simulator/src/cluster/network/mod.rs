//! The server that holds the log, the lease and the snapshots, and each node's way to it.

pub mod client;
pub mod link;
mod log;
mod objects;
pub mod server;
