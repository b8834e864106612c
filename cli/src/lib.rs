//! The `pagewake` command. It is a library only so that tests and benchmarks can embed it.

mod diagnostics;
mod exit;
mod jobs;
mod log;
mod maintain;
mod open;
mod progress;
mod sql;
mod status;
mod transfer;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// SQLite whose commits survive the loss of the machine
#[derive(Parser)]
#[command(name = "pagewake", version, max_term_width = 100)]
#[command(after_help = "Exit status: 0 done, 1 failed, 2 bad usage or configuration, 3 fenced.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run SQL from the argument, standard input or a prompt
    Sql(sql::Sql),
    #[command(flatten)]
    Jobs(jobs::Command),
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
    /// Rebuild from the log and snapshots alone, and compare every page
    Verify(maintain::Verify),
    /// Delete one database of a store and free its space
    Remove(maintain::Remove),
}

/// Runs the command line `arguments`, whose first is the program's name.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let cli = Cli::parse_from(arguments);
    diagnostics::start();
    exit::report(match cli.command {
        Command::Sql(command) => command.run(),
        Command::Jobs(command) => command.run(),
        Command::Import(command) => command.run(),
        Command::Export(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Log(command) => command.run(),
        Command::Snapshot(command) => command.run(),
        Command::Restore(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Remove(command) => command.run(),
    })
}
