//! The checker finds each anomaly, and accepts what only looks like one.

use std::collections::BTreeSet;
use std::time::Duration;

use pagewake_torture::check::AnomalyKind::{self, *};
use pagewake_torture::check::check;
use pagewake_torture::cluster::Backend;
use pagewake_torture::history::{History, Outcome, Step, Transaction};
use pagewake_torture::round::Round;

/// Parses `ROLE START END OUTCOME STEP…`. The role is `primary` or `standbyN`. A step is `x+1`,
/// which appends, or `x=1,2`, which reads.
fn transaction(text: &str) -> Transaction {
    let words = Vec::from_iter(text.split(' '));
    let time = |word: &str| Duration::from_secs(word.parse().unwrap());
    let step = |word: &&str| {
        let list = word.as_bytes()[0].into();
        let mut values = word[2..].split_terminator(',').map(|v| v.parse().unwrap());
        match &word[1..2] {
            "+" => Step::Append(list, values.next().unwrap()),
            _ => Step::Read(list, values.collect()),
        }
    };
    Transaction {
        node: (words[0].strip_prefix("standby")).map_or(0, |node| node.parse().unwrap()),
        on_primary: words[0] == "primary",
        invoked: time(words[1]),
        completed: Some(time(words[2])),
        outcome: match words[3] {
            "ok" => Outcome::Ok,
            "failed" => Outcome::Failed,
            _ => Outcome::Unknown,
        },
        steps: words[4..].iter().map(step).collect(),
    }
}

/// The transactions, then a commit after the faults, and then the last read.
fn history(transactions: &[&str], last_read: &str) -> History {
    let texts = transactions.iter().chain(&["primary 91 92 ok z+1 z=1"]);
    History {
        nodes: 1,
        transactions: texts.map(|text| transaction(text)).collect(),
        healed: Duration::from_secs(90),
        last_read: Some(transaction(&format!("primary 98 99 ok z=1 {last_read}"))),
    }
}

fn kinds(history: &History) -> Vec<AnomalyKind> {
    Vec::from_iter(BTreeSet::from_iter(check(history).iter().map(|a| a.kind)))
}

#[track_caller]
fn assert_finds(expected: &[AnomalyKind], transactions: &[&str], last_read: &str) {
    let history = history(transactions, last_read);
    assert_eq!(kinds(&history), expected, "{:#?}", check(&history));
}

#[test]
fn concurrent_transactions_may_take_effect_in_either_order() {
    let overlapping = [
        "primary 1 5 ok x+1",
        "primary 2 6 ok x+2 x=2",
        "primary 3 7 ok x=",
    ];
    assert_finds(&[], &overlapping, "x=2,1");
}

#[test]
fn an_unknown_outcome_may_take_effect_late_or_never() {
    let unknown = ["primary 1 2 unknown x+1", "primary 3 4 ok x= x+2"];
    assert_finds(&[], &unknown, "x=2,1");
    assert_finds(&[], &unknown, "x=2");
}

#[test]
fn an_unknown_outcome_cannot_take_effect_before_it_starts() {
    let early = ["primary 1 2 ok x=1", "primary 3 4 unknown x+1"];
    assert_finds(&[Stale], &early, "x=1");
}

#[test]
fn an_append_is_lost_if_it_was_acknowledged_or_seen() {
    assert_finds(&[LostAppend, Stale], &["primary 1 2 ok x+1"], "x=");
    let seen = ["primary 1 2 unknown x+1", "standby1 3 4 ok x=1"];
    assert_finds(&[LostAppend, NotAPrefix], &seen, "x=");
    let torn = ["primary 1 2 unknown x+1 y+1"];
    assert_finds(&[LostAppend], &torn, "x=1 y=");
}

#[test]
fn a_retry_may_commit_once_and_not_twice() {
    let retried = ["primary 1 2 failed x+1", "primary 3 4 ok x+1"];
    assert_finds(&[], &retried, "x=1");
    assert_finds(&[Duplicate], &retried, "x=1,1");
}

#[test]
fn a_read_holds_only_what_was_committed() {
    assert_finds(&[Garbage], &["primary 1 2 ok y+7"], "x=7 y=7");
    assert_finds(&[AbortedRead], &["primary 1 2 failed x+1"], "x=1");
    let half = ["primary 1 4 ok x+1 x+2", "primary 2 3 ok x=1"];
    assert_finds(&[IntermediateRead, Cycle], &half, "x=1,2");
}

#[test]
fn all_reads_agree_on_the_order() {
    let forked = [
        "primary 1 5 ok x+1",
        "primary 1 5 ok x+2",
        "standby1 2 3 ok x=2",
    ];
    assert_finds(&[Divergence], &forked, "x=1,2");
}

#[test]
fn a_transaction_sees_its_own_appends_in_order() {
    assert_finds(&[Internal], &["primary 1 2 ok x+1 x="], "x=1");
    assert_finds(&[Internal], &["primary 1 2 ok x=1 x+1"], "x=1");
    let swapped = ["primary 1 2 ok x+1 x+2"];
    assert_finds(&[IntermediateRead, Internal], &swapped, "x=2,1");
}

#[test]
fn each_kind_of_dependency_closes_a_cycle() {
    let dirty_write = ["primary 1 2 ok x+1 y+1", "primary 1 2 ok x+2 y+2"];
    assert_finds(&[Cycle], &dirty_write, "x=1,2 y=2,1");
    let circular_flow = ["primary 1 2 ok x+1 y=1", "primary 1 2 ok y+1 x=1"];
    assert_finds(&[Cycle], &circular_flow, "x=1 y=1");
    let write_skew = ["primary 1 2 ok x= y+1", "primary 1 2 ok y= x+1"];
    assert_finds(&[Cycle], &write_skew, "x=1 y=1");
    let lost_update = ["primary 1 2 ok x= x+1", "primary 1 2 ok x= x+2"];
    assert_finds(
        &[Divergence],
        &[lost_update[0], "primary 1 2 ok x+2 x=2"],
        "x=1,2",
    );
    assert_finds(&[Cycle], &lost_update, "x=1,2");
}

#[test]
fn a_follower_may_lag_and_a_primary_may_not() {
    let (write, between) = ("primary 1 2 ok x+1", "primary 3 4 ok y+1");
    assert_finds(&[], &[write, between, "standby1 5 6 ok x="], "x=1 y=1");
    assert_finds(&[Stale], &[write, between, "primary 5 6 ok x="], "x=1 y=1");
    assert_finds(&[Stale], &[write, "primary 3 4 ok x+2"], "x=2,1");
}

#[test]
fn a_follower_never_goes_back() {
    let (write, ahead) = ("primary 1 2 ok x+1", "standby1 3 4 ok x=1");
    assert_finds(&[], &[write, ahead, "standby2 5 6 ok x="], "x=1");
    assert_finds(&[NotAPrefix], &[write, ahead, "standby1 5 6 ok x="], "x=1");
    assert_finds(&[NotAPrefix], &[write, "standby0 5 6 ok x="], "x=1");
}

#[test]
fn a_follower_sees_whole_commits_and_skips_none() {
    let torn = ["primary 1 2 ok x+1 y+1", "standby1 3 4 ok x=1 y="];
    assert_finds(&[NotAPrefix], &torn, "x=1 y=1");
    let skipped = [
        "primary 1 2 ok x+1",
        "primary 3 4 ok y+1",
        "standby1 5 6 ok x= y=1",
    ];
    assert_finds(&[NotAPrefix], &skipped, "x=1 y=1");
}

#[test]
fn the_store_has_to_come_back_on_every_node() {
    let spoilers: [fn(&mut History); 3] = [
        |history| history.healed = Duration::from_secs(95),
        |history| history.nodes = 2,
        |history| history.last_read = None,
    ];
    for spoil in spoilers {
        let mut history = history(&["standby1 93 94 ok z="], "x=");
        assert_eq!(kinds(&history), []);
        spoil(&mut history);
        assert_eq!(kinds(&history), [NoProgress]);
    }
}

#[test]
fn a_fault_of_nats_excuses_a_refusal_and_no_wrong_answer() {
    let fails = |transactions: &[&str], evidence: Option<&str>| {
        let mut history = history(transactions, "x=");
        history.last_read = None;
        let mut round = Round {
            seed: 0,
            backend: Backend::UpgradedNats,
            faults: Vec::new(),
            facts: Default::default(),
            anomalies: check(&history),
            fault_of_nats: evidence.map(String::from),
            history,
        };
        round.facts.refusals.push("damaged".into());
        !round.failures().is_empty()
    };
    assert!(fails(&[], None));
    assert!(!fails(&[], Some("proof")));
    assert!(fails(
        &["primary 1 2 ok x+1", "primary 3 4 ok x="],
        Some("proof")
    ));
}
