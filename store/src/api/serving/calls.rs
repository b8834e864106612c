//! Answers what a session asks of the store as a whole.

use std::time::Duration;

use pagewake_client::Failure;
use pagewake_client::protocol::{Call, Reply, State};
use pagewake_recoverylog::Position;
use pagewake_vfs::{Receipt, Ticket};

use super::node::Node;
use super::registry::wait_until;
use super::state::{Result, Session, standby};
use crate::api::commit::LocalHold;
use crate::api::local::{Local, in_use};
use crate::api::status::as_json;
use crate::error::Error;

impl Session {
    pub fn call(&mut self, node: &Node, call: Call) -> Result<Reply> {
        Ok(match (call, node) {
            (Call::State, _) => Reply::State(state(node)),
            (Call::Status, _) => json(&node.status()?)?,
            (Call::Report, _) => Reply::Json(as_json(&node.status()?)),
            (Call::Reach { position, timeout }, _) => {
                let reached = self.reach(Position::new(position), timeout)?;
                self.registry.announce(position);
                Reply::Position(reached.get())
            }
            (call, Node::Primary(local)) => self.call_primary(local, call)?,
            (_, Node::Following(_)) => {
                self.check_may_write()?;
                return Err(standby());
            }
        })
    }

    /// Returns the position that new transactions see by then.
    fn reach(&self, position: Position, timeout: Duration) -> Result<Position> {
        let reached = || match self.registry.node() {
            Some((node, false)) if !self.client.board.is_closed() => {
                Some(node.tip().chain.position)
            }
            _ => None,
        };
        // The node may be promoted or closed meanwhile.
        wait_until(timeout, || {
            reached().is_none_or(|reached| reached >= position)
        });
        match reached() {
            Some(reached) if reached >= position => Ok(reached),
            Some(reached) => Err(Error::unavailable(format_args!(
                "this node is at position {reached}, and did not reach {position} in {timeout:?}"
            ))
            .into()),
            None => Err(pagewake_client::FailureKind::Gone.saying("the store is closing")),
        }
    }

    fn call_primary(&mut self, local: &Local, call: Call) -> Result<Reply> {
        let primary = &local.open.primary;
        if matches!(call, Call::Snapshot | Call::Remove(_) | Call::Hold) {
            self.check_may_write()?;
        }
        match call {
            Call::Counters => return json(&local.counters()),
            Call::Snapshot => return Ok(Reply::Position(local.snapshot()?.get())),
            Call::Barrier => return Ok(Reply::Position(local.seal()?.get())),
            Call::Remove(name) if self.registry.is_in_use(&name) => Err(in_use(&name))?,
            Call::Remove(name) => local.remove_database(&name)?,
            Call::Confirm(position) => primary.wait_to_read(sealed(local, position)?)?,
            Call::Await(position) => primary.wait_for_commit(Receipt {
                ticket: sealed(local, position)?,
                decided_earlier: false,
            })?,
            Call::Hold if self.hold.is_none() => self.hold = Some(LocalHold::new(primary)?),
            Call::Held(position) => {
                let hold = self.hold.as_mut().ok_or_else(Failure::unexpected)?;
                return Ok(Reply::Position(
                    hold.cover(position.map(Position::new))?.get(),
                ));
            }
            Call::Settle(verdict) => {
                let hold = self.hold.take().ok_or_else(Failure::unexpected)?;
                hold.settle(verdict);
            }
            _ => return Err(Failure::unexpected()),
        }
        Ok(Reply::Done)
    }
}

fn sealed(local: &Local, position: u64) -> Result<Ticket> {
    match position <= local.open.primary.recorder.last_position().get() {
        true => Ok(Ticket(position)),
        false => Err(Failure::unexpected()),
    }
}

fn state(node: &Node) -> State {
    let (lag, health) = match node {
        Node::Primary(local) => (Duration::ZERO, local.check()),
        Node::Following(follower) => (follower.lag(), follower.check()),
    };
    State {
        role: node.role().to_string(),
        position: node.tip().chain.position.get(),
        lag,
        fault: health.err().map(Failure::from),
    }
}

fn json(value: &impl serde::Serialize) -> Result<Reply> {
    let json = serde_json::to_value(value).map_err(Error::unavailable)?;
    Ok(Reply::Json(json))
}
