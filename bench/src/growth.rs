//! Time and memory when the work grows tenfold. Each piece of work is a process of its own.

use std::path::Path;

use anyhow::{Context, Result};

use crate::harness::{Bench, Group, peak_megabytes, run, scratch, seconds};
use crate::work::{Kind, Work, library_command};
use crate::{etl, store};

pub const LONG: &[Group] = &[("growth", growth)];

/// Before a work's name, it asks for plain SQLite's form of that work.
const PLAIN: &str = "plain-";

fn works() -> impl Iterator<Item = &'static Work> {
    store::WORKS.iter().chain(etl::WORKS)
}

fn growth(bench: &mut Bench) -> Result<()> {
    for work in works() {
        let (rows, few, many) = (bench.scaled(work.rows), scratch()?, scratch()?);
        (work.prepare)(few.path(), rows)?;
        (work.prepare)(many.path(), 10 * rows)?;
        let plain_seconds = |prepared: &Path, rows| match work.plain {
            Some(_) => {
                let (name, empty) = (format!("{PLAIN}{}", work.name), scratch()?);
                let mut command = library_command(&name, rows, prepared, empty.path())?;
                seconds(|| run(&mut command).map(drop))
            }
            None => Ok(0.0),
        };
        let [short, small, long, large, plain_short, plain_long] = bench.medians(|| {
            let (short, small) = measure(work, few.path(), rows)?;
            let plain_short = plain_seconds(few.path(), rows)?;
            let (long, large) = measure(work, many.path(), 10 * rows)?;
            let plain_long = plain_seconds(many.path(), 10 * rows)?;
            Ok([short, small, long, large, plain_short, plain_long])
        })?;
        if work.plain.is_some() {
            bench.report(
                &format!("growth_{}_sqlite", work.name),
                plain_long / plain_short,
                format_args!("plain SQLite: {plain_long:.2} s, and {plain_short:.2} s"),
            );
        }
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
        _ if name.strip_prefix(PLAIN) == Some(work.name) => work.plain,
        Kind::Library(run) if work.name == name => Some(run),
        _ => None,
    });
    work.context("there is no such work")?(prepared.as_ref(), empty.as_ref(), rows.parse()?)
}
