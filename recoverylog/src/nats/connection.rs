//! Requests to NATS that end soon, with the reason when there is no answer.

use std::fmt;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{
    Client, ConnectError, ConnectErrorKind, Event, Message, Request, RequestErrorKind, ServerError,
    Subscriber,
};
use tokio::sync::broadcast;
use tokio::time::timeout;

use super::NatsUrl;
use crate::network::choose_tls_provider;
use crate::{LogError, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// The client leaves a frozen server after three unanswered pings.
const PING_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Connection {
    client: Client,
    events: broadcast::Sender<Event>,
    servers: std::sync::Arc<str>,
}

impl Connection {
    pub async fn open(url: &NatsUrl) -> Result<Self> {
        choose_tls_provider();
        let events = broadcast::Sender::new(16);
        let sender = events.clone();
        let options = (url.connect_options().await?)
            .name("pagewake")
            .connection_timeout(CONNECT_TIMEOUT)
            .request_timeout(None)
            .ping_interval(PING_INTERVAL)
            .reconnect_delay_callback(|attempts| {
                Duration::from_millis(20) * attempts.saturating_sub(1).min(25) as u32
            })
            .event_callback(move |event| {
                let _ = sender.send(event);
                async {}
            });
        let servers = url.servers();
        match options.connect(url.addresses()?).await {
            Ok(client) => Ok(Self {
                client,
                events,
                servers: servers.into(),
            }),
            Err(cause) => Err(connect_error(&servers, &cause)),
        }
    }

    /// The most bytes in one message, headers included.
    pub fn max_message_bytes(&self) -> usize {
        self.client.max_payload()
    }

    pub async fn subscribe(&self, subject: String) -> Option<Subscriber> {
        if self.client.connection_state() != State::Connected {
            return None;
        }
        self.client.subscribe(subject).await.ok()
    }

    /// Sends `request` at most once.
    pub async fn request(
        &self,
        subject: &str,
        request: Request,
        limit: Duration,
    ) -> Result<Message> {
        let mut events = self.events.subscribe();
        // The client would queue it, and an outage would then fill memory with retries.
        if self.client.connection_state() != State::Connected {
            self.reconnection(&mut events, limit).await?;
        }
        let answer = timeout(limit, self.client.send_request(subject.to_owned(), request));
        let answer = tokio::select! {
            biased;
            answer = answer => answer,
            error = self.interruption(&mut events, subject) => return Err(error),
        };
        let answer = answer
            .map_err(|_| self.unavailable(format!("no answer to {subject} within {limit:?}")))?;
        answer.map_err(|cause| match cause.kind() {
            RequestErrorKind::NoResponders if !self.client.server_info().jetstream => {
                self.refused("JetStream is not enabled: start the server with -js")
            }
            RequestErrorKind::NoResponders => self.unavailable(format!(
                "nothing serves {subject}: the stream has no leader, or is gone"
            )),
            RequestErrorKind::MaxPayloadExceeded => self.refused(cause),
            _ => self.unavailable(cause),
        })
    }

    async fn reconnection(
        &self,
        events: &mut broadcast::Receiver<Event>,
        limit: Duration,
    ) -> Result<()> {
        let mut cause = String::new();
        let connected = timeout(limit, async {
            while self.client.connection_state() != State::Connected {
                if let Ok(Event::ClientError(error)) = events.recv().await {
                    cause = format!(" ({error})");
                }
            }
        });
        (connected.await).map_err(|_| self.unavailable(format!("cannot reconnect{cause}")))
    }

    /// Resolves once it is clear that a request to `subject` will get no answer.
    async fn interruption(
        &self,
        events: &mut broadcast::Receiver<Event>,
        subject: &str,
    ) -> LogError {
        loop {
            match events.recv().await {
                Ok(Event::Disconnected) => return self.unavailable("the connection was lost"),
                Ok(Event::ServerError(ServerError::Other(text)))
                    if text.starts_with("Permissions Violation")
                        && (text.contains(&format!("\"{subject}\""))
                            || text.contains("_INBOX")) =>
                {
                    return self.refused(text);
                }
                _ => {}
            }
        }
    }

    pub fn unavailable(&self, cause: impl fmt::Display) -> LogError {
        LogError::Unavailable(format!("NATS at {}: {cause}", self.servers))
    }

    pub fn refused(&self, cause: impl fmt::Display) -> LogError {
        LogError::Refused(format!("NATS at {}: {cause}", self.servers))
    }
}

fn connect_error(servers: &str, cause: &ConnectError) -> LogError {
    let text = cause.to_string();
    match cause.kind() {
        ConnectErrorKind::AuthorizationViolation => LogError::Refused(format!(
            "NATS at {servers} refused the credentials (authorization violation): a store remembers no secret, \
             so give them in the URL or set NATS_USER and NATS_PASSWORD, NATS_TOKEN, NATS_CREDS or NATS_NKEY"
        )),
        ConnectErrorKind::Authentication => LogError::Refused(format!(
            "cannot log in to NATS at {servers}: the nkey or credentials file holds no valid seed"
        )),
        // The client reports a failed handshake as an I/O error.
        kind if kind == ConnectErrorKind::Tls || text.to_lowercase().contains("certificate") => {
            LogError::Refused(format!(
                "cannot secure the connection to NATS at {servers}: {text}"
            ))
        }
        ConnectErrorKind::Configuration | ConnectErrorKind::ServerParse => {
            LogError::Refused(format!("cannot connect to NATS at {servers}: {text}"))
        }
        _ => LogError::Unavailable(format!("cannot connect to NATS at {servers}: {text}")),
    }
}
