//! A proxy in every link, and rules that break some of the links.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub enum Host {
    #[display("server {_0}")]
    Server(usize),
    #[display("node {_0}")]
    Node(usize),
    /// The round's own connections, which no rule breaks.
    #[display("round")]
    Round,
}

/// What becomes of the bytes on a broken link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// They arrive when the link is back, as TCP's retransmissions would.
    Hold,
    /// They vanish in silence, and their connection is closed when the link is back.
    Lose,
    /// Their connection is closed at once.
    Reset,
    Delay(Duration),
}

pub struct Rule {
    /// Each is one direction, from the first host to the second.
    links: Vec<(Host, Host)>,
    effect: Effect,
    has_met_traffic: AtomicBool,
}

#[derive(Default)]
pub struct Network {
    rules: Mutex<Vec<Arc<Rule>>>,
    lifted: Condvar,
    listening: Mutex<Vec<u16>>,
    /// The ports from which proxies have connected.
    outgoing: Mutex<HashSet<u16>>,
    is_closed: AtomicBool,
}

impl Rule {
    pub fn has_met_traffic(&self) -> bool {
        self.has_met_traffic.load(Ordering::Relaxed)
    }
}

impl Network {
    /// Returns the port by which `from` reaches `to`, which listens on `target`.
    pub fn proxy(self: &Arc<Self>, from: Host, to: Host, target: u16) -> io::Result<u16> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (port, network) = (listener.local_addr()?.port(), self.clone());
        self.listening.lock().push(port);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if network.is_closed.load(Ordering::Relaxed) {
                    return;
                }
                let network = network.clone();
                thread::spawn(move || network.relay(&client, from, to, target));
            }
        });
        Ok(port)
    }

    /// Whether a connection with this port at its other end goes through a proxy.
    pub fn is_proxy_port(&self, port: u16) -> bool {
        self.listening.lock().contains(&port) || self.outgoing.lock().contains(&port)
    }

    pub fn impose(&self, links: Vec<(Host, Host)>, effect: Effect) -> Arc<Rule> {
        let rule = Arc::new(Rule {
            links,
            effect,
            has_met_traffic: false.into(),
        });
        self.rules.lock().push(rule.clone());
        rule
    }

    pub fn lift(&self, rule: &Arc<Rule>) {
        self.rules.lock().retain(|other| !Arc::ptr_eq(other, rule));
        self.lifted.notify_all();
    }

    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        for port in self.listening.lock().iter() {
            // Wakes the thread that accepts.
            let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, *port));
        }
    }

    fn relay(&self, client: &TcpStream, from: Host, to: Host, target: u16) -> io::Result<()> {
        if !self.admit(from, to) {
            return Ok(());
        }
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, target))?;
        self.outgoing.lock().insert(server.local_addr()?.port());
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        thread::scope(|scope| {
            scope.spawn(|| self.pump(client, &server, from, to));
            self.pump(&server, client, to, from);
        });
        Ok(())
    }

    fn pump(&self, mut source: &TcpStream, mut sink: &TcpStream, from: Host, to: Host) {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = source.read(&mut buffer).unwrap_or(0);
            // The news that a connection has ended does not cross a broken link either.
            if !self.admit(from, to) || length == 0 || sink.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = sink.shutdown(Shutdown::Both);
    }

    /// Waits for as long as the rules say, and returns whether the connection lives on.
    fn admit(&self, from: Host, to: Host) -> bool {
        let mut rules = self.rules.lock();
        let (mut delay, mut is_lost) = (Duration::ZERO, false);
        loop {
            let mut is_held = false;
            for rule in rules.iter().filter(|rule| rule.links.contains(&(from, to))) {
                rule.has_met_traffic.store(true, Ordering::Relaxed);
                match rule.effect {
                    Effect::Hold => is_held = true,
                    Effect::Lose => (is_held, is_lost) = (true, true),
                    Effect::Reset => return false,
                    Effect::Delay(by) => delay = delay.max(by),
                }
            }
            if !is_held {
                break;
            }
            self.lifted.wait(&mut rules);
        }
        drop(rules);
        thread::sleep(delay);
        !is_lost
    }
}
