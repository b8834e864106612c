//! The row binlog of MySQL and MariaDB.
//!
//! A `position` is a place in one server's log, with the `gtids` that find it again on another
//! server. The `stream` reads `events` from there, and tells where transactions end. The log has
//! neither the names of columns nor, before MySQL 9.6, what foreign keys' actions do. Both come from
//! the catalog (`definition`, `relation`), which holds for the log because any `statement` that
//! changes a table makes it stale. `rows` cuts an event into columns, `values` and `json` spell them
//! as a query would, and `gather` makes steps of them. A `snapshot` is tied to its place in the log.
//!
//! The client's own decoding of rows is not used. It takes signs from metadata that MariaDB does
//! not log by default, fails on MariaDB's own events, and misreads some times, years and decimals.

mod bytes;
mod definition;
mod events;
mod follower;
pub mod fuzzing;
mod gather;
mod gtids;
mod json;
mod position;
mod relation;
mod requirements;
mod rows;
mod snapshot;
mod statement;
mod status;
mod stream;
mod values;
mod words;
