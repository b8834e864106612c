//! Which nodes there are, and which of them owns each shard.

pub mod assignment;
pub mod identity;
pub mod membership;
