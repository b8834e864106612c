"""Adds the cause to an error that SQLite reports only in general terms."""

import functools
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def explain(error: sqlite3.Error) -> None:
    """Changes the error's arguments, which are all that Django copies into its own error."""
    code = getattr(error, "sqlite_errorcode", None)
    # Programs expect these two often, and their messages are complete.
    if code in (None, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CONSTRAINT_UNIQUE):
        return
    # The connection that failed may be unusable. The cause is kept for the thread.
    with suppress(sqlite3.Error), closing(sqlite3.connect(":memory:")) as asker:
        (cause,) = asker.execute("SELECT pagewake_last_error(?)", (code,)).fetchone()
        if cause is not None:
            error.args = (f"{error}: {cause}",)


def confirm(source: object, error: sqlite3.Error) -> None:
    """With group commit, `error` may stem from a commit that is lost. That raises an I/O error."""
    code = getattr(error, "sqlite_errorcode", None)
    db = source.connection if isinstance(source, sqlite3.Cursor) else source
    # Neither says anything about the data, and an I/O error may say that an outcome is unknown.
    if code is None or code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR):
        return
    if not isinstance(db, sqlite3.Connection):
        return
    try:
        sqlite3.Cursor(db).execute("PRAGMA pagewake_confirm").close()
    except sqlite3.Error as failure:
        # With any other code, the connection could not be asked.
        if getattr(failure, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR:
            failure.args = (f"disk I/O error: {failure}",)
            failure.sqlite_errorcode = sqlite3.SQLITE_IOERR
            failure.sqlite_errorname = "SQLITE_IOERR"
            raise failure from error


def explaining(*methods: str) -> Callable[[Class], Class]:
    """Makes these methods of a class explain their errors."""

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return method(*arguments, **keywords)
            except sqlite3.Error as error:
                explain(error)
                # Python crashes if a connection that failed to open is used.
                if method.__name__ != "__init__":
                    confirm(arguments[0], error)
                raise

        return call

    def decorate(cls: Class) -> Class:
        for name in methods:
            if hasattr(cls, name):
                setattr(cls, name, wrap(getattr(cls, name)))
        return cls

    return decorate
