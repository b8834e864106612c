//! `sql`.

mod dot;
mod output;
mod prompt;
pub mod script;

use std::io::{IsTerminal, Read, stdin, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use pagewake::Connection;
use pagewake::rusqlite::types::ValueRef;

use self::output::{Format, Printer};
use crate::open::Writing;
use crate::{diagnostics, exit};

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

struct Session {
    connection: Connection,
    format: Format,
}

enum Next {
    Continue,
    Quit,
}

impl Session {
    fn run_script(&self, input: impl Read) -> Result<()> {
        let mut statements = script::statements(input);
        while let Some(statement) = statements.next().transpose()? {
            match self.run(&statement.sql) {
                Ok(Next::Continue) => {}
                Ok(Next::Quit) => break,
                // Success would say that the rest had run.
                Err(error) if exit::is_closed_pipe(&error) && statements.next().is_some() => {
                    return Err(exit::CutShort.into());
                }
                Err(error) => return Err(error).context(format!("line {}", statement.line)),
            }
        }
        Ok(())
    }

    fn run(&self, statement: &str) -> Result<Next> {
        match statement.strip_prefix('.') {
            Some(command) => dot::run(&self.connection, command),
            None => self.run_sql(statement).map(|()| Next::Continue),
        }
    }

    fn run_sql(&self, sql: &str) -> Result<()> {
        let mut statement = self.connection.prepare(sql).map_err(without_sql)?;
        anyhow::ensure!(
            statement.parameter_count() == 0,
            "the statement has parameters, which nothing here can bind"
        );
        let columns: Vec<String> = statement.column_names().map(String::from).collect();
        // The rows of `INSERT … RETURNING` come before its commit, and must not be seen without it.
        let mut printer = Printer::new(self.format, columns.clone(), !statement.readonly())?;
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next().map_err(without_sql)? {
            let values = (0..columns.len()).map(|column| row.get_ref(column));
            printer.row(&values.collect::<Result<Vec<ValueRef<'_>>, _>>()?)?;
        }
        printer.finish()
    }
}

/// rusqlite quotes the whole statement, which can be huge or hold a key.
pub fn without_sql(error: pagewake::rusqlite::Error) -> pagewake::Error {
    use pagewake::rusqlite::Error::{SqlInputError, SqliteFailure};
    match error {
        SqlInputError { error, msg, .. } => SqliteFailure(error, Some(msg)).into(),
        other => other.into(),
    }
}
