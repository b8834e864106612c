//! The graph of what must come before what. A cycle in it means that no serial order exists.

use std::collections::HashMap;

use petgraph::algo::{astar, kosaraju_scc};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use super::anomaly::{Anomaly, AnomalyKind};
use super::versions::Versions;
use crate::history::{List, Transaction};

/// Why one transaction comes before another.
#[derive(Clone, Copy, PartialEq, derive_more::Display)]
enum Edge {
    #[display("appended before")]
    WriteWrite,
    #[display("was seen by")]
    WriteRead,
    #[display("did not see")]
    ReadWrite,
    #[display("ended before the start of")]
    RealTime,
    #[display("ran on the same node before")]
    SameNode,
}

/// A node without a transaction is a moment in time.
type Graph<'h> = DiGraph<Option<&'h Transaction>, Edge>;

/// One cycle from each group of transactions that has any.
pub fn find(versions: &Versions) -> Vec<Anomaly> {
    let mut graph = Graph::new();
    for transaction in versions.transactions {
        graph.add_node(Some(transaction));
    }
    add_dependencies(&mut graph, versions);
    add_node_order(&mut graph, versions.transactions);
    add_real_time(&mut graph, versions.transactions);
    let groups = kosaraju_scc(&graph).into_iter();
    let cyclic = groups.filter(|group| group.len() > 1);
    cyclic.map(|group| explain(&graph, &group)).collect()
}

fn link(graph: &mut Graph, from: usize, to: usize, edge: Edge) {
    if from != to {
        graph.add_edge(NodeIndex::new(from), NodeIndex::new(to), edge);
    }
}

fn add_dependencies(graph: &mut Graph, versions: &Versions) {
    let writer = |list, at: usize| {
        let value = versions.longest[&list].0.get(at)?;
        Some(versions.writers[&(list, *value)])
    };
    for (&list, (values, _)) in &versions.longest {
        let writers = Vec::from_iter((0..values.len()).filter_map(|at| writer(list, at)));
        for pair in writers.windows(2) {
            link(graph, pair[0], pair[1], Edge::WriteWrite);
        }
    }
    // An acknowledged append that nobody has seen comes after all that have been seen.
    let mut unseen = HashMap::<List, Vec<usize>>::new();
    for (&(list, value), &writer) in &versions.writers {
        let is_seen =
            (versions.longest.get(&list)).is_some_and(|(values, _)| values.contains(&value));
        if !is_seen && versions.transactions[writer].is_ok() {
            unseen.entry(list).or_default().push(writer);
        }
    }
    for (reader, transaction) in versions.transactions.iter().enumerate() {
        for (list, values) in transaction.reads() {
            if let Some(last) = values.len().checked_sub(1).and_then(|at| writer(list, at)) {
                link(graph, last, reader, Edge::WriteRead);
            }
            let unseen = unseen.get(&list).into_iter().flatten().copied();
            for next in writer(list, values.len()).into_iter().chain(unseen) {
                link(graph, reader, next, Edge::ReadWrite);
            }
        }
    }
}

/// A follower's read comes after all that its node did before, even in an earlier process.
fn add_node_order(graph: &mut Graph, transactions: &[&Transaction]) {
    let mut order = Vec::from_iter((0..transactions.len()).filter(|&at| transactions[at].is_ok()));
    order.sort_by_key(|&at| transactions[at].invoked);
    let mut unlinked = HashMap::<usize, Vec<usize>>::new();
    for at in order {
        let (transaction, earlier) = (transactions[at], unlinked.entry(transactions[at].node));
        let earlier = earlier.or_default();
        if !transaction.on_primary {
            let has_ended =
                |at: &mut usize| transactions[*at].completed < Some(transaction.invoked);
            for before in earlier.extract_if(.., has_ended) {
                link(graph, before, at, Edge::SameNode);
            }
        }
        earlier.push(at);
    }
}

/// Each success leads to the moment at which it ended, each moment to the next, and the last moment
/// before a transaction of the primary to that transaction. This takes few edges, where one for each
/// pair would take millions. An unknown outcome has no end, since it can take effect at any time.
fn add_real_time(graph: &mut Graph, transactions: &[&Transaction]) {
    let successes = transactions.iter().enumerate().filter(|(_, t)| t.is_ok());
    let mut ends = Vec::from_iter(successes.filter_map(|(at, t)| Some((t.completed?, at))));
    ends.sort();
    let first_moment = graph.node_count();
    for (_, at) in &ends {
        let moment = graph.add_node(None).index();
        link(graph, *at, moment, Edge::RealTime);
        link(graph, first_moment.max(moment - 1), moment, Edge::RealTime);
    }
    for (at, transaction) in transactions.iter().enumerate() {
        let ended_before = ends.partition_point(|(end, _)| *end < transaction.invoked);
        if transaction.on_primary && ended_before > 0 {
            link(graph, first_moment + ended_before - 1, at, Edge::RealTime);
        }
    }
}

/// Describes a short cycle in `group`, whose members can all reach each other.
fn explain(graph: &Graph, group: &[NodeIndex]) -> Anomaly {
    const TRIED_EDGES: usize = 50;
    let edges = group.iter().flat_map(|member| graph.edges(*member));
    let mut edges = Vec::from_iter(edges.filter(|edge| group.contains(&edge.target())));
    // An edge that points far back in time is the likely culprit.
    edges.sort_by_key(|edge| {
        let times = graph[edge.source()].zip(graph[edge.target()]);
        std::cmp::Reverse(times.map(|(from, to)| from.invoked.saturating_sub(to.invoked)))
    });
    let cycles = edges.iter().take(TRIED_EDGES).filter_map(|edge| {
        let cost =
            |step: petgraph::graph::EdgeReference<Edge>| u32::from(graph[step.target()].is_some());
        astar(graph, edge.target(), |at| at == edge.source(), cost, |_| 0)
    });
    let (_, cycle) = (cycles.min_by_key(|(length, _)| *length)).expect("the group has a cycle");

    let (mut kind, mut evidence) = (AnomalyKind::Cycle, String::new());
    for (from, to) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
        let Some(transaction) = graph[*from] else {
            continue;
        };
        let edges = graph.edges_connecting(*from, *to);
        let edge = *edges.last().expect("a path follows edges").weight();
        if !transaction.on_primary {
            kind = AnomalyKind::NotAPrefix;
        } else if edge == Edge::RealTime && kind == AnomalyKind::Cycle {
            kind = AnomalyKind::Stale;
        }
        evidence += &format!("{transaction} {edge} ");
    }
    kind.because(evidence + "the first")
}
