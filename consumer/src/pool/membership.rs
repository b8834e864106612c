//! Tells which nodes are alive, by this machine's own clock.
//!
//! Each node announces itself ten times in a lease, and at once when something changes. It hears
//! its own announcements too, and only those show that time has passed for the others: a node that
//! has been paused, or cut off from the broker, must not take everyone else for dead.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};

use super::assignment::Member;
use crate::broker::interface::Channel;
use crate::error::{Error, Result};

const ANNOUNCEMENTS_PER_LEASE: u32 = 10;
const JOIN_LIMIT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Announcement {
    member: Member,
    /// How long the node had been running.
    uptime: Duration,
    is_last: bool,
}

pub struct Membership {
    me: Member,
    /// By id, each with when it was last heard.
    peers: BTreeMap<u64, (Member, Instant)>,
    channel: Channel,
    lease: Duration,
    started: Instant,
    next_announcement: Instant,
    /// When the latest of this node's announcements to have come back was sent.
    echoed: Option<Instant>,
}

impl Membership {
    pub fn new(me: Member, channel: Channel, lease: Duration) -> Self {
        let now = Instant::now();
        Self {
            me,
            peers: BTreeMap::new(),
            channel,
            lease,
            started: now,
            next_announcement: now,
            echoed: None,
        }
    }

    pub fn me(&self) -> &Member {
        &self.me
    }

    pub fn peers(&self) -> Vec<&Member> {
        self.peers.values().map(|(peer, _)| peer).collect()
    }

    /// Whatever the others announced before this moment has been heard.
    pub fn heard_at(&self) -> Instant {
        self.echoed.unwrap_or(self.started)
    }

    pub fn update(&mut self, change: impl FnOnce(&mut Member)) {
        let before = self.me.clone();
        change(&mut self.me);
        if self.me != before {
            self.announce(false);
        }
    }

    /// Returns once the nodes that are running have had time to answer.
    pub async fn join(&mut self) -> Result<()> {
        while self.echoed.is_none() {
            if self.started.elapsed() > JOIN_LIMIT {
                return Err(Error::unavailable(format!(
                    "nothing that this node sends to {} comes back: it must be allowed to write and to read there",
                    self.channel.name
                )));
            }
            self.listen().await?;
        }
        let until = Instant::now() + (self.lease / 4).min(Duration::from_secs(1));
        while let Ok(heard) = timeout_at(until, self.listen()).await {
            heard?;
        }
        Ok(())
    }

    /// Waits for one announcement, or sends one. Returns whether the pool has changed.
    pub async fn listen(&mut self) -> Result<bool> {
        if self.next_announcement <= Instant::now() {
            self.announce(false);
        }
        let bytes = match timeout_at(self.next_announcement, self.channel.incoming.recv()).await {
            Ok(Some(bytes)) => bytes,
            Ok(None) => return Err(Error::unavailable("the pool's channel has closed")),
            Err(_) => return Ok(false),
        };
        serde_json::from_slice(&bytes).map_or(Ok(false), |heard| self.hear(heard))
    }

    /// Lets the others go on without waiting for the lease.
    pub async fn say_goodbye(&mut self) {
        self.announce(true);
        let echo = async {
            while let Some(bytes) = self.channel.incoming.recv().await {
                if let Ok(heard) = serde_json::from_slice::<Announcement>(&bytes)
                    && (heard.is_last && heard.member.instance == self.me.instance)
                {
                    return;
                }
            }
        };
        let _ = timeout(self.lease.min(Duration::from_secs(1)), echo).await;
    }

    fn announce(&mut self, is_last: bool) {
        let now = Instant::now();
        let announcement = Announcement {
            member: self.me.clone(),
            uptime: now - self.started,
            is_last,
        };
        let json = serde_json::to_vec(&announcement).expect("an announcement is plain data");
        self.channel.outgoing.send_replace(json.into());
        // One more goes out as a lease ends, so that a death is noticed on time.
        let lapses = self.peers.values().map(|(_, heard)| *heard + self.lease);
        let usual = now + self.lease / ANNOUNCEMENTS_PER_LEASE;
        self.next_announcement = lapses.filter(|at| *at > now).fold(usual, Instant::min);
    }

    fn hear(&mut self, heard: Announcement) -> Result<bool> {
        let (member, now) = (heard.member, Instant::now());
        if member.instance == self.me.instance {
            return Ok(self.hear_echo(self.started + heard.uptime));
        }
        if member.id == self.me.id {
            // The younger gives way. What comes before the first echo may be from a process that
            // had this directory and has died.
            let is_older = heard.uptime > now - self.started && !heard.is_last;
            return match is_older && self.echoed.is_some() {
                true => Err(Error::config(format!(
                    "{} runs in a copy of this node's directory: delete the file \"node\" in this one",
                    member.name
                ))),
                false => Ok(false),
            };
        }
        let known = self.peers.get(&member.id).map(|(known, _)| known);
        let is_same_process = known.is_some_and(|known| known.instance == member.instance);
        if heard.is_last {
            return Ok(is_same_process && self.peers.remove(&member.id).is_some());
        }
        let has_changed = known != Some(&member);
        self.peers.insert(member.id, (member, now));
        if !is_same_process {
            self.announce(false);
        }
        Ok(has_changed)
    }

    fn hear_echo(&mut self, sent: Instant) -> bool {
        let (now, before) = (Instant::now(), self.peers.len());
        let previous = self.echoed.replace(sent).unwrap_or(sent);
        if now - previous > self.lease * 3 / 4 {
            self.peers.values_mut().for_each(|(_, heard)| *heard = now);
        }
        self.peers.retain(|_, (peer, heard)| {
            let is_alive = sent < *heard + self.lease;
            if !is_alive {
                tracing::warn!(
                    "the node {} has gone silent, and loses its shards",
                    peer.name
                );
            }
            is_alive
        });
        self.peers.len() != before
    }
}
