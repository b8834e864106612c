//! A database as tap, SQL source and receiver.

use serde_json::json;

use super::spelling::AWKWARD;
use super::{Make, RUN, Trial};

fn tap(t: &Trial, fetch_size: u32) {
    t.pipe(
        json!({"type": "tap", "system": "db", "tables": ["$t"], "fetch_size": fetch_size}),
        json!({}),
    );
}

pub fn values_arrive_exactly(t: &Trial) {
    t.create("id {int} PRIMARY KEY, s {text}, d {decimal}, f {float}, ts {timestamp}, b {bytes}, yes {bool}");
    let (text, at, bytes, yes) = (
        t.text(AWKWARD),
        t.timestamp("2024-02-29 23:59:59.997"),
        t.bytes(),
        t.truth(),
    );
    t.sql([
        format!("INSERT INTO $t VALUES (9223372036854775807, {text}, '-92233720368547.7581', 1e-1, {at}, {bytes}, {yes})"),
        "INSERT INTO $t (id) VALUES (-1)".to_owned(),
    ]);
    tap(t, 1000);
    assert_eq!(t.run(), "2 rows read, 2 written");
    // Kusto has no bytes.
    let bytes = if t.make == Make::Kusto { "" } else { "00FF" };
    assert_eq!(
        t.store("SELECT id, s, d, f = 0.1, strftime('%F %H:%M:%f', ts), hex(b), yes FROM $t WHERE id > 0"),
        format!("9223372036854775807|{AWKWARD}|-92233720368547.7581|1|2024-02-29 23:59:59.997|{bytes}|1")
    );
    assert_eq!(
        t.store("SELECT id FROM $t WHERE coalesce(s, d, f, ts, b, yes) IS NULL"),
        "-1"
    );
}

pub fn a_tap_follows_changes_and_deletions(t: &Trial) {
    t.create("k {text} NOT NULL, d {decimal} NOT NULL, n {int}, PRIMARY KEY (k, d)");
    let row = |n: u32| {
        format!(
            "INSERT INTO $t VALUES ('{}', '1000000000000.{n:04}', {n})",
            ["a-b", "B", "ab"][n as usize % 3]
        )
    };
    t.sql((1..=50).map(row));
    tap(t, 7);
    assert_eq!(t.run(), "50 rows read, 50 written");
    t.sql([
        "UPDATE $t SET n = 1000 WHERE n = 1",
        "DELETE FROM $t WHERE n = 2",
    ]);
    let totals = t.run();
    // Kusto has no keys, so its table is filled anew.
    if t.make != Make::Kusto {
        assert_eq!(totals, "49 rows read, 1 written, 1 deleted");
    }
    assert_eq!(
        t.store("SELECT count(*), count(DISTINCT d), sum(n) FROM $t"),
        "49|49|2272"
    );
}

pub fn a_killed_tap_resumes(t: &Trial) {
    t.create("k {text} NOT NULL, n {int} NOT NULL, PRIMARY KEY (k, n)");
    t.sql((1..=300).map(|n| format!("INSERT INTO $t VALUES ('k{}', {n})", n % 7)));
    tap(t, 3);
    for _ in 0..2 {
        t.interrupt(|child| child.kill().unwrap());
    }
    t.run();
    assert_eq!(t.store("SELECT count(*), sum(n) FROM $t"), "300|45150");
}

/// 7 ms is no whole number of SQL Server's ticks.
fn timed_row(t: &Trial, id: u32, second: u32) -> String {
    format!(
        "INSERT INTO $t VALUES ({id}, {})",
        t.timestamp(&format!("2024-01-01 00:00:{second:02}.007"))
    )
}

pub fn a_sql_source_follows_its_updated_column(t: &Trial) {
    t.create("id {int} PRIMARY KEY, ts {timestamp}");
    t.sql((1..=5).map(|n| timed_row(t, n, n)));
    let source = json!({"type": "sql", "system": "db", "primary_key": "id", "updated_column": "ts", "fetch_size": 2});
    let [mut table, mut query] = [source.clone(), source];
    table["table"] = json!("$t");
    query["query"] = json!("SELECT id, ts FROM $t");
    query["updated_query"] = json!("SELECT id, ts FROM $t WHERE ts >= :since");
    t.job(json!([{"name": "a", "source": table, "sink": {"table": "a"}}, {"name": "b", "source": query, "sink": {"table": "b"}}]));
    assert_eq!(t.run(), "10 rows read, 10 written");
    t.sql([timed_row(t, 6, 5), timed_row(t, 7, 6)]);
    assert_eq!(t.run(), "6 rows read, 4 written");
    assert_eq!(
        t.store("SELECT sum(a.id) FROM a JOIN b USING (id, ts)"),
        "28"
    );
}

pub fn a_receiver_pages_through_its_state(t: &Trial) {
    t.create("id {int} PRIMARY KEY, ts {timestamp}");
    t.sql((1..=7).map(|n| timed_row(t, n, n)));
    let stream = |column, data_type| {
        let column = t.name(column);
        let query = t.top(
            3,
            &format!("id, ts FROM $t WHERE {column} > :{column} ORDER BY {column}"),
        );
        json!({"asset": "by", "stream_type": data_type, "query": query, "state_fields": [{"column_name": column, "data_type": data_type}]})
    };
    let streams = [stream("id", "integer"), stream("ts", "timestamp")];
    let receiver = json!({"data_receiver_name": "r", "protocol": "sql", "poll_interval": 1, "connections": [t.subject.connection], "streams": streams});
    t.write(
        "job.json",
        &json!({"store": "s", "data_receiver": [receiver]}),
    );
    assert_eq!(t.run(), "14 rows read, 14 written");
    t.sql([timed_row(t, 8, 8)]);
    assert_eq!(t.run(), "2 rows read, 2 written");
    assert_eq!(
        t.store("SELECT count(*), sum(id) FROM by_integer JOIN by_timestamp USING (id)"),
        "8|36"
    );
}

pub fn mistakes_are_named(t: &Trial) {
    t.create("id {int} PRIMARY KEY");
    t.pipe(
        json!({"type": "sql", "system": "db", "table": "$tx"}),
        json!({}),
    );
    t.fails(RUN, &format!("did you mean \"{}\"?", t.table));
    t.pipe(json!({"type": "sql", "system": "db", "query": "SELECT nonesuch FROM $t", "primary_key": "id"}), json!({}));
    t.fails(RUN, "nonesuch");
}
