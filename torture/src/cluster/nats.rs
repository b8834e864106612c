//! Three NATS servers with the shipped configuration, which reach each other only through proxies.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Result, ensure};
use pagewake_tests::network::{ask_monitor, installed, replica_state, unused_port};
use parking_lot::Mutex;
use serde_json::Value;

use super::journal::Journal;
use super::network::{Host, Network};
use super::process::Process;

const CONFIGURATION: &str = include_str!("../../../deploy/nats/node.conf");
pub const SERVERS: usize = 3;

#[derive(Clone, Copy)]
struct Ports {
    clients: u16,
    routes: u16,
    monitor: u16,
    /// Nothing listens here.
    advertised: u16,
}

pub struct Nats {
    pub processes: Vec<Mutex<Process>>,
    ports: Vec<Ports>,
    route_proxies: Vec<String>,
    directory: PathBuf,
}

pub fn oldest_program() -> PathBuf {
    installed("nats", "nats-server")
}

/// `None` if it could not be installed.
pub fn newest_program() -> Option<PathBuf> {
    Some(installed("nats-newest", "nats-server")).filter(|program| program.is_absolute())
}

impl Nats {
    pub fn start(
        program: &Path,
        directory: &Path,
        network: &Arc<Network>,
        journal: &Arc<Journal>,
    ) -> Result<Self> {
        let mut nats = Self {
            processes: Vec::new(),
            ports: (0..SERVERS).map(|_| unused_ports()).collect(),
            route_proxies: Vec::new(),
            directory: directory.into(),
        };
        for server in 0..SERVERS {
            let (host, mut routes) = (Host::Server(server), Vec::new());
            for other in (0..SERVERS).filter(|other| *other != server) {
                let port = network.proxy(host, Host::Server(other), nats.ports[other].routes)?;
                routes.push(format!("\"nats://127.0.0.1:{port}\""));
            }
            nats.route_proxies.push(routes.join(", "));
            let (command, store) = (nats.command(server, program)?, nats.store(server));
            let mut process = Process::new(command, store, host, journal);
            process.start()?;
            nats.processes.push(process.into());
        }
        Ok(nats)
    }

    pub fn client_ports(&self) -> Vec<u16> {
        self.ports.iter().map(|ports| ports.clients).collect()
    }

    fn store(&self, server: usize) -> PathBuf {
        self.directory.join(format!("server{server}"))
    }

    pub fn command(&self, server: usize, program: &Path) -> Result<Command> {
        let (ports, file) = (
            self.ports[server],
            self.store(server).with_extension("conf"),
        );
        let address = |port| format!("127.0.0.1:{port}");
        // The servers would otherwise tell each other, and their clients, the way round the proxies.
        let silent = format!(
            "cluster {{\nno_advertise: true\nadvertise: \"{}\"",
            address(ports.advertised)
        );
        let configuration = (CONFIGURATION.replace("cluster {", &silent))
            .replace("$ROUTE_1, $ROUTE_2, $ROUTE_3", &self.route_proxies[server]);
        let monitor = format!("http: \"{}\"\n", address(ports.monitor));
        std::fs::write(&file, configuration + &monitor)?;
        let mut command = Command::new(program);
        command.arg("--config").arg(file).stdin(Stdio::null());
        command.env("NODE_NAME", format!("n{server}"));
        command.env("NODE_STORE", format!("{:?}", self.store(server)));
        command.env("NODE_CLIENTS", address(ports.clients));
        command.env("NODE_PEERS", address(ports.routes));
        // With more threads, NATS 2.10.27 has a race at start-up: see docs/nats.md.
        command.env("GOMAXPROCS", "1");
        Ok(command)
    }

    /// The state of a server's own copy of a stream.
    pub fn replica_state(&self, server: usize, stream: &str) -> Value {
        replica_state(self.ports[server].monitor, stream)
    }

    /// Whether the server says that it knows a leader of each stream, and has caught up with it.
    pub fn is_healthy(&self, server: usize) -> bool {
        ask_monitor(self.ports[server].monitor, "healthz")["status"] == "ok"
    }

    /// Fails if a server has a route or a client that no fault could reach.
    pub fn check_connections(&self, network: &Network) -> Result<()> {
        for server in 0..SERVERS {
            for (path, field) in [("routez", "routes"), ("connz", "connections")] {
                let answer = ask_monitor(self.ports[server].monitor, path);
                for connection in answer[field].as_array().into_iter().flatten() {
                    let port = connection["port"].as_u64().unwrap_or(0) as u16;
                    ensure!(
                        network.is_proxy_port(port),
                        "server {server} has a connection that avoids the proxies: {connection}"
                    );
                }
            }
        }
        Ok(())
    }
}

fn unused_ports() -> Ports {
    Ports {
        clients: unused_port(),
        routes: unused_port(),
        monitor: unused_port(),
        advertised: unused_port(),
    }
}
