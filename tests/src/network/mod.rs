//! The servers that hold network logs, and ways to break them. All listen on 127.0.0.1 alone.

mod certificates;
mod daemon;
mod nats;
mod proxy;
mod seaweed;

pub use certificates::Certificates;
pub use daemon::{eventually, signal, unused_port};
pub use nats::{Nats, NatsClient};
pub use proxy::Proxy;
pub use seaweed::Seaweed;
