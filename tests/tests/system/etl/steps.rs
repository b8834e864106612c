//! Statement steps, through `pagewake exec` and the library.

use std::fs;
use std::process::Output;

use pagewake_etl::Step;
use pagewake_tests::databases::{Engine, PASSWORD, Server};
use serde_json::{Value, json};

use super::{Site, on_each_engine};

const PEOPLE: &str = "CREATE TABLE people (id INT PRIMARY KEY, name VARCHAR(60) NOT NULL)";
const ADD_ALL: &str = "sql: INSERT INTO people VALUES ({{ item.id }}, {{ item.name }})\nbatch: true\nbatch_items: '{{ message.people }}'";

/// A place for a step to run: a database, or the site's store.
struct Target {
    site: Site,
    connection: String,
}

impl Target {
    fn new(engine: Engine) -> Self {
        let site = Site::new(engine, "SELECT 1");
        Self {
            connection: format!("database_url: '{}'", site.db.url()),
            site,
        }
    }

    fn on_the_store() -> Self {
        Self {
            connection: "store: s".to_owned(),
            ..Self::new(Engine::Sqlite)
        }
    }

    fn text(&self, keys: &str) -> String {
        format!("{}\n{keys}\n", self.connection)
    }

    fn step(&self, keys: &str) -> Step {
        Step::parse(&self.text(keys), self.site.sandbox.path("")).unwrap()
    }

    fn output(&self, keys: &str, input: &[u8]) -> Output {
        fs::write(self.site.sandbox.path("step.yaml"), self.text(keys)).unwrap();
        self.site.sandbox.run(&["exec", "step.yaml"], input)
    }

    #[track_caller]
    fn line(&self, keys: &str, message: &str) -> String {
        let output = self.output(keys, message.as_bytes());
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn exec(&self, keys: &str, message: Value) -> Value {
        serde_json::from_str(&self.line(keys, &message.to_string())).unwrap()
    }

    #[track_caller]
    fn sql(&self, sql: &str) -> Value {
        self.exec(
            &format!("sql: {}\nfail_on_error: true", json!(sql)),
            json!({}),
        )
    }

    fn ids(&self) -> Vec<i64> {
        let rows = self.sql("SELECT id FROM people ORDER BY id");
        rows["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["id"].as_i64().unwrap())
            .collect()
    }

    #[track_caller]
    fn refuses(&self, keys: &str, message: &str, status: i32, cause: &str) {
        let output = self.output(&format!("{keys}\nfail_on_error: true"), message.as_bytes());
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            said.contains(cause) && !said.contains(PASSWORD),
            "{keys}: {said}"
        );
        assert_eq!(output.status.code(), Some(status), "{keys}: {said}");
    }
}

fn changed(count: u64) -> Value {
    json!({ "data": null, "rowCount": 0, "updateCount": count })
}

on_each_engine!(results_have_their_shapes, large_values_can_be_files);

#[test]
fn results_have_their_shapes_on_the_store() {
    documented_results(&Target::on_the_store());
}

fn results_have_their_shapes(engine: Engine) {
    documented_results(&Target::new(engine));
}

fn documented_results(target: &Target) {
    assert_eq!(target.sql(PEOPLE), changed(0));
    let name = "'); DROP TABLE people; -- {{ message.id }} \\ é";
    let add = "sql: INSERT INTO people VALUES ({{ message.id }}, {{ message.of.names[1] }});";
    let message = json!({ "id": 1, "of": { "names": ["", name] } });
    assert_eq!(target.exec(add, message.clone()), changed(1));
    assert_eq!(
        target.exec("sql: SELECT id, name AS who, id FROM people WHERE id >= {{ global.low }}\nglobals: { low: 1 }", json!({})),
        json!({ "data": [{ "id": 1, "who": name, "id_2": 1 }], "rowCount": 1, "updateCount": 0 })
    );
    assert_eq!(
        target.sql("SELECT * FROM people WHERE id < 0"),
        json!({ "data": [], "rowCount": 0, "updateCount": 0 })
    );
    assert_eq!(
        target.exec(
            "sql: SELECT {{ message.n }} AS n, {{ message.none }} AS none",
            json!({ "n": 7, "none": null })
        )["data"],
        json!([{ "n": 7, "none": null }])
    );

    let failure = target.exec(add, message.clone());
    assert_eq!(
        (&failure["success"], &failure["message"]),
        (&json!(false), &json!("the statement failed"))
    );
    let cause = failure["error"].as_str().unwrap();
    target.refuses(
        add,
        &message.to_string(),
        1,
        cause.split(';').next().unwrap(),
    );

    let people = json!({ "people": [{ "id": 2, "name": "b" }, { "id": 1, "name": "again" }, { "id": 3, "name": "c" }] });
    for (rollback, succeeded, ids) in [(true, 0, &[1][..]), (false, 2, &[1, 2, 3])] {
        let error = format!("item 1: {cause}");
        assert_eq!(
            target.exec(
                &format!("{ADD_ALL}\nrollback_on_error: {rollback}"),
                people.clone()
            ),
            json!({ "totalSucceeded": succeeded, "totalFailed": 1, "errors": [error], "error": error, "success": false })
        );
        assert_eq!(target.ids(), ids);
    }
    for (people, count) in [(json!([{ "id": 4, "name": "d" }]), 1), (json!([]), 0)] {
        assert_eq!(
            target.exec(
                &format!("{ADD_ALL}\nrollback_on_error: true"),
                json!({ "people": people })
            ),
            json!({ "totalSucceeded": count, "totalFailed": 0 })
        );
    }

    let raw = json!({ "sql": "DELETE FROM people WHERE id > {{ message.above }}", "above": 2 });
    assert_eq!(
        target.exec("sql: '{{ message.sql }}'\nraw_sql: true", raw),
        changed(2)
    );
    let emptied_first = format!("{add}\npre_query: DELETE FROM people");
    assert_eq!(
        target.exec(
            &emptied_first,
            json!({ "id": 5, "of": { "names": ["", null] } })
        )["success"],
        false
    );
    assert_eq!(target.ids(), [1, 2]);
    assert_eq!(target.exec(&emptied_first, message), changed(1));
    assert_eq!(target.ids(), [1]);
}

#[test]
fn bad_input_is_refused_before_any_sql_runs() {
    let target = Target::new(Engine::Sqlite);
    target.sql(PEOPLE);
    fs::create_dir(target.site.sandbox.path("files")).unwrap();
    fs::write(target.site.sandbox.path("private"), "x").unwrap();
    std::os::unix::fs::symlink("../private", target.site.sandbox.path("files/link")).unwrap();
    let file = "sql: INSERT INTO people VALUES (1, {{ message.$ }})\ntype_properties: [{ index: 0, type: BLOB }]\nblob_as_file: true";
    let confined = &*format!("{file}\nfiles_dir: files");
    let absolute = json!(target.site.sandbox.path("private")).to_string();
    let typed = |ty| {
        format!("sql: SELECT {{{{ message.$ }}}}\ntype_properties: [{{ index: 0, type: {ty} }}]")
    };
    for (keys, message, status, cause) in [
        (ADD_ALL, "people: []", 2, "the message is not JSON"),
        (ADD_ALL, " ", 2, "there is no message"),
        (
            ADD_ALL,
            r#"{"peple": []}"#,
            1,
            "{{ message.people }} leads nowhere: there is no key \"people\"",
        ),
        (
            ADD_ALL,
            r#"{"people": "[]"}"#,
            1,
            "has to be an array, and {{ message.people }} is text",
        ),
        (
            ADD_ALL,
            r#"{"people": [{"id": 1, "name": "a"}, {"id": 2}]}"#,
            1,
            "item 1: {{ item.name }} leads nowhere",
        ),
        (confined, r#""../private""#, 1, "outside the files_dir"),
        (confined, r#""link""#, 1, "outside the files_dir"),
        (confined, &absolute, 1, "outside the files_dir"),
        (file, "{}", 2, "\"files_dir\" is missing"),
        (
            "sql: SELECT 1\ncharset: klingon",
            "{}",
            2,
            "step.yaml:3: unknown charset \"klingon\"",
        ),
        ("sql: '{{ message.sql }}'", "{}", 2, "set \"raw_sql: true\""),
        ("sql: {{ message.sql }}\nraw_sql: true", "{}", 2, "quote"),
        ("sql: SELECT {{ item.a }}", "{}", 2, "needs \"batch\""),
        ("sql: SELECT {{ global.a }}", "{}", 2, "leads nowhere"),
        (
            "sql: SELECT 1\nrolback_on_error: true",
            "{}",
            2,
            "did you mean \"rollback_on_error\"?",
        ),
        (
            "sql: CALL p()\noperation: procedure",
            "{}",
            2,
            "SQLite has no procedures",
        ),
        (
            "sql: INSERT INTO people VALUES (1, 'a'); SELECT 1",
            "{}",
            1,
            "statements",
        ),
        (
            &typed("INTEGER"),
            "1.5",
            1,
            "its value, a number, is no INTEGER",
        ),
        (&typed("DATE"), r#""01/02/2024""#, 1, "ISO 8601"),
    ] {
        target.refuses(keys, message, status, cause);
    }
    assert_eq!(target.ids(), [0; 0]);
}

fn large_values_can_be_files(engine: Engine) {
    let target = Target::new(engine);
    target.sql(&format!(
        "CREATE TABLE t (b {}, c TEXT, v VARCHAR(9))",
        engine.pick(["BLOB", "bytea", "BLOB"])
    ));
    let path = |name: &str| target.site.sandbox.path("files").join(name);
    fs::create_dir(path("")).unwrap();
    fs::write(path("b"), b"\0\\\xff").unwrap();
    fs::write(path("c"), b"caf\xe9").unwrap();
    let files = "blob_as_file: true\nclob_as_file: true\ncharset: ISO-8859-1\nfiles_dir: files";
    let add = "sql: INSERT INTO t VALUES ({{ message.b }}, {{ message.c }}, 'inline')\n\
               type_properties: [{ index: 0, type: BLOB }, { index: 1, type: CLOB }]";
    assert_eq!(
        target.exec(&format!("{add}\n{files}"), json!({ "b": "b", "c": "c" })),
        changed(1)
    );
    let inline = json!({ "b": "AFz/", "c": "café", "v": "inline" });
    assert_eq!(target.exec(add, inline.clone()), changed(1));
    assert_eq!(
        target.sql("SELECT * FROM t")["data"],
        json!([inline, inline])
    );
    let row = &target.exec(&format!("sql: SELECT * FROM t\n{files}"), json!({}))["data"][1];
    assert_eq!(row["v"], "inline");
    for column in ["b", "c"] {
        assert_eq!(
            fs::read(path(row[column].as_str().unwrap())).unwrap(),
            fs::read(path(column)).unwrap()
        );
    }
}

#[test]
fn procedures_take_in_out_and_inout() {
    let postgresql = "CREATE PROCEDURE enrol(a int, INOUT b numeric, OUT c text, OUT d date) LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO people VALUES (a, 'x'); COMMIT; b := b + a; c := 'n' || a; d := '2024-02-29'; END $$";
    let mariadb = "CREATE PROCEDURE enrol(a INT, INOUT b DECIMAL(30, 2), OUT c TEXT, OUT d DATE)
        BEGIN INSERT INTO people VALUES (a, 'x'); SELECT 'a result'; SET b = b + a, c = concat('n', a), d = '2024-02-29'; END";
    for (engine, create) in [(Engine::Postgresql, postgresql), (Engine::Mariadb, mariadb)] {
        let target = Target::new(engine);
        target.sql(PEOPLE);
        target.sql(create);
        let call = |sql: &str| {
            format!(
                "operation: procedure\nsql: '{sql}'\ntype_properties:
  - {{ index: 0, type: INTEGER, parameter_type: IN }}
  - {{ index: 1, type: DECIMAL, parameter_type: INOUT, out_parameter_name: total }}
  - {{ index: 2, type: VARCHAR, parameter_type: OUT, out_parameter_name: label }}
  - {{ index: 3, type: DATE, parameter_type: OUT }}"
            )
        };
        let plain = call("CALL enrol({{ message.a }}, {{ message.b }}, ?, {{ message.absent }})");
        assert_eq!(
            target.line(&plain, r#"{"a": "2", "b": 12345678901234567890.25}"#),
            "{\"data\":{\"total\":12345678901234567892.25,\"label\":\"n2\",\"d\":\"2024-02-29\"},\"success\":true}\n"
        );
        let jdbc = call("{call enrol({{ message.a }}, {{ message.b }}, ?, ?)}");
        assert_eq!(
            target.exec(&jdbc, json!({ "a": 3, "b": 0.5 }))["data"]["total"],
            3.5
        );
        assert_eq!(
            target.exec(&jdbc, json!({ "a": 3, "b": 0 }))["success"],
            false
        );
        assert_eq!(target.ids(), [2, 3]);
    }
}

#[test]
fn postgresql_takes_and_gives_its_own_types() {
    let target = Target::new(Engine::Postgresql);
    target.sql("CREATE TABLE t (a int[], j jsonb, i interval, at timestamp, s text)");
    let message =
        json!({ "a": [1, null], "i": "P1D", "at": "2024-01-01T02:00:00+02:00", "s": true });
    let add = "sql: INSERT INTO t VALUES ({{ message.a }}, {{ message.$ }}, {{ message.i }}, {{ message.at }}, {{ message.s }}) RETURNING *;";
    assert_eq!(
        target.exec(add, message.clone())["data"],
        json!([{ "a": [1, null], "j": message, "i": "P1D", "at": "2024-01-01T00:00:00", "s": "true" }])
    );
    let untyped = "sql: SELECT {{ message.n }} + {{ message.n }} AS sum FROM t WHERE {{ message.n }} IS NOT NULL";
    assert_eq!(
        target.exec(untyped, json!({ "n": 2 }))["data"],
        json!([{ "sum": 4 }])
    );
    assert_eq!(
        target.exec(
            "sql: SELECT s FROM t WHERE s != {{ message.n }}",
            json!({ "n": 2 })
        )["rowCount"],
        1
    );
    target.sql(
        "CREATE PROCEDURE p(OUT a int[], OUT i interval) LANGUAGE sql AS 'SELECT a, i FROM t'",
    );
    assert_eq!(
        target.exec("operation: procedure\nsql: CALL p(NULL, NULL)", json!({}))["data"],
        json!({ "a": [1, null], "i": "P1D" })
    );
    assert_eq!(target.sql("VACUUM t"), changed(0));
}

#[test]
fn an_item_that_spoils_its_transaction_spares_the_others() {
    let target = Target::on_the_store();
    target.sql("CREATE TABLE people (id INT PRIMARY KEY ON CONFLICT ROLLBACK, name REFERENCES people DEFERRABLE INITIALLY DEFERRED)");
    for (first, bad) in [
        (1, json!({ "id": 1, "name": null })),
        (3, json!({ "id": 9, "name": 99 })),
    ] {
        let people = json!({ "people": [{ "id": first, "name": null }, bad, { "id": first + 1, "name": null }] });
        let undone = target.exec(
            &format!("{ADD_ALL}\nrollback_on_error: true"),
            people.clone(),
        );
        assert_eq!(
            (&undone["success"], target.ids().len()),
            (&json!(false), first - 1)
        );
        assert_eq!(target.exec(ADD_ALL, people)["totalSucceeded"], 2);
    }
    assert_eq!(target.ids(), [1, 2, 3, 4]);
}

#[test]
fn mariadb_names_columns_as_asked_and_cannot_roll_back_ddl() {
    let target = Target::new(Engine::Mariadb);
    target.sql("CREATE TABLE people AS SELECT 1 AS id");
    let by_origin = "sql: SELECT id AS who, 2 AS two FROM people\noutput_column_from_label: false";
    assert_eq!(
        target.exec(by_origin, json!({}))["data"],
        json!([{ "id": 1, "two": 2 }])
    );
    let each = "sql: '{{ item }}'\nraw_sql: true\nbatch: true\nbatch_items: '{{ message.$ }}'\nrollback_on_error: true";
    target.refuses(
        each,
        r#"["DELETE FROM people", "DROP TABLE people"]"#,
        1,
        "could not be rolled back",
    );
    assert_eq!(target.ids(), [1]);
}

#[test]
fn a_mariadb_procedure_gives_its_rows_to_a_query_and_can_fail_after_them() {
    let target = Target::new(Engine::Mariadb);
    target.sql("CREATE PROCEDURE p(n INT) BEGIN SELECT n; SELECT 0; IF n < 0 THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'negative'; END IF; END");
    assert_eq!(target.sql("CALL p(1)")["data"], json!([{ "n": 1 }]));
    target.refuses("sql: CALL p(-1)", "{}", 1, "negative");
    target.refuses("sql: CALL p(-1)\noperation: procedure", "{}", 1, "negative");
}

fn first_value(step: &Step) -> Value {
    let reply: Value = serde_json::from_str(&step.run("{}").unwrap().to_string()).unwrap();
    reply["data"][0]
        .as_object()
        .expect("a row")
        .values()
        .next()
        .unwrap()
        .clone()
}

#[test]
fn pools_are_shared_tested_and_given_their_properties() {
    let mut target = Target::new(Engine::Postgresql);
    let session = |keys: &str| {
        target.step(&format!(
            "sql: SELECT pg_backend_pid()\npool_size: 1\n{keys}"
        ))
    };
    let (first, second) = (session(""), session("keep_connection: true"));
    let shared = first_value(&first);
    assert_eq!(first_value(&second), shared);
    assert_ne!(first_value(&session("exclusive_pool: true")), shared);

    let tested = session("connection_test_query: SELECT 1 / (to_regclass('spoiled') IS NULL)::int");
    assert_eq!(first_value(&tested), shared);
    assert!(
        target
            .step("sql: CREATE TEMP TABLE spoiled ()")
            .run("{}")
            .unwrap()
            .error()
            .is_none()
    );
    let renewed = first_value(&tested);
    assert_ne!(renewed, shared);
    target
        .site
        .db
        .run(&format!("SELECT pg_terminate_backend({renewed}, 10000)"));
    assert_ne!(first_value(&first), renewed);
    target.refuses(
        "sql: SELECT 1\nconnection_test_query: SELECT 1 / 0",
        "{}",
        1,
        "connection_test_query: division by zero",
    );

    let (port, name) = (Server::of(Engine::Postgresql).port, target.site.db.name());
    target.connection = format!("database_url: jdbc:postgresql://127.0.0.1:{port}/{name}");
    let account =
        format!("account: {{ username: etl, password: {PASSWORD} }}\nsql: SHOW application_name");
    assert_eq!(
        first_value(&target.step(&format!(
            "{account}\nconnection_properties: {{ ApplicationName: till }}"
        ))),
        "till"
    );
    target.refuses(
        &format!("{account}\nconnection_properties: {{ sslmod: x }}"),
        "{}",
        2,
        "did you mean \"sslmode\"?",
    );
    target.refuses(
        &account.replace("etl", "other"),
        "{}",
        1,
        "authentication failed",
    );
    target.refuses(
        "sql: SELECT 1\naccount: { kerberos: { principal: a, keytab: AA== } }",
        "{}",
        2,
        "ODBC",
    );

    target.connection = "systems: { db: { path: new.db } }\nsystem: db".to_owned();
    assert_eq!(
        first_value(
            &target.step("sql: PRAGMA cache_size\nconnection_properties: { cacheSize: 77 }")
        ),
        77
    );
}

#[test]
fn workers_run_at_once_and_answer_in_order() {
    let target = Target::new(Engine::Postgresql);
    // No message gets past this until three are inside it.
    target.sql(
        "CREATE FUNCTION meet(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN PERFORM nextval('arrived');
         FOR i IN 1..2000 LOOP IF (SELECT last_value FROM arrived) >= 3 THEN RETURN n; END IF; PERFORM pg_sleep(0.01); END LOOP;
         RETURN -1; END $$",
    );
    target.sql("CREATE SEQUENCE arrived");
    let messages: String = (0..30).map(|n| format!("{{\"n\": {n}}}\r\n")).collect();
    let column = |lines: String, name: &str| -> Vec<i64> {
        let value = |line| {
            serde_json::from_str::<Value>(line).unwrap()["data"][0][name]
                .as_i64()
                .unwrap()
        };
        lines.lines().map(value).collect()
    };
    let keys = "sql: SELECT meet({{ message.n }}), pg_backend_pid() AS pid\nworkers: 3";
    let lines = target.line(
        &format!("{keys}\npool_size_by_actual_consumers: true"),
        &messages,
    );
    assert_eq!(column(lines, "meet"), (0..30).collect::<Vec<_>>());
    let mut sessions = column(
        target.line(&format!("{keys}\npool_size: 1"), &messages),
        "pid",
    );
    sessions.dedup();
    assert_eq!(sessions.len(), 1);
}

#[test]
fn a_full_pool_is_waited_for_as_long_as_the_system_says() {
    let mut target = Target::new(Engine::Postgresql);
    let url = target.site.db.url();
    target.connection = format!(
        "system: {{ database_url: '{url}', max_concurrent_connections: 1, max_connection_wait: 0.1, records_per_file: 5 }}"
    );
    let lines = target.line("sql: SELECT pg_sleep(3)\nworkers: 2", "1 2");
    let count = |text| lines.matches(text).count();
    assert_eq!(
        (
            count("all 1 connections stayed in use"),
            count("\"rowCount\":1")
        ),
        (1, 1),
        "{lines}"
    );
}

#[test]
fn a_stream_goes_on_or_stops_as_the_step_says() {
    let target = Target::on_the_store();
    target.sql(PEOPLE);
    let add = "sql: INSERT INTO people VALUES ({{ message.$ }}, 'é')";
    let stopped = target.output(&format!("{add}\nfail_on_error: true"), b"1 1 2");
    assert_eq!(
        (
            stopped.status.code(),
            String::from_utf8_lossy(&stopped.stdout).lines().count()
        ),
        (Some(1), 2)
    );
    assert_eq!(target.ids(), [1]);
    assert_eq!(target.line(add, "\u{feff}1 2").lines().count(), 2);
    let utf16: Vec<u8> = "\u{feff}3\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert!(target.output(add, &utf16).status.success());
    assert_eq!(target.output(add, b"4 {oops} 5").status.code(), Some(2));
    assert_eq!(target.ids(), [1, 2, 3, 4]);
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    assert!(
        target
            .line("sql: SELECT length({{ message.$ }})", &deep)
            .contains(":200000}")
    );
}

#[test]
fn the_example_runs() {
    let site = Site::new(Engine::Sqlite, "SELECT 1");
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/add-people.yaml");
    let output = site.sandbox.run(
        &["exec", example, "--store", "s"],
        br#"{"people": [{"name": "Ada", "born": "1815-12-10"}]}"#,
    );
    assert_eq!(output.stdout, b"{\"totalSucceeded\":1,\"totalFailed\":0}\n");
    assert_eq!(site.store("SELECT * FROM people"), "Ada|1815-12-10|north");
}
