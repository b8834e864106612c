"use strict";
// Adds the cause to an error that SQLite reports only in general terms.

/** @typedef {(code: number) => string | null} FindCause */
/** @typedef {InstanceType<typeof import("./confirming.js").Confirmer>} Confirmer */
/** @typedef {(...parameters: any[]) => any} Method */

/** The result codes with which a store fails, by the start of better-sqlite3's names for them. */
const CODES = Object.entries({
  SQLITE_READONLY: 8,
  SQLITE_IOERR: 10,
  SQLITE_FULL: 13,
  SQLITE_CANTOPEN: 14,
  SQLITE_CONSTRAINT_COMMITHOOK: 531,
});
/** The methods of databases, statements and iterators that reach the store. */
const METHODS = ["prepare", "exec", "pragma", "serialize", "transaction", "run", "get", "all", "iterate", "next", "return", "close"];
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
 * For each database, statement and iterator.
 * @type {WeakMap<object, Confirmer | undefined>}
 */
const confirmers = new WeakMap();

/**
 * @template {Method} Call
 * @param {Call} call
 * @param {FindCause} findCause
 * @param {Confirmer} [confirmer] By default, that of the object on which it is called.
 * @returns {Call}
 */
function explained(call, findCause, confirmer) {
  /** @type {(this: object, ...parameters: unknown[]) => unknown} */
  const wrapper = function (...parameters) {
    const explaining = () => {
      try {
        return call.apply(this, parameters);
      } catch (error) {
        explain(error, findCause);
        throw error;
      }
    };
    const own = confirmer ?? confirmers.get(this);
    return own ? own.around(explaining) : explaining();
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
 * @param {Confirmer} [confirmer]
 * @returns {Target}
 */
function explainErrors(target, findCause, confirmer) {
  confirmers.set(target, confirmer);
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
    return explainedIterator(/** @type {any} */ (target), findCause, confirmer);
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
  const call = explained(method, findCause);
  if (name === "close") {
    return /** @this {object} */ function () {
      try {
        confirmers.get(this)?.rollBack();
      } finally {
        call.call(this);
      }
      return this;
    };
  }
  const follow = { prepare: explainErrors, iterate: explainErrors, transaction: explainedTransaction }[name];
  /** @type {(this: object, ...parameters: unknown[]) => unknown} */
  const callAndFollow = function (...parameters) {
    return follow?.(call.apply(this, parameters), findCause, confirmers.get(this));
  };
  return follow ? callAndFollow : call;
}

/**
 * @param {any} iterator
 * @param {FindCause} findCause
 * @param {Confirmer} [confirmer]
 */
function explainedIterator(iterator, findCause, confirmer) {
  const step = (/** @type {string} */ name) => ({ value: explained(iterator[name].bind(iterator), findCause, confirmer) });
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
 * @param {Confirmer} [confirmer]
 */
function explainedTransaction(transaction, findCause, confirmer) {
  const forms = Object.fromEntries(BEGINNINGS.map((name) => [name, explained(transaction[name], findCause, confirmer)]));
  for (const form of Object.values(forms)) {
    Object.assign(form, forms, { database: transaction.database });
  }
  return forms.default;
}

module.exports = { explainErrors, explained };
