//! A transaction over two databases, cut after every record, and recovered beside another store.

use pagewake::{Position, internals};

use super::{finish, shell};
use crate::command::{Sandbox, converse};

/// The second database's pages are enough to be sealed before the commit.
const WORK: &str = "ATTACH 'other.db' AS o; PRAGMA o.cache_size = 5000;
    CREATE TABLE a AS SELECT 0 AS n;
    CREATE TABLE o.b AS WITH RECURSIVE i(i) AS (SELECT 1 UNION SELECT i + 1 FROM i LIMIT 1200)
        SELECT 0 AS n, zeroblob(3900) AS filler FROM i;
    BEGIN; UPDATE a SET n = 7; UPDATE b SET n = 7; COMMIT";
const CHECK: &str = "ATTACH 'other.db' AS o;
    SELECT (SELECT n FROM a), min(n), max(n), count(*) FROM b; PRAGMA integrity_check";
const BEFORE: &str = "0|0|0|1200\nok\n";
const AFTER: &str = "7|7|7|1200\nok\n";

fn by_extension(sandbox: &Sandbox, store: &str, sql: &str) -> String {
    // The decoy's journal is the last that this thread reads before it turns to the store.
    let mut session = shell(sandbox, ".open file:decoy/main.db?vfs=pagewake");
    let script = format!(
        "PRAGMA cache_size = 2; BEGIN; CREATE TABLE x AS SELECT zeroblob(90000); ROLLBACK;\n\
         .connection 1\n.open file:{store}/main.db?vfs=pagewake&log=file://{store}-log\n{sql}"
    );
    let printed = converse(&mut session, &script);
    finish(session);
    printed
}

fn by_command(sandbox: &Sandbox, store: &str, sql: &str) -> String {
    sandbox.ok(&["sql", store, "--log", &format!("file://{store}-log"), sql])
}

#[test]
fn it_is_atomic_whoever_recovers_the_store() {
    type Host = fn(&Sandbox, &str, &str) -> String;
    let hosts: [(Host, Host, &str); 3] = [
        (by_extension, by_extension, "other.db-journal"),
        (by_extension, by_command, "other.db-journal"),
        (by_command, by_extension, "main.db-mj"),
    ];
    for (write, recover, journal) in hosts {
        let sandbox = Sandbox::new();
        write(&sandbox, "s", WORK);
        let listing = sandbox.ok(&["log", "s", "--json"]);
        let records: Vec<_> = listing.lines().collect();
        let last = |action| {
            let words = format!("{action} {journal}");
            let found = records.iter().rposition(|line| line.contains(&words));
            found.unwrap_or_else(|| panic!("no record has {words}: {listing}"))
        };
        let (created, deleted) = (last("create"), last("delete"));
        for last in created..=deleted {
            let store = format!("cut-{last}");
            let (log, position) = (
                sandbox.path(&format!("{store}-log")),
                Position::new(last as u64 + 1),
            );
            internals::cut_log(&sandbox.path("s-log"), &log, position).unwrap();
            let expected = if last == deleted { AFTER } else { BEFORE };
            assert_eq!(
                recover(&sandbox, &store, CHECK),
                expected,
                "{store}: {listing}"
            );
        }
    }
}
