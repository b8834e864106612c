//! `run`: runs a job file.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pagewake_etl::{Job, RunOptions};

use super::dry_run;
use super::reporter::Reporter;
use super::runner::run_job;
use crate::exit;
use crate::open::Writing;

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake run job.yaml --once")]
pub struct Run {
    /// The job file, in YAML or JSON
    job: PathBuf,
    /// The store's directory [default: the job's "store"]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// Exit once every pipe has caught up, instead of polling
    #[arg(long)]
    once: bool,
    /// Begin with a full run of each tap and SQL source, which deletes what it does not see
    #[arg(long)]
    full: bool,
    /// Print the tables, their types and what would change, and create nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    writing: Writing,
}

impl Run {
    pub fn run(mut self) -> Result<()> {
        let job = Job::load(&self.job)?;
        let Some(directory) = self.store.as_deref().or(job.store()) else {
            exit::with_usage_error(format!(
                "{} names no \"store\"; add one, or pass --store DIR",
                self.job.display()
            ));
        };
        let log = &mut self.writing.locate.log;
        *log = log.take().or(job.log().map(str::to_owned));
        let key_file = &mut self.writing.locate.key_file;
        *key_file = key_file.take().or(job.key_file().map(PathBuf::from));
        let options = RunOptions::default().once(self.once).full(self.full);
        if self.dry_run {
            return dry_run::print(&job, &self.writing.locate, directory, &options);
        }
        job.check()?;
        let store = self.writing.open(directory)?;
        run_job(&job, store, options, Reporter::of_pipes())
    }
}
