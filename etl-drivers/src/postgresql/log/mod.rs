//! Logical replication with `pgoutput`.
//!
//! A follower has one `slot`, which keeps the log until its changes are confirmed, and two
//! `publications`, which say what is sent. The `stream` reads the changes over a replication
//! connection (`wire`), and `values` turns them into what a query would have given.

mod follower;
pub mod fuzzing;
mod login;
mod position;
mod publications;
mod requirements;
mod slot;
mod stream;
mod tables;
mod values;
mod wire;
