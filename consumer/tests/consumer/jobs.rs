//! Sources of `type: stream`.

use pagewake::Store;
use pagewake_etl::{ErrorKind, Job, Report, RunOptions, Stop};
use pagewake_tests::databases::{Database, Engine};
use pagewake_tests::network::eventually;
use serde_json::Value;

use crate::support::{Bus, SCHEMA, Totals, assert_says, order, pairs};

const UPSERT: &str = "sink: { type: statement, sql: \"INSERT INTO totals VALUES \
    ({{ message.item }}, {{ message.count }}) ON CONFLICT DO UPDATE SET sold = sold + excluded.sold\" }";

fn job(bus: &Bus, source: &str, rest: &str) -> pagewake_etl::Result<Job> {
    let text = format!(
        "systems: {{ bus: {{ database_url: \"{}\" }}, file: {{ path: file.db }} }}
pipes:
  - name: events
    source: {{ type: stream, system: bus, stream: orders, {source} }}
    {rest}",
        bus.servers()
    );
    Job::parse(&text, bus.directory.path())
}

fn store(bus: &Bus) -> Store {
    let store = Store::builder(bus.directory.path().join("store"))
        .open()
        .unwrap();
    store.connect().unwrap().execute_batch(SCHEMA).unwrap();
    store
}

fn once(bus: &Bus, store: &Store, source: &str, rest: &str) -> pagewake_etl::Result<Report> {
    job(bus, source, rest)?.run(store, &RunOptions::default().once(true))
}

fn totals(store: &Store) -> Totals {
    Totals::from_iter(pairs(&store.connect().unwrap(), "SELECT * FROM totals"))
}

fn expected(bus: &Bus, count: u64) -> Totals {
    let mut all = Totals::new();
    for (item, sold) in bus.expected(0..count).into_iter().flat_map(|shard| shard.0) {
        *all.entry(item).or_default() += sold;
    }
    all
}

#[test]
fn the_default_sink_is_a_table_of_messages() {
    for (bus, last) in [
        (Bus::nats(2), "0 101 orders.1"),
        (Bus::kafka(2), "1 50 a key"),
    ] {
        let store = store(&bus);
        assert_eq!(once(&bus, &store, "", "").unwrap().counts.read, 0);
        bus.send(0..100);
        assert_eq!(once(&bus, &store, "", "").unwrap().counts.written, 100);
        bus.send_raw([(1, vec![0xff, 0])]);
        assert_eq!(once(&bus, &store, "", "").unwrap().counts.written, 1);

        let db = store.connect().unwrap();
        let sql = "SELECT count(DISTINCT value), count(*) FROM events
                   WHERE abs(unixepoch(time) - unixepoch()) < 600";
        assert_eq!(pairs::<i64, i64>(&db, sql), [(101, 101)]);
        let sql = "SELECT concat_ws(' ', partition, offset, key), value FROM events
                   WHERE typeof(value) = 'blob'";
        assert_eq!(pairs(&db, sql), [(last.to_owned(), vec![0xff_u8, 0])]);
        let sql = "SELECT value, typeof(key) FROM events WHERE typeof(value) = 'text' AND value ->> 'id' = 7";
        assert_eq!(pairs(&db, sql), [(order(7).to_string(), "text".to_owned())]);
        let status = pagewake_etl::status(&db).unwrap().remove(0);
        assert_eq!(status.rows, 101);
        assert_says(status.cursors[0].cursor.as_ref().unwrap(), "with lag 0");
    }
}

#[test]
fn an_upsert_keeps_a_running_total_until_the_job_is_stopped() {
    for bus in [Bus::nats(3), Bus::kafka(3)] {
        let (store, stop) = (store(&bus), Stop::default());
        let (job, options) = (
            job(&bus, "", UPSERT).unwrap(),
            RunOptions::default().stop(stop.clone()),
        );
        let running = std::thread::spawn({
            let store = store.clone();
            move || job.run(&store, &options)
        });
        for end in [300, 600] {
            bus.send(end - 300..end);
            eventually("the totals", || {
                (totals(&store) == expected(&bus, end)).then_some(())
            });
        }
        stop.request();
        assert!(running.join().unwrap().unwrap().stopped);
        bus.send(600..700);
        once(&bus, &store, "", UPSERT).unwrap();
        assert_eq!(totals(&store), expected(&bus, 700));
    }
}

#[test]
fn a_message_that_the_sink_refuses_stops_the_pipe_unless_there_is_a_table_of_rejects() {
    let bus = Bus::nats(1);
    let store = store(&bus);
    bus.send(0..50);
    bus.send_raw([(0, b"not JSON".to_vec())]);
    bus.send(50..100);
    bus.send_raw([(0, b"{}".to_vec())]);
    let error = once(&bus, &store, "", UPSERT).unwrap_err();
    assert_says(&error, "the message at offset 51 of partition 0");
    assert_says(&error, "the message is not JSON");
    assert_eq!(totals(&store), expected(&bus, 50));

    let counts = once(&bus, &store, "rejects: refused", UPSERT)
        .unwrap()
        .counts;
    assert_eq!((counts.written, counts.skipped), (50, 2));
    assert_eq!(totals(&store), expected(&bus, 100));
    let sql = "SELECT offset, CAST(value AS TEXT) FROM refused ORDER BY 1";
    let rejects = pairs::<i64, String>(&store.connect().unwrap(), sql);
    assert_eq!(rejects, [(51, "not JSON".into()), (102, "{}".into())]);
}

#[test]
fn a_process_whose_offset_is_out_of_date_neither_repeats_nor_rejects_messages() {
    let (bus, stop) = (Bus::nats(1), Stop::default());
    let file = pagewake::rusqlite::Connection::open(bus.directory.path().join("file.db")).unwrap();
    let schema = "PRAGMA journal_mode = WAL; CREATE TABLE seen (id INTEGER PRIMARY KEY)";
    file.execute_batch(schema).unwrap();
    let count = |table: &str| {
        let sql = format!("SELECT count(*) FROM {table}");
        file.query_row(&sql, [], |row| row.get::<_, u32>(0))
    };
    let sink = "sink: { system: file, type: statement, \
        sql: 'INSERT INTO seen VALUES ({{ message.id }})' }";
    let running = ["old", "new"].map(|name| {
        let store = Store::builder(bus.directory.path().join(name)).open();
        let job = job(&bus, "rejects: refused", sink).unwrap();
        let options = RunOptions::default().stop(stop.clone());
        std::thread::spawn(move || job.run(&store.unwrap(), &options))
    });
    for end in (10..=300).step_by(10) {
        bus.send(u64::from(end - 10)..end.into());
        eventually("the rows", || count("seen").ok().filter(|n| *n == end));
    }
    stop.request();
    for thread in running {
        // The one that is behind may end with its refusal.
        let _ = thread.join().unwrap();
    }
    assert_eq!(count("refused"), Ok(0));
}

#[test]
fn a_stream_feeds_datasets_other_databases_and_statements_that_ask_for_its_offset() {
    let bus = Bus::nats(2);
    bus.send(0..10);
    let run = |source, sink| {
        let store = store(&bus);
        pagewake_etl::reset(&store, "events").ok();
        once(&bus, &store, source, sink).unwrap();
        store
    };
    let sink = "sink: { type: statement, sql: \"INSERT INTO totals VALUES \
        ({{ message._key }} || ' ' || {{ message.id }}, {{ message._offset }})\" }";
    let by_offset = totals(&run("subject: orders.1", sink));
    assert_eq!((by_offset.len(), by_offset["orders.1 3"]), (5, 4));

    let store = run("", "sink: { type: dataset }");
    let sql = "SELECT count(*), 0 FROM _pagewake_entities";
    assert_eq!(pairs::<i64, i64>(&store.connect().unwrap(), sql), [(10, 0)]);
    drop(store);

    drop(run("format: bytes", "sink: { system: file }"));
    let file = pagewake::rusqlite::Connection::open(bus.directory.path().join("file.db")).unwrap();
    let sql = "SELECT count(*) FROM events WHERE typeof(value) = 'blob'";
    assert_eq!(
        file.query_row(sql, [], |row| row.get::<_, i64>(0)).unwrap(),
        10
    );
}

#[test]
fn lost_messages_and_a_changed_source_fail_the_pipe() {
    let bus = Bus::nats(1);
    let store = store(&bus);
    bus.send(0..10);
    once(&bus, &store, "", UPSERT).unwrap();
    let changed = once(&bus, &store, "subject: orders.0", UPSERT).unwrap_err();
    assert_says(&changed, "pagewake reset");
    assert_says(changed, "cannot be used for stream orders (orders.0)");
    bus.send(500..505);
    bus.client.api("STREAM.PURGE.orders", Value::Null);
    bus.send(10..20);
    assert_says(
        once(&bus, &store, "", UPSERT).unwrap_err(),
        "now begins at 16",
    );
    once(&bus, &store, "if_messages_lost: accept", UPSERT).unwrap();
    assert_eq!(totals(&store), expected(&bus, 20));

    for (source, rest, cause) in [
        ("", "poll_interval: 5", "remove \"poll_interval\""),
        ("", "sink: { load: truncate }", "appended"),
        ("", "sink: { system: bus }", "can only be read"),
        ("subject: 'a b'", "", "not a filter"),
        ("accept_stream: soon", "", "time of creation"),
        ("table: t", "", "table"),
    ] {
        let error = job(&bus, source, rest).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_says(error, cause);
    }
}

#[test]
fn a_dry_run_lists_the_columns_and_looks_for_the_stream() {
    let bus = Bus::nats(1);
    let plan = || job(&bus, "", "")?.dry_run(None, &RunOptions::default());
    let columns = plan().unwrap().remove(0).columns;
    assert_eq!(
        Vec::from_iter(columns.into_iter().map(|column| column.name)),
        ["partition", "offset", "time", "key", "value"]
    );
    bus.client.api("STREAM.DELETE.orders", Value::Null);
    assert_says(plan().unwrap_err(), "there is no stream orders");
}

#[test]
fn a_server_takes_the_messages_and_the_rejects() {
    for engine in [Engine::Postgresql, Engine::Mariadb] {
        let (bus, database) = (Bus::nats(1), Database::new(engine));
        bus.send(0..20);
        bus.send_raw([(0, vec![0xff])]);
        bus.send(20..30);
        let text = format!(
            "systems: {{ bus: {{ database_url: '{}' }}, db: {{ database_url: '{}' }} }}
pipes:
  - name: events
    source: {{ type: stream, system: bus, stream: orders, rejects: refused }}
    sink: {{ system: db }}",
            bus.servers(),
            database.url()
        );
        let (job, store) = (Job::parse(&text, ".").unwrap(), store(&bus));
        for read in [31, 0] {
            let report = job.run(&store, &RunOptions::default().once(true));
            assert_eq!(report.unwrap().counts.read, read);
        }
        let sql =
            "SELECT count(*) FROM events e WHERE e.value LIKE '{%}' AND e.time > '2020-01-01'";
        assert_eq!(database.run(sql).trim(), "30");
        assert_eq!(database.run("SELECT r.offset FROM refused r").trim(), "21");
    }
}

#[test]
fn a_pipe_that_fails_on_its_first_message_notices_a_later_loss() {
    let bus = Bus::nats(1);
    let store = store(&bus);
    bus.send_raw([(0, b"not JSON".to_vec())]);
    bus.send(0..5);
    assert_says(once(&bus, &store, "", UPSERT).unwrap_err(), "offset 1");
    bus.client.api("STREAM.PURGE.orders", Value::Null);
    bus.send(5..10);
    assert_says(
        once(&bus, &store, "", UPSERT).unwrap_err(),
        "now begins at 7",
    );
}
