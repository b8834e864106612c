//! `sql`: runs SQL from an argument, standard input or a prompt.

mod dot;
mod output;
mod prompt;
pub mod script;
pub mod session;

use std::io::{IsTerminal, stdin, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pagewake::{Connection, RestorePoint};

use self::output::Format;
use self::session::Session;
use crate::diagnostics;
use crate::open::Writing;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  pagewake sql ./shop\n  pagewake sql ./shop \"SELECT count(*) FROM orders\"\n  \
    pagewake sql ./shop < schema.sql\n  pagewake sql ./shop --read-only --csv \"SELECT * FROM orders\""
)]
pub struct Sql {
    /// The store's directory
    store: PathBuf,
    /// Statements to run. Without them, they come from standard input
    #[arg(allow_hyphen_values = true, value_parser = parse_sql)]
    sql: Option<String>,
    /// Print each result as a JSON array of objects
    #[arg(long)]
    json: bool,
    /// Print each result as CSV, with a header
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// The database to connect to
    #[arg(long, value_name = "NAME", default_value = "main.db")]
    db: String,
    /// Read beside a live primary, on this machine or another
    #[arg(long, conflicts_with_all = Writing::ONLY)]
    read_only: bool,
    /// Read the store as it was at a position, as `log` lists them, or at an RFC 3339 time
    #[arg(long, value_name = "POSITION|TIME", conflicts_with_all = Writing::ONLY)]
    at: Option<RestorePoint>,
    #[command(flatten)]
    writing: Writing,
}

/// SQL may start with a `--` comment, but a mistyped option must not pass for one.
fn parse_sql(text: &str) -> Result<String, &'static str> {
    match text.starts_with('-') && !text.contains('\n') {
        true => Err("there is no such option"),
        false => Ok(text.into()),
    }
}

impl Sql {
    pub fn run(self) -> Result<()> {
        if let Some(at) = self.at {
            let reader = self.writing.locate.builder(&self.store).open_at(at)?;
            return self.session(reader.connect_to(&self.db)?);
        }
        if self.read_only {
            let reader = self.writing.locate.open_read_only(&self.store)?;
            return self.session(reader.connect_to(&self.db)?);
        }
        let store = self.writing.open(&self.store)?;
        self.session(store.connect_to(&self.db)?)?;
        Ok(store.close()?)
    }

    fn session(&self, connection: Connection) -> Result<()> {
        let format = match (self.json, self.csv) {
            (true, _) => Format::Json,
            (_, true) => Format::Csv,
            _ if stdout().is_terminal() => Format::Table,
            _ => Format::Plain,
        };
        let session = Session { connection, format };
        match &self.sql {
            Some(sql) => session.run_script(sql.as_bytes())?,
            None if stdin().is_terminal() => prompt::run(&session)?,
            None => session.run_script(stdin().lock())?,
        }
        if !session.connection.is_autocommit() {
            diagnostics::warn("the input ended inside a transaction, which was rolled back");
        }
        Ok(())
    }
}
