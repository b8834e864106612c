//! `status`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use humantime::{format_duration, format_rfc3339_micros, format_rfc3339_seconds};
use serde_json::{Value, json};

use crate::jobs;
use crate::open::Reading;

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake status ./shop --json")]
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
        let status = reader.status()?;
        let jobs = jobs::status::read(&reader, &status)?;
        let mut out = stdout().lock();
        if self.json {
            let mut object = as_json(&status);
            object["jobs"] = json!(jobs);
            writeln!(out, "{object}")?;
        } else {
            for (label, value) in as_lines(&status)
                .into_iter()
                .chain(jobs::status::as_lines(&jobs))
            {
                writeln!(out, "{label:<10} {value}")?;
            }
        }
        Ok(())
    }
}

fn as_json(status: &pagewake::Status) -> Value {
    let time = |time| format_rfc3339_micros(time).to_string();
    let databases = status
        .databases
        .iter()
        .map(|(name, bytes)| json!({ "name": name, "bytes": bytes }));
    let snapshots = status
        .snapshots
        .iter()
        .map(|(at, taken)| json!({ "position": at.get(), "time": time(*taken) }));
    json!({
        "store": status.store,
        "log": status.log,
        "role": status.role.to_string(),
        "primary": status.primary,
        "position": status.position.get(),
        "time": time(status.time),
        "horizon": status.horizon.get(),
        "retain_seconds": status.retain.as_secs(),
        "batch_atomic": status.batch_atomic,
        "databases": databases.collect::<Value>(),
        "snapshots": snapshots.collect::<Value>(),
        "log_bytes": status.log_bytes,
        "snapshot_bytes": status.snapshot_bytes,
    })
}

fn as_lines(status: &pagewake::Status) -> Vec<(&'static str, String)> {
    let primary = match &status.primary {
        Some(node) => format!("{node}, which has not closed the store"),
        None => "none".into(),
    };
    let retained = match status.retain.is_zero() {
        true => String::new(),
        false => format!(", retaining {}", format_duration(status.retain)),
    };
    let snapshots = match status.snapshots.last() {
        Some((position, time)) => format!(
            "{} in {}, the newest at position {position} ({})",
            status.snapshots.len(),
            ByteSize(status.snapshot_bytes),
            format_rfc3339_seconds(*time)
        ),
        None => "none".into(),
    };
    let mut lines = vec![
        ("store", status.store.clone()),
        ("role", status.role.to_string()),
        ("primary", primary),
        (
            "position",
            format!(
                "{} ({})",
                status.position,
                format_rfc3339_seconds(status.time)
            ),
        ),
        ("horizon", format!("{}{retained}", status.horizon)),
        (
            "log",
            format!("{} at {}", ByteSize(status.log_bytes), status.log),
        ),
        ("snapshots", snapshots),
    ];
    lines.extend(
        status
            .databases
            .iter()
            .map(|(name, bytes)| ("database", format!("{name}, {}", ByteSize(*bytes)))),
    );
    lines
}
