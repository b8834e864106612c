//! Three processes share the shards, while they are killed, paused and replaced.

use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, io, thread};

use pagewake_tests::network::{Nats, eventually, signal};
use serde_json::json;

use crate::support::{Bus, add_up, consumer};

const LEASE: Duration = Duration::from_secs(1);
const NODE: &str = "PAGEWAKE_TEST_NODE";

#[test]
#[ignore = "this is no test, but the program that the nodes of the others run"]
fn node() {
    let Ok(settings) = env::var(NODE) else {
        return;
    };
    let (source, log, partitions, directory): (String, String, u32, String) =
        serde_json::from_str(&settings).unwrap();
    // It must not outlive a test that is killed.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    let consumer = consumer(&source, &log, partitions).directory(directory);
    consumer.lease(LEASE).run(add_up).unwrap();
}

struct Process(Child);

impl Process {
    fn start(bus: &Bus, name: usize) -> Self {
        Self::start_with(bus, name, Stdio::inherit())
    }

    fn start_with(bus: &Bus, name: usize, stderr: Stdio) -> Self {
        let directory = bus.directory.path().join(name.to_string());
        let settings = json!([
            bus.source(),
            bus.nats.url("totals"),
            bus.partitions,
            directory
        ]);
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "faults::node", "--ignored", "--nocapture"]);
        command
            .env(NODE, settings.to_string())
            .stdin(Stdio::piped())
            .stderr(stderr)
            .stdout(Stdio::null());
        Self(command.spawn().unwrap())
    }

    fn kill(&mut self) {
        assert_eq!(self.0.try_wait().unwrap(), None, "a node ended by itself");
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Each round has one kill. Every other round has a pause as well, and some of the rest delete a
/// running node's directory. A fault comes while the nodes are at work on orders just sent.
fn stays_exact(bus: &Bus, messages: u64, kills: u64) {
    let mut random = fastrand::Rng::with_seed(kills);
    let mut names = [0, 1, 2];
    let mut nodes = names.map(|name| Process::start(bus, name));
    let (mut sent, steps) = (0, 2 * kills + 1);
    let mut send = |step: u64| {
        let end = messages * (step + 1) / steps;
        bus.send(std::mem::replace(&mut sent, end)..end);
        end
    };
    bus.await_results(0..send(0));
    for round in 0..kills {
        let [victim, other] = [0, 1].map(|step| (round as usize + step) % 3);
        send(2 * round + 1);
        thread::sleep(Duration::from_millis(random.u64(..20)));
        nodes[victim].kill();
        let directory = bus.directory.path().join(names[victim].to_string());
        match round % 3 {
            // It comes back before it is missed.
            0 => {}
            1 if directory.exists() => fs::remove_dir_all(directory).unwrap(),
            // Another joins in its place.
            _ => names[victim] = 3 + round as usize,
        }
        nodes[victim] = Process::start(bus, names[victim]);
        let sent = send(2 * round + 2);
        if round % 2 == 1 {
            signal(&nodes[other].0, "STOP");
        } else if round % 4 == 2 {
            // It fails if the node makes a file meanwhile, and then leaves a part.
            let _ = fs::remove_dir_all(bus.directory.path().join(names[other].to_string()));
        }
        // So its shards have been taken, and it wakes to find itself fenced.
        bus.await_results(0..sent);
        signal(&nodes[other].0, "CONT");
    }
    bus.await_exact(0..messages);
    for node in &mut nodes {
        // Waiting would close it.
        let _input = node.0.stdin.take();
        signal(&node.0, "TERM");
        assert!(node.0.wait().unwrap().success());
    }
    bus.assert_exact(0..messages);
}

fn cluster(partitions: u32) -> Bus {
    // The logs are on disk. With the orders there too, each would cost three syncs.
    let settings = json!({ "num_replicas": 3, "storage": "memory" });
    Bus::jetstream(Nats::cluster(), partitions, settings)
}

#[test]
fn jetstream_totals_and_results_are_exact() {
    stays_exact(&cluster(6), 18_000, 4);
}

#[test]
fn kafka_totals_and_results_are_exact() {
    stays_exact(&Bus::kafka(6), 18_000, 4);
}

#[test]
#[ignore = "it takes minutes: run `make consumer-faults`"]
fn a_million_messages_through_fifty_kills() {
    stays_exact(&cluster(16), 1_000_000, 50);
}

#[test]
fn run_prints_why_a_shard_stops_and_ends_at_a_second_signal() {
    let mut bus = Bus::nats(2);
    bus.send(0..20);
    bus.send_raw([(1, b"not JSON".to_vec())]);
    let path = bus.directory.path().join("stderr");
    let mut node = Process::start_with(&bus, 0, fs::File::create(&path).unwrap().into());
    eventually("the error", || {
        let printed = fs::read_to_string(&path).unwrap();
        printed
            .contains("shard 1 of totals: the message at offset 21")
            .then_some(())
    });
    bus.await_exact(0..20);
    // Closing a store now waits for its log.
    bus.nats.kill_all();
    signal(&node.0, "TERM");
    signal(&node.0, "INT");
    let status = eventually("its end", || node.0.try_wait().unwrap());
    assert!(matches!(status.code(), Some(130 | 143)), "{status}");
}
