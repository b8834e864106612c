//! Keeps a program's exit apart from the calls that need RocksDB's static objects.
//!
//! An exit destroys those objects while other threads still run. RocksDB needs them to open, to
//! close and for its options and properties, and would then crash. Reads and writes do without them.
//! The gate is built by the first opening in a process, so an exit at that very moment gets past it.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The longest that an exit waits, so that a stuck disk cannot keep the process alive.
const EXIT_WAITS: Duration = Duration::from_secs(5);
/// A latecomer does go on in the end, since the program's own exit handler may be waiting for it.
const LATECOMER_WAITS: Duration = Duration::from_secs(30);

static IS_SHUT: AtomicBool = AtomicBool::new(false);
static PASSES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread's passes, and one more if it is the one that exits. With any, it never waits.
    static OWN_PASSES: Cell<usize> = const { Cell::new(0) };
}

/// An exit waits until this is dropped, which must happen on the thread that got it.
pub(super) struct Pass(());

impl Pass {
    pub fn new() -> Self {
        static REGISTERED: Once = Once::new();
        REGISTERED.call_once(|| pagewake_client::at_exit(shut));
        PASSES.fetch_add(1, SeqCst);
        if OWN_PASSES.replace(OWN_PASSES.get() + 1) == 0 && IS_SHUT.load(SeqCst) {
            PASSES.fetch_sub(1, SeqCst);
            sleep(LATECOMER_WAITS);
            PASSES.fetch_add(1, SeqCst);
        }
        Self(())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        OWN_PASSES.set(OWN_PASSES.get() - 1);
        PASSES.fetch_sub(1, SeqCst);
    }
}

/// Until one has succeeded, an opening may make more static objects, and an exit runs the newest
/// handler first.
pub(super) fn note_opening(has_succeeded: bool) {
    static HAS_OPENED: AtomicBool = AtomicBool::new(false);
    if !HAS_OPENED.fetch_or(has_succeeded, SeqCst) {
        pagewake_client::at_exit(shut);
    }
}

extern "C" fn shut() {
    if IS_SHUT.swap(true, SeqCst) {
        return;
    }
    let own = OWN_PASSES.replace(OWN_PASSES.get() + 1);
    let start = Instant::now();
    while PASSES.load(SeqCst) > own && start.elapsed() < EXIT_WAITS {
        sleep(Duration::from_millis(1));
    }
}
