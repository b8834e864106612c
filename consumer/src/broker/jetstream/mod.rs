//! NATS JetStream. A partition is a filter on subjects, and an offset is the stream's sequence.
//!
//! The server keeps nothing for a shard. Each reader makes a consumer of its own that starts at the
//! saved offset, is never acknowledged, and is thrown away at the first doubt.

pub mod broker;
mod delivery;
mod reader;
mod recognition;
pub mod stream;
pub mod subjects;
