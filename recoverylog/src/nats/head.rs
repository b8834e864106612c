//! Where the log ends.
//!
//! Only a stream's leader answers a request for its state, yet the answer can be old in two ways.
//! A leader that is cut off goes on answering after the others have replaced it, so it is believed
//! only while it hears from a majority. And before NATS 2.11, a new leader answers before it has
//! applied all that the last one acknowledged.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::info::{Info, TERM_SAFE_FOR};
use super::stream::Stream;
use crate::error::{LogError, Result};
use crate::ids::Slot;

/// A new leader commits what it has inherited with its first heartbeat, and sends one a second.
const CATCH_UP: Duration = Duration::from_millis(1200);
/// A cluster that is starting can miss a stream, or its end, until it has replayed its own logs.
const RECOVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct HeadFinder {
    has_existed: AtomicBool,
    leader: Mutex<Option<Leader>>,
    /// A head that is too low, and since when every answer has given it.
    shortfall: Mutex<Option<(Slot, Instant)>>,
}

/// A leader that has kept its majority for as long as it has been watched.
struct Leader {
    name: String,
    answered: Instant,
    caught_up: Instant,
}

impl HeadFinder {
    /// The stream's state. If that ends before `sequence`, so did the stream during this call.
    /// It fails if the stream ends before `known`, a slot that it held before this call.
    pub async fn find(&self, stream: &Stream, sequence: u64, known: Slot) -> Result<Option<Info>> {
        let found = self.current_info(stream, sequence.max(known.0)).await;
        let mut shortfall = self.shortfall.lock();
        let earlier = shortfall.take();
        let info = found?;
        let head = Slot(info.as_ref().map_or(0, |info| info.state.last_seq));
        let is_gone = info.is_none() && self.has_existed.load(Ordering::Relaxed);
        if head >= known && !is_gone {
            return Ok(info);
        }
        let unchanged = earlier.filter(|(earlier, _)| *earlier == head);
        let (_, since) = shortfall.insert(unchanged.unwrap_or((head, Instant::now())));
        let is_alone = info.is_some_and(|info| info.cluster.replicas.is_empty());
        let shortfall = format!("it ends at slot {head}, but it has held slot {known}");
        if head < known && (is_alone || since.elapsed() >= RECOVERY) {
            let what = shortfall + ", so the server has lost acknowledged commits";
            return Err(LogError::damaged(stream.place(), what));
        }
        Err(stream.unavailable(match is_gone {
            true => "it no longer exists",
            false => &shortfall,
        }))
    }

    async fn current_info(&self, stream: &Stream, sequence: u64) -> Result<Option<Info>> {
        let Some(info) = self.info(stream).await? else {
            return Ok(None);
        };
        let caught_up = self.watch_leader(&info);
        if info.state.last_seq >= sequence || info.cluster.replicas.is_empty() {
            return Ok(Some(info));
        }
        stream.require_majority(&info)?;
        if caught_up <= Instant::now() || info.is_from_recent_server() {
            return Ok(Some(info));
        }
        match stream.barrier().await {
            Ok(()) => self.note_caught_up(&info.cluster.leader),
            // A user who may only read cannot ask that way.
            Err(LogError::Refused(_)) => {
                tokio::time::sleep_until(caught_up.into()).await;
            }
            Err(error) => return Err(error),
        }
        match self.info(stream).await? {
            Some(again) if self.watch_leader(&again) <= Instant::now() => Ok(Some(again)),
            _ => Err(stream.unavailable("its leader is changing")),
        }
    }

    async fn info(&self, stream: &Stream) -> Result<Option<Info>> {
        let info = stream.info().await?;
        if let Some(info) = &info {
            info.config.check_subject(stream)?;
            self.has_existed.store(true, Ordering::Relaxed);
        }
        Ok(info)
    }

    /// The time from which the leader that gave `info` has applied all that it inherited.
    fn watch_leader(&self, Info { cluster, .. }: &Info) -> Instant {
        let (now, mut leader) = (Instant::now(), self.leader.lock());
        let has_majority = cluster.leader_has_majority();
        let same = leader.take().filter(|known| {
            has_majority && known.name == cluster.leader && now - known.answered < TERM_SAFE_FOR
        });
        let caught_up = same.map_or(now + CATCH_UP, |known| known.caught_up);
        *leader = has_majority.then(|| Leader {
            name: cluster.leader.clone(),
            answered: now,
            caught_up,
        });
        caught_up
    }

    fn note_caught_up(&self, name: &str) {
        if let Some(leader) = (self.leader.lock().as_mut()).filter(|leader| leader.name == name) {
            leader.answered = Instant::now();
            leader.caught_up = leader.answered;
        }
    }
}
