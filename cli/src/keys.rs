//! `keygen` and `rekey`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pagewake::Key;

use crate::diagnostics;
use crate::open::Locate;

#[derive(Args)]
#[command(after_help = "Example:\n  (umask 077; pagewake keygen > shop.key)")]
pub struct Keygen {}

impl Keygen {
    pub fn run(self) -> Result<()> {
        Ok(writeln!(stdout(), "{}", Key::generate().reveal())?)
    }
}

#[derive(Args)]
#[command(
    after_help = "Example:\n  pagewake rekey ./shop --key-file old.key --new-key-file new.key"
)]
pub struct Rekey {
    /// The store's directory
    store: PathBuf,
    /// The file that holds the new key
    #[arg(long, value_name = "FILE")]
    new_key_file: PathBuf,
    #[command(flatten)]
    locate: Locate,
}

impl Rekey {
    pub fn run(self) -> Result<()> {
        let new = Key::from_file(&self.new_key_file)?;
        self.locate.builder(&self.store).rekey(&new)?;
        diagnostics::say(format_args!(
            "the store now opens with the key in {}",
            self.new_key_file.display()
        ));
        Ok(())
    }
}
