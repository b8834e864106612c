//! The npm package, with each of its two drivers.

use std::sync::LazyLock;

use pagewake_tests::network::cache;

use super::project::{Project, example, pack};
use super::traffic::lose_a_node_amid_writes;

static PACKAGE: LazyLock<String> = LazyLock::new(|| pack("npm"));

const BETTER_SQLITE3: &str = r#"import Database from "better-sqlite3";"#;

/// As a migration of Django's does, it copies the whole table.
const MIGRATION: &str = r#"
import { db } from "./database.mjs";
db.exec(`BEGIN IMMEDIATE;
    CREATE TABLE copy (item TEXT UNIQUE, note DEFAULT 'none');
    INSERT INTO copy (item) SELECT item FROM orders;
    DROP TABLE orders;
    ALTER TABLE copy RENAME TO orders;
    COMMIT`);
"#;

/// `node` names the directory in the cache that has the Node.js for this `import` of a driver.
fn serve_with(node: &str, import: &str) {
    let mut project = Project::new(&cache().join(node).join("bin"));
    let mut install = project.shell(
        r#"cd .. && npm install --prefix . --offline --no-audit --cache npm-cache "$PACKAGE"
        ln -s "$CACHE"/better-sqlite3/node_modules/better-sqlite3 node_modules"#,
    );
    let output = install
        .env("CACHE", cache())
        .env("PACKAGE", &*PACKAGE)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");

    let database = example("node", "// database.mjs");
    assert!(database.contains(BETTER_SQLITE3));
    project.write("database.mjs", &database.replace(BETTER_SQLITE3, import));
    project.copy_example("node", "server.mjs");
    project.write("migrate.mjs", MIGRATION);
    lose_a_node_amid_writes(&mut project, &example("node", "node "), "node migrate.mjs");

    let notes = "../node_modules/.bin/pagewake sql store 'SELECT DISTINCT note FROM orders'";
    assert_eq!(project.run(notes), "none\n");
    project.write("driver.mjs", &format!("{import}\nexport {{ Database }};"));
    project.run(r#"cp "$TESTS"/checks.mjs . && node checks.mjs"#);
}

#[test]
fn a_cluster_on_better_sqlite3_keeps_every_write_that_got_a_200() {
    serve_with("better-sqlite3", BETTER_SQLITE3);
}

#[test]
fn a_cluster_on_node_sqlite_keeps_every_write_that_got_a_200() {
    serve_with("nodejs-22.22.3", &example("node", "import { DatabaseSync"));
}
