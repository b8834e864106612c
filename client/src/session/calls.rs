//! What a session asks of the store as a whole, outside SQLite's file protocol.

use std::time::Duration;

use pagewake_vfs::Block;

use super::reading::in_doubt;
use super::state::Session;
use crate::failure::{Failure, FailureKind, Result};
use crate::protocol::{self, Call, Reply, Request, State};
use crate::wire::Pipelined;

/// The value of a PRAGMA or a SQL function.
pub enum Answer {
    Integer(u64),
    Real(f64),
    Text(String),
}

impl Answer {
    /// Each is known to SQL with `pagewake_` in front.
    pub const NAMES: [&str; 7] = [
        "position", "wait", "role", "health", "lag", "status", "snapshot",
    ];

    pub fn into_text(self) -> String {
        match self {
            Self::Integer(number) => number.to_string(),
            Self::Real(number) => number.to_string(),
            Self::Text(text) => text,
        }
    }
}

/// One version of a database.
pub struct Reading(Session, usize);

impl Reading {
    pub fn size(&self) -> u64 {
        self.0.slots[self.1].size
    }

    pub fn block(&mut self, block: u64) -> Result<Block> {
        self.0.block(self.1, block).cloned()
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.0.close(self.1);
    }
}

impl Session {
    /// Asks whichever process owns the store.
    pub fn call(&mut self, call: Call) -> Result<Reply> {
        self.link.check_open()?;
        self.prefer_owner();
        self.persist(|session| session.call_this_owner(call.clone()))
    }

    /// As [`Self::call`], for what would mean nothing to a later owner.
    pub fn call_this_owner(&mut self, call: Call) -> Result<Reply> {
        let is_long = matches!(call, Call::Snapshot | Call::Reach { .. } | Call::Remove(_));
        self.send(&Request::Call(call), &[])?;
        self.receive(is_long)
    }

    pub fn state(&mut self) -> Result<State> {
        match self.call(Call::State)? {
            Reply::State(state) => Ok(state),
            _ => Err(Failure::unexpected()),
        }
    }

    pub fn position(&mut self, call: Call) -> Result<u64> {
        match self.call(call)? {
            Reply::Position(position) => Ok(position),
            _ => Err(Failure::unexpected()),
        }
    }

    pub fn json(&mut self, call: Call) -> Result<serde_json::Value> {
        match self.call(call)? {
            Reply::Json(value) => Ok(value),
            _ => Err(Failure::unexpected()),
        }
    }

    /// Something to wait for that covers every commit so far.
    pub fn barrier(&mut self) -> Result<Pipelined> {
        let position = self.position(Call::Barrier)?;
        let barrier = self.at(position)?;
        match self.link.take_doubts(barrier.owner) {
            true => Err(in_doubt()),
            false => Ok(barrier),
        }
    }

    /// Something to wait for, at a position that the present owner has given.
    pub fn at(&self, position: u64) -> Result<Pipelined> {
        let wire = self.wire.as_ref().ok_or_else(|| self.gone())?;
        Ok(wire.pipelined(position))
    }

    /// Blocks until the log holds `commit`.
    pub fn wait(&mut self, commit: &Pipelined) -> Result<()> {
        if commit.is_acknowledged() {
            return Ok(());
        }
        let waited = self.persist(|session| match session.owner() == Some(commit.owner) {
            true => session.call_this_owner(Call::Await(commit.position)),
            false => Err(in_doubt()),
        });
        match waited {
            Ok(_) => commit.board.acknowledge(commit.position),
            // An owner that closes says how far it has come.
            Err(_) if commit.is_acknowledged() => {}
            Err(failure) if self.owner() == Some(commit.owner) => return Err(failure),
            Err(_) => return Err(in_doubt()),
        }
        Ok(())
    }

    pub fn read_database(mut self, name: &str) -> Result<Reading> {
        let index = self.open(name)?;
        let mut reading = Reading(self, index);
        reading.0.begin(index, None).map(|()| reading)
    }

    /// Fills an empty database with the pieces that `next` gives, up to an empty one.
    pub fn load<E: From<Failure>>(
        mut self,
        name: &str,
        mut next: impl FnMut() -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        let index = self.open(name)?;
        let turn = protocol::Turn {
            is_in_wal_mode: false,
            may_read_ahead: false,
            waited: Duration::ZERO,
            patience: Duration::from_secs(1),
        };
        let mut load = || {
            self.begin(index, Some(turn))?;
            if self.slots[index].size > 0 {
                return Err(E::from(FailureKind::Config.saying(format_args!(
                    "the store already has a database {name:?}, which is never overwritten"
                ))));
            }
            self.reserve(index, turn)?;
            while let piece = next()?
                && !piece.is_empty()
            {
                self.write(index, &piece, self.slots[index].current_size())?;
            }
            Ok(self.commit(&[index])?)
        };
        let loaded = load();
        self.close(index);
        loaded
    }

    /// Answers `PRAGMA pagewake_NAME` or the function of that name.
    pub(crate) fn answer(&mut self, name: &str, arguments: &[&str]) -> Result<Answer> {
        let refuse = |why: String| Err(FailureKind::Config.saying(why));
        Ok(match (name, arguments) {
            ("position", []) => Answer::Integer(self.state()?.position),
            ("role", []) => Answer::Text(self.state()?.role),
            ("lag", []) => Answer::Real(self.state()?.lag.as_secs_f64()),
            ("health", []) => {
                let fault = self.state().map_or_else(Some, |state| state.fault);
                Answer::Text(fault.map_or("ok".into(), |fault| fault.message))
            }
            ("status", []) => Answer::Text(self.json(Call::Report)?.to_string()),
            ("snapshot", []) => Answer::Integer(self.position(Call::Snapshot)?),
            // It is no function, since a query could begin a transaction and so forget the failure.
            ("confirm", []) => {
                self.unreported
                    .take()
                    .map_or_else(|| self.confirm_all(), Err)?;
                Answer::Text("ok".into())
            }
            ("group_commit", [] | [_]) => {
                match arguments
                    .first()
                    .map(|value| value.to_lowercase())
                    .as_deref()
                {
                    Some("1" | "true" | "yes" | "on") => self.groups_commits = true,
                    Some("0" | "false" | "no" | "off") => self.groups_commits = false,
                    Some(_) => return refuse("pagewake_group_commit is ON or OFF".into()),
                    None => {}
                }
                Answer::Integer(self.groups_commits.into())
            }
            ("wait", _) => match self.parse_wait(arguments) {
                Some(reach) => Answer::Integer(self.position(reach)?),
                None => {
                    let needs = "a position, and as a function also a timeout in milliseconds";
                    return refuse(format!("pagewake_wait takes {needs}"));
                }
            },
            _ if name == "confirm" || Answer::NAMES.contains(&name) => {
                return refuse(format!("pagewake_{name} takes no value"));
            }
            _ => {
                let all = Answer::NAMES.join(", pagewake_");
                return refuse(format!(
                    "there is no PRAGMA pagewake_{name}: there are pagewake_{all}, \
                     pagewake_confirm, pagewake_group_commit"
                ));
            }
        })
    }

    fn parse_wait(&self, arguments: &[&str]) -> Option<Call> {
        let timeout = match arguments {
            [_] => self.link.settings.commit_timeout(),
            [_, millis] => Duration::from_millis(millis.parse().ok()?),
            _ => return None,
        };
        let position = arguments[0].parse().ok()?;
        Some(Call::Reach { position, timeout })
    }
}
