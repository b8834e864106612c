//! Work on a whole store: copying in and out, listing, restoring and verifying.

mod export;
mod history;
#[cfg(feature = "connection")]
mod import;
mod restore;
#[cfg(feature = "connection")]
mod verify;

pub(crate) use export::export;
pub use history::{Entries, Entry, EntryKind};
#[cfg(feature = "connection")]
pub(crate) use import::open_source;
pub use restore::RestorePoint;
pub(crate) use restore::follower_at;
#[cfg(feature = "connection")]
pub use verify::Verified;

/// Whole databases are copied in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;
