//! `completions`.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::{Args, CommandFactory};
use clap_complete::Shell;

#[derive(Args)]
#[command(after_help = "Examples:\n  source <(pagewake completions bash)\n  \
    pagewake completions fish > ~/.config/fish/completions/pagewake.fish")]
pub struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        // The generator panics if its output fails.
        let (mut command, mut script) = (crate::Cli::command(), Vec::new());
        clap_complete::generate(self.shell, &mut command, "pagewake", &mut script);
        Ok(stdout().write_all(&script)?)
    }
}
