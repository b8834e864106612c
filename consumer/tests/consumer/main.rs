//! Consumers and stream sources against NATS, and against librdkafka's mock of Kafka.

mod bad_input;
mod delivery;
mod faults;
mod jobs;
mod kafka;
mod pool;
mod recognition;
mod support;
