//! The messages between a client and the owner.
//!
//! A *session* is one socket, and serves one SQLite connection at a time. Each of that connection's
//! databases has a *slot* in it. A *version* is the position of the last record in a view.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// Changes with any message. Both sides must have the same.
pub const VERSION: u16 = 5;
/// More than SQLite can attach.
pub const MAX_SLOTS: usize = 128;
/// The blocks in one message. It is a multiple of the blocks in any page.
pub const MAX_BLOCKS: usize = 256;
/// The longest that a client trusts its board without hearing from the owner, which may have died.
pub const TRUST: Duration = Duration::from_millis(10);
/// How long an owner that was started on demand stays after its last connection, by default.
pub const LINGER: Duration = Duration::from_secs(5);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

/// How a client wants the store opened. It may hold secrets, so it has no `Debug`.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Settings {
    /// Absolute.
    pub directory: OsString,
    /// What relative paths in the URLs start from.
    pub working_directory: OsString,
    pub log: Option<String>,
    pub snapshots: Option<String>,
    /// The text of the key, which the client has read with its own rights.
    pub key: Option<Vec<u8>>,
    pub create: bool,
    pub takeover: bool,
    pub standby: bool,
    pub read_only: bool,
    /// A position or a time, at which a reader stays.
    pub at: Option<String>,
    pub cache_bytes: Option<u64>,
    pub lease: Option<Duration>,
    pub retain: Option<Duration>,
    pub commit_timeout: Option<Duration>,
    pub linger: Option<Duration>,
    /// The caller of SQLite asks for the failures that SQLite drops, as the Rust library does.
    pub is_supervised: bool,
    /// This process has had an owner here before.
    pub is_returning: bool,
    /// That one, if it was the primary.
    pub succeeds: Option<Tenure>,
}

/// An owner's time as the primary.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tenure {
    /// What it signs its records with. A position would come again in a log that was replaced.
    pub writer: u64,
    pub lock: FileId,
}

/// A device and an inode. No other file gets them while this one is open.
pub type FileId = [u64; 2];

impl Settings {
    pub fn commit_timeout(&self) -> Duration {
        // Zero would make every wait fail.
        let timeout = self.commit_timeout.unwrap_or(COMMIT_TIMEOUT);
        if timeout.is_zero() {
            Duration::from_secs(1)
        } else {
            timeout
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Starts a session.
    Hello {
        process: u64,
        settings: Box<Settings>,
    },
    /// Ends a process's sessions. If they were the last of an owner that was started on demand, the
    /// socket stays open until the store has closed.
    Leave {
        process: u64,
    },
    /// Starts a transaction.
    Begin(Begin),
    /// Makes a transaction a writing one, if its version is still the newest.
    Reserve {
        slot: usize,
        turn: Turn,
    },
    /// Waits briefly for the readers that hold locks.
    Exclude {
        slot: usize,
    },
    Read {
        slot: usize,
        first: u64,
        count: usize,
    },
    /// An early part of a large commit. It has no reply: the commit reports its failure.
    Write(Part),
    Commit {
        parts: Vec<Part>,
        waits: bool,
    },
    /// Gives up the turn, and any other lock unless the transaction goes on. It has no reply.
    Release {
        slot: usize,
        goes_on: bool,
    },
    Call(Call),
}

#[derive(Serialize, Deserialize)]
pub struct Begin {
    pub slot: usize,
    pub name: String,
    /// The version that the client's cache has.
    pub known: Option<u64>,
    /// The transaction must see the commit at this position.
    pub after: u64,
    /// The connection has other databases in the store, which must show the same moment.
    pub is_attached: bool,
    /// The transaction is likely to write. Without the turn it begins as a reader.
    pub turn: Option<Turn>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Turn {
    pub is_in_wal_mode: bool,
    /// The transaction may read commits that are still on their way to the log.
    pub may_read_ahead: bool,
    /// How long it has been trying, which gives its place in the queue.
    pub waited: Duration,
    pub patience: Duration,
}

/// Changed blocks, in ascending order. Their bytes follow the message.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub slot: usize,
    pub blocks: Vec<u64>,
    /// The database's, after the commit.
    pub size: u64,
}

/// What is asked of the store as a whole.
#[derive(Clone, Serialize, Deserialize)]
pub enum Call {
    State,
    Status,
    /// The status as people see it.
    Report,
    Counters,
    Snapshot,
    Remove(String),
    /// The position that covers every commit so far.
    Barrier,
    /// Waits for the log to hold what a transaction has read.
    Confirm(u64),
    /// Waits for the log to hold a commit of the caller's.
    Await(u64),
    /// Waits until new transactions see a position.
    Reach {
        position: u64,
        timeout: Duration,
    },
    /// Keeps later records out of the log until `Settle`, or the end of the session.
    Hold,
    /// The held commit has this position, if it changed anything. Gives the position to wait for.
    Held(Option<u64>),
    Settle(Result<(), String>),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The owner is still opening the store.
    Pending,
    Welcome(Welcome),
    /// From an owner that was just started: the directory of its socket, if not the store's.
    Listening(Option<OsString>),
    Began(Began),
    Granted(Grant),
    /// The bytes follow.
    Blocks,
    Committed {
        position: u64,
        version: u64,
        trust: Duration,
    },
    State(State),
    Position(u64),
    Json(serde_json::Value),
    Done,
    Failed(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Welcome {
    /// Drawn at random by each owner.
    pub owner: u64,
    /// Unknown until the log has its first record.
    pub store: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Began {
    pub version: u64,
    pub size: u64,
    /// The blocks that differ from the known version's. `None` stands for all.
    pub changed: Option<Vec<u64>>,
    /// Blocks that are likely to be read. Their bytes follow.
    pub sent: Vec<u64>,
    /// For how long later transactions may begin on this version, unless the board has a newer.
    pub trust: Duration,
    /// The owner holds a shared lock for it.
    pub is_locked: bool,
    pub grant: Option<Grant>,
}

/// The turn to write.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Grant {
    /// Otherwise `Exclude` comes first.
    pub may_commit: bool,
    /// The last commit that the transaction builds on.
    pub observed: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    pub role: String,
    pub position: u64,
    pub lag: Duration,
    pub fault: Option<Failure>,
}
