//! JetStream as a [`Broker`].

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use async_nats::{HeaderMap, Request};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use pagewake_recoverylog::{Location, NatsConnection, runtime};
use serde::Deserialize;
use tokio::sync::{Semaphore, mpsc, watch};

use super::reader::Reader;
use super::stream::{REQUEST_TIMEOUT, Stream, decode};
use super::subjects::{Partitions, is_subject, overlap};
use crate::broker::interface::{Batch, Broker, Channel, Numbered, Start};
use crate::error::{Error, Result};
use crate::message::Output;

/// This many batches stay well below the 64 MiB at which a server drops a slow client.
const MAX_FETCHES: usize = 8;
/// Room in a message for its identity.
const HEADER_BYTES: usize = 128;
const REJOIN_PAUSE: Duration = Duration::from_millis(100);

pub struct JetStream {
    stream: Arc<Stream>,
    partitions: Partitions,
    fetches: Semaphore,
    max_value_bytes: usize,
    accepted: Option<u64>,
}

impl JetStream {
    pub async fn open(
        location: Location,
        partitions: Partitions,
        accepted: Option<u64>,
    ) -> Result<Arc<Self>> {
        let Location::Nats(url) = location else {
            unreachable!("the URL's scheme is nats");
        };
        let stream = Stream::new(NatsConnection::open(url).await?);
        let refuse = |cause| Error::from(stream.connection.refused(cause));
        let name = &stream.name;
        let info = stream.info().await?;
        let info = info.ok_or_else(|| refuse(format!("there is no stream {name}")))?;
        let config = &info.config;
        if config.retention != "limits" {
            return Err(refuse(format!(
                "stream {name} has the retention {}, which deletes messages that a shard may need again: use limits",
                config.retention
            )));
        }
        // Otherwise the subjects that it stores cannot be told from its settings.
        if config.subject_transform.is_null() && config.sources.is_null() {
            let subjects = &config.subjects;
            let is_foreign = |filter: &String| {
                !subjects.is_empty() && !subjects.iter().any(|subject| overlap(subject, filter))
            };
            let mut filters = (0..partitions.count).flat_map(|number| partitions.filter(number));
            if let Some(filter) = filters.find(is_foreign) {
                return Err(refuse(format!(
                    "{filter} matches none of the subjects of stream {name}, which are {subjects:?}"
                )));
            }
        }
        Ok(Arc::new(Self {
            max_value_bytes: stream.connection.max_message_bytes().await? - HEADER_BYTES,
            stream,
            partitions,
            accepted,
            fetches: Semaphore::new(MAX_FETCHES),
        }))
    }

    /// One at a time. If several were on their way, the server could refuse one and store the next.
    async fn publish_first(&self, numbered: Numbered<'_>) -> Result<()> {
        #[derive(Deserialize)]
        struct Stored {
            #[serde(rename = "stream")]
            _stream: String,
        }
        let (output, mut headers) = (&numbered.outputs[0], HeaderMap::new());
        headers.insert("Nats-Msg-Id", numbered.identity(0));
        let request = Request::new().headers(headers);
        let request = request.payload(output.value.clone());
        let link = self.stream.connection.link().await?;
        let answer = link.request(&output.destination, request, REQUEST_TIMEOUT);
        match decode::<Stored>(&answer.await?.payload) {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) => Err(Error::unavailable(error.description)),
            Err(_) => Err(Error::unavailable("what answers there is no stream")),
        }
    }
}

impl Broker for JetStream {
    fn partitions(&self) -> u32 {
        self.partitions.count
    }

    fn read(self: Arc<Self>, mut start: Start, batches: mpsc::Sender<Result<Batch>>) {
        runtime::handle().spawn(async move {
            let read = async {
                let (stream, partition) = (self.stream.clone(), start.partition);
                let source = self.partitions.describe(&stream.name, partition);
                start.from.belong_to(source)?;
                let filter = self.partitions.filter(partition);
                let reader = Reader::open(stream, filter, self.accepted, start, batches.clone());
                reader.await?.run(&self.fetches).await
            };
            let read = AssertUnwindSafe(read).catch_unwind();
            let read = read.map(|outcome| {
                outcome.unwrap_or_else(|panic| Err(Error::panicked("its reader", &panic)))
            });
            tokio::select! {
                biased;
                () = batches.closed() => {}
                Err(error) = read => drop(batches.send(Err(error)).await),
            }
        });
    }

    fn check(&self, output: &Output) -> Result<()> {
        let (subject, limit) = (&output.destination, self.max_value_bytes);
        let fault = if !is_subject(subject) {
            "it is not a subject".into()
        } else if subject.starts_with("pagewake.") || subject.starts_with("$JS.") {
            "that subject is Pagewake's or JetStream's own".into()
        } else if output.key.is_some() {
            "JetStream has no keys, so put the key in the subject".into()
        } else if output.value.len() > limit {
            format!("the message is over the server's limit of {limit} bytes")
        } else {
            return Ok(());
        };
        Err(Error::config(format!(
            "cannot emit to {subject:?}: {fault}"
        )))
    }

    fn publish<'a>(&'a self, numbered: Numbered<'a>) -> BoxFuture<'a, Result<usize>> {
        Box::pin(async move {
            let subject = &numbered.outputs[0].destination;
            let published = self.publish_first(numbered).await;
            published.map_err(|error| error.within(format!("cannot publish to {subject}")))?;
            Ok(1)
        })
    }

    fn join(&self, consumer: &str) -> Result<Channel> {
        // On the readers' connection, announcements would wait behind batches.
        let url = self.stream.connection.url().clone();
        let connection = runtime::block_on(NatsConnection::open(url))?;
        let subject = format!("pagewake.{consumer}.nodes");
        let (channel, mut to_send, heard) = Channel::new(subject.clone());
        runtime::handle().spawn(async move {
            while !heard.is_closed() {
                relay(&connection, &subject, &mut to_send, &heard).await;
                tokio::time::sleep(REJOIN_PAUSE).await;
            }
        });
        Ok(channel)
    }
}

/// Carries announcements for as long as one link lasts.
async fn relay(
    connection: &NatsConnection,
    subject: &str,
    to_send: &mut watch::Receiver<Bytes>,
    heard: &mpsc::UnboundedSender<Bytes>,
) -> Option<()> {
    let link = connection.link().await.ok()?;
    let mut subscriber = link.subscribe(subject.to_owned()).await.ok()?;
    let send = async {
        while to_send.changed().await.is_ok() {
            let announcement = to_send.borrow_and_update().clone();
            let _ = link
                .client()
                .publish(subject.to_owned(), announcement)
                .await;
        }
    };
    let receive = async {
        while let Some(message) = subscriber.next().await {
            let _ = heard.send(message.payload);
        }
    };
    // A link is found dead only by a request. Nobody serves this one, and the server says so.
    let probe = async {
        let unserved = format!("{subject}.probe");
        while link.is_up() {
            tokio::time::sleep(REQUEST_TIMEOUT / 3).await;
            let _ = link
                .request(&unserved, Request::new(), REQUEST_TIMEOUT)
                .await;
        }
    };
    tokio::select! {
        () = send => None,
        () = receive => None,
        () = probe => None,
        () = link.broken() => None,
    }
}
