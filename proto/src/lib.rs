//! The messages that Pagewake stores.
//!
//! A log or a snapshot outlives the release that wrote it, and is read by other machines. So every
//! stored message is defined once, in `pagewake.proto`. `docs/format.md` gives the bytes around
//! them.
//!
//! This crate is a part of `pagewake` and has no stable interface of its own.

#![forbid(unsafe_code)]

include!(concat!(env!("OUT_DIR"), "/pagewake.rs"));

/// The version of everything stored. A reader refuses a higher one.
pub const FORMAT_VERSION: u8 = 2;

impl From<&Manifest> for SnapshotRef {
    fn from(manifest: &Manifest) -> Self {
        Self {
            bookmark: manifest.bookmark.clone(),
            replay_cost: manifest.replay_cost,
            has_packs: manifest.state.is_some(),
        }
    }
}
