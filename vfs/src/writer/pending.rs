//! The pending record, and the uncommitted writes that may not join it yet.
//!
//! A record can be sealed at any moment, by a commit to any database. So whatever is in it must be
//! a state that SQLite can recover from: a database write joins it only while a journal or a WAL in
//! the same stream covers it. Any other write stays *uncommitted*, apart from the record, until its
//! commit point.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::feed::Feed;
use super::overlay::{Below, Overlay};
use super::volume::{Change, Volume};
use crate::block::Block;
use crate::error::Result;
use crate::names::{self, Role};

pub struct PendingRecord {
    /// The size of each file as of the last record.
    sealed: BTreeMap<Arc<str>, u64>,
    /// `None` is a deletion.
    open: BTreeMap<Arc<str>, Option<Overlay>>,
    uncommitted: BTreeMap<Arc<str>, Uncommitted>,
    /// Hears of each record as it is sealed.
    pub feed: Weak<Feed>,
}

#[derive(Clone)]
pub struct Uncommitted {
    overlay: Overlay,
    /// The super-journal whose deletion commits these writes.
    super_journal: Option<String>,
}

impl PendingRecord {
    pub fn new(sealed: BTreeMap<Arc<str>, u64>) -> Self {
        // A crash can leave a super-journal that no journal names, and SQLite would never look at
        // it.
        let with_role = |role| (sealed.keys()).filter(move |name| names::role(name).0 == role);
        let has_journal = with_role(Role::Journal).next().is_some();
        let orphans = with_role(Role::SuperJournal).filter(|_| !has_journal);
        Self {
            open: orphans.map(|name| (name.clone(), None)).collect(),
            sealed,
            uncommitted: BTreeMap::new(),
            feed: Weak::new(),
        }
    }

    pub fn size(&self, name: &str) -> u64 {
        let writes = self.uncommitted.get(name);
        writes.map_or_else(|| self.shared_size(name), |writes| writes.overlay.size)
    }

    fn shared_size(&self, name: &str) -> u64 {
        match self.open.get(name) {
            Some(overlay) => overlay.as_ref().map_or(0, |overlay| overlay.size),
            None => self.sealed.get(name).copied().unwrap_or(0),
        }
    }

    /// The block, or `None` if it has to be read from the volume.
    pub fn block(&self, name: &str, index: u64) -> Option<Option<Block>> {
        let writes = self.uncommitted.get(name);
        let found = writes.and_then(|writes| writes.overlay.get(index));
        found.or_else(|| self.shared_block(name, index))
    }

    /// As [`Self::block`], without uncommitted writes.
    pub fn shared_block(&self, name: &str, index: u64) -> Option<Option<Block>> {
        open_block(&self.open, name, index)
    }

    pub fn pending_bytes(&self) -> usize {
        self.open.values().flatten().map(Overlay::bytes).sum()
    }

    pub fn uncommitted_bytes(&self, database: &str) -> usize {
        self.uncommitted
            .get(database)
            .map_or(0, |uncommitted| uncommitted.overlay.bytes())
    }

    pub fn has_databases(&self, count: usize) -> bool {
        let is_database = |name: &&Arc<str>| names::role(name).0 == Role::Database;
        self.sealed.len() >= count && self.sealed.keys().filter(is_database).count() >= count
    }

    pub fn has_changes(&self) -> bool {
        !self.open.is_empty()
    }

    /// Changes a file in the pending record.
    pub fn edit_pending(
        &mut self,
        volume: &dyn Volume,
        name: &Arc<str>,
        edit: impl FnOnce(&mut Overlay, Below<'_>) -> Result<()>,
    ) -> Result<()> {
        let size = self.shared_size(name);
        let entry = self.open.entry(name.clone()).or_default();
        let overlay = entry.get_or_insert_with(|| Overlay::over(size));
        let outcome = edit(overlay, &|index| volume.block(name, index));
        if overlay.size == 0 {
            self.delete(name);
        }
        outcome
    }

    pub fn edit_uncommitted(
        &mut self,
        volume: &dyn Volume,
        name: &Arc<str>,
        edit: impl FnOnce(&mut Overlay, Below<'_>) -> Result<()>,
    ) -> Result<()> {
        let size = self.shared_size(name);
        let entry = self.uncommitted.entry(name.clone());
        let uncommitted = entry.or_insert_with(|| Uncommitted {
            overlay: Overlay::over(size),
            super_journal: None,
        });
        let open = &self.open;
        edit(&mut uncommitted.overlay, &|index| {
            open_block(open, name, index).map_or_else(|| volume.block(name, index), Ok)
        })
    }

    /// Ends the file's generation. One that began in the pending record leaves no trace.
    pub fn delete(&mut self, name: &str) {
        match self.sealed.get_key_value(name) {
            Some((name, _)) => self.open.insert(name.clone(), None),
            None => self.open.remove(name),
        };
    }

    pub fn uncommitted(&self, database: &str) -> Option<&Uncommitted> {
        self.uncommitted.get(database)
    }

    pub fn set_uncommitted(&mut self, database: &Arc<str>, uncommitted: Option<Uncommitted>) {
        match uncommitted {
            Some(uncommitted) => self.uncommitted.insert(database.clone(), uncommitted),
            None => self.uncommitted.remove(database),
        };
    }

    pub fn prepare(&mut self, database: &str, super_journal: &str) {
        if let Some(uncommitted) = self.uncommitted.get_mut(database) {
            uncommitted.super_journal = Some(super_journal.into());
        }
    }

    /// Moves a database's uncommitted writes into the pending record.
    pub fn publish(&mut self, database: &str) {
        let Some((name, Uncommitted { overlay, .. })) = self.uncommitted.remove_entry(database)
        else {
            return;
        };
        if overlay.size == 0 {
            return self.delete(database);
        }
        match self.open.entry(name).or_default() {
            Some(lower) => lower.absorb(overlay),
            vacant => *vacant = Some(overlay),
        }
    }

    pub fn publish_prepared(&mut self, super_journal: &str) {
        let is_prepared =
            |writes: &Uncommitted| writes.super_journal.as_deref() == Some(super_journal);
        let prepared = self
            .uncommitted
            .iter()
            .filter(|(_, writes)| is_prepared(writes));
        for database in prepared.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.publish(&database);
        }
    }

    /// Empties the pending record.
    pub fn seal(&mut self) -> Vec<Change> {
        let mut changes = Vec::with_capacity(self.open.len());
        while let Some((name, overlay)) = self.open.pop_first() {
            match &overlay {
                Some(overlay) => self.sealed.insert(name.clone(), overlay.size),
                None => self.sealed.remove(&name),
            };
            changes.push(Change { name, overlay });
        }
        changes
    }
}

fn open_block(
    open: &BTreeMap<Arc<str>, Option<Overlay>>,
    name: &str,
    index: u64,
) -> Option<Option<Block>> {
    match open.get(name)? {
        Some(overlay) => overlay.get(index),
        None => Some(None),
    }
}
