//! The owner's side of a store's socket. `pagewake_client` describes the protocol.
//!
//! Whoever holds a store's directory serves it, with one thread for each session.

mod admission;
mod calls;
pub mod node;
mod reading;
mod registry;
pub mod server;
mod session;
mod state;
mod writing;
