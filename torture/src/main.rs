use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use pagewake_torture::faults::directed::Directed;
use pagewake_torture::{node, report, run};

/// Breaks Pagewake's nodes and servers, and checks the history of their clients.
#[derive(Parser)]
struct Arguments {
    /// Where the report goes, with the journal and the history of each round that fails
    #[arg(long, global = true, default_value = "target/torture")]
    output: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Applies faults that are drawn from a seed
    Random(run::Random),
    /// Applies a fixed schedule
    Directed { schedule: Directed },
    #[command(hide = true)]
    Node(node::Options),
}

fn main() -> anyhow::Result<ExitCode> {
    let Arguments { output, command } = Arguments::parse();
    let run = match command {
        Command::Random(options) => run::random(&options, &output)?,
        Command::Directed { schedule } => run::directed(schedule, &output)?,
        Command::Node(options) => node::run(&options),
    };
    let path = output.join("report.html");
    std::fs::write(&path, report::html(&run)?)?;
    println!("{}The report is {}", report::text(&run), path.display());
    Ok(ExitCode::from(u8::from(!run.failures().is_empty())))
}
