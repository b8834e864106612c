//! A database file: turns SQLite's locks into the beginnings and ends of transactions.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pagewake_vfs::format::CHANGE_COUNTERS;
use pagewake_vfs::{
    BLOCK_BYTES, Block, Control, File, Intent, Lock, Region, Result, ShmLock, VfsError,
    WAL_READ_SLOTS, WAL_WRITE_SLOT, may_copy_out, names,
};

use super::pause;
use super::route::Handle;
use super::wal::WalIndex;
use crate::failure::FailureKind;
use crate::process::lock;
use crate::protocol;
use crate::session::{Answer, Session, Turn};

const PRAGMA_PREFIX: &str = "pagewake_";
/// How long a writer waits for its turn before SQLite's busy handler is asked.
const FIRST_WAIT: Duration = Duration::from_millis(10);
/// After this long without another attempt, a writer has given up its place in the queue.
const PLACE_KEPT: Duration = Duration::from_millis(250);

pub struct DatabaseFile {
    pub handle: Handle,
    state: State,
}

#[derive(Default)]
struct State {
    slot: usize,
    is_writable: bool,
    level: Lock,
    intent: Intent,
    may_copy_out: bool,
    /// When the turn was first and last refused.
    refused: Option<(Instant, Instant)>,
    wal: WalIndex,
    is_reading_wal: bool,
    is_writing_wal: bool,
    /// SQLite is about to find its index invalid, and to take its read lock again.
    is_rebuilding: bool,
}

impl DatabaseFile {
    /// Reaches the owner, so that a failure to open the store is reported by the open.
    pub fn open(
        session: Arc<Mutex<Session>>,
        name: &str,
        is_writable: bool,
        may_create: bool,
    ) -> Result<Self> {
        let slot = lock(&session).open(name)?;
        let state = State {
            slot,
            is_writable,
            ..State::default()
        };
        let handle = Handle { session, slot };
        let file = Self { handle, state };
        let size = file.handle.lock().look(slot)?;
        match size == 0 && !may_create && name != names::MAIN {
            true => Err(names::missing(name)),
            false => Ok(file),
        }
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut State, &mut Session) -> T) -> T {
        work(&mut self.state, &mut self.handle.lock())
    }
}

impl State {
    fn has_wal(&self, session: &Session) -> bool {
        session.slots[self.slot].wal.is_some()
    }

    fn turn(&self, session: &Session, patience: Duration) -> protocol::Turn {
        protocol::Turn {
            is_in_wal_mode: self.has_wal(session),
            may_read_ahead: session.groups_commits && !self.may_copy_out,
            waited: (self.refused).map_or(Duration::ZERO, |(first, _)| first.elapsed()),
            patience,
        }
    }

    /// If the transaction is going to write, it asks for its turn now. It would otherwise begin on
    /// what the log holds, and be out of date whenever another commit is on its way there.
    fn begin(&mut self, session: &mut Session) -> Result<()> {
        if session.slots[self.slot].is_in_transaction {
            return Ok(());
        }
        let (skipped, intent) = (pause::skipped(), std::mem::take(&mut self.intent));
        self.refused = self.refused.filter(|(_, last)| last.elapsed() < PLACE_KEPT);
        self.may_copy_out = may_copy_out();
        let patience = match (self.refused, skipped, intent) {
            (Some(_), Some(pause), _) => Some(pause),
            (Some(_), None, Intent::WriteAny) | (_, _, Intent::WriteThis) => Some(FIRST_WAIT),
            _ => None,
        };
        let patience = patience.filter(|_| self.is_writable);
        let turn = patience.map(|patience| self.turn(session, patience));
        Ok(session.begin(self.slot, turn)?)
    }

    fn reserve(&mut self, session: &mut Session) -> Result<()> {
        if !self.is_writable {
            return Err(VfsError::ReadOnly);
        }
        let reserved = session.reserve(self.slot, self.turn(session, Duration::ZERO));
        self.refused = match &reserved {
            Err(failure) if failure.kind == FailureKind::Locked => {
                pause::note_refusal();
                let now = Instant::now();
                Some((self.refused.map_or(now, |(first, _)| first), now))
            }
            _ => None,
        };
        Ok(reserved.inspect(|()| pause::note_grant())?)
    }

    /// SQLite reads only the first page before it asks to write, so the guess was wrong.
    fn before_read(&mut self, session: &mut Session, offset: u64) -> Result<()> {
        // As it leaves WAL mode, SQLite reads under a lock from before.
        self.begin(session)?;
        if offset >= CHANGE_COUNTERS.end && session.slots[self.slot].turn == Turn::Offered {
            session.release(self.slot, false)?;
        }
        Ok(())
    }

    fn before_write(&mut self, session: &mut Session) -> Result<()> {
        self.begin(session)?;
        session.notice_fork();
        match session.slots[self.slot].is_cut_off {
            true => Err(session.gone().into()),
            false => self.reserve(session),
        }
    }

    fn commit(&mut self, session: &mut Session) -> Result<()> {
        if self.has_wal(session) && std::mem::take(&mut session.slots[self.slot].is_prepared) {
            let taken = self.wal.take_commit(session, self.slot);
            taken.inspect_err(|_| session.abandon(self.slot))?;
        }
        if let Some(failure) = session.unreported.take() {
            session.abandon(self.slot);
            return Err(failure.into());
        }
        Ok(match session.slots[self.slot].changes.size {
            Some(_) => session.commit(&[self.slot]),
            None => session.release(self.slot, false),
        }?)
    }

    fn begin_reading_wal(&mut self, session: &mut Session) -> Result<()> {
        if !std::mem::take(&mut self.is_rebuilding) {
            self.begin(session)?;
            if std::mem::take(&mut session.slots[self.slot].is_stale) {
                self.wal.start_over(session, self.slot);
                self.is_rebuilding = true;
            }
        }
        self.is_reading_wal = true;
        Ok(())
    }

    fn lock_wal(&mut self, session: &mut Session, first: usize, lock: ShmLock) -> Result<()> {
        let is_read_lock = WAL_READ_SLOTS.contains(&first);
        match lock {
            // Checkpoints and recoveries take the write lock too, but no read lock.
            ShmLock::Exclusive if first == WAL_WRITE_SLOT && self.is_reading_wal => {
                self.reserve(session)?;
                self.is_writing_wal = true;
            }
            ShmLock::Unlock if first == WAL_WRITE_SLOT && self.is_writing_wal => {
                self.is_writing_wal = false;
                // The write lock goes before the commit point comes.
                if !session.slots[self.slot].is_prepared {
                    session.release_quietly(self.slot);
                }
            }
            // A writer changes its read lock as it starts the WAL over.
            _ if self.is_writing_wal || !is_read_lock => {}
            ShmLock::Shared => self.begin_reading_wal(session)?,
            ShmLock::Unlock if std::mem::take(&mut self.is_reading_wal) && !self.is_rebuilding => {
                session.end(self.slot);
            }
            _ => {}
        }
        Ok(())
    }

    fn lock(&mut self, session: &mut Session, level: Lock) -> Result<()> {
        match level {
            _ if level <= self.level => return Ok(()),
            Lock::None | Lock::Shared => self.begin(session)?,
            // SQLite is closing the WAL, which is nobody else's concern.
            _ if self.has_wal(session) && !self.is_reading_wal => {}
            Lock::Reserved => self.reserve(session)?,
            Lock::Pending | Lock::Exclusive => {
                if self.level < Lock::Reserved {
                    self.reserve(session)?;
                }
                session.exclude(self.slot)?;
            }
        }
        self.level = level;
        Ok(())
    }
}

impl File for DatabaseFile {
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.with(|state, session| {
            // SQLite's first look at the header is only a guess, which it repeats under a lock.
            if state.level == Lock::None {
                return Ok(session.peek(state.slot, buffer, offset));
            }
            let is_counter = (offset..offset + buffer.len() as u64) == CHANGE_COUNTERS;
            state.before_read(session, offset)?;
            // With this read SQLite decides whether to keep its cache. The real change counter
            // will not do: it stands still in some modes, and comes round again after a lost commit.
            if is_counter && std::mem::take(&mut session.slots[state.slot].is_stale) {
                buffer.fill(0xfe);
                return Ok(buffer.len());
            }
            Ok(session.read(state.slot, buffer, offset)?)
        })
    }

    fn block_of(&mut self, page: Range<u64>) -> Result<Option<Block>> {
        self.with(|state, session| {
            state.before_read(session, page.start)?;
            let slot = &session.slots[state.slot];
            if slot.changes.size.is_some() || page.end > slot.size {
                return Ok(None);
            }
            let block = session.block(state.slot, page.start / BLOCK_BYTES as u64)?;
            Ok(Some(block.clone()))
        })
    }

    fn size(&mut self) -> Result<u64> {
        self.with(|state, session| {
            if state.level > Lock::None && !state.has_wal(session) {
                state.begin(session)?;
            }
            Ok(session.slots[state.slot].current_size())
        })
    }

    fn is_writable(&self) -> bool {
        self.state.is_writable
    }

    fn asks_intent(&self) -> bool {
        let (session, slot) = (self.handle.lock(), self.state.slot);
        !session.slots[slot].is_in_transaction && !session.is_current(slot)
    }

    fn note_intent(&mut self, intent: Intent) {
        self.state.intent = intent;
    }

    fn lock(&mut self, level: Lock) -> Result<()> {
        self.with(|state, session| state.lock(session, level))
    }

    fn unlock(&mut self, level: Lock) {
        self.with(|state, session| {
            if level == Lock::None || state.has_wal(session) && !state.is_reading_wal {
                session.end(state.slot);
            } else if state.level > level {
                session.release_quietly(state.slot);
            }
            state.level = state.level.min(level);
        });
    }

    fn write(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        self.with(|state, session| {
            // This is a checkpoint, and the database has its pages already.
            if state.has_wal(session) {
                return Ok(());
            }
            state.before_write(session)?;
            Ok(session.write(state.slot, bytes, offset)?)
        })
    }

    fn truncate(&mut self, size: u64) -> Result<()> {
        self.with(|state, session| {
            // After a super-journal's commit the turn is gone. The next commit cuts the file.
            if !state.has_wal(session) && session.slots[state.slot].turn == Turn::Held {
                session.truncate(state.slot, size);
            }
        });
        Ok(())
    }

    fn control(&mut self, control: Control<'_>) -> Result<()> {
        let prepared_for = match control {
            Control::Prepared(super_journal) => Handle::of(super_journal),
            _ => None,
        };
        let is_same_store = prepared_for.is_some_and(|main| main.shares_session(&self.handle));
        self.with(|state, session| match control {
            // SQLite drops its journal after a batch, and could not roll back if the next database
            // failed.
            Control::BeginBatch if session.is_attached() => Err(VfsError::NoBatch),
            Control::Connection(_) | Control::BeginBatch | Control::CommitBatch => Ok(()),
            // SQLite writes the same pages again, with a journal.
            Control::RollbackBatch => Ok(()),
            Control::Prepared(_) if !is_same_store => Err(VfsError::NotAtomic),
            Control::Prepared(_) => {
                session.slots[state.slot].is_prepared = true;
                Ok(())
            }
            Control::Committed => state.commit(session),
        })
    }

    fn store(&self) -> usize {
        Arc::as_ptr(&self.handle.session).addr()
    }

    fn pragma(&mut self, name: &str, argument: Option<&str>) -> Option<Result<String>> {
        let (name, mut session) = (name.to_ascii_lowercase(), self.handle.lock());
        // In that mode SQLite would no longer say when a transaction begins or ends.
        if name == "locking_mode"
            && argument.is_some_and(|mode| mode.eq_ignore_ascii_case("exclusive"))
        {
            return Some(Ok("normal".into()));
        }
        let name = name.strip_prefix(PRAGMA_PREFIX)?;
        let answer = session.answer(name, argument.as_slice());
        Some(answer.map(Answer::into_text).map_err(VfsError::from))
    }

    fn shm_map(&mut self, index: usize, bytes: usize, extend: bool) -> Result<Option<Region>> {
        Ok(self.state.wal.map(index, bytes, extend))
    }

    fn shm_lock(&mut self, slots: Range<usize>, lock: ShmLock) -> Result<()> {
        self.with(|state, session| state.lock_wal(session, slots.start, lock))
    }

    fn shm_unmap(&mut self) {
        self.state.wal = WalIndex::default();
    }
}

impl Drop for DatabaseFile {
    fn drop(&mut self) {
        self.with(|state, session| session.close(state.slot));
    }
}
