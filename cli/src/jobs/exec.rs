//! `exec`.

use std::io::{Write, stdin, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use encoding_rs_io::DecodeReaderBytesBuilder;
use pagewake_etl::Step;

use crate::open::Writing;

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
        let log = &mut self.writing.locate.log;
        let directory = match (step.needs_store(), self.store.as_deref().or(step.store())) {
            (true, Some(directory)) => directory,
            (true, None) => super::misuse(format!(
                "{file} names no \"database_url\", \"system\" or \"store\"; add one, or pass --store DIR"
            )),
            (false, None) if log.is_none() => return answer(&step),
            (false, _) => super::misuse(format!(
                "{file} runs on another database, so it takes no --store or --log"
            )),
        };
        *log = log.take().or(step.log().map(str::to_owned));
        let store = self.writing.open(directory)?;
        let outcome = answer(&step.on(&store));
        let closed = store.close();
        outcome?;
        Ok(closed?)
    }
}

fn answer(step: &Step) -> Result<()> {
    let input = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(stdin());
    Ok(step.run_all(input, |reply| writeln!(stdout(), "{reply}"))?)
}
