//! Nodes that join and leave as planned.

use std::time::Duration;

use pagewake_consumer::{Node, Role};
use pagewake_tests::network::eventually;

use crate::support::{Bus, add_up, in_role};

/// Waits until each shard has the owner and the standby with these letters, of nodes a, b and c.
/// Nodes of two releases have to agree on them.
fn await_roles(nodes: [Option<&Node>; 3], owners: &str, standbys: &str) {
    let letters = |role| {
        let held = nodes.map(|node| node.map_or(Vec::new(), |node| in_role(node, role)));
        let holders = |shard| {
            "abc"
                .chars()
                .zip(held.clone())
                .filter(move |(_, held)| held.contains(&shard))
        };
        String::from_iter((0..8).flat_map(holders).map(|(letter, _)| letter))
    };
    eventually("the pool to settle", || {
        (letters(Role::Primary) == owners && letters(Role::Standby) == standbys).then_some(())
    });
}

fn moves_few_shards_and_loses_nothing(bus: &Bus) {
    // A move that waited for the lease would not end within the test.
    let start = |name: &str, id: u64| {
        let directory = bus.directory.path().join(name);
        std::fs::create_dir(&directory).unwrap();
        std::fs::write(directory.join("node"), format!("{id:x}")).unwrap();
        let consumer = bus.consumer(name).lease(Duration::from_secs(600));
        consumer.start(add_up).unwrap()
    };
    let (a, b) = (start("a", 1), start("b", 2));
    bus.send(0..500);
    await_roles([Some(&a), Some(&b), None], "aabbabba", "bbaabaab");
    bus.await_exact(0..500);

    // Only the newcomer gains shards.
    let c = start("c", 3);
    bus.send(500..1000);
    await_roles([Some(&a), Some(&b), Some(&c)], "cacbcbba", "acbaacab");

    // Only the shards of the node that leaves move, each to its standby.
    bus.send(1000..1500);
    a.stop();
    a.wait().unwrap();
    await_roles([None, Some(&b), Some(&c)], "cccbcbbb", "bbbcbccc");
    bus.await_exact(0..1500);
    assert_eq!(bus.results().len(), 1500_usize.div_ceil(11));
}

#[test]
fn jetstream_shards_move_to_their_standbys() {
    moves_few_shards_and_loses_nothing(&Bus::nats(8));
}

#[test]
fn kafka_shards_move_to_their_standbys() {
    moves_few_shards_and_loses_nothing(&Bus::kafka(8));
}

#[test]
fn a_node_leaves_the_shards_whose_directories_are_broken_until_they_are_mended() {
    let bus = Bus::nats(8);
    let path = |name: &str| bus.directory.path().join(name);
    for (name, id) in [("a", "1"), ("b", "2")] {
        std::fs::create_dir(path(name)).unwrap();
        std::fs::write(path(name).join("node"), id).unwrap();
    }
    std::fs::write(path("b/2"), "").unwrap();
    std::os::unix::fs::symlink(path("gone/x"), path("b/3")).unwrap();
    let start = |name| {
        bus.consumer(name)
            .lease(Duration::from_secs(600))
            .start(add_up)
            .unwrap()
    };
    let (b, a) = (start("b"), start("a"));
    bus.send(0..100);
    await_roles([Some(&a), Some(&b), None], "aaaaabba", "bbbaab");
    bus.await_exact(0..100);
    for name in ["b/2", "b/3"] {
        std::fs::remove_file(path(name)).unwrap();
    }
    await_roles([Some(&a), Some(&b), None], "aabbabba", "bbaabaab");
}
