//! From an outcome to a message and an exit status.

use std::io::{self, Write};
use std::process::ExitCode;

use pagewake::ErrorKind;

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const FENCED: u8 = 3;

pub fn report(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the output has all that they wanted.
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            error.chain().find_map(status).unwrap_or(FAILED).into()
        }
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn status(error: &(dyn std::error::Error + 'static)) -> Option<u8> {
    if let Some(error) = error.downcast_ref::<pagewake_etl::Error>() {
        return Some(match error.kind() {
            pagewake_etl::ErrorKind::Config => BAD_USAGE,
            pagewake_etl::ErrorKind::Fenced => FENCED,
            _ => FAILED,
        });
    }
    match error.downcast_ref::<pagewake::Error>()?.kind() {
        ErrorKind::Config => Some(BAD_USAGE),
        ErrorKind::Fenced => Some(FENCED),
        _ => Some(FAILED),
    }
}
