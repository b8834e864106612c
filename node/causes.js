"use strict";
// Adds the cause to an error that SQLite reports only in general terms.

/** @typedef {(code: number) => string | null} FindCause */
/** @typedef {() => unknown} Confirm Runs `PRAGMA pagewake_confirm` on one database. */
/** @typedef {(...parameters: any[]) => any} Method */

/** The result codes with which a store fails, by the start of better-sqlite3's names for them. */
const CODES = Object.entries({
  SQLITE_READONLY: 8,
  SQLITE_IOERR: 10,
  SQLITE_FULL: 13,
  SQLITE_CANTOPEN: 14,
  SQLITE_CONSTRAINT_COMMITHOOK: 531,
});
const [ERROR, BUSY, IOERR] = [1, 5, 10];
/** The methods of databases, statements and iterators that reach the store. */
const METHODS = ["prepare", "exec", "pragma", "serialize", "transaction", "run", "get", "all", "iterate", "next", "return"];
/** The forms of one of better-sqlite3's transaction functions. */
const BEGINNINGS = ["default", "deferred", "immediate", "exclusive"];

/**
 * @param {any} error
 * @param {FindCause} findCause
 */
function explain(error, findCause) {
  const code = error?.errcode ?? CODES.find(([name]) => String(error?.code).startsWith(name))?.[1];
  const cause = typeof code === "number" && findCause(code);
  if (cause) {
    const message = `${error.message}: ${cause}`;
    // An uncaught error is printed as its stack, which has the message as it first was.
    error.stack = error.stack?.replace(error.message, () => message);
    error.message = message;
  }
}

/**
 * With group commit, `error` may stem from a commit that is lost. That throws an I/O error.
 * @param {any} error
 * @param {Confirm} [confirm]
 */
function checkGrounds(error, confirm) {
  // Neither says anything about the data, and an I/O error may say that an outcome is unknown.
  if ([BUSY, IOERR].includes(error?.errcode & 0xff) || /^SQLITE_(BUSY|IOERR)/.test(String(error?.code))) {
    return;
  }
  try {
    confirm?.();
  } catch (/** @type {any} */ failure) {
    // With any other code, the database could not be asked.
    if (failure.errcode === ERROR || failure.code === "SQLITE_ERROR") {
      const codes = failure.errcode ? { errcode: IOERR, errstr: "disk I/O error" } : { code: "SQLITE_IOERR" };
      throw Object.assign(failure, codes, { message: `disk I/O error: ${failure.message}`, cause: error });
    }
  }
}

/**
 * For each database, statement and iterator.
 * @type {WeakMap<object, Confirm | undefined>}
 */
const confirmers = new WeakMap();

/**
 * @template {Method} Call
 * @param {Call} call
 * @param {FindCause} findCause
 * @param {Confirm} [confirm] By default, that of the object on which it is called.
 * @returns {Call}
 */
function explained(call, findCause, confirm) {
  /** @type {(this: object, ...parameters: unknown[]) => unknown} */
  const wrapper = function (...parameters) {
    try {
      return call.apply(this, parameters);
    } catch (error) {
      explain(error, findCause);
      checkGrounds(error, confirm ?? confirmers.get(this));
      throw error;
    }
  };
  return /** @type {Call} */ (wrapper);
}

/** @type {WeakMap<object, object>} */
const prototypes = new WeakMap();

/**
 * Gives this one object a prototype whose methods explain their errors. The driver's classes, and
 * so its other databases, stay as they are.
 * @template {object} Target
 * @param {Target} target A database, a statement or an iterator.
 * @param {FindCause} findCause
 * @param {Confirm} [confirm]
 * @returns {Target}
 */
function explainErrors(target, findCause, confirm) {
  confirmers.set(target, confirm);
  const base = Object.getPrototypeOf(target);
  if (!prototypes.has(base)) {
    const derived = Object.create(base);
    for (const name of METHODS.filter((name) => typeof base[name] === "function")) {
      const value = explainedMethod(name, base[name], findCause);
      Object.defineProperty(derived, name, { value, writable: true, configurable: true });
    }
    prototypes.set(base, derived);
  }
  // better-sqlite3 freezes its iterators.
  if (!Object.isExtensible(target)) {
    return explainedIterator(/** @type {any} */ (target), findCause, confirm);
  }
  return Object.setPrototypeOf(target, prototypes.get(base) ?? base);
}

/**
 * @param {string} name
 * @param {Method} method
 * @param {FindCause} findCause
 * @returns {Method}
 */
function explainedMethod(name, method, findCause) {
  const call = explained(completing(name, method), findCause);
  const follow = { prepare: explainErrors, iterate: explainErrors, transaction: explainedTransaction }[name];
  /** @type {(this: object, ...parameters: unknown[]) => unknown} */
  const callAndFollow = function (...parameters) {
    return follow?.(call.apply(this, parameters), findCause, confirmers.get(this));
  };
  return follow ? callAndFollow : call;
}

/**
 * A statement with RETURNING commits after its last row. Both drivers drop that commit's error if
 * they stop before.
 * @param {string} name
 * @param {Method} method
 * @returns {Method}
 */
function completing(name, method) {
  if (name !== "get" && name !== "iterate") {
    return method;
  }
  /** @type {(this: any, ...parameters: unknown[]) => unknown} */
  const complete = function (...parameters) {
    if (this.readonly || !/\breturning\b/i.test(this.source ?? this.sourceSQL)) {
      return method.apply(this, parameters);
    }
    const rows = this.all(...parameters);
    return name === "get" ? rows[0] : rows.values();
  };
  return complete;
}

/**
 * @param {any} iterator
 * @param {FindCause} findCause
 * @param {Confirm} [confirm]
 */
function explainedIterator(iterator, findCause, confirm) {
  const step = (/** @type {string} */ name) => ({ value: explained(iterator[name].bind(iterator), findCause, confirm) });
  /** @type {any} */
  const wrapper = Object.create(iterator, {
    next: step("next"),
    return: step("return"),
    [Symbol.iterator]: { value: () => wrapper },
  });
  return wrapper;
}

/**
 * Its BEGIN and COMMIT do not go through the database's `prepare`.
 * @param {any} transaction
 * @param {FindCause} findCause
 * @param {Confirm} [confirm]
 */
function explainedTransaction(transaction, findCause, confirm) {
  const forms = Object.fromEntries(BEGINNINGS.map((name) => [name, explained(transaction[name], findCause, confirm)]));
  for (const form of Object.values(forms)) {
    Object.assign(form, forms, { database: transaction.database });
  }
  return forms.default;
}

module.exports = { explainErrors, explained };
