//! One process's requests. A request that was sent arrives, even if its sender has given up or died.

use std::sync::Arc;
use std::time::Duration;

use pagewake_recoverylog::scheduler::{self, Scheduler, Signal};
use pagewake_recoverylog::{Environment, LogError, Result, runtime};
use parking_lot::Mutex;

use super::link::{Channel, Direction, Link, Trouble};
use super::server::Server;
use crate::cluster::time::process::Process;

const REFUSAL_TAKES: Duration = Duration::from_millis(2);

#[derive(Clone, derive_more::Deref, derive_more::Debug, derive_more::Display)]
#[deref(forward)]
#[display("a simulated server")]
#[debug("{self}")]
pub struct Client(pub Arc<Connection>);

pub struct Connection {
    pub process: Arc<Process>,
    pub link: Arc<Link>,
    pub server: Arc<Mutex<Server>>,
    pub account: usize,
    pub request_timeout: Duration,
    pub slot_bytes: usize,
}

/// The way back to a request's sender.
pub struct Reply<T> {
    client: Client,
    channel: Channel,
    answer: Mutex<Answer<T>>,
}

struct Answer<T> {
    is_sent: bool,
    arrived: Option<T>,
}

impl<T: Send + 'static> Reply<T> {
    /// Only the first call counts.
    pub fn send(self: &Arc<Self>, value: T) {
        if std::mem::replace(&mut self.answer.lock().is_sent, true) {
            return;
        }
        let delays = self.client.delays(self.channel, Direction::Answer);
        if let Some(delay) = delays.into_iter().flatten().next() {
            let this = self.clone();
            self.client.process.timeline.after(delay, move || {
                this.answer.lock().arrived = Some(value);
                this.client.process.raise(Signal::of(&*this));
            });
        }
    }
}

impl Client {
    fn delays(&self, channel: Channel, direction: Direction) -> [Option<Duration>; 2] {
        let timeline = &self.process.timeline;
        (self.link).delays(channel, direction, timeline.now(), &mut timeline.random())
    }

    /// Has the server run `work`, and waits for the result.
    pub fn call<T: Send + 'static>(
        &self,
        channel: Channel,
        work: impl Fn(&mut Server) -> T + Send + Sync + 'static,
    ) -> Result<T> {
        // A whole pack is read on a thread of tokio's, while the simulation stands still.
        if scheduler::current().is_none() {
            return match self.link.fault(channel, self.process.timeline.now()) {
                None if !self.process.is_dead() => Ok(work(&mut self.server.lock())),
                _ => Err(LogError::unavailable("the connection was refused")),
            };
        }
        let reply = self.send(channel, move |server, reply| reply.send(work(server)));
        self.receive(&reply, Duration::ZERO)
    }

    pub fn send<T: Send + 'static>(
        &self,
        channel: Channel,
        serve: impl Fn(&mut Server, &Arc<Reply<T>>) + Send + Sync + 'static,
    ) -> Arc<Reply<T>> {
        let reply = Arc::new(Reply {
            client: self.clone(),
            channel,
            answer: Mutex::new(Answer {
                is_sent: false,
                arrived: None,
            }),
        });
        let (serve, delays) = (Arc::new(serve), self.delays(channel, Direction::Request));
        for delay in (delays.into_iter().flatten()).filter(|_| !self.process.is_dead()) {
            let (serve, reply) = (serve.clone(), reply.clone());
            let arrive = move || serve(&mut reply.client.server.lock(), &reply);
            self.process.timeline.after(delay, arrive);
        }
        reply
    }

    /// `held` is how long the server may keep the request before it answers.
    pub fn receive<T>(&self, reply: &Reply<T>, held: Duration) -> Result<T> {
        let process = &self.process;
        let fault = self.link.fault(reply.channel, process.timeline.now());
        let patience = match fault.map(|fault| fault.trouble) {
            Some(Trouble::Refusing) => REFUSAL_TAKES,
            _ => held + self.request_timeout,
        };
        let deadline =
            (process.monotonic() + patience).min(runtime::deadline().unwrap_or(Duration::MAX));
        loop {
            if process.is_dead() {
                process.sleep(self.request_timeout);
                return Err(LogError::Io("the process has died".into()));
            }
            if let Some(answer) = reply.answer.lock().arrived.take() {
                return Ok(answer);
            }
            if process.monotonic() >= deadline {
                return Err(LogError::unavailable("the server did not answer in time"));
            }
            process.wait(Some(Signal::of(reply)), deadline);
        }
    }
}
