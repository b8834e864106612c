//! Pagewake.
