//! The recent versions of a store, and what changed between them, for readers in other processes.
//!
//! Such a reader takes no lock. It reads the newest version that the log holds, and keeps a cache
//! of blocks from which it drops those that have changed since its last transaction.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::volume::{Change, Ticket};
use crate::names::{self, Role};
use crate::traits::View;

/// Each version keeps its own copies of blocks. Beyond these, readers wait for the log.
const MAX_VERSIONS: usize = 64;
const MAX_REMEMBERED_CHANGES: usize = 4096;
/// After more changes than this, a reader starts over with an empty cache.
const MAX_LISTED_BLOCKS: usize = 1024;

/// A [`WriterVfs`](crate::WriterVfs) fills its feed only while somebody holds it.
pub struct Feed {
    history: Mutex<History>,
    announce: Box<dyn Fn(Ticket) + Send + Sync>,
}

struct History {
    /// Never empty. Each stands for the records from its ticket up to its own version.
    versions: VecDeque<(Ticket, Arc<dyn View>)>,
    changes: VecDeque<(Ticket, Touched)>,
    /// `changes` has everything after this record.
    listed_after: Ticket,
    last_changes: BTreeMap<Arc<str>, Ticket>,
    /// `last_changes` has everything after this record.
    started_at: Ticket,
}

/// One record's change to one database.
pub(super) struct Touched {
    database: Arc<str>,
    /// `None` if any block may read differently now.
    blocks: Option<Vec<u64>>,
}

impl Touched {
    pub(super) fn by(change: &Change) -> Self {
        let (role, database) = names::role(&change.name);
        let listed = change.overlay.as_ref().filter(|overlay| {
            let is_edit = !overlay.created && overlay.kept_blocks.is_none();
            role == Role::Database && is_edit && overlay.blocks.len() <= MAX_LISTED_BLOCKS
        });
        Self {
            database: database.into(),
            blocks: listed.map(|overlay| overlay.blocks.keys().copied().collect()),
        }
    }
}

impl Feed {
    pub(super) fn new(view: Arc<dyn View>, announce: Box<dyn Fn(Ticket) + Send + Sync>) -> Self {
        let now = Ticket(view.version());
        let history = Mutex::new(History {
            versions: [(Ticket(0), view)].into(),
            changes: VecDeque::new(),
            listed_after: now,
            last_changes: BTreeMap::new(),
            started_at: now,
        });
        Self { history, announce }
    }

    /// To be called under the pending record's lock, with the version that a record has made.
    pub(super) fn note(&self, view: Arc<dyn View>, touched: Vec<Touched>, acknowledged: Ticket) {
        let (ticket, mut history) = (Ticket(view.version()), self.history.lock());
        history.forget_before(acknowledged);
        match history.versions.len() {
            MAX_VERSIONS => history.versions[MAX_VERSIONS - 1].1 = view,
            _ => history.versions.push_back((ticket, view)),
        }
        for touched in touched {
            (history.last_changes).insert(touched.database.clone(), ticket);
            history.changes.push_back((ticket, touched));
        }
        while history.changes.len() > MAX_REMEMBERED_CHANGES
            && let Some((dropped, _)) = history.changes.pop_front()
        {
            history.listed_after = dropped;
        }
        drop(history);
        (self.announce)(ticket);
    }

    /// The oldest version that has every record up to `ticket`.
    pub fn covering(&self, ticket: Ticket, acknowledged: Ticket) -> Arc<dyn View> {
        let mut history = self.history.lock();
        history.forget_before(acknowledged);
        let reached = (history.versions).partition_point(|(first, _)| *first <= ticket);
        history.versions[reached.saturating_sub(1)].1.clone()
    }

    pub fn newest(&self) -> Arc<dyn View> {
        self.covering(Ticket(u64::MAX), Ticket(0))
    }

    /// No record after this one has changed `database`.
    pub fn last_change(&self, database: &str) -> Ticket {
        let history = self.history.lock();
        *(history.last_changes.get(database)).unwrap_or(&history.started_at)
    }

    /// The blocks of `database` that may differ between two versions, if they can be listed.
    pub fn changed_blocks(&self, database: &str, one: Ticket, other: Ticket) -> Option<Vec<u64>> {
        let (history, older, newer) = (self.history.lock(), one.min(other), one.max(other));
        if older < history.listed_after {
            return None;
        }
        let later = history.changes.iter().rev();
        let mut blocks = Vec::new();
        for (ticket, touched) in later.take_while(|(ticket, _)| *ticket > older) {
            if *ticket <= newer && *touched.database == *database {
                blocks.extend(touched.blocks.as_ref()?);
            }
        }
        blocks.sort_unstable();
        blocks.dedup();
        (blocks.len() <= MAX_LISTED_BLOCKS).then_some(blocks)
    }
}

impl History {
    fn forget_before(&mut self, acknowledged: Ticket) {
        let is_reached = |(first, _): &(Ticket, _)| *first <= acknowledged;
        while self.versions.get(1).is_some_and(is_reached) {
            self.versions.pop_front();
        }
    }
}
