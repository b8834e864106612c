//! The tests that every backend must pass. They panic on a failure.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, WriteMultipart};
use pagewake_proto::record::Body;
use pagewake_proto::{Changes, FileChange, Handoff, Patch};

use crate::backend::{Appended, Backend};
use crate::chain::Bookmark;
use crate::environment::Machine;
use crate::error::LogError;
use crate::ids::Slot;
use crate::player::Player;
use crate::recorder::{Recorder, RecorderOptions};
use crate::runtime;

/// Opens a new client of the log with this name, which no other run has used.
pub type Connect<'a> = &'a dyn Fn(&str) -> Arc<dyn Backend>;

pub fn run(connect: Connect<'_>) {
    slots_are_filled_once_and_read_in_order(connect);
    a_waiting_read_sees_a_new_slot(connect);
    trimming_never_reopens_a_slot(connect);
    only_one_writer_proceeds(connect);
    large_records_travel_in_parts(connect);
    a_backlog_ends_though_the_writer_stays_ahead(connect);
    the_lease_keeps_its_last_value(connect);
    snapshot_files_round_trip(connect);
}

fn writer(connect: Connect<'_>, name: &str) -> Arc<dyn Backend> {
    let backend = connect(name);
    assert_eq!(backend.prepare_to_write("the first writer"), Ok(None));
    backend
}

fn read_all(backend: &dyn Backend, from: Slot) -> Vec<Bytes> {
    let mut slots = Vec::new();
    loop {
        let next = Slot(from.0 + slots.len() as u64);
        match backend.read(next, Duration::ZERO).unwrap() {
            more if more.is_empty() => return slots,
            more => slots.extend(more),
        }
    }
}

fn fill(backend: &dyn Backend, slots: &[Bytes]) {
    for (number, bytes) in (1..).zip(slots) {
        assert_eq!(
            backend.append(Slot(number), bytes.clone()),
            Ok(Appended::Written)
        );
    }
}

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    let words = (0u32..)
        .flat_map(|n| crc32fast::hash(&n.wrapping_mul(n ^ 0x9e37).to_be_bytes()).to_le_bytes());
    words.take(length).collect()
}

fn slots_are_filled_once_and_read_in_order(connect: Connect<'_>) {
    let reader = connect("order");
    assert_eq!(reader.read(Slot::FIRST, Duration::ZERO), Ok(Vec::new()));
    let backend = writer(connect, "order");
    let largest = noise(backend.max_slot_bytes()).into();
    let slots = [Bytes::from("one"), largest, Bytes::from("three")];
    fill(&*backend, &slots);
    for taken in [1, 3] {
        assert_eq!(
            backend.append(Slot(taken), "other".into()),
            Ok(Appended::Taken)
        );
    }
    assert_eq!(backend.append(Slot(3), "three".into()), Ok(Appended::Taken));
    assert!(read_all(&*reader, Slot::FIRST) == slots);
    assert!(read_all(&*reader, Slot(3)) == slots[2..]);
    assert_eq!(reader.read(Slot(9), Duration::ZERO), Ok(Vec::new()));
    assert!(reader.stored_bytes().unwrap() > backend.max_slot_bytes() as u64);
}

fn a_waiting_read_sees_a_new_slot(connect: Connect<'_>) {
    let (backend, reader) = (writer(connect, "wait"), connect("wait"));
    assert_eq!(
        reader.read(Slot::FIRST, Duration::from_millis(20)),
        Ok(Vec::new())
    );
    let waiting = std::thread::spawn(move || reader.read(Slot::FIRST, Duration::from_secs(30)));
    fill(&*backend, &["news".into()]);
    assert_eq!(waiting.join().unwrap(), Ok(vec!["news".into()]));
}

fn trimming_never_reopens_a_slot(connect: Connect<'_>) {
    let backend = writer(connect, "trim");
    // Large enough that a backend which trims whole segments drops some.
    let slots: Vec<Bytes> = (0..5)
        .map(|n| vec![n; backend.max_slot_bytes().min(60_000)].into())
        .collect();
    fill(&*backend, &slots);
    let before = backend.stored_bytes().unwrap();
    backend.trim(Slot(5)).unwrap();
    backend.trim(Slot(2)).unwrap();
    assert!(backend.stored_bytes().unwrap() < before);
    let refill = backend.append(Slot::FIRST, "again".into());
    assert!(
        matches!(refill, Ok(Appended::Taken) | Err(LogError::Trimmed { .. })),
        "{refill:?}"
    );
    let reader = connect("trim");
    let gone = reader.read(Slot::FIRST, Duration::ZERO);
    assert!(matches!(gone, Err(LogError::Trimmed { .. })), "{gone:?}");
    assert!(read_all(&*reader, Slot(5)) == slots[4..]);
    assert_eq!(backend.append(Slot(6), "six".into()), Ok(Appended::Written));
}

fn take_over(backend: &Arc<dyn Backend>, head: Bookmark) -> Option<Arc<Recorder>> {
    let options = RecorderOptions {
        environment: Arc::new(Machine),
        unacknowledged_bytes: 1 << 20,
        timeout: Duration::from_secs(30),
    };
    Recorder::take_over(backend.clone(), head, Handoff::default(), options).unwrap()
}

fn changes(edits: Vec<u8>) -> Body {
    let patches = vec![Patch {
        edits,
        ..Patch::default()
    }];
    let files = vec![FileChange {
        patches,
        ..FileChange::default()
    }];
    Body::Changes(Changes {
        files,
        commit: true,
    })
}

fn only_one_writer_proceeds(connect: Connect<'_>) {
    let (first, second) = (writer(connect, "fence"), connect("fence"));
    let old = take_over(&first, Bookmark::default()).unwrap();
    let head = old.durable();
    if second.lease().is_none() {
        let holder = "the first writer".into();
        assert_eq!(
            second.prepare_to_write("the second"),
            Err(LogError::Locked { holder })
        );
        first.release();
    }
    second.prepare_to_write("the second").unwrap();
    assert!(take_over(&second, Bookmark::default()).is_none());
    let new = take_over(&second, head).unwrap();
    let refused = old.wait(old.push(changes(vec![1])).unwrap());
    assert!(refused.is_err() && (first.lease().is_none() || refused == Err(LogError::Fenced)));
    assert!(old.push(changes(vec![2])).is_err());
    new.wait(new.push(changes(vec![3])).unwrap()).unwrap();
    assert_eq!(play_all(connect("fence"), head)[1..], [changes(vec![3])]);
}

fn play_all(backend: Arc<dyn Backend>, from: Bookmark) -> Vec<Body> {
    let mut player = Player::new(backend, from);
    std::iter::from_fn(|| player.play(Duration::ZERO).unwrap()?.record.body).collect()
}

fn large_records_travel_in_parts(connect: Connect<'_>) {
    let backend = writer(connect, "parts");
    let recorder = take_over(&backend, Bookmark::default()).unwrap();
    let head = recorder.durable();
    let bodies = [vec![1], noise(backend.max_slot_bytes() * 5 / 2), vec![2]].map(changes);
    for body in &bodies {
        recorder.push(body.clone()).unwrap();
    }
    recorder.wait(recorder.last_position()).unwrap();
    assert!(recorder.durable().slot.0 >= head.slot.0 + 4);
    assert!(play_all(connect("parts"), head) == bodies);
}

fn a_backlog_ends_though_the_writer_stays_ahead(connect: Connect<'_>) {
    let recorder = take_over(&writer(connect, "backlog"), Bookmark::default()).unwrap();
    let write = || recorder.wait(recorder.push(changes(vec![1]))?);
    (0..3).try_for_each(|_| write()).unwrap();
    let goal = recorder.last_position();
    let mut player = Player::new(connect("backlog"), Bookmark::default());
    let is_ended = (0..50).any(|_| {
        write().unwrap();
        player.play_backlog().unwrap().is_none()
    });
    assert!(is_ended && player.tip().chain.position > goal);
}

fn the_lease_keeps_its_last_value(connect: Connect<'_>) {
    let (backend, reader) = (writer(connect, "lease"), connect("lease"));
    let (Some(lease), Some(seen)) = (backend.lease(), reader.lease()) else {
        return;
    };
    assert_eq!(seen.get(), Ok(None));
    for value in ["first", "second"] {
        lease.put(value.into()).unwrap();
        assert_eq!(seen.get(), Ok(Some(value.into())));
    }
    assert_eq!(reader.read(Slot::FIRST, Duration::ZERO), Ok(Vec::new()));
}

fn snapshot_files_round_trip(connect: Connect<'_>) {
    let unborn = connect("objects").snapshot_place().unwrap().objects;
    runtime::block_on(async move { assert_eq!(list(&*unborn, "files").await, []) });
    let ours = writer(connect, "objects").snapshot_place().unwrap().objects;
    let theirs = connect("objects").snapshot_place().unwrap().objects;
    runtime::block_on(async move {
        let (small, large) = (Path::from("manifests/a"), Path::from("files/b.pack"));
        let content = noise(6 << 20);
        ours.put(&small, "old".into()).await.unwrap();
        ours.put(&small, "hints".into()).await.unwrap();
        let parts = ours.put_multipart(&large).await.unwrap();
        let mut upload = WriteMultipart::new_with_chunk_size(parts, (5 << 20) + 7);
        upload.write(&content);
        assert_eq!(list(&*theirs, "files").await, []);
        upload.finish().await.unwrap();
        assert_eq!(
            list(&*theirs, "files").await,
            [(large.clone(), content.len() as u64)]
        );
        assert!(theirs.get(&large).await.unwrap().bytes().await.unwrap() == content);
        assert_eq!(
            theirs.get(&small).await.unwrap().bytes().await.unwrap(),
            "hints"
        );
        for range in [0..1, 262_000..800_000, 5_242_000..content.len()] {
            let wanted = range.start as u64..range.end as u64;
            assert!(theirs.get_range(&large, wanted).await.unwrap() == content[range]);
        }
        ours.delete(&large).await.unwrap();
        assert_eq!(list(&*theirs, "files").await, []);
        let gone = theirs.get(&large).await;
        assert!(matches!(gone, Err(object_store::Error::NotFound { .. })));
    });
}

async fn list(objects: &dyn ObjectStore, prefix: &str) -> Vec<(Path, u64)> {
    let listing = objects.list(Some(&prefix.into()));
    listing
        .map_ok(|found| (found.location, found.size))
        .try_collect()
        .await
        .unwrap()
}
