//! Decides what a node does for a shard, from what all nodes have announced.
//!
//! Rendezvous hashing ranks the nodes for each shard. The first owns it and the second stands by,
//! so a node that joins or leaves moves only its own share. In a planned move the next owner stands
//! by until it has caught up, the old owner then closes the store, and the next takes over.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// What a node announces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    /// Of its directory.
    pub id: u64,
    /// Of its process.
    pub instance: u64,
    /// Its host and process, for people.
    pub name: String,
    pub is_leaving: bool,
    pub owns: BTreeSet<u32>,
    /// The shards whose stores it has caught up with.
    pub follows: BTreeSet<u32>,
    /// The shards whose directories it cannot write in. It ranks last for them.
    pub broken: BTreeSet<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Own,
    StandBy,
    Rest,
    /// The node is ending.
    End,
}

pub struct Assignment<'a> {
    pub duty: Duty,
    /// Whether this node ranks first.
    pub is_mine: bool,
    pub owner: Option<&'a str>,
}

pub fn assign<'a>(partition: u32, me: &'a Member, peers: &[&'a Member]) -> Assignment<'a> {
    let mut all = Vec::from_iter(peers.iter().copied().chain([me]));
    all.sort_by_key(|node| {
        let hash = xxh3_64_with_seed(&node.id.to_le_bytes(), partition.into());
        (node.broken.contains(&partition), Reverse(hash))
    });
    let owns = |node: &Member| node.owns.contains(&partition);
    let owner = all.iter().copied().find(|node| owns(node));
    let staying = Vec::from_iter(all.into_iter().filter(|node| !node.is_leaving));
    let rank = staying.iter().position(|node| node.id == me.id);
    let must_wait = |next: &&Member| !owns(next) && !next.follows.contains(&partition);
    let duty = match rank {
        Some(0) if owns(me) || owner.is_none() => Duty::Own,
        _ if owns(me) && staying.first().is_some_and(must_wait) => Duty::Own,
        Some(0 | 1) => Duty::StandBy,
        _ => Duty::Rest,
    };
    Assignment {
        duty,
        is_mine: rank == Some(0),
        owner: owner.map(|node| node.name.as_str()),
    }
}
