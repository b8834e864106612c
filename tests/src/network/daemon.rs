//! A server process that ends with its test.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::process::run;

pub(super) struct Daemon {
    command: Command,
    output: PathBuf,
    child: Option<Mutex<Child>>,
}

impl Daemon {
    pub fn start(command: Command, output: PathBuf) -> Self {
        let mut daemon = Self {
            command,
            output,
            child: None,
        };
        daemon.restart();
        daemon
    }

    pub fn restart(&mut self) {
        self.kill();
        let output = File::create(&self.output).unwrap();
        let command = self.command.stdin(Stdio::null());
        let child = command
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .spawn();
        let program = self.command.get_program();
        self.child = Some(child.map(Mutex::new).unwrap_or_else(|cause| {
            panic!("cannot start {program:?}: {cause}; scripts/setup-servers installs it")
        }));
    }

    /// Restarts it as another program, with the same arguments.
    pub fn restart_as(&mut self, program: &Path) {
        let (old, mut new) = (&self.command, Command::new(program));
        let variables = (old.get_envs()).filter_map(|(name, value)| Some((name, value?)));
        new.args(old.get_args()).envs(variables);
        new.current_dir(old.get_current_dir().unwrap_or(Path::new(".")));
        self.command = new;
        self.restart();
    }

    pub fn kill(&mut self) {
        if let Some(child) = self.child.take() {
            let mut child = child.into_inner().unwrap();
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap_or_default()
    }

    pub fn signal(&self, name: &str) {
        signal(&self.child.as_ref().unwrap().lock().unwrap(), name);
    }

    fn has_crashed(&self) -> bool {
        let exit = |child: &Mutex<Child>| child.lock().unwrap().try_wait().unwrap();
        self.child.as_ref().and_then(exit).is_some()
    }

    /// Waits for `ready`, whose error is the server's answer.
    #[track_caller]
    pub fn wait_until(&self, ready: impl FnMut() -> Result<(), String>) {
        await_servers(std::slice::from_ref(self), "a server to start", ready);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The directory into which `scripts/setup-servers` installs.
pub fn cache() -> PathBuf {
    let home_cache = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache");
    env::var_os("PAGEWAKE_CACHE").map_or_else(
        || {
            env::var_os("XDG_CACHE_HOME")
                .map_or_else(home_cache, PathBuf::from)
                .join("pagewake")
        },
        PathBuf::from,
    )
}

/// The program that `scripts/setup-servers` put in its cache, or else the one on `PATH`.
pub fn installed(package: &str, program: &str) -> PathBuf {
    let cached = cache().join(package).join("bin").join(program);
    if cached.exists() {
        cached
    } else {
        program.into()
    }
}

/// Calls `attempt` until it gives a value, and fails after a minute and a half.
#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    match poll_until_timeout(attempt) {
        Some(value) => value,
        None => panic!("gave up waiting for {what}"),
    }
}

fn poll_until_timeout<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(90) {
        if let Some(value) = attempt() {
            return Some(value);
        }
        thread::sleep(Duration::from_millis(25));
    }
    None
}

/// As [`eventually`], for something that servers are to do. An attempt that fails gives their
/// answer. If one of them exits, or the time is up, this prints the last answer and their output.
#[track_caller]
pub(super) fn await_servers<T>(
    servers: &[Daemon],
    what: &str,
    mut attempt: impl FnMut() -> Result<T, String>,
) -> T {
    let mut answer = String::new();
    let outcome = poll_until_timeout(|| match servers.iter().any(Daemon::has_crashed) {
        true => Some(None),
        false => attempt().map_err(|last| answer = last).ok().map(Some),
    });
    let cause = match outcome {
        Some(Some(value)) => return value,
        Some(None) => "a server exited",
        None => "the time is up",
    };
    let outputs: Vec<_> = servers.iter().map(Daemon::output).collect();
    panic!(
        "gave up waiting for {what}: {cause}\nlast answer: {answer}\n--- server output\n{}",
        outputs.join("--- server output\n")
    );
}

/// Sends a signal, such as `STOP` or `CONT`, to a child.
pub fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    run(Command::new("sh").args(["-c", &kill]), "");
}
