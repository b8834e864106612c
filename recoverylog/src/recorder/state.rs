//! The recorder's shared state: queueing a record, reporting progress, and stopping.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use pagewake_proto::Record;
use pagewake_proto::record::Body;
use parking_lot::{Mutex, MutexGuard};

use super::queue::{Mark, Queue, WaitingFuture, queued_bytes};
use super::writer::Writer;
use crate::chain::Bookmark;
use crate::environment::Environment;
use crate::error::{LogError, Result};
use crate::frame::Prepared;
use crate::ids::Position;
use crate::scheduler::Condvar;

#[derive(Clone)]
pub struct RecorderOptions {
    pub environment: Arc<dyn Environment>,
    /// [`Recorder::admit`] blocks while this much is unacknowledged.
    pub unacknowledged_bytes: usize,
    /// How long a caller waits for the log.
    pub timeout: Duration,
}

/// Is told of each append on the thread that makes it, before any waiter wakes.
pub trait Observer: Send + Sync {
    /// `sent_at` is an uptime before which the append had not reached the log, if one is known.
    fn acknowledged(&self, tip: &Bookmark, sent_at: Option<Duration>);
    /// A commit took this long from the queue to its acknowledgement.
    fn committed(&self, latency: Duration);
    /// The log is full. The observer must make room, or call [`Recorder::note_out_of_room`].
    fn found_full(&self);
}

pub struct Recorder {
    pub(super) writer: Writer,
    pub(super) environment: Arc<dyn Environment>,
    pub(super) unacknowledged_limit: usize,
    pub(super) timeout: Duration,
    pub(super) queue: Mutex<Queue>,
    pub(super) progress: Condvar,
    /// These two mirror `Queue::stop` and `Queue::durable`, for the checks that every read makes.
    pub(super) stopped: AtomicBool,
    pub(super) acknowledged: AtomicU64,
    /// The last position for which a wait has timed out.
    pub(super) overdue: AtomicU64,
    pub(super) observer: OnceLock<Box<dyn Observer>>,
}

impl Recorder {
    pub fn observe(&self, observer: Box<dyn Observer>) {
        self.observer.get_or_init(|| observer);
    }

    /// The end of what the log has acknowledged.
    pub fn durable(&self) -> Bookmark {
        self.queue.lock().durable
    }

    /// The position of [`Self::durable`], without a lock.
    pub fn acknowledged(&self) -> Position {
        Position::new(self.acknowledged.load(Ordering::Acquire))
    }

    pub fn last_position(&self) -> Position {
        self.queue.lock().last_position
    }

    pub fn unacknowledged_bytes(&self) -> usize {
        self.queue.lock().unacknowledged_bytes
    }

    /// Whether [`Self::admit`] would return at once.
    pub fn has_room(&self) -> bool {
        self.unacknowledged_bytes() < self.unacknowledged_limit
    }

    pub fn appended_slots(&self) -> u64 {
        self.queue.lock().appended_slots
    }

    pub fn appended_bytes(&self) -> u64 {
        self.queue.lock().appended_bytes
    }

    /// Fails once the recorder has stopped, which is for good.
    pub fn check(&self) -> Result<()> {
        if self.stopped.load(Ordering::Acquire)
            && let Some((_, cause)) = &self.queue.lock().stop
        {
            return Err(cause.clone());
        }
        Ok(())
    }

    /// The last record for which a wait has timed out, if it is still not in the log.
    pub fn overdue(&self) -> Option<Position> {
        let overdue = Position::new(self.overdue.load(Ordering::Acquire));
        (overdue > self.acknowledged()).then_some(overdue)
    }

    /// Fails, with the cause, while a record is [overdue](Self::overdue).
    pub fn check_on_time(&self) -> Result<()> {
        match self.overdue() {
            Some(_) => self.check().and_then(|()| Err(self.queue.lock().delay())),
            None => Ok(()),
        }
    }

    /// For how long records have been queued without the log taking any.
    pub fn stalled_for(&self) -> Duration {
        let queue = self.queue.lock();
        match queue.last_position > queue.durable.chain.position {
            true => (self.environment.uptime()).saturating_sub(queue.stalled_since),
            false => Duration::ZERO,
        }
    }

    pub(super) fn note_overdue(&self, position: Position) {
        self.overdue.fetch_max(position.get(), Ordering::AcqRel);
    }

    /// Ends the waits for a full log, in which no room can be made.
    pub fn note_out_of_room(&self) {
        if let Some(retry) = &mut self.queue.lock().retry {
            retry.is_out_of_room = matches!(retry.failure, LogError::Full(_));
        }
    }

    /// Queues a record. Follow it with [`Self::wait`] or [`Self::proceed`].
    pub fn push(&self, body: Body) -> Result<Position> {
        let now_micros = self.now_micros();
        let mut prepared = Prepared::new(Record {
            writer: self.writer.id.0,
            body: Some(body),
            ..Record::default()
        });
        let mut queue = self.queue.lock();
        if let Some((_, cause)) = &queue.stop {
            return Err(cause.clone());
        }
        if queue.unacknowledged_bytes == 0 {
            queue.stalled_since = self.environment.uptime();
        }
        queue.last_position = queue.last_position.next();
        queue.last_time_micros = queue.last_time_micros.max(now_micros);
        prepared.record.position = queue.last_position.get();
        prepared.record.time_micros = queue.last_time_micros;
        prepared.record.clock_behind_micros = queue.last_time_micros - now_micros;
        queue.unacknowledged_bytes += queued_bytes(&prepared);
        queue.records.push_back(prepared);
        Ok(queue.last_position)
    }

    /// Marks the last position pushed.
    pub fn mark(&self) -> Mark {
        let mut queue = self.queue.lock();
        let mark = Mark {
            position: queue.last_position,
            bookmark: Arc::default(),
        };
        match mark.position == queue.durable.chain.position {
            true => drop(mark.bookmark.set(queue.durable)),
            false => queue.marks.push_back(mark.clone()),
        }
        mark
    }

    /// Drops what is queued and refuses more. A batch that was already sent to the log still gets
    /// its real outcome.
    pub fn stop(&self, cause: LogError) {
        let mut queue = self.queue.lock();
        let offered = (queue.in_flight).map_or(queue.durable.chain.position, |(last, _)| last);
        self.stop_from(&mut queue, offered.next(), cause);
        self.notify_waiters(&mut queue);
    }

    /// Stops, and retries nothing. It waits up to `limit` for an attempt that is under way.
    pub fn shut_down(&self, limit: Duration) {
        self.stop(LogError::Closed);
        let mut queue = self.queue.lock();
        let is_last_attempt = |queue: &mut Queue| queue.appending && queue.retry.is_none();
        (self.progress).wait_while_for(&mut queue, is_last_attempt, limit);
        if let Some((last, _)) = queue.in_flight {
            let cause = format!("the store was closed while {}", queue.delay());
            (queue.unknown, queue.sealed, queue.in_flight) = (Some((last, cause)), None, None);
        }
        self.notify_waiters(&mut queue);
    }

    pub(super) fn stop_from(&self, queue: &mut Queue, from: Position, cause: LogError) {
        let is_first = |(earlier, _): &(Position, _)| from < *earlier;
        if queue.stop.as_ref().is_none_or(is_first) {
            (queue.records).retain(|queued| queued.record.position < from.get());
            queue.stop = Some((from, cause));
            self.stopped.store(true, Ordering::Release);
        }
    }

    pub(super) fn now_micros(&self) -> u64 {
        let since_epoch = self.environment.now().duration_since(UNIX_EPOCH);
        since_epoch.unwrap_or_default().as_micros() as u64
    }

    pub(super) fn notify_waiters(&self, queue: &mut MutexGuard<'_, Queue>) {
        self.progress.notify_all();
        if !queue.futures.is_empty() {
            wake(queue, |queue, future| {
                queue.outcome(future.position).is_some()
            });
        }
    }
}

pub(super) fn wake(
    queue: &mut MutexGuard<'_, Queue>,
    is_ready: impl Fn(&Queue, &WaitingFuture) -> bool,
) {
    let futures = std::mem::take(&mut queue.futures).into_iter();
    let (ready, waiting): (Vec<_>, _) = futures.partition(|future| is_ready(queue, future));
    queue.futures = waiting;
    // A waker may poll at once, on this thread.
    MutexGuard::unlocked(queue, || {
        ready.into_iter().for_each(|future| future.waker.wake())
    });
}
