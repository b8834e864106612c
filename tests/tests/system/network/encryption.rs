//! Encrypted stores on every kind of log, and the commands for keys.

use std::fs;
use std::io::Read;
use std::sync::Barrier;
use std::time::Duration;

use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use pagewake::{ErrorKind, Key, Store};
use pagewake_recoverylog::{Slot, runtime};

use super::open;
use super::place::{Place, scenarios, text};
use crate::command::{Sandbox, converse};

scenarios!(
    everywhere: [no_plaintext, rekey_beside_a_primary, creators_agree_on_a_data_key],
    nats: [],
);

const TABLE: &str = "q7Zk2xWv9LmR4tYb8NcJ5hGd";

/// What the host of a log can see: its slots, and the names and contents of the objects beside it.
fn stored(url: &str) -> [Vec<u8>; 2] {
    let log = open(url);
    let (mut slots, mut next) = (Vec::new(), 1);
    while let read @ [_, ..] = &log.read(Slot(next), Duration::ZERO).unwrap()[..] {
        next += read.len() as u64;
        slots.extend(read.concat());
    }
    let objects = log.snapshot_place().unwrap().objects;
    let snapshots = runtime::block_on(async move {
        let mut all = Vec::new();
        for object in objects.list(None).try_collect::<Vec<_>>().await.unwrap() {
            let found = objects.get(&object.location).await.unwrap();
            all.extend(object.location.as_ref().as_bytes());
            all.extend(found.bytes().await.unwrap());
        }
        all
    });
    [slots, snapshots].map(with_zstd_frames_unpacked)
}

fn with_zstd_frames_unpacked(mut bytes: Vec<u8>) -> Vec<u8> {
    let mut unpacked = Vec::new();
    for at in (0..bytes.len()).filter(|at| bytes[*at..].starts_with(b"\x28\xb5\x2f\xfd")) {
        let frame = zstd::Decoder::with_buffer(&bytes[at..]).unwrap();
        let _ = frame.single_frame().read_to_end(&mut unpacked);
    }
    bytes.extend(unpacked);
    bytes
}

fn contains(bytes: &[u8], marker: &[u8]) -> bool {
    bytes.windows(marker.len()).any(|window| window == marker)
}

fn assert_no_plaintext(sandbox: &Sandbox, url_of: impl Fn(&str) -> String) {
    let mut random = fastrand::Rng::with_seed(18);
    // The second is larger than a slot of NATS.
    let rows = [32, 1_200_000].map(|bytes| Vec::from_iter((0..bytes).map(|_| random.u8(..))));
    let key = Key::generate();
    for (name, is_encrypted) in [("clear", false), ("secret", true)] {
        let node = |directory: &str| {
            let builder = Store::builder(sandbox.path(directory)).log(url_of(name));
            match is_encrypted {
                true => builder.key(key.clone()),
                false => builder,
            }
        };
        let store = node(name).open().unwrap();
        let db = store.connect().unwrap();
        (db.execute_batch(&format!("CREATE TABLE {TABLE} (body)"))).unwrap();
        for row in &rows {
            (db.execute(&format!("INSERT INTO {TABLE} VALUES (?1)"), [row])).unwrap();
        }
        drop(db);
        store.snapshot().unwrap();
        assert_eq!(store.status().unwrap().encrypted, is_encrypted);
        store.close().unwrap();
        assert_eq!(node("cold").verify().unwrap().databases, ["main.db"]);

        let [log, snapshots] = stored(&url_of(name));
        for marker in [TABLE.as_bytes(), &rows[0], &rows[1][600_000..][..32]] {
            assert_eq!(contains(&log, marker), !is_encrypted, "in the {name} log");
            let is_found = contains(&snapshots, marker);
            assert_eq!(is_found, !is_encrypted, "in the {name} snapshots");
        }
    }
}

fn no_plaintext(place: &Place) {
    assert_no_plaintext(place, |name| {
        place.url_at(&place.ports, &format!("{}_{name}", place.name))
    });
}

#[test]
fn no_plaintext_in_files() {
    let sandbox = Sandbox::new();
    assert_no_plaintext(&sandbox, |name| {
        format!("file://{}-log", sandbox.path(name).display())
    });
}

fn save_key(sandbox: &Sandbox, file: &str) -> String {
    let key = sandbox.ok(&["keygen"]);
    fs::write(sandbox.path(file), &key).unwrap();
    key.trim().into()
}

fn assert_rekey(sandbox: &Sandbox, url: &str) {
    assert_ne!(save_key(sandbox, "old"), save_key(sandbox, "new"));
    let on = |arguments: &[&'static str]| [arguments, &["--log", url]].concat();
    let mut primary = (sandbox
        .command(&on(&["sql", "a", "--key-file", "old"]))
        .spawn())
    .unwrap();
    converse(&mut primary, "CREATE TABLE t AS SELECT 1 AS n");
    let rekey = on(&["rekey", "b", "--key-file", "old", "--new-key-file", "new"]);
    sandbox.ok(&rekey);
    converse(&mut primary, "INSERT INTO t VALUES (2)");
    assert!(primary.wait_with_output().unwrap().status.success());

    sandbox.fails(&rekey, 2, "wrong key");
    sandbox.fails(&on(&["sql", "b", "SELECT 1"]), 2, "no key was given");
    let sum = on(&["sql", "b", "--key-file", "new", "SELECT sum(n) FROM t"]);
    assert_eq!(sandbox.ok(&sum), "3\n");
}

fn rekey_beside_a_primary(place: &Place) {
    assert_rekey(place, &place.url());
}

#[test]
fn rekey_beside_a_primary_of_a_file_log() {
    assert_rekey(&Sandbox::new(), "file://log");
}

/// Each node has found the log empty before any of them writes.
fn creators_agree_on_a_data_key(place: &Place) {
    let (key, start) = (Key::generate(), Barrier::new(3));
    let node = |name| place.node(name).key(key.clone());
    let standbys = ["a", "b", "c"].map(|name| node(name).open_standby().unwrap());
    std::thread::scope(|scope| {
        for standby in standbys {
            scope.spawn(|| {
                start.wait();
                let store = standby.promote().unwrap();
                let sql = "CREATE TABLE IF NOT EXISTS t (n); INSERT INTO t VALUES (1)";
                store.connect().unwrap().execute_batch(sql).unwrap();
                store.close().unwrap();
            });
        }
    });
    let reader = node("cold").open_read_only().unwrap();
    let count = text(&reader.connect().unwrap(), "SELECT count(*) FROM t");
    assert_eq!(count, "3");
    let objects = open(&place.url()).snapshot_place().unwrap().objects;
    let keys = runtime::block_on(objects.list(Some(&"keys".into())).try_collect::<Vec<_>>());
    assert_eq!(keys.unwrap().len(), 1);
    let wrong = place.node("cold").key(Key::generate()).open().map(drop);
    assert_eq!(wrong.unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn a_key_comes_from_an_option_a_job_file_or_the_environment() {
    let sandbox = Sandbox::new();
    let key = save_key(&sandbox, "key");
    let with_variable = |arguments: &[&str], value: &str| {
        let mut command = sandbox.command(arguments);
        let command = command.env("PAGEWAKE_KEY", value).env("RUST_LOG", "trace");
        let output = command.output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!printed.contains(&key[1..]), "{printed}");
        (output.status.code().unwrap(), printed)
    };
    let create = [
        "sql",
        "s",
        "CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (7)",
    ];
    for bad in ["", &key[1..]] {
        let (status, printed) = with_variable(&create, bad);
        assert!(status == 2 && printed.contains("PAGEWAKE_KEY does not hold a key"));
    }
    assert_eq!(with_variable(&create, &key).0, 0);
    let (_, status) = with_variable(&["status", "s", "--key-file", "key"], "overridden");
    assert!(status.contains("encrypted  yes"), "{status}");

    fs::create_dir(sandbox.path("jobs")).unwrap();
    let store = "store: ../s\nkey_file: ../key\n";
    let pipes = "pipes:\n- name: copy\n  source: {type: sql, system: store, table: t}\n  sink: {type: table, system: store, table: u}\n";
    fs::write(sandbox.path("jobs/job.yaml"), [store, pipes].concat()).unwrap();
    sandbox.ok(&["run", "jobs/job.yaml", "--once"]);
    let step = "sql: SELECT id FROM u\n";
    fs::write(sandbox.path("jobs/step.yaml"), [store, step].concat()).unwrap();
    let answer = sandbox.run(&["exec", "jobs/step.yaml"], b"{}");
    assert!(contains(&answer.stdout, b"7"), "{answer:?}");

    for command in [
        &["sql", "s", "SELECT 1"][..],
        &["entities", "s", "d"],
        &["reset", "s", "copy"],
        &["export", "s", "out.db"],
        &["status", "s"],
        &["log", "s"],
        &["snapshot", "s"],
        &["restore", "s", "new", "--at", "2"],
        &["salvage", "s", "new"],
        &["branch", "s", "new"],
        &["detach", "s"],
        &["verify", "s"],
        &["remove", "s", "--db", "main.db"],
    ] {
        sandbox.fails(command, 2, "no key was given");
    }
    let salvage = ["salvage", "s", "clear", "--new-unencrypted"];
    assert_eq!(with_variable(&salvage, &key).0, 0);
    let status = sandbox.ok(&["status", "clear", "--json"]);
    assert!(status.contains("\"encrypted\":false"), "{status}");
    sandbox.fails(
        &["status", "clear", "--key-file", "key"],
        2,
        "not encrypted",
    );
    sandbox.ok(&["salvage", "clear", "again", "--new-key-file", "key"]);
    sandbox.ok(&["verify", "again", "--key-file", "key"]);

    let search = ["-rlF", &key, "s", "again"];
    let found = sandbox.program("grep", &search).output().unwrap();
    assert_eq!(found.status.code(), Some(1), "{found:?}");
}
