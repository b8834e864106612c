//! The one tokio runtime that all stores of a process share, so that callers need none.
//!
//! Under a simulation's scheduler, each task has a thread instead, and futures are run in place.

use std::cell::{Cell, RefCell};
use std::panic::resume_unwind;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::watch;

use crate::error::{LogError, Result, catch_panic};
use crate::scheduler::{self, now};

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Starts the runtime, unless it runs already. That needs a few threads and file descriptors.
pub fn start() -> Result<&'static Handle> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if RUNTIME.get().is_none() {
        let _starting = ONE_AT_A_TIME.lock();
        if RUNTIME.get().is_none() {
            let mut builder = Builder::new_multi_thread();
            let built = builder
                .worker_threads(2)
                .thread_name("pagewake")
                .enable_all()
                .build();
            let failure =
                |cause| LogError::Io(format!("cannot start Pagewake's threads: {cause}").into());
            let _ = RUNTIME.set(built.map_err(failure)?);
        }
    }
    Ok(RUNTIME.wait().handle())
}

/// Opening a store has called [`start`].
pub fn handle() -> &'static Handle {
    start().expect("the runtime starts")
}

/// Runs `future` on the shared runtime and blocks until it ends. Unlike `Runtime::block_on`, this
/// may be called inside any other runtime or executor; only not from a future on this one.
pub fn block_on<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = mpsc::sync_channel(1);
    handle().spawn(async move {
        let _ = sender.send(std::panic::AssertUnwindSafe(future).catch_unwind().await);
    });
    let outcome = receiver.recv().expect("the runtime never shuts down");
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Starts a task that awaits only [`sleep`] and [`blocking`].
pub fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) {
    match scheduler::current() {
        Some(scheduler) => scheduler.start(Box::new(|| {
            (task.now_or_never()).expect("under a scheduler, a task waits in place");
        })),
        None => drop(handle().spawn(task)),
    }
}

pub async fn sleep(duration: Duration) {
    match scheduler::current() {
        Some(scheduler) => scheduler.wait(None, scheduler.now() + duration),
        None => tokio::time::sleep(duration).await,
    }
}

/// Runs `work` where it may block. `None` if it panics.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    match scheduler::current() {
        Some(_) => catch_panic(work).ok(),
        None => tokio::task::spawn_blocking(work).await.ok(),
    }
}

/// Starts a thread, for work that blocks most of the time.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    match scheduler::current() {
        Some(scheduler) => scheduler.start(Box::new(work)),
        None => drop(thread::Builder::new().name(name.into()).spawn(work)?),
    }
    Ok(())
}

/// Runs `here` on this thread, and `beside` on another meanwhile.
pub fn join<A, B: Send>(here: impl FnOnce() -> A, beside: impl FnOnce() -> B + Send) -> (A, B) {
    thread::scope(|scope| {
        let finish = begin(scope, thread::Builder::new(), 0, beside);
        (here(), finish())
    })
}

/// Runs both on threads that get a smaller share of a busy processor.
pub fn join_at_low_priority<A: Send, B: Send>(
    one: impl FnOnce() -> A + Send,
    other: impl FnOnce() -> B + Send,
) -> (A, B) {
    const NICENESS: i32 = 5;
    thread::scope(|scope| {
        let finish_one = begin(scope, thread::Builder::new(), NICENESS, one);
        let finish_other = begin(scope, thread::Builder::new(), NICENESS, other);
        (finish_one(), finish_other())
    })
}

/// Starts `work` on a thread, and returns what waits for it. If there is no thread to be had, that
/// does the work itself.
fn begin<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    builder: thread::Builder,
    niceness: i32,
    work: impl FnOnce() -> T + Send + 'scope,
) -> impl FnOnce() -> T {
    let work = Arc::new(Mutex::new(Some(work)));
    let run = move || work.lock().take().expect("it runs in one place")();
    let there = run.clone();
    let there = move || {
        // On Linux this concerns only the thread. It cannot be undone, so the thread is a new one.
        let _ = rustix::process::nice(niceness);
        there()
    };
    let thread = (scheduler::current().is_none()).then(|| builder.spawn_scoped(scope, there));
    move || match thread {
        Some(Ok(thread)) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
        _ => run(),
    }
}

/// The time until the next multiple of `interval`. Stores that sleep for this long wake together,
/// which costs far less than waking one by one.
pub fn until_tick(interval: Duration) -> Duration {
    let past = now().as_nanos() % interval.as_nanos();
    interval - Duration::from_nanos(past as u64)
}

thread_local! {
    static DEADLINE: Cell<Option<Duration>> = const { Cell::new(None) };
    static CANCELLED: RefCell<Option<watch::Receiver<bool>>> = const { RefCell::new(None) };
}

/// Ends the calls of background work, so that closing can wait for that work.
#[derive(Default)]
pub struct Cancellation(watch::Sender<bool>);

impl Cancellation {
    pub fn cancel(&self) {
        self.0.send_replace(true);
    }

    pub fn is_cancelled(&self) -> bool {
        *self.0.borrow()
    }

    /// Runs `work`, in which each [`call`] on this thread fails once this is cancelled.
    pub fn applied_to<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = CANCELLED.replace(Some(self.0.subscribe()));
        scopeguard::defer!(CANCELLED.set(outer));
        work()
    }
}

/// Runs `work`, in which each [`call`] on this thread is given up once `limit` has passed.
pub fn within<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    let deadlines = [DEADLINE.get(), now().checked_add(limit)];
    let outer = DEADLINE.replace(deadlines.into_iter().flatten().min());
    scopeguard::defer!(DEADLINE.set(outer));
    work()
}

/// What [`within`] has set, on the clock of [`now`]. A simulated server's client keeps to it.
pub fn deadline() -> Option<Duration> {
    DEADLINE.get()
}

/// As [`block_on`], for a request to a server. It honours [`within`] and a [`Cancellation`].
pub fn call<T, E>(request: impl Future<Output = Result<T, E>> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<LogError> + Send + 'static,
{
    let cancelled = CANCELLED.with_borrow(Clone::clone);
    let request = async move {
        let Some(mut cancelled) = cancelled else {
            return request.await;
        };
        tokio::select! {
            biased;
            _ = cancelled.wait_for(|is_cancelled| *is_cancelled) => Err(LogError::Closed.into()),
            answer = request => answer,
        }
    };
    if scheduler::current().is_some() {
        return futures::executor::block_on(request);
    }
    let Some(deadline) = DEADLINE.get() else {
        return block_on(request);
    };
    let left = deadline.saturating_sub(now());
    block_on(async move {
        let late = |_| Err(LogError::unavailable("the server did not answer in time").into());
        (tokio::time::timeout(left, request).await).unwrap_or_else(late)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_gets_no_thread_is_done_by_its_caller_at_its_own_priority() {
        let place = || (thread::current().id(), rustix::process::nice(0).unwrap());
        let run = |builder| thread::scope(|scope| begin(scope, builder, 1, place)());
        let here = place();
        assert_ne!(run(thread::Builder::new()).0, here.0);
        assert_eq!(run(thread::Builder::new().stack_size(1 << 60)), here);
    }
}
