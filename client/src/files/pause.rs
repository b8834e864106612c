//! Turns SQLite's pauses between attempts at a lock into waits in the owner's queue.
//!
//! A writer that slept would find the lock taken by whoever came meanwhile. So the sleep is skipped,
//! and the next attempt waits that long for its turn. The busy timeout keeps its meaning.

use std::cell::Cell;
use std::time::{Duration, Instant};

thread_local! {
    static WAS_REFUSED: Cell<bool> = const { Cell::new(false) };
    static PAUSE: Cell<Option<Duration>> = const { Cell::new(None) };
    /// When the last skipped pause would have ended.
    static PAUSE_END: Cell<Option<Instant>> = const { Cell::new(None) };
}

pub(super) fn note_grant() {
    PAUSE_END.set(None);
}

pub(super) fn note_refusal() {
    WAS_REFUSED.set(true);
}

/// For a busy handler that is about to sleep. Returns true if it should try again at once instead.
pub fn take_pause(pause: Duration) -> bool {
    // SQLite adds up its pauses, and reads no clock. So what the last attempt has not spent in the
    // queue, as when it could not let go of its read lock, is slept here.
    if let Some(end) = PAUSE_END.take() {
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
    }
    let is_taken = WAS_REFUSED.take();
    PAUSE_END.set(is_taken.then(|| Instant::now() + pause));
    PAUSE.set(is_taken.then_some(pause));
    is_taken
}

/// The pause that was skipped before this attempt.
pub(super) fn skipped() -> Option<Duration> {
    WAS_REFUSED.set(false);
    PAUSE.take()
}
