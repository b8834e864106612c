//! Which faults there are, when they are due, and how they are applied.

pub mod directed;
pub mod kinds;
mod links;
pub mod nemesis;
pub mod schedule;
