//! Reading and branching the past, with the command.

use super::{CREATE, VALUES, live_writer, shell, status};
use crate::command::{Sandbox, converse};

#[test]
fn every_way_to_the_past_shows_the_same_rows_beside_a_live_primary() {
    let sandbox = Sandbox::new();
    let mut primary = live_writer(&sandbox, &["sql", "s"], CREATE);
    sandbox.ok(&["snapshot", "s"]);
    converse(&mut primary, "INSERT INTO t VALUES (2)");
    let then = status(&sandbox, "s");
    converse(&mut primary, "DELETE FROM t");
    let (position, time) = (then["position"].to_string(), then["time"].as_str().unwrap());
    for at in [&position, time] {
        assert_eq!(sandbox.ok(&["sql", "s", "--at", at, VALUES]), "1,2\n");
        sandbox.ok(&["restore", "s", "restored", "--at", at]);
        sandbox.ok(&["branch", "s", "branched", "--at", at]);
        sandbox.ok(&["export", "s", "past.db", "--at", at]);
        shell(
            &sandbox,
            "for copy in restored branched; do pagewake export $copy $copy.db; cmp $copy.db past.db; done
             rm -r restored* branched* past.db; pagewake drop-branch s branched",
        );
    }
    sandbox.fails(
        &["sql", "s", "--at", &position, "DELETE FROM t"],
        1,
        "readonly",
    );
    sandbox.fails(
        &["sql", "s", "--at", "999", VALUES],
        2,
        "outside the horizon",
    );
    sandbox.fails(
        &["branch", "s", "new", "--at", "noon"],
        2,
        "give a position",
    );
    sandbox.fails(&["branch", "s", "s"], 2, "exists");
    assert!(primary.wait_with_output().unwrap().status.success());
}

#[test]
fn a_branch_is_listed_until_it_is_detached_or_dropped() {
    let sandbox = Sandbox::new();
    sandbox.ok(&["sql", "s", CREATE]);
    shell(
        &sandbox,
        "pagewake snapshot s; pagewake branch s a; pagewake branch s b",
    );
    let listed = sandbox.ok(&["status", "s"]);
    assert!(
        listed.contains("a (id ") && listed.contains("b (id "),
        "{listed}"
    );
    assert!(sandbox.ok(&["status", "a"]).contains("depends on"));
    sandbox.fails(&["detach", "s"], 2, "not a branch");
    sandbox.fails(&["drop-branch", "s", "c"], 2, "no branch named \"c\"");

    shell(&sandbox, "pagewake detach a; pagewake drop-branch s b");
    assert_eq!(status(&sandbox, "s")["branches"], serde_json::json!([]));
    shell(&sandbox, "rm -r s");
    assert_eq!(sandbox.ok(&["sql", "a", VALUES]), "1\n");
    sandbox.fails(
        &["sql", "b", VALUES],
        1,
        "Has its parent been moved or deleted",
    );
}
