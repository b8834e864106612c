//! The numbers that name things in a log.

use derive_more::Display;

/// The place of a record in the log. The first record is at 1.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    Display,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Position(u64);

impl Position {
    /// The position with this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// This position's number.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The position after this one.
    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// The place of an append in a backend.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u64);

impl Slot {
    pub const FIRST: Self = Self(1);

    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// Drawn at random for a log's first append, and repeated in every later one.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq)]
#[display("{_0:032x}")]
pub struct StoreId(pub u128);

/// Drawn at random for each opening for writes.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq)]
#[display("{_0:016x}")]
pub struct WriterId(pub u64);
