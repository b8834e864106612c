"""Loads the extension into the SQLite that Python uses."""

import _sqlite3
import functools
import os
import sqlite3
from contextlib import closing
from pathlib import Path

NATIVE = Path(__file__).resolve().with_name("native")
LIBRARY = NATIVE / "libpagewake.so"


@functools.cache
def load() -> None:
    """Registers the VFS `pagewake` for the whole process. Later calls do nothing."""
    if not hasattr(sqlite3.Connection, "enable_load_extension"):
        _load_through_c()
        return
    with closing(sqlite3.connect(":memory:")) as loader:
        loader.enable_load_extension(True)
        loader.load_extension(str(LIBRARY))


def _load_through_c() -> None:
    """A default build of CPython, such as pyenv's, hides these calls, though its SQLite has them."""
    import ctypes

    # A symbol is also looked up in the libraries that the module links.
    sqlite = ctypes.CDLL(getattr(_sqlite3, "__file__", None))
    if not hasattr(sqlite, "sqlite3_load_extension"):
        raise sqlite3.NotSupportedError(
            "this Python's SQLite cannot load extensions: use a Python that was "
            "configured with --enable-loadable-sqlite-extensions"
        )
    loader, message = ctypes.c_void_p(), ctypes.c_char_p()
    try:
        code = (
            sqlite.sqlite3_open(b":memory:", ctypes.byref(loader))
            or sqlite.sqlite3_enable_load_extension(loader, 1)
            or sqlite.sqlite3_load_extension(
                loader, os.fsencode(LIBRARY), None, ctypes.byref(message)
            )
        )
        if code != sqlite3.SQLITE_OK:
            cause = os.fsdecode(message.value or f"SQLite's error {code}")
            raise sqlite3.OperationalError(f"cannot load {LIBRARY}: {cause}")
    finally:
        sqlite.sqlite3_free(message)
        sqlite.sqlite3_close(loader)
