//! A `pagewake sql` process that is given one statement at a time.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout};

use pagewake_tests::network::{eventually, signal};

use crate::command::Sandbox;

/// Killed when dropped.
pub struct Process {
    child: Child,
    messages: PathBuf,
}

pub struct Dialogue {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

pub fn start(sandbox: &Sandbox, node: &str, url: &str, options: &[&str]) -> (Process, Dialogue) {
    let messages = sandbox.path(&format!("{node}.stderr"));
    let mut command = sandbox.command(&["sql", node, "--log", url]);
    command
        .args(options)
        .stderr(File::create(&messages).unwrap());
    let mut child = command.spawn().unwrap();
    let dialogue = Dialogue {
        input: child.stdin.take().unwrap(),
        output: BufReader::new(child.stdout.take().unwrap()),
    };
    (Process { child, messages }, dialogue)
}

impl Dialogue {
    /// Sends SQL that prints one line, and returns that line. `None` if the process ends first.
    pub fn ask(&mut self, sql: &str) -> Option<String> {
        self.input.write_all(format!("{sql};\n").as_bytes()).ok()?;
        let mut line = String::new();
        self.output.read_line(&mut line).ok()?;
        line.strip_suffix('\n').map(String::from)
    }
}

impl Process {
    pub fn signal(&self, name: &str) {
        signal(&self.child, name);
    }

    pub fn messages(&self) -> String {
        fs::read_to_string(&self.messages).unwrap()
    }

    /// The exit status, once it has ended. A signal gives -1.
    pub fn status(&mut self) -> Option<i32> {
        Some(self.child.try_wait().unwrap()?.code().unwrap_or(-1))
    }

    #[track_caller]
    pub fn assert_ends(&mut self, status: i32, cause: &str) {
        let (found, messages) = (eventually("an exit", || self.status()), self.messages());
        assert!(
            found == status && messages.contains(cause),
            "{found}: {messages}"
        );
    }

    /// After a trim, a writer cannot always tell whether its last append came before the takeover.
    #[track_caller]
    pub fn assert_replaced(&mut self) {
        match eventually("an exit", || self.status()) {
            1 => self.assert_ends(1, "outcome unknown: another primary has taken over"),
            _ => self.assert_ends(3, "fenced"),
        }
    }

    /// The most memory that it has held so far.
    pub fn peak_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let mut words = status
            .split_whitespace()
            .skip_while(|word| *word != "VmHWM:");
        words.nth(1).unwrap().parse::<u64>().unwrap() << 10
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
