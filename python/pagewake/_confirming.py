"""With group commit, a write transaction may read a commit that the log does not get.

SQLite reports that only in a commit. So an error and a rollback are confirmed here.
"""

import functools
import sqlite3
from collections.abc import Callable
from typing import Any


class Confirming(sqlite3.Connection):
    # The open transaction has had an I/O error, so its rollback need not raise another.
    _has_failed = False

    def _confirm(self) -> None:
        try:
            sqlite3.Cursor(self).execute("PRAGMA pagewake_confirm").close()
        except sqlite3.Error as failure:
            # With any other code, the connection could not be asked.
            if getattr(failure, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR:
                failure.args = (f"disk I/O error: {failure}",)
                failure.sqlite_errorcode = sqlite3.SQLITE_IOERR
                failure.sqlite_errorname = "SQLITE_IOERR"
                self._has_failed = True
                raise


def _connection(source: object) -> Confirming | None:
    db = source.connection if isinstance(source, sqlite3.Cursor) else source
    return db if isinstance(db, Confirming) else None


def confirm_error(source: object, error: sqlite3.Error) -> None:
    """Raises an I/O error if `error` may stem from a commit that is lost."""
    code, db = getattr(error, "sqlite_errorcode", None), _connection(source)
    if code is None or db is None or code & 0xFF == sqlite3.SQLITE_BUSY:
        return
    # This one may say that an outcome is unknown, so it stays.
    if code & 0xFF == sqlite3.SQLITE_IOERR:
        db._has_failed = True
    else:
        db._confirm()


def confirming_end(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `method` raise an I/O error if it ends a transaction that read a commit that is lost."""
    # With `autocommit=False`, these begin the next transaction too.
    always_ends = method.__name__ in ("commit", "rollback", "__exit__")

    @functools.wraps(method)
    def call(source: object, *arguments: Any, **keywords: Any) -> Any:
        db = _connection(source)
        if db is None:
            return method(source, *arguments, **keywords)
        was_open = db.in_transaction
        db._has_failed &= was_open
        result = method(source, *arguments, **keywords)
        if was_open and (always_ends or not db.in_transaction):
            has_failed = db._has_failed
            try:
                db._confirm()
            except sqlite3.Error:
                if not has_failed:
                    raise
            finally:
                db._has_failed = False
        return result

    return call
