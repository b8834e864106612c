//! The files that a client's SQLite sees.

mod database;
mod journal;
mod opening;
mod pause;
mod route;
mod router;
mod wal;

pub use self::opening::{NOT_SETTINGS, Stores};
pub use self::pause::take_pause;
pub use self::route::Handle;
pub use self::router::Router;
