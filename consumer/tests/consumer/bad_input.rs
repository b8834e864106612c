//! Messages that are rejected, offsets that are lost, and settings that are wrong.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::mpsc;

use pagewake::Store;
use pagewake_consumer::internals::Saved;
use pagewake_consumer::{BoxError, Consumer, ErrorKind, Message, Transaction};
use pagewake_tests::network::{Nats, eventually};
use serde_json::{Value, json};

use crate::support::{Bus, PATIENCE, SCHEMA, add_up, assert_says, order};

/// It has changed the store and emitted by the time that it fails.
fn fail_as_told(txn: &Transaction<'_>, message: &Message) -> Result<(), BoxError> {
    if message.value().starts_with(b"{") {
        return add_up(txn, message);
    }
    txn.execute("INSERT INTO totals VALUES ('left over', 1)", [])?;
    txn.emit("results.all", "0 left over")?;
    match str::from_utf8(message.value())? {
        "panic" => panic!("as told"),
        "error" => Err("as told".into()),
        "cached commit" => Ok(txn.prepare_cached("COMMIT")?.execute([]).map(drop)?),
        "ignored rollback" => {
            let sql = "INSERT OR ROLLBACK INTO totals VALUES (?1, 2)";
            let mut insert = txn.prepare(sql)?;
            let _ = ["left over", "alone"].map(|item| insert.execute([item]));
            Ok(txn.execute_batch("SAVEPOINT anew")?)
        }
        sql => Ok(txn.execute_batch(sql)?),
    }
}

#[test]
fn a_rejected_message_stops_its_shard_until_the_function_takes_it() {
    let bus = Bus::nats(2);
    bus.send(0..40);
    bus.send_raw([(1, b"error".to_vec())]);
    bus.send(40..80);
    let error = bus
        .consumer("a")
        .once(true)
        .start(fail_as_told)
        .unwrap()
        .wait()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected);
    assert_says(
        error,
        "shard 1 of totals: the message at offset 41: as told",
    );
    assert_eq!(bus.totals(0), bus.expected(0..80)[0].0);
    assert_eq!(bus.totals(1), bus.expected(0..40)[1].0);

    let mended = bus
        .consumer("a")
        .once(true)
        .start(|txn, message| match message.value() {
            b"error" => Ok(()),
            _ => add_up(txn, message),
        });
    mended.unwrap().wait().unwrap();
    bus.assert_exact(0..80);
}

#[test]
fn a_table_of_rejects_takes_bad_messages_and_none_of_their_effects() {
    let bus = Bus::nats(1);
    let bad = [
        "error",
        "panic",
        "INSERT OR ROLLBACK INTO totals VALUES ('left over', 2)",
        "SELECT json('{')",
    ];
    for (round, text) in (0..).zip(bad) {
        bus.send(round * 20..round * 20 + 20);
        bus.send_raw([(0, text.into())]);
    }
    let consumer = bus.consumer("a").rejects("bad \"ones\"").once(true);
    consumer.start(fail_as_told).unwrap().wait().unwrap();
    bus.assert_exact(0..80);
    let sql = r#"SELECT offset, CAST(value AS TEXT) || ': ' || cause FROM "bad ""ones""""#;
    let rejects = bus.query::<i64, String>(0, sql);
    assert_eq!(
        Vec::from_iter(rejects.iter().map(|row| row.0)),
        [21, 42, 63, 84]
    );
    assert_eq!(rejects[1].1, "panic: the function has panicked: as told");
    assert_says(&rejects[2].1, "UNIQUE constraint failed");
}

#[test]
fn a_mistake_in_the_function_is_never_taken_for_a_bad_message() {
    for (sql, cause) in [
        ("COMMIT", "not authorized"),
        ("cached commit", "constraint failed"),
        ("ignored rollback", "after its transaction ended"),
        ("SELECT * FROM absent", "no such table"),
        ("INSERT INTO totals VALUES (1, 2, 3)", "3 values"),
    ] {
        let bus = Bus::nats(1);
        bus.send(0..20);
        bus.send_raw([(0, sql.into())]);
        let node = bus.consumer("a").rejects("rejects").start(fail_as_told);
        let error = node.unwrap().wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_says(&error, "offset 21");
        assert_says(&error, cause);
        bus.assert_exact(0..20);
    }
}

#[test]
fn an_output_that_could_never_be_published_is_refused_at_once() {
    let bus = Bus::nats(1);
    bus.send(0..1);
    let node = bus.consumer("a").once(true).start(|txn, message| {
        for subject in ["", "a b", "a..b", "a.*", "a\r\nb", "pagewake.totals-0.log"] {
            assert_says(txn.emit(subject, "x").unwrap_err(), "cannot emit");
        }
        assert_says(
            txn.emit("results.all", vec![0; 1 << 20]).unwrap_err(),
            "limit",
        );
        assert_says(
            txn.emit_with_key("results.all", "k", "x").unwrap_err(),
            "no keys",
        );
        add_up(txn, message)
    });
    node.unwrap().wait().unwrap();
    bus.assert_exact(0..1);
}

#[test]
fn an_offset_that_the_stream_no_longer_has_is_an_error_unless_it_may_be_skipped() {
    let bus = Bus::nats(1);
    bus.send(0..10);
    bus.catch_up().unwrap();
    // Deleting what has been read does no harm.
    bus.client.api("STREAM.PURGE.orders", Value::Null);
    bus.catch_up().unwrap();
    bus.send(1000..1005);
    bus.client.api("STREAM.PURGE.orders", Value::Null);
    bus.send(10..30);
    let error = bus.catch_up().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Lost);
    assert_says(
        error,
        "the next offset to read is 11, but stream orders (orders.0) now begins at 16",
    );
    bus.assert_exact(0..10);
    let skipping = bus.consumer("a").skip_lost(true).once(true);
    skipping.start(add_up).unwrap().wait().unwrap();
    bus.assert_exact(0..30);
}

#[test]
fn messages_that_expire_ahead_of_a_running_shard_are_noticed() {
    let bus = Bus::nats(1);
    // More than a reader takes ahead of the function.
    bus.send(0..60_000);
    let client = bus.nats.client();
    let node = bus.consumer("a").start(move |_, message| {
        if message.offset() == 1 {
            client.api("STREAM.PURGE.orders", json!({ "seq": 59_000 }));
        }
        Ok(())
    });
    let error = node.unwrap().wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Lost);
    assert_says(error, "now begins at 59000");
}

#[test]
fn an_idle_partition_is_not_overtaken_by_the_expiry_of_other_messages() {
    let bus = Bus::nats(2);
    let node = bus.consumer("a").start(add_up).unwrap();
    bus.send(0..2);
    bus.send_raw((0..20).map(|_| (0, order(1).to_string().into())));
    drop(node);
    bus.catch_up().unwrap();
    bus.client.api("STREAM.PURGE.orders", Value::Null);
    bus.send(3..4);
    bus.catch_up().unwrap();
    assert_eq!(bus.totals(1), bus.expected(0..4)[1].0);
}

#[test]
fn a_stream_that_was_made_again_is_an_error_however_long_it_is() {
    let bus = Bus::nats(1);
    bus.send(0..10);
    let node = bus.consumer("a").start(add_up).unwrap();
    eventually("the orders", || {
        node.status()[0].next_offset.filter(|next| *next == 11)
    });
    bus.client.api("STREAM.DELETE.orders", Value::Null);
    assert_says(node.wait().unwrap_err(), "has been deleted");

    bus.client
        .create_stream("orders", json!({ "storage": "memory" }));
    let refuses = |evidence| {
        let skipping = bus.consumer("a").skip_lost(true).start(add_up);
        let error = skipping.unwrap().wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Lost);
        assert_says(error, evidence);
    };
    refuses("but it ends at 0");
    bus.send(0..30);
    refuses("it has another message at offset 10");
    bus.client.api("STREAM.PURGE.orders", json!({ "seq": 11 }));
    refuses("it was made at");
    bus.assert_exact(0..10);
}

#[test]
fn wrong_settings_are_refused_with_their_cause() {
    let bus = Bus::nats(2);
    bus.send(0..2);
    bus.client
        .create_stream("queue", json!({ "retention": "workqueue" }));
    let elsewhere = |source: String| Consumer::new("x", source).directory(bus.directory.path());
    let secret = format!("kafka://me:hunter2@127.0.0.1:{}/t", bus.nats.ports[0]);
    let running = bus.consumer("a").start(add_up).unwrap();
    bus.await_exact(0..2);
    for (consumer, cause) in [
        (Consumer::new("a.b", bus.source()), "letters, digits"),
        (elsewhere("orders".into()), "named by a URL"),
        (elsewhere(bus.servers()), "the stream's name"),
        (
            elsewhere(bus.nats.url("absent")),
            "there is no stream absent",
        ),
        (elsewhere(bus.nats.url("queue")), "retention workqueue"),
        (elsewhere(secret.clone()), "a log's URL"),
        (
            elsewhere(secret.clone()).partitions(2, "a"),
            "its own partitions",
        ),
        (elsewhere(format!("{secret}?acks=0")), "sets acks itself"),
        (
            elsewhere(format!("{secret}?security.protocol=hunter2")),
            "security.protocol",
        ),
        (
            bus.consumer("b").partitions(0, "orders.{partition}"),
            "between 1 and",
        ),
        (
            bus.consumer("b").partitions(2, "orders.*"),
            "needs {partition}",
        ),
        (
            bus.consumer("b").partitions(2, "order.{partition}"),
            "matches none",
        ),
        (bus.consumer("b").lease(Default::default()), "lease"),
        (bus.consumer("a"), "another node is running"),
    ] {
        let error = consumer.start(add_up).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert!(!format!("{error:?}").contains("hunter2"));
        assert_says(error, cause);
    }
    let copy = bus.directory.path().join("copy");
    std::fs::create_dir(&copy).unwrap();
    std::fs::copy(bus.directory.path().join("a/node"), copy.join("node")).unwrap();
    let twin = bus.consumer("copy").start(add_up).unwrap();
    assert_says(twin.wait().unwrap_err(), "a copy of this node's directory");
    drop(running);

    let other = elsewhere(bus.source())
        .log(Nats::url(&bus.nats, "totals"))
        .schema(SCHEMA);
    for (consumer, cause) in [
        (
            bus.consumer("a").partitions(1, "orders.{partition}"),
            "one of 2",
        ),
        (bus.consumer("a").schema("CREATE TABLE"), "the schema"),
        (other, "belongs to the consumer \"totals\""),
    ] {
        assert_says(consumer.start(add_up).unwrap().wait().unwrap_err(), cause);
    }
}

#[test]
fn an_error_on_a_node_that_has_been_fenced_does_not_stop_the_shard() {
    let bus = Bus::nats(1);
    let ((entered, inside), (resume, paused)) = (mpsc::channel(), mpsc::channel::<()>());
    let paused = std::sync::Mutex::new(paused);
    bus.send(0..5);
    let node = bus.consumer("a").start(move |txn, message| {
        if message.offset() == 6 {
            let _ = entered.send(());
            let _ = paused.lock().unwrap().recv();
            // Only a copy that has missed the other owner's commit fails.
            txn.execute_batch("SELECT * FROM mended")?;
        }
        add_up(txn, message)
    });
    let node = node.unwrap();
    bus.await_exact(0..5);
    bus.send(5..6);
    inside.recv_timeout(PATIENCE).unwrap();
    let other = Store::builder(bus.directory.path().join("other")).log(bus.nats.url("totals-0"));
    let other = other.takeover(true).open().unwrap();
    other
        .connect()
        .unwrap()
        .execute_batch("CREATE TABLE mended (a)")
        .unwrap();
    other.close().unwrap();
    drop(resume);
    bus.send(6..12);
    bus.await_exact(0..12);
    assert!(!node.status()[0].is_stopped);
}

#[test]
fn a_stopped_shard_says_why_at_once_and_goes_on_publishing() {
    let bus = Bus::nats(1);
    bus.client.api("STREAM.DELETE.results", Value::Null);
    bus.send(0..30);
    bus.send_raw([(0, b"error".to_vec())]);
    let node = bus.consumer("a").start(fail_as_told).unwrap();
    eventually("the stop", || node.status()[0].is_stopped.then_some(()));
    let reader = Store::builder(bus.directory.path().join("reader")).log(bus.nats.url("totals-0"));
    let reader = reader.open_read_only().unwrap();
    let connection = reader.connect().unwrap();
    assert_says(
        Saved::load(&connection).unwrap().unwrap().stopped.unwrap(),
        "offset 31: as told",
    );
    assert_eq!(Saved::count_waiting_outputs(&connection).unwrap(), 3);
    bus.client.create_stream("results", json!({}));
    assert_says(node.wait().unwrap_err(), "offset 31: as told");
    bus.assert_exact(0..30);
}

#[test]
fn subjects_and_headers_that_are_not_utf8_are_read() {
    let bus = Bus::nats(1);
    let send = |subject: &[u8], header: &[u8]| {
        let mut socket = TcpStream::connect(("127.0.0.1", bus.nats.ports[0])).unwrap();
        let block = [b"NATS/1.0\r\n", header, b"\r\n\r\n"].concat();
        let sizes = format!(" z {0} {0}\r\n", block.len());
        let start = b"CONNECT {\"verbose\":false,\"headers\":true}\r\nSUB z 1\r\nHPUB ";
        socket
            .write_all(&[start, subject, sizes.as_bytes(), &block, b"\r\n"].concat())
            .unwrap();
        let mut lines = BufReader::new(socket).lines();
        assert!(lines.any(|line| line.unwrap().contains("\"seq\"")));
    };
    bus.send(0..200);
    send(b"orders.0", b"Customer: M\xfcller");
    bus.send(0..200);
    send(b"orders.\xfc", b"A: b");
    let (sender, received) = mpsc::channel();
    let consumer = Consumer::new("whole", bus.source()).directory(bus.directory.path());
    let _node = consumer
        .start(move |_, message| Ok(sender.send(message.clone())?))
        .unwrap();
    let take = |_| received.recv_timeout(PATIENCE).unwrap();
    let mut messages = Vec::from_iter((0..402).map(take));
    // The reader is waiting when this one comes.
    send(b"orders.0", b"\xfc: b");
    messages.push(take(0));
    assert!(messages.iter().map(Message::offset).eq(1..=403));
    assert_eq!(messages[200].header("Customer"), Some(&b"M\xfcller"[..]));
    assert_eq!(messages[401].key(), Some("orders.\u{fffd}".as_bytes()));
    assert_eq!(messages[402].header("\u{fffd}"), Some(&b"b"[..]));
}

#[test]
fn damage_stops_a_shard_only_if_it_is_still_there_after_reopening() {
    let bus = Bus::nats(1);
    bus.send(0..20);
    let run = |failures: u32| {
        let calls = std::sync::atomic::AtomicU32::new(0);
        let node = bus.consumer("a").once(true).start(move |txn, message| {
            if calls.fetch_add(1, std::sync::atomic::Ordering::Relaxed) < failures {
                use pagewake::rusqlite::{Error, ffi};
                return Err(
                    Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), None).into(),
                );
            }
            add_up(txn, message)
        });
        node.unwrap().wait()
    };
    assert_eq!(run(2).unwrap_err().kind(), ErrorKind::Damaged);
    run(1).unwrap();
    bus.assert_exact(0..20);
}
