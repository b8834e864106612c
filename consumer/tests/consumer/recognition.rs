//! Streams that lose their end, are made again, or only seem to be.

use pagewake_consumer::ErrorKind;
use pagewake_tests::network::Nats;
use serde_json::{Value, json};

use crate::support::{Bus, add_up, assert_says, order};

fn created(bus: &Bus) -> String {
    let info = bus.client.api("STREAM.INFO.orders", Value::Null);
    info["created"].as_str().unwrap().into()
}

#[test]
fn a_lost_end_is_noticed_even_if_it_held_only_other_subjects_and_can_be_accepted() {
    let (mut bus, logs) = (Bus::jetstream(Nats::single(), 1, json!({})), Nats::single());
    let consumer = |bus: &Bus| bus.consumer("a").log(logs.url("totals")).once(true);
    let (sender, read) = std::sync::mpsc::channel();
    let run = |consumer: pagewake_consumer::Consumer| {
        let sender = sender.clone();
        consumer
            .start(move |_, message| Ok(sender.send(message.offset())?))?
            .wait()
    };
    bus.send(0..2);
    bus.nats.kill_all();
    bus.nats.back_up();
    bus.nats.restart_all();
    bus.client = bus.nats.client();
    bus.send_raw((0..10).map(|_| (7, Vec::new())));
    run(consumer(&bus)).unwrap();
    bus.nats.restore_backup();
    bus.client = bus.nats.client();
    bus.send(2..14);
    let error = run(consumer(&bus)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Lost);
    assert_says(&error, "another message at offset 12");
    assert_says(&error, &created(&bus));

    run(consumer(&bus).accept_stream("2020-01-01T00:00:00Z")).unwrap_err();
    assert_says(
        run(consumer(&bus).accept_stream("yes")).unwrap_err(),
        "time of creation",
    );
    run(consumer(&bus).accept_stream(created(&bus))).unwrap();
    run(consumer(&bus)).unwrap();
    assert_eq!(Vec::from_iter(read.try_iter()), Vec::from_iter(1..=14));
}

#[test]
fn an_accepted_stream_that_was_made_again_is_read_from_its_start() {
    let bus = Bus::nats(1);
    bus.send(0..10);
    bus.catch_up().unwrap();
    bus.client.api("STREAM.DELETE.orders", Value::Null);
    bus.client.create_stream("orders", json!({}));
    bus.send(10..15);
    bus.catch_up().unwrap_err();
    let accepting = bus.consumer("a").accept_stream(created(&bus)).once(true);
    accepting.start(add_up).unwrap().wait().unwrap();
    bus.assert_exact(0..15);
}

#[test]
fn a_stream_that_is_updated_between_restarts_is_still_the_same() {
    let mut bus = Bus::jetstream(Nats::single(), 1, json!({}));
    bus.send(0..10);
    bus.catch_up().unwrap();
    bus.send_raw([(0, order(10).to_string().into())]);
    // No message that the shard has seen is left.
    bus.client.api("STREAM.PURGE.orders", json!({ "seq": 11 }));
    bus.nats.restart_all();
    bus.nats
        .update_stream("orders", json!({ "max_bytes": 1_000_000 }));
    bus.nats.restart_all();
    bus.client = bus.nats.client();
    bus.catch_up().unwrap();
    bus.assert_exact(0..11);
}
