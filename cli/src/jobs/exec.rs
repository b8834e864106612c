//! `exec`: runs a statement step on the JSON messages of standard input.

use std::io::{Write, stdin, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pagewake_etl::Step;

use crate::exit;
use crate::open::{Locate, Writing, close_after};
use crate::sql::script::decoded;

#[derive(Args)]
#[command(after_help = "Example:\n  echo '{\"id\": 7}' | pagewake exec find-order.yaml")]
pub struct Exec {
    /// The step file, in YAML or JSON. Its JSON messages come on standard input
    step: PathBuf,
    /// The store's directory, for a step that names no other database [default: the step's "store"]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    #[command(flatten)]
    writing: Writing,
}

impl Exec {
    pub fn run(mut self) -> Result<()> {
        let step = Step::load(&self.step)?;
        let file = self.step.display();
        let Locate { log, key_file, .. } = &mut self.writing.locate;
        let directory = match (step.needs_store(), self.store.as_deref().or(step.store())) {
            (true, Some(directory)) => directory,
            (true, None) => exit::with_usage_error(format!(
                "{file} names no \"database_url\", \"system\" or \"store\"; add one, or pass --store DIR"
            )),
            (false, None) if log.is_none() && key_file.is_none() => return answer(&step),
            (false, _) => exit::with_usage_error(format!(
                "{file} runs on another database, so it takes no --store, --log or --key-file"
            )),
        };
        *log = log.take().or(step.log().map(str::to_owned));
        *key_file = key_file.take().or(step.key_file().map(PathBuf::from));
        let store = self.writing.open(directory)?;
        let outcome = answer(&step.on(&store));
        close_after(store, outcome)
    }
}

fn answer(step: &Step) -> Result<()> {
    Ok(step.run_all(decoded(stdin()), |reply| writeln!(stdout(), "{reply}"))?)
}
