//! NATS, alone or as a cluster of three.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use async_nats::{Client, ConnectOptions};
use pagewake_recoverylog::runtime::block_on;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::daemon::{Daemon, eventually, installed, unused_port};

const SHIPPED_CONFIGURATION: &str = include_str!("../../../deploy/nats/node.conf");

/// Running NATS servers. `PAGEWAKE_NATS_SERVER` names another build of the program to test with.
pub struct Nats {
    nodes: Vec<Daemon>,
    /// Where each node listens for clients.
    pub ports: Vec<u16>,
    /// Whether they sync before they acknowledge.
    pub syncs: bool,
    directory: TempDir,
}

impl Nats {
    /// One server with JetStream.
    pub fn single() -> Self {
        Self::configured("jetstream { store_dir: data }")
    }

    /// One server with this configuration, in which relative paths are temporary.
    pub fn configured(configuration: &str) -> Self {
        let mut nats = Self::new(1, false);
        let listen = format!("listen: 127.0.0.1:{}\n", nats.ports[0]);
        nats.start_node(&(listen + configuration), &[]);
        nats
    }

    /// Three servers with the configuration in `deploy/nats`, once they have a leader.
    pub fn cluster() -> Self {
        let version = Command::new(program()).arg("--version").output();
        let is_old = version.is_ok_and(|output| output.stdout.starts_with(b"nats-server: v2.9."));
        let mut nats = Self::new(3, !is_old);
        // Clients would otherwise learn the way round a proxy.
        let mut configuration =
            SHIPPED_CONFIGURATION.replace("cluster {", "cluster {\nno_advertise: true");
        if is_old {
            eprintln!("NATS 2.9 has no sync_interval: this cluster does not sync");
            configuration = configuration.replace("sync_interval: always", "");
        }
        let peers = [(); 3].map(|()| format!("127.0.0.1:{}", unused_port()));
        for (node, peer) in peers.iter().enumerate() {
            let variables = [
                ("NODE_NAME", format!("n{node}")),
                ("NODE_STORE", format!("data{node}")),
                ("NODE_CLIENTS", format!("127.0.0.1:{}", nats.ports[node])),
                ("NODE_PEERS", peer.clone()),
                ("ROUTE_1", format!("nats://{}", peers[0])),
                ("ROUTE_2", format!("nats://{}", peers[1])),
                ("ROUTE_3", format!("nats://{}", peers[2])),
            ];
            nats.start_node(&configuration, &variables);
        }
        // A leader alone is not enough: it must also have heard from both of the others.
        let client = nats.client();
        eventually("the cluster to form", || {
            let probe = json!({ "name": "formed", "num_replicas": 3, "storage": "memory" });
            client
                .api("STREAM.CREATE.formed", probe)
                .get("config")
                .map(drop)
        });
        client.api("STREAM.DELETE.formed", Value::Null);
        nats
    }

    fn new(nodes: usize, syncs: bool) -> Self {
        Self {
            nodes: Vec::new(),
            ports: (0..nodes).map(|_| unused_port()).collect(),
            syncs,
            directory: TempDir::new().unwrap(),
        }
    }

    fn start_node(&mut self, configuration: &str, variables: &[(&str, String)]) {
        let directory = self.directory.path();
        fs::write(directory.join("node.conf"), configuration).unwrap();
        let mut command = Command::new(program());
        command
            .args(["-c", "node.conf"])
            .current_dir(directory)
            .envs(variables.to_vec());
        let output = directory.join(format!("output{}", self.nodes.len()));
        let mut node = Daemon::start(command, output);
        node.wait_until(is_ready);
        self.nodes.push(node);
    }

    /// The URL of the log `name`.
    pub fn url(&self, name: &str) -> String {
        Self::url_at(&self.ports, name)
    }

    /// The same, by way of other ports.
    pub fn url_at(ports: &[u16], name: &str) -> String {
        let servers: Vec<_> = ports
            .iter()
            .map(|port| format!("127.0.0.1:{port}"))
            .collect();
        format!("nats://{}/{name}", servers.join(","))
    }

    /// Kills a node with SIGKILL.
    pub fn kill(&mut self, node: usize) {
        self.nodes[node].kill();
    }

    /// Starts a node again, on the data that it had.
    pub fn restart(&mut self, node: usize) {
        self.nodes[node].restart();
        self.nodes[node].wait_until(is_ready);
    }

    /// The node that leads a stream, once there is one and the others have caught up with it.
    pub fn settled_leader(&self, stream: &str) -> usize {
        let client = self.client();
        eventually("a stream to settle", || {
            let info = client.api(&format!("STREAM.INFO.{stream}"), Value::Null);
            let replicas = info["cluster"]["replicas"].as_array()?;
            let leader = info["cluster"]["leader"].as_str()?[1..].parse().ok();
            leader.filter(|_| replicas.iter().all(|replica| replica["current"] == true))
        })
    }

    /// A connection without credentials.
    pub fn client(&self) -> NatsClient {
        NatsClient::connect(&self.ports)
    }
}

fn program() -> PathBuf {
    env::var_os("PAGEWAKE_NATS_SERVER")
        .map_or_else(|| installed("nats", "nats-server"), PathBuf::from)
}

fn is_ready(node: &Daemon) -> bool {
    node.output().contains("Server is ready")
}

/// A plain NATS client, to look at or meddle with what Pagewake stores.
pub struct NatsClient(pub Client);

impl NatsClient {
    /// Connects to any one of these ports.
    pub fn connect(ports: &[u16]) -> Self {
        let servers: Vec<_> = ports
            .iter()
            .map(|port| format!("127.0.0.1:{port}"))
            .collect();
        let options = ConnectOptions::new().request_timeout(Some(Duration::from_secs(2)));
        Self(block_on(options.connect(servers)).unwrap())
    }

    /// Calls the JetStream API. No answer is `null`.
    pub fn api(&self, call: &str, body: Value) -> Value {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        self.request(format!("$JS.API.{call}"), body)
    }

    /// Sends a request whose answer is JSON. No answer is `null`.
    pub fn request(&self, subject: String, body: String) -> Value {
        let client = self.0.clone();
        let answer = block_on(async move { client.request(subject, body.into()).await });
        answer.map_or(Value::Null, |answer| {
            serde_json::from_slice(&answer.payload).unwrap()
        })
    }
}
