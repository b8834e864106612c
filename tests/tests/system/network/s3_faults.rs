//! S3 servers that differ from AWS, or misbehave. A relay in front of a real server is the mock
//! of those that cannot be installed.

use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};

use object_store::ObjectStoreExt;
use pagewake_recoverylog::runtime::block_on;
use pagewake_tests::network::{Minio, Relayed, relay};

use super::*;
use crate::command::Sandbox;

pub fn a_versioned_bucket_reopens(server: &Seaweed) {
    server.create_versioned_bucket("versioned");
    let url = server.url("log").replace("@logs", "@versioned");
    let backend = writer(&url);
    fill(&*backend, 1..=4);
    backend.trim(Slot(2)).unwrap();
    backend.trim(Slot(3)).unwrap();
    for from in 3..=5 {
        assert_eq!(
            settled(|| numbers(&*open(&url), from)),
            Ok((from..=4).collect())
        );
    }
}

/// Moves the first keys of each listing to its end.
fn out_of_order(request: Relayed) -> Vec<u8> {
    let answer = request.forward();
    if !request.head.contains("list-type=2") {
        return answer;
    }
    let answer = String::from_utf8(answer).unwrap();
    let Some((start, end)) = answer.find("<Contents>").zip(answer.rfind("</Contents>")) else {
        return answer.into();
    };
    let (keys, rest) = answer[start..].split_at(end + "</Contents>".len() - start);
    let mut keys: Vec<_> = keys.split_inclusive("</Contents>").collect();
    let moved = keys.len() * 9 / 10;
    keys.rotate_left(moved);
    [&answer[..start], &keys.concat(), rest].concat().into()
}

pub fn a_listing_out_of_order_hides_no_commit(port: u16) {
    let (sandbox, url) = (Sandbox::new(), Seaweed::url_at(port, "unordered"));
    let inserts = "INSERT INTO t VALUES (1);".repeat(40);
    sandbox.ok(&[
        "sql",
        "s",
        "--log",
        &url,
        &format!("CREATE TABLE t (n); {inserts}"),
    ]);
    let url = Seaweed::url_at(relay(port, out_of_order), "unordered");
    sandbox.ok(&["export", "cold", "--log", &url, "copy.db"]);
    let copy = rusqlite::Connection::open(sandbox.path("copy.db")).unwrap();
    let count = copy.query_row("SELECT count(*) FROM t", [], |row| row.get(0));
    assert_eq!(count, Ok(40));

    let backend = open(&url);
    let before = backend.stored_bytes().unwrap();
    backend.trim(Slot(40)).unwrap();
    assert!(backend.stored_bytes().unwrap() < before / 2);
}

pub fn failures_are_judged_by_status(port: u16) {
    let status = Arc::new(AtomicU16::new(0));
    let next = status.clone();
    let port = relay(port, move |request| match next.swap(0, Ordering::SeqCst) {
        0 => request.forward(),
        status => Relayed::answer(status, "<html>no certificate in this region</html>"),
    });
    let backend = writer(&Seaweed::url_at(port, "statuses"));
    let answer_to = |code| {
        status.store(code, Ordering::SeqCst);
        backend.append(Slot(1), "1".into()).unwrap_err()
    };
    for code in [408, 429, 500, 503, 520, 524, 599] {
        let error = answer_to(code);
        assert!(
            matches!(&error, LogError::Unavailable(text) if text.contains(&code.to_string())),
            "{error:?}"
        );
    }
    for code in [400, 403, 501] {
        assert!(matches!(answer_to(code), LogError::Refused(_)), "{code}");
    }
    assert!(matches!(answer_to(507), LogError::Full(_)));
    fill(&*backend, [1]);

    let objects = backend.snapshot_place().unwrap().objects;
    status.store(520, Ordering::SeqCst);
    block_on(async move { objects.put(&"a".into(), "bytes".into()).await }).unwrap();
}

pub fn a_server_may_drop_the_request_after_each_refusal(port: u16) {
    let drops = Arc::new(AtomicU16::new(0));
    let (dropped, has_refused) = (drops.clone(), AtomicBool::new(false));
    let port = relay(port, move |request| {
        if has_refused.swap(false, Ordering::SeqCst) {
            dropped.fetch_add(1, Ordering::SeqCst);
            return Vec::new();
        }
        let answer = request.forward();
        has_refused.store(answer.starts_with(b"HTTP/1.0 412"), Ordering::SeqCst);
        answer
    });
    writer(&Seaweed::url_at(port, "dropping"));
    assert!(drops.load(Ordering::SeqCst) >= 2);
}

pub fn a_server_that_turns_down_every_if_match_is_refused(port: u16) {
    let port = relay(port, |request| match request.head.contains("\nif-match:") {
        true => Relayed::answer(412, "<Code>PreconditionFailed</Code>"),
        false => request.forward(),
    });
    assert_refused(&Seaweed::url_at(port, "strict"), "whose condition holds");
}

pub fn an_audit_is_free_and_the_lease_is_long(port: u16) {
    let proxy = Proxy::to(port);
    let backend = writer(&Seaweed::url_at(proxy.port, "cost"));
    assert_eq!(proxy.requests_during(|| backend.audit().unwrap()), "");
    let leases_a_day = 24 * 3600 / backend.default_lease().as_secs();
    assert!(leases_a_day * 8 <= 12_000);
}

#[test]
fn a_full_bucket_is_called_full() {
    let minio = Minio::start();
    let (backend, bytes) = (writer(&minio.url("log")), Bytes::from(vec![7; 100_000]));
    minio.set_quota(Some(50_000));
    let full = settled(|| backend.append(Slot(1), bytes.clone()));
    assert!(
        matches!(&full, Err(LogError::Full(text)) if text.contains("is full")),
        "{full:?}"
    );
    let (objects, content) = (backend.snapshot_place().unwrap().objects, bytes.clone());
    let error = block_on(async move { objects.put(&"a".into(), content.into()).await });
    assert!(error.unwrap_err().to_string().contains("is full"));
    minio.set_quota(None);
    assert_eq!(
        settled(|| backend.append(Slot(1), bytes.clone())),
        Ok(Appended::Written)
    );
}
