//! The S3 backend.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3Builder;
use pagewake_recoverylog::runtime::block_on;
use pagewake_recoverylog::{Location, LogError, Slot, conformance};
use pagewake_tests::network::{Minio, Proxy, Seaweed, unused_port};

use super::*;

type Check = (&'static str, fn(u16));

/// Pairs each function with its name.
macro_rules! checks {
    ($($check:path),* $(,)?) => { [$((stringify!($check), $check as fn(u16))),*] };
}

const ON_BOTH: [Check; 7] = checks![
    conforms,
    lost_answers_and_outages,
    a_refilled_slot_is_neither_acknowledged_nor_read,
    a_missing_object_is_damage_and_not_the_head,
    no_append_follows_a_lost_object,
    an_idle_follower_writes_nothing_and_asks_little,
    wrong_settings_are_named,
];

/// These test the client, so the quicker server is enough.
const ON_MINIO: [Check; 7] = checks![
    s3_faults::a_server_may_drop_the_request_after_each_refusal,
    s3_faults::a_listing_out_of_order_hides_no_commit,
    s3_faults::failures_are_judged_by_status,
    s3_faults::a_server_that_turns_down_every_if_match_is_refused,
    s3_faults::an_audit_is_free_and_the_lease_is_long,
    a_slow_link_is_waited_for,
    calls_are_bounded_and_outlast_a_silence,
];

pub fn on_seaweedfs() {
    let server = Seaweed::start();
    thread::scope(|scope| {
        scope.spawn(|| s3_faults::a_versioned_bucket_reopens(&server));
        let untrusted = Seaweed::url_at(server.tls_port, "settings").replace("http:", "https:");
        scope.spawn(move || assert_refused(&untrusted, "certificate"));
        run(server.port, &ON_BOTH);
    });
}

pub fn on_minio() {
    run(Minio::start().port, &[&ON_BOTH[..], &ON_MINIO].concat());
}

/// A server takes seconds to start, so the checks share one, side by side.
fn run(port: u16, checks: &[Check]) {
    thread::scope(|scope| {
        for (name, check) in checks {
            let thread = thread::Builder::new().name(name.to_string());
            thread.spawn_scoped(scope, move || check(port)).unwrap();
        }
    });
}

fn conforms(port: u16) {
    conformance::run(&|name| open(&Seaweed::url_at(port, name)));
}

fn a_slow_link_is_waited_for(port: u16) {
    let proxy = Proxy::to(port);
    links::a_slow_link_is_waited_for(&Seaweed::url_at(proxy.port, "slow"), &proxy);
}

fn calls_are_bounded_and_outlast_a_silence(port: u16) {
    let proxy = Proxy::to(port);
    links::calls_are_bounded_and_outlast_a_silence(&Seaweed::url_at(proxy.port, "silent"), &proxy);
}

fn lost_answers_and_outages(port: u16) {
    let proxy = Proxy::to(port);
    let url = Seaweed::url_at(proxy.port, "faults");
    lost_answers_are_settled_and_an_outage_is_reported(&url, &proxy, "PUT /logs/faults/log/");
}

fn a_refilled_slot_is_neither_acknowledged_nor_read(port: u16) {
    let url = Seaweed::url_at(port, "refill");
    let (sleeper, follower, primary) = (writer(&url), open(&url), writer(&url));
    fill(&*sleeper, [1]);
    assert_eq!(follower.read(Slot(2), Duration::ZERO), Ok(vec![]));
    fill(&*primary, [2, 3]);
    primary.trim(Slot(3)).unwrap();
    sleeper.trim(Slot(2)).unwrap();
    let trimmed = LogError::Trimmed { wanted: Slot(2) };
    assert_eq!(sleeper.append(Slot(2), "9".into()), Err(trimmed.clone()));
    assert_eq!(
        follower.read(Slot(2), Duration::from_millis(20)),
        Err(trimmed)
    );
    assert_eq!(numbers(&*follower, 3), Ok(vec![3]));
}

fn delete(port: u16, path: &'static str) {
    let bucket = AmazonS3Builder::new()
        .with_endpoint(format!("http://127.0.0.1:{}", port))
        .with_allow_http(true)
        .with_access_key_id(Seaweed::KEY)
        .with_secret_access_key(Seaweed::SECRET)
        .with_bucket_name(Seaweed::BUCKET)
        .build()
        .unwrap();
    block_on(async move { bucket.delete(&path.into()).await }).unwrap();
}

fn no_append_follows_a_lost_object(port: u16) {
    let url = Seaweed::url_at(port, "lost");
    let (paused, successor) = (writer(&url), writer(&url));
    fill(&*paused, [1, 2]);
    delete(port, "lost/log/00000000000000000002");
    // Appends that follow each other more closely than this are not compared.
    thread::sleep(Duration::from_secs(5));
    assert_damaged(settled(|| paused.append(Slot(3), "3".into())), "slot 2");
    settled(|| successor.append(Slot(2), "20".into())).unwrap();
    assert_damaged(settled(|| paused.append(Slot(3), "3".into())), "slot 2");
    assert_eq!(numbers(&*successor, 1), Ok(vec![1, 20]));
}

fn a_missing_object_is_damage_and_not_the_head(port: u16) {
    let backend = writer(&Seaweed::url_at(port, "gap"));
    fill(&*backend, 1..=3);
    delete(port, "gap/log/00000000000000000002");
    let gap = numbers(&*backend, 1).unwrap_err().to_string();
    assert!(
        gap.contains("damaged at the object log/00000000000000000002"),
        "{gap}"
    );
}

fn an_idle_follower_writes_nothing_and_asks_little(port: u16) {
    let proxy = Proxy::to(port);
    let requests = proxy.requests_during(|| {
        let follower = open(&Seaweed::url_at(proxy.port, "idle"));
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(4) {
            assert_eq!(
                follower.read(Slot::FIRST, Duration::from_millis(20)),
                Ok(vec![])
            );
        }
    });
    let count = |text| requests.matches(text).count();
    assert_eq!(count(" HTTP/1.1"), count("GET /"));
    assert_eq!(count("list-type"), 1);
    assert!(count("GET /") <= 35, "{}", count("GET /"));
}

fn wrong_settings_are_named(port: u16) {
    let url = Seaweed::url_at(port, "settings");
    assert_refused(
        &url.replace(Seaweed::SECRET, "hunter2"),
        "SignatureDoesNotMatch",
    );
    assert_refused(
        &url.replace("pagewake:", "nobody:"),
        "refused the credentials",
    );
    for _ in 0..2 {
        assert_refused(
            &url.replace("@logs", "@absent"),
            "\"absent\" does not exist",
        );
    }
    assert_refused(&url.replace("pagewake:", "pagewake%0D:"), "line ending");
}

#[test]
fn a_server_that_is_absent_or_silent_is_named() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    for (port, cause) in [
        (unused_port(), "refused"),
        (silent.local_addr().unwrap().port(), "no answer"),
    ] {
        let error = failure(&Seaweed::url_at(port, "log"), cause);
        assert!(matches!(&error, LogError::Unavailable(text) if text.contains(&port.to_string())));
    }
}

/// A mock, since no server that we can install misbehaves so: it accepts every write, finds
/// nothing, and repeats a secret when it turns down a request for a snapshot.
fn careless_server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let mut reader = BufReader::new(&connection);
            let lines = (&mut reader).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let length = head
                .iter()
                .find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
            reader.read_exact(&mut body).unwrap();
            let (status, body) = match &head[0] {
                line if line.contains("snapshots") => {
                    (400, "<Code>InvalidToken</Code><Token-0>hunter2")
                }
                line if line.starts_with("GET") => (404, "<Code>NoSuchKey</Code>"),
                _ => (
                    200,
                    "<DeleteResult><Deleted><Key>any</Key></Deleted></DeleteResult>",
                ),
            };
            let head = format!("HTTP/1.1 {status} -\r\nETag: \"1\"\r\nConnection: close");
            write!(&connection, "{head}\r\n\r\n{body}").unwrap();
        }
    });
    port
}

#[test]
fn a_server_that_ignores_conditions_is_refused_and_its_errors_keep_no_secret() {
    let url = Seaweed::url_at(careless_server(), "log");
    assert_refused(&url, "ignores conditional writes");
    let objects = Location::parse(&url)
        .unwrap()
        .open_snapshots()
        .unwrap()
        .objects;
    let error = block_on(async move { objects.get(&"hints".into()).await }).unwrap_err();
    let text = format!("{error} {error:?}");
    assert!(
        text.contains("InvalidToken") && !text.contains("hunter2"),
        "{text}"
    );
}
