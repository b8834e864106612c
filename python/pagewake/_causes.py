"""Adds the cause to an error that SQLite reports only in general terms."""

import functools
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar

from pagewake._confirming import confirm_error, confirming_end

_MAY_END_A_TRANSACTION = ("execute", "executescript", "commit", "rollback", "__exit__")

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
                    confirm_error(arguments[0], error)
                raise

        may_end = method.__name__ in _MAY_END_A_TRANSACTION
        return confirming_end(call) if may_end else call

    def decorate(cls: Class) -> Class:
        for name in methods:
            if hasattr(cls, name):
                setattr(cls, name, wrap(getattr(cls, name)))
        return cls

    return decorate
