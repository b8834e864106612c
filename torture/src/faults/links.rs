//! The links that each kind of fault breaks.

use super::kinds::Kind;
use super::schedule::Fault;
use crate::cluster::NODES;
use crate::cluster::network::Host;

/// Each link is one direction. There are none for a fault of a process.
pub fn broken_by(fault: &Fault, server: usize, node: usize, servers: usize) -> Vec<(Host, Host)> {
    let except =
        |hosts: &[Host], host| Vec::from_iter(hosts.iter().copied().filter(|h| *h != host));
    let all_servers = Vec::from_iter((0..servers).map(Host::Server));
    let all_nodes = Vec::from_iter((0..NODES).map(Host::Node));
    let (server, node) = (Host::Server(server), Host::Node(node));
    let peers = except(&all_servers, server);
    match fault.kind {
        Kind::IsolateServer | Kind::SlowServer => between(&[server], &peers),
        Kind::OneWayRoutes if fault.is_reversed => one_way(&peers, &[server]),
        Kind::OneWayRoutes => one_way(&[server], &peers),
        Kind::CutRoute => between(&[server], &[peers[usize::from(fault.is_reversed)]]),
        Kind::Split => between(&[server, node], &[peers, except(&all_nodes, node)].concat()),
        Kind::IsolateAllNodes => between(&all_nodes, &all_servers),
        Kind::IsolateNode | Kind::SlowNode => between(&[node], &all_servers),
        Kind::CutRequests => one_way(&[node], &all_servers),
        Kind::CutAnswers => one_way(&all_servers, &[node]),
        Kind::ConfineNode => between(&[node], &peers),
        _ => Vec::new(),
    }
}

fn one_way(from: &[Host], to: &[Host]) -> Vec<(Host, Host)> {
    let links = from.iter().map(|from| to.iter().map(|to| (*from, *to)));
    links.flatten().collect()
}

fn between(one: &[Host], other: &[Host]) -> Vec<(Host, Host)> {
    [one_way(one, other), one_way(other, one)].concat()
}
