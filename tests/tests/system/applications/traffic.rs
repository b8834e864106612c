//! Writes to a web application while its workers, and then its whole node, are killed.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use pagewake_tests::network::unused_port;

use super::project::Project;

const CLIENTS: usize = 8;
const MIN_KILLS: usize = 6;
const PATIENCE: Duration = Duration::from_secs(180);
/// Node's cluster may never answer a connection that it was handing to a worker as that one died.
const CLIENT_PATIENCE: Duration = Duration::from_secs(3);

/// `serve` starts a server with its store in `store`. `POST /orders` must save the request's body, and
/// `GET /orders` list those. Leaves the project on the second node, and returns what the servers printed.
pub fn lose_a_node_amid_writes(project: &mut Project, serve: &str, migrate: &str) -> String {
    let server = Server::start(project, serve);
    let traffic = Traffic::start(server.port);
    // Enough for one of four workers to reach a limit of 50 requests.
    traffic.await_more(project, 250);

    let mut migration = project.shell(migrate).spawn().unwrap();
    let mut kills = 0;
    wait_until(project, || {
        kills += usize::from(server.kill_a_worker());
        traffic.await_more(project, 40);
        migration.try_wait().unwrap().is_some() && kills >= MIN_KILLS
    });
    let migration = migration.wait_with_output().unwrap();
    assert!(migration.status.success(), "{migration:?}");
    let refused = traffic.answers.lock().unwrap().refused.clone();
    assert!(refused.is_empty(), "{refused:?}: {}", printed(project));

    // The requests that are under way may fail with it.
    assert!(kill(&[&owner(project)]));
    traffic.await_more(project, 100);

    assert!(kill(&[&server.group(), &owner(project)]));
    let acknowledged = traffic.stop();
    drop(server);
    project.run("rm -r store && cp -r . ../second && rm -r ../first");

    project.node = "second";
    let server = Server::start(project, serve);
    let (status, body) = request(server.port, "GET", "", PATIENCE).unwrap();
    assert_eq!(status, 200, "{}", printed(project));
    let kept: HashSet<_> = body.lines().collect();
    let lost = Vec::from_iter(
        acknowledged
            .iter()
            .filter(|item| !kept.contains(item.as_str())),
    );
    assert!(lost.is_empty(), "of {}, lost {lost:?}", acknowledged.len());
    assert_eq!(
        request(server.port, "POST", "more", PATIENCE).unwrap().0,
        200
    );
    printed(project)
}

fn printed(project: &Project) -> String {
    fs::read_to_string(project.sandbox.path("printed")).unwrap()
}

fn wait_until(project: &Project, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "{}", printed(project));
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn owner(project: &Project) -> String {
    let lock = fs::read_to_string(project.path("store/lock")).unwrap();
    lock.split_whitespace().nth(1).unwrap().into()
}

fn kill(processes: &[&str]) -> bool {
    let mut kill = Command::new("kill");
    let output = kill.args(["-KILL", "--"]).args(processes).output();
    output.unwrap().status.success()
}

/// The status and the body, or nothing if the connection broke or stayed silent.
fn request(port: u16, method: &str, body: &str, patience: Duration) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    stream.set_read_timeout(Some(patience)).unwrap();
    let length = body.len();
    let request = format!(
        "{method} /orders HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: {length}\r\n\r\n{body}"
    );
    stream.write_all(request.as_bytes()).ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}

struct Server {
    master: Child,
    port: u16,
}

impl Server {
    fn start(project: &Project, serve: &str) -> Self {
        let port = unused_port();
        let mut options = File::options();
        let log = options.create(true).append(true);
        let log = log.open(project.sandbox.path("printed")).unwrap();
        let mut command = project.shell(&format!("exec {serve}"));
        (command.process_group(0))
            .env("PORT", port.to_string())
            .env("GUNICORN_CMD_ARGS", format!("--bind 127.0.0.1:{port}"))
            // gunicorn puts a control socket there.
            .env("XDG_RUNTIME_DIR", project.path(""))
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let master = command.spawn().unwrap();
        let mut server = Self { master, port };
        wait_until(project, || {
            let status = server.master.try_wait().unwrap();
            assert!(status.is_none(), "{}", printed(project));
            request(port, "GET", "", PATIENCE).is_some()
        });
        server
    }

    fn group(&self) -> String {
        format!("-{}", self.master.id())
    }

    /// False if the chosen one has just ended by itself.
    fn kill_a_worker(&self) -> bool {
        let mut children = Command::new("pgrep");
        let children = children.args(["-P", &self.master.id().to_string()]);
        let workers = String::from_utf8(children.output().unwrap().stdout).unwrap();
        fastrand::choice(Vec::from_iter(workers.lines())).is_some_and(|worker| kill(&[worker]))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        kill(&[&self.group()]);
        let _ = self.master.wait();
    }
}

#[derive(Default)]
struct Answers {
    acknowledged: Vec<String>,
    /// Each status but 200.
    refused: Vec<u16>,
}

#[derive(Default)]
struct Traffic {
    answers: Arc<Mutex<Answers>>,
    should_stop: Arc<AtomicBool>,
    clients: Vec<JoinHandle<()>>,
}

impl Traffic {
    fn start(port: u16) -> Self {
        let mut traffic = Self::default();
        for client in 0..CLIENTS {
            let (answers, should_stop) = (traffic.answers.clone(), traffic.should_stop.clone());
            traffic.clients.push(std::thread::spawn(move || {
                for number in (0..).take_while(|_| !should_stop.load(Ordering::SeqCst)) {
                    let item = format!("{client}-{number}");
                    match request(port, "POST", &item, CLIENT_PATIENCE) {
                        Some((200, _)) => answers.lock().unwrap().acknowledged.push(item),
                        Some((status, _)) => answers.lock().unwrap().refused.push(status),
                        None => std::thread::sleep(Duration::from_millis(10)),
                    }
                }
            }));
        }
        traffic
    }

    fn await_more(&self, project: &Project, writes: usize) {
        let count = || self.answers.lock().unwrap().acknowledged.len();
        let goal = count() + writes;
        wait_until(project, || count() >= goal);
    }

    /// Returns each item that got a 200.
    fn stop(mut self) -> Vec<String> {
        self.should_stop.store(true, Ordering::SeqCst);
        self.clients
            .drain(..)
            .for_each(|client| client.join().unwrap());
        std::mem::take(&mut self.answers.lock().unwrap().acknowledged)
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.should_stop.store(true, Ordering::SeqCst);
    }
}
