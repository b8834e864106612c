//! The one tokio runtime that all stores of a process share, so that callers need none.

use std::panic::resume_unwind;
use std::sync::{LazyLock, mpsc};

use futures::FutureExt;
use tokio::runtime::{Builder, Handle, Runtime};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("pagewake")
        .enable_all()
        .build()
        .expect("the system can start two threads")
});

pub fn handle() -> &'static Handle {
    RUNTIME.handle()
}

/// Runs `future` on the shared runtime and blocks until it ends. Unlike `Runtime::block_on`, this
/// may be called inside any other runtime or executor; only not from a future on this one.
pub fn block_on<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = mpsc::sync_channel(1);
    RUNTIME.spawn(async move {
        let _ = sender.send(std::panic::AssertUnwindSafe(future).catch_unwind().await);
    });
    let outcome = receiver.recv().expect("the runtime never shuts down");
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}
