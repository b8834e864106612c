//! One node on librdkafka's mock cluster.

use std::sync::{Arc, Barrier, mpsc};

use pagewake_consumer::{Consumer, ErrorKind};
use pagewake_tests::network::eventually;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::support::{Bus, PATIENCE, add_up, assert_says};

#[test]
fn a_node_resumes_and_outlasts_its_brokers() {
    let mut bus = Bus::kafka(3);
    bus.catch_up().unwrap();
    bus.send(0..3000);
    bus.catch_up().unwrap();
    bus.assert_exact(0..3000);

    let _node = bus.consumer("b").start(add_up).unwrap();
    bus.send(3000..3100);
    bus.await_exact(0..3100);
    bus.restart_kafka();
    bus.send(3100..3200);
    bus.await_exact(0..3200);
}

#[test]
fn outputs_outlast_a_fatal_error_of_the_producer() {
    let bus = Bus::kafka(1);
    bus.send(0..100);
    let (_, cluster) = bus.kafka.as_ref().unwrap();
    // The node's announcements have a producer too, and may meet some of these.
    let fatal = RDKafkaRespErr::RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER;
    let (sender, applied) = mpsc::channel();
    let turn = Arc::new(Barrier::new(2));
    let waiting = turn.clone();
    let _node = bus.consumer("a").start(move |txn, message| {
        if message.offset() == 0 && sender.send(()).is_ok() {
            waiting.wait();
        }
        add_up(txn, message)
    });
    applied.recv_timeout(PATIENCE).unwrap();
    drop(applied);
    cluster.request_errors(RDKafkaApiKey::Produce, &[fatal; 4]);
    turn.wait();
    bus.await_exact(0..100);
}

#[test]
fn a_message_has_its_key_time_and_headers_and_may_be_a_tombstone() {
    let bus = Bus::kafka(2);
    let (producer, _) = bus.kafka.as_ref().unwrap();
    let header = Header {
        key: "colour",
        value: Some("green"),
    };
    // SAFETY: rdkafka only copies the bytes, and has no other way to send such a name.
    #[allow(unsafe_code, invalid_from_utf8_unchecked)]
    let key = unsafe { str::from_utf8_unchecked(b"\xfc") };
    let odd = Header {
        key,
        value: Some("x"),
    };
    let record = BaseRecord::<str, str>::to("orders")
        .partition(1)
        .key("k")
        .timestamp(1500);
    producer
        .send(record.headers(OwnedHeaders::new().insert(odd).insert(header)))
        .unwrap();
    producer.flush(PATIENCE).unwrap();
    let (sender, received) = mpsc::channel();
    let node = bus.consumer("a").once(true).start(move |txn, message| {
        assert_says(txn.emit("a/b", "x").unwrap_err(), "not a topic");
        txn.emit_with_key("results.all", "k", "keyed")?;
        Ok(sender.send(message.clone())?)
    });
    node.unwrap().wait().unwrap();
    let message = received.try_recv().unwrap();
    assert_eq!((message.partition(), message.offset()), (1, 0));
    assert_eq!(
        (message.key(), message.is_tombstone()),
        (Some(&b"k"[..]), true)
    );
    assert_eq!(message.header("colour"), Some(&b"green"[..]));
    let since = message.time().duration_since(std::time::UNIX_EPOCH);
    assert_eq!(since.unwrap().as_millis(), 1500);
    assert_eq!(bus.results()[0].text, "keyed");
}

#[test]
fn lost_offsets_and_another_topic_of_the_same_name_are_errors() {
    let mut bus = Bus::kafka(1);
    bus.send(0..10);
    bus.catch_up().unwrap();
    let refuses = |bus: &Bus, evidence| {
        let error = bus.catch_up().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Lost);
        assert_says(error, evidence);
        assert_eq!(bus.totals(0), bus.expected(0..10)[0].0);
    };
    // The mock keeps 5 MiB of each partition.
    for _ in 0..8 {
        bus.send_raw([(0, vec![b' '; 900_000])]);
    }
    refuses(
        &bus,
        "the next offset to read is 10, but partition 0 of topic orders now begins at",
    );
    bus.replace_kafka();
    refuses(&bus, "but it ends at 0");
    bus.send(100..130);
    refuses(&bus, "it has another message at offset 9");

    let absent = Consumer::new("totals", format!("{}/absent", bus.servers()));
    let absent = absent
        .log(bus.nats.url("x"))
        .directory(bus.directory.path());
    assert_says(
        absent.start(add_up).unwrap_err(),
        "there is no topic absent",
    );
}

#[test]
fn an_output_that_cannot_be_delivered_does_not_multiply_the_later_ones() {
    let bus = Bus::kafka(1);
    let (_, cluster) = bus.kafka.as_ref().unwrap();
    cluster.create_topic("stuck", 1, 1).unwrap();
    cluster.partition_leader("stuck", 0, None).unwrap();
    bus.send(0..1);
    let source = format!("{}?message.timeout.ms=1000", bus.source());
    let consumer = crate::support::consumer(&source, &bus.nats.url("totals"), 1);
    let node = consumer
        .directory(bus.directory.path())
        .start(|txn, message| {
            txn.emit("stuck", "first")?;
            add_up(txn, message)
        });
    let node = node.unwrap();
    eventually("a failure", || {
        node.status()[0]
            .error
            .clone()
            .filter(|error| error.to_string().contains("publish to stuck"))
    });
    // Time for more attempts.
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert!(bus.results().len() <= 1);
}

#[test]
fn a_failed_login_is_reported_with_its_cause() {
    let bus = Bus::kafka(1);
    let source =
        bus.source().replace("://", "://me:hunter2@") + "?security.protocol=SASL_PLAINTEXT";
    let consumer = Consumer::new("totals", source).log(bus.nats.url("totals"));
    let error = consumer
        .directory(bus.directory.path())
        .start(add_up)
        .unwrap_err();
    assert_says(&error, "SASL");
    assert!(!error.to_string().contains("hunter2"));
}
