//! The options of a SQL source, and datasets.

use pagewake_tests::databases::Engine;
use serde_json::json;

use super::{Site, on_each_engine};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(9), at INT); INSERT INTO t VALUES (1, 'a', 30), (2, NULL, 10), (3, 'c', 20)";
const SQL: &str = "type: sql, system: db";

impl Site {
    fn cursor(&self) -> serde_json::Value {
        self.pipes()[0]["cursors"][0]["cursor"].clone()
    }
}

on_each_engine!(
    a_dataset_gets_a_version_for_each_change,
    a_query_has_an_incremental_form,
    a_source_only_reads
);

fn a_dataset_gets_a_version_for_each_change(engine: Engine) {
    let site = Site::new(engine, TABLE);
    site.pipe(&format!("{SQL}, table: t, updated_column: at, whitelist: [v, at], blacklist: at, rescan_run_count: 3"), "type: dataset");
    site.run();
    site.db.run("UPDATE t SET v = 'b', at = 40 WHERE id = 2; UPDATE t SET at = 41 WHERE id = 1; DELETE FROM t WHERE id = 3");
    assert_eq!(
        [site.run(), site.run(), site.run()],
        [
            "2 rows read, 1 written",
            "1 rows read, 0 written",
            "2 rows read, 0 written, 1 deleted"
        ]
    );
    site.db.run("INSERT INTO t VALUES (3, 'c', 50)");
    site.run();
    let version = |id, updated, deleted, v| json!({ "_id": id, "_updated": updated, "_deleted": deleted, "v": v });
    let later = [
        version("2", 4, false, "b"),
        version("3", 5, true, "c"),
        version("3", 6, false, "c"),
    ];
    assert_eq!(
        site.entities(&["p"])[0],
        json!({ "_id": "2", "_updated": 1, "_deleted": false })
    );
    assert_eq!(site.entities(&["p", "--since", "3"]), later);
    assert_eq!(site.entities(&["p", "--latest"]).len(), 3);
    site.sandbox
        .fails(&["entities", "s", "pp"], 2, "did you mean \"p\"?");
}

fn a_query_has_an_incremental_form(engine: Engine) {
    let site = Site::new(engine, TABLE);
    let query = format!(
        "{SQL}, query: ['SELECT id, v, at', 'FROM t;'], primary_key: [id], updated_column: at"
    );
    site.pipe(&format!("{query}, updated_query: 'SELECT at, v, id FROM t WHERE at > :since ORDER BY at LIMIT 1', is_chronological: true"), "");
    site.run();
    site.db
        .run("INSERT INTO t VALUES (4, 'd', 31), (5, 'e', 32)");
    assert_eq!(site.run(), "2 rows read, 2 written");
    assert_eq!(site.store("SELECT * FROM p WHERE id > 3"), "4|d|31\n5|e|32");

    site.pipe(&format!("{query}, updated_query: 'SELECT * FROM t WHERE at >= :since ORDER BY id', is_chronological: true, initial_since_value: 0"), "");
    site.fails(2, "has changed since its cursor was saved");
    site.sandbox.ok(&["reset", "s", "p"]);
    site.fails(2, "are out of order");
    site.pipe(&format!("{query}, initial_since_value: '31'"), "");
    assert_eq!(site.run(), "2 rows read, 0 written");
}

fn a_source_only_reads(engine: Engine) {
    let site = Site::new(engine, TABLE);
    site.pipe(
        &format!("{SQL}, query: 'DELETE FROM t RETURNING id', primary_key: id"),
        "",
    );
    assert!(!site.sandbox.run(super::RUN, b"").status.success());
    assert_eq!(site.db.run("SELECT count(*) FROM t"), "3");
}

#[test]
fn the_offset_is_saved_when_the_options_say() {
    let (table, query) = (
        "table: t",
        "query: 'SELECT * FROM t ORDER BY id', primary_key: id",
    );
    for (options, midway, at_the_end) in [
        (table.to_owned(), Some("at >= 10"), Some("at >= 30")),
        (
            format!("{table}, is_chronological_full: false"),
            Some("id > 1"),
            Some("at >= 30"),
        ),
        (
            format!("{table}, supports_since: false"),
            Some("id > 1"),
            None,
        ),
        (query.to_owned(), None, Some("at >= 30")),
        (
            format!("{query}, is_chronological: true"),
            Some("at >= 10"),
            Some("at >= 30"),
        ),
        (
            format!("{query}, is_since_comparable: false"),
            None,
            Some("at >= 20"),
        ),
    ] {
        let site = Site::new(Engine::Sqlite, &TABLE.replace("id INT", "id INTEGER"));
        site.pipe(
            &format!("{SQL}, updated_column: at, fetch_size: 1, {options}"),
            "",
        );
        site.run_batches(1);
        assert_eq!(site.cursor(), json!(midway), "{options}");
        site.run();
        assert_eq!(site.cursor(), json!(at_the_end), "{options}");
    }
}

#[test]
fn a_full_run_deletes_only_when_it_completes() {
    let site = Site::new(
        Engine::Sqlite,
        &format!(
            "{TABLE}; CREATE VIEW fragile AS SELECT id, json(coalesce(v, 0) || '') AS v FROM t"
        ),
    );
    site.db.run("UPDATE t SET v = id");
    site.pipe(
        &format!("{SQL}, table: fragile, primary_key: id, fetch_size: 1"),
        "table: copy",
    );
    site.run();
    site.db
        .run("DELETE FROM t WHERE id = 1; UPDATE t SET v = '{' WHERE id = 3");
    site.fails(1, "malformed JSON");
    assert_eq!(site.store("SELECT count(*) FROM copy"), "3");
    site.db.run("UPDATE t SET v = id");
    site.run_batches(1);
    assert_eq!(site.store("SELECT count(*) FROM copy"), "3");
    assert_eq!(site.run(), "2 rows read, 0 written, 1 deleted");

    site.db.run("DELETE FROM t");
    let pipe = |more| {
        format!(
            "pipes: [{{ name: p, sink: {{ table: copy }}, source: {{ {SQL}, table: fragile, primary_key: id, {more} }} }}]"
        )
    };
    site.job(&format!(
        "global_defaults: {{ if_source_empty: fail }}\n{}",
        pipe("")
    ));
    site.fails(1, "the source is empty");
    site.job(&format!(
        "global_defaults: {{ if_source_empty: fail }}\n{}",
        pipe("if_source_empty: accept")
    ));
    assert_eq!(site.run_full(), "0 rows read, 0 written, 2 deleted");
}

#[test]
fn ids_cannot_collide_and_nulls_can_be_kept() {
    let site = Site::new(
        Engine::Sqlite,
        r"CREATE TABLE t (a, b, v, PRIMARY KEY (a, b));
          INSERT INTO t (a, b) VALUES ('x:y', 'z'), ('x', 'y:z'), ('x\', 'y:z'), (1, 'k'), ('1', 'k'), (x'31', 'k'), (NULL, 'k')",
    );
    site.pipe(
        &format!("{SQL}, table: t, preserve_null_values: true, whitelist: v"),
        "type: dataset, dataset: d",
    );
    assert_eq!(site.run(), "7 rows read, 6 written, 1 skipped");
    let entities = site.entities(&["d"]);
    let ids: Vec<_> = entities
        .iter()
        .map(|entity| entity["_id"].as_str().unwrap())
        .collect();
    assert_eq!(
        ids,
        [
            r"x\:y:z",
            r"x:y\:z",
            r"x\\:y\:z",
            "1:k",
            r"\'1:k",
            r"\x31:k"
        ]
    );
    assert_eq!(entities[0].get("v"), Some(&json!(null)));
}
