"use strict";

const path = require("node:path");
const { explainErrors, explained } = require("./causes.js");

const LIBRARY = path.join(__dirname, "native", "libpagewake.so");
const BUSY_TIMEOUT_MS = 5000;

// better-sqlite3 reads this once, when its first database is opened. Without it a URI is a file name.
process.env.SQLITE_USE_URI ??= "1";

/**
 * The extension's URI parameters. A length of time is text, such as "2s".
 * @typedef {object} Settings
 * @property {string} [database] The database's file name within the store. The default is main.db.
 * @property {string} [log]
 * @property {string} [snapshots]
 * @property {string} [key_file]
 * @property {"ro" | "rw" | "rwc"} [mode]
 * @property {number | bigint | string} [at]
 * @property {boolean} [standby]
 * @property {boolean} [takeover]
 * @property {number | string} [cache_bytes]
 * @property {string} [linger]
 * @property {string} [lease]
 * @property {string} [retain]
 * @property {string} [commit_timeout]
 */

/**
 * What Pagewake needs of a database of better-sqlite3 or node:sqlite.
 * @typedef {object} Database
 * @property {(path: string) => unknown} loadExtension
 * @property {(sql: string) => any} prepare
 * @property {() => unknown} close
 */

/** @typedef {new (path: string, options?: any) => Database} Driver */

/** @type {WeakMap<Driver, import("./causes.js").FindCause>} */
const loaded = new WeakMap();

/**
 * Registers the VFS `pagewake` with the driver's SQLite. Later calls do nothing.
 * @param {Driver} Driver The class `Database` of better-sqlite3, or `DatabaseSync` of node:sqlite.
 * @returns {void}
 */
function load(Driver) {
  causeFinder(Driver);
}

/** @param {Driver} Driver */
function causeFinder(Driver) {
  let findCause = loaded.get(Driver);
  if (!findCause) {
    if (typeof Driver?.prototype?.loadExtension !== "function") {
      throw new TypeError("the first argument must be better-sqlite3's Database or node:sqlite's DatabaseSync");
    }
    checkUris(Driver);
    const loader = new Driver(":memory:", { allowExtension: true });
    loader.loadExtension(LIBRARY);
    findCause = (code) => loader.prepare("SELECT pagewake_last_error(?) AS cause").get(code).cause;
    loaded.set(Driver, findCause);
  }
  return findCause;
}

/** @param {Driver} Driver */
function checkUris(Driver) {
  try {
    // As a file name, this is in a directory that does not exist.
    new Driver("file:///pagewake/probe?mode=memory").close();
  } catch (cause) {
    throw new Error(
      "this SQLite does not take URIs. Import pagewake in the main thread before better-sqlite3 opens " +
        "any database, or set SQLITE_USE_URI=1. If that does not help, upgrade better-sqlite3 or Node.js",
      { cause },
    );
  }
}

/**
 * The URI of a database in the directory `store`, for a library that makes its own connections.
 * @param {string} store
 * @param {Settings} [settings]
 * @returns {string}
 */
function uri(store, { database = "main.db", ...settings } = {}) {
  if (typeof store !== "string" || store === "") {
    throw new TypeError("the store's directory must be a string that is not empty");
  }
  if (store.includes("://")) {
    throw new TypeError("the store is a directory, not a URL: give a log's URL as log");
  }
  if (database === "" || database.includes("/")) {
    throw new TypeError("database must be a file name, such as main.db");
  }
  const directory = path.isAbsolute(store) ? store : `${process.cwd()}/${store}`;
  const file = [...directory.split("/"), database].map(escape).join("/");
  const parameters = Object.entries(settings).map(([name, value]) => {
    // Skipping a `log` from an unset variable would quietly keep the log on this machine's disk.
    if ((value ?? "") === "") {
      throw new TypeError(`${name} has no value: give one, or leave it out`);
    }
    return `&${escape(name)}=${escape(String(value))}`;
  });
  return `file://${file}?vfs=pagewake${parameters.join("")}`;
}

/** @param {string} text */
function escape(text) {
  // SQLite would drop whatever follows it.
  if (text.includes("\0")) {
    throw new TypeError("a store's name or setting contains a null character");
  }
  return encodeURIComponent(text);
}

/**
 * Opens a database in the directory `store`, and creates both if need be.
 * @template {Database} Opened
 * @template Options
 * @param {new (path: string, options?: Options) => Opened} Driver As for `load`.
 * @param {string} store
 * @param {Settings} [settings]
 * @param {NoInfer<Options>} [options] The driver's own options.
 * @returns {Opened} The driver's own database, whose errors say why the store failed.
 */
function connect(Driver, store, settings, options) {
  const findCause = causeFinder(Driver);
  // node:sqlite would not wait for another process's write at all.
  const withTimeout = /** @type {Options} */ ({ timeout: BUSY_TIMEOUT_MS, ...options });
  const open = explained(() => new Driver(uri(store, settings), withTimeout), findCause);
  const database = open();
  const prepare = database.prepare.bind(database);
  // SQLite runs this PRAGMA as it prepares it, which better-sqlite3 allows even during an iteration.
  return explainErrors(database, findCause, () => prepare("PRAGMA pagewake_confirm"));
}

module.exports = { connect, load, uri };
