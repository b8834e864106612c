// Never run: tsc checks that the package's types fit both drivers.
import { DatabaseSync } from "node:sqlite";
import Database from "better-sqlite3";
import { connect } from "./index.js";

connect(Database, "shop", { log: "file://log" }, { fileMustExist: true }).pragma("user_version");
connect(DatabaseSync, "shop", { standby: true }, { enableForeignKeyConstraints: false }).createSession();

// @ts-expect-error: a misspelled setting.
connect(Database, "shop", { logs: "file://log" });
// @ts-expect-error: an option of the other driver.
connect(DatabaseSync, "shop", {}, { fileMustExist: true });
// @ts-expect-error: a method of the other driver.
connect(DatabaseSync, "shop").pragma("user_version");
