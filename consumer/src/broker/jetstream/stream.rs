//! The JetStream calls that are about the source's stream.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_nats::Request;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use chrono::DateTime;
use pagewake_recoverylog::{NatsConnection, NatsLink};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use crate::checkpoint::Stamp;
use crate::error::{Error, Result};
use crate::message::Message;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

const NO_MESSAGE: u32 = 10037;
const NO_STREAM: u32 = 10059;

#[derive(Deserialize, PartialEq)]
pub struct Info {
    pub created: String,
    pub config: Config,
    pub state: State,
    #[serde(default)]
    pub cluster: Cluster,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Config {
    pub retention: String,
    pub subjects: Vec<String>,
    pub subject_transform: Value,
    pub sources: Value,
    num_replicas: u32,
}

#[derive(Deserialize, PartialEq)]
pub struct State {
    pub first_seq: u64,
    pub last_seq: u64,
    messages: u64,
    first_ts: String,
    last_ts: String,
}

impl State {
    /// The oldest message. A stream that has been emptied still knows its last.
    pub fn first(&self) -> Option<Stamp> {
        if self.messages == 0 {
            return self.last();
        }
        nanos_of(&self.first_ts).map(|nanos| Stamp {
            offset: self.first_seq,
            nanos,
        })
    }

    pub fn last(&self) -> Option<Stamp> {
        nanos_of(&self.last_ts).map(|nanos| Stamp {
            offset: self.last_seq,
            nanos,
        })
    }
}

/// `None` also for the zero time, which the server gives when it knows none.
pub fn nanos_of(time: &str) -> Option<u64> {
    let nanos = DateTime::parse_from_rfc3339(time)
        .ok()?
        .timestamp_nanos_opt()?;
    (nanos > 0).then_some(nanos as u64)
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Cluster {
    pub leader: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ApiError {
    err_code: u32,
    pub description: String,
}

/// A message as `STREAM.MSG.GET` gives it. The server replaces what is not UTF-8 in its subject.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    subject: String,
    seq: u64,
    time: String,
    hdrs: String,
    data: String,
}

impl Stored {
    fn decode(self) -> Option<Message> {
        let block = BASE64_STANDARD.decode(self.hdrs).ok()?;
        let lines = block.split(|byte| *byte == b'\n').skip(1);
        let headers = lines.filter_map(|line| {
            let colon = line.iter().position(|byte| *byte == b':')?;
            let value = Bytes::copy_from_slice(line[colon + 1..].trim_ascii());
            Some((String::from_utf8_lossy(&line[..colon]).into_owned(), value))
        });
        Some(Message {
            partition: 0,
            offset: self.seq,
            nanos: nanos_of(&self.time)?,
            key: Some(self.subject.into()),
            value: Some(BASE64_STANDARD.decode(self.data).ok()?.into()),
            headers: headers.collect(),
        })
    }
}

/// `None` if there is no such stream.
pub type Answer = Option<Arc<Info>>;

pub struct Stream {
    pub connection: NatsConnection,
    pub name: String,
    /// The latest answer, which idle readers watch so that none has to ask.
    pub latest: watch::Sender<Answer>,
    /// When that was asked for. It is locked while the next is.
    asked: Mutex<Option<Instant>>,
}

impl Stream {
    pub fn new(connection: NatsConnection) -> Arc<Self> {
        let stream = Arc::new(Self {
            name: connection.url().name.clone(),
            connection,
            latest: watch::Sender::new(None),
            asked: Mutex::new(None),
        });
        tokio::spawn(keep_watching(Arc::downgrade(&stream)));
        stream
    }

    /// The state at some moment during this call. Callers that come together share a request.
    pub async fn info(&self) -> Result<Answer> {
        let called = Instant::now();
        let mut asked = self.asked.lock().await;
        if asked.is_none_or(|asked| asked < called) {
            let (link, now) = (self.connection.link().await?, Instant::now());
            let answer = match self.call(&link, "STREAM.INFO", Value::Null).await? {
                // While a stream has no leader, any replica answers with what it happens to hold.
                Ok(Info {
                    config, cluster, ..
                }) if config.num_replicas > 1 && cluster.leader.is_empty() => {
                    return Err(self.unavailable("it has no leader"));
                }
                Ok(info) => Some(Arc::new(info)),
                Err(error) if error.err_code == NO_STREAM => None,
                Err(error) => return Err(self.unavailable(error.description)),
            };
            *asked = Some(now);
            self.latest
                .send_if_modified(|latest| std::mem::replace(latest, answer.clone()) != answer);
        }
        Ok(self.latest.borrow().clone())
    }

    /// Asks the leader for the first message from `sequence` on that matches `filter`. Its
    /// partition is left at 0.
    pub async fn find(
        &self,
        link: &NatsLink,
        sequence: u64,
        filter: &str,
    ) -> Result<Option<Message>> {
        #[derive(Deserialize)]
        struct Got {
            message: Stored,
        }
        let wanted = json!({ "seq": sequence, "next_by_subj": filter });
        match self.call(link, "STREAM.MSG.GET", wanted).await? {
            Ok(Got { message }) => {
                let message = message.decode().map(Some);
                message.ok_or_else(|| self.unavailable("a message cannot be decoded"))
            }
            Err(error) if error.err_code == NO_MESSAGE => Ok(None),
            Err(error) => Err(self.unavailable(error.description)),
        }
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        link: &NatsLink,
        verb: &str,
        body: Value,
    ) -> Result<Result<T, ApiError>> {
        let request = match body {
            Value::Null => Request::new(),
            body => Request::new().payload(body.to_string().into()),
        };
        let subject = self.connection.api_subject(verb, &self.name);
        let answer = link.request(&subject, request, REQUEST_TIMEOUT).await?;
        decode(&answer.payload).map_err(|cause| self.unavailable(cause))
    }

    pub fn unavailable(&self, cause: impl std::fmt::Display) -> Error {
        let cause = format!("stream {}: {cause}", self.name);
        self.connection.unavailable(cause).into()
    }
}

pub fn decode<T: DeserializeOwned>(answer: &[u8]) -> serde_json::Result<Result<T, ApiError>> {
    let mut answer: Value = serde_json::from_slice(answer)?;
    match answer.get_mut("error") {
        Some(error) => serde_json::from_value(error.take()).map(Err),
        None => serde_json::from_value(answer).map(Ok),
    }
}

/// The requests also find out if the link has died.
async fn keep_watching(stream: Weak<Stream>) -> Option<()> {
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        let _ = stream.upgrade()?.info().await;
    }
}
