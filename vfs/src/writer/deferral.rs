//! Lets a caller of SQLite take over the waits for the log, and make them after SQLite has
//! released its locks. That is how threads come to share appends.

use std::cell::Cell;

use super::volume::{CommitKind, Receipt, Ticket, Volume};

/// The waits that a caller has taken over.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deferred {
    /// The last commit that it made.
    pub receipt: Option<Receipt>,
    /// The last unacknowledged commit of another connection that it may have read.
    pub observed: Option<Ticket>,
}

#[derive(Clone, Copy, Default)]
struct Deferral {
    vfs: usize,
    deferred: Deferred,
    /// The receipt is a super-journal's.
    is_super_journal: bool,
}

thread_local! {
    static DEFERRAL: Cell<Option<Deferral>> = const { Cell::new(None) };
    static MAY_COPY_OUT: Cell<bool> = const { Cell::new(false) };
}

/// Runs a call that takes a lock. If the connection has a file outside the store, it could commit
/// what it reads there, before its caller has waited. Its reads are then not deferred.
pub fn locking<T>(has_outside_file: bool, lock: impl FnOnce() -> T) -> T {
    MAY_COPY_OUT.set(has_outside_file);
    lock()
}

/// Whether the connection that is taking a lock has a file outside the store.
pub fn may_copy_out() -> bool {
    MAY_COPY_OUT.get()
}

/// Runs `work`, and returns the waits that it skipped in the file system with the id `vfs`.
pub fn deferring<T>(vfs: usize, work: impl FnOnce() -> T) -> (T, Deferred) {
    let outer = DEFERRAL.replace(Some(Deferral {
        vfs,
        ..Deferral::default()
    }));
    scopeguard::defer!(DEFERRAL.set(outer));
    let outcome = work();
    let deferred = DEFERRAL.get().map(|deferral| deferral.deferred);
    (outcome, deferred.unwrap_or_default())
}

/// Returns whether a caller has taken over the wait.
pub fn defer_commit(vfs: usize, receipt: Receipt, kind: CommitKind) -> bool {
    defer(vfs, |deferral| {
        if !(deferral.is_super_journal && kind == CommitKind::AfterSuperJournal) {
            deferral.deferred.receipt = Some(receipt);
            deferral.is_super_journal = kind == CommitKind::SuperJournal;
        }
    })
}

/// Returns whether a caller has taken over the wait. It may not if a commit is overdue.
pub fn defer_read(vfs: usize, volume: &dyn Volume, ticket: Ticket) -> bool {
    !MAY_COPY_OUT.get()
        && volume.check_on_time().is_ok()
        && defer(vfs, |deferral| {
            deferral.deferred.observed = deferral.deferred.observed.max(Some(ticket));
        })
}

fn defer(vfs: usize, note: impl FnOnce(&mut Deferral)) -> bool {
    let Some(mut deferral) = DEFERRAL.get().filter(|found| found.vfs == vfs) else {
        return false;
    };
    note(&mut deferral);
    DEFERRAL.set(Some(deferral));
    true
}
