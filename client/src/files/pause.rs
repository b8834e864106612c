//! Turns SQLite's pauses between attempts at a lock into waits in the owner's queue.
//!
//! A writer that slept would find the lock taken by whoever came meanwhile. So the sleep is skipped,
//! and the next attempt waits that long for its turn. The busy timeout keeps its meaning.

use std::cell::Cell;
use std::time::Duration;

thread_local! {
    static WAS_REFUSED: Cell<bool> = const { Cell::new(false) };
    static PAUSE: Cell<Option<Duration>> = const { Cell::new(None) };
}

pub(super) fn note_refusal() {
    WAS_REFUSED.set(true);
}

/// For a busy handler that is about to sleep. Returns true if it should try again at once instead.
pub fn take_pause(pause: Duration) -> bool {
    let is_taken = WAS_REFUSED.take();
    PAUSE.set(is_taken.then_some(pause));
    is_taken
}

/// The pause that was skipped before this attempt.
pub(super) fn skipped() -> Option<Duration> {
    WAS_REFUSED.set(false);
    PAUSE.take()
}
