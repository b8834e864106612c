"""Connections and cursors whose errors carry their cause."""

import functools
import sqlite3
from typing import TYPE_CHECKING, Any, Literal, Unpack

from pagewake._causes import explaining
from pagewake._extension import load
from pagewake._uri import Settings, StrPath, uri


@functools.cache
def _explaining_cursor(base: type) -> type:
    steps = ["fetchone", "fetchmany", "fetchall", "__next__", "close"]
    decorate = explaining("execute", "executemany", "executescript", *steps)
    return decorate(type(base.__name__, (base,), {}))


@explaining(
    "__init__", "__exit__", "commit", "rollback", "backup", "blobopen", "serialize"
)
class Connection(sqlite3.Connection):
    """A `sqlite3.Connection` whose errors say why the store failed. It calls `load` itself."""

    # The signatures are the inherited ones.
    if not TYPE_CHECKING:

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            load()
            super().__init__(*arguments, **keywords)

        def cursor(self, factory: Any = sqlite3.Cursor) -> sqlite3.Cursor:
            is_class = isinstance(factory, type)
            return super().cursor(_explaining_cursor(factory) if is_class else factory)

        # The inherited shortcuts do not call `cursor`.
        def execute(self, *arguments: Any) -> sqlite3.Cursor:
            return self.cursor().execute(*arguments)

        def executemany(self, *arguments: Any) -> sqlite3.Cursor:
            return self.cursor().executemany(*arguments)

        def executescript(self, *arguments: Any) -> sqlite3.Cursor:
            return self.cursor().executescript(*arguments)


class Options(Settings, total=False):
    """The store's settings, and the arguments of `sqlite3.connect`."""

    timeout: float
    detect_types: int
    isolation_level: Literal["DEFERRED", "IMMEDIATE", "EXCLUSIVE"] | None
    check_same_thread: bool
    cached_statements: int
    autocommit: bool


def connect(
    store: StrPath, /, database: str = "main.db", **options: Unpack[Options]
) -> Connection:
    """Opens `database` in the directory `store`, and creates both if need be."""
    settings: dict[str, Any] = dict(options)
    for_sqlite = Options.__optional_keys__ - Settings.__optional_keys__
    arguments = {name: settings.pop(name) for name in for_sqlite & settings.keys()}
    return Connection(uri(store, database, **settings), uri=True, **arguments)
