//! A stream's settings and state, as JetStream reports them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

/// Less than the 4 s of silence after which replicas call an election.
pub const TERM_SAFE_FOR: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
pub struct Info {
    pub config: Settings,
    pub state: State,
    #[serde(default)]
    pub cluster: Cluster,
    #[serde(default)]
    pub domain: String,
    /// The server's clock, in RFC 3339.
    #[serde(default)]
    pub ts: String,
    /// How many subjects match the filter, of which `state.subjects` is one page.
    #[serde(default)]
    pub total: usize,
}

/// A limit of 0 or less means none.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub num_replicas: u32,
    pub max_msg_size: i64,
    pub max_msgs_per_subject: i64,
    pub subjects: Vec<String>,
    pub retention: String,
    pub storage: String,
    pub discard: String,
    pub persist_mode: String,
    pub max_age: i64,
    pub max_msgs: i64,
    pub max_bytes: i64,
    pub sources: Vec<Value>,
    pub no_ack: bool,
    pub sealed: bool,
    pub deny_purge: bool,
    pub discard_new_per_subject: bool,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct State {
    pub messages: u64,
    pub bytes: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    /// How many messages between the first and the last are gone.
    #[serde(default)]
    pub num_deleted: u64,
    #[serde(default)]
    pub subjects: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Cluster {
    pub name: String,
    pub leader: String,
    /// Without the leader.
    pub replicas: Vec<Replica>,
}

#[derive(Deserialize)]
pub struct Replica {
    pub name: String,
    /// Nanoseconds since the leader heard from it; 0 if it never has.
    active: u64,
}

impl Info {
    /// While a stream has no leader, any replica may answer with what it happens to hold. One that
    /// has yet to join the others calls itself the leader.
    pub fn has_leader(&self) -> bool {
        let Cluster {
            leader, replicas, ..
        } = &self.cluster;
        self.config.num_replicas <= 1 || !leader.is_empty() && !replicas.is_empty()
    }

    /// Whether the leader runs NATS 2.11 or later, which adds its version to each answer. During an
    /// upgrade, the server that a client is connected to may run another.
    pub fn is_from_recent_server(&self) -> bool {
        self.config.metadata.contains_key("_nats.ver")
    }
}

impl Cluster {
    /// If not, the replicas may have elected another leader without this one's knowledge.
    pub fn leader_has_majority(&self) -> bool {
        let heard = self.replicas.iter().filter(|replica| replica.is_heard());
        heard.count() * 2 >= self.replicas.len()
    }
}

impl Replica {
    pub fn is_heard(&self) -> bool {
        (1..TERM_SAFE_FOR.as_nanos() as u64).contains(&self.active)
    }
}
