//! `kafka://[USER:PASSWORD@]HOST:PORT[,HOST:PORT…]/TOPIC[?PROPERTY=VALUE&…]`.
//!
//! Any piece of a mistyped URL may be a piece of a password, so no error repeats a value.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use rdkafka::ClientConfig;
use rdkafka::config::FromClientConfig;
use rdkafka::error::KafkaError;

use super::client::{Client, LastError};
use crate::error::{Error, Result};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TOPIC_BYTES: usize = 249;

/// Delivery depends on these, so a URL cannot change them.
const CONSUMER: &[(&str, &str)] = &[
    ("isolation.level", "read_committed"),
    ("auto.offset.reset", "error"),
    ("enable.auto.commit", "false"),
    ("enable.partition.eof", "true"),
    ("allow.auto.create.topics", "false"),
];
const PRODUCER: &[(&str, &str)] = &[("enable.idempotence", "true"), ("acks", "all")];

const CONSUMER_DEFAULTS: &[(&str, &str)] = &[
    // librdkafka insists on a group, though none is joined.
    ("group.id", "pagewake"),
    ("check.crcs", "true"),
    ("fetch.wait.max.ms", "100"),
    ("fetch.queue.backoff.ms", "10"),
    ("queued.max.messages.kbytes", "4096"),
];
const PRODUCER_DEFAULTS: &[(&str, &str)] = &[
    // As Java's clients choose a key's partition.
    ("partitioner", "murmur2_random"),
    ("linger.ms", "1"),
    ("message.timeout.ms", "30000"),
];

#[derive(Clone)]
pub struct KafkaUrl {
    servers: String,
    pub topic: String,
    properties: Vec<(String, String)>,
}

pub fn is_topic(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || ['.', '_', '-'].contains(&c);
    (1..=MAX_TOPIC_BYTES).contains(&name.len())
        && name.chars().all(is_allowed)
        && ![".", ".."].contains(&name)
}

impl KafkaUrl {
    /// Parses what follows `kafka://`.
    pub fn parse(text: &str) -> Result<Self> {
        let (login, rest) = text.rsplit_once('@').unwrap_or(("", text));
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, topic) = place.split_once('/').unwrap_or((place, ""));
        if login.contains(['/', '?']) {
            return Err(bad(
                "write / and ? in a password as %2F and %3F, and @ elsewhere as %40",
            ));
        }
        if servers.is_empty() || !is_topic(topic) {
            return Err(bad("write it as kafka://HOST:PORT/TOPIC"));
        }
        let mut properties = Vec::new();
        let mut set = |name: &str, value: &str| {
            let value = percent_decode_str(value).decode_utf8();
            let value = value.map_err(|_| bad("write a literal % as %25"))?;
            properties.push((name.to_owned(), value.into_owned()));
            Ok::<_, Error>(())
        };
        if !login.is_empty() {
            let login = login.split_once(':');
            let (user, password) = login.ok_or_else(|| bad("a login is USER:PASSWORD"))?;
            set("sasl.username", user)?;
            set("sasl.password", password)?;
            set("security.protocol", "SASL_SSL")?;
            set("sasl.mechanism", "PLAIN")?;
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let pair = pair.split_once('=');
            let (name, value) = pair.ok_or_else(|| bad("each option is PROPERTY=VALUE"))?;
            if CONSUMER.iter().chain(PRODUCER).any(|(own, _)| *own == name) {
                return Err(bad(format!("Pagewake sets {name} itself")));
            }
            // librdkafka has two names for it, and applies properties in no particular order.
            set(&name.replace("sasl.mechanisms", "sasl.mechanism"), value)?;
        }
        let url = Self {
            servers: servers.into(),
            topic: topic.into(),
            properties,
        };
        let checked = url.config(&[], &[]).create_native_config();
        checked.map_err(refusal)?;
        Ok(url)
    }

    pub fn consumer(&self) -> Result<Client> {
        let config = self.config(CONSUMER_DEFAULTS, CONSUMER);
        config
            .create_with_context(LastError::default())
            .map_err(refusal)
    }

    pub fn producer<T: FromClientConfig>(&self) -> Result<T> {
        let config = self.config(PRODUCER_DEFAULTS, PRODUCER);
        config.create().map_err(refusal)
    }

    pub fn max_message_bytes(&self) -> usize {
        let config = self.config(&[], &[]);
        let chosen = config.get("message.max.bytes");
        chosen
            .and_then(|text| text.parse().ok())
            .unwrap_or(1_000_000)
    }

    fn config(&self, defaults: &[(&str, &str)], fixed: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.servers);
        config.set("client.id", "pagewake");
        let chosen = self.properties.iter();
        let chosen = chosen.map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in (defaults.iter().copied().chain(chosen)).chain(fixed.iter().copied()) {
            config.set(name, value);
        }
        config
    }

    pub fn unavailable(&self, cause: impl std::fmt::Display) -> Error {
        Error::unavailable(format!("Kafka at {}: {cause}", self.servers))
    }

    pub fn refused(&self, cause: impl std::fmt::Display) -> Error {
        Error::config(format!("Kafka at {}: {cause}", self.servers))
    }
}

fn bad(remedy: impl std::fmt::Display) -> Error {
    Error::config(format!("bad URL: {remedy}"))
}

fn refusal(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, _, name, _) => bad(format!(
            "librdkafka has no property {name}, or does not take its value"
        )),
        error => Error::config(format!("cannot start Kafka's client: {error}")),
    }
}
