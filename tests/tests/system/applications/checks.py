"""The installed wheel's interface, and its errors. The first argument names the function to run."""

import os
import re
import shutil
import signal
import sqlite3
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pagewake

sys.path.insert(0, os.getcwd())

OWNER_ENDED = "disk I/O error: the process that owned the store ended"


@contextmanager
def fails(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)) and "hunter2" not in str(error), error
    else:
        raise AssertionError(f"no error like {pattern}")


def kill_owner(store):
    pid = int(Path(store, "lock").read_text().split()[1])
    os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        while os.listdir(f"/proc/{pid}/fd"):
            time.sleep(0.01)


def plain():
    assert Path(pagewake.__file__).with_name("py.typed").exists()
    names_and_settings()
    causes()


def names_and_settings():
    store = Path("a b?c#d%41&é")
    db = pagewake.connect(store, "x?.db", isolation_level=None, standby=False)
    assert isinstance(db, sqlite3.Connection) and db.isolation_level is None
    db.execute("CREATE TABLE t AS SELECT 7 AS n")
    assert (store / "pagewake.json").exists()

    uri = pagewake.uri(store, "x?.db", mode="ro")
    os.chdir(store)
    pagewake.load()
    assert sqlite3.connect(uri, uri=True).execute("SELECT n FROM t").fetchone() == (7,)
    os.chdir("..")

    db.row_factory = sqlite3.Row
    assert [row["n"] for row in db.execute("SELECT n FROM t WHERE n = ?", [7])] == [7]

    before = sorted(os.listdir())
    for kind, pattern, name, options in [
        (ValueError, "log has no value", "s", {"log": None}),
        (ValueError, "log has no value", "s", {"log": ""}),
        (ValueError, "empty", "", {}),
        (ValueError, "null", "s\0t", {}),
        (ValueError, "file name", "s", {"database": "../main.db"}),
        (sqlite3.OperationalError, 'unknown URI parameter "lgo"', "s", {"lgo": "x"}),
        (sqlite3.OperationalError, "a time such as 2s", "s", {"lease": 5}),
        (ValueError, "not a URL", "nats://me:hunter2@127.0.0.1:1/s", {}),
    ]:
        with fails(kind, pattern):
            pagewake.connect(name, **options)
    assert sorted(os.listdir()) == before


def causes():
    db = pagewake.connect("s")
    db.execute("CREATE TABLE t (n)")
    for commit in [db.commit, lambda: db.__exit__(None, None, None)]:
        db.execute("INSERT INTO t VALUES (1)")
        kill_owner("s")
        with fails(sqlite3.OperationalError, OWNER_ENDED):
            commit()

    db.create_function("kill_owner", 0, lambda: kill_owner("s"))
    db.isolation_level = None
    with fails(sqlite3.OperationalError, OWNER_ENDED):
        db.execute("INSERT INTO t VALUES (1) RETURNING kill_owner()").fetchone()
    db.isolation_level = "DEFERRED"

    # With group commit, an error counts only if what the transaction has read is in the log.
    assert db.execute("PRAGMA pagewake_group_commit").fetchall() == [("0",)]
    db.execute("PRAGMA pagewake_group_commit = ON").close()
    db.executescript("INSERT INTO t VALUES (1); BEGIN IMMEDIATE")
    kill_owner("s")
    db.execute("PRAGMA pagewake_role").close()
    with fails(sqlite3.OperationalError, "^disk I/O error: .*ended during"):
        db.execute("SELECT abs(-9223372036854775808) FROM t")
    db.rollback()
    with fails(sqlite3.OperationalError, "^integer overflow$"):
        db.execute("SELECT abs(-9223372036854775808) FROM t")

    # The cause of one error is not added to the next, even if that has the same code.
    with fails(sqlite3.OperationalError, "database file: .*lease"):
        pagewake.connect("s", lease="soon")
    with fails(sqlite3.OperationalError, "^unable to open database file$"):
        sqlite3.connect("missing/plain.db", factory=pagewake.Connection)

    shutil.rmtree("s")
    pagewake.connect("s").close()
    for call in [
        lambda: db.execute("DELETE FROM t"),
        lambda: db.executemany("INSERT INTO t VALUES (?)", [[1]]),
        lambda: db.executescript("DELETE FROM t"),
        lambda: db.cursor().execute("SELECT * FROM t"),
    ]:
        with fails(sqlite3.OperationalError, "now holds another store"):
            call()


def under_django():
    import django
    from django.db import OperationalError, transaction

    os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
    django.setup()
    from orders.models import Order

    with fails(OperationalError, OWNER_ENDED), transaction.atomic():
        Order.objects.create(item="lost")
        kill_owner("store")
    assert not Order.objects.filter(item="lost").exists()

    shutil.rmtree("store")
    pagewake.connect("store").close()
    with fails(OperationalError, "is open with another log"):
        Order.objects.create(item="lost")


def under_sqlalchemy():
    from database import engine, writer
    from sqlalchemy import text
    from sqlalchemy.exc import OperationalError

    other = pagewake.connect("shop", timeout=0)
    with writer.begin(), fails(sqlite3.OperationalError, "^database is locked$"):
        other.execute("BEGIN IMMEDIATE")

    with fails(OperationalError, OWNER_ENDED), writer.begin() as connection:
        connection.execute(text("DELETE FROM products"))
        kill_owner("shop")
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT sold FROM products")) == 5


if __name__ == "__main__":
    globals()[sys.argv[1]]()
