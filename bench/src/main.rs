//! Side-by-side benchmarks, which say what Pagewake's durability costs against the alternatives.
//!
//! Absolute speeds depend on the machine and on whatever else it is doing. So a benchmark measures
//! Pagewake and a baseline, such as plain SQLite or a bare NATS publish, in interleaved rounds of
//! one run, and reports the ratio of their medians. Benchmarks are run in named groups.

mod chart;
mod cold;
mod etl;
mod extension;
mod growth;
mod harness;
mod network;
mod store;
mod work;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::harness::{AS_COMMAND, Bench, Group, write_peak_memory};

/// What `make bench` runs.
const USUAL: &[&[Group]] = &[
    store::GROUPS,
    network::GROUPS,
    extension::GROUPS,
    cold::GROUPS,
    etl::GROUPS,
    etl::compare::GROUPS,
];
/// These take minutes each, and run only when named, or with `all`.
const LONG: &[&[Group]] = &[store::LONG, network::LONG, etl::LONG, growth::LONG];

#[derive(Parser)]
struct Arguments {
    /// Groups to run, or `all`
    groups: Vec<String>,
    /// Also write the ratios to this file
    #[arg(long)]
    json: Option<PathBuf>,
    /// Also draw the ratios against plain SQLite in this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Interleaved rounds, of which the median counts
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Multiplies the size of the work
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Prints the rate of this many awaited commits, for another build to compare with its own
    #[arg(long, hide = true)]
    awaited_round: Option<u64>,
    /// Does one piece of the work of the group `growth`
    #[arg(long, hide = true, num_args = 4)]
    work: Option<Vec<String>>,
    /// Is one process that uses the extension, or plain SQLite, on this database
    #[arg(long, hide = true)]
    worker: Option<String>,
    /// Runs one node of a consumer: its source, its directory and its number of shards
    #[arg(long, hide = true, num_args = 3)]
    consumer_node: Option<Vec<String>>,
}

fn main() -> Result<ExitCode> {
    let is_owner = std::env::args_os().skip(1).eq(["serve"]);
    if is_owner || std::env::var_os(AS_COMMAND).is_some() {
        let status = pagewake_cli::run(std::env::args_os());
        return write_peak_memory().map(|()| status);
    }
    let arguments = Arguments::parse();
    if let Some(work) = arguments.work {
        growth::work_here(&work)?;
        return write_peak_memory().map(|()| ExitCode::SUCCESS);
    }
    if let Some(place) = arguments.worker {
        return extension::work(&place).map(|()| ExitCode::SUCCESS);
    }
    if let Some(node) = arguments.consumer_node {
        return network::consumer::node_here(&node).map(|()| ExitCode::SUCCESS);
    }
    if let Some(count) = arguments.awaited_round {
        println!("{}", store::awaited_round(count)?);
        return Ok(ExitCode::SUCCESS);
    }
    let known = || USUAL.iter().chain(LONG).copied().flatten();
    let is_named = |name: &str| arguments.groups.iter().any(|given| given == name);
    for given in arguments.groups.iter().filter(|given| *given != "all") {
        let names: Vec<_> = known().map(|(name, _)| *name).collect();
        ensure!(
            names.contains(&given.as_str()),
            "there is no group {given}: the groups are {}",
            names.join(", ")
        );
    }
    let chosen: Vec<_> = match arguments.groups.is_empty() {
        true => USUAL.iter().copied().flatten().collect(),
        false => known()
            .filter(|(name, _)| is_named(name) || is_named("all"))
            .collect(),
    };
    let mut bench = Bench::new(arguments.rounds, arguments.scale)?;
    for (_, run) in chosen {
        run(&mut bench)?;
    }
    if let Some(path) = arguments.json {
        std::fs::write(path, serde_json::to_string_pretty(&bench.figures)? + "\n")?;
    }
    if let Some(path) = arguments.chart {
        std::fs::write(path, chart::svg(&bench.figures))?;
    }
    Ok(ExitCode::SUCCESS)
}
