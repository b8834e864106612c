"""Embedded SQLite whose commits survive the loss of the machine.

`connect` opens a store through Python's own `sqlite3`. A framework that makes its own connections
takes `uri(...)` as the database's name, and `Connection` as the factory.
"""

from pagewake._connection import Connection, connect
from pagewake._extension import load
from pagewake._uri import Settings, uri

__all__ = ["Connection", "Settings", "connect", "load", "uri"]
