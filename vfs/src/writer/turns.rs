//! The queue of other processes' writers for one database.

use std::thread::{self, Thread};
use std::time::Instant;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Turns(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    is_taken: bool,
    /// In the order of the times since which they have been trying.
    waiting: Vec<(Instant, Thread)>,
}

impl Turns {
    /// Waits until `deadline` at most, behind those who have been trying for longer than `since`.
    pub fn take(&self, since: Instant, deadline: Instant) -> bool {
        let (me, mut queue) = (thread::current(), self.0.lock());
        let place = queue.waiting.partition_point(|(other, _)| *other <= since);
        queue.waiting.insert(place, (since, me.clone()));
        loop {
            let is_mine = !queue.is_taken && queue.waiting[0].1.id() == me.id();
            let left = deadline.saturating_duration_since(Instant::now());
            if is_mine || left.is_zero() {
                queue.waiting.retain(|(_, thread)| thread.id() != me.id());
                queue.is_taken |= is_mine;
                queue.wake_next();
                return is_mine;
            }
            parking_lot::MutexGuard::unlocked(&mut queue, || thread::park_timeout(left));
        }
    }

    pub fn pass_on(&self) {
        let mut queue = self.0.lock();
        queue.is_taken = false;
        queue.wake_next();
    }
}

impl Queue {
    fn wake_next(&self) {
        if let Some((_, next)) = self.waiting.first().filter(|_| !self.is_taken) {
            next.unpark();
        }
    }
}
