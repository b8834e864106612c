//! A deterministic simulation of a store under crashes and faults.
//!
//! The bugs that lose commits need a crash at one exact call, and tests on real machines rarely hit
//! it. This crate drives the real VFS, recorder, player, page store and snapshots through seeded
//! work and faults, on one thread and a virtual clock, and compares each recovery with a model made
//! of plain SQLite.
//!
//! A seed gives a [`Script`]. Any subset of its steps is a script too, which is how [`shrink`]
//! works.
//!
//! [`cluster`] is a second simulation, of several nodes and their clocks.

#![forbid(unsafe_code)]

pub mod cluster;
pub mod machine;
mod model;
pub mod reference;
mod script;
mod tally;
mod workload;
mod world;

pub use script::{Script, Step};
pub use tally::Tally;
pub use world::{migration, run};

/// Drops steps for as long as the script still fails.
pub fn shrink(mut script: Script) -> Script {
    let mut width = script.steps.len();
    while width > 1 {
        width = width.div_ceil(2);
        let mut start = 0;
        while start < script.steps.len() {
            let mut shorter = script.clone();
            (shorter.steps).drain(start..script.steps.len().min(start + width));
            match run(&shorter) {
                Err(_) => script = shorter,
                Ok(_) => start += width,
            }
        }
    }
    script
}
