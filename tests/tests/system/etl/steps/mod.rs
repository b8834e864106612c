//! Statement steps, through `pagewake exec` and the library.

mod pools;
mod servers;

use std::fs;
use std::process::Output;

use pagewake_etl::Step;
use pagewake_tests::databases::{Engine, PASSWORD};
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
