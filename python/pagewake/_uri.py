"""The URI that names a database in a store."""

import os
from typing import Literal, TypedDict, Unpack
from urllib.parse import quote

StrPath = str | os.PathLike[str]


class Settings(TypedDict, total=False):
    """The extension's URI parameters. A length of time is text, such as "2s"."""

    log: str
    snapshots: str
    key_file: StrPath
    mode: Literal["ro", "rw", "rwc"]
    at: int | str
    standby: bool
    takeover: bool
    cache_bytes: int | str
    linger: str
    lease: str
    retain: str
    commit_timeout: str


def uri(
    store: StrPath, /, database: str = "main.db", **settings: Unpack[Settings]
) -> str:
    """The URI of `database` in the directory `store`, for `sqlite3.connect(..., uri=True)`."""
    if not os.fspath(store):
        raise ValueError("the store's directory is an empty string")
    if "://" in os.fspath(store):
        raise ValueError("the store is a directory, not a URL: give a log's URL as log")
    if not database or "/" in database:
        raise ValueError("database must be a file name, such as main.db")
    # A pool connects again later, perhaps from another working directory.
    directory = store if os.path.isabs(store) else os.path.join(os.getcwd(), store)
    path = _escape(os.path.join(directory, database), safe="/")
    parameters = "".join(_parameter(name, value) for name, value in settings.items())
    return f"file://{path}?vfs=pagewake{parameters}"


def _parameter(name: str, value: object) -> str:
    # Skipping a `log` from an unset variable would quietly keep the log on this machine's disk.
    if value is None or value == "":
        raise ValueError(f"{name} has no value: give one, or leave it out")
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return f"&{_escape(name)}={_escape(text)}"


def _escape(text: str, safe: str = "") -> str:
    # SQLite would drop whatever follows it.
    if "\0" in text:
        raise ValueError("a store's name or setting contains a null character")
    return quote(os.fsencode(text), safe=safe)
