"use strict";
// With group commit, a write transaction may read a commit that the log does not get. SQLite reports
// that only in a commit. So an error and a rollback are confirmed here.

const [ERROR, BUSY, IOERR] = [1, 5, 10];

/**
 * @param {any} error
 * @param {number} code
 * @param {string} name better-sqlite3's name for the code.
 */
function hasCode(error, code, name) {
  return (error?.errcode & 0xff) === code || String(error?.code).startsWith(name);
}

class Confirmer {
  #database;
  #prepare;
  /** The open transaction has had an I/O error, so its rollback need not throw another. */
  #hasFailed = false;

  /** @param {any} database */
  constructor(database) {
    this.#database = database;
    this.#prepare = database.prepare.bind(database);
    // Before Node.js 22.16, node:sqlite does not say when a transaction ends.
    if (this.#isInTransaction() !== undefined) {
      this.#prepare("PRAGMA pagewake_group_commit = ON");
    }
  }

  /** @returns {boolean | undefined} */
  #isInTransaction() {
    const database = this.#database;
    return database.inTransaction ?? (database.isOpen && database.isTransaction);
  }

  /**
   * Throws an I/O error if `call` fails, or ends a transaction, after reading a commit that is lost.
   * @template Result
   * @param {() => Result} call
   * @returns {Result}
   */
  around(call) {
    const wasOpen = Boolean(this.#isInTransaction());
    this.#hasFailed &&= wasOpen;
    let result;
    try {
      result = call();
    } catch (error) {
      // Neither says anything about the data, and an I/O error may say that an outcome is unknown.
      const stays = hasCode(error, BUSY, "SQLITE_BUSY") || hasCode(error, IOERR, "SQLITE_IOERR");
      const thrown = (!stays && this.#doubt(error)) || error;
      this.#hasFailed ||= hasCode(thrown, IOERR, "SQLITE_IOERR");
      throw thrown;
    }
    if (wasOpen && !this.#isInTransaction()) {
      const doubt = this.#doubt();
      if (doubt && !this.#hasFailed) {
        throw doubt;
      }
    }
    return result;
  }

  /** Closing would roll back too, but could not be confirmed. */
  rollBack() {
    if (this.#isInTransaction()) {
      this.#database.exec("ROLLBACK");
    }
  }

  /**
   * @param {unknown} [cause]
   * @returns {Error | undefined} Nothing once the log holds all that the transaction has read.
   */
  #doubt(cause) {
    try {
      // SQLite runs this PRAGMA as it prepares it, which better-sqlite3 allows even during an iteration.
      this.#prepare("PRAGMA pagewake_confirm");
    } catch (/** @type {any} */ failure) {
      // With any other code, the database could not be asked.
      if (failure.errcode === ERROR || failure.code === "SQLITE_ERROR") {
        const codes = failure.errcode ? { errcode: IOERR, errstr: "disk I/O error" } : { code: "SQLITE_IOERR" };
        return Object.assign(failure, codes, { message: `disk I/O error: ${failure.message}`, cause });
      }
    }
  }
}

module.exports = { Confirmer };
