//! The interactive prompt.

use std::io::{Write, stdout};

use anyhow::{Result, bail};
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use super::Session;
use super::script::Splitter;

const HISTORY_FILE: &str = ".pagewake_history";
const HELP: &str = "\
.tables [PATTERN]   list tables and views
.schema [PATTERN]   show their CREATE statements
.quit               leave, as Ctrl-D does
A statement ends with a semicolon. A line that starts with a space stays out of the history.";

pub fn run(session: &Session) -> Result<()> {
    let mut editor =
        DefaultEditor::with_config(Config::builder().history_ignore_space(true).build())?;
    let history = std::env::home_dir().map(|home| home.join(HISTORY_FILE));
    // History is a convenience: a missing or unwritable file stops nothing.
    let _ = history.as_ref().map(|path| editor.load_history(path));
    eprintln!(
        "Pagewake {}. Type .help for help.",
        env!("CARGO_PKG_VERSION")
    );
    let (mut splitter, mut entry) = (Splitter::default(), String::new());
    loop {
        let line = match editor.readline(if entry.is_empty() {
            "pagewake> "
        } else {
            "     ...> "
        }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                (splitter, entry) = Default::default();
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        let outcome = match line.trim().strip_prefix('.').filter(|_| entry.is_empty()) {
            Some("quit" | "exit") => return Ok(()),
            Some(command) => dot_command(session, command),
            None => line
                .bytes()
                .chain([b'\n'])
                .try_for_each(|byte| match splitter.push(byte)? {
                    Some(statement) => session.run(&statement.sql),
                    None => Ok(()),
                }),
        };
        if let Err(error) = outcome {
            splitter = Splitter::default();
            let kind = error
                .downcast_ref::<pagewake::Error>()
                .map(pagewake::Error::kind);
            if matches!(
                kind,
                Some(pagewake::ErrorKind::Fenced | pagewake::ErrorKind::OutcomeUnknown)
            ) {
                return Err(error);
            }
            eprintln!("error: {error:#}");
        }
        entry.extend([&line, "\n"]);
        if !splitter.is_inside_statement() {
            if !may_hold_key(&entry) {
                editor.add_history_entry(entry.trim_end())?;
                let _ = history.as_ref().map(|path| editor.append_history(path));
            }
            entry.clear();
        }
    }
}

/// SQLCipher takes its key in `PRAGMA key`, `PRAGMA rekey` and `ATTACH … KEY`.
fn may_hold_key(sql: &str) -> bool {
    let sql = sql.to_lowercase();
    sql.contains("key") && (sql.contains("pragma") || sql.contains("attach"))
}

fn dot_command(session: &Session, command: &str) -> Result<()> {
    let (name, pattern) = command
        .split_once(char::is_whitespace)
        .unwrap_or((command, "%"));
    let query = match name {
        "help" => return Ok(writeln!(stdout(), "{HELP}")?),
        "tables" => {
            "SELECT iif(schema = 'main', name, schema || '.' || name) FROM pragma_table_list \
             WHERE name LIKE ?1 AND name NOT GLOB 'sqlite_*' ORDER BY 1"
        }
        "schema" => "SELECT sql || ';' FROM sqlite_schema WHERE tbl_name LIKE ?1 AND sql NOT NULL",
        _ => bail!("there is no command .{name}: try .help"),
    };
    let mut statement = session.connection.prepare(query)?;
    for line in statement.query_map([pattern.trim()], |row| row.get::<_, String>(0))? {
        writeln!(stdout(), "{}", line?)?;
    }
    Ok(())
}
