//! The commands that run jobs and show what they have done.

mod entities;
mod exec;
mod reset;
mod run;
pub mod status;
mod sync;
mod watch;

use std::io::{Write, stdout};

use anyhow::Result;
use pagewake::Store;
use pagewake_etl::{Job, RunOptions, Stop};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a database into a store, and resume where an earlier copy stopped
    Sync(sync::Sync),
    /// Run a job file
    Run(run::Run),
    /// Run a statement step on JSON messages
    Exec(exec::Exec),
    /// Print a dataset as JSON Lines
    Entities(entities::Entities),
    /// Forget a pipe's cursor, so that it starts from the beginning
    Reset(reset::Reset),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Sync(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Exec(command) => command.run(),
            Self::Entities(command) => command.run(),
            Self::Reset(command) => command.run(),
        }
    }
}

/// Exits as for any other bad usage.
fn misuse(message: String) -> ! {
    clap::Error::raw(
        clap::error::ErrorKind::MissingRequiredArgument,
        message + "\n",
    )
    .exit()
}

/// Runs a job with progress on standard error, closes the store, and prints the totals.
fn perform(job: &Job, store: Store, options: RunOptions, watch: watch::Watch) -> Result<()> {
    let options = options
        .stop(stop_on_signal()?)
        .observer(move |event| watch.show(event));
    let outcome = job.run(&store, &options);
    drop(options);
    let closed = store.close();
    let report = outcome?;
    closed?;
    let ending = if report.stopped {
        "; stopped on request"
    } else {
        ""
    };
    writeln!(stdout(), "{}{ending}", watch::describe(report.counts))?;
    Ok(())
}

/// The first signal lets the batches in hand commit. A second has its usual effect.
fn stop_on_signal() -> Result<Stop> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let stop = Stop::default();
    let requester = stop.clone();
    std::thread::spawn(move || {
        let mut arriving = signals.forever();
        arriving.next();
        requester.request();
        arriving
            .next()
            .map(signal_hook::low_level::emulate_default_handler)
    });
    Ok(stop)
}
