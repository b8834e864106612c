//! PostgreSQL: binary rows out, `COPY` in.

mod activity;
mod attachments;
mod catalog;
mod certificates;
mod checksum;
mod connect;
mod connection;
mod decode;
pub(crate) mod dialect;
mod driver;
mod encode;
mod error;
mod log;
mod parameters;
mod password_file;
mod pooler;
mod rows;
mod session;
mod snapshot;
mod statement;
mod transaction;

pub(crate) use driver::configure;
pub use log::fuzzing;

pub(crate) const KEYS: &[&str] = &["timeout"];
