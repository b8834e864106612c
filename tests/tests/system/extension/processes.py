"""Several processes on one store. The first argument names the function to run."""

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
import traceback
from collections import Counter
from contextlib import closing, suppress

from scenarios import (
    connect,
    fails,
    one,
    owner_of,
    pagewake,
    remove_directory,
    wait_until,
)

NOBODY = 65534


def fork(work, *arguments):
    """The child ends as a forked worker does, without exit handlers."""
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
        os._exit(0)
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        os._exit(1)


def join(*pids):
    for pid in pids:
        assert os.waitpid(pid, 0)[1] == 0


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def note(file, *words):
    with open(file, "ab", buffering=0) as out:
        out.write(json.dumps(words).encode() + b"\n")


def notes(file):
    with suppress(FileNotFoundError), open(file) as lines:
        return [json.loads(line) for line in lines if line.endswith("\n")]
    return []


def position(db):
    return one(db, "SELECT pagewake_position()")


def is_running(pid):
    with suppress(OSError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] != "Z"
    return False


def kill_owner(store):
    owner = owner_of(store)
    os.kill(owner, signal.SIGKILL)
    wait_until(lambda: not is_running(owner))
    # A client may trust its cache for 10 ms more.
    time.sleep(0.02)


def a_connection_per_request_opens_nothing_and_logs_nothing():
    with closing(connect("s", "linger=1h")) as db:
        db.execute("CREATE TABLE t AS SELECT 7 AS n")
        before, owner = position(db), owner_of("s")
    files = len(os.listdir("/proc/self/fd"))
    for _ in range(200):
        with closing(connect("s", "linger=1h")) as db:
            assert one(db, "SELECT n FROM t") == 7
            assert position(db) == before
    assert (owner_of("s"), len(os.listdir("/proc/self/fd"))) == (owner, files)
    assert len(os.listdir("/proc/self/task")) == 1


def an_idle_owner_ends_and_the_next_connection_starts_another():
    for rows in range(1, 3):
        with closing(connect("s", "linger=50ms")) as db:
            db.executescript(
                "CREATE TABLE IF NOT EXISTS t (n); INSERT INTO t VALUES (1)"
            )
            assert one(db, "SELECT count(*) FROM t") == rows
            owner = owner_of("s")
        wait_until(lambda owner=owner: not is_running(owner))
        assert json.loads(pagewake("status", "s", "--json"))["primary"] is None


def serve_requests(worker, count):
    for request in range(count):
        with closing(connect("s", "log=file://log")) as db:
            db.execute("CREATE TABLE IF NOT EXISTS t (worker, request)")
            db.execute(
                "INSERT INTO t (worker, request) VALUES (?, ?)", (worker, request)
            )


def workers_that_start_at_once_and_are_recycled_lose_no_request():
    for generation in range(3):
        join(*[fork(serve_requests, generation * 4 + n, 10) for n in range(4)])
        # From here on the parent is as one that has preloaded its application.
        assert one(connect("s"), "SELECT count(*) FROM t") == 40 * (generation + 1)


def a_writer_waits_for_as_long_as_its_busy_timeout():
    """It has just read, so it could begin again and again without a word to the owner."""
    for number, setup in enumerate(
        [
            "PRAGMA journal_mode = delete",
            "PRAGMA journal_mode = wal",
            "PRAGMA locking_mode = exclusive",
            "ATTACH 'other.db' AS other",
        ]
    ):
        holder, waiter = [connect("s", name=f"{number}.db") for _ in range(2)]
        holder.execute("CREATE TABLE t (n)")
        waiter.executescript(f"{setup}; PRAGMA busy_timeout = 500")
        holder.execute("BEGIN IMMEDIATE")
        assert one(waiter, "SELECT count(*) FROM t") == 0
        start = time.monotonic()
        with fails("database is locked"):
            waiter.execute("INSERT INTO t VALUES (1)")
        # SQLite's last pause is at most 100 ms.
        assert time.monotonic() - start >= 0.4, setup


def commands_work_beside_an_application_and_may_be_the_owner():
    session = [os.environ["PAGEWAKE"], "sql", "s", "--log", "file://log"]
    with subprocess.Popen(session, stdin=subprocess.PIPE) as first:
        wait_until(lambda: os.path.exists("s/socket"))

        def serve_until_stopped(worker):
            while not os.path.exists("stop"):
                serve_requests(worker, 1)
                note("served", worker)

        # A worker must not keep the command's input open.
        workers = [
            fork(lambda n=n: (first.stdin.close(), serve_until_stopped(n)))
            for n in range(3)
        ]
        wait_until(lambda: len(notes("served")) > 20)
        assert owner_of("s") == first.pid
    served = len(notes("served"))
    wait_until(lambda: len(notes("served")) > served + 20)
    pagewake("sql", "s", "ALTER TABLE t ADD COLUMN added DEFAULT 1")
    assert pagewake("snapshot", "s").startswith("snapshot at")
    note("stop")
    join(*workers)
    assert one(connect("s"), "SELECT sum(added) FROM t") == len(notes("served"))


def writers_share_appends_and_take_fair_turns(log):
    """The log answers slowly, so that every writer is waiting whenever an append starts."""
    for mode, start in [("delete", "threads"), ("wal", "processes")]:
        uri = f"log={log}-{mode}"
        db = connect(mode, uri)
        db.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE t (writer)")

        def write(writer, mode=mode, uri=uri):
            own = connect(mode, uri)
            assert one(own, "PRAGMA pagewake_group_commit") == "0"
            assert one(own, "PRAGMA pagewake_group_commit = ON") == "1"
            while one(own, "SELECT count(*) FROM t") < 240:
                own.executescript(f"BEGIN; INSERT INTO t VALUES ({writer}); COMMIT")

        if start == "threads":
            threads = [threading.Thread(target=write, args=(n,)) for n in range(8)]
            for step in [threading.Thread.start, threading.Thread.join]:
                list(map(step, threads))
        else:
            join(*[fork(write, n) for n in range(8)])
        shares = Counter(row[0] for row in db.execute("SELECT writer FROM t"))
        assert len(shares) == 8 and min(shares.values()) >= 10, shares


def a_silent_log_holds_up_no_reader_and_shows_nobody_a_commit(log):
    """The test's other half sends the server each signal that is printed here."""
    uri = f"log={log}&lease=10m"
    db, impatient = connect("s", uri), connect("s", f"{uri}&commit_timeout=200ms")
    db.executescript("CREATE TABLE t (n UNIQUE); INSERT INTO t VALUES (1)")
    impatient.execute("PRAGMA pagewake_group_commit = ON")
    input("STOP\n")

    def write():
        own = connect("s", f"{uri}&commit_timeout=10m")
        own.executescript("BEGIN; INSERT INTO t VALUES (2)")
        note("locked")
        own.execute("COMMIT")

    writer = fork(write)
    wait_until(lambda: notes("locked"))
    with fails("an earlier commit is still waiting"):
        impatient.executescript("BEGIN IMMEDIATE; COMMIT")
    # After a second the log counts as stalled, however slow it was before.
    time.sleep(1)
    with fails("an earlier commit is still waiting"):
        impatient.execute("INSERT INTO t VALUES (2)")
    assert one(db, "SELECT count(*) FROM t") == 1
    input("CONT\n")
    join(writer)
    assert one(db, "SELECT count(*) FROM t") == 2


def a_standby_reads_its_primarys_writes_and_is_promoted(log):
    def primary():
        db = connect("a", f"log={log}&standby=1")
        assert one(db, "PRAGMA pagewake_role") == "primary"
        db.execute("CREATE TABLE t (n)")
        for n in range(1, 31):
            db.execute("INSERT INTO t VALUES (?)", (n,))
            note("written", n, position(db))
            wait_until(lambda n=n: len(notes("read")) == n)
        signal.pause()

    first = fork(primary)
    wait_until(lambda: notes("written"))
    db = connect("b", f"log={log}&standby=1")
    for n in range(1, 31):
        wait_until(lambda n=n: len(notes("written")) == n)
        written = notes("written")[-1][1]
        assert (
            db.execute("SELECT pagewake_wait(?)", (written,)).fetchone()[0] >= written
        )
        assert one(db, "SELECT max(n) FROM t") == n
        note("read")
    cursor = db.execute(
        "SELECT pagewake_role() AS role, pagewake_health() AS health, pagewake_lag() AS lag"
    )
    role, health, lag = cursor.fetchone()
    assert [column[0] for column in cursor.description] == ["role", "health", "lag"]
    assert (role, health, type(lag)) == ("standby", "ok", float)
    with fails("this node is a standby"):
        db.execute("DELETE FROM t")
    with fails("did not reach 999"):
        db.execute("SELECT pagewake_wait(999, 10)")

    os.kill(owner_of("a"), signal.SIGKILL)
    kill(first)
    wait_until(lambda: one(db, "PRAGMA pagewake_role") == "primary")
    db.execute("INSERT INTO t VALUES (31)")
    assert one(db, "SELECT count(*) FROM t") == 31


def two_nodes_that_ask_to_take_over_do_not_keep_fencing_each_other(log):
    def request(node):
        with closing(connect(node, f"log={log}&takeover=1&linger=1h")) as db:
            with suppress(sqlite3.OperationalError):
                db.executescript(
                    "CREATE TABLE IF NOT EXISTS t (n); INSERT INTO t VALUES (1)"
                )
            return one(db, "PRAGMA pagewake_role")

    assert [request("a"), request("b")] == ["primary", "primary"]
    roles = [(request("a"), request("b")) for _ in range(20)]
    assert set(roles) == {("standby", "primary")}, roles
    assert pagewake("log", "b").count("handoff") == 2
    # A new process does ask anew.
    command = [sys.executable, __file__, "take_over", "a", log]
    subprocess.run(command, check=True)


def take_over(node, log):
    connect(node, f"log={log}&takeover=1").execute("INSERT INTO t VALUES (2)")


def a_killed_owner_is_succeeded_without_waiting_for_its_lease(log):
    db = connect("s", f"log={log}&lease=1h")
    db.execute("CREATE TABLE t (n)")
    kill_owner("s")
    db.execute("INSERT INTO t VALUES (1)")


def a_deleted_or_copied_directory_is_another_store():
    old = connect("s")
    old.execute("CREATE TABLE t AS SELECT 1 AS n")
    subprocess.run(["cp", "-a", "s", "copy"], check=True)
    connect("copy").execute("UPDATE t SET n = 2")
    assert one(old, "SELECT n FROM t") == 1

    owner = owner_of("s")
    remove_directory("s")
    new = connect("s")
    assert one(new, "SELECT count(*) FROM sqlite_schema") == 0
    new.execute("CREATE TABLE t AS SELECT 3 AS n")
    wait_until(lambda: not is_running(owner))
    with fails("now holds another store"):
        old.execute("UPDATE t SET n = 4")
    assert one(new, "SELECT n FROM t") == 3
    assert pagewake("verify", "s").startswith("ok")


def only_those_who_may_write_the_directory_get_in():
    db = connect("s")
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    os.chmod(".", 0o755)
    # The other user may be unable to reach the command where it was built.
    os.environ["PAGEWAKE_COMMAND"] = "/nonexistent/pagewake"

    def as_nobody(parameters, gets_in):
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        if gets_in:
            connect("s", parameters).execute("UPDATE t SET n = n + 1")
            return
        # It is not let in, and so tries to open the store with its own rights.
        with fails("cannot run /nonexistent/pagewake"):
            connect("s", parameters)

    for mode, group, gets_in in [
        (0o755, 0, False),
        (0o777, 0, True),
        (0o733, 0, False),
        (0o770, NOBODY, True),
        (0o750, NOBODY, False),
        (0o700, 0, False),
    ]:
        os.chown("s", 0, group)
        os.chmod("s", mode)
        if gets_in:
            wait_until(lambda mode=mode: os.stat("s/socket").st_mode & 0o777 == mode)
        for parameters in [""] if gets_in else ["", "mode=ro"]:
            join(fork(as_nobody, parameters, gets_in))
    assert one(db, "SELECT n FROM t") == 3


def a_missing_or_unfit_command_is_named():
    for command, cause in [
        ("/nonexistent/pagewake", "name it in PAGEWAKE_COMMAND"),
        ("/bin/false", "the same version"),
    ]:
        os.environ["PAGEWAKE_COMMAND"] = command
        with fails(cause):
            connect("s")


def the_command_is_found_beside_the_library():
    os.makedirs("usr/lib")
    os.makedirs("usr/bin")
    shutil.copy(os.environ["EXTENSION"], "usr/lib")
    os.symlink(os.environ.pop("PAGEWAKE_COMMAND"), "usr/bin/pagewake")
    os.environ["EXTENSION"] = "./usr/lib/libpagewake.so"
    subprocess.run([sys.executable, __file__, "serve_one"], check=True)


def serve_one():
    serve_requests(0, 1)


def a_key_is_checked_for_each_process_and_shown_nowhere():
    key, other = pagewake("keygen").strip(), pagewake("keygen").strip()
    for name, text in [("right.key", key), ("wrong.key", other)]:
        with open(name, "w") as file:
            file.write(text)
    os.environ["PAGEWAKE_KEY"] = key
    db = connect("s")
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    assert json.loads(one(db, "PRAGMA pagewake_status"))["encrypted"]
    del os.environ["PAGEWAKE_KEY"]
    assert one(connect("s", "key_file=right.key"), "SELECT n FROM t") == 1
    for parameters, cause in [
        ("", "no key was given"),
        ("mode=ro", "no key was given"),
        ("key_file=wrong.key", "wrong key"),
        ("key_file=/dev/null", "does not hold a key"),
        ("key_file=hunter2", "cannot read the file named by key_file"),
    ]:
        with fails(cause):
            connect("s", parameters)
    places = [
        "s",
        *(f"/proc/{owner_of('s')}/{part}" for part in ["cmdline", "environ"]),
    ]
    assert subprocess.run(["grep", "-rqF", key, *places], check=False).returncode == 1


def at_reads_the_past_beside_a_live_owner():
    db = connect("s")
    db.execute("CREATE TABLE t AS SELECT 1 AS n")
    then, time_then = (
        position(db),
        json.loads(one(db, "PRAGMA pagewake_status"))["time"],
    )
    db.execute("UPDATE t SET n = 2")
    for at in [then, time_then]:
        past = connect("s", f"at={at}")
        assert (one(past, "SELECT n FROM t"), position(past)) == (1, then)
        with fails("readonly"):
            past.execute("DELETE FROM t")
        assert pagewake("sql", "s", "--at", str(at), "SELECT n FROM t") == "1\n"
    db.execute(f"ATTACH 'file:s/main.db?vfs=pagewake&at={then}' AS past")
    db.execute("UPDATE main.t SET n = n + (SELECT n FROM past.t)")
    assert one(db, "SELECT n FROM main.t") == 3
    with fails("give a position such as"):
        connect("s", "at=noon")
    with fails("standby cannot be used"):
        connect("s", "at=2&standby=1")


def fill(db, rows, value):
    db.execute(
        "CREATE TABLE big AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n"
        f" LIMIT {rows}) SELECT {value} AS b FROM n"
    )


def a_commit_after_a_savepoint_rolled_back_over_spilled_pages_is_kept():
    """SQLite 3.40 writes that commit's frames without checksums."""
    db = connect("s")
    db.executescript("PRAGMA journal_mode = wal; CREATE TABLE t (n)")
    fill(db, 1500, "randomblob(3000)")
    db.executescript(
        """BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s;
        UPDATE big SET b = randomblob(3000);
        UPDATE big SET b = randomblob(3000) WHERE rowid > 100;
        ROLLBACK TO s; INSERT INTO t VALUES (2); COMMIT"""
    )
    assert one(connect("s"), "SELECT sum(n) FROM t") == 3
    db.execute("INSERT INTO t VALUES (4)")
    assert one(connect("s"), "SELECT sum(n) FROM t") == 7
    assert one(connect("s"), "PRAGMA integrity_check") == "ok"


def a_forked_child_cannot_touch_its_parents_large_transaction():
    def meddle(db):
        with fails("forked during the transaction"):
            db.executescript("UPDATE big SET b = printf('%.3000c', 'c'); COMMIT")
        with suppress(sqlite3.OperationalError):
            db.rollback()
        assert one(db, "SELECT min(substr(b, 1, 1)) FROM big") == "o"

    def carry_on(db):
        db.execute("UPDATE big SET b = 'later' WHERE rowid = 1")

    letters = "SELECT group_concat(DISTINCT substr(b, 1, 1)) FROM big"
    for mode in ["wal", "delete", "persist"]:
        for ending, letter in [("ROLLBACK", "o"), ("COMMIT", "p")]:
            name = f"{mode}-{ending}.db"
            db = connect("s", name=name)
            db.execute(f"PRAGMA journal_mode = {mode}")
            fill(db, 3000, "printf('%.3000c', 'o')")
            db.executescript("BEGIN; UPDATE big SET b = printf('%.3000c', 'p')")
            join(fork(meddle, db))
            db.execute(ending)
            assert one(connect("s", name=name), letters) == letter, name
            join(fork(carry_on, db))
            assert one(db, "SELECT b FROM big") == "later"


def a_reader_moves_to_an_owner_that_starts_after_it():
    pagewake("sql", "s", "CREATE TABLE t (n)")
    reader = connect("s", "mode=ro")
    assert one(reader, "PRAGMA pagewake_role") == "reader"
    writer = connect("s")
    for rows in range(1, 31):
        writer.execute("INSERT INTO t VALUES (1)")
        assert one(reader, "SELECT count(*) FROM t") == rows
    assert one(reader, "PRAGMA pagewake_role") == "primary"


def exclusive_locking_mode_is_accepted_and_has_no_effect():
    for mode in ["delete", "wal"]:
        db = connect(mode)
        assert one(db, "PRAGMA locking_mode = Exclusive") == "normal"
        db.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE t AS SELECT 1 n")
        assert one(db, "PRAGMA main.locking_mode") == "normal"
        kill_owner(mode)
        connect(mode).execute("INSERT INTO t VALUES (2)")
        db.execute("INSERT INTO t VALUES (4)")
        assert one(db, "SELECT sum(n) FROM t") == 7


def a_takeover_outlasts_linger(log):
    def visit(store):
        with closing(connect(store, f"log={log}-{store}&takeover=1")):
            return owner_of(store)

    # A process's second owner is not asked to take over, and must stay all the same.
    visit("again")
    kill_owner("again")
    owners = [visit("again"), visit("first")]
    time.sleep(7)
    assert all(map(is_running, owners))


def a_promoted_standby_is_succeeded_without_waiting_for_its_lease(log):
    uri = f"log={log}&standby=1&lease=1h"
    first = connect("a", uri)
    wait_until(lambda: one(first, "PRAGMA pagewake_role") == "primary")
    first.execute("CREATE TABLE t (n)")
    db = connect("b", uri)
    assert one(db, "PRAGMA pagewake_role") == "standby"
    os.kill(owner_of("a"), signal.SIGTERM)
    wait_until(lambda: one(db, "PRAGMA pagewake_role") == "primary")
    db.execute("INSERT INTO t VALUES (1)")
    kill_owner("b")
    connect("b", uri).execute("INSERT INTO t VALUES (2)")
    assert one(db, "SELECT sum(n) FROM t") == 3


def too_many_connections_are_refused_and_stop_no_commit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    connections = [connect("s") for _ in range(64)]
    with fails("limit of 256 open files"):
        connect("s")
    connections[0].execute("CREATE TABLE t AS SELECT randomblob(300000)")
    assert one(connections[-1], "SELECT pagewake_snapshot()") > 0


def confirm_fails_if_what_was_read_may_be_lost():
    db = connect("s")
    db.executescript("CREATE TABLE t (n UNIQUE); INSERT INTO t VALUES (1)")
    with fails("UNIQUE"):
        db.execute("INSERT INTO t VALUES (1)")
    assert one(db, "PRAGMA pagewake_confirm") == "ok"
    for has_ended in [False, True]:
        db.executescript("INSERT INTO t VALUES (NULL); BEGIN IMMEDIATE")
        kill_owner("s")
        # The connection learns here that it has lost the owner.
        position(db)
        if has_ended:
            db.rollback()
        with fails("ended during the transaction"):
            db.execute("PRAGMA pagewake_confirm")
        db.rollback()
    assert one(db, "PRAGMA pagewake_confirm") == "ok"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
