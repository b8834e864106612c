//! A server process that ends with its test.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

pub(super) struct Daemon {
    command: Command,
    output: PathBuf,
    child: Option<Child>,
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
        self.child = Some(child.unwrap_or_else(|cause| {
            panic!("cannot start {program:?}: {cause}; scripts/setup-servers installs it")
        }));
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap_or_default()
    }

    /// Waits for `ready`, and fails with the server's output if it exits first.
    pub fn wait_until(&mut self, mut ready: impl FnMut(&Self) -> bool) {
        eventually("a server to start", || {
            let exit = self.child.as_mut().unwrap().try_wait().unwrap();
            assert!(exit.is_none(), "the server exited:\n{}", self.output());
            ready(self).then_some(())
        });
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The program that `scripts/setup-servers` put in its cache, or else the one on `PATH`.
pub(super) fn installed(package: &str, program: &str) -> PathBuf {
    let home_cache = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache");
    let cache = env::var_os("PAGEWAKE_CACHE").map_or_else(
        || {
            env::var_os("XDG_CACHE_HOME")
                .map_or_else(home_cache, PathBuf::from)
                .join("pagewake")
        },
        PathBuf::from,
    );
    let cached = cache.join(package).join("bin").join(program);
    if cached.exists() {
        cached
    } else {
        program.into()
    }
}

/// A port below the range that the kernel hands out, so that it stays free while a server restarts.
pub fn unused_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let offset = std::process::id() % 60 * 200 + TAKEN.fetch_add(1, Ordering::Relaxed);
        let port = 20_000 + (offset % 12_000) as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Calls `attempt` until it gives a value, and fails after a minute and a half.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(
            start.elapsed() < Duration::from_secs(90),
            "gave up waiting for {what}"
        );
        thread::sleep(Duration::from_millis(25));
    }
}

/// Sends a signal, such as `STOP` or `CONT`, to a child.
pub fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(
        Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );
}
