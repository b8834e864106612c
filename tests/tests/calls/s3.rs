//! S3's requests, for the proxy.

use std::io::{self, BufRead, Read, Write};
use std::net::TcpStream;

use crate::fault::{Effect, Fault};
use crate::proxy::{Request, connect, read_line};

const FOLDERS: [&str; 8] = [
    "manifests",
    "files",
    "pins",
    "horizons",
    "horizon",
    "lease",
    "probe",
    "elsewhere",
];

#[derive(Clone)]
pub struct S3Request {
    head: String,
    body: Vec<u8>,
}

impl Request for S3Request {
    fn read(client: &mut impl BufRead) -> io::Result<Self> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head += &read_line(client)?;
        }
        let length = (head.lines()).find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        client.read_exact(&mut body)?;
        Ok(Self { head, body })
    }

    fn bytes(&self) -> Vec<u8> {
        [self.head.as_bytes(), &self.body].concat()
    }

    fn describe(&self) -> Option<(String, Effect)> {
        let (method, rest) = self.head.split_once(' ')?;
        let mut target = rest.split(' ').next()?.to_owned();
        let (verb, effect) = match method {
            "GET" if target.contains("list-type") => ("list", Effect::Reads),
            "GET" | "HEAD" => ("get", Effect::Reads),
            "DELETE" => ("delete", Effect::Removes),
            "POST" if target.contains("?delete") => {
                target += &String::from_utf8_lossy(&self.body);
                ("delete", Effect::Removes)
            }
            _ => ("put", Effect::Stores),
        };
        let folder = FOLDERS.into_iter().find(|folder| target.contains(folder));
        Some((format!("{verb} {}", folder.unwrap_or("log")), effect))
    }

    fn reject(&self, fault: Fault, mut client: &TcpStream, _: &TcpStream) -> io::Result<()> {
        let (status, code) = match fault {
            Fault::Refuse => (403, "AccessDenied"),
            Fault::Quota => (507, "XMinioStorageFull"),
            _ => (503, "SlowDown"),
        };
        let body = match self.head.starts_with("HEAD") {
            true => String::new(),
            false => format!("<Error><Code>{code}</Code></Error>"),
        };
        let length = body.len();
        let answer = format!("HTTP/1.1 {status} -\r\ncontent-length: {length}\r\n\r\n{body}");
        client.write_all(answer.as_bytes())
    }

    fn deliver_aside(&self, port: u16) -> io::Result<()> {
        // After its answer to HTTP/1.0, the server closes the connection.
        let head = self.head.replacen("HTTP/1.1", "HTTP/1.0", 1);
        let (mut server, mut answer) = (connect(port)?, Vec::new());
        server.write_all(&[head.as_bytes(), &self.body].concat())?;
        // It may reset it instead, if it has turned the request down without reading the body.
        let _ = server.read_to_end(&mut answer);
        match answer.starts_with(b"HTTP/") {
            true => Ok(()),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    fn deliver_late(&self, client: &TcpStream, port: u16) -> io::Result<()> {
        // A client that gives up closes its connection, and sends nothing before that.
        let _ = client.peek(&mut [0]);
        self.deliver_aside(port)
    }
}
