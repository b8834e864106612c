//! Masks.

use std::path::Path;
use std::process::Output;

use pagewake_tests::databases::Engine;

use super::{RUN, Site, on_each_engine, on_each_engine_and_mysql};

on_each_engine!(
    joins_hold_and_no_clear_value_arrives,
    changed_masks_rewrite_the_rows,
    keys_that_would_no_longer_join_are_refused
);
on_each_engine_and_mysql!(generated_columns_are_masked_too);

const KEY: &str = "PAGEWAKE_MASK_KEY";

/// Whether a file under `path` has this text. The log and the page store compress what they hold, so
/// it has to be one without repeats.
pub fn holds(path: &Path, text: &str) -> bool {
    match std::fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| holds(&entry.unwrap().path(), text)),
        Err(_) => match std::fs::read(path) {
            Ok(bytes) => bytes
                .windows(text.len())
                .any(|part| part == text.as_bytes()),
            // A store that is still open has a socket, and may delete a file at any time.
            Err(_) if !path.is_file() => false,
            Err(error) => panic!("cannot read {}: {error}", path.display()),
        },
    }
}

fn sync_with_key(site: &Site, key: &str, options: &[&str]) -> Output {
    let mut command = site
        .sandbox
        .command(&[&["sync", &site.db.url(), "s"], options].concat());
    command
        .env(KEY, key)
        .env("RUST_LOG", "pagewake=trace")
        .output()
        .unwrap()
}

/// Returns what it said, traces included.
#[track_caller]
fn sync(site: &Site, options: &[&str]) -> String {
    let output = sync_with_key(site, "the key that tests mask with", options);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn refuses(site: &Site, options: &[&str], cause: &str) {
    let url = site.db.url();
    let arguments = [&["sync", &url, "s"], options].concat();
    site.sandbox.fails(&arguments, 2, cause);
}

fn joins_hold_and_no_clear_value_arrives(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE users (id integer PRIMARY KEY, email varchar(30) UNIQUE CHECK (email LIKE '%@%'),
                             phone varchar(30) NOT NULL UNIQUE, at int);
         INSERT INTO users VALUES (918273645, 'qzjxkvw@a', 'wvkxjzq', 1), (2, NULL, 'other', 1);
         CREATE TABLE mails (email varchar(30) PRIMARY KEY, amount decimal(12, 2), who integer,
                             FOREIGN KEY (who) REFERENCES users (id));
         INSERT INTO mails VALUES ('qzjxkvw@a', 918273645, 918273645), ('z', 1, 2)",
    );
    refuses(
        &site,
        &["--mask=users.id=hash"],
        "\"mails.who\" refers to \"users.id\"",
    );
    refuses(&site, &["--mask=mails.who=hash"], "not masked alike");
    let masks = [
        "--mask=*.email=hash",
        "--mask=users.phone=null",
        "--mask=users.id=hash",
        "--mask=mails.who=hash",
        "--mask=mails.amount=hash",
    ];
    let said = sync(
        &site,
        &[&masks[..], &["--cursor=at", "--fetch-size=1"]].concat(),
    );
    let joined = "SELECT count(*) FROM users u JOIN mails m ON (m.who, m.amount, m.email) = (u.id, u.id, u.email)";
    assert_eq!(site.store(joined), "1");
    assert_eq!(
        site.store("SELECT count(*), count(email), count(phone), min(length(id)) FROM users"),
        "2|1|0|32"
    );
    assert_eq!(site.store("PRAGMA foreign_key_check"), "");
    assert_eq!(
        site.store("SELECT count(*) FROM pragma_foreign_key_list('mails')"),
        "1"
    );
    assert_eq!(
        site.store("SELECT sum(\"unique\") FROM pragma_index_list('users')"),
        "3"
    );
    site.assert_compares_equal(&masks);
    site.db.run("UPDATE mails SET amount = 5");
    let report = site.compare(&masks);
    assert_eq!(report["mails"]["different"]["rows"], 2);
    for secret in ["qzjxkvw", "wvkxjzq", "918273645"] {
        assert!(
            !format!("{said}{report}").contains(secret),
            "{said}{report}"
        );
        assert!(!holds(&site.sandbox.path("s"), secret), "{secret}");
    }
    let rowids = ["sql", "s", "SELECT rowid FROM users"];
    site.sandbox.fails(&rowids, 1, "no such column: rowid");
    refuses(&site, &[], "no mask names it now");
    assert!(!holds(&site.sandbox.path("s"), "qzjxkvw"));
    sync(&site, &["--full"]);
    assert!(holds(&site.sandbox.path("s"), "qzjxkvw"));
}

fn changed_masks_rewrite_the_rows(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE t (id integer PRIMARY KEY, name varchar(9), at int); INSERT INTO t VALUES (1, 'ann', 1), (2, 'bob', 2)",
    );
    let rows = || site.store("SELECT id, name FROM t ORDER BY at");
    for cursor in [&["--cursor=at"][..], &["--cursor=at", "--no-verify"]] {
        let with = |mask| [cursor, &[mask]].concat();
        sync(&site, &with("--full"));
        assert_eq!(rows(), "1|ann\n2|bob");
        let report = site.compare(&["--mask=t.id=hash"]);
        assert_eq!(report["t"]["extra"]["examples"][0]["id"], "(masked)");

        let hashed = with("--mask=t.name=hash");
        assert!(sync(&site, &hashed).contains("the store's history still holds"));
        site.assert_compares_equal(&["--mask=t.name=hash"]);
        let (first, said) = (rows(), sync(&site, &hashed));
        assert!(
            !said.contains("history") && !said.contains("2 rows read"),
            "{said}"
        );
        assert!(
            sync_with_key(&site, "another key, long enough", &hashed)
                .status
                .success()
        );
        assert!(
            rows()
                .lines()
                .all(|row| row.len() == 34 && !first.contains(row))
        );

        sync(&site, &with("--mask=t.name=null"));
        assert_eq!(rows(), "1|\n2|");
        sync(
            &site,
            &[&with("--mask=t.id=hash")[..], &["--full"]].concat(),
        );
        assert!(
            sync_with_key(&site, "another key, long enough", &with("--mask=t.id=hash"))
                .status
                .success()
        );
        assert_eq!(
            site.store("SELECT count(*), min(length(id)), min(name) FROM t"),
            "2|32|ann"
        );
    }
}

fn generated_columns_are_masked_too(engine: Engine) {
    let site = Site::new(
        engine,
        "CREATE TABLE t (id int PRIMARY KEY, name varchar(9), twice int GENERATED ALWAYS AS (id * 2) STORED,
                         loud varchar(9) GENERATED ALWAYS AS (upper(name)) STORED);
         INSERT INTO t (id, name) VALUES (1, 'ann')",
    );
    refuses(
        &site,
        &["--mask=t.name=null"],
        "the generated column \"t.loud\"",
    );
    sync(&site, &["--mask=t.name=null", "--mask=t.loud=null"]);
    assert_eq!(site.store("SELECT * FROM t"), "1||2|");
}

fn keys_that_would_no_longer_join_are_refused(engine: Engine) {
    let [parent, child, value] = match engine {
        Engine::Sqlite => ["integer", "text", "5"],
        Engine::Postgresql => ["char(4)", "varchar(4)", "'a'"],
        _ => ["varchar(4)", "varchar(4)", "'a'"],
    };
    let site = Site::new(
        engine,
        &format!(
            "CREATE TABLE u (id {parent} PRIMARY KEY); INSERT INTO u VALUES (upper({value}));
             CREATE TABLE o (u {child}, FOREIGN KEY (u) REFERENCES u (id));
             INSERT INTO o VALUES ({})",
            engine.pick(["5", "'A'", "'a'"])
        ),
    );
    let masks = ["--mask=u.id=hash", "--mask=o.u=hash"];
    refuses(&site, &masks, "would get different hashes");
    site.db.run("DELETE FROM o");
    sync(&site, &masks);
}

#[test]
fn a_mask_that_no_longer_applies_stops_the_run() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE leads (email); CREATE TABLE users (id INTEGER PRIMARY KEY, email, note);
         INSERT INTO users VALUES (1, 'qzjxkvw', '')",
    );
    let masks = ["--mask=*s.email=hash"];
    sync(&site, &masks);
    site.db.run("INSERT INTO leads VALUES ('new')");
    let alter = |changes: &str| {
        for change in changes.split(';') {
            site.db.run(&format!("ALTER TABLE {change}"));
        }
    };
    let swap = "users RENAME email TO x; users RENAME note TO email; users RENAME x TO note";
    for (change, cause) in [
        ("users RENAME email TO old", "unmasked \"old\""),
        ("users ADD email", "unmasked \"old\""),
        (
            "users DROP email; users RENAME old TO email; users RENAME TO staff",
            "renamed to \"staff\"",
        ),
        (
            &format!("staff RENAME TO users; {swap}"),
            "unmasked \"note\"",
        ),
    ] {
        alter(change);
        refuses(&site, &masks, cause);
    }
    assert_eq!(site.store("SELECT count(*) FROM leads"), "0");
    alter(&format!("{swap}; users ADD age"));
    assert!(sync(&site, &masks).contains("new column \"age\" is copied in the clear"));
    alter("users DROP email");
    sync(&site, &masks);
    assert!(!holds(&site.sandbox.path("s"), "qzjxkvw"));
    let said = sync(&site, &["--table=leads", "--mask=*.*e*=null"]);
    assert!(said.contains("\"users.note\" keeps its clear"), "{said}");
}

#[test]
fn a_masked_sqlite_table_keeps_its_rows_and_collations() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE t (k TEXT PRIMARY KEY, e, name TEXT COLLATE NOCASE CHECK (name != '' COLLATE RTRIM),
                         code COLLATE NOCASE, UNIQUE (code COLLATE BINARY));
         INSERT INTO t VALUES (NULL, 1, 'Ann', 'x'), ('b', 2, 'Bob', 'X');
         CREATE TRIGGER noting AFTER DELETE ON t BEGIN SELECT 1; END",
    );
    sync(&site, &[]);
    let masks = ["--mask=t.e=hash"];
    refuses(&site, &masks, "NULL in the primary key");
    site.db.run("UPDATE t SET k = 'a' WHERE k IS NULL");
    assert!(sync(&site, &masks).contains("collation NOCASE of column \"code\" is not carried"));
    site.assert_compares_equal(&masks);
    assert_eq!(site.store("SELECT k FROM t WHERE name = 'ANN'"), "a");
    assert_eq!(
        site.store("SELECT name FROM sqlite_master WHERE type = 'trigger'"),
        ""
    );
}

#[test]
fn no_virtual_table_brings_masked_values() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE users (id INTEGER PRIMARY KEY, email); INSERT INTO users VALUES (1, 'qzjxkvw');
         CREATE VIRTUAL TABLE f USING fts5(email, content=users, content_rowid=id);
         INSERT INTO f (f) VALUES ('rebuild'); CREATE VIRTUAL TABLE terms USING fts5vocab(f, row);
         CREATE TABLE srch_content AS SELECT * FROM users; PRAGMA writable_schema = ON;
         INSERT INTO sqlite_master VALUES
            ('table', 'srch', 'srch', 0, 'CREATE VIRTUAL TABLE srch USING mymod(email, content=users)')",
    );
    let mask = "--mask=users.email=hash";
    for (options, cause) in [
        (["--table=users", "--table=f"], "\"f\" may hold"),
        (["--table=users", "--table=terms"], "\"terms\" may hold"),
        (["--table=users", "--table=srch"], "\"srch\" may hold"),
        (["--exclude=f", "--exclude=terms"], "\"srch\" may hold"),
        (["--exclude=srch", "--mask=f.e*=null"], "\"f\" cannot have"),
    ] {
        refuses(&site, &[&options[..], &[mask]].concat(), cause);
    }
    for exclude in ["--exclude=srch", "--exclude=src?"] {
        assert!(!sync(&site, &[mask, "--exclude=f", exclude]).contains("no table matches"));
    }
    assert_eq!(site.tables(), "terms,users");
    assert!(!holds(&site.sandbox.path("s"), "qzjxkvw"));
}

#[test]
fn a_mask_that_cannot_hold_is_refused() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, name, at); INSERT INTO t VALUES (1, 'ann', 1);
         CREATE VIRTUAL TABLE words USING fts5(body);
         CREATE TRIGGER feed AFTER INSERT ON t BEGIN INSERT INTO words VALUES (new.name); END",
    );
    for (options, cause) in [
        (
            &["--mask=t.nome=hash"][..],
            "matches no column that is copied\n  did you mean \"t.name\"",
        ),
        (&["--mask=t.name"], "has to be null or hash"),
        (&["--mask=t.id=null"], "a column of the key cannot be null"),
        (
            &["--mask=t.name=null", "--mask=t.name=hash"],
            "both null and hash",
        ),
        (
            &["--mask=t.at=hash", "--cursor=at", "--no-verify"],
            "saves its last value",
        ),
        (
            &["--mask=t.name=null"],
            "the virtual table \"words\" may hold",
        ),
    ] {
        refuses(&site, options, cause);
    }
    let mut keyless = site
        .sandbox
        .command(&["sync", &site.db.url(), "s", "--mask=t.name=hash"]);
    let short = sync_with_key(&site, "hunter2", &["--mask=t.name=hash"]);
    for (output, cause) in [
        (keyless.env_remove(KEY).output().unwrap(), "is not set"),
        (short, "fewer than 16"),
    ] {
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
    assert!(!site.sandbox.path("s").exists());
    sync(
        &site,
        &["--mask=t.*=null", "--mask=t.id=hash", "--exclude=words"],
    );
    // HMAC-SHA-256 of "n+1.", so that copies of different versions can be joined.
    assert_eq!(
        site.store("SELECT * FROM t"),
        "5e42ef713d1f762697ba82f44603f01a||"
    );
}

#[test]
fn saved_checksums_cannot_confirm_a_guess() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a, b); INSERT INTO t VALUES (1, 'x', 'y')",
    );
    let notes = |key| {
        let options = ["--cursor=id", "--mask=t.a=hash", "--mask=t.b=null"];
        assert!(sync_with_key(&site, key, &options).status.success());
        site.store("SELECT note FROM _pagewake_notes")
    };
    let first = notes("the first of two keys");
    site.db.run("UPDATE t SET b = 'z'");
    assert_eq!(notes("the first of two keys"), first);
    assert_ne!(notes("the second of two keys"), first);
}

#[test]
fn an_error_does_not_quote_a_masked_value() {
    let site = Site::new(
        Engine::Postgresql,
        "CREATE TABLE t (id int PRIMARY KEY, pin text); INSERT INTO t VALUES (1, 'qzjxkvw'), (2, 'qzjxkvw')",
    );
    for (source, cause) in [
        (
            "query: 'SELECT id, pin::int FROM t', primary_key: id",
            "withheld",
        ),
        (
            "query: 'SELECT id, pin::regclass::text AS pin FROM t', primary_key: id",
            "withheld",
        ),
        ("table: t, primary_key: pin", "row with pin = "),
    ] {
        site.pipe(
            &format!("type: sql, system: db, {source}, mask: {{ pin: hash }}"),
            "table: t, load: merge",
        );
        let said = String::from_utf8(site.sandbox.run(RUN, b"").stderr).unwrap();
        assert!(said.contains(cause) && !said.contains("qzjxkvw"), "{said}");
        assert!(!holds(&site.sandbox.path("s"), "qzjxkvw"));
        std::fs::remove_dir_all(site.sandbox.path("s")).unwrap();
    }
    let job = format!(
        "store: s\nsystems: {{ db: {{ database_url: '{}', timeout: 1000 }} }}\npipes:
  - name: p
    source: {{ type: sql, system: db, query: 'SELECT t.* FROM t, pg_sleep(60)', primary_key: id, mask: [pin=null] }}",
        site.db.url()
    );
    std::fs::write(site.sandbox.path("job.yaml"), job).unwrap();
    site.fails(1, "raise \"timeout\"");
}

#[test]
fn a_sink_that_keeps_old_rows_says_what_it_cannot_rewrite() {
    let site = Site::new(
        Engine::Sqlite,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT, at INT); INSERT INTO t VALUES (1, 'ann', 1), (2, 'bob', 2), (3, 'cy', 3)",
    );
    let pipe = |mask: &str, sink| {
        site.pipe(
            &format!("type: sql, system: db, table: t, updated_column: at, mask: {mask}"),
            sink,
        )
    };
    pipe("[]", "");
    site.run();
    site.db.run("DELETE FROM t WHERE id = 2");
    pipe("{ t.name: null }", "");
    assert!(
        site.warnings()
            .contains("so do the rows that the source has deleted")
    );
    assert_eq!(site.store("SELECT id, name FROM t"), "1|\n2|bob\n3|");
    pipe("[name=null, id=hash]", "");
    site.fails(2, "every row would come twice");
    site.run_full();
    assert_eq!(
        site.store("SELECT count(*), count(name), min(length(id)) FROM t"),
        "2|0|32"
    );

    pipe("{ name: hash }", "table: log, load: append");
    site.run();
    assert_eq!(site.store("SELECT length(name) FROM log"), "32\n32");
    pipe("{ name: null }", "table: log, load: append");
    site.fails(2, "appended rows cannot be rewritten");
}

#[test]
fn inherited_rows_are_masked_in_every_table_that_shows_them() {
    let sql = "CREATE TABLE people (name text); CREATE TABLE staff () INHERITS (people)";
    let site = Site::new(Engine::Postgresql, sql);
    refuses(
        &site,
        &["--mask=staff.name=null"],
        "mask \"people.name\" too",
    );
    refuses(
        &site,
        &["--mask=people.name=null"],
        "mask \"staff.name\" too",
    );
    sync(&site, &["--mask=*.*.name=null"]);
}

#[test]
fn a_sqlite_source_keeps_its_temporary_tables_in_memory() {
    let site = Site::new(Engine::Sqlite, "CREATE TABLE t (n)");
    let query = "SELECT temp_store, 1 AS pin FROM pragma_temp_store";
    site.pipe(
        &format!(
            "type: sql, system: db, query: '{query}', primary_key: temp_store, mask: [pin=null]"
        ),
        "",
    );
    site.run();
    assert_eq!(site.store("SELECT * FROM p"), "2|");
}
