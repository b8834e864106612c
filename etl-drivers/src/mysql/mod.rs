//! MySQL and MariaDB, over prepared statements.

mod attachments;
mod catalog;
mod connect;
mod convert;
pub(crate) mod dialect;
mod error;
mod log;
mod transaction;

pub(crate) use connect::configure;
pub use log::fuzzing;

pub(crate) const KEYS: &[&str] = &["timeout"];
