//! The messages that Pagewake stores. `docs/format.md` gives the bytes around them.
//!
//! This crate is a part of `pagewake` and has no stable interface of its own.

include!(concat!(env!("OUT_DIR"), "/pagewake.rs"));

/// The version of everything stored. A reader refuses a higher one.
pub const FORMAT_VERSION: u8 = 1;
