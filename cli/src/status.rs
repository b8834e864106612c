//! `status`: shows a store's positions, sizes and jobs.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use humantime::{format_duration, format_rfc3339_seconds};
use indicatif::HumanDuration;
use pagewake::{Standby, internals};
use pagewake_consumer::internals::Saved;
use serde_json::json;

use crate::jobs;
use crate::open::Reading;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  pagewake status ./shop\n  pagewake status ./shop --json | jq .position"
)]
pub struct Status {
    /// The store's directory
    store: PathBuf,
    /// One JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: Reading,
}

impl Status {
    pub fn run(self) -> Result<()> {
        let reader = self.reading.open(&self.store)?;
        let mut status = reader.status()?;
        let data_bytes = status.databases.iter().map(|(_, bytes)| bytes).sum();
        status.unfetched_bytes = internals::unfetched_in_directory(&reader).unwrap_or(data_bytes);
        let jobs = jobs::status::read(&reader, &status)?;
        let shard = shard(&reader, &status)?;
        let mut out = stdout().lock();
        if self.json {
            let mut object = internals::status_json(&status);
            object["jobs"] = json!(jobs);
            if let Some((shard, waiting)) = &shard {
                let checkpoint = &shard.checkpoint;
                object["shard"] = json!({
                    "consumer": shard.consumer,
                    "source": checkpoint.source,
                    "next_offset": checkpoint.next,
                    "lag": checkpoint.lag,
                    "waiting_outputs": waiting,
                    "stopped": shard.stopped,
                });
            }
            writeln!(out, "{object}")?;
        } else {
            for (label, value) in as_lines(&status)
                .into_iter()
                .chain(jobs::status::as_lines(&jobs))
                .chain(shard.into_iter().flat_map(shard_lines))
            {
                writeln!(out, "{label:<10} {value}")?;
            }
        }
        Ok(())
    }
}

/// What a consumer has saved and how many outputs are waiting, if the store is one of its shards.
fn shard(reader: &Standby, status: &pagewake::Status) -> Result<Option<(Saved, i64)>> {
    if !status.databases.iter().any(|(name, _)| name == "main.db") {
        return Ok(None);
    }
    let connection = reader.connect()?;
    let Some(saved) = Saved::load(&connection)? else {
        return Ok(None);
    };
    Ok(Some((saved, Saved::count_waiting_outputs(&connection)?)))
}

fn shard_lines((shard, waiting): (Saved, i64)) -> Vec<(&'static str, String)> {
    let mut lines = vec![
        (
            "shard",
            format!("of {}: {}", shard.consumer, shard.checkpoint),
        ),
        ("outputs", format!("{waiting} waiting to be published")),
    ];
    lines.extend(shard.stopped.map(|cause| ("stopped", cause)));
    lines
}

fn as_lines(status: &pagewake::Status) -> Vec<(&'static str, String)> {
    let primary = match &status.primary {
        Some(node) => format!("{node}, unless it has died"),
        None => "none: the store is closed".into(),
    };
    let period = format_duration(status.retain);
    let retained = match status.retain_budget_bytes {
        Some(budget) => format!(", retaining up to {period} within {}", ByteSize(budget)),
        None if status.retain.is_zero() => String::new(),
        None => format!(", retaining {period}"),
    };
    let snapshots = match status.snapshots.last() {
        Some((position, time)) => format!(
            "{} in {}, the newest at position {position}, {}",
            status.snapshots.len(),
            ByteSize(status.snapshot_bytes),
            ago(*time)
        ),
        None => "none".into(),
    };
    let log_bytes = ByteSize(status.log_bytes);
    let mut lines = vec![
        ("store", status.store.clone()),
        ("role", format!("{} (this command)", status.role)),
        ("primary", primary),
        (
            "position",
            format!("{}, {}", status.position, ago(status.time)),
        ),
        ("horizon", format!("{}{retained}", status.horizon)),
        ("log", format!("{log_bytes} at {}", status.log)),
        (
            "encrypted",
            if status.encrypted { "yes" } else { "no" }.into(),
        ),
        ("snapshots", snapshots),
    ];
    lines.extend(
        status
            .databases
            .iter()
            .map(|(name, bytes)| ("database", format!("{name}, {}", ByteSize(*bytes)))),
    );
    if status.unfetched_bytes > 0 {
        let lacking = ByteSize(status.unfetched_bytes);
        lines.push((
            "unfetched",
            format!("{lacking} is not in this directory yet"),
        ));
    }
    lines.extend(
        status
            .depends_on
            .iter()
            .map(|url| ("depends on", url.clone())),
    );
    lines.extend(status.branches.iter().map(|branch| {
        let (name, id, log) = (&branch.name, &branch.id, &branch.log);
        ("branch", format!("{name} (id {id}), with its log at {log}"))
    }));
    lines
}

fn ago(time: SystemTime) -> String {
    let age = HumanDuration(time.elapsed().unwrap_or_default());
    format!("{age} ago ({})", format_rfc3339_seconds(time))
}
