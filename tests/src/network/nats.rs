//! NATS, alone or as a cluster of three.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::daemon::{Daemon, await_servers, cache, installed};
use super::monitor::replica_state;
use super::nats_client::{NatsClient, addresses};
use super::ports::unused_port;
use super::proxy::Proxy;
use crate::process::run;

const SINGLE: &str = include_str!("../../../deploy/nats/single.conf");
const NODE: &str = include_str!("../../../deploy/nats/node.conf");

/// Running NATS servers. `PAGEWAKE_NATS_SERVER` names another build of the program to test with.
pub struct Nats {
    nodes: Vec<Daemon>,
    /// Where each node listens for clients.
    pub ports: Vec<u16>,
    /// Where each node answers HTTP requests for its state.
    pub monitors: Vec<u16>,
    /// What [`Self::url`] ends with.
    query: String,
    configurations: Vec<String>,
    /// The nodes at both ends of each route that can be cut.
    routes: Vec<([usize; 2], Proxy)>,
    directory: TempDir,
}

#[derive(Clone, Copy, PartialEq)]
enum Routes {
    Direct,
    Advertised,
    Proxied,
}

impl Nats {
    /// One server, with `deploy/nats/single.conf` as it is.
    pub fn single() -> Self {
        Self::single_with(str::to_owned)
    }

    /// One server, with an edited `deploy/nats/single.conf`.
    pub fn single_with(edit: impl FnOnce(&str) -> String) -> Self {
        let mut nats = Self::new(1);
        nats.start_node(edit(SINGLE), &[], &[]);
        nats.await_ready(0);
        nats
    }

    /// One server with this configuration, in which relative paths are temporary. It syncs unless
    /// that sets `sync_interval`, and its [`Self::url`] names its monitoring port.
    pub fn configured(configuration: &str) -> Self {
        let mut nats = Self::single_with(|_| match configuration.contains("sync_interval") {
            true => configuration.into(),
            false => configuration.replace("jetstream {", "jetstream { sync_interval: always\n"),
        });
        nats.query = format!("?monitor=http://127.0.0.1:{}", nats.monitors[0]);
        nats
    }

    /// Three servers with `deploy/nats/node.conf` as it is, once they can hold a stream.
    pub fn cluster() -> Self {
        Self::cluster_with(str::to_owned)
    }

    /// Three servers, with an edited `deploy/nats/node.conf`.
    pub fn cluster_with(edit: impl FnOnce(&str) -> String) -> Self {
        Self::start_cluster(&edit(NODE), Routes::Direct)
    }

    /// As [`Self::cluster`], but clients are told of all servers, and so of the way round a proxy.
    pub fn advertising_cluster() -> Self {
        Self::start_cluster(NODE, Routes::Advertised)
    }

    /// As [`Self::cluster`], with a proxy in each route, for [`Self::set_isolated`].
    pub fn partitionable_cluster() -> Self {
        Self::start_cluster(NODE, Routes::Proxied)
    }

    fn start_cluster(configuration: &str, kind: Routes) -> Self {
        let mut nats = Self::new(3);
        let peers = [(); 3].map(|()| unused_port());
        for node in 0..3 {
            let mut configuration = configuration.to_owned();
            let mut routes = peers;
            if kind == Routes::Proxied {
                // The servers would otherwise tell each other the way round the proxies.
                let nowhere = format!("cluster {{\nadvertise: \"127.0.0.1:{}\"", unused_port());
                configuration = configuration.replace("cluster {", &nowhere);
                for other in (0..3).filter(|other| *other != node) {
                    let proxy = Proxy::to(peers[other]);
                    routes[other] = proxy.port;
                    nats.routes.push(([node, other], proxy));
                }
            }
            let variables = [
                ("NODE_NAME", format!("n{node}")),
                ("NODE_STORE", format!("nats-data/{node}")),
                ("NODE_CLIENTS", format!("127.0.0.1:{}", nats.ports[node])),
                ("NODE_PEERS", format!("127.0.0.1:{}", peers[node])),
                ("ROUTE_1", format!("nats://127.0.0.1:{}", routes[0])),
                ("ROUTE_2", format!("nats://127.0.0.1:{}", routes[1])),
                ("ROUTE_3", format!("nats://127.0.0.1:{}", routes[2])),
            ];
            let flags = (kind != Routes::Advertised).then_some("--no_advertise");
            nats.start_node(configuration, flags.as_slice(), &variables);
        }
        (0..3).for_each(|node| nats.await_ready(node));
        nats.await_cluster();
        nats
    }

    /// A leader alone is not enough: it must also have heard from both of the others.
    fn await_cluster(&self) {
        let client = self.client();
        await_servers(&self.nodes, "the cluster to form", || {
            let probe = json!({ "name": "formed", "num_replicas": 3, "storage": "memory" });
            let answer = client.api("STREAM.CREATE.formed", probe);
            answer.get("config").map(drop).ok_or(answer.to_string())
        });
        client.api("STREAM.DELETE.formed", Value::Null);
    }

    fn new(nodes: usize) -> Self {
        Self {
            nodes: Vec::new(),
            ports: (0..nodes).map(|_| unused_port()).collect(),
            monitors: (0..nodes).map(|_| unused_port()).collect(),
            query: String::new(),
            configurations: Vec::new(),
            routes: Vec::new(),
            directory: TempDir::new().unwrap(),
        }
    }

    fn start_node(&mut self, configuration: String, flags: &[&str], variables: &[(&str, String)]) {
        let node = self.nodes.len();
        self.configurations.push(configuration);
        self.configure(node, str::to_owned);
        let mut command = Command::new(program());
        command
            .args(["--config", &format!("{node}.conf"), "--addr", "127.0.0.1"])
            .args(["--port", &self.ports[node].to_string()])
            .args(["--http_port", &self.monitors[node].to_string()])
            .args(flags)
            .current_dir(&self.directory)
            .envs(variables.to_vec());
        // NATS 2.10.27 starts the goroutine that sends its Raft messages just before it stores the
        // account that this needs. If the goroutine wins that race, as it can on a busy machine, the
        // server never votes or replicates. With one thread, the goroutine has to wait its turn.
        if env::var_os("GOMAXPROCS").is_none() {
            command.env("GOMAXPROCS", "1");
        }
        let output = self.directory.path().join(format!("output{node}"));
        self.nodes.push(Daemon::start(command, output));
    }

    fn await_ready(&self, node: usize) {
        let node = &self.nodes[node];
        node.wait_until(|| match node.output().contains("Server is ready") {
            true => Ok(()),
            false => Err("it has not said that it is ready".into()),
        });
    }

    /// The URL of the log `name`.
    pub fn url(&self, name: &str) -> String {
        Self::url_at(&self.ports, name) + &self.query
    }

    /// The same, by way of other ports.
    pub fn url_at(ports: &[u16], name: &str) -> String {
        format!("nats://{}/{name}", addresses(ports).join(","))
    }

    /// Kills a node with SIGKILL.
    pub fn kill(&mut self, node: usize) {
        self.nodes[node].kill();
    }

    /// Starts a node again, on the ports and the data that it had.
    pub fn restart(&mut self, node: usize) {
        self.nodes[node].restart();
        self.await_ready(node);
    }

    /// Kills a node, and starts the newest NATS on its ports and data.
    pub fn upgrade(&mut self, node: usize) {
        self.nodes[node].restart_as(&cache().join("nats-newest/bin/nats-server"));
        self.await_ready(node);
    }

    /// Kills every node with SIGKILL.
    pub fn kill_all(&mut self) {
        self.nodes.iter_mut().for_each(Daemon::kill);
    }

    /// Starts every node again. A cluster then takes some seconds to elect its leaders.
    pub fn restart_all(&mut self) {
        self.kill_all();
        self.nodes.iter_mut().for_each(Daemon::restart);
        (0..self.nodes.len()).for_each(|node| self.await_ready(node));
    }

    /// Sends a signal, such as `STOP` or `CONT`, to a node.
    pub fn signal(&self, node: usize, name: &str) {
        self.nodes[node].signal(name);
    }

    /// Cuts a node of a [`Self::partitionable_cluster`] off from the others. Clients still reach it.
    pub fn set_isolated(&self, node: usize, isolated: bool) {
        assert!(!self.routes.is_empty());
        for (_, proxy) in self.routes.iter().filter(|(ends, _)| ends.contains(&node)) {
            proxy.set_down(isolated);
        }
    }

    /// Copies the data of all nodes, for [`Self::restore_backup`]. No write may be under way.
    pub fn back_up(&self) {
        replace_directory(self.directory.path(), "nats-data", "backup");
    }

    /// Restarts every node from the backup, so that they lose what they have stored since.
    pub fn restore_backup(&mut self) {
        self.kill_all();
        replace_directory(self.directory.path(), "backup", "nats-data");
        self.restart_all();
    }

    /// Gives a node an edited copy of its first configuration, from its next restart on.
    pub fn configure(&self, node: usize, edit: impl FnOnce(&str) -> String) {
        let path = self.directory.path().join(format!("{node}.conf"));
        fs::write(path, edit(&self.configurations[node])).unwrap();
    }

    /// Limits what the account may store, counting every replica, while the servers run.
    pub fn set_account_quota(&self, bytes: Option<u64>) {
        let limit = bytes.map_or(-1, |bytes| bytes as i64);
        for (node, daemon) in self.nodes.iter().enumerate() {
            let reloads = || daemon.output().matches("Reloaded server conf").count();
            let before = reloads();
            let limited = format!("jetstream: {{ max_file: {limit} }}");
            self.configure(node, |text| text.replace("jetstream: enabled", &limited));
            daemon.signal("HUP");
            await_servers(&self.nodes, "a reload", || {
                (reloads() > before).then_some(()).ok_or_else(String::new)
            });
        }
    }

    /// Changes some settings of a stream. `{ "max_bytes": N }` is a quota, and -1 lifts it.
    pub fn update_stream(&self, stream: &str, changes: Value) {
        let client = self.client();
        await_servers(&self.nodes, "a stream to change", || {
            let mut info = client.api(&format!("STREAM.INFO.{stream}"), Value::Null);
            let Some(settings) = info["config"].as_object_mut() else {
                return Err(info.to_string());
            };
            settings.extend(changes.as_object().unwrap().clone());
            let answer = client.api(&format!("STREAM.UPDATE.{stream}"), info["config"].take());
            answer.get("config").map(drop).ok_or(answer.to_string())
        });
    }

    /// The node that leads a stream, once there is one and the others have caught up with it.
    pub fn settled_leader(&self, stream: &str) -> usize {
        let client = self.client();
        await_servers(&self.nodes, "a stream to settle", || {
            let info = client.api(&format!("STREAM.INFO.{stream}"), Value::Null);
            let leader = || {
                let replicas = info["cluster"]["replicas"].as_array()?;
                let leader = info["cluster"]["leader"].as_str()?[1..].parse().ok();
                leader.filter(|_| replicas.iter().all(|replica| replica["current"] == true))
            };
            leader().ok_or_else(|| info.to_string())
        })
    }

    /// The state of one node's own copy of a stream, or `null`.
    pub fn replica_state(&self, node: usize, stream: &str) -> Value {
        replica_state(self.monitors[node], stream)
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

fn replace_directory(parent: &Path, source: &str, target: &str) {
    let _ = fs::remove_dir_all(parent.join(target));
    let mut copy = Command::new("cp");
    run(copy.args(["-a", source, target]).current_dir(parent), "");
}
