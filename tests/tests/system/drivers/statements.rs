//! A database under the statement step.

use serde_json::json;

use super::spelling::AWKWARD;
use super::{Make, Trial};

const INSERT: &str = "INSERT INTO $t VALUES ({{ message.id }}, {{ message.s }})";

pub fn rows_changes_and_failures(t: &Trial) {
    t.create("id {int} PRIMARY KEY, s {text}");
    let messages = [
        json!({"id": 1, "s": AWKWARD}),
        json!({"id": 1, "s": "again"}),
        json!({"id": 2, "s": null}),
    ];
    let replies = t.exec(json!({"sql": INSERT}), &messages);
    assert_eq!(replies[1]["success"], false);
    if t.make == Make::Kusto {
        // Its T-SQL only reads.
        assert_eq!(replies[0]["success"], false);
        t.sql([format!(
            "INSERT INTO $t VALUES (1, {}), (2, NULL)",
            t.text(AWKWARD)
        )]);
    } else {
        let one = json!({"data": null, "rowCount": 0, "updateCount": 1});
        assert_eq!([&replies[0], &replies[2]], [&one, &one]);
    }
    let select = json!({"sql": "SELECT id, s AS label FROM $t WHERE s = {{ message.s }} OR id = {{ message.id }} ORDER BY id"});
    let replies = t.exec(
        select,
        &[
            json!({"s": AWKWARD, "id": 2}),
            json!({"s": "' OR ''='", "id": 0}),
        ],
    );
    let row = |id, label| json!({t.name("id"): id, t.name("label"): label});
    assert_eq!(
        replies[0],
        json!({"data": [row(1, Some(AWKWARD)), row(2, None)], "rowCount": 2, "updateCount": 0})
    );
    assert_eq!(
        replies[1],
        json!({"data": [], "rowCount": 0, "updateCount": 0})
    );
}

pub fn a_batch_with_a_bad_item(t: &Trial) {
    t.create("id {int} PRIMARY KEY, s {text}");
    let step = |rollback| json!({"sql": INSERT.replace("message", "item"), "batch": true, "batch_items": "{{ message.all }}", "rollback_on_error": rollback});
    let message = [json!({"all": ([1, 1, 2].map(|id| json!({"id": id, "s": "x"})))})];
    let outcome = |rollback| {
        let reply = t.exec(step(rollback), &message).remove(0);
        format!(
            "{} {} {}",
            reply["totalSucceeded"],
            reply["totalFailed"],
            t.scalar("SELECT count(*) AS n FROM $t")
        )
    };
    if t.has_transactions() {
        assert_eq!(outcome(true), "0 1 0");
    } else {
        t.write_step(step(true));
        t.fails(&["exec", "step.json"], "no transactions");
    }
    assert_eq!(
        outcome(false),
        if t.make == Make::Kusto {
            "0 3 0"
        } else {
            "2 1 2"
        }
    );
}
