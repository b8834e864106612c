//! NATS's client protocol, for the proxy. A request is a PUB or an HPUB with a reply subject.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::fault::{Effect, Fault};
use crate::proxy::{Request, connect, read_line};

/// The client waits 3 s for an answer.
const DELAY: Duration = Duration::from_millis(3500);

#[derive(Clone)]
pub struct NatsRequest {
    /// The operation and its arguments.
    words: Vec<String>,
    /// With its line ending.
    payload: Vec<u8>,
}

impl NatsRequest {
    fn reply_subject(&self) -> Option<&str> {
        match (self.words[0].as_str(), self.words.len()) {
            ("PUB", 4) | ("HPUB", 5) => Some(&self.words[2]),
            _ => None,
        }
    }

    /// Sends it over a new connection, and waits for the answer on `reply`.
    fn deliver(&self, port: u16, reply: &str) -> io::Result<()> {
        let (mut server, mut request) = (connect(port)?, self.clone());
        request.words[2] = reply.into();
        let options = json!({ "verbose": false, "headers": true, "no_responders": true });
        let start = format!("CONNECT {options}\r\nSUB {reply} 1\r\n");
        server.write_all(&[start.into_bytes(), request.bytes()].concat())?;
        server.set_read_timeout(Some(Duration::from_secs(60)))?;
        let mut answers = BufReader::new(server);
        while !read_line(&mut answers)?.contains(&format!("MSG {reply} ")) {}
        Ok(())
    }
}

impl Request for NatsRequest {
    fn read(client: &mut impl BufRead) -> io::Result<Self> {
        let line = read_line(client)?;
        let words: Vec<_> = line.trim_end().split(' ').map(String::from).collect();
        let mut payload = Vec::new();
        if words[0].ends_with("PUB") {
            payload.resize(words.last().unwrap().parse::<usize>().unwrap() + 2, 0);
            client.read_exact(&mut payload)?;
        }
        Ok(Self { words, payload })
    }

    fn bytes(&self) -> Vec<u8> {
        [self.words.join(" ").as_bytes(), b"\r\n", &self.payload].concat()
    }

    fn describe(&self) -> Option<(String, Effect)> {
        self.reply_subject()?;
        let tokens: Vec<_> = self.words[1].split('.').collect();
        Some(match tokens[..] {
            ["$JS", "API", ref verb @ .., stream] => {
                let stream = stream.split_once('_').map_or("log", |(_, suffix)| suffix);
                let effect = match verb {
                    ["STREAM", "CREATE"] => Effect::Stores,
                    ["STREAM", "PURGE"] => Effect::Removes,
                    _ => Effect::Reads,
                };
                (format!("{} {stream}", verb.join(".")), effect)
            }
            ["pagewake", _, "snapshots", what, ..] | ["pagewake", _, what] => {
                (format!("publish {what}"), Effect::Stores)
            }
            _ => (self.words[1].clone(), Effect::Reads),
        })
    }

    /// The server passes this on to the client, as it would any message on that subject.
    fn reject(&self, fault: Fault, _: &TcpStream, mut server: &TcpStream) -> io::Result<()> {
        let (code, text) = match fault {
            Fault::Refuse => (10039, "JetStream not enabled for account"),
            Fault::Quota => (10002, "resource limits exceeded for account"),
            _ => (10008, "JetStream system temporarily unavailable"),
        };
        let body = json!({ "error": { "err_code": code, "description": text } }).to_string();
        let answer = format!("PUB {} {}\r\n{body}\r\n", self.words[2], body.len());
        server.write_all(answer.as_bytes())
    }

    fn deliver_aside(&self, port: u16) -> io::Result<()> {
        self.deliver(port, &format!("_INBOX.aside.{}", fastrand::u64(..)))
    }

    /// The client gets the late answer too, if it is still connected.
    fn deliver_late(&self, _: &TcpStream, port: u16) -> io::Result<()> {
        thread::sleep(DELAY);
        self.deliver(port, &self.words[2])
    }
}
