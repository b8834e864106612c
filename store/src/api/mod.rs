//! The public types: the builder, the store, the standby, and their connections and commits.

pub mod builder;
pub mod commit;
pub mod connection;
mod connector;
pub mod joined;
mod local;
pub mod on_demand;
mod owner;
mod serving;
mod sql_tools;
pub mod standby;
pub mod status;
pub mod store;
