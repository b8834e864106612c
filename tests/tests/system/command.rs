//! Runs the real command in a scratch directory.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

pub const PAGEWAKE: &str = env!("CARGO_BIN_EXE_pagewake-under-test");

/// A working directory, so that arguments can be relative paths.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(PAGEWAKE);
        command
            .args(arguments)
            .current_dir(&self.0)
            .env_remove("RUST_LOG")
            .env_remove("RUST_BACKTRACE");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn run(&self, arguments: &[&str], input: &[u8]) -> Output {
        let mut child = self.command(arguments).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            // The command may stop reading at an error.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        })
    }

    /// Expects success, and returns standard output.
    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        let output = self.run(arguments, b"");
        assert!(
            output.status.success(),
            "{arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// Expects this exit status, and a message that contains `cause`.
    #[track_caller]
    pub fn fails(&self, arguments: &[&str], status: i32, cause: &str) {
        let output = self.run(arguments, b"");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains(cause), "{arguments:?}: {message}");
        assert_eq!(
            output.status.code(),
            Some(status),
            "{arguments:?}: {message}"
        );
    }
}
