//! Runs jobs.
//!
//! The `runner` gives each pipe a thread. A tap or SQL source (`tap`) opens one `view` of its
//! source and `scan`s it for relations. Each relation and its sink are a `table_sync`, which `copy`
//! brings up to date in one of two ways. `compare` asks the source for checksums by key range, and
//! reads the ranges that differ. Otherwise a `plan` is made from the saved state, and `pass`
//! carries it out. In both, `readers` fill batches while another thread commits each to the sink
//! together with its cursor. A receiver's `stream` does the same with one page at a time, and
//! `messages` with each batch from a broker. A tap may also `follow` its source's log. `dry_run`
//! and `diff` begin in the same way, and only read.

mod check;
mod choice;
mod chunks;
mod compare;
mod context;
mod copy;
mod delivered;
pub(crate) mod diff;
mod dry_run;
mod follow;
mod gaps;
mod identity;
mod indexes;
mod lapsed;
mod late_commits;
mod lineage;
mod masking;
mod messages;
mod offset;
mod page_limit;
mod pass;
mod pattern;
mod plan;
mod query;
mod readers;
mod recent;
mod relation;
mod remask;
mod resolve;
mod runner;
mod scan;
mod sqlite_objects;
mod stream;
mod table_sync;
mod tap;
mod updated;
mod vanished;
mod view;
