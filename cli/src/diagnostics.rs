//! Messages, warnings and traces, on standard error. Errors in writing them are ignored.

use std::env;
use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr};
use std::sync::OnceLock;

use tracing_subscriber::EnvFilter;

pub const DEFAULT_FILTER: &str = "error,pagewake=warn";
/// The target of the command's own messages, which are shown whatever `RUST_LOG` says.
const COMMAND: &str = "command";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

static FORMAT: OnceLock<Format> = OnceLock::new();

pub fn start(format: Format) {
    let setting = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let filter = setting("RUST_LOG").unwrap_or_else(|| DEFAULT_FILTER.into());
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("{filter},{COMMAND}=info")))
        .with_writer(stderr)
        .log_internal_errors(false);
    match FORMAT.get_or_init(|| format) {
        Format::Json => subscriber.json().flatten_event(true).init(),
        Format::Text => subscriber
            .with_ansi(stderr().is_terminal() && setting("NO_COLOR").is_none())
            .with_target(false)
            .init(),
    }
}

fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Tells the user what is happening.
pub fn say(message: impl Display) {
    match is_json() {
        true => tracing::info!(target: COMMAND, "{message}"),
        false => write_line("", message),
    }
}

pub fn warn(message: impl Display) {
    match is_json() {
        true => tracing::warn!(target: COMMAND, "{message}"),
        false => write_line("warning: ", message),
    }
}

pub fn error(message: impl Display) {
    match is_json() {
        true => tracing::error!(target: COMMAND, "{message}"),
        false => write_line("error: ", message),
    }
}

fn write_line(label: &str, message: impl Display) {
    let _ = stderr().write_all(format!("{label}{message}\n").as_bytes());
}
