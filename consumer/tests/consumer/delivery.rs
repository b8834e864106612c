//! One node on JetStream.

use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use pagewake::Store;
use pagewake_consumer::{Consumer, Role};
use pagewake_tests::network::{Nats, Proxy, eventually};
use serde_json::{Value, json};

use crate::support::{Bus, PATIENCE, add_up, assert_says};

#[test]
fn the_readme_shows_the_example_that_is_compiled() {
    let (readme, example) = (
        include_str!("../../../README.md"),
        include_str!("../../examples/totals.rs"),
    );
    assert!(readme.contains(&format!("```rust\n{example}```")));
}

#[test]
fn a_node_resumes_from_the_log_alone() {
    let bus = Bus::nats(3);
    bus.catch_up().unwrap();
    bus.send(0..10_000);
    bus.catch_up().unwrap();
    bus.assert_exact(0..10_000);
    std::fs::remove_dir_all(bus.directory.path().join("a")).unwrap();
    // A store that is deleted while it is open can leave this behind.
    std::fs::create_dir_all(bus.directory.path().join("a/0/pages/1")).unwrap();
    bus.send(10_000..10_100);
    bus.catch_up().unwrap();
    bus.assert_exact(0..10_100);
    let left = bus.query::<i64, i64>(0, "SELECT count(*), 0 FROM _pagewake_outbox");
    assert_eq!(left, [(0, 0)]);
}

#[test]
fn a_message_has_its_subject_time_and_headers_at_any_size() {
    let bus = Bus::nats(1);
    let (sender, received) = mpsc::channel();
    let consumer = Consumer::new("whole", bus.source()).directory(bus.directory.path());
    let _node = consumer
        .start(move |_, message| Ok(sender.send(message.clone())?))
        .unwrap();
    let (client, before) = (bus.client.0.clone(), SystemTime::now());
    let mut headers = async_nats::HeaderMap::new();
    headers.insert("Colour", "green");
    let sending = async move {
        client
            .publish_with_headers("orders.x.y", headers, "tea".into())
            .await
    };
    pagewake_recoverylog::runtime::block_on(sending).unwrap();
    let message = received.recv_timeout(PATIENCE).unwrap();
    assert_eq!((message.partition(), message.offset()), (0, 1));
    assert_eq!(
        (message.key(), message.value()),
        (Some(&b"orders.x.y"[..]), &b"tea"[..])
    );
    assert_eq!(message.header("Colour"), Some(&b"green"[..]));
    assert!((before..=SystemTime::now()).contains(&message.time()));

    let sizes = [0, 1 << 20, 1 << 20, 1, 1 << 20, 900_000, 900_000, 900_000];
    bus.send_raw(sizes.map(|size| (0, vec![7; size])));
    for size in sizes {
        assert_eq!(received.recv_timeout(PATIENCE).unwrap().value().len(), size);
    }
}

#[test]
fn nothing_is_published_until_the_log_has_its_commit() {
    let bus = Bus::nats(1);
    let proxy = Proxy::to(bus.nats.ports[0]);
    let (sender, applied) = mpsc::channel();
    let consumer = bus.consumer("a").log(Nats::url_at(&[proxy.port], "totals"));
    let node = consumer.start(move |txn, message| {
        add_up(txn, message)?;
        Ok(sender.send(message.offset())?)
    });
    let node = node.unwrap();
    eventually("the shard", || node.status()[0].next_offset);
    proxy.set_down(true);
    bus.send(0..1);
    assert_eq!(applied.recv_timeout(PATIENCE), Ok(1));
    // The next batch does not wait for the log.
    bus.send(1..12);
    while applied.recv_timeout(PATIENCE).unwrap() < 12 {}
    // Time for an output that has not waited to arrive.
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(
        bus.client.count("results"),
        0,
        "published before its commit"
    );
    assert_eq!(node.status()[0].next_offset, Some(1));
    proxy.set_down(false);
    bus.await_exact(0..12);
}

#[test]
fn outputs_wait_in_the_store_for_a_stream_to_take_them() {
    let bus = Bus::nats(1);
    bus.client.api("STREAM.DELETE.results", Value::Null);
    bus.send(0..100);
    let node = bus.consumer("a").start(add_up).unwrap();
    let error = eventually("a failure", || node.status()[0].error.clone());
    assert_says(error, "cannot publish to results.all");
    drop(node);
    bus.client.create_stream("results", json!({}));
    bus.consumer("b")
        .once(true)
        .start(add_up)
        .unwrap()
        .wait()
        .unwrap();
    bus.assert_exact(0..100);
}

#[test]
fn a_node_that_is_only_to_catch_up_gives_up_on_outputs_that_nothing_takes() {
    let bus = Bus::nats(1);
    bus.client.api("STREAM.DELETE.results", Value::Null);
    bus.send(0..100);
    let node = bus.consumer("a").once(true).start(add_up).unwrap();
    let waiting = std::thread::spawn(move || node.wait());
    eventually("its end", || waiting.is_finished().then_some(()));
    let error = waiting.join().unwrap().unwrap_err();
    assert_says(error, "cannot publish to results.all");
}

#[test]
fn a_node_outlasts_a_restart_of_the_server_and_the_loss_of_its_consumer() {
    let mut bus = Bus::jetstream(Nats::single(), 2, json!({}));
    let _node = bus.consumer("a").start(add_up).unwrap();
    bus.send(0..50);
    bus.await_exact(0..50);
    bus.nats.restart_all();
    bus.client = bus.nats.client();
    bus.send(50..100);
    bus.await_exact(0..100);
    let names = bus.client.api("CONSUMER.NAMES.orders", Value::Null);
    assert!(!names["consumers"].as_array().unwrap().is_empty());
    for name in names["consumers"].as_array().unwrap() {
        let call = format!("CONSUMER.DELETE.orders.{}", name.as_str().unwrap());
        bus.client.api(&call, Value::Null);
    }
    bus.send(100..150);
    bus.await_exact(0..150);
}

#[test]
fn a_shard_and_another_opener_of_its_directory_keep_each_other_out() {
    let bus = Bus::nats(1);
    let open = || Store::builder(bus.directory.path().join("a/0")).open();
    let node = bus.consumer("a").start(add_up).unwrap();
    bus.send(0..10);
    bus.await_exact(0..10);
    assert_says(open().unwrap_err(), "read it with --read-only");
    drop(node);

    let store = open().unwrap();
    let node = bus.consumer("a").start(add_up).unwrap();
    let error = eventually("a refusal", || node.status()[0].error.clone());
    assert_says(error, "already open");
    store.close().unwrap();
    bus.send(10..20);
    bus.await_exact(0..20);
}

#[test]
fn status_and_metrics_show_lag_and_ownership() {
    let builder = metrics_exporter_prometheus::PrometheusBuilder::new();
    let recorder = builder.build_recorder();
    let bus = Bus::nats(1);
    bus.send(0..5);
    bus.send_raw([(0, b"not JSON".to_vec())]);
    bus.send(5..7);
    let start = || {
        bus.consumer("a")
            .lease(Duration::from_secs(1))
            .start(add_up)
    };
    let node = metrics::with_local_recorder(&recorder, start).unwrap();
    node.wait().unwrap_err();
    assert_eq!(node.status()[0].role, Role::None);
    let has = |line: &str| {
        let (name, value) = line.split_once(' ').unwrap();
        let line =
            format!("pagewake_shard_{name}{{consumer=\"totals\",partition=\"0\"}} {value}\n");
        recorder.handle().render().contains(&line)
    };
    assert!(has("messages_total 5") && has("primary 0"));

    // The other shard keeps this node running.
    let bus = Bus::nats(2);
    bus.send(0..4);
    bus.send_raw([(0, b"not JSON".to_vec())]);
    bus.send(4..8);
    let start = || bus.consumer("a").start(add_up);
    let node = metrics::with_local_recorder(&recorder, start).unwrap();
    let [stopped, running] = eventually("both shards", || {
        let shards: [_; 2] = node.status().try_into().unwrap();
        (shards[0].is_stopped && shards[1].next_offset == Some(10)).then_some(shards)
    });
    assert_eq!((stopped.next_offset, stopped.lag), (Some(5), Some(3)));
    assert_eq!((running.role, running.lag), (Role::Primary, Some(0)));
    assert_says(
        running.owner.unwrap(),
        &format!("process {} on", std::process::id()),
    );
    assert!(has("lag_messages 3") && has("primary 1") && has("stopped 1"));
}
