//! Snapshots that are read in place over a network, by cold nodes, readers of the past and branches.

use std::time::Duration;

use pagewake::ErrorKind;
use pagewake_tests::network::{Seaweed, eventually};

use super::place::{Place, scenarios, text};

scenarios!(
    everywhere: [a_cold_node_outlasts_an_outage, a_branch_of_a_network_store],
    nats: [],
);

pub const ROWS: &str = "SELECT count(*) || ' ' || sum(length(body)) FROM t";

/// More than a store that is fetched whole. Returns a position at which it has 6000 rows.
pub fn load(place: &Place) -> pagewake::Position {
    let store = place.node("lost").retain(Duration::ZERO).open().unwrap();
    let db = store.connect().unwrap();
    db.execute_batch(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, body);
         WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 6000)
         INSERT INTO t SELECT i, hex(randomblob(500)) FROM n",
    )
    .unwrap();
    store.snapshot().and(store.snapshot()).unwrap();
    let position = store.position();
    db.execute("DELETE FROM t WHERE id % 1000 = 0", []).unwrap();
    drop(db);
    store.close().unwrap();
    position
}

fn a_cold_node_outlasts_an_outage(place: &Place) {
    let (position, (proxy, url)) = (load(place), place.proxy());
    let builder = place.node("cold").log(url);
    let past = (builder
        .commit_timeout(Duration::from_secs(5))
        .open_at(position))
    .unwrap();
    let db = past.connect().unwrap();
    let read = |sql| db.query_row(sql, [], |row| row.get::<_, String>(0));
    let one = || read("SELECT body FROM t WHERE id = 3000").ok();
    assert_eq!(eventually("a row", one).len(), 1000);
    assert!(past.status().unwrap().unfetched_bytes > 6_000_000);

    proxy.set_down(true);
    let failure = pagewake::Error::from(read(ROWS).unwrap_err());
    assert_eq!(failure.kind(), ErrorKind::Unavailable, "{failure}");
    proxy.set_down(false);
    assert_eq!(eventually("all rows", || read(ROWS).ok()), "6000 6000000");

    let store = place.node("next").open().unwrap();
    let db = store.connect().unwrap();
    db.execute("UPDATE t SET body = '' WHERE id = 1", [])
        .unwrap();
    eventually("the last page", || {
        (store.status().unwrap().unfetched_bytes == 0).then_some(())
    });
    assert_eq!(text(&db, ROWS), "5994 5993000");
}

fn a_branch_of_a_network_store(place: &Place) {
    load(place);
    // A branch reaches its parent with the credentials in its environment.
    let run = |arguments: &[&str]| {
        let mut command = place.command(arguments);
        command.env("AWS_ACCESS_KEY_ID", Seaweed::KEY);
        command.env("AWS_SECRET_ACCESS_KEY", Seaweed::SECRET);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let url = place.url();
    run(&["branch", "parent", "trial", "--log", &url]);
    assert!(run(&["status", "parent", "--log", &url]).contains("trial"));
    run(&["sql", "parent", "--log", &url, "DROP TABLE t; VACUUM"]);
    (0..2).for_each(|_| _ = run(&["snapshot", "parent"]));
    assert_eq!(run(&["sql", "trial", ROWS]), "5994 5994000\n");
    run(&["detach", "trial"]);
    run(&["snapshot", "parent"]);
    let status: serde_json::Value = run(&["status", "parent", "--json"]).parse().unwrap();
    assert!(
        status["snapshot_bytes"].as_u64() < Some(100_000),
        "{status}"
    );
    assert!(place.ok(&["verify", "trial"]).starts_with("ok"));
}
