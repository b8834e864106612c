//! The `pagewake` command: SQL, jobs and the upkeep of a store, for people at a shell and for
//! scripts.
//!
//! The `pagewake` and `pagewake-etl` libraries do the work. This crate adds what a process needs
//! around them: arguments, progress and messages on standard error, signals, an HTTP endpoint for
//! metrics and health, and an exit status that tells a failure from bad usage and from being
//! fenced. Each subcommand is a struct of its arguments with a `run` method.
//!
//! It is a library only so that the tests and the benchmarks can embed it.

mod branches;
mod completions;
mod crashtest;
mod diagnostics;
mod exit;
mod ffi;
mod health;
mod jobs;
mod keys;
mod log;
mod maintain;
mod metrics;
mod open;
mod progress;
mod serve;
mod sql;
mod status;
mod transfer;

/// For Pagewake's own fuzz targets.
#[doc(hidden)]
pub mod internals {
    pub use crate::ffi::is_complete;
    pub use crate::sql::script::statements;
}

use std::ffi::OsString;
use std::net::SocketAddr;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// SQLite whose commits survive the loss of the machine
#[derive(Parser)]
#[command(name = "pagewake", version, max_term_width = 100)]
#[command(after_help = "\
Examples:
  pagewake sync shop.db ./shop --log file:///mnt/safe/shop
  pagewake sql ./shop \"SELECT count(*) FROM orders\"
  pagewake status ./shop

Exit status: 0 done, 1 failed, 2 bad usage or configuration, 3 fenced, 4 compare found differences.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Serve /metrics and /health at this address, such as 127.0.0.1:9464
    #[arg(long, global = true, help_heading = "Diagnostics")]
    #[arg(value_name = "HOST:PORT", value_parser = metrics::parse_address)]
    metrics: Option<SocketAddr>,
    /// How to write messages and traces on standard error. RUST_LOG chooses the traces
    #[arg(long, global = true, help_heading = "Diagnostics")]
    #[arg(value_name = "FORMAT", default_value = "text")]
    trace_format: diagnostics::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Run SQL from the argument, standard input or a prompt
    Sql(sql::Sql),
    /// Copy a database into a store, and resume where an earlier copy stopped
    Sync(jobs::sync::Sync),
    /// Compare a database with its copy in a store, row by row
    Compare(jobs::compare::Compare),
    /// Run a job file
    Run(jobs::run::Run),
    /// Run a statement step on JSON messages
    Exec(jobs::exec::Exec),
    /// Print a dataset as JSON Lines
    Entities(jobs::entities::Entities),
    /// Forget a pipe's cursor, so that it starts from the beginning
    Reset(jobs::reset::Reset),
    /// Copy a plain SQLite file into a store, page for page
    Import(transfer::Import),
    /// Copy a database out to a new plain SQLite file, page for page
    Export(transfer::Export),
    /// Show a store's positions, sizes and jobs
    Status(status::Status),
    /// List the log's records
    Log(log::Log),
    /// Take a snapshot now, and trim the log
    Snapshot(maintain::Snapshot),
    /// Make a new, independent store as of a position or a time
    Restore(maintain::Restore),
    /// Make a writable branch of a store, without copying its data
    Branch(branches::Branch),
    /// Make a branch independent of its parent
    Detach(branches::Detach),
    /// Stop keeping data for a branch that has been deleted
    DropBranch(branches::DropBranch),
    /// Make a new, independent store from whatever can still be read of a damaged one
    Salvage(maintain::Salvage),
    /// Rebuild from the log and snapshots alone, and compare every page
    Verify(maintain::Verify),
    /// Delete one database of a store and free its space
    Remove(maintain::Remove),
    /// Print a new key for an encrypted store
    Keygen(keys::Keygen),
    /// Change the key of an encrypted store, without rewriting its data
    Rekey(keys::Rekey),
    /// Crash a SQL script at each position of its log, and check every recovery
    Crashtest(crashtest::Crashtest),
    /// Print a completion script for a shell
    Completions(completions::Completions),
    /// Own a store for the processes that use the extension, which starts this by itself
    #[command(hide = true)]
    Serve,
}

/// Runs the command line `arguments`, whose first is the program's name.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    ffi::configure_process();
    let cli = Cli::parse_from(arguments);
    if !matches!(cli.command, Command::Serve) {
        diagnostics::start(cli.trace_format);
    }
    let serving = cli.metrics.map_or(Ok(()), metrics::serve);
    let outcome = serving.and_then(|()| dispatch(cli.command));
    // A failed command has not closed its store. This drops the last handle to it.
    health::unregister();
    exit::report(outcome)
}

fn dispatch(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Sql(command) => command.run(),
        Command::Sync(command) => command.run(),
        Command::Compare(command) => command.run(),
        Command::Run(command) => command.run(),
        Command::Exec(command) => command.run(),
        Command::Entities(command) => command.run(),
        Command::Reset(command) => command.run(),
        Command::Import(command) => command.run(),
        Command::Export(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Log(command) => command.run(),
        Command::Snapshot(command) => command.run(),
        Command::Restore(command) => command.run(),
        Command::Branch(command) => command.run(),
        Command::Detach(command) => command.run(),
        Command::DropBranch(command) => command.run(),
        Command::Salvage(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Remove(command) => command.run(),
        Command::Keygen(command) => command.run(),
        Command::Rekey(command) => command.run(),
        Command::Crashtest(command) => command.run(),
        Command::Completions(command) => command.run(Cli::command()),
        Command::Serve => serve::run(),
    }
}
