//! Simulated time, and the threads that run in it.

pub mod clock;
pub mod process;
pub mod timeline;
