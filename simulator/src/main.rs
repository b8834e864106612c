//! `simulate`: runs seeds, or a script that an earlier run printed.

#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use pagewake_simulator::{Script, Tally, cluster, reference, run, shrink};

/// Crashes and recovers stores, and checks them against plain SQLite
#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// Stop early, after this many cycles
    #[arg(long)]
    cycles: Option<u64>,
    /// Run the script in this file instead
    #[arg(long, conflicts_with_all = ["seed", "seeds", "cycles"])]
    script: Option<PathBuf>,
    /// Run the checks on the reference file system instead
    #[arg(long, conflicts_with = "script")]
    reference: bool,
    /// Simulate several nodes, their clocks and their links instead
    #[arg(long, conflicts_with_all = ["script", "reference", "no_shrink"])]
    cluster: bool,
    /// Print what the nodes do
    #[arg(long, requires = "cluster")]
    trace: bool,
    /// Leave a failing script as long as it is
    #[arg(long)]
    no_shrink: bool,
}

fn main() -> anyhow::Result<ExitCode> {
    let arguments = Arguments::parse();
    if let Some(path) = &arguments.script {
        let text = std::fs::read_to_string(path).context("cannot read the script")?;
        println!("{}", run(&text.parse()?)?);
        return Ok(ExitCode::SUCCESS);
    }
    let mut total = Tally::default();
    for seed in (arguments.seed..).take(arguments.seeds as usize) {
        if arguments.reference {
            for check in [
                reference::compare_pages,
                reference::append_through_power_cuts,
            ] {
                total.add(&check(seed).with_context(|| format!("seed {seed}"))?);
            }
            continue;
        }
        let script = Script::generate(seed);
        let outcome = match arguments.cluster {
            true => cluster::run(seed, arguments.trace).map(|outcome| {
                if arguments.trace {
                    eprintln!("The digest of seed {seed} is {:016x}.", outcome.digest);
                }
                outcome.tally
            }),
            false => run(&script),
        };
        match outcome {
            Ok(tally) => total.add(&tally),
            Err(failure) if arguments.cluster => {
                eprintln!("seed {seed} fails: {failure:#}");
                eprintln!("Replay it with --cluster --trace --seed {seed}.\nBefore it:\n{total}");
                return Ok(ExitCode::FAILURE);
            }
            Err(failure) => {
                eprintln!("seed {seed} fails: {failure:#}\nReplay it with --seed {seed}.");
                if !arguments.no_shrink {
                    eprintln!("Or save this shorter script, for --script:");
                    print!("{}", shrink(script));
                }
                eprintln!("Before it:\n{total}");
                return Ok(ExitCode::FAILURE);
            }
        }
        if arguments
            .cycles
            .is_some_and(|cycles| total.cycles() >= cycles)
        {
            break;
        }
    }
    println!("{total}");
    Ok(ExitCode::SUCCESS)
}
