//! Time and memory when the work grows tenfold. Each piece of work is a process of its own.

use std::path::Path;

use anyhow::{Context, Result};

use crate::harness::{Bench, Group, peak_megabytes, scratch, seconds};
use crate::work::{Kind, Work, library_command};
use crate::{etl, store};

pub const LONG: &[Group] = &[("growth", growth)];

fn works() -> impl Iterator<Item = &'static Work> {
    store::WORKS.iter().chain(etl::WORKS)
}

fn growth(bench: &mut Bench) -> Result<()> {
    for work in works() {
        let (rows, few, many) = (bench.scaled(work.rows), scratch()?, scratch()?);
        (work.prepare)(few.path(), rows)?;
        (work.prepare)(many.path(), 10 * rows)?;
        let [short, small, long, large] = bench.medians(|| {
            let (short, small) = measure(work, few.path(), rows)?;
            let (long, large) = measure(work, many.path(), 10 * rows)?;
            Ok([short, small, long, large])
        })?;
        bench.report(
            &format!("growth_{}_time", work.name),
            long / short,
            format_args!(
                "{long:.2} s for {} rows, {short:.2} s for {rows}",
                10 * rows
            ),
        );
        bench.report(
            &format!("growth_{}_memory", work.name),
            large / small,
            format_args!("{large:.0} MB at peak, and {small:.0} MB"),
        );
    }
    Ok(())
}

/// Seconds and peak megabytes.
fn measure(work: &Work, prepared: &Path, rows: u64) -> Result<(f64, f64)> {
    let empty = scratch()?;
    let mut command = match work.kind {
        Kind::Command(command) => command(prepared, empty.path())?,
        Kind::Library(_) => library_command(work.name, rows, prepared, empty.path())?,
    };
    let mut peak = 0.0;
    let taken = seconds(|| peak_megabytes(&mut command).map(|found| peak = found))?;
    Ok((taken, peak))
}

/// Runs in the child process that [`measure`] starts with `--work`.
pub fn work_here(arguments: &[String]) -> Result<()> {
    let [name, rows, prepared, empty] = arguments else {
        anyhow::bail!("--work takes a name, a count and two directories");
    };
    let work = works().find_map(|work| match work.kind {
        Kind::Library(run) if work.name == name => Some(run),
        _ => None,
    });
    work.context("there is no such work")?(prepared.as_ref(), empty.as_ref(), rows.parse()?)
}
