//! Tables follow their sources' columns, keys and indexes, unless the user made them.

use std::sync::atomic::{AtomicBool, Ordering};

use pagewake_tests::databases::Engine;

use super::{Site, on_each_engine, on_each_engine_and_mysql};

const TAP: &str = "type: tap, system: db";
const SQL: &str = "type: sql, system: db, table: t";

on_each_engine_and_mysql!(
    a_copy_follows_columns_types_keys_and_tables,
    a_copy_in_another_database_follows_too,
    indexes_and_foreign_keys_come_along,
);
on_each_engine!(
    a_history_keeps_its_rows_through_changes,
    a_users_table_is_never_altered_unasked
);

impl Site {
    fn columns(&self, table: &str) -> String {
        self.store(&format!(
            "SELECT group_concat(name || iif(pk, '*', '')) FROM pragma_table_info('{table}')"
        ))
    }
}

/// SQLite cannot alter a type or a key, so there the table is made again.
fn redefine(engine: Engine, definition: &str, postgresql: &str, mysql: &str) -> String {
    let sqlite = format!(
        "CREATE TABLE n ({definition}); INSERT INTO n SELECT * FROM t; DROP TABLE t; ALTER TABLE n RENAME TO t"
    );
    engine.pick([&*sqlite, postgresql, mysql]).to_owned()
}

fn a_copy_follows_columns_types_keys_and_tables(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, tenant INT NOT NULL, code INT, price DECIMAL(6, 2)); INSERT INTO t VALUES (1, 1, 7, 1.5)",
    );
    site.pipe(TAP, "");
    site.run();
    site.store("CREATE VIEW mine AS SELECT id FROM t; CREATE INDEX my_index ON t (code)");
    let follow = |change: &str, columns| {
        site.db.run(change);
        site.run();
        assert_eq!(site.columns("t"), columns, "{change}");
    };
    let definition =
        "id INT, tenant INT NOT NULL, code TEXT, price DECIMAL_BLOB, PRIMARY KEY (id, tenant)";
    let change = redefine(
        engine,
        definition,
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, tenant), ALTER code TYPE text, ALTER price TYPE numeric(30, 2)",
        "ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (id, tenant), MODIFY code VARCHAR(9), MODIFY price DECIMAL(30, 2)",
    );
    follow(
        &format!("{change}; INSERT INTO t VALUES (1, 2, '00420', '12345678901234567890.25')"),
        "id*,tenant*,code,price",
    );
    assert_eq!(
        site.store("SELECT quote(code), price FROM t ORDER BY tenant"),
        "'7'|1.5\n'00420'|12345678901234567890.25"
    );
    follow(
        "ALTER TABLE t ADD more INT NOT NULL DEFAULT 3",
        "id*,tenant*,code,price,more",
    );
    follow(
        "ALTER TABLE t RENAME COLUMN more TO renamed; ALTER TABLE t DROP COLUMN price",
        "id*,tenant*,code,renamed",
    );
    site.assert_same("SELECT * FROM t ORDER BY tenant");
    site.pipe(
        &format!("{TAP}, tables: [{{ name: t, blacklist: renamed }}]"),
        "",
    );
    follow("SELECT 1", "id*,tenant*,code");
    assert_eq!(site.store("SELECT count(*) FROM mine; SELECT count(*) FROM sqlite_master WHERE name = 'my_index' OR name GLOB '_pagewake_[nk]e*'"), "2\n1");

    site.pipe(TAP, "");
    site.store("CREATE TABLE own (n)");
    site.db.run("ALTER TABLE t RENAME TO u");
    site.run();
    assert_eq!(site.tables(), "own,u");
    assert_eq!(site.pipes()[0]["cursors"].as_array().unwrap().len(), 1);
    site.db.run("DROP TABLE u");
    site.fails(1, "it has no tables at all; nothing was dropped");
    assert_eq!(site.tables(), "own,u");
}

fn a_copy_in_another_database_follows_too(engine: Engine) {
    let site = Site::new(engine, "SELECT 1");
    site.store("CREATE TABLE t (id INTEGER PRIMARY KEY, code INT, old INT, at INT); INSERT INTO t VALUES (1, 7, 0, 0), (2, 8, 0, 0); CREATE INDEX by_code ON t (code)");
    site.pipe("type: tap, system: store, cursor: at", "system: db");
    site.run();
    let grant = engine.pick(["SELECT 1", "GRANT SELECT ON t TO PUBLIC", "SELECT 1"]);
    site.db
        .run(&format!("CREATE INDEX mine ON t (at); {grant}"));
    site.store(
        "DROP TABLE t; CREATE TABLE t (id INT, code TEXT, at INT, more INT, PRIMARY KEY (id, more)) WITHOUT ROWID;
         CREATE INDEX by_code ON t (code); INSERT INTO t VALUES (1, '00420', 0, 1), (1, 'x', 0, 2), (3, 'y', 0, 1)",
    );
    site.run();
    site.assert_same("SELECT * FROM t ORDER BY id, more");
    site.store("DELETE FROM t WHERE more = 2");
    assert_eq!(
        [site.run(), site.run()],
        [
            "2 rows read, 0 written, 1 deleted",
            "0 rows read, 0 written"
        ]
    );
    site.db.run(engine.pick([
        "DROP INDEX mine; DROP INDEX by_code",
        "DROP INDEX mine, t_by_code",
        "DROP INDEX mine ON t; DROP INDEX t_by_code ON t",
    ]));
    if engine == Engine::Postgresql {
        assert_eq!(
            site.db
                .run("SELECT has_table_privilege('public', 't', 'SELECT')"),
            "t"
        );
    }
}

#[test]
fn a_rebuild_that_fails_leaves_the_earlier_copy_and_one_that_is_stopped_resumes() {
    let site = Site::new(Engine::Postgresql, "SELECT 1");
    site.store("CREATE TABLE t (id INTEGER PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3), (4, 4)");
    site.pipe("type: tap, system: store, fetch_size: 1", "system: db");
    site.run();
    let earlier = site.db.run("SELECT * FROM t ORDER BY id");
    site.store("ALTER TABLE t RENAME v TO w; UPDATE t SET w = iif(id = 4, 'text', -w)");
    site.run_batches(1);
    assert_eq!(site.db.run("SELECT id, v FROM t ORDER BY id"), earlier);
    site.fails(1, "row with id = 4");
    assert_eq!(site.db.run("SELECT id, v FROM t ORDER BY id"), earlier);
    site.store("UPDATE t SET w = 0 WHERE id = 4");
    assert_eq!(site.run(), "1 rows read, 1 written");
    site.assert_same("SELECT id, w FROM t ORDER BY id");
}

#[test]
fn a_column_that_the_user_added_to_a_copy_outlives_a_rebuild() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 1)",
    );
    site.pipe(TAP, "");
    site.run();
    site.store("ALTER TABLE t ADD note; UPDATE t SET note = 'mine'");
    site.run();
    assert_eq!(site.columns("t"), "id*,v,note");
    site.db.run("ALTER TABLE t RENAME v TO w");
    let warnings = site.warnings();
    let kept = site.store("SELECT name FROM sqlite_master WHERE name GLOB '_pagewake_kept*'");
    assert!(
        warnings.contains(&kept) && warnings.contains("\"note\""),
        "{warnings}"
    );
    assert_eq!(
        site.store(&format!("SELECT note FROM {kept}; SELECT w FROM t")),
        "mine\n1"
    );
}

fn a_history_keeps_its_rows_through_changes(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, code INT, old INT NOT NULL, secret INT, at INT); INSERT INTO t VALUES (1, 7, 5, 9, 1), (2, 8, 6, 9, 2)",
    );
    let run = |options: &str| {
        let pipe = |load| {
            format!(
                "{{ name: {load}, source: {{ {SQL}, updated_column: at, {options} }}, sink: {{ table: {load}d, load: {load} }} }}"
            )
        };
        site.job(&format!("pipes: [{}, {}]", pipe("merge"), pipe("append")));
        site.run();
    };
    run("");
    site.db
        .run("DELETE FROM t WHERE id = 1; ALTER TABLE t ADD more INT DEFAULT 4");
    run("");
    assert_eq!(
        site.store("SELECT id, more FROM merged; SELECT id, more FROM appendd"),
        "1|\n2|4\n1|\n2|"
    );
    site.db.run("INSERT INTO t VALUES (3, 0, 0, 0, 3, 0)");
    run("");
    let definition =
        "id INTEGER PRIMARY KEY, code TEXT, old INT NOT NULL, secret INT, at INT, more INT";
    let retype = redefine(
        engine,
        definition,
        "ALTER TABLE t ALTER code TYPE text",
        "ALTER TABLE t MODIFY code VARCHAR(9)",
    );
    site.db.run(&format!("{retype}; ALTER TABLE t RENAME COLUMN old TO new; INSERT INTO t VALUES (4, '00420', 1, 9, 4, 0)"));
    run("blacklist: secret");
    assert_eq!(
        [site.columns("merged"), site.columns("appendd")],
        ["id*,code,new,at,more,old", "id,code,new,at,more,old"]
    );
    assert_eq!(
        site.store("SELECT id, code, new, old FROM merged"),
        "1|7||5\n2|8|6|6\n3|0|0|0\n4|00420|1|"
    );
    assert_eq!(
        site.store("SELECT id, code, old FROM appendd"),
        "1|7|5\n2|8|6\n3|0|0\n4|00420|"
    );
}

fn a_users_table_is_never_altered_unasked(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE narrow (id INT PRIMARY KEY, tenant INT, code VARCHAR(9)); CREATE TABLE typed (id INT, tenant INT, code INT, PRIMARY KEY (id, tenant))",
    );
    site.store("CREATE TABLE t (id INT, tenant INT, code TEXT, PRIMARY KEY (id, tenant)); INSERT INTO t VALUES (1, 1, '7'), (1, 2, '00420')");
    let pipe = |source: &str, sink: &str| {
        site.pipe(
            &format!("type: sql, system: store, {source}"),
            &format!("system: db, {sink}"),
        )
    };
    pipe("table: t", "table: narrow");
    site.fails(
        2,
        "its primary key is (id), and the source's is (id, tenant)",
    );
    pipe("query: SELECT * FROM t, primary_key: code", "table: narrow");
    site.fails(2, "and the source's is (code)");
    pipe("table: t", "table: typed");
    site.fails(1, "row with id = 1, tenant = 2: column \"code\"");
    assert_eq!(
        site.db
            .run("SELECT count(*) FROM narrow; SELECT count(*) FROM typed"),
        "0\n0"
    );

    site.store("DELETE FROM t WHERE tenant = 2");
    site.run();
    site.store("ALTER TABLE t ADD more INT DEFAULT 5");
    site.fails(2, "it has no column for the source's \"more\"");
    pipe("table: t, blacklist: more", "table: typed");
    site.run();
    assert_eq!(site.db.run("SELECT * FROM typed"), "1|1|7");
    pipe("table: t", "table: typed, add_columns: true");
    site.run();
    assert_eq!(site.db.run("SELECT * FROM typed"), "1|1|7|5");
}

fn indexes_and_foreign_keys_come_along(engine: Engine) {
    let special = engine.pick([
        "INDEX odd ON child (n + 1)",
        "INDEX odd ON child ((n + 1))",
        "FULLTEXT INDEX odd ON child (note)",
    ]);
    let site = Site::new(engine, &format!(
        "CREATE TABLE parent (id INTEGER PRIMARY KEY, mail VARCHAR(9), at INT); CREATE UNIQUE INDEX parent_mail ON parent (mail);
         CREATE TABLE child (id INTEGER PRIMARY KEY, parent INT, n INT, note VARCHAR(9), FOREIGN KEY (parent) REFERENCES parent (id));
         CREATE INDEX child_order ON child (parent, n DESC); CREATE {special};
         INSERT INTO parent VALUES (1, 'a', 0), (2, 'b', 0); INSERT INTO child VALUES (1, 1, 1, '')"
    ));
    site.pipe(&format!("{TAP}, cursor: at, fetch_size: 1"), "");
    let indexes = |table: &str| {
        site.store(&format!(
            "SELECT l.name, l.[unique], group_concat(x.name || iif(x.[desc], ' DESC', '')) FROM pragma_index_list('{table}') l, pragma_index_xinfo(l.name) x
             WHERE x.key AND l.name != 'odd' GROUP BY 1"
        ))
    };
    let warnings = site.warnings();
    assert_eq!(
        warnings.contains("index \"odd\" is not carried"),
        engine != Engine::Sqlite,
        "{warnings}"
    );
    assert_eq!(
        [indexes("parent"), indexes("child")],
        ["parent_mail|1|mail", "child_order|0|parent,n DESC"]
    );
    assert_eq!(
        site.store("SELECT [table], [from], [to] FROM pragma_foreign_key_list('child')"),
        "parent|parent|id"
    );

    site.db.run("UPDATE parent SET mail = 'c' WHERE id = 1; UPDATE parent SET mail = 'a' WHERE id = 2; UPDATE parent SET mail = 'b' WHERE id = 1");
    site.run();
    site.assert_same("SELECT * FROM parent ORDER BY id");
    site.db.run(&format!(
        "DROP INDEX parent_mail {}; UPDATE parent SET mail = 'same'",
        engine.pick(["", "", "ON parent"])
    ));
    site.run();
    site.assert_same("SELECT * FROM parent ORDER BY id");
    assert_eq!(indexes("parent"), "");

    // The old copy still has the index's name when the new one needs it.
    site.db.run("ALTER TABLE child RENAME TO chi");
    site.run();
    assert!(indexes("chi").ends_with("|0|parent,n DESC"));
}

#[test]
fn a_table_that_becomes_a_view_or_a_partition_leaves_no_stale_copy() {
    let site = Site::new(
        Engine::Postgresql,
        "CREATE TABLE t (id int); CREATE TABLE part (id int); CREATE TABLE nothing ()",
    );
    site.sync(&[]);
    assert_eq!(site.tables(), "part,t");
    site.db.run(
        "ALTER TABLE t RENAME TO u; CREATE VIEW t AS TABLE u;
         CREATE TABLE whole (id int) PARTITION BY LIST (id); ALTER TABLE whole ATTACH PARTITION part DEFAULT",
    );
    site.sync(&[]);
    assert_eq!(site.tables(), "u,whole");
}

#[test]
fn a_label_in_a_key_may_be_renamed() {
    let site = Site::new(
        Engine::Postgresql,
        "CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (k e, id int, PRIMARY KEY (k, id));
         INSERT INTO t SELECT 'a', generate_series(1, 1200)",
    );
    site.sync(&["--cursor", "id"]);
    site.db.run("ALTER TYPE e RENAME VALUE 'a' TO 'z'");
    site.sync(&["--cursor", "id"]);
    site.assert_same("SELECT k, count(*) FROM t GROUP BY k");
}

#[test]
fn an_index_on_a_function_of_the_application_is_left_out() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE t (e); CREATE INDEX theirs ON t (sha3(e)); CREATE INDEX plain ON t (e)",
    );
    site.pipe("type: tap, system: db", "");
    assert!(site.warnings().contains("no such function: sha3"));
    assert_eq!(
        site.store("SELECT name FROM pragma_index_list('t')"),
        "plain"
    );
}

#[test]
fn a_tap_keeps_the_copies_that_it_no_longer_covers() {
    let site = Site::new(
        Engine::Postgresql,
        "CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE a.x (n int); CREATE TABLE b.y (n int); CREATE VIEW b.v AS TABLE b.y",
    );
    for choice in ["schema: a", "schema: b, tables: [v]", "schema: b"] {
        site.pipe(&format!("type: tap, system: db, {choice}"), "");
        site.run();
    }
    assert!(site.warnings().contains("no longer kept up to date"));
    assert_eq!(site.tables(), "v,x,y");
}

/// `ALTER TABLE` swaps a table too, but for a shorter time.
#[test]
fn a_table_that_mariadb_is_swapping_keeps_its_copy() {
    let tables = "CREATE TABLE t AS SELECT 1 AS n; CREATE TABLE u AS SELECT 2 AS n";
    let site = Site::new(Engine::Mariadb, tables);
    site.pipe(TAP, "");
    site.run();
    let detour = "_pagewake_a TO _pagewake_b, _pagewake_b TO _pagewake_a,".repeat(10);
    let swap = format!("RENAME TABLE t TO _pagewake_a, {detour} _pagewake_a TO t");
    let is_done = AtomicBool::new(false);
    let seen = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                site.db.run(&swap);
            }
        });
        // A run may give up, if each of its attempts meets a swap.
        let seen = [(); 6].map(|()| (site.sandbox.run(super::RUN, b""), site.tables()).1);
        is_done.store(true, Ordering::Relaxed);
        seen
    });
    assert_eq!(seen, ["t,u"; 6]);
}
