"""The log on a real disk that fills, and that loses its power."""

import os
import random
import shutil
import signal
import threading
import time

import pytest

from support.agsh import eventually, populate
from support.children import ask, decide, history
from support.disk import Disk
from support.guest import separate_installation
from support.log import is_intact, left_open
from support.session import Session

MANIFEST = 'extends = ["engineer"]'


@pytest.fixture(scope="module")
def agsh():
    agsh = separate_installation()
    yield agsh
    agsh.stop()


@pytest.fixture
def disk(agsh):
    disk = Disk(agsh.state)
    yield disk
    agsh.stop()
    disk.unmount()


def sleeper(agsh, workspace):
    process = agsh.start("run", *agsh.flags(workspace, MANIFEST), "--", "sh", "-c", "echo $AGSH_RUN_ID; sleep 3000")
    return process.stdout.readline().strip(), process


def first_refusal(session):
    """The write-ahead file has some room of its own."""
    while not (reply := session.call("report", text="x" * 4000)).get("isError"):
        pass
    return reply["structuredContent"]["message"]


def test_a_disk_that_fills_is_warned_of_and_the_reserve_takes_what_ends(agsh, disk, tree):
    workspace = tree()
    run_id, process = sleeper(agsh, workspace)
    with Session(agsh, workspace, MANIFEST) as session, Session(agsh, workspace, MANIFEST) as waiting:
        request = ask(session, {"fs": {"read": ["/srv"]}})["id"]
        decide(agsh, "approve", request)
        waiting.begin_shell("touch begun; until [ -e go ]; do sleep 0.5; done")
        eventually((workspace / "begun").exists, "a call is under way")
        assert not agsh.status()["disk_low"] and not agsh.events(kind="disk_low")

        disk.fill(leave=2 << 20)
        [warning] = eventually(lambda: agsh.events(kind="disk_low"), "the log has a warning")
        assert warning["free_bytes"] < warning["total_bytes"] / 10
        assert "Warning: the log's disk has" in decide(agsh, "audit", "status")

        disk.fill()
        assert "disk is full" in eventually(lambda: "nothing was done" in (it := first_refusal(session)) and it, "so")
        decide(agsh, "revoke", request)
        decide(agsh, "kill", run_id)
        assert process.wait() == 137 and agsh.events(run_id, "run_killed") and history(agsh, request)[-1] == "revoked"
        (workspace / "go").touch()
        assert waiting.receive()["result"]["structuredContent"]["exit_code"] == 0
        assert agsh.run(workspace, MANIFEST, "true").returncode == 125 and agsh.cli("audit", "status").returncode == 1

        disk.empty()
        session.result("get_session")
        assert (agsh.state / "log.reserve").stat().st_blocks * 512 > 2 << 20
    assert is_intact(agsh) and len(agsh.events(kind="disk_low")) == 1


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("as_root", [False, True])
def test_the_services_start_on_a_full_disk_and_read_and_kill(agsh, disk, tree, stop, as_root):
    workspace = tree()
    # More than one batch tells a new broker of.
    sleepers = dict(sleeper(agsh, workspace) for _ in range(5))
    with Session(agsh, workspace, MANIFEST) as session:
        session.begin_shell("touch begun; sleep 3000")
        eventually((workspace / "begun").exists, "a call is under way")
        before = agsh.events()
        agsh.stop(stop)
        session.receive()
        for _ in range(2):
            disk.fill(as_root=as_root)
            assert sleepers.keys() < {run["run_id"] for run in agsh.runs()}
            agsh.stop(stop)
        disk.fill(as_root=as_root)

        assert agsh.events()[: len(before)] == before and is_intact(agsh)
        for run_id, process in sleepers.items():
            decide(agsh, "kill", run_id)
            assert process.wait() == 137
        assert len(agsh.runs()) == 1 and "nothing was done" in first_refusal(session)

        disk.empty()
        eventually(lambda: not session.call("get_session").get("isError"), "calls are taken again")
    assert agsh.run(workspace, MANIFEST, "true").returncode == 0
    eventually(lambda: not left_open(agsh.events()), "every end is logged")
    assert is_intact(agsh)


def cut_power(agsh, disk, sessions):
    """As far as agsh can tell: the disk stops, every process goes, and the records of the runs go."""
    disk.cut_power()
    agsh.stop(signal.SIGKILL)
    for session in sessions:
        session.process.kill()
        session.process.wait()
    shutil.rmtree(agsh.runtime / "runs")
    disk.unmount()
    disk.mount()


def test_a_start_and_a_grant_outlast_a_power_cut_right_after_them(agsh, disk, tree):
    session = Session(agsh, tree(), MANIFEST)
    run_id = session.result("get_session")["run_id"]
    cut_power(agsh, disk, [session])
    assert [event["kind"] for event in agsh.events(run_id) if "run" in event["kind"]] == ["run_started", "run_ended"]

    session = Session(agsh, tree(), MANIFEST)
    request = ask(session, {"fs": {"read": ["/srv"]}})["id"]
    decide(agsh, "approve", request)
    cut_power(agsh, disk, [session])
    assert history(agsh, request) == ["pending", "approved", "expired"]
    assert len(agsh.events(kind="unclean_stop")) == 2 and not left_open(agsh.events())


def test_a_power_cut_takes_only_the_latest_events_and_leaves_a_trace(agsh, disk, tree, seed, figure):
    chance, cuts, oldest_lost = random.Random(seed), 6, 0
    for number in range(1, cuts + 1):
        session = Session(agsh, tree(), MANIFEST)
        run_id, answered = session.result("get_session")["run_id"], {}
        until = time.monotonic() + chance.uniform(3, 8)
        while time.monotonic() < until:
            call_id = session.result("report", text="a step")["call_id"]
            answered[call_id] = time.monotonic()
        cut_at = time.monotonic()
        cut_power(agsh, disk, [session])
        logged = {event["call_id"] for event in agsh.events(run_id, "call_ended") if event["outcome"] == "ok"}
        lost = answered.keys() - logged
        assert max(logged) > 1 and all(call_id > max(logged) for call_id in lost)
        oldest_lost = max([oldest_lost, *(cut_at - answered[call_id] for call_id in lost)])
        assert len(agsh.events(kind="unclean_stop")) == number and not left_open(agsh.events()) and is_intact(agsh)
    figure("power cuts, and the age in seconds of the oldest call that one took", (cuts, round(oldest_lost, 2)))


def test_a_power_cut_leaves_each_file_wholly_old_or_wholly_new(agsh, disk, tree, seed, figure):
    chance, cuts, answered = random.Random(seed), 8, 0
    work = Disk(tree())
    populate(work.path, {"w/a": "0\n" * 50_000, "w/b": "0\n" + "x\n" * 50_000}, "alice")
    os.sync()
    workspace, held = work.path / "w", {"a": 0, "b": 0}
    for _ in range(cuts):
        with Session(agsh, workspace, MANIFEST) as session:
            timer = threading.Timer(chance.uniform(1, 3), work.cut_power)
            timer.start()
            while True:
                name = chance.choice("ab")
                old, new = f"{held[name]}\n", f"{held[name] + 1}\n"
                if name == "a":
                    reply = session.call("write_file", path=name, content=new * 50_000)
                else:
                    reply = session.call("edit_file", path=name, edits=[{"old": old, "new": new}])
                if reply.get("isError"):
                    break
                held[name] += 1
                answered += 1
            timer.join()
        work.unmount()
        work.mount()
        for other, number in held.items():
            lines = (workspace / other).read_text().splitlines()
            assert int(lines[0]) in ([number, number + 1] if other == name else [number])
            assert lines == ([lines[0]] * 50_000 if other == "a" else [lines[0], *["x"] * 50_000])
            held[other] = int(lines[0])
    work.unmount()
    assert answered > cuts
    figure("power cuts among writes, and answered writes that were all whole and kept", (cuts, answered))
