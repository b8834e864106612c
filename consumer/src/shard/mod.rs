//! One partition and its store.
//!
//! The `worker` is a shard's thread, which stands by or owns the store as the node tells it. While
//! it owns it, a `session` reads batches, has `apply` run the function on them, and commits. The
//! `outbox` waits for each commit to be acknowledged, and then publishes what it emitted.

mod apply;
mod blame;
pub mod context;
mod outbox;
mod retry;
mod session;
pub mod worker;
