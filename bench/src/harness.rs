//! Rounds, medians and the report.

use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// With this variable set, the benchmark's own binary is the `pagewake` command.
pub const AS_COMMAND: &str = "PAGEWAKE_BENCH_AS_COMMAND";

/// Names a file in which a child leaves its peak memory, in kB.
const PEAK_FILE: &str = "PAGEWAKE_BENCH_PEAK_FILE";

/// A name for the command line, and the benchmarks that it runs.
pub type Group = (&'static str, fn(&mut Bench) -> Result<()>);

pub struct Bench {
    pub rounds: usize,
    scale: f64,
    pub figures: serde_json::Map<String, serde_json::Value>,
}

impl Bench {
    pub fn new(rounds: usize, scale: f64) -> Result<Self> {
        ensure!(
            rounds > 0 && scale > 0.0,
            "rounds and scale must be above zero"
        );
        println!(
            "{:<28} {:>8}  measured (medians of {rounds} rounds)",
            "key", "figure"
        );
        Ok(Self {
            rounds,
            scale,
            figures: Default::default(),
        })
    }

    /// The size of some work, given its usual size.
    pub fn scaled(&self, usual: u64) -> u64 {
        ((usual as f64 * self.scale) as u64).max(1)
    }

    /// Runs `round` again and again. It measures each contender once, so that they are interleaved.
    /// Returns the median for each.
    pub fn medians<const N: usize>(
        &self,
        mut round: impl FnMut() -> Result<[f64; N]>,
    ) -> Result<[f64; N]> {
        let rounds = (0..self.rounds)
            .map(|_| round())
            .collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| {
            median(rounds.iter().map(|round| round[index]).collect())
        }))
    }

    pub fn report(&mut self, key: &str, figure: f64, measured: impl std::fmt::Display) {
        println!("{key:<28} {figure:>8.2}  {measured}");
        self.figures.insert(key.into(), figure.into());
    }

    /// Reports our rate over theirs.
    pub fn compare(&mut self, key: &str, ours: f64, baseline: &str, theirs: f64) {
        self.report(
            key,
            ours / theirs,
            format_args!("Pagewake {ours:.0}/s, {baseline} {theirs:.0}/s"),
        );
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// On the disk that `TMPDIR` is on, which should be a real one.
pub fn scratch() -> Result<TempDir> {
    Ok(TempDir::with_prefix("pagewake-bench-")?)
}

pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

/// Operations per second, given that `work` does `count` of them.
pub fn rate(count: u64, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    Ok(count as f64 / seconds(work)?)
}

/// The `pagewake` command, as built with this benchmark.
pub fn pagewake() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(AS_COMMAND, "1");
    Ok(command)
}

/// Runs a command to its end, and returns its output.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// A program that runs until this is dropped.
pub struct Running(Child);

impl Running {
    pub fn start(command: &mut Command) -> std::io::Result<Self> {
        let quiet = command.stdout(Stdio::null()).stderr(Stdio::null());
        quiet.spawn().map(Self)
    }

    pub fn check(&mut self) -> Result<()> {
        ensure!(self.0.try_wait()?.is_none(), "a rival has ended early");
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs this program as a child, and returns its peak resident memory.
pub fn peak_megabytes(command: &mut Command) -> Result<f64> {
    let file = tempfile::NamedTempFile::new()?;
    run(command.env(PEAK_FILE, file.path()))?;
    Ok(std::fs::read_to_string(file.path())?.parse::<f64>()? * 1024.0 / 1e6)
}

/// Called by the child as it ends, to write the figure that [`peak_megabytes`] reads.
pub fn write_peak_memory() -> Result<()> {
    if let Some(path) = std::env::var_os(PEAK_FILE) {
        std::fs::write(path, own_status("VmHWM")?.to_string())?;
    }
    Ok(())
}

/// A number from this process's `/proc` status.
pub fn own_status(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let mut words = status.split_whitespace();
    words.find(|word| word.strip_suffix(':') == Some(field));
    Ok(words.next().context("no such field")?.parse()?)
}
