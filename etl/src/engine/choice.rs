//! Decides which of a source's tables a tap copies.

use pagewake_etl_core::config::Located;
use pagewake_etl_core::driver::Transaction;
use pagewake_etl_core::error::{Error, Result, Within};
use pagewake_etl_core::schema::{OWN_PREFIX, TableName};
use pagewake_etl_core::sql::Dialect;
use pagewake_etl_drivers::sqlite::VirtualTable;

use super::lineage;
use super::pattern::{self, Pattern, has_wildcards};
use super::resolve::find_table;
use crate::job::spec::{Pipe, TapSpec, TapTable};

/// A table to copy.
pub(super) struct Chosen<'a> {
    pub name: TableName,
    /// The entry of `tables` that asks for it.
    pub entry: Option<&'a TapTable>,
    /// It was found in the catalog, and not named.
    pub is_listed: bool,
}

enum Selector {
    Table(TableName),
    Pattern(Pattern),
}

impl Selector {
    fn matches(&self, table: &TableName) -> bool {
        match self {
            Self::Table(name) => name == table,
            Self::Pattern(pattern) => pattern.matches(table, ""),
        }
    }
}

/// A tap's `tables` and `exclude`, as they apply to its source now.
#[derive(Default)]
pub(super) struct Choice {
    takes_all: bool,
    /// The patterns, and the names of virtual tables, each with its place in `tables`.
    wanted: Vec<(usize, Selector)>,
    excluded: Vec<Selector>,
    /// SQLite: the tables that hold their contents go wherever they go.
    pub virtual_tables: Vec<VirtualTable>,
    /// All that the catalog has listed.
    pub listed: Vec<TableName>,
    /// The tables that would be listed, if the account could read them.
    pub forbidden: Vec<TableName>,
    /// The entries of `exclude` that match nothing.
    pub unmatched: Vec<String>,
}

/// What an entry means as a name. It may repeat the tap's `schema`.
fn name_of(tx: &mut dyn Transaction, tap: &TapSpec, text: &str) -> Result<TableName> {
    let schema = tap.schema.as_ref();
    let name = TableName::in_schema(schema, text);
    match text.split_once('.') {
        Some((first, rest)) if schema.is_some_and(|own| own == first) => {
            Ok(tx.table(&name)?.map_or(name.sibling(rest), |_| name))
        }
        _ => Ok(name),
    }
}

impl Choice {
    pub fn make<'a>(
        tx: &mut dyn Transaction,
        pipe: &Pipe,
        tap: &'a TapSpec,
        sink: &dyn Dialect,
    ) -> Result<(Self, Vec<Chosen<'a>>)> {
        let (schema, place, mut chosen) = (tap.schema.as_ref(), &pipe.place, Vec::new());
        let mut choice = Self {
            takes_all: tap.tables.is_empty(),
            ..Self::default()
        };
        if tx.dialect().name() == "sqlite" {
            choice.virtual_tables = VirtualTable::list(tx)?;
        }
        let keeps_virtual =
            sink.name() == "sqlite" && pipe.claims_its_tables() && pipe.system != pipe.sink.system;
        for (index, entry) in tap.tables.iter().enumerate() {
            let text = &entry.name.value;
            let name = name_of(tx, tap, text)?;
            if let Some(table) = choice.whole_virtual_table(tap, entry, keeps_virtual) {
                choice.wanted.push((index, Selector::Table(table)));
            } else if !has_wildcards(text) || find_table(tx, &name)?.is_some() {
                chosen.push(Chosen {
                    name,
                    entry: Some(entry),
                    is_listed: false,
                });
            } else if entry.read_query.is_some() {
                let message =
                    format!("{text:?} is a pattern, and a \"read_query\" is for one table");
                return Err(Error::config(message).within(&entry.name.place));
            } else {
                let pattern = Pattern::new(tx, text, 0, schema);
                choice.wanted.push((index, Selector::Pattern(pattern)));
            }
        }
        if !choice.lists() && tap.exclude.is_empty() {
            return Ok((choice, chosen));
        }

        let mut listed = tx.tables(tap.schema.as_deref())?;
        listed.retain(|table| !table.name.starts_with(OWN_PREFIX));
        if let Some(schema) = schema.filter(|_| listed.is_empty() && choice.lists()) {
            let message = format!("the source has no tables in a schema {schema:?}");
            return Err(Error::config(message).within(place));
        }
        choice.refuse_unmatched(tap, &listed)?;
        choice.exclude(tx, tap, &listed).within(place)?;
        for Chosen { name, .. } in &mut chosen {
            if let Some(table) = find_table(tx, name)? {
                *name = table.name;
            }
        }
        let is_empty_anyway = listed.is_empty() && chosen.is_empty();
        chosen.retain(|table| !choice.excludes(&table.name));
        choice.listed = listed.clone();
        for name in listed {
            if !choice.admits(&name) || chosen.iter().any(|other| other.name == name) {
                continue;
            }
            match tx.may_read(&name)? {
                false => choice.forbidden.push(name),
                true => chosen.push(Chosen {
                    entry: choice.entry(&name).map(|index| &tap.tables[index]),
                    name,
                    is_listed: true,
                }),
            }
        }
        choice.refuse_split(tx, &chosen).within(place)?;
        let error = match choice.forbidden.is_empty() {
            _ if !chosen.is_empty() || is_empty_anyway => return Ok((choice, chosen)),
            true => Error::config("every table is excluded"),
            false => Error::config("the account may read none of the source's tables")
                .hint("grant it SELECT on them, and USAGE on their schema"),
        };
        Err(error.within(place))
    }

    /// The virtual table that an entry names, unless that is to be read row by row, like a view.
    fn whole_virtual_table(
        &self,
        tap: &TapSpec,
        entry: &TapTable,
        keeps_virtual: bool,
    ) -> Option<TableName> {
        let text = &entry.name.value;
        let mut all = self.virtual_tables.iter();
        let own = all.find(|own| own.name.eq_ignore_ascii_case(text))?;
        let wants_rows =
            entry.read_query.is_some() || entry.blacklist.is_some() || entry.limit.is_some();
        // Without the table that it indexes, it could not give its rows.
        let has_content = own.external.as_ref().is_none_or(|name| {
            let is_it = |text: &String| pattern::matches(text, name);
            tap.tables.iter().any(|entry| is_it(&entry.name.value))
                && !tap.exclude.iter().any(is_it)
        });
        let is_whole = !own.is_known || (keeps_virtual && has_content);
        (is_whole && !wants_rows && !own.shadows.is_empty()).then(|| TableName::new(&own.name))
    }

    fn refuse_unmatched(&self, tap: &TapSpec, listed: &[TableName]) -> Result<()> {
        for (index, selector) in &self.wanted {
            if !listed.iter().any(|name| self.selects(selector, name)) {
                let Located { value, place } = &tap.tables[*index].name;
                let known_as = |name: &TableName| match self.owner(name) {
                    Some(owner) => owner.name.clone(),
                    None => name.to_string(),
                };
                let mut known: Vec<_> = listed.iter().map(known_as).collect();
                known.dedup();
                let error = Error::config(format!("no table of the source matches {value:?}"));
                let error = error.suggest(value, known.iter().map(String::as_str));
                return Err(error.missing_table(true).within(place));
            }
        }
        Ok(())
    }

    fn exclude(
        &mut self,
        tx: &mut dyn Transaction,
        tap: &TapSpec,
        listed: &[TableName],
    ) -> Result<()> {
        let schema = tap.schema.as_ref();
        let virtual_tables = self.virtual_tables.iter();
        let virtual_tables = Vec::from_iter(virtual_tables.map(|own| TableName::new(&own.name)));
        let known = || listed.iter().chain(&virtual_tables);
        for text in &tap.exclude {
            let name = TableName::in_schema(schema, text);
            // Looking into a table that the account may not read is an error.
            if let Some(table) = known().find(|own| **own == name || own.to_string() == *text) {
                self.excluded.push(Selector::Table(table.clone()));
                continue;
            }
            let selector = Selector::Pattern(Pattern::new(tx, text, 0, schema));
            let is_matched = known().any(|name| self.selects(&selector, name));
            if !is_matched && find_table(tx, &name)?.is_none() {
                self.unmatched.push(text.clone());
            }
            self.excluded.push(selector);
        }
        for own in self.virtual_tables.iter().filter(|own| own.is_known) {
            let (name, mut texts) = (&own.name, tap.exclude.iter());
            let is_part = |text: &&String| own.shadows.iter().any(|s| s.eq_ignore_ascii_case(text));
            if let Some(part) = texts
                .find(is_part)
                .filter(|_| self.admits(&TableName::new(name)))
            {
                let message = format!("{part:?} holds a part of the virtual table {name:?}");
                return Err(Error::config(message).hint(format!("exclude {name:?}")));
            }
        }
        Ok(())
    }

    /// Refuses to exclude a table whose rows a chosen one would bring anyway.
    fn refuse_split(&self, tx: &mut dyn Transaction, chosen: &[Chosen<'_>]) -> Result<()> {
        if self.excluded.is_empty() {
            return Ok(());
        }
        for (parent, child) in lineage::pairs(tx)? {
            let reads_parent = |own: &Chosen<'_>| {
                own.name == parent && own.entry.is_none_or(|entry| entry.read_query.is_none())
            };
            if self.excludes(&child) && chosen.iter().any(reads_parent) {
                let (parent, child) = (parent.to_string(), child.to_string());
                let message = format!(
                    "{child:?} cannot be excluded, since its rows are read as part of {parent:?}"
                );
                let hint = format!("exclude {parent:?} too, or give it a \"read_query\"");
                return Err(Error::config(message).hint(hint));
            }
        }
        Ok(())
    }

    /// The virtual table whose contents this table holds.
    fn owner(&self, table: &TableName) -> Option<&VirtualTable> {
        (self.virtual_tables.iter()).find(|own| own.shadows.contains(&table.name))
    }

    /// A shadow goes by its owner's name. If the module is unknown it may be the user's table, and
    /// goes by its own name too.
    fn selects(&self, selector: &Selector, table: &TableName) -> bool {
        let owner = self.owner(table);
        owner.is_some_and(|owner| selector.matches(&table.sibling(&owner.name)))
            || (owner.is_none_or(|owner| !owner.is_known) && selector.matches(table))
    }

    /// The place in `tables` of the first entry that finds it in the catalog.
    fn entry(&self, table: &TableName) -> Option<usize> {
        let found = self.wanted.iter().find(|(_, own)| self.selects(own, table));
        found.map(|(index, _)| *index)
    }

    /// Whether the tap finds tables in the catalog, where they may come and go.
    pub fn lists(&self) -> bool {
        self.takes_all || !self.wanted.is_empty()
    }

    pub fn is_everything(&self) -> bool {
        self.takes_all && self.excluded.is_empty()
    }

    pub fn excludes(&self, table: &TableName) -> bool {
        self.excluded.iter().any(|own| self.selects(own, table))
    }

    /// Whether the tap would copy a table of this name, if the catalog listed one.
    pub fn admits(&self, table: &TableName) -> bool {
        (self.takes_all || self.entry(table).is_some()) && !self.excludes(table)
    }
}
