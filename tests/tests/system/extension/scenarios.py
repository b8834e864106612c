"""The extension as a Python program uses it. The first argument names the function to run."""

import ctypes
import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

loader = sqlite3.connect(":memory:")
loader.enable_load_extension(True)
loader.load_extension(os.environ["EXTENSION"])
loader.close()


def connect(store, parameters="", name="main.db"):
    uri = f"file:{store}/{name}?vfs=pagewake&{parameters}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, timeout=90)


def one(db, sql):
    return db.execute(sql).fetchall()[0][0]


def pagewake(*arguments):
    return subprocess.check_output([os.environ["PAGEWAKE"], *arguments], text=True)


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def owner_of(store):
    with open(f"{store}/lock") as lock:
        return int(lock.read().split()[1])


def remove_directory(store):
    """Its owner may still be adding files."""
    wait_until(
        lambda: shutil.rmtree(store, ignore_errors=True) or not os.path.exists(store)
    )


def child(function, *arguments):
    command = [sys.executable, __file__, function.__name__, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@contextmanager
def fails(cause):
    """Expects an error whose cause is in its own message or in pagewake_last_error()."""
    try:
        yield
    except sqlite3.Error as error:
        last = one(sqlite3.connect(":memory:"), "SELECT pagewake_last_error()")
        message = f"{error}: {last}"
    else:
        message = "no error"
    assert cause in message and "hunter2" not in message, (cause, message)


def count_for_ever(mode, after_each=lambda n: None):
    """Prints each number once its commit has returned."""
    db = connect("s", "log=file://log")
    assert one(db, f"PRAGMA journal_mode = {mode}") == mode
    db.execute("CREATE TABLE IF NOT EXISTS t (n INTEGER PRIMARY KEY, filler)")
    for n in range(one(db, "SELECT count(*) FROM t") + 1, sys.maxsize):
        db.execute("INSERT INTO t VALUES (?, randomblob(3000))", (n,))
        os.write(1, b"%d\n" % n)
        after_each(n)


def check_recovered(acknowledged):
    remove_directory("s")
    db = connect("s", "log=file://log&linger=0s")
    rows = one(db, "SELECT count(*) FROM t")
    assert acknowledged <= rows <= acknowledged + 1, (acknowledged, rows)
    assert one(db, "PRAGMA integrity_check") == "ok"
    db.close()
    wait_until(lambda: not os.path.exists("s/socket"))
    assert pagewake("sql", "s", "SELECT count(*), max(n) FROM t") == f"{rows}|{rows}\n"


def commits_survive_sigkill_and_the_loss_of_the_directory():
    for mode in ["delete", "truncate", "persist", "wal", "wal"]:
        writer = child(count_for_ever, mode)
        printed = [writer.stdout.readline() for _ in range(40)]
        writer.kill()
        assert writer.wait() == -9
        check_recovered(int((printed + writer.stdout.readlines())[-1]))


def exit_amid_commits(mode, way):
    busy = threading.Event()

    def write():
        try:
            count_for_ever(mode, lambda n: n % 40 == 0 and busy.set())
        except sqlite3.Error:
            threading.Event().wait()

    def c_exit():
        ctypes.CDLL(None).exit(0)

    threading.Thread(target=write, daemon=True).start()
    assert busy.wait(90)
    if way == "thread":
        threading.Thread(target=c_exit).start()
        threading.Event().wait()
    elif way == "exit":
        c_exit()


def an_exit_amid_commits_loses_none_and_does_not_crash():
    for mode in ["delete", "wal"]:
        for way in ["return", "exit", "thread"]:
            writer = child(exit_amid_commits, mode, way)
            printed = writer.stdout.readlines()
            assert writer.wait() == 0, (mode, way, writer.returncode)
            assert json.loads(pagewake("status", "s", "--json"))["primary"] is None
            check_recovered(int(printed[-1]))


def in_fork(work):
    """The child leaves as a program does, through every exit handler."""
    if (pid := os.fork()) == 0:
        work()
        sys.exit(7)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == 7, status


def a_forked_child_goes_on_but_not_with_its_parents_transaction():
    for mode in ["delete", "wal"]:
        idle, db = connect(mode), connect(mode)
        db.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE t (n)")
        assert one(idle, "SELECT count(*) FROM t") == 0

        def write(idle=idle, mode=mode):
            idle.execute("INSERT INTO t VALUES (10)")
            connect(mode).execute("INSERT INTO t VALUES (20)")

        in_fork(write)
        db.executescript("BEGIN; INSERT INTO t VALUES (1)")

        def intrude(db=db):
            with fails("was forked"):
                db.execute("COMMIT")
            assert one(db, "SELECT sum(n) FROM t") == 30
            db.close()

        in_fork(intrude)
        db.execute("INSERT INTO t VALUES (2)")
        db.execute("COMMIT")
        assert one(idle, "SELECT sum(n) FROM t") == 33


def a_child_forked_before_any_open_can_open():
    in_fork(lambda: connect("s").execute("CREATE TABLE t AS SELECT 5 AS n"))
    assert one(connect("s"), "SELECT n FROM t") == 5


def a_failed_open_names_its_cause_and_makes_nothing():
    for parameters, cause in [
        ("lgo=file://log", 'unknown URI parameter "lgo"'),
        ("log=nats://me:a&hunter2@127.0.0.1/x", "write & as %26"),
        ("log=nats://me:a&hunter2=b@127.0.0.1/x", 'parameter "…"'),
        ("log=ftp://me:hunter2@x", "unknown kind of log"),
        ("log=", "a log is named by a URL"),
        ("log=file://a&log=file://b", "gives log twice"),
        ("cache_bytes=lots", "cache_bytes must be a size"),
        ("takeover=perhaps", "takeover must be 1 or 0"),
        ("lease=2", "lease must be a time"),
        ("lease=1ms", "between 50 ms and an hour"),
        ("nolock=1", "nolock must be 0"),
        ("immutable=1", "immutable must be 0"),
        ("mode=ro&takeover=1", "takeover cannot be used with a read-only"),
        ("mode=ro", "there is no store"),
        ("mode=rw", "there is no store"),
    ]:
        with fails(cause):
            connect("s", parameters)
    for path in ["orders", "orders/"]:
        with fails("write file:orders/main.db?vfs=pagewake"):
            sqlite3.connect(f"file:{path}?vfs=pagewake", uri=True)
    with fails("journal files"):
        connect("s", name="main.db-wal")
    assert os.listdir() == []

    os.makedirs("papers/thesis")
    with fails("is not a Pagewake store"):
        connect("papers")
    assert os.listdir("papers") == ["thesis"]


def pragmas_give_position_status_and_snapshot():
    db = connect("s", "retain=1h&snapshots=file://shelf&cache_bytes=1MiB")
    before = int(one(db, "PRAGMA pagewake_position"))
    db.execute("CREATE TABLE t (n)")
    assert int(one(db, "PRAGMA pagewake_position")) == before + 1
    taken = int(one(db, "PRAGMA main.Pagewake_Snapshot"))
    assert taken > before and os.listdir("shelf")

    ours = json.loads(one(db, "PRAGMA pagewake_status"))
    assert (ours["role"], ours["retain_seconds"]) == ("primary", 3600)
    assert [snapshot["position"] for snapshot in ours["snapshots"]] == [taken]
    theirs = json.loads(pagewake("status", "s", "--json"))
    for key in ["store", "position", "horizon", "databases", "primary"]:
        assert ours[key] == theirs[key], key

    with fails("there is no PRAGMA pagewake_postion"):
        db.execute("PRAGMA pagewake_postion")
    with fails("takes no value"):
        db.execute("PRAGMA pagewake_position = 3")


def a_reader_follows_a_primary_in_another_process():
    writer = child(count_for_ever, "wal")
    try:
        acknowledged = int(writer.stdout.readline())
        for store, role in [("s", "primary"), ("elsewhere", "reader")]:
            db = connect(store, "mode=ro&log=file://log")
            first = one(db, "SELECT count(*) FROM t")
            assert first >= acknowledged
            deadline = time.monotonic() + 90
            while one(db, "SELECT count(*) FROM t") == first:
                assert time.monotonic() < deadline and writer.stdout.readline()
            assert json.loads(one(db, "PRAGMA pagewake_status"))["role"] == role
            with fails("readonly"):
                db.execute("DELETE FROM t")
            with fails("read-only"):
                db.execute("PRAGMA pagewake_snapshot")
            with fails('no database "typo.db"'):
                db.execute("ATTACH 'typo.db' AS o")
        assert not os.path.exists("elsewhere")
    finally:
        writer.kill()
        writer.wait()


def connections_share_a_store_and_must_agree_on_its_settings():
    first = connect("s", "log=file://log&cache_bytes=8MiB")
    first.execute("CREATE TABLE t AS SELECT 1 AS n")
    os.symlink("s", "link")
    second = connect("link", f"log=file://{os.getcwd()}/log")
    reader = connect(os.path.abspath("s"), "mode=ro")
    with fails("open with another log"):
        connect("s", "log=file://other")
    with fails("open with another retain"):
        connect("s", "retain=9h")
    first.close()
    os.chdir("/")
    second.execute("UPDATE t SET n = 2")
    assert one(reader, "SELECT n FROM t") == 2
    with fails("readonly"):
        reader.execute("DELETE FROM t")
    log = json.loads(one(reader, "PRAGMA pagewake_status"))["log"]
    second.close()
    reader.close()
    store = os.path.join(os.path.dirname(log.removeprefix("file://")), "s")
    assert pagewake("sql", store, "SELECT n FROM t") == "2\n"


def attach_lands_in_the_store_of_its_connection():
    stores = {name: connect(name) for name in ["a", "b"]}
    for name, db in stores.items():
        db.execute("ATTACH 'other.db' AS o")
        db.executescript("PRAGMA o.page_size = 1024; PRAGMA o.journal_mode = wal")
        db.execute("CREATE TABLE o.t AS SELECT ? AS name", (name,))
        db.executescript("DETACH o; ATTACH './other.db' AS o")
        assert one(db, "SELECT name FROM t") == name
        with fails("leads outside the store"):
            db.execute("ATTACH 'sub/evil.db' AS e")
    stores["a"].execute("ATTACH 'file:b/other.db?vfs=pagewake&mode=ro' AS b")
    stores["a"].executescript(
        "ATTACH 'third.db' AS x; CREATE TABLE x.u AS SELECT * FROM b.t"
    )
    for db in stores.values():
        db.close()
    assert sorted(os.listdir()) == ["a", "b"]
    assert pagewake("sql", "a", "--db", "other.db", "SELECT * FROM t") == "a\n"
    assert pagewake("sql", "a", "--db", "third.db", "SELECT * FROM u") == "b\n"


def a_transaction_cannot_span_a_store_and_anything_else():
    for number, (main, other, mode) in enumerate(
        [
            ("a/main.db?vfs=pagewake", "b/main.db?vfs=pagewake", "delete"),
            ("a/main.db?vfs=pagewake", "plain.db?vfs=unix", "delete"),
            ("plain.db?vfs=unix", "b/main.db?vfs=pagewake", "delete"),
            ("plain.db?vfs=unix", "b/main.db?vfs=pagewake", "persist"),
            ("a/main.db?vfs=pagewake", "b/main.db?vfs=pagewake", "wal"),
            ("a/main.db?vfs=pagewake", "plain.db?vfs=unix", "wal"),
            ("plain.db?vfs=unix", "b/main.db?vfs=pagewake", "wal"),
        ]
    ):
        db = sqlite3.connect(f"file:{number}{main}", uri=True, isolation_level=None)
        db.execute(f"ATTACH 'file:{number}{other}' AS o")
        db.executescript(f"PRAGMA o.journal_mode = {mode}; PRAGMA o.cache_size = 2")
        db.executescript("CREATE TABLE t (n); CREATE TABLE o.u AS SELECT 1 AS n")
        with fails("one transaction cannot write both"):
            db.executescript(
                "BEGIN; INSERT INTO t VALUES (1); UPDATE u SET n = zeroblob(90000); COMMIT"
            )
        assert one(db, "SELECT count(*) FROM t") == 0
        assert one(db, "SELECT n FROM u") == 1
        assert one(db, "PRAGMA integrity_check") == "ok"
        db.execute("INSERT INTO u SELECT count(*) FROM t")


def threads_open_write_and_close_at_once():
    setup = "CREATE TABLE t (n); ATTACH 'other.db' AS o; CREATE TABLE o.u (n)"
    for store in ["0", "1"]:
        pagewake("sql", store, setup)

    def work(store):
        for n in range(10):
            db = connect(store)
            db.execute("ATTACH 'other.db' AS o")
            db.execute("BEGIN IMMEDIATE")
            db.execute("INSERT INTO t VALUES (?)", (n,))
            db.execute("INSERT INTO u VALUES (?)", (n,))
            db.execute("COMMIT")
            db.close()

    threads = [threading.Thread(target=work, args=(n % 2,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for store in ["0", "1"]:
        sums = "ATTACH 'other.db' AS o; SELECT sum(n), (SELECT sum(n) FROM u) FROM t"
        assert pagewake("sql", store, sums) == "90|90\n"


def it_is_still_sqlite():
    script = """
        CREATE VIRTUAL TABLE notes USING fts5 (body);
        INSERT INTO notes VALUES ('wake of a ship'), ('page of a book');
        PRAGMA temp.cache_size = 2;
        CREATE TEMP TABLE big AS SELECT zeroblob(900000) AS b;
        SAVEPOINT s; DELETE FROM notes; ROLLBACK TO s; RELEASE s;
        PRAGMA page_size = 8192; VACUUM;
    """
    plain, db = sqlite3.connect("plain.db", isolation_level=None), connect("s")
    for each in [plain, db]:
        each.executescript(script)
    db.execute("VACUUM INTO 'file:out.db?vfs=unix'")
    copy = connect("copy")
    db.backup(copy)
    dump = "SELECT group_concat(body) FROM notes('of')"
    for each in [db, copy, sqlite3.connect("out.db")]:
        for query in [dump, "PRAGMA page_size", "PRAGMA integrity_check"]:
            assert one(each, query) == one(plain, query), query


def vacuum_into_says_how_to_get_a_plain_file():
    db = connect("s")
    db.execute("CREATE TABLE t AS SELECT 7 AS n")
    with fails("'file:PATH?vfs=unix'"):
        db.execute("VACUUM INTO 'backup.db'")
    assert len(json.loads(one(db, "PRAGMA pagewake_status"))["databases"]) == 1
    db.execute("VACUUM INTO 'file:copy/main.db?vfs=pagewake'")
    assert one(connect("copy"), "SELECT n FROM t") == 7


def count_through_outages(store, timeout):
    """Keeps one connection, and after a failure asks the store how far it has come."""
    db = connect(store, f"commit_timeout={timeout}")
    n, is_in_doubt = 1, False
    while is_in_doubt or not os.path.exists("stop"):
        try:
            if not is_in_doubt or one(db, "SELECT count(*) FROM t") < n:
                db.execute("INSERT INTO t VALUES (?)", (n,))
            print("ok", n, flush=True)
            n, is_in_doubt = n + 1, False
        except sqlite3.OperationalError as error:
            print("failed:", error, flush=True)
            is_in_doubt = True
        time.sleep(0.02)


def outlast_a_lack_of_room(store, log, cause, take_room, give_room):
    db = connect(store, f"log=file://{log}")
    db.execute("CREATE TABLE t (n, filler)")
    rows = 0

    def insert():
        db.execute("INSERT INTO t VALUES (?, randomblob(1000000))", (rows + 1,))

    for _ in range(2):
        take_room()
        with fails(cause):
            for _ in range(100):
                insert()
                rows += 1
        with fails(cause):
            insert()
        give_room()
        # The first of the two may have stayed queued.
        assert rows <= one(db, "SELECT count(*) FROM t") <= rows + 1
        rows = one(db, "SELECT count(*) FROM t")
        insert()
        rows += 1
        one(db, "PRAGMA pagewake_snapshot")
    assert one(db, "PRAGMA integrity_check") == "ok"
    db.close()
    os.kill(owner_of(store), signal.SIGTERM)
    wait_until(lambda: not os.path.exists(f"{store}/socket"))
    assert len(os.listdir(f"{store}/pages")) == 1
    pagewake("verify", store)
    summary = pagewake(
        "sql", store, "SELECT count(*), count(DISTINCT n), max(n) FROM t"
    )
    assert summary == f"{rows}|{rows}|{rows}\n"


def a_disk_that_fills_and_is_freed_stops_nothing(log):
    def fill():
        room = shutil.disk_usage("disk").free - 3_000_000
        subprocess.run(["fallocate", "-l", str(room), "disk/ballast"], check=True)

    outlast_a_lack_of_room(
        "disk/s", log, "No space left", fill, lambda: os.remove("disk/ballast")
    )


def a_limit_on_file_size_that_is_lifted_stops_nothing():
    def limit(size):
        limits = (size, resource.RLIM_INFINITY)
        resource.prlimit(owner_of("s"), resource.RLIMIT_FSIZE, limits)

    outlast_a_lack_of_room(
        "s",
        "log",
        "File too large",
        lambda: limit(500_000),
        lambda: limit(resource.RLIM_INFINITY),
    )


def a_takeover_fences_the_old_primary(log):
    old = connect("old", f"log={log}")
    old.execute("CREATE TABLE t AS SELECT 1 AS n")
    with fails(f"process {owner_of('old')}"):
        connect("new", f"log={log}")
    new = connect("new", f"log={log}&takeover=1&linger=0s")
    with fails("taken over"):
        old.execute("INSERT INTO t VALUES (10)")
    new.execute("INSERT INTO t VALUES (2)")
    # The old primary goes on as a standby, and takes over again when the new one ends.
    old.execute(f"PRAGMA pagewake_wait = {one(new, 'PRAGMA pagewake_position')}")
    assert one(old, "PRAGMA pagewake_role") == "standby"
    assert one(old, "SELECT sum(n) FROM t") == 3
    new.close()
    wait_until(lambda: one(old, "PRAGMA pagewake_role") == "primary")
    old.execute("INSERT INTO t VALUES (3)")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
