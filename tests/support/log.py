"""Keeps an installation's log busy, damages it, and checks it."""

import contextlib
import resource
import sqlite3
import subprocess
import threading

from support.agsh import PATIENCE


def is_intact(agsh):
    return agsh.cli("audit", "verify").returncode == 0


def sql(agsh, statement, *values, file="log.sqlite"):
    """Runs one statement on the log or its index, behind the broker's back."""
    with contextlib.closing(sqlite3.connect(agsh.state / file, timeout=PATIENCE)) as db, db:
        return db.execute(statement, values).fetchall()


def damage(agsh, seq):
    sql(agsh, "UPDATE events SET body = x'ffffff' WHERE seq = ?", seq)


@contextlib.contextmanager
def busy(session):
    """Makes calls without pause. It gives the list to which the id of each call that succeeds is added."""
    answered, done = [], threading.Event()

    def call():
        while not done.is_set():
            reply = session.call("report", text="a step")
            answered.extend([] if reply.get("isError") else [reply["structuredContent"]["call_id"]])

    caller = threading.Thread(target=call)
    caller.start()
    try:
        yield answered
    finally:
        done.set()
        caller.join()


@contextlib.contextmanager
def no_room(agsh):
    """The broker can write no byte of any file. Its own user may see to that, with no capability."""
    owner, script = (
        agsh.state.stat(),
        "import resource as r, sys; r.prlimit(int(sys.argv[1]), 1, (int(sys.argv[2]), -1))",
    )
    as_owner = {"user": owner.st_uid, "group": owner.st_gid}
    command = ["/usr/bin/python3", "-Sc", script, str(agsh.services()["broker"])]
    subprocess.run([*command, "0"], check=True, **as_owner)
    try:
        yield
    finally:
        subprocess.run([*command, str(resource.RLIM_INFINITY)], check=True, **as_owner)


def left_open(events):
    """The runs and calls that have a start and no end."""
    found = set()
    for event in events:
        what, _, step = event["kind"].partition("_")
        if what in ("run", "call") and step in ("started", "ended"):
            found ^= {(event["run_id"], event.get("call_id"))}
    return found
