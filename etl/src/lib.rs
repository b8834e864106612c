//! ETL jobs on a Pagewake store.
//!
//! Rows and the cursor that follows them commit in one transaction, in whichever database the rows
//! go to. A job that is killed at any moment resumes at that cursor.
//!
//! ```no_run
//! use pagewake::Store;
//! use pagewake_etl::{Job, RunOptions, SyncOptions};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let store = Store::builder("warehouse").open()?;
//! let copy = Job::sync("postgresql://etl@localhost/erp", SyncOptions::default().table("orders"))?;
//! let report = copy.run(&store, &RunOptions::default())?;
//! println!("{} rows", report.counts.read);
//!
//! Job::load("job.yaml")?.run(&store, &RunOptions::default().once(true))?;
//! # Ok(()) }
//! ```

#![warn(missing_docs)]

mod batch;
mod binder;
mod driver;
mod engine;
mod error;
#[doc(hidden)]
pub mod internals;
mod job;
mod schema;
mod sink;
mod spool;
mod status;
mod step;
mod time;
mod value;

pub use engine::{Counts, Event, Report, RunOptions, Stop};
pub use error::{Error, ErrorKind, Result};
pub use job::{Job, SyncOptions};
pub use sink::{Entities, Entity, entities};
pub use status::{CursorStatus, PipeStatus, reset, status};
pub use step::{Reply, Step};
