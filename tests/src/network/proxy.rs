//! A TCP proxy that drops connections and acknowledgements.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::unused_port;

/// Stands between clients and one port.
pub struct Proxy {
    /// Where clients connect.
    pub port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    sockets: Vec<Arc<TcpStream>>,
    down: bool,
    stopped: bool,
    delay: Duration,
    trigger: Option<Vec<u8>>,
    lost_answers: usize,
    requests: Option<Vec<u8>>,
}

impl Proxy {
    /// Forwards to `target` on 127.0.0.1.
    pub fn to(target: u16) -> Self {
        let port = unused_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                if state.stopped {
                    return;
                }
                if !state.down
                    && let Ok(server) = TcpStream::connect(("127.0.0.1", target))
                {
                    state.sockets.retain(|socket| Arc::strong_count(socket) > 1);
                    state.sockets.extend(connect(&shared, client, server));
                }
            }
        });
        Self { port, state }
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

    /// Holds back each piece of an answer for this long.
    pub fn set_delay(&self, delay: Duration) {
        self.state.lock().unwrap().delay = delay;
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

fn connect(state: &Arc<Mutex<State>>, client: TcpStream, server: TcpStream) -> [Arc<TcpStream>; 2] {
    let (client, server) = (Arc::new(client), Arc::new(server));
    let doomed = Arc::<AtomicBool>::default();
    let (upward_state, upward_doomed) = (state.clone(), doomed.clone());
    pump(&client, &server, move |bytes| {
        let mut state = upward_state.lock().unwrap();
        if let Some(requests) = &mut state.requests {
            requests.extend(bytes);
        }
        let matches = |text: &mut Vec<u8>| bytes.windows(text.len()).any(|window| window == text);
        if state.trigger.take_if(matches).is_some() {
            upward_doomed.store(true, Ordering::SeqCst);
        }
        true
    });
    let state = state.clone();
    pump(&server, &client, move |_| {
        let delay = state.lock().unwrap().delay;
        thread::sleep(delay);
        let doomed = doomed.load(Ordering::SeqCst);
        state.lock().unwrap().lost_answers += usize::from(doomed);
        !doomed
    });
    [client, server]
}

/// Copies bytes for as long as `pass` lets them through.
fn pump(from: &Arc<TcpStream>, to: &Arc<TcpStream>, pass: impl Fn(&[u8]) -> bool + Send + 'static) {
    let (from, to) = (from.clone(), to.clone());
    thread::spawn(move || {
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = (&*from).read(&mut buffer) {
            if !pass(&buffer[..length]) || (&*to).write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = from.shutdown(Shutdown::Both);
        let _ = to.shutdown(Shutdown::Both);
    });
}
