//! The values, foreign keys, settings and histories of MySQL and MariaDB.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pagewake_tests::databases::{Database, Engine, PASSWORD};
use pagewake_tests::network::eventually;

use super::harness::{Followed, Follower};
use crate::etl::on_engines;

on_engines!([mariadb Mariadb, mysql8 Mysql8, mysql9 Mysql9]:
    values_are_those_of_a_full_copy,
    foreign_keys_act_on_the_copy,
);
on_engines!([mariadb Mariadb, mysql8 Mysql8]:
    a_server_that_is_not_set_up_says_what_to_run,
    what_the_log_leaves_out_or_loses_is_copied,
    a_replica_takes_over_by_gtid,
);

const ONE_TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0)";

/// Each is a type and some literals.
const VALUES: &[(&str, &[&str])] = &[
    ("tinyint", &["-128", "127"]),
    ("smallint unsigned", &["65535"]),
    ("mediumint", &["-8388608", "-1", "8388607"]),
    ("mediumint unsigned", &["16777215"]),
    ("int(5) zerofill", &["4294967295", "7"]),
    ("bigint", &["-9223372036854775808"]),
    ("bigint unsigned", &["18446744073709551615", "1"]),
    ("float", &["0.1", "-3e38"]),
    ("double", &["-1.5e300", "5e-324"]),
    ("decimal(6, 2) zerofill", &["1.5", "0"]),
    ("decimal(3, 3)", &["-0.001", "0"]),
    ("decimal(18, 0)", &["-1000000000", "5"]),
    (
        "decimal(65, 30)",
        &["-12345678901234567890.0000000001", "1e30", "0.1"],
    ),
    ("bit(1)", &["1", "0"]),
    ("bit(10)", &["513"]),
    ("bit(64)", &["18446744073709551615"]),
    ("year", &["0", "1901", "2155"]),
    ("date", &["'9999-12-31'", "'0000-00-00'", "'2024-00-09'"]),
    ("time", &["'-838:59:59'", "'25:00:01'", "0"]),
    (
        "time(1)",
        &["'-00:00:00.1'", "'-01:02:03.9'", "'00:00:01.5'"],
    ),
    ("time(4)", &["'-00:00:01.0001'", "'-00:00:01'"]),
    ("time(6)", &["'-838:59:58.5'", "'00:00:00.000001'"]),
    ("datetime", &["'0000-00-00'", "'9999-12-31 23:59:59'"]),
    ("datetime(3)", &["'2024-02-29 23:59:59.999'"]),
    ("datetime(6)", &["'1000-01-01 00:00:00.000001'"]),
    ("timestamp NULL", &["0", "'2038-01-19 03:14:07'"]),
    ("timestamp(5) NULL", &["'1970-01-01 00:00:01.99999'"]),
    ("char(3)", &["'a '", "''", "'😀'"]),
    ("char(255)", &["repeat('😀', 255)"]),
    ("char(4) CHARACTER SET utf16", &["'a😀 '"]),
    (
        "varchar(9) CHARACTER SET latin1",
        &["'å€ '", "'a'", "x'81'"],
    ),
    ("varchar(300) CHARACTER SET sjis", &[r"'表\~'", "''"]),
    ("tinytext", &[r"'a\b 😀'"]),
    ("mediumtext CHARACTER SET cp1251", &["repeat('я', 200000)"]),
    ("binary(4)", &["x'0100'", "x'20202020'", "''"]),
    ("varbinary(9)", &["x'00ff00'"]),
    ("longblob", &["repeat(x'ff', 70000)"]),
    (
        r"enum('a', 'it''s', 'b\c,)', 'é')",
        &["2", "3", "4", "'none'"],
    ),
    ("enum('?', 'å') CHARACTER SET latin1", &["1", "2"]),
    (
        "set('a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i')",
        &["'i,a'", "''"],
    ),
    ("point", &["POINT(1, -2)"]),
    (
        "json",
        &[
            r#"'{"bb": [1, -70000, 18446744073709551615, true, null], "a": {}, "é\n": "\"\\/\u0001\u001f\u007f\b😀"}'"#,
            "'[0.0, -0.0, 1.5, 100.0, 0.0001, 1e-5, 1e-20, 1e14, 1e15, 1e16, 1e23, 0.30000000000000004, 5e-324]'",
            "JSON_ARRAY(-1.50, 0.5, DATE '2024-01-02', TIME '-100:00:00.5', TIMESTAMP '2024-01-02 03:04:05')",
            "JSON_OBJECT('large', JSON_ARRAY(repeat('x', 70000), 70000))",
        ],
    ),
];

const MARIADB_VALUES: &[(&str, &[&str])] = &[
    (
        "uuid",
        &[
            "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'",
            "'123e4567-e89b-12d3-a456-426614170000'",
            "'00000000-0000-0000-0000-000000000000'",
        ],
    ),
    ("inet4", &["'10.0.0.0'"]),
    ("inet6", &["'2001:db8::'", "'::ffff:1.2.3.4'"]),
    ("text COMPRESSED", &["repeat('ab', 500)", "'a'", "''"]),
    (
        "varchar(255) CHARACTER SET latin1 COMPRESSED",
        &["repeat('å', 255)"],
    ),
];

fn values_are_those_of_a_full_copy(engine: Engine) {
    let (own, hidden): (&[(&str, &[&str])], _) = match engine {
        Engine::Mariadb => (MARIADB_VALUES, "UNIQUE (doc)"),
        Engine::Mysql9 => (&[("vector(2)", &["TO_VECTOR('[1, 2]')"])], "KEY ((n + 1))"),
        _ => (
            &[],
            "KEY ((n + 1)), KEY ((CAST(doc->'$' AS CHAR(9) ARRAY)))",
        ),
    };
    let cases = [VALUES, own].concat();
    let columns = cases
        .iter()
        .zip(0..)
        .map(|(case, i)| format!("c{i} {}", case.0));
    let columns = Vec::from_iter(columns).join(", ");
    let row = |row: usize| {
        let literals = cases.iter().map(|case| *case.1.get(row).unwrap_or(&"NULL"));
        format!("({row}, {})", Vec::from_iter(literals).join(", "))
    };
    let site = Followed::new(
        engine,
        &format!(
            "CREATE TABLE t (id int PRIMARY KEY, {columns}) CHARACTER SET utf8mb4;
             CREATE TABLE u (name varchar(9) CHARACTER SET latin1 PRIMARY KEY, n int, doc json, unseen int DEFAULT 3 INVISIBLE,
                 twice int AS (n * 2) VIRTUAL, thrice int AS (n * 3) STORED, {hidden});
             ALTER TABLE u ADD later int;
             CREATE TABLE bag (n int, x float, twice int AS (n * 2) VIRTUAL) PARTITION BY HASH (n) PARTITIONS 2"
        ),
    );
    let rows = Vec::from_iter((0..5).map(row)).join(", ");
    site.assert_logged(
        &site.start(&[]),
        &[
            &format!(
                r#"INSERT INTO t VALUES {rows}; INSERT INTO bag (n, x) VALUES (1, 0.1), (2, 0.1);
                   INSERT INTO u (name, n, doc, later) VALUES ('å', 1, '["a"]', 5), ('b', 2, '["b"]', 6)"#
            ),
            "UPDATE t SET id = id + 10; UPDATE u SET name = 'ö', n = 7 WHERE n = 1; UPDATE u SET later = 0;
             DELETE FROM u WHERE n = 2; UPDATE bag SET x = 2 WHERE n = 1; DELETE FROM bag WHERE n = 2",
        ],
    );
}

/// The names of the tables that are copied for this SQL.
#[track_caller]
fn copied_for(site: &Followed, follower: &Follower, sql: &str) -> String {
    let before = follower.copies().len();
    site.assert_followed(follower, &[sql]);
    // A copy is reported after its commit, and before anything later is applied.
    site.assert_followed(follower, &["UPDATE t SET n = n + 1"]);
    let copies = follower.copies().split_off(before);
    let mut names = Vec::from_iter(copies.iter().map(|line| line.split(':').next().unwrap()));
    names.sort();
    names.dedup();
    names.join(" ")
}

fn foreign_keys_act_on_the_copy(engine: Engine) {
    let site = Followed::new(
        engine,
        &format!(
            "{ONE_TABLE};
             CREATE TABLE parent (id int PRIMARY KEY, code varchar(9) UNIQUE, n int);
             CREATE TABLE child (id int AUTO_INCREMENT PRIMARY KEY, p int, FOREIGN KEY (p) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);
             CREATE TABLE orphan (id int PRIMARY KEY, p int, FOREIGN KEY (p) REFERENCES parent (id) ON DELETE SET NULL ON UPDATE SET NULL);
             CREATE TABLE coded (code varchar(9), FOREIGN KEY (code) REFERENCES parent (code) ON DELETE CASCADE);
             CREATE TABLE leaf (id int PRIMARY KEY, c int, FOREIGN KEY (c) REFERENCES orphan (id) ON DELETE CASCADE);
             CREATE TABLE tree (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES tree (id) ON DELETE CASCADE);
             INSERT INTO parent VALUES (1, NULL, 0), (2, NULL, 0), (3, NULL, 0), (4, 'abc', 0);
             INSERT INTO child VALUES (1, 1), (2, 1), (3, 2), (4, 3); INSERT INTO orphan SELECT * FROM child;
             INSERT INTO coded VALUES ('ABC'), (NULL); INSERT INTO leaf VALUES (1, 1), (2, 2);
             INSERT INTO tree VALUES (1, NULL), (2, 1), (3, 2), (4, 1)"
        ),
    );
    let follower = site.start(&[]);
    let logged = "UPDATE parent SET n = 1; DELETE FROM tree WHERE id = 4;
        BEGIN; INSERT INTO child VALUES (5, 1); DELETE FROM parent WHERE id = 1;
        INSERT INTO parent VALUES (1, NULL, 0); INSERT INTO child VALUES (6, 1); COMMIT;
        UPDATE parent SET id = 20 WHERE id = 2; DELETE FROM orphan WHERE id = 1;
        SET foreign_key_checks = 0; DELETE FROM parent WHERE id = 3";
    assert_eq!(copied_for(&site, &follower, logged), "");
    let inexact = "DELETE FROM parent WHERE id = 4; DELETE FROM tree WHERE id = 1";
    let expected = if engine == Engine::Mysql9 {
        ""
    } else {
        "coded tree"
    };
    assert_eq!(copied_for(&site, &follower, inexact), expected);
    follower.stop();

    let only_child = ["--table", "child"];
    site.catch_up(&only_child);
    site.db
        .run("DELETE FROM parent WHERE id = 20; INSERT INTO child (p) VALUES (1)");
    assert_eq!(site.catch_up(&only_child), "");
    assert_eq!(site.store("SELECT id FROM child ORDER BY id"), "4\n6\n7");
}

fn a_server_that_is_not_set_up_says_what_to_run(engine: Engine) {
    let site = Followed::of(Database::new(engine), ONE_TABLE);
    let arguments = ["sync", &site.db.url(), "s", "--follow"];
    site.sandbox.fails(&arguments, 2, "log_bin = binlog");

    let site = Followed::new(
        engine,
        &format!(
            "{ONE_TABLE}; CREATE VIEW v AS SELECT 1 AS n; INSERT INTO t VALUES (2, 0);
             CREATE TABLE child (p int, FOREIGN KEY (p) REFERENCES t (id) ON DELETE CASCADE); INSERT INTO child VALUES (1), (2);
             CREATE USER guest IDENTIFIED BY '{PASSWORD}'; GRANT SELECT ON child TO guest"
        ),
    );
    let arguments = ["sync", &site.db.url(), "view", "--follow", "--table", "v"];
    site.sandbox.fails(&arguments, 2, "is a view");
    let url = site.db.url().replace("//etl:", "//guest:");
    let arguments = [
        "sync",
        &url,
        "s",
        "--log",
        "file://log",
        "--follow",
        "--once",
    ];
    for lacking in ["REPLICATION SLAVE, ", "GRANT SELECT ON "] {
        let refusal = String::from_utf8(site.sandbox.run(&arguments, b"").stderr).unwrap();
        assert!(refusal.contains(lacking), "{refusal}");
        site.db
            .run(refusal[refusal.rfind("GRANT ").unwrap()..].trim_end_matches([';', '\n']));
    }
    site.sandbox.ok(&arguments);
    site.db.run("DELETE FROM t WHERE id = 1");
    site.sandbox.ok(&arguments);
    site.assert_equal();
}

#[test]
fn a_log_that_lacks_changes_is_refused() {
    let db = Database::logged_alone(Engine::Mariadb, "--binlog-ignore-db=other");
    let site = Followed::of(
        db,
        "CHANGE MASTER TO master_host = '127.0.0.1', master_port = 1",
    );
    let faults = "log_slave_updates is OFF; binlog-ignore-db filters its log";
    site.sandbox
        .fails(&["sync", &site.db.url(), "s", "--follow"], 2, faults);
}

#[test]
fn a_column_that_is_dropped_while_the_catalog_is_read_stops_nothing() {
    let site = Followed::new(
        Engine::Mysql8,
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY, note text); INSERT INTO b VALUES (1, 'x')",
    );
    let mut holder = site.db.shell().spawn().unwrap();
    crate::command::converse(&mut holder, "LOCK TABLES a WRITE");
    let mut follower = site.start_in("s", &[]);
    let waiting = "SELECT count(*) FROM information_schema.processlist WHERE db = database() AND state LIKE 'Waiting for table%'";
    pagewake_tests::network::eventually("the scan to wait", || {
        (site.db.run(waiting) == "1").then_some(())
    });
    site.db.run("ALTER TABLE b DROP note");
    drop(holder.stdin.take());
    holder.wait().unwrap();
    follower.await_message("following from");
    site.assert_equal();
}

#[test]
fn rows_that_the_log_gives_in_a_misleading_form_are_copied() {
    let site = Followed::new(
        Engine::Mariadb,
        "CREATE TABLE p (id int PRIMARY KEY, v int) WITH SYSTEM VERSIONING; INSERT INTO p VALUES (1, 0), (2, 0); UPDATE p SET v = 1;
         CREATE TABLE c (id int PRIMARY KEY, FOREIGN KEY (id) REFERENCES p (id) ON DELETE CASCADE); INSERT INTO c VALUES (1), (2);
         CREATE TABLE zoned (id int PRIMARY KEY, at timestamp NULL, shown text AS (concat(at)) VIRTUAL);
         CREATE TABLE large (id int PRIMARY KEY, v longtext CHARSET latin1)",
    );
    let catch_up = || site.catch_up(&["--exclude", "p"]);
    catch_up();
    for change in [
        "DELETE HISTORY FROM p",
        "DELETE FROM p WHERE id = 1",
        "SET time_zone = '+05:00'; INSERT INTO zoned (id, at) VALUES (1, '2020-01-01 02:00:00')",
        "INSERT INTO large VALUES (1, repeat(_latin1 x'e9', 15000000))",
    ] {
        site.db.run(change);
        catch_up();
        site.sandbox
            .ok(&["compare", &site.db.url(), "s", "--exclude", "p"]);
    }
}

fn what_the_log_leaves_out_or_loses_is_copied(engine: Engine) {
    let is_mariadb = engine == Engine::Mariadb;
    let (settings, reset) = match is_mariadb {
        true => (
            "--log-bin-compress --log-bin-compress-min-len=10",
            "RESET MASTER",
        ),
        false => (
            "--binlog-transaction-compression",
            "RESET BINARY LOGS AND GTIDS",
        ),
    };
    let site = Followed::of(
        Database::logged_alone(engine, &format!("{settings} --lower-case-table-names=1")),
        &format!(
            "{ONE_TABLE}; CREATE TABLE u (id int PRIMARY KEY, n int, e enum('a', '😀') CHARACTER SET utf8mb4);
             CREATE TABLE flat (n int) ENGINE = MyISAM"
        ),
    );
    let follower = site.start(&[]);
    assert!(follower.said().contains("do not cover MyISAM"));
    let xa = |sql| format!("XA START 'x'; {sql}; XA END 'x'; XA PREPARE 'x'");
    for (sql, copied) in [
        (
            "INSERT INTO U VALUES (9, 0, 'a'); TRUNCATE TABLE U; INSERT INTO u VALUES (1, 0, 'a')",
            "",
        ),
        (&format!("{}; XA ROLLBACK 'x'", xa("DELETE FROM u")), ""),
        (&format!("{}; XA COMMIT 'x'", xa("UPDATE u SET n = 1")), "u"),
        ("SET binlog_row_image = MINIMAL; UPDATE u SET n = 2", "u"),
        ("UPDATE u SET e = 2", "u"),
        ("INSERT INTO flat VALUES (1)", "flat"),
        (
            "SET binlog_format = STATEMENT; UPDATE u, t SET u.n = 3, t.n = 30",
            "flat t u",
        ),
        (
            "DELETE FROM u; CREATE TABLE v LIKE u; INSERT INTO v (id) VALUES (5); RENAME TABLE U TO w, v TO u; DROP TABLE w",
            "u",
        ),
    ] {
        let names = copied_for(&site, &follower, sql);
        // A table that is there only for a moment may be copied too.
        assert_eq!(names.trim_end_matches([' ', 'v', 'w']), copied, "{sql}");
    }
    // MySQL refuses this while it has GTIDs.
    if is_mariadb {
        let sql = "BEGIN; UPDATE u SET n = 4; SAVEPOINT s; INSERT INTO u (id) VALUES (6);
            DELETE FROM flat; ROLLBACK TO s; COMMIT";
        site.assert_followed(&follower, &[sql]);
    }
    site.assert_followed(&follower, &["DROP TABLE flat"]);
    follower.stop();

    let purge = || {
        site.db.run("FLUSH BINARY LOGS");
        eventually("the log to be purged", || {
            let files = site
                .db
                .run("PURGE BINARY LOGS BEFORE '2038-01-01'; SHOW BINARY LOGS");
            (files.lines().count() == 1).then_some(())
        });
    };
    let is_copied_again = || {
        let said = site.catch_up(&[]);
        site.assert_equal();
        said.contains("every table is copied again")
    };
    site.catch_up(&[]);
    purge();
    assert!(!is_copied_again());
    site.db.run("UPDATE t SET n = -1");
    purge();
    assert!(is_copied_again());
    // The new log has the same files, offsets and GTIDs, and is told apart by the second of its start.
    for n in [2, 3] {
        std::thread::sleep(Duration::from_secs(1));
        eventually("the log to be reset", || {
            let mut shell = site.db.shell().arg("-e").arg(reset).spawn().unwrap();
            shell.wait().unwrap().success().then_some(())
        });
        site.db.run(&format!("UPDATE t SET n = {n}"));
        assert!(is_copied_again());
    }
    if !is_mariadb {
        let follower = site.start(&[]);
        // One compressed transaction can end where the old log did, and a waiting follower would
        // then notice the reset only with the next.
        std::thread::sleep(Duration::from_secs(1));
        let writes = "INSERT INTO t VALUES (2, 0); INSERT INTO t VALUES (3, 0), (4, 0)";
        site.assert_followed(&follower, &[&format!("{reset}; {writes}")]);
    }

    site.db
        .run("SET GLOBAL binlog_format = MIXED, GLOBAL binlog_row_image = NOBLOB");
    let faults = "binlog_format is MIXED; binlog_row_image is NOBLOB";
    site.sandbox
        .fails(&["sync", &site.db.url(), "s", "--follow"], 2, faults);
}

fn a_replica_takes_over_by_gtid(engine: Engine) {
    let is_mariadb = engine == Engine::Mariadb;
    let site = Followed::of(Database::logged_alone(engine, ""), ONE_TABLE);
    let replica = Database::logged_alone(engine, "--server-id=2 --log-slave-updates");
    let port = site.db.server().port;
    replica.run(&match is_mariadb {
        true => format!(
            "RESET MASTER; CHANGE MASTER TO master_host = '127.0.0.1', master_port = {port}, master_user = 'etl',
             master_password = '{PASSWORD}', master_use_gtid = slave_pos; START SLAVE"
        ),
        false => format!(
            "CHANGE REPLICATION SOURCE TO source_host = '127.0.0.1', source_port = {port}, source_user = 'etl',
             source_password = '{PASSWORD}', source_auto_position = 1, source_ssl = 1; START REPLICA"
        ),
    });
    let proxy = pagewake_tests::network::Proxy::to(port);
    let url = site.db.url_at(proxy.port);
    let catch_up = || {
        let mut follower = site.spawn(&[
            "sync",
            &url,
            "s",
            "--log",
            "file://log",
            "--follow",
            "--once",
        ]);
        assert!(
            follower.child.wait().unwrap().success(),
            "{}",
            follower.said()
        );
        follower.said()
    };
    catch_up();
    let other_source = match is_mariadb {
        true => "SET gtid_domain_id = 5",
        false => "SET gtid_next = 'AUTOMATIC:tag'",
    };
    site.db.run(&format!(
        "INSERT INTO t VALUES (2, 0); {other_source}; INSERT INTO t VALUES (3, 0)"
    ));
    assert_eq!(catch_up(), "");
    site.db.run("INSERT INTO t VALUES (4, 0)");
    let table = format!("{}.t", site.db.name());
    eventually("the replica", || {
        let output = replica
            .shell()
            .arg(format!("-eSELECT max(id) FROM {table}"))
            .output();
        (output.unwrap().stdout == b"4\n").then_some(())
    });

    proxy.redirect(replica.server().port);
    assert_eq!(catch_up(), "");
    replica.run(&format!("STOP REPLICA; INSERT INTO {table} VALUES (5, 0)"));
    assert_eq!(catch_up(), "");
    assert_eq!(site.store("SELECT count(*) FROM t"), "5");
    // The old primary lacks a transaction that the copy has.
    proxy.redirect(port);
    assert!(catch_up().contains("every table is copied again"));
    site.assert_equal();
}

/// Nearly every window around a snapshot has a row of the table without a key.
#[test]
fn snapshots_of_a_busy_server_without_gtids_are_exact() {
    let db = Database::logged_alone(Engine::Mysql8, "--gtid-mode=OFF");
    let site = Followed::of(db, &format!("{ONE_TABLE}; CREATE TABLE ledger (n int)"));
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut shell = site.db.shell().spawn().unwrap();
            let mut input = shell.stdin.take().unwrap();
            let sql = b"BEGIN; UPDATE t SET n = n + 1; INSERT INTO ledger VALUES (1); COMMIT;\n";
            while !is_done.load(Ordering::Relaxed) {
                input.write_all(sql).unwrap();
            }
            drop(input);
            assert!(shell.wait().unwrap().success());
        });
        let copying = scope.spawn(|| {
            for _ in 0..4 {
                site.catch_up(&["--full"]);
                assert_eq!(
                    site.store("SELECT n - (SELECT count(*) FROM ledger) FROM t"),
                    "0"
                );
            }
        });
        let copied = copying.join();
        is_done.store(true, Ordering::Relaxed);
        copied.unwrap();
    });
    // With nothing to deliver, the position still moves to a new file.
    site.catch_up(&[]);
    site.db.run("FLUSH BINARY LOGS");
    assert_eq!(site.catch_up(&[]), "");
    let position = site.status()["follow"]["position"].to_string();
    assert!(position.contains("binlog.000002:"), "{position}");
    site.db.run("UPDATE t SET n = 0");
    assert_eq!(site.catch_up(&[]), "");
    site.assert_equal();
}
