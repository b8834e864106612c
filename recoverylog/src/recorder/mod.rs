//! The recorder, which takes commits to the log, and the way of one commit through all of Pagewake.
//!
//! The log is the only durable copy of a commit. RocksDB is a cache of it. So a commit is reported
//! only once the log holds it, and no other connection may act on it earlier. Paths below are from
//! the root of the repository.
//!
//! ```text
//! SQLite ─▶ pending record ─▶ record ─▶ recorder ─▶ backend ─▶ acknowledgement
//!                               │                                    │
//!                               ▼                                    ▼
//!                         dirty blocks ───── once durable ─────▶ RocksDB ─▶ snapshots
//! ```
//!
//! # From SQLite to a record
//!
//! SQLite writes its pages to Pagewake's VFS, usually as one atomic batch without a journal. The
//! VFS gathers the writes of all files of a store in one *pending record*
//! (`vfs/src/writer/pending.rs`). A commit to any database can seal that record at any moment, so
//! it may hold only states that SQLite can recover from. A write that no journal or WAL covers is
//! therefore kept apart, as *uncommitted*, until its own transaction commits.
//!
//! **A commit is sealed in `WriterVfs::commit`, in `vfs/src/writer/sealing.rs`.** That runs when
//! SQLite sends `SQLITE_FCNTL_COMMIT_PHASETWO`, or deletes the super-journal of a transaction over
//! several databases. `xSync` plays no part, because SQLite skips it under `synchronous=OFF`. A
//! journal that was created and deleted within one record never reaches the log. A large
//! transaction is sealed every 4 MiB, to bound its memory. Those records include its journal, so
//! after a crash SQLite rolls the transaction back as it would on a disk.
//!
//! The primary receives the sealed changes (`store/src/primary/volume.rs`). It encodes each changed
//! block as edits of its previous version, with a checksum of the result
//! (`store/src/pages/delta.rs`), since most commits change a few bytes of a page. In WAL mode the
//! previous version is in another file, and a *copy reference* says where. The new blocks stay in
//! memory as *dirty blocks*, where the committing connection can read them. The primary changes
//! them and calls [`Recorder::push`] under one lock, so that the pages and the log see commits in
//! the same order.
//!
//! # From a record to its acknowledgement
//!
//! `push` gives the record its position and queues it. The next append takes the queued records,
//! chains each to the one before by a checksum, and offers them to the backend for the next slot
//! (`writer.rs`). Only one append is in flight at a time. With two, the second could land after
//! another writer had taken the slot of the first, and the fence would not hold. Commits that
//! arrive meanwhile share the next append, and so share one sync.
//!
//! There is no writer thread. A caller that waits for its position makes the append itself
//! (`waiting.rs`), which saves two context switches. Connections of the `pagewake` crate wait after
//! SQLite has released its locks, so that other threads can commit meanwhile. While nobody waits, a
//! background task appends, and pauses up to 5 ms after a small append to let the next one grow
//! (`appending.rs`). A caller that waits for its commit ends the pause at once.
//!
//! When the backend has stored the slot durably, the recorder advances its acknowledged position
//! and wakes the waiters, and the commit returns. Readers on other connections wait for the same
//! position (`vfs/src/writer/visibility.rs`), so nobody acts on a commit that can still be lost.
//!
//! # Failures and the fence
//!
//! After a failed append nobody knows whether it landed. The recorder offers the same bytes again,
//! without end. That is safe because a slot is written only once. A timeout ends the caller's wait
//! with "outcome unknown", and the commit stays queued. New writes are refused until the log has
//! caught up. The recorder itself stops only when it is fenced or closed, or finds the log damaged.
//!
//! **A fence is noticed in `Writer::append_next`, in `recoverylog/src/recorder/writer.rs`.** If the
//! backend answers that the slot is taken, the writer reads the slot. Its own bytes mean that an
//! earlier attempt landed. Any other bytes mean that another primary has taken over, so the
//! recorder stops with [`LogError::Fenced`], and this commit and all later ones fail. An idle
//! primary makes no appends, and learns of a takeover from the lease instead
//! (`store/src/primary/lease.rs`).
//!
//! # Into RocksDB
//!
//! Once enough blocks are dirty, they are frozen at a record boundary, and written to RocksDB after
//! the log has acknowledged that record (`store/src/pages/page_store.rs`). RocksDB is therefore
//! never ahead of the log, and needs no write-ahead log of its own. With the blocks it stores the
//! [`Bookmark`](crate::Bookmark) of that record. A snapshot is a copy of such a *flushed state*,
//! and lets the log before it be trimmed.
//!
//! # Back through recovery
//!
//! Recovery starts from the local RocksDB directory, from a snapshot, or from nothing
//! (`store/src/recovery/follower.rs`). The [`Player`](crate::Player) first reads the bookmark's
//! slot again, to prove that this base belongs to this log. It then reads the later records and
//! checks their chain. Each record is applied whole, and each patched block is checked against its
//! checksum. A transaction whose last record is missing is left with its journal or its unfinished
//! WAL, which SQLite discards.
//!
//! At the head of the log the new primary appends a *handoff* record with [`Recorder::take_over`].
//! That fills the slot which the old primary would use next, and so fences it. If the slot is
//! already taken, the old primary has committed more, and the new one reads on before it tries
//! again. Every commit that was acknowledged is thus before the handoff, and has been replayed.

mod appending;
mod gate;
mod queue;
mod state;
mod waiting;
mod writer;

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pagewake_proto::Handoff;
use pagewake_proto::record::Body;
use parking_lot::Mutex;

pub use self::gate::Gate;
pub use self::queue::Mark;
use self::queue::Queue;
pub use self::state::{Observer, Recorder, RecorderOptions};
pub use self::waiting::WaitLimit;
use self::writer::Writer;
use crate::backend::Backend;
use crate::chain::Bookmark;
use crate::error::{LogError, Result};
use crate::ids::{StoreId, WriterId};
use crate::scheduler::Condvar;

impl Recorder {
    /// Appends a handoff right after `head`. Returns `None` if another writer got there first.
    pub fn take_over(
        backend: Arc<dyn Backend>,
        mut head: Bookmark,
        handoff: Handoff,
        options: RecorderOptions,
    ) -> Result<Option<Arc<Self>>> {
        let random = || options.environment.random();
        if head.is_start() {
            head.store = StoreId(u128::from(random()) << 64 | u128::from(random()));
        }
        let new_keyring = backend.keyring().filter(|_| head.is_start());
        if let Some(keyring) = new_keyring {
            keyring.propose(head.store)?;
        }
        let recorder = Arc::new(Self {
            writer: Writer {
                backend: backend.clone(),
                id: WriterId(random()),
            },
            environment: options.environment,
            unacknowledged_limit: options.unacknowledged_bytes,
            timeout: options.timeout,
            queue: Mutex::new(Queue {
                last_position: head.chain.position,
                last_time_micros: head.chain.time_micros,
                durable: head,
                ..Queue::default()
            }),
            progress: Condvar::new(),
            stopped: AtomicBool::new(false),
            acknowledged: head.chain.position.get().into(),
            overdue: AtomicU64::new(0),
            observer: OnceLock::new(),
        });
        let position = recorder.push(Body::Handoff(handoff))?;
        match recorder.wait_until_logged(position, WaitLimit::Background) {
            Ok(()) => {
                if let Some(keyring) = new_keyring {
                    keyring.accept_proposal(head.store);
                }
                Ok(Some(recorder))
            }
            Err(LogError::Fenced) => Ok(None),
            Err(error) => {
                recorder.shut_down(Duration::ZERO);
                Err(error)
            }
        }
    }
}
