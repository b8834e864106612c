//! A plain NATS client.

use std::time::Duration;

use async_nats::{Client, ConnectOptions, Message};
use futures::StreamExt;
use pagewake_recoverylog::runtime::block_on;
use serde_json::{Value, json};

/// A plain NATS client, to look at or meddle with what Pagewake stores.
pub struct NatsClient(pub Client);

impl NatsClient {
    /// Connects to any one of these ports.
    pub fn connect(ports: &[u16]) -> Self {
        let options = ConnectOptions::new()
            .connection_timeout(Duration::from_secs(60))
            .request_timeout(Some(Duration::from_secs(5)));
        Self(block_on(options.connect(addresses(ports))).unwrap())
    }

    /// Calls the JetStream API. No answer is `null`.
    pub fn api(&self, call: &str, body: Value) -> Value {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        self.request(format!("$JS.API.{call}"), body)
    }

    /// Makes a stream of the subjects `NAME.>`, with these further settings.
    pub fn create_stream(&self, name: &str, mut settings: Value) {
        settings["name"] = json!(name);
        settings["subjects"] = json!([format!("{name}.>")]);
        let answer = self.api(&format!("STREAM.CREATE.{name}"), settings);
        assert!(answer.get("config").is_some(), "{answer}");
    }

    /// Publishes subjects and payloads to one stream, and returns once it has them.
    pub fn publish_all(&self, messages: impl IntoIterator<Item = (String, Vec<u8>)>) {
        let mut messages = messages.into_iter().peekable();
        while messages.peek().is_some() {
            let (client, mut window) =
                (self.0.clone(), Vec::from_iter(messages.by_ref().take(1000)));
            let answer = block_on(async move {
                let (subject, payload) = window.pop().unwrap();
                for (subject, payload) in window {
                    client.publish(subject, payload.into()).await.unwrap();
                }
                let request = async_nats::Request::new().payload(payload.into());
                let patient = request.timeout(Some(Duration::from_secs(60)));
                client.send_request(subject, patient).await.unwrap()
            });
            let answer: Value = serde_json::from_slice(&answer.payload).unwrap();
            assert!(answer.get("error").is_none(), "{answer}");
        }
    }

    /// How many messages a stream holds, or 0 if it does not say.
    pub fn count(&self, stream: &str) -> u64 {
        let info = self.api(&format!("STREAM.INFO.{stream}"), Value::Null);
        info["state"]["messages"].as_u64().unwrap_or(0)
    }

    /// Reads all that a stream holds, as fast as a client can, and keeps what `keep` makes of it.
    pub fn read_all<T: Send + 'static>(&self, stream: &str, keep: fn(Message) -> T) -> Vec<T> {
        const PULL: usize = 4096;
        let config = json!({ "ack_policy": "none", "mem_storage": true, "num_replicas": 1 });
        let request = json!({ "stream_name": stream, "config": config });
        let count = self.count(stream) as usize;
        let consumer = self.api(&format!("CONSUMER.CREATE.{stream}"), request);
        let name = consumer["name"]
            .as_str()
            .unwrap_or_else(|| panic!("{consumer}"));
        let (client, next) = (
            self.0.clone(),
            format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}"),
        );
        block_on(async move {
            let (inbox, mut kept, mut asked) = (client.new_inbox(), Vec::new(), 0);
            let mut messages = client.subscribe(inbox.clone()).await.unwrap();
            while kept.len() < count {
                // The server always has a request in hand.
                if asked <= kept.len() + PULL {
                    asked += PULL;
                    let body = PULL.to_string().into();
                    let sent = client.publish_with_reply(next.clone(), inbox.clone(), body);
                    sent.await.unwrap();
                }
                let message = messages.next().await.unwrap();
                // News of a consumer on another server can come later than the answer that made it.
                if message.status == Some(async_nats::StatusCode::NO_RESPONDERS) {
                    asked -= PULL;
                    continue;
                }
                assert_eq!(message.status, None);
                kept.push(keep(message));
            }
            kept
        })
    }

    /// Sends a request whose answer is JSON. No answer is `null`.
    pub fn request(&self, subject: String, body: String) -> Value {
        let client = self.0.clone();
        let answer = block_on(async move { client.request(subject, body.into()).await });
        answer.map_or(Value::Null, |answer| {
            serde_json::from_slice(&answer.payload).unwrap()
        })
    }
}

pub(super) fn addresses(ports: &[u16]) -> Vec<String> {
    let address = |port| format!("127.0.0.1:{port}");
    ports.iter().map(address).collect()
}
