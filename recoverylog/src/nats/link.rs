//! One unbroken connection to one server, with requests that end soon and say why.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use async_nats::{
    Client, ConnectError, ConnectOptions, Event, Message, Request, RequestError, RequestErrorKind,
    ServerAddr, ServerError, ServerInfo, StatusCode, Subscriber,
};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

use super::progress::Progress;
use super::url::NatsUrl;
use crate::error::{LogError, Result};
use crate::network::UploadRate;

pub const MIN_MESSAGE_BYTES: usize = 4096;
/// The library's pings queue behind large messages, so [`Progress`] finds a dead link in their
/// place.
const PING_INTERVAL: Duration = Duration::from_secs(600);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// Longer than an election, during which no server can do better.
const UNSERVED_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Target {
    pub address: ServerAddr,
    /// The name that its certificate must have, if it was learnt over TLS.
    pub tls_name: Option<String>,
}

pub struct Link {
    /// No other link of this process has the same.
    pub id: u64,
    pub target: Target,
    url: NatsUrl,
    client: Client,
    progress: Progress,
    is_broken: watch::Sender<bool>,
    unserved_since: Mutex<Option<Instant>>,
    /// The server's complaints about permissions, which name the subject but not the request.
    violations: broadcast::Sender<String>,
}

impl Link {
    pub async fn open(
        url: NatsUrl,
        upload_rate: Arc<UploadRate>,
        target: Target,
        options: ConnectOptions,
    ) -> Result<Self, ConnectError> {
        static LINKS: AtomicU64 = AtomicU64::new(0);
        let (is_broken, violations) = (watch::Sender::new(false), broadcast::Sender::new(16));
        let listeners = (is_broken.clone(), violations.clone());
        let options = options
            .request_timeout(None)
            .ping_interval(PING_INTERVAL)
            // The least that the library allows. It ends once this link has dropped its client.
            .max_reconnects(1)
            .ignore_discovered_servers()
            .event_callback(move |event| {
                match event {
                    Event::Disconnected => drop(listeners.0.send_replace(true)),
                    Event::ServerError(ServerError::Other(text))
                        if text.starts_with("Permissions Violation") =>
                    {
                        drop(listeners.1.send(text));
                    }
                    _ => {}
                }
                async {}
            });
        let client = options.connect(&target.address).await?;
        Ok(Self {
            id: LINKS.fetch_add(1, Ordering::Relaxed),
            target,
            url,
            progress: Progress::new(client.statistics(), upload_rate),
            client,
            is_broken,
            unserved_since: Mutex::default(),
            violations,
        })
    }

    /// For messages that are not requests.
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn server(&self) -> ServerInfo {
        self.client.server_info()
    }

    pub fn is_up(&self) -> bool {
        if !*self.is_broken.borrow() && self.progress.is_dead() {
            self.is_broken.send_replace(true);
        }
        !*self.is_broken.borrow()
    }

    /// Notes whether JetStream has served a request. A server that is cut off from its cluster keeps
    /// its clients, and turns them away for as long as that lasts, so they have to try another.
    pub(super) fn note_service(&self, is_served: bool) {
        let mut since = self.unserved_since.lock();
        *since = (!is_served).then(|| since.unwrap_or_else(Instant::now));
        if since.is_some_and(|since| since.elapsed() >= UNSERVED_LIMIT) {
            self.is_broken.send_replace(true);
        }
    }

    pub async fn broken(&self) {
        let _ = self.is_broken.subscribe().wait_for(|broken| *broken).await;
    }

    pub async fn subscribe(&self, subject: String) -> Result<Subscriber> {
        tokio::select! {
            biased;
            () = self.broken() => Err(self.lost()),
            found = self.client.subscribe(subject) => found.map_err(|_| self.lost()),
        }
    }

    /// Sends `request` at most once.
    pub async fn request(
        &self,
        subject: &str,
        request: Request,
        limit: Duration,
    ) -> Result<Message> {
        let bytes = request.payload.as_ref().map_or(0, Bytes::len);
        // The server would close the connection, and the library does not know an account's limit.
        if bytes > MIN_MESSAGE_BYTES && bytes > self.server().max_payload {
            let cause = format!(
                "a message of {bytes} bytes is over its max_payload, which has been lowered"
            );
            return Err(self.url.refused(cause));
        }
        if !self.is_up() {
            return Err(self.lost());
        }
        let violations = self.violations.subscribe();
        let sent = self.progress.send(bytes as u64);
        let overdue = async {
            while self.is_up() && !self.progress.is_overdue(&sent, limit) {
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            answer = self.client.send_request(subject.to_owned(), request) => {
                let answer = answer.map_err(|cause| self.explain(subject, &cause).caused_by(cause))?;
                self.progress.note_answer(&sent);
                Ok(answer)
            }
            () = self.broken() => Err(self.lost()),
            text = violation(violations, subject) => Err(self.url.refused(text)),
            () = overdue => Err(self.url.unavailable(format!("no answer to {subject} within {limit:?}"))),
        }
    }

    /// Sends a request that any number of servers answer. The answers end if nobody serves the
    /// subject, or the user may not ask.
    pub async fn request_many(&self, subject: &'static str) -> Result<BoxStream<'static, Bytes>> {
        let (inbox, violations) = (self.client.new_inbox(), self.violations.subscribe());
        let answers = self.subscribe(inbox.clone()).await?;
        tokio::select! {
            () = self.broken() => return Err(self.lost()),
            sent = self.client.publish_with_reply(subject, inbox, Bytes::new()) => sent.map_err(|_| self.lost())?,
        }
        let is_answer = |message: &Message| message.status != Some(StatusCode::NO_RESPONDERS);
        Ok(answers
            .take_until(violation(violations, subject))
            .take_while(move |message| futures::future::ready(is_answer(message)))
            .map(|message| message.payload)
            .boxed())
    }

    fn explain(&self, subject: &str, cause: &RequestError) -> LogError {
        let url = &self.url;
        match (cause.kind(), url.domain()) {
            (RequestErrorKind::NoResponders, None) if !self.server().jetstream => url.refused(
                "JetStream is not enabled: enable it, or name another server's with ?domain=NAME",
            ),
            (RequestErrorKind::NoResponders, None) => url.unavailable(format!(
                "nothing serves {subject}: the stream has no leader, or is gone"
            )),
            (RequestErrorKind::NoResponders, Some(domain)) => url.unavailable(format!(
                "nothing serves {subject}: the domain {domain} is out of reach, or the stream has no leader"
            )),
            (RequestErrorKind::MaxPayloadExceeded, _) => url.refused(cause),
            _ => url.unavailable(cause),
        }
    }

    fn lost(&self) -> LogError {
        self.url.unavailable("the connection was lost")
    }
}

/// Resolves once the server has forbidden a request to `subject`, or its answer.
async fn violation(mut violations: broadcast::Receiver<String>, subject: &str) -> String {
    loop {
        match violations.recv().await {
            Ok(text) if text.contains(&format!("\"{subject}\"")) || text.contains("_INBOX") => {
                return text;
            }
            Err(broadcast::error::RecvError::Closed) => std::future::pending().await,
            _ => {}
        }
    }
}
