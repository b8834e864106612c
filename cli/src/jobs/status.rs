//! The part of `status` that is about jobs.

use anyhow::Result;
use pagewake::Standby;
use pagewake_etl::PipeStatus;

pub fn read(store: &Standby, status: &pagewake::Status) -> Result<Vec<PipeStatus>> {
    if !status.databases.iter().any(|(name, _)| name == "main.db") {
        return Ok(Vec::new());
    }
    Ok(pagewake_etl::status(&store.connect()?)?)
}

pub fn as_lines(pipes: &[PipeStatus]) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    for pipe in pipes {
        let last_run = pipe.last_run.as_deref().unwrap_or("not ended yet");
        lines.push((
            "pipe",
            format!("{}, {} rows, last run {last_run}", pipe.name, pipe.rows),
        ));
        for part in &pipe.cursors {
            let cursor = part
                .cursor
                .as_ref()
                .map(|cursor| format!(", cursor {cursor}"))
                .unwrap_or_default();
            let unfinished = if part.unfinished {
                ", in a full run"
            } else {
                ""
            };
            lines.push((
                "",
                format!("{}: {} rows{cursor}{unfinished}", part.name, part.rows),
            ));
        }
        let error = pipe.last_error.iter().flat_map(|error| error.lines());
        lines.extend(
            error
                .enumerate()
                .map(|(i, line)| (if i == 0 { "  error" } else { "" }, line.to_owned())),
        );
    }
    lines
}
