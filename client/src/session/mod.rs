//! One connection's side of the protocol: its wire, and the state of each of its databases.

mod calls;
mod reading;
mod slot;
mod state;
mod writing;

pub use self::calls::{Answer, Reading};
pub(crate) use self::slot::Turn;
pub use self::state::Session;
