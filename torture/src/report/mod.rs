//! The result of a run, for the terminal and as one page of HTML.

mod timeline;

use std::fmt::Write;

use anyhow::Result;

use crate::round::Round;
use crate::run::Run;

const STYLE: &str = "body { font-family: sans-serif; max-width: 1100px; margin: auto } \
    pre { white-space: pre-wrap }";
const LEGEND: &str = "Each chart has a round's faults above, and below them the slowest write of \
    each half second: green if it was acknowledged, red if it failed, and orange if its outcome is \
    unknown. A blue line is a takeover, and a purple one an election of the log's leader.";

fn verdict(run: &Run) -> &'static str {
    match run.failures().is_empty() {
        true => "PASSED",
        false => "FAILED",
    }
}

pub fn text(run: &Run) -> String {
    let mut text = String::new();
    for (kind, count) in run.faults_by_kind() {
        text += &format!("{count:>8}  {kind}\n");
    }
    text += "\n";
    for count in run.counts() {
        text += &format!("{:>8}  {}\n", count.found, count.name);
    }
    text += &format!("\n{} in {} s\n", verdict(run), run.elapsed.as_secs());
    let excuses = run.rounds.iter().filter_map(Round::excuse);
    (run.failures().into_iter().chain(excuses)).fold(text, |text, line| text + &line + "\n")
}

pub fn html(run: &Run) -> Result<String> {
    let summary = text(run).replace('&', "&amp;").replace('<', "&lt;");
    let mut page = format!(
        "<!doctype html>\n<meta charset=\"utf-8\">\n<title>Pagewake under faults</title>\n\
         <style>{STYLE}</style>\n<h1>Pagewake under faults: {}</h1>\n<pre>{summary}</pre>\n\
         <p>{LEGEND}</p>\n",
        verdict(run)
    );
    for round in &run.rounds {
        let verdict = match round.failures().is_empty() {
            true if round.fault_of_nats.is_some() => "damaged by NATS, and refused",
            true => "passed",
            false => "FAILED",
        };
        let (seed, backend, chart) = (round.seed, round.backend, timeline::svg(round)?);
        writeln!(
            page,
            "<h2>Seed {seed} on {backend}: {verdict}</h2>\n{chart}"
        )?;
    }
    Ok(page)
}
