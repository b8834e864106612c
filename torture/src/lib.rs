//! Breaks real Pagewake processes and their servers, and judges them by what their clients saw.
//!
//! A run is many independent *rounds*, several at a time. Each round starts its own servers and
//! four nodes, with a proxy in every link ([`cluster`]). The nodes run transactions on lists
//! ([`node`]) while a seeded schedule of faults is applied ([`faults`]). Then the faults end, and a
//! node with an empty directory reads everything. [`check`] sees only the [`history`] of those
//! transactions, and knows nothing of Pagewake.

#![forbid(unsafe_code)]

pub mod check;
pub mod cluster;
pub mod faults;
pub mod history;
pub mod node;
pub mod report;
pub mod round;
pub mod run;
