"""Kills owners and clients at random points, and checks that the history is serializable.

Each write transaction reads two of a few registers, and appends itself to one of them. The list of
commits that the store ends up with gives one serial order. Replaying it must explain everything that
any process was told, and must agree with the order of transactions in time.

The arguments are the first seed and the end of the seeds.
"""

import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import suppress

from processes import fork, is_running, kill, note, notes
from scenarios import connect, one, owner_of, pagewake, wait_until

REGISTERS = 4
WORKERS = 4
KILLS = 10
SCHEMA = f"""
    CREATE TABLE registers (id INTEGER PRIMARY KEY, writer TEXT, filler BLOB);
    CREATE TABLE commits (turn INTEGER PRIMARY KEY, name TEXT UNIQUE, target, seen TEXT);
    WITH RECURSIVE ids(id) AS (SELECT 0 UNION SELECT id + 1 FROM ids LIMIT {REGISTERS})
    INSERT INTO registers SELECT id, '', zeroblob(5000) FROM ids;
"""
READ_ALL = "SELECT group_concat(writer) FROM registers"


def transact(db, name, rng):
    """Returns what it has read."""
    if rng.random() < 0.4:
        db.execute("BEGIN")
        writers = [
            one(db, f"SELECT writer FROM registers WHERE id = {register}")
            for register in range(REGISTERS)
        ]
        db.execute("COMMIT")
        return "read", ",".join(writers)
    db.execute(rng.choice(["BEGIN", "BEGIN IMMEDIATE", "BEGIN IMMEDIATE"]))
    seen, target = one(db, READ_ALL), rng.randrange(REGISTERS)
    size = 1_500_000 if rng.random() < 0.02 else rng.randrange(9000)
    update = "UPDATE registers SET writer = ?, filler = randomblob(?) WHERE id = ?"
    db.execute(update, (name, size, target))
    db.execute("INSERT INTO commits VALUES (NULL, ?, ?, ?)", (name, target, seen))
    if rng.random() < 0.1:
        db.execute("ROLLBACK")
        return "undone", None
    db.execute("COMMIT")
    return "committed", seen


def work(worker, seed):
    rng, db = random.Random(seed), None
    for count in range(sys.maxsize):
        name, start = f"{worker}.{count}", time.monotonic_ns()
        try:
            if db is None or rng.random() < 0.1:
                db = connect("s", "log=file://log")
                db.execute(f"PRAGMA pagewake_group_commit = {rng.randrange(2)}")
            outcome, seen = transact(db, name, rng)
        except sqlite3.OperationalError as error:
            is_sure = "locked" in str(error) or "Nothing was changed" in last_error()
            outcome, seen = "refused" if is_sure else "unknown", None
            if db is not None and db.in_transaction:
                db.execute("ROLLBACK")
        note("history", name, outcome, seen, start, time.monotonic_ns())


def last_error():
    return one(sqlite3.connect(":memory:"), "SELECT pagewake_last_error()") or ""


def check(history, commits):
    state, turn_of_state, turn_of = [""] * REGISTERS, {"," * (REGISTERS - 1): 0}, {}
    for turn, name, target, seen in commits:
        assert seen == ",".join(state), f"{name} did not read what came before it"
        state[target] = name
        turn_of_state[",".join(state)] = turn_of[name] = turn
    timed = []
    for name, outcome, seen, start, end in history:
        if outcome != "unknown":
            assert (name in turn_of) == (outcome == "committed"), (name, outcome)
        if outcome == "read":
            assert seen in turn_of_state, f"{name} read what was never committed"
            timed.append((start, end, turn_of_state[seen], name))
        elif outcome == "committed":
            timed.append((start, end, turn_of[name], name))
    ends = sorted((end, turn) for _, end, turn, _ in timed)
    reached = ended = 0
    for start, _, turn, name in sorted(timed):
        while ends[ended][0] < start:
            reached, ended = max(reached, ends[ended][1]), ended + 1
        assert turn >= reached, f"{name} missed a commit that had been reported"
    return ",".join(state)


def command_as_owner():
    """It has a connection of its own, and so keeps a real WAL."""
    arguments = [os.environ["PAGEWAKE"], "sql", "s"]
    quiet = subprocess.DEVNULL
    command = subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
    )
    command.stdin.write(b"SELECT count(*) FROM commits;\n")
    command.stdin.flush()
    return command


def run(seed):
    rng = random.Random(seed)
    mode = ["delete", "wal"][seed % 2]
    pagewake(
        "sql", "s", "--log", "file://log", f"PRAGMA journal_mode = {mode}; {SCHEMA}"
    )
    commands = [command_as_owner()]
    wait_until(lambda: os.path.exists("s/socket"))
    workers = [fork(work, n, rng.random()) for n in range(WORKERS)]
    for step in range(KILLS):
        wanted = len(notes("history")) + rng.randrange(5, 40)
        wait_until(lambda wanted=wanted: len(notes("history")) >= wanted)
        time.sleep(rng.random() / 100)
        if step % 2:
            index = rng.randrange(WORKERS)
            kill(workers[index])
            workers[index] = fork(work, WORKERS + step, rng.random())
            continue
        commands.append(command_as_owner())
        # The lock is without a name for a moment, as an owner takes it.
        with suppress(IndexError, ProcessLookupError):
            os.kill(owner_of("s"), rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
    for worker in workers:
        kill(worker)
    for command in commands:
        command.kill()
        command.wait()
    # An owner that was just being started may come late, so this one is certainly the last.
    last = fork(lambda: (connect("s"), note("ready"), signal.pause()))
    wait_until(lambda: notes("ready"))
    owner = owner_of("s")
    os.kill(owner, signal.SIGKILL)
    kill(last)
    wait_until(lambda: not is_running(owner))

    db = connect("second-node", "log=file://log")
    history, commits = notes("history"), db.execute("SELECT * FROM commits").fetchall()
    assert check(history, commits) == one(db, READ_ALL)
    assert one(db, "PRAGMA integrity_check") == "ok"
    assert {"read", "committed"} <= {outcome for _, outcome, *_ in history}


if __name__ == "__main__":
    os.environ["RUST_LOG"] = "off"
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print("seed", seed, file=sys.stderr)
        os.mkdir(str(seed))
        os.chdir(str(seed))
        run(seed)
        os.chdir("..")
        shutil.rmtree(str(seed), ignore_errors=True)
