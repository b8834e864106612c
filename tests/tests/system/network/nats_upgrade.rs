//! A cluster in which NATS 2.10 leads a replica that runs the newest version.

use pagewake_tests::network::Nats;
use serde_json::json;

use super::*;

#[test]
#[ignore = "needs two versions of NATS, and is run by scripts/test-newest-nats"]
fn an_upgraded_replica_stores_nothing_that_its_leader_turns_down() {
    let mut nats = Nats::cluster();
    let deposed = settled(|| try_writer(&nats.url("log"))).unwrap();
    fill(&*deposed, 1..=2);
    let upgraded = (nats.settled_leader("log") + 1) % 3;
    nats.upgrade(upgraded);
    nats.settled_leader("log");

    // To find the head, it first has to make sure that the leader is up to date.
    let successor = settled(|| try_writer(&nats.url("log"))).unwrap();
    assert_eq!(settled(|| numbers(&*successor, 1)), Ok(vec![1, 2]));
    fill(&*successor, [3]);
    // No takeover comes sooner after a primary's last append.
    std::thread::sleep(Duration::from_secs(1));
    let late = settled(|| deposed.append(Slot(3), "30".into()));
    assert_eq!(late, Ok(Appended::Taken));
    fill(&*successor, 4..=6);

    let newest = json!({ "last_by_subj": "pagewake.log.log" });
    let last = nats.client().api("STREAM.MSG.GET.log", newest);
    let held = eventually("the upgraded replica to have the last append", || {
        let state = nats.replica_state(upgraded, "log");
        (state["last_ts"] == last["message"]["time"]).then_some(state)
    });
    assert_eq!(held["last_seq"], 6);
}
