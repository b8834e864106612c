//! A child process whose output goes to the journal.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pagewake_tests::network::signal;

use super::journal::Journal;
use super::network::Host;

const SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);

pub struct Process {
    pub command: Command,
    /// Holds all that it stores.
    pub directory: PathBuf,
    host: Host,
    journal: Arc<Journal>,
    running: Option<(Child, [JoinHandle<()>; 2])>,
}

impl Process {
    pub fn new(command: Command, directory: PathBuf, host: Host, journal: &Arc<Journal>) -> Self {
        Self {
            command,
            directory,
            host,
            journal: journal.clone(),
            running: None,
        }
    }

    pub fn start(&mut self) -> Result<()> {
        self.kill();
        std::fs::create_dir_all(&self.directory)?;
        let command = self.command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = (command.spawn()).with_context(|| format!("cannot start {command:?}"))?;
        let listeners = [
            self.listen(child.stdout.take().context("no pipe")?, Journal::take_event),
            self.listen(child.stderr.take().context("no pipe")?, Journal::take_line),
        ];
        self.running = Some((child, listeners));
        Ok(())
    }

    fn listen(
        &self,
        pipe: impl Read + Send + 'static,
        take: fn(&Journal, Host, &str),
    ) -> JoinHandle<()> {
        let (journal, host) = (self.journal.clone(), self.host);
        thread::spawn(move || {
            let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
            // A kill can cut the last line short.
            while pipe.read_until(b'\n', &mut line).is_ok() && line.pop() == Some(b'\n') {
                take(&journal, host, &String::from_utf8_lossy(&line));
                line.clear();
            }
        })
    }

    /// Returns once the journal has all of its output.
    pub fn kill(&mut self) {
        if let Some((mut child, listeners)) = self.running.take() {
            let _ = child.kill();
            let _ = child.wait();
            listeners.into_iter().for_each(|thread| drop(thread.join()));
            self.journal.take_exit(self.host);
        }
    }

    /// Asks it to stop, and kills it if it does not.
    pub fn shut_down(&mut self) {
        self.signal("INT");
        let start = Instant::now();
        while self.is_running() && start.elapsed() < SHUTDOWN_LIMIT {
            thread::sleep(Duration::from_millis(50));
        }
        self.kill();
    }

    pub fn signal(&mut self, name: &str) {
        if self.is_running()
            && let Some((child, _)) = &self.running
        {
            signal(child, name);
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.running.is_some() && self.exit_status().is_none()
    }

    /// `Some` if it has ended without being killed.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.running.as_mut()?.0.try_wait().ok()?
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
