//! Work on a whole store: copying in and out, listing, restoring, branching, salvaging and
//! verifying.

pub mod branch;
pub mod branches;
pub mod contents;
mod copying;
pub mod entries;
pub mod export;
pub mod import;
mod new_store;
pub mod restore;
pub mod salvage;
mod time_search;
pub mod verify;
