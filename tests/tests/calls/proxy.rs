//! A proxy that tells a client's requests apart, and gives one of them a fault.
//!
//! Answers pass unread. A request whose answer must not reach the client goes over a connection of
//! its own.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::fault::{Effect, Fault, Injector};

/// One unit of what a client sends.
pub trait Request: Clone + Send + Sync + 'static {
    fn read(client: &mut impl BufRead) -> io::Result<Self>;

    fn bytes(&self) -> Vec<u8>;

    /// A name that is the same in every run. `None` if this expects no answer.
    fn describe(&self) -> Option<(String, Effect)>;

    /// Answers in the server's place.
    fn reject(&self, fault: Fault, client: &TcpStream, server: &TcpStream) -> io::Result<()>;

    /// Has the server at `port` carry it out, and discards the answer.
    fn deliver_aside(&self, port: u16) -> io::Result<()>;

    /// Delivers it once the client has stopped waiting.
    fn deliver_late(&self, client: &TcpStream, port: u16) -> io::Result<()>;
}

pub struct FaultProxy {
    pub port: u16,
    is_stopped: Arc<AtomicBool>,
}

impl FaultProxy {
    pub fn start<R: Request>(target: u16, injector: Arc<Injector>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let is_stopped = Arc::<AtomicBool>::default();
        let stopped = is_stopped.clone();
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| !stopped.load(Ordering::SeqCst)) {
                let injector = injector.clone();
                thread::spawn(move || serve::<R>(&client, target, &injector));
            }
        });
        Self { port, is_stopped }
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        // Wakes the thread that accepts.
        let _ = connect(self.port);
    }
}

pub fn connect(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_nodelay(true).map(|()| stream)
}

/// A line with its ending.
pub fn read_line(from: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    match from.read_line(&mut line)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(line),
    }
}

fn serve<R: Request>(client: &TcpStream, target: u16, injector: &Injector) -> io::Result<()> {
    let server = &connect(target)?;
    client.set_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = io::copy(&mut { server }, &mut { client });
            client.shutdown(Shutdown::Both)
        });
        let _ = pass_requests::<R>(client, server, target, injector);
        server.shutdown(Shutdown::Both)
    })
}

fn pass_requests<R: Request>(
    client: &TcpStream,
    mut server: &TcpStream,
    target: u16,
    injector: &Injector,
) -> io::Result<()> {
    const DELIVERED: &str = "the server answers the proxy";
    let mut requests = BufReader::new(client);
    loop {
        let request = R::read(&mut requests)?;
        let (call, bytes) = (request.describe(), request.bytes());
        match call.and_then(|(name, effect)| injector.fault_for(&name, effect)) {
            None => server.write_all(&bytes)?,
            Some(Fault::LoseAnswer) => return request.deliver_aside(target),
            Some(Fault::Delay) => {
                let client = client.try_clone()?;
                injector
                    .deliver_late(move || request.deliver_late(&client, target).expect(DELIVERED));
            }
            Some(Fault::Repeat) => {
                request.deliver_aside(target)?;
                server.write_all(&bytes)?;
            }
            Some(Fault::RepeatLate) => {
                injector.repeat_after_each_phase(move || {
                    request.deliver_aside(target).expect(DELIVERED)
                });
                server.write_all(&bytes)?;
            }
            Some(fault) => request.reject(fault, client, server)?,
        }
    }
}
