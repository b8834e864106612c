//! `branch`, `detach` and `drop-branch`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use pagewake::RestorePoint;

use crate::maintain::NewStore;
use crate::open::Locate;

#[derive(Args)]
#[command(after_help = "Examples:\n  pagewake branch ./shop ./trial\n  \
    pagewake branch ./shop ./at-noon --at 2026-03-01T12:00:00Z")]
pub struct Branch {
    /// The store's directory
    store: PathBuf,
    #[command(flatten)]
    target: NewStore,
    /// A position, as `log` lists them, or an RFC 3339 time [default: now]
    #[arg(long, value_name = "POSITION|TIME")]
    at: Option<RestorePoint>,
    #[command(flatten)]
    locate: Locate,
}

impl Branch {
    pub fn run(self) -> Result<()> {
        let position = (self.locate.builder(&self.store)).branch(self.target.builder(), self.at)?;
        let new = self.target.new.display();
        Ok(writeln!(stdout(), "branched position {position} to {new}")?)
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  pagewake detach ./trial")]
pub struct Detach {
    /// The branch's directory
    store: PathBuf,
    #[command(flatten)]
    locate: Locate,
}

impl Detach {
    pub fn run(self) -> Result<()> {
        let copied = ByteSize(self.locate.builder(&self.store).detach()?);
        let store = self.store.display();
        Ok(writeln!(
            stdout(),
            "{store} is independent, after copying {copied}"
        )?)
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  rm -r ./trial && pagewake drop-branch ./shop trial")]
pub struct DropBranch {
    /// The parent's directory
    store: PathBuf,
    /// The branch's name or id, as `status` gives them
    branch: String,
    #[command(flatten)]
    locate: Locate,
}

impl DropBranch {
    pub fn run(self) -> Result<()> {
        Ok(self.locate.builder(&self.store).drop_branch(&self.branch)?)
    }
}
