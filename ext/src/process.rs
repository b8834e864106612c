//! What the host may do to its process without telling us: fork it, and end it.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use pagewake_vfs::Result;

use crate::{refusal, stores};

/// A store has been opened, so there are threads that a forked child would lack.
static HAS_THREADS: AtomicBool = AtomicBool::new(false);
static IS_FORKED: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// RocksDB destroys its globals in exit handlers, so the stores must close before those run. The
/// last handler registered is the first to run, and `exit` drops thread-locals before it runs any.
struct ClosesFirst;

impl Drop for ClosesFirst {
    fn drop(&mut self) {
        close_at_exit();
    }
}

pub fn watch() {
    thread_local!(static LOADING_THREAD: ClosesFirst = const { ClosesFirst });
    let _ = LOADING_THREAD.try_with(|_| {});
    // SAFETY: the handler touches only atomics, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
}

/// In a forked child the stores are still the parent's: nothing may use them, or even drop them.
pub fn is_forked() -> bool {
    IS_FORKED.load(Ordering::Relaxed)
}

pub fn refuse_if_forked() -> Result<()> {
    if is_forked() {
        return Err(refusal(
            "this process was forked from one that had opened a store, and cannot use any: \
             fork before the first open, or start a new program",
        ));
    }
    Ok(())
}

/// Runs `open`, which starts a store.
pub fn opening<T>(open: impl FnOnce() -> Result<T>) -> Result<T> {
    static HANDLER: Once = Once::new();
    if IS_EXITING.load(Ordering::SeqCst) {
        return Err(refusal("the process is exiting"));
    }
    HAS_THREADS.store(true, Ordering::SeqCst);
    let opened = open()?;
    // For an exit from any other thread than the one that loaded us. RocksDB has started by now.
    HANDLER.call_once(close_at_exit);
    Ok(opened)
}

fn close_at_exit() {
    // SAFETY: the handler does not unwind, and this library is never unloaded.
    unsafe { libc::atexit(on_exit) };
}

extern "C" fn in_forked_child() {
    IS_FORKED.store(HAS_THREADS.load(Ordering::SeqCst), Ordering::SeqCst);
}

extern "C" fn on_exit() {
    if IS_EXITING.swap(true, Ordering::SeqCst) || is_forked() || !HAS_THREADS.load(Ordering::SeqCst)
    {
        return;
    }
    // This thread's locals are gone, so another does the work. No commit depends on its success.
    if let Ok(closing) = std::thread::Builder::new().spawn(stores::close_all) {
        let _ = closing.join();
    }
}
