//! Connections, pools and workers.

use pagewake_etl::Step;
use pagewake_tests::databases::{Engine, PASSWORD, Server};
use serde_json::Value;

use super::Target;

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
