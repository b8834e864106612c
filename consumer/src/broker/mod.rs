//! The brokers. `interface` says what a consumer asks of one, and `source` chooses it by its URL.

pub mod interface;
mod jetstream;
#[cfg(feature = "kafka")]
mod kafka;
pub mod merged;
pub mod source;
