//! The few JetStream calls that Pagewake makes.
//!
//! They are plain requests, because `async-nats`'s JetStream layer hides what the fence turns on:
//! whether a request was sent, and which server answered it.

use std::time::Duration;

use async_nats::{HeaderMap, Request};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::connection::Connection;
use super::info::Info;
use super::link::Link;
use super::progress::REQUEST_TIMEOUT;
use crate::error::{LogError, Result};

/// Room in a message for the headers of a publish, or of the answer to a direct get.
pub const HEADER_BYTES: usize = 1024;
const REPLICAS: u32 = 3;
const MORE_THAN_ANY_STREAM_HOLDS: u64 = 1 << 59;
const UNUSED_SUBJECT: &str = "_PAGEWAKE.unused";
/// A frozen replica still draws requests, so it is given up on early.
const REPLICA_TIMEOUT: Duration = Duration::from_millis(500);

// JetStream's error codes.
const ACCOUNT_FULL: u32 = 10002;
const CLUSTER_UNAVAILABLE: u32 = 10008;
const SERVER_FULL: u32 = 10023;
const TOO_MANY_STREAMS: u32 = 10027;
const NO_MESSAGE: u32 = 10037;
const NOT_ENABLED_FOR_ACCOUNT: u32 = 10039;
const NO_ROOM_FOR_STREAM: u32 = 10047;
const INVALID_CONFIGURATION: u32 = 10052;
const MESSAGE_TOO_LARGE: u32 = 10054;
const NAME_IN_USE: u32 = 10058;
const NO_STREAM: u32 = 10059;
const SUBJECTS_OVERLAP: u32 = 10065;
/// The second is for a message that a cluster has yet to store.
const WRONG_LAST_SEQUENCE: [u32; 2] = [10071, 10164];
const NOT_CLUSTERED: u32 = 10074;
const NOT_ENABLED: u32 = 10076;
const STORE_FAILED: u32 = 10077;
const MAX_BYTES_REQUIRED: u32 = 10113;

#[derive(Clone)]
pub struct Stream {
    pub connection: Connection,
    pub name: String,
    /// The one subject, or pattern, that it holds.
    pub subject: String,
}

#[derive(Deserialize)]
struct Acknowledgement {
    stream: String,
    seq: u64,
    #[serde(default)]
    duplicate: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ApiError {
    err_code: u32,
    description: String,
}

/// How the server is to tell where a stream with one subject ends.
#[derive(Clone, Copy)]
pub enum Fence {
    /// By its counter. NATS 2.10 also counts a message that it refuses for an account's quota on a
    /// stream with one replica, and is then wrong until it restarts.
    Counter,
    /// By the last message, which must still be there.
    LastMessage,
}

/// Which message to get.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    Sequence(u64),
    LastOf(&'a str),
}

impl Wanted<'_> {
    fn request(self) -> Request {
        json_request(&match self {
            Self::Sequence(sequence) => json!({ "seq": sequence }),
            Self::LastOf(subject) => json!({ "last_by_subj": subject }),
        })
    }
}

impl Stream {
    /// One of the streams of the log with this name.
    pub fn new(connection: &Connection, log: &str, suffix: &str, subject: &str) -> Self {
        Self {
            connection: connection.clone(),
            name: format!("{log}{suffix}"),
            subject: format!("pagewake.{log}.{subject}"),
        }
    }

    /// Asks the leader. `None` if there is no such stream.
    pub async fn info(&self) -> Result<Option<Info>> {
        self.info_with(Request::new()).await
    }

    async fn info_with(&self, request: Request) -> Result<Option<Info>> {
        let subject = self.connection.api_subject("STREAM.INFO", &self.name);
        let link = self.connection.link().await?;
        let is_led = |info: &Info| info.has_leader() && info.cluster.leader_has_majority();
        match self.ask_expecting(&link, &subject, request, is_led).await? {
            Ok(info) if !info.has_leader() => Err(self.unavailable("it has no leader")),
            Ok(info) => Ok(Some(info)),
            Err(error) if error.err_code == NO_STREAM => Ok(None),
            Err(error) => Err(self.failure(error)),
        }
    }

    /// The stream's state, with all subjects that match `filter` and hold a message.
    pub async fn listing(&self, filter: &str) -> Result<Option<Info>> {
        let page = |offset| {
            let page = json!({ "subjects_filter": filter, "offset": offset });
            self.info_with(json_request(&page))
        };
        let Some(mut info) = page(0).await? else {
            return Ok(None);
        };
        self.require_majority(&info)?;
        while info.state.subjects.len() < info.total {
            // A removal moves subjects from a later page to one that has been read.
            let is_unchanged = |next: &Info| {
                (next.total, next.state.last_seq) == (info.total, info.state.last_seq)
                    && !next.state.subjects.is_empty()
            };
            let next = page(info.state.subjects.len()).await?.filter(is_unchanged);
            let next = next.ok_or_else(|| self.unavailable("it changed while it was listed"))?;
            info.state.subjects.extend(next.state.subjects);
        }
        Ok(Some(info))
    }

    /// The subjects that match `filter` and hold a message.
    pub async fn subjects(&self, filter: &str) -> Result<Vec<String>> {
        let listing = self.listing(filter).await?;
        Ok(listing.map_or_else(Vec::new, |info| info.state.subjects.into_keys().collect()))
    }

    /// Fails if `info` may come from a leader that has been replaced.
    pub fn require_majority(&self, info: &Info) -> Result<()> {
        let leader = &info.cluster.leader;
        let cut_off = || format!("its leader {leader} is cut off from the other replicas");
        match info.cluster.leader_has_majority() {
            true => Ok(()),
            false => Err(self.unavailable(cut_off())),
        }
    }

    /// Creates the stream, with `extra` settings, unless it exists.
    pub async fn ensure(&self, mut extra: Value) -> Result<Info> {
        if let Some(info) = self.info().await? {
            return Ok(info);
        }
        extra["name"] = json!(self.name);
        extra["subjects"] = json!([self.subject]);
        extra["storage"] = json!("file");
        extra["discard"] = json!("new");
        extra["allow_direct"] = json!(true);
        for replicas in [REPLICAS, 1] {
            extra["num_replicas"] = json!(replicas);
            match self.call::<Info>("CREATE", json_request(&extra)).await? {
                Ok(info) => return Ok(info),
                Err(error) if error.err_code == NOT_CLUSTERED => {}
                Err(error) if error.err_code == NAME_IN_USE => break,
                // Here it means that too few servers are up.
                Err(error) if error.err_code == SERVER_FULL => {
                    return Err(self.unavailable(error.description));
                }
                Err(error) => return Err(self.failure(error)),
            }
        }
        (self.info().await?).ok_or_else(|| self.unavailable("it is still being created"))
    }

    /// Stores a message and returns its sequence.
    pub async fn publish(&self, subject: &str, payload: Bytes) -> Result<u64> {
        let link = self.connection.link().await?;
        let request = Request::new().payload(payload);
        let answer = self.ask(&link, subject, request).await?;
        let stored: Acknowledgement = answer.map_err(|error| self.failure(error))?;
        Ok(stored.seq)
    }

    /// Stores a message only if the stream ends at sequence `last`, and says whether it did.
    pub async fn publish_after(
        &self,
        link: &Link,
        fence: Fence,
        last: u64,
        payload: Bytes,
    ) -> Result<bool> {
        let mut headers = HeaderMap::new();
        let header = match fence {
            Fence::Counter => "Nats-Expected-Last-Sequence",
            Fence::LastMessage => "Nats-Expected-Last-Subject-Sequence",
        };
        headers.insert(header, last.to_string());
        let request = Request::new().headers(headers).payload(payload);
        match self.ask::<Acknowledgement>(link, &self.subject, request).await? {
            // The server says so of a message that it has merely seen, and may never store.
            Ok(stored) if stored.duplicate => Ok(false),
            Ok(stored) if stored.stream == self.name && stored.seq == last + 1 => Ok(true),
            Ok(stored) => Err(self.refused(format!(
                "a message for sequence {} was stored at {} of stream {}, so the server does not fence writers",
                last + 1,
                stored.seq,
                stored.stream
            ))),
            Err(error) if WRONG_LAST_SEQUENCE.contains(&error.err_code) => Ok(false),
            Err(error) => Err(self.failure(error)),
        }
    }

    /// Gets a message from the leader. `None` means that the stream does not hold it.
    pub async fn get(&self, wanted: Wanted<'_>) -> Result<Option<Bytes>> {
        if let Some(found) = self.load(wanted).await? {
            return Ok(Some(found));
        }
        // The server says "no message found" of any message that it fails to read, so its index
        // has to agree.
        let is_indexed = match wanted {
            Wanted::LastOf(subject) => !self.subjects(subject).await?.is_empty(),
            Wanted::Sequence(sequence) => {
                self.info().await?.is_some_and(|Info { state, .. }| {
                    state.num_deleted == 0 && (state.first_seq..=state.last_seq).contains(&sequence)
                })
            }
        };
        if !is_indexed {
            return Ok(None);
        }
        // It may have been stored between the two requests.
        let unreadable = || self.unavailable("the server lists a message that it cannot read");
        self.load(wanted).await?.map(Some).ok_or_else(unreadable)
    }

    async fn load(&self, wanted: Wanted<'_>) -> Result<Option<Bytes>> {
        #[derive(Deserialize)]
        struct Found {
            message: Stored,
        }
        #[derive(Deserialize)]
        struct Stored {
            #[serde(default)]
            data: String,
        }
        match self.call::<Found>("MSG.GET", wanted.request()).await? {
            Ok(found) => match BASE64_STANDARD.decode(found.message.data) {
                Ok(bytes) => Ok(Some(bytes.into())),
                Err(cause) => Err(self.unavailable(format!("unreadable answer: {cause}"))),
            },
            Err(error) if [NO_MESSAGE, NO_STREAM].contains(&error.err_code) => Ok(None),
            Err(error) => Err(self.failure(error)),
        }
    }

    /// Gets a message that never changes. Any replica that has it will do, and answers without
    /// base64; but only the leader is believed when it says that there is none.
    pub async fn get_immutable(&self, wanted: Wanted<'_>) -> Result<Option<Bytes>> {
        let subject = self.connection.api_subject("DIRECT.GET", &self.name);
        let link = self.connection.link().await?;
        let direct = link.request(&subject, wanted.request(), REPLICA_TIMEOUT);
        match direct.await {
            Ok(message) if message.status.is_none() && message.headers.is_some() => {
                Ok(Some(message.payload))
            }
            _ => self.get(wanted).await,
        }
    }

    /// Removes the messages before `sequence`, which must be above 1: some servers take anything
    /// less to mean all of them.
    pub async fn purge_below(&self, sequence: u64) -> Result<()> {
        assert!(sequence > 1);
        self.purge(json!({ "seq": sequence })).await
    }

    pub async fn purge_subject(&self, filter: &str) -> Result<()> {
        self.purge(json!({ "filter": filter })).await
    }

    /// Changes nothing, and returns once a majority has ordered it behind every earlier message.
    /// A message that is meant to be turned down would not do: see [`super::append`].
    pub async fn barrier(&self) -> Result<()> {
        // Either condition spares every message. NATS has had bugs in replaying a purge.
        let nothing = json!({ "filter": UNUSED_SUBJECT, "keep": MORE_THAN_ANY_STREAM_HOLDS });
        self.purge(nothing).await
    }

    async fn purge(&self, what: Value) -> Result<()> {
        let answer = self.call::<Value>("PURGE", json_request(&what)).await?;
        answer.map(drop).map_err(|error| self.failure(error))
    }

    async fn call<T: DeserializeOwned>(
        &self,
        verb: &str,
        request: Request,
    ) -> Result<Result<T, ApiError>> {
        let subject = (self.connection).api_subject(&format!("STREAM.{verb}"), &self.name);
        self.ask(&*self.connection.link().await?, &subject, request)
            .await
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        link: &Link,
        subject: &str,
        request: Request,
    ) -> Result<Result<T, ApiError>> {
        self.ask_expecting(link, subject, request, |_| true).await
    }

    /// `is_in_touch` says whether an answer comes from a server that is in touch with its cluster.
    async fn ask_expecting<T: DeserializeOwned>(
        &self,
        link: &Link,
        subject: &str,
        request: Request,
        is_in_touch: impl FnOnce(&T) -> bool,
    ) -> Result<Result<T, ApiError>> {
        let answer = link.request(subject, request, REQUEST_TIMEOUT).await;
        let is_outage = |error: &LogError| matches!(error, LogError::Unavailable(_));
        let answer = answer.inspect_err(|error| link.note_service(!is_outage(error)))?;
        let decode = || {
            let mut answer: Value = serde_json::from_slice(&answer.payload)?;
            match answer.get_mut("error") {
                Some(error) => serde_json::from_value(error.take()).map(Err),
                None => serde_json::from_value(answer).map(Ok),
            }
        };
        let answer: Result<T, ApiError> =
            decode().map_err(|cause| self.unavailable(format!("unreadable answer: {cause}")))?;
        link.note_service(match &answer {
            Ok(answer) => is_in_touch(answer),
            Err(error) => error.err_code != CLUSTER_UNAVAILABLE,
        });
        Ok(answer)
    }

    fn failure(&self, error: ApiError) -> LogError {
        // One code covers every failure to store, so only its text tells a limit from a fault.
        let limits = ["maximum bytes", "maximum messages", "no space left"];
        let is_limit = limits.iter().any(|text| error.description.contains(text));
        match error.err_code {
            ACCOUNT_FULL | SERVER_FULL | NO_ROOM_FOR_STREAM => self.full(error.description),
            STORE_FAILED if is_limit => self.full(error.description),
            NOT_ENABLED
            | TOO_MANY_STREAMS
            | NOT_ENABLED_FOR_ACCOUNT
            | INVALID_CONFIGURATION
            | MESSAGE_TOO_LARGE
            | SUBJECTS_OVERLAP
            | MAX_BYTES_REQUIRED => self.refused(error.description),
            _ => self.unavailable(error.description),
        }
    }

    /// The stream and its servers, for a message.
    pub fn place(&self) -> String {
        let servers = self.connection.url().servers();
        format!("stream {} of NATS at {servers}", self.name)
    }

    fn full(&self, cause: String) -> LogError {
        LogError::Full(format!(
            "{} is full ({cause}): raise the limit of the stream, account or server, or free some room",
            self.place()
        ).into())
    }

    pub fn unavailable(&self, cause: impl std::fmt::Display) -> LogError {
        (self.connection).unavailable(format!("stream {}: {cause}", self.name))
    }

    pub fn refused(&self, cause: impl std::fmt::Display) -> LogError {
        (self.connection).refused(format!("stream {}: {cause}", self.name))
    }
}

fn json_request(body: &Value) -> Request {
    Request::new().payload(body.to_string().into())
}
