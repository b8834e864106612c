//! What the whole-system tests and the benchmarks share: servers, processes and comparisons.

pub mod compare;
pub mod databases;
pub mod drivers;
pub mod network;
