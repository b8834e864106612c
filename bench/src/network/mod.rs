//! The store on a three-node NATS cluster that syncs before it acknowledges.

mod commits;
pub mod consumer;
mod dqlite;
mod takeover;

use crate::harness::Group;

pub const GROUPS: &[Group] = &[
    ("nats", commits::commits),
    ("takeover", takeover::small),
    ("consumer", consumer::throughput),
    ("consumer_failover", consumer::failover),
    ("idle_shards", consumer::idle),
];
pub const LONG: &[Group] = &[("takeover_1gb", takeover::large)];
