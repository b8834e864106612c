//! The checksums by which a run with a cursor finds the rows that changed.

use pagewake_tests::databases::Engine;

use super::Site;
use super::exact::CURSOR;

/// Each case is a type and two values of it, which a careless checksum would take for one.
fn every_change_shows_in_a_checksum(engine: Engine, cases: &[(&str, &str, &str)]) {
    let column = |(i, (ty, ..)): (usize, &(&str, &str, &str))| format!("c{i} {ty}");
    let columns: Vec<_> = cases.iter().enumerate().map(column).collect();
    let values: Vec<_> = cases.iter().map(|case| case.1).collect();
    let rows: Vec<_> = (0..2 * cases.len())
        .map(|id| format!("({id}, 0, {})", values.join(", ")))
        .collect();
    let site = Site::new(
        engine,
        &format!(
            "CREATE TABLE t (id INTEGER PRIMARY KEY, at INT, {}); INSERT INTO t VALUES {}",
            columns.join(", "),
            rows.join(", ")
        ),
    );
    let options = [CURSOR, &["--fetch-size", "1"]].concat();
    site.sync(&options);
    let change = |(i, (_, _, other)): (usize, &(&str, &str, &str))| {
        format!(
            "UPDATE t SET c{i} = {other} WHERE id = {i}; UPDATE t SET c{i} = NULL WHERE id = {}",
            i + cases.len()
        )
    };
    site.db.run(
        &cases
            .iter()
            .enumerate()
            .map(change)
            .collect::<Vec<_>>()
            .join(";"),
    );
    assert!(
        site.sync(&options)
            .starts_with(&format!("{} rows read", rows.len()))
    );
    assert_eq!(site.sync(&options), "0 rows read, 0 written");
}

#[test]
fn postgresql_checksums_tell_values_apart() {
    every_change_shows_in_a_checksum(
        Engine::Postgresql,
        &[
            ("bigint", "1", "4294967296"),
            ("smallint", "0", "-1"),
            ("boolean", "false", "true"),
            ("numeric(9, 2)", "5", "-5"),
            ("numeric(9, 2)", "0", "'NaN'"),
            ("numeric", "1.0", "1.00"),
            ("real", "0", "1e-30"),
            ("real", "0", "'-0'"),
            ("float8", "0", "'-0'"),
            // 2^32 + 1 microseconds apart, so that their halves have the same XOR.
            ("timestamp", "'2000-01-01'", "'2000-01-01 01:11:34.967297'"),
            (
                "timestamptz",
                "'2000-01-01'",
                "'2000-01-01 01:11:34.967297'",
            ),
            (
                "timestamp(6)",
                "'2249-12-31'",
                "'2249-12-31 00:00:00.000001'",
            ),
            ("timestamp", "'9999-12-31'", "'9999-12-31 00:00:00.000001'"),
            ("timestamptz", "'infinity'", "'-infinity'"),
            ("date", "'infinity'", "'-infinity'"),
            ("float8", "'NaN'", "'Infinity'"),
            ("text", "''", "' '"),
            ("varchar(9) COLLATE \"und-x-icu\"", "'a'", "'A'"),
            ("bpchar", "'a'", "'a '"),
            ("bytea", "''", r"'\x00'"),
            (
                "uuid",
                "'00000000-0000-0000-0000-000000000000'",
                "'00000000-0000-0000-0000-000000000001'",
            ),
            ("date", "'2024-01-01'", "'2024-01-02'"),
            ("timestamp", "'2024-01-01'", "'2024-01-01 00:00:00.000001'"),
            (
                "timestamptz",
                "'2024-01-01'",
                "'2024-01-01 00:00:00.000001'",
            ),
            (
                "timestamptz(3)",
                "'2024-01-01'",
                "'2024-01-01 00:00:00.001'",
            ),
            ("interval", "'1 day'", "'24 hours'"),
            ("json", "'{}'", "'{ }'"),
            ("int[]", "'{}'", "'{NULL}'"),
            ("point", "'(0,0)'", "'(0,1e-9)'"),
        ],
    );
}

#[test]
fn mysql_checksums_tell_values_apart() {
    for engine in [Engine::Mariadb, Engine::Mysql8, Engine::Mysql9] {
        every_change_shows_in_a_checksum(
            engine,
            &[
                (
                    "BIGINT UNSIGNED",
                    "18446744073709551615",
                    "18446744073709551614",
                ),
                ("FLOAT", "1.0000001", "1.0000002"),
                ("DOUBLE", "1e0", "1.0000000000000002e0"),
                ("DECIMAL(30, 10)", "5", "-5"),
                ("VARCHAR(9) CHARACTER SET latin1", "'NULL'", "'null'"),
                ("VARCHAR(9)", "''", "' '"),
                ("TEXT", "''", "'é'"),
                ("BLOB", "x'00'", "x'0000'"),
                ("BIT(9)", "0", "256"),
                ("BIT(8)", "200", "201"),
                ("BINARY(16)", "x'ff1122'", "x'fe1122'"),
                ("VARBINARY(9)", "x'80'", "x'8000'"),
                ("VARCHAR(9) CHARACTER SET latin1", "'é'", "'è'"),
                ("TEXT CHARACTER SET latin1", "'é'", "'è'"),
                ("ENUM('é', 'ß') CHARACTER SET latin1", "'é'", "'ß'"),
                ("VARCHAR(9) CHARACTER SET utf16", "'é'", "'😀'"),
                ("TEXT CHARACTER SET utf16", "'é'", "'😀'"),
                (
                    "DATETIME(6)",
                    "'2024-01-01'",
                    "'2024-01-01 00:00:00.000001'",
                ),
                ("ENUM('a', 'b')", "'a'", "'b'"),
                ("JSON", "'null'", "'[]'"),
                ("POINT", "POINT(0, 0)", "POINT(0, 1)"),
            ],
        );
    }
}

#[test]
fn sqlite_checksums_tell_values_apart() {
    every_change_shows_in_a_checksum(
        Engine::Sqlite,
        &[
            ("", "1", "1.0"),
            ("", "'a'", "x'61'"),
            ("", "''", "x''"),
            ("TEXT COLLATE NOCASE", "'a'", "'A'"),
        ],
    );
}

#[test]
fn checksums_follow_the_sources_own_order_of_keys() {
    let site = Site::new(
        Engine::Postgresql,
        r#"CREATE TYPE size AS ENUM ('small', 'large');
           CREATE TABLE t (s size, name varchar(9) COLLATE "und-x-icu", at numeric(4, 1), PRIMARY KEY (s, name, at));
           INSERT INTO t SELECT s, name, n / 2.0 FROM unnest(enum_range(NULL::size)) s, unnest('{a,B,_,é}'::text[]) name, generate_series(1, 3) n"#,
    );
    let options = [CURSOR, &["--fetch-size", "2"]].concat();
    assert_eq!(
        [site.sync(&options), site.sync(&options)],
        ["24 rows read, 24 written", "0 rows read, 0 written"]
    );
    site.db.run("INSERT INTO t VALUES ('small', 'A', 1); DELETE FROM t WHERE (s, name, at) = ('large', 'B', 1)");
    assert_eq!(
        [site.sync(&options), site.sync(&options)],
        [
            "4 rows read, 1 written, 1 deleted",
            "0 rows read, 0 written"
        ]
    );
}

#[test]
fn postgresql_checksums_see_equal_changes_to_two_columns() {
    let site = Site::new(
        Engine::Postgresql,
        "CREATE TABLE t (id int PRIMARY KEY, at int, a numeric(18, 2), b numeric(18, 2), i int, j int);
         INSERT INTO t VALUES (1, 0, 5, 10, 0, 0), (2, 0, 1, 10000, 0, 0), (3, 0, 1, 1, 1, 2), (4, 0, 1, 1, 1, 1)",
    );
    let options = [CURSOR, &["--fetch-size", "1"]].concat();
    site.sync(&options);
    site.db.run(
        "UPDATE t SET a = a * 10000, b = b * 10000 WHERE id = 1; UPDATE t SET a = b, b = a, i = j, j = i WHERE id IN (2, 3);
         UPDATE t SET a = -1, b = -1, i = 2, j = 2 WHERE id = 4",
    );
    site.sync(&options);
    site.assert_same("SELECT id, CAST(a AS int), CAST(b AS int), i, j FROM t ORDER BY id");
}
