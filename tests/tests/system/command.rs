//! Runs the real command in a scratch directory.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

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
        self.program(PAGEWAKE, arguments)
    }

    /// Any program, with all three streams piped.
    pub fn program(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(&self.0)
            .env("PAGEWAKE_MASK_KEY", "the key that tests mask with")
            .env_remove("PAGEWAKE_KEY")
            .env("PAGEWAKE_COMMAND", PAGEWAKE)
            .env_remove("RUST_LOG")
            .env_remove("RUST_BACKTRACE");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// A shell script in a mount namespace of its own. `$0` is the command under test.
    pub fn with_own_mounts(&self, script: &str) -> Command {
        let arguments = ["--map-root-user", "--mount", "sh", "-c", script, PAGEWAKE];
        self.program("unshare", &arguments)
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

/// Sends `sql` to a child that reads SQL, and returns what it has printed once that has run.
#[track_caller]
pub fn converse(child: &mut Child, sql: &str) -> String {
    writeln!(child.stdin.as_mut().unwrap(), "{sql};\nSELECT 'done';").unwrap();
    let mut printed = String::new();
    for line in BufReader::new(child.stdout.as_mut().unwrap()).lines() {
        match line.unwrap().as_str() {
            "done" => return printed,
            line => printed.extend([line, "\n"]),
        }
    }
    let errors = child.stderr.take().map(std::io::read_to_string);
    panic!("the child ended during {sql}: {errors:?}");
}
