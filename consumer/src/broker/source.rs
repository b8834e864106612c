//! A stream, as its URL names it.

#![allow(missing_docs, reason = "only `internals` exports these")]

use std::sync::Arc;

use pagewake_recoverylog::{Location, runtime};

use super::interface::Broker;
use super::jetstream::broker::JetStream;
use super::jetstream::stream::nanos_of;
use super::jetstream::subjects::Partitions;
#[cfg(feature = "kafka")]
use super::kafka::{broker::Kafka, url::KafkaUrl};
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Source {
    kind: Kind,
    /// When a stream was made that is to be read even if it is not the one that was read before.
    accepted: Option<u64>,
}

#[derive(Clone)]
enum Kind {
    /// With the URL as it was given.
    JetStream(Box<Location>, String, Partitions),
    #[cfg(feature = "kafka")]
    Kafka(KafkaUrl),
}

impl Source {
    /// It does not connect. `partitions` are a JetStream stream's count and filter.
    pub fn parse(url: &str, partitions: Option<(u32, String)>) -> Result<Self> {
        let url = url.trim();
        let kind = match url.split_once("://") {
            Some(("nats", _)) => {
                let location = Location::parse(url).map_err(|error| {
                    let text = error.to_string();
                    Error::config(text.replace("the log's name", "the stream's name"))
                })?;
                Kind::JetStream(location.into(), url.into(), Partitions::new(partitions)?)
            }
            Some(("kafka", _)) if partitions.is_some() => {
                return Err(Error::config(
                    "a Kafka topic has its own partitions, and no subjects",
                ));
            }
            #[cfg(feature = "kafka")]
            Some(("kafka", rest)) => Kind::Kafka(KafkaUrl::parse(rest)?),
            #[cfg(not(feature = "kafka"))]
            Some(("kafka", _)) => {
                return Err(Error::config(
                    "kafka:// is not compiled in: enable the cargo feature `kafka`",
                ));
            }
            _ => {
                return Err(Error::config(
                    "a stream is named by a URL: nats://HOST:PORT/STREAM or kafka://HOST:PORT/TOPIC",
                ));
            }
        };
        Ok(Self {
            kind,
            accepted: None,
        })
    }

    /// Takes the setting `accept_stream`.
    pub fn accept(mut self, created: Option<String>) -> Result<Self> {
        if let Some(created) = created {
            if !matches!(self.kind, Kind::JetStream(..)) {
                return Err(Error::config("accept_stream is only for JetStream"));
            }
            self.accepted = Some(nanos_of(&created).ok_or_else(|| {
                Error::config("accept_stream takes the stream's time of creation, such as 2026-01-31T08:00:00.123456789Z")
            })?);
        }
        Ok(self)
    }

    /// The URL of the log `name` on the same servers, if they can hold one.
    pub(crate) fn log_beside(&self, name: &str) -> Option<String> {
        match &self.kind {
            Kind::JetStream(_, url, _) => {
                let (place, options) = url.split_at(url.find('?').unwrap_or(url.len()));
                let (servers, _) = place.trim_end_matches('/').rsplit_once('/')?;
                Some(format!("{servers}/{name}{options}"))
            }
            #[cfg(feature = "kafka")]
            Kind::Kafka(_) => None,
        }
    }

    pub(crate) fn connect(&self) -> Result<Arc<dyn Broker>> {
        runtime::start()?;
        match &self.kind {
            Kind::JetStream(location, _, partitions) => {
                let opening =
                    JetStream::open((**location).clone(), partitions.clone(), self.accepted);
                Ok(runtime::block_on(opening)?)
            }
            #[cfg(feature = "kafka")]
            Kind::Kafka(url) => Ok(Kafka::open(url.clone())?),
        }
    }
}
