//! Runs the script on plain SQLite, which says what a recovery may give.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use pagewake::internals::Contents;
use rusqlite::Connection;

use super::rehearsal::{attached_files, execute};
use crate::sql::script::Statement;

/// By database and table, a count of rows and a digest. Empty tables are left out.
pub type State = BTreeMap<(String, String), (usize, u64)>;

pub fn read_into(state: &mut State, db: &Connection, alias: &str, file: &str) -> Result<()> {
    let tables = Contents::read(db, alias, |_| true)?.0.into_iter();
    let filled = tables.filter(|(_, (rows, _))| *rows > 0);
    state.extend(filled.map(|(table, digest)| ((file.into(), table), digest)));
    Ok(())
}

/// The state after each of these numbers of statements.
pub fn states(
    statements: &[Statement],
    boundaries: &BTreeSet<usize>,
    directory: &Path,
) -> Result<BTreeMap<usize, State>> {
    std::fs::create_dir(directory)?;
    // This is where SQLite looks for what the script attaches.
    std::env::set_current_dir(directory)?;
    let db = Connection::open("main.db")?;
    db.execute_batch("PRAGMA synchronous = OFF")?;
    let (mut states, mut done) = (BTreeMap::new(), 0);
    for &boundary in boundaries {
        (statements[done..boundary].iter()).try_for_each(|statement| execute(&db, statement))?;
        states.insert(boundary, read_all(&db)?);
        done = boundary;
    }
    Ok(states)
}

fn read_all(db: &Connection) -> Result<State> {
    let (mut state, attached) = (State::new(), attached_files(db)?);
    for entry in std::fs::read_dir(".")? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        match attached.iter().find(|(_, name)| **name == file) {
            Some((alias, _)) => read_into(&mut state, db, alias, &file)?,
            None if ["-journal", "-wal", "-shm"]
                .iter()
                .any(|end| file.ends_with(end)) => {}
            None => read_into(
                &mut state,
                &Connection::open(Path::new(".").join(&file))?,
                "main",
                &file,
            )?,
        }
    }
    Ok(state)
}

/// Says how `found` differs from all that is `allowed`, if it does.
pub fn difference(found: &State, allowed: &[State], is_atomic: bool) -> Option<String> {
    let keys: BTreeSet<_> = allowed
        .iter()
        .chain([found])
        .flat_map(State::keys)
        .collect();
    let differing = |state: &State, file: &str| {
        (keys.iter().copied()).find(|key| key.0 == file && state.get(*key) != found.get(*key))
    };
    for (file, _) in &keys {
        if let Some(tables) =
            (allowed.iter().map(|state| differing(state, file))).collect::<Option<Vec<_>>>()
        {
            let key = tables.last()?;
            let rows = |state: &State| state.get(*key).map_or(0, |(rows, _)| *rows);
            return Some(format!(
                "{} in {file} differs from plain SQLite's ({} rows, against {})",
                key.1,
                rows(found),
                rows(allowed.last()?)
            ));
        }
    }
    (is_atomic && !allowed.contains(found))
        .then(|| "a transaction reached only some of its databases".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(first: u64, second: u64) -> State {
        let table = |file: &str, digest| ((file.into(), "t".into()), (1, digest));
        [table("main.db", first), table("other.db", second)].into()
    }

    #[test]
    fn half_a_transaction_passes_only_where_sqlite_is_not_atomic() {
        let allowed = [state(1, 1), state(2, 2)];
        assert_eq!(difference(&state(2, 2), &allowed, true), None);
        assert_eq!(difference(&state(2, 1), &allowed, false), None);
        assert!(
            difference(&state(2, 1), &allowed, true)
                .unwrap()
                .contains("only some")
        );
        assert!(
            difference(&state(2, 3), &allowed, false)
                .unwrap()
                .contains("t in other.db")
        );
        assert!(
            difference(&State::new(), &allowed, false)
                .unwrap()
                .contains("0 rows, against 1")
        );
    }
}
