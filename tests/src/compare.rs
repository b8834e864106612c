//! Comparing databases, and finding the sample data.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Says that a test did not run, where the test runner cannot swallow it.
pub fn report_not_run(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(std::io::stderr(), "NOT RUN: {test}: {why}");
}

/// A file of the Chinook sample database, from the directory that `PAGEWAKE_SAMPLES` names.
pub fn sample(name: &str) -> Option<PathBuf> {
    let directory = std::env::var_os("PAGEWAKE_SAMPLES");
    if directory.is_none() {
        report_not_run("PAGEWAKE_SAMPLES does not name a directory with Chinook");
    }
    Some(Path::new(&directory?).join(name))
}

/// What the stock `sqlite3` shell prints for `sql` on a plain file.
pub fn sqlite3(file: &Path, sql: &str) -> String {
    let output = Command::new("sqlite3")
        .args(["-init", "/dev/null", "-bail"])
        .arg(file)
        .arg(sql)
        .output();
    let output = output.expect("the sqlite3 shell is installed");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}
