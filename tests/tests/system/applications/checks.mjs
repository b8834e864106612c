// The installed package's interface, and its errors. driver.mjs exports the driver to use.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import { connect, load, uri } from "pagewake";
import { Database } from "./driver.mjs";

const OWNER_ENDED = /disk I\/O error: the process that owned the store ended/;
const isBetterSqlite3 = "transaction" in Database.prototype;

function killOwner(store) {
  process.kill(Number(fs.readFileSync(`${store}/lock`, "utf8").split(/\s+/)[1]), "SIGKILL");
}

assert.match(fs.readFileSync("../node_modules/pagewake/index.d.ts", "utf8"), /function connect</);

const odd = "a b?c#d%41&é";
const named = connect(Database, odd, { database: "x?.db", standby: false });
assert.ok(named instanceof Database);
named.exec("CREATE TABLE t AS SELECT 7 AS n UNION SELECT 8");
assert.ok(fs.existsSync(`${odd}/pagewake.json`));
assert.equal(named.prepare("PRAGMA busy_timeout").get().timeout, 5000);
assert.deepEqual(Array.from(named.prepare("SELECT n FROM t").iterate(), (row) => row.n), [7, 8]);
for (const row of named.prepare("SELECT n FROM t").iterate()) {
  assert.equal(row.n, 7);
  break;
}
named.exec("DELETE FROM t WHERE n = 8");
assert.equal(typeof named.prepare("SELECT pagewake_position() AS position").get().position, "number");
load(Database);
assert.equal(new Database(uri(odd, { database: "x?.db" })).prepare("SELECT n FROM t").get().n, 7);

assert.throws(() => connect("s"), /first argument/);
assert.throws(() => connect(Database, ""), /empty/);
assert.throws(() => connect(Database, "nats://127.0.0.1:1/s"), /not a URL/);
assert.throws(() => connect(Database, "s\0t"), /null/);
assert.throws(() => connect(Database, "s", { log: undefined }), /log has no value/);
assert.throws(() => connect(Database, "s", { database: "../main.db" }), /file name/);
assert.throws(() => connect(Database, "s", { lgo: "x" }), /unknown URI parameter "lgo"/);
assert.ok(!fs.existsSync("s"));

const db = connect(Database, "s");
db.exec("CREATE TABLE t (n)");
const [insert, select] = [db.prepare("INSERT INTO t VALUES (1)"), db.prepare("SELECT * FROM t")];
db.exec("BEGIN; INSERT INTO t VALUES (1)");
killOwner("s");
assert.throws(() => db.exec("COMMIT"), OWNER_ENDED);

db.function("kill_owner", () => killOwner("s") ?? 1);
const returning = db.prepare("INSERT INTO t VALUES (1), (2) RETURNING iif(n = 2, kill_owner(), 0)");
for (const call of [() => returning.run(), () => returning.get(), () => returning.iterate().next()]) {
  assert.throws(call, OWNER_ENDED);
}
const returned = db.prepare("INSERT INTO t VALUES (?), (8) RETURNING n");
assert.equal(returned.get(7).n, 7);
assert.deepEqual(Array.from(returned.iterate(6), (row) => row.n), [6, 8]);

// With group commit, an error counts only if what the transaction has read is in the log.
assert.deepEqual(Object.values(db.prepare("PRAGMA pagewake_group_commit").get()), ["0"]);
db.exec("PRAGMA pagewake_group_commit = ON");
const overflow = db.prepare("SELECT abs(-9223372036854775808) FROM t");
db.exec("INSERT INTO t VALUES (1); BEGIN IMMEDIATE");
killOwner("s");
db.exec("PRAGMA pagewake_role");
for (const call of [() => overflow.get(), () => [...overflow.iterate()], () => db.exec("nonsense")]) {
  assert.throws(call, OWNER_ENDED);
}
db.exec("ROLLBACK");
assert.throws(() => db.exec("SELECT abs(-9223372036854775808) FROM t"), /integer overflow$/);

if (isBetterSqlite3) {
  assert.equal(db.transaction((n) => n + insert.run().changes).immediate(2), 3);
  const doomed = db.transaction(() => [insert.run(), killOwner("s")]);
  assert.throws(doomed.immediate, OWNER_ENDED);

  const late = `const Database = require("better-sqlite3"); new Database(); require("pagewake").load(Database)`;
  const env = { ...process.env, SQLITE_USE_URI: undefined };
  assert.match(spawnSync(process.execPath, ["-e", late], { env }).stderr.toString(), /does not take URIs/);
}

select.all();
fs.rmSync("s", { recursive: true });
connect(Database, "s").close();
for (const call of [() => insert.run(), () => select.get(), () => select.all(), () => [...select.iterate()]]) {
  assert.throws(call, (error) => error.stack.includes("now holds another store"));
}
