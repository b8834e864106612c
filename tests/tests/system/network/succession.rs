//! When a client may replace the owner of a network log without waiting for its lease.

use std::fs;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use pagewake::ErrorKind;
use pagewake_tests::network::{Nats, eventually};

use super::healing::{COUNT, run};
use super::place::{Kind, Place, text};
use super::session;

#[test]
fn a_client_of_the_dead_owner_spares_another_successor_the_wait() {
    let nats = Nats::single();
    for (name, is_standby) in [("newcomer", false), ("standby", true)] {
        let place = Place::new(Kind::Nats, name, &nats.ports);
        let mut owner = session::start(&place, "s", &place.url(), &["--lease", "1h"]);
        let create = format!("CREATE TABLE t (n); {COUNT}");
        assert_eq!(owner.1.ask(&create).unwrap(), "0");
        let client = place.node("s").open().unwrap();
        assert_eq!(text(&client.connect().unwrap(), COUNT), "0");
        drop(owner);

        let node = place.node("s");
        let standby = is_standby.then(|| node.clone().open_standby().unwrap());
        let successor = thread::spawn(move || match standby {
            Some(standby) => standby.promote(),
            None => node.open(),
        });
        eventually("the successor's socket", || {
            UnixStream::connect(place.path("s/socket")).ok()
        });
        // Lets the successor settle into its wait.
        thread::sleep(Duration::from_millis(300));
        let writer = thread::spawn(move || run(&client, "INSERT INTO t VALUES (1)"));
        eventually("the write", || writer.is_finished().then_some(()));
        writer.join().unwrap().unwrap();
        let _successor = successor.join().unwrap().unwrap();
        place.assert_restores(COUNT, "1");
    }
}

#[test]
fn a_client_does_not_fence_a_live_primary_whose_directory_is_gone() {
    let nats = Nats::single();
    for (name, is_deleted) in [("moved", false), ("deleted", true)] {
        let place = Place::new(Kind::Nats, name, &nats.ports);
        let (_process, mut owner) = session::start(&place, "s", &place.url(), &[]);
        let create = format!("CREATE TABLE t (n); {COUNT}");
        assert_eq!(owner.ask(&create).unwrap(), "0");
        let client = place.node("s").open().unwrap();
        let joined = client.connect().unwrap();
        assert_eq!(text(&joined, COUNT), "0");

        fs::rename(place.path("s"), place.path("moved")).unwrap();
        if is_deleted {
            eventually("its removal", || {
                fs::remove_dir_all(place.path("moved")).ok()
            });
        }
        let refusal = run(&client, "INSERT INTO t VALUES (1)").unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Busy, "{refusal}");
        assert_eq!(owner.ask(COUNT).unwrap(), "0");
    }
}

#[test]
fn a_client_does_not_take_the_primary_of_a_restored_log_for_its_dead_owner() {
    let mut nats = Nats::single();
    let place = Place::new(Kind::Nats, "restored", &nats.ports);
    let start = |node| {
        let (process, mut dialogue) = session::start(&place, node, &place.url(), &[]);
        let create = format!("CREATE TABLE t (n); {COUNT}");
        assert_eq!(dialogue.ask(&create).unwrap(), "0");
        (process, dialogue)
    };
    nats.back_up();
    let owner = start("s");
    let client = place.node("s").open().unwrap();
    assert_eq!(text(&client.connect().unwrap(), COUNT), "0");
    drop(owner);

    nats.restore_backup();
    let (_process, mut primary) = start("other");
    // The lock file stays, as if a new one had been given its inode.
    for entry in fs::read_dir(place.path("s")).unwrap() {
        let path = entry.unwrap().path();
        if !path.ends_with("lock") {
            let removed = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            removed.unwrap();
        }
    }
    let refusal = run(&client, "INSERT INTO t VALUES (1)").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Busy, "{refusal}");
    assert_eq!(primary.ask(COUNT).unwrap(), "0");
}
