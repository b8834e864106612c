//! Where the log ends.
//!
//! Only a stream's leader answers a request for its state, yet the answer can be old in two ways.
//! A leader that is cut off goes on answering after the others have replaced it. And before NATS
//! 2.11, a new leader answers before it has applied all that the last one acknowledged.

use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::stream::{Cluster, Info, Stream};
use crate::Result;

/// Less than the 4 s of silence after which replicas call an election.
const TERM_SAFE_FOR: Duration = Duration::from_secs(3);
/// No stream gets this long.
const IMPOSSIBLE_SEQUENCE: u64 = 1 << 59;

#[derive(Default)]
pub struct HeadFinder {
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    stream: bool,
    /// The leader that is known to have caught up, and when it last answered.
    leader: Option<(String, Instant)>,
}

impl HeadFinder {
    /// The stream's state. If that ends before `sequence`, so did the stream during this call.
    pub async fn find(&self, stream: &Stream, sequence: u64) -> Result<Option<Info>> {
        let Some(info) = self.info(stream).await? else {
            return Ok(None);
        };
        if self.is_current(&info.cluster) || info.state.last_seq >= sequence {
            return Ok(Some(info));
        }
        // This stores nothing, but is turned down only after a majority has ordered it behind
        // every earlier message.
        (stream.publish_after(IMPOSSIBLE_SEQUENCE, Bytes::new())).await?;
        match self.info(stream).await? {
            Some(again) if again.cluster.leader == info.cluster.leader => {
                self.seen.lock().leader = Some((info.cluster.leader, Instant::now()));
                Ok(Some(again))
            }
            _ => Err(stream.unavailable("its leader is changing")),
        }
    }

    async fn info(&self, stream: &Stream) -> Result<Option<Info>> {
        let info = stream.info().await?;
        let mut seen = self.seen.lock();
        match &info {
            Some(info) => info.config.check_subject(stream)?,
            None if seen.stream => return Err(stream.unavailable("it no longer exists")),
            None => return Ok(None),
        }
        seen.stream = true;
        Ok(info)
    }

    fn is_current(&self, cluster: &Cluster) -> bool {
        if cluster.replicas.is_empty() {
            return true;
        }
        let recent = 1..TERM_SAFE_FOR.as_nanos() as u64;
        let heard = cluster
            .replicas
            .iter()
            .filter(|replica| recent.contains(&replica.active));
        let has_majority = heard.count() * 2 >= cluster.replicas.len();
        let known = &mut self.seen.lock().leader;
        *known = (known.take())
            .filter(|(leader, at)| *leader == cluster.leader && at.elapsed() < TERM_SAFE_FOR)
            .filter(|_| has_majority)
            .map(|(leader, _)| (leader, Instant::now()));
        known.is_some()
    }
}
