//! Reads jobs and steps: from a file, from text, or the one pipe that `sync` stands for.

mod broker;
pub(crate) mod file;
mod follow;
mod mask;
mod pipe;
mod receiver;
pub(crate) mod spec;
pub(crate) mod step;
pub(crate) mod sync;
mod system;
mod tap;
