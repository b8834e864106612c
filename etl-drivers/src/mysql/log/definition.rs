//! The definitions of followed tables, and of the tables whose foreign keys' actions reach them.
//!
//! They are read from `SHOW CREATE TABLE`, since MariaDB's `information_schema` hides the actions
//! from an account that may only read.

use pagewake_etl_core::data::{OwnedValue, digest};
use pagewake_etl_core::driver::{Transaction, Version, not_a_table};
use pagewake_etl_core::error::{ErrorKind, Result};
use pagewake_etl_core::schema::TableName;

use super::requirements::account;
use super::status::{Status, texts};
use super::words::{FullName, Word, table_name, words};
use crate::mysql::catalog::THIS_TABLE;

/// Engines that keep their own rows, but which a snapshot does not cover.
const WITHOUT_SNAPSHOTS: &[&str] = &["MyISAM", "Aria", "MEMORY", "CSV", "ARCHIVE", "ROCKSDB"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Cascade,
    SetNull,
}

pub(super) struct ForeignKey {
    pub columns: Vec<String>,
    pub parent: FullName,
    pub parent_columns: Vec<String>,
    pub on_delete: Option<Action>,
    pub on_update: Option<Action>,
}

#[derive(Default)]
pub(super) struct Definition {
    pub name: FullName,
    /// Empty if there is no such table.
    digest: String,
    pub primary_key: Vec<String>,
    /// Only those with an action.
    pub foreign_keys: Vec<ForeignKey>,
    /// Why its logged rows cannot be applied, so that any of them makes it stale.
    pub why_opaque: Option<String>,
}

/// The followed tables come first, in their order.
pub(super) struct Definitions {
    pub all: Vec<Definition>,
    followed: usize,
}

/// The form in which the server compares a name.
pub(super) fn fold((schema, name): FullName, folds_names: bool) -> FullName {
    match folds_names {
        true => (schema.to_lowercase(), name.to_lowercase()),
        false => (schema, name),
    }
}

pub(super) fn parameters((schema, name): &FullName) -> [(&'static str, OwnedValue); 2] {
    [("schema", schema), ("name", name)].map(|(key, text)| (key, OwnedValue::text(text)))
}

/// Splits at the commas that are outside parentheses, up to the one that closes the list.
fn items<'w, 'a>(words: &'w [Word<'a>]) -> Vec<&'w [Word<'a>]> {
    let (mut items, mut depth, mut start) = (Vec::new(), 0, 0);
    for (at, word) in words.iter().enumerate() {
        depth += i32::from(word.is("(")) - i32::from(word.is(")"));
        match (word.text, depth) {
            ("(", 1) => start = at + 1,
            (",", 1) => items.push(&words[std::mem::replace(&mut start, at + 1)..at]),
            (")", 0) => {
                items.push(&words[start..at]);
                break;
            }
            _ => {}
        }
    }
    items
}

/// The columns of the first list in parentheses.
fn column_names(words: &[Word<'_>]) -> Vec<String> {
    let name = |item: &[Word<'_>]| Some(item.first()?.name()?.into_owned());
    items(words).into_iter().filter_map(name).collect()
}

/// What follows these keywords.
fn after<'w, 'a>(words: &'w [Word<'a>], keywords: &[&str]) -> Option<&'w [Word<'a>]> {
    let matches = |run: &[Word<'_>]| run.iter().zip(keywords).all(|(word, own)| word.is(own));
    let at = words.windows(keywords.len()).position(matches)?;
    Some(&words[at + keywords.len()..])
}

fn foreign_key(item: &[Word<'_>], schema: &str, folds_names: bool) -> Option<ForeignKey> {
    let (own, parent) = (
        after(item, &["FOREIGN", "KEY"])?,
        after(item, &["REFERENCES"])?,
    );
    let action = |event| match after(parent, &["ON", event])? {
        [action, ..] if action.is("CASCADE") => Some(Action::Cascade),
        [set, null, ..] if set.is("SET") && null.is("NULL") => Some(Action::SetNull),
        _ => None,
    };
    let key = ForeignKey {
        columns: column_names(own),
        parent: fold(table_name(parent, schema)?, folds_names),
        parent_columns: column_names(parent),
        on_delete: action("DELETE"),
        on_update: action("UPDATE"),
    };
    key.on_delete.or(key.on_update).map(|_| key)
}

/// A virtual column that is computed from a `TIMESTAMP`.
fn zoned_virtual_column<'a>(items: &[&[Word<'a>]]) -> Option<&'a str> {
    let is_zoned = |word: &Word<'_>| {
        let declares = |item: &&[Word<'_>]| matches!(item, [name, ty, ..] if name.is(word.text) && ty.is("TIMESTAMP"));
        items.iter().any(declares)
    };
    let is_virtual = |item: &&&[Word<'_>]| item.iter().any(|word| word.is("VIRTUAL"));
    let found = items
        .iter()
        .filter(is_virtual)
        .find(|item| item[1..].iter().any(is_zoned));
    found.map(|item| item[0].text)
}

impl Definition {
    /// `shown` is its name for the user.
    fn load(tx: &mut dyn Transaction, status: &Status, shown: &TableName) -> Result<Self> {
        let schema = shown.schema.as_ref().unwrap_or(&status.schema);
        let mut definition = Self {
            name: fold((schema.clone(), shown.name.clone()), status.folds_names),
            ..Self::default()
        };
        let quoted = tx.dialect().table(shown);
        let sql = match texts(tx, &format!("SHOW CREATE TABLE {quoted}")) {
            Ok(rows) => rows.concat().swap_remove(1),
            Err(error) if error.is_missing_table() => return Ok(definition),
            Err(error) if error.kind() != ErrorKind::Failed => return Err(error),
            Err(error) => {
                let account = account(tx)?;
                return Err(error.blame_job().hint(format!(
                    "following needs the definitions of whole tables, and of the parents of foreign keys \
                     that cascade: GRANT SELECT ON {quoted} TO {account};"
                )));
            }
        };
        let query =
            format!("SELECT table_type, engine FROM information_schema.tables WHERE {THIS_TABLE}");
        let kind = tx.fetch(&query, &parameters(&definition.name))?.concat();
        definition.why_opaque =
            match Vec::from_iter(kind.iter().map(OwnedValue::to_text)).as_slice() {
                [kind, _] if kind.contains("VIEW") => return Err(not_a_table(shown)),
                [kind, _] if kind == "SYSTEM VERSIONED" => {
                    Some("the log mixes its rows with their history".to_owned())
                }
                [_, engine] if engine == "InnoDB" => None,
                [_, engine] if WITHOUT_SNAPSHOTS.contains(&engine.as_str()) => Some(format!(
                    "snapshots do not cover {engine}; ALTER TABLE {quoted} ENGINE = InnoDB"
                )),
                [_, engine] if !engine.is_empty() => return Err(not_a_table(shown)),
                // It has just been dropped.
                _ => return Ok(definition),
            };

        definition.read(&sql, schema, status.folds_names);
        Ok(definition)
    }

    /// Takes in the text of `SHOW CREATE TABLE`.
    pub fn read(&mut self, sql: &str, schema: &str, folds_names: bool) {
        let words = Vec::from_iter(words(sql, true));
        let mut lasting = Vec::from_iter(words.iter().map(|word| word.text));
        if let Some(rest) = after(&words, &["AUTO_INCREMENT", "="]) {
            let counter = words.len() - rest.len();
            lasting.drain(counter - 2..=counter);
        }
        self.digest = digest(&lasting);
        let items = items(&words);
        if let Some(column) = zoned_virtual_column(&items) {
            let why = format!("its virtual column {column} is logged in each writer's time zone");
            self.why_opaque.get_or_insert(why);
        }
        for item in items {
            if item.first().is_some_and(|word| word.is("PRIMARY")) {
                self.primary_key = column_names(item);
            }
            let key = foreign_key(item, schema, folds_names);
            self.foreign_keys.extend(key);
        }
    }
}

impl Definitions {
    pub fn load(tx: &mut dyn Transaction, status: &Status, tables: &[TableName]) -> Result<Self> {
        let mut all = Vec::new();
        for table in tables {
            all.push(Definition::load(tx, status, table)?);
        }
        let mut next = 0;
        while let Some(child) = all.get(next) {
            let parents = Vec::from_iter(child.foreign_keys.iter().map(|key| key.parent.clone()));
            for parent in parents {
                if all.iter().all(|known| known.name != parent) {
                    let name = TableName::in_schema(Some(&parent.0), parent.1);
                    all.push(Definition::load(tx, status, &name)?);
                }
            }
            next += 1;
        }
        let followed = tables.len();
        Ok(Self { all, followed })
    }

    /// A table's changes are worked out from its ancestors' rows too, so its version covers them.
    pub fn versions(&self) -> Vec<Version> {
        let version = |table: &Definition| {
            let (mut line, mut next) = (vec![table], 0);
            while let Some(child) = line.get(next).copied() {
                for key in &child.foreign_keys {
                    if line.iter().all(|known| known.name != key.parent) {
                        line.extend(self.all.iter().find(|own| own.name == key.parent));
                    }
                }
                next += 1;
            }
            Version {
                token: digest(&Vec::from_iter(line.iter().map(|own| &*own.digest))),
                why_incomplete: table.why_opaque.clone(),
            }
        };
        self.all[..self.followed].iter().map(version).collect()
    }
}
