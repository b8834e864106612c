//! A TCP proxy that makes a network slow, silent or lossy.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::ports::unused_port;

const HTTP_METHODS: [&str; 5] = ["GET /", "HEAD /", "PUT /", "POST /", "DELETE /"];

/// Stands between clients and one port.
pub struct Proxy {
    /// Where clients connect.
    pub port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    target: u16,
    sockets: Vec<Arc<TcpStream>>,
    down: bool,
    stopped: bool,
    delay: Duration,
    http_latency: Duration,
    trigger: Option<Vec<u8>>,
    lost_answers: usize,
    requests: Option<Vec<u8>>,
    silent: bool,
    /// How many silences have ended. A connection from before the last one stays dead.
    silences: usize,
    bits_per_second: Option<u64>,
    /// When the bytes accepted so far will have passed, to the server and from it.
    busy_until: [Option<Instant>; 2],
    replacement: Option<(Vec<u8>, Vec<u8>)>,
}

impl Proxy {
    /// Forwards to `target` on 127.0.0.1.
    pub fn to(target: u16) -> Self {
        let port = unused_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let state = Arc::<Mutex<State>>::default();
        state.lock().unwrap().target = target;
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                if state.stopped {
                    return;
                }
                if !state.down
                    && let Ok(server) = TcpStream::connect(("127.0.0.1", state.target))
                {
                    state.sockets.retain(|socket| Arc::strong_count(socket) > 1);
                    let sockets = connect(&shared, state.silences, client, server);
                    state.sockets.extend(sockets);
                }
            }
        });
        Self { port, state }
    }

    /// Forwards later connections to another port.
    pub fn redirect(&self, target: u16) {
        self.state.lock().unwrap().target = target;
    }

    /// Drops every open connection.
    pub fn cut(&self) {
        for socket in self.state.lock().unwrap().sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// While it is down, it drops every connection, old or new.
    pub fn set_down(&self, down: bool) {
        self.state.lock().unwrap().down = down;
        if down {
            self.cut();
        }
    }

    /// While it is silent, it discards every byte and closes nothing. The connections of that time
    /// stay so afterwards, as behind a firewall that has forgotten them.
    pub fn set_silent(&self, silent: bool) {
        let mut state = self.state.lock().unwrap();
        state.silences += usize::from(state.silent && !silent);
        state.silent = silent;
    }

    /// Limits each direction, for all connections together.
    pub fn set_rate(&self, bits_per_second: u64) {
        self.state.lock().unwrap().bits_per_second = Some(bits_per_second);
    }

    /// Replaces one text in requests by another of the same length. `None` ends that.
    pub fn set_replacement(&self, texts: Option<(&str, &str)>) {
        self.state.lock().unwrap().replacement = texts.map(|(from, to)| (from.into(), to.into()));
    }

    /// Holds back each piece of an answer for this long.
    pub fn set_delay(&self, delay: Duration) {
        self.state.lock().unwrap().delay = delay;
    }

    /// Holds back each HTTP request for this long, however large it or its answer is.
    pub fn set_http_latency(&self, latency: Duration) {
        self.state.lock().unwrap().http_latency = latency;
    }

    /// Delivers the next request that contains `text`, and drops the connection in place of the answer.
    pub fn lose_answer_to(&self, text: &str) {
        self.state.lock().unwrap().trigger = Some(text.into());
    }

    /// How many answers have been dropped that way.
    pub fn lost_answers(&self) -> usize {
        self.state.lock().unwrap().lost_answers
    }

    /// What clients send while `work` runs.
    pub fn requests_during(&self, work: impl FnOnce()) -> String {
        self.state.lock().unwrap().requests = Some(Vec::new());
        work();
        let requests = self.state.lock().unwrap().requests.take().unwrap();
        String::from_utf8_lossy(&requests).into()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().stopped = true;
        self.cut();
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn connect(
    state: &Arc<Mutex<State>>,
    silences: usize,
    client: TcpStream,
    server: TcpStream,
) -> [Arc<TcpStream>; 2] {
    let (client, server) = (Arc::new(client), Arc::new(server));
    let pump = |direction, from: &Arc<TcpStream>, to: &Arc<TcpStream>| Pump {
        state: state.clone(),
        silences,
        direction,
        from: from.clone(),
        to: to.clone(),
    };
    let doomed = Arc::<AtomicBool>::default();
    let (upward_state, upward_doomed) = (state.clone(), doomed.clone());
    pump(0, &client, &server).start(move |bytes| {
        let mut state = upward_state.lock().unwrap();
        if let Some(requests) = &mut state.requests {
            requests.extend(&*bytes);
        }
        if let Some((from, to)) = &state.replacement {
            while let Some(start) = find(bytes, from) {
                bytes[start..][..from.len()].copy_from_slice(to);
            }
        }
        if (state.trigger.take_if(|text| find(bytes, text).is_some())).is_some() {
            upward_doomed.store(true, Ordering::SeqCst);
        }
        let latency = state.http_latency;
        drop(state);
        if (HTTP_METHODS.iter()).any(|method| bytes.starts_with(method.as_bytes())) {
            thread::sleep(latency);
        }
        true
    });
    let state = state.clone();
    pump(1, &server, &client).start(move |_| {
        let delay = state.lock().unwrap().delay;
        thread::sleep(delay);
        let doomed = doomed.load(Ordering::SeqCst);
        state.lock().unwrap().lost_answers += usize::from(doomed);
        !doomed
    });
    [client, server]
}

fn find(bytes: &[u8], text: &[u8]) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text)
}

/// One direction of one connection.
struct Pump {
    state: Arc<Mutex<State>>,
    silences: usize,
    direction: usize,
    from: Arc<TcpStream>,
    to: Arc<TcpStream>,
}

impl Pump {
    /// Copies bytes for as long as `pass` lets them through.
    fn start(self, pass: impl Fn(&mut [u8]) -> bool + Send + 'static) {
        thread::spawn(move || {
            let _ = self.to.set_nodelay(true);
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = (&*self.from).read(&mut buffer) {
                let bytes = &mut buffer[..length];
                if !self.is_silent() && (!pass(bytes) || self.send(bytes).is_err()) {
                    break;
                }
            }
            let _ = self.from.shutdown(Shutdown::Both);
            if !self.is_silent() {
                let _ = self.to.shutdown(Shutdown::Both);
            }
        });
    }

    fn is_silent(&self) -> bool {
        let state = self.state.lock().unwrap();
        state.silent || state.silences != self.silences
    }

    fn send(&self, bytes: &[u8]) -> std::io::Result<()> {
        let Some(rate) = self.state.lock().unwrap().bits_per_second else {
            return (&*self.to).write_all(bytes);
        };
        // A sleep for much less than a millisecond would overshoot, and slow a fast link.
        let piece_bytes = (rate as usize / 8000).max(8 << 10);
        bytes.chunks(piece_bytes).try_for_each(|piece| {
            let duration = Duration::from_secs_f64(piece.len() as f64 * 8.0 / rate as f64);
            let now = Instant::now();
            let mut state = self.state.lock().unwrap();
            let end = state.busy_until[self.direction].get_or_insert(now);
            *end = now.max(*end) + duration;
            let pause = *end - now;
            drop(state);
            thread::sleep(pause);
            (&*self.to).write_all(piece)
        })
    }
}
