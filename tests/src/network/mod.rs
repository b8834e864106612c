//! The servers that hold network logs, and ways to break them. All listen on 127.0.0.1 alone.

mod certificates;
mod daemon;
mod minio;
mod monitor;
mod nats;
mod nats_client;
mod ports;
mod proxy;
mod relay;
mod seaweed;

pub use certificates::Certificates;

pub use daemon::{cache, eventually, installed, signal};
pub use minio::Minio;
pub use monitor::{ask_monitor, replica_state};
pub use nats::Nats;
pub use nats_client::NatsClient;
pub use ports::unused_port;
pub use proxy::Proxy;
pub use relay::{Relayed, relay};
pub use seaweed::Seaweed;
