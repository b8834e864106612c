//! Whole-system tests, in one binary so that it is linked once.

mod cli;
mod command;
mod drivers;
mod etl;
mod extension;
mod formats;
mod metrics;
mod network;
