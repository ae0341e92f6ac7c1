"""The services under kills, damage, a stopped broker, steps of the clock and bursts."""

import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support.agsh import eventually
from support.clock import YEAR, Clock
from support.fixtures import agsh_per_test  # noqa: F401
from support.log import busy, is_intact, left_open, sql
from support.session import Session, kill_broker

SEGMENT_EVENTS = 4096
BUDGET = 10_000_000
BUDGETED = f'extends = ["engineer"]\nbudget.calls = {BUDGET}'


def of_the_broker(agsh, file, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{agsh.services()['broker']}/{file}").read_text())[1])


def test_kills_lose_no_answered_call_and_leave_nothing_open(agsh, tree, seed, figure):
    chance, kills = random.Random(seed), 40
    with Session(agsh, tree(), BUDGETED) as session:
        with busy(session) as answered:
            for _ in range(kills):
                more = len(answered) + chance.randrange(1, 600)
                eventually(lambda more=more: len(answered) > more, "calls are being answered")
                if chance.random() < 0.7:
                    kill_broker(agsh)
                else:
                    agsh.stop(signal.SIGKILL)
                    agsh.runs()
        left = session.result("get_session")["calls_left"]
    eventually(lambda: not agsh.runs(), "the run has ended")
    events = agsh.events()
    ended = [event for event in events if event["kind"] == "call_ended"]
    assert set(answered) <= {event["call_id"] for event in ended if event["outcome"] == "ok"}
    assert not left_open(events) and is_intact(agsh) and left == BUDGET - len(ended)
    assert sum(event["kind"] == "unclean_stop" for event in events) == kills
    figure("kills of the services, and answered calls that are all in the log", (kills, len(answered)))


def test_damage_to_any_event_stops_no_other_run(agsh, tree, seed, figure):
    chance, rounds = random.Random(seed), 20
    with Session(agsh, tree(), BUDGETED) as spared:
        for _ in range(rounds):
            with Session(agsh, tree({"sub/": ""}), BUDGETED) as hit:
                run_id = hit.result("get_session")["run_id"]
                hit.result("set_cwd", path="sub")
                hit.result("write_file", path="a", content="a")
                seq = chance.choice(agsh.events(run_id))["seq"]
                [(body,)] = sql(agsh, "SELECT body FROM events WHERE seq = ?", seq)
                cut = body[: chance.randrange(len(body))] + chance.randbytes(chance.randrange(1, 9))
                sql(agsh, "UPDATE events SET body = ? WHERE seq = ?", cut, seq)
                kill_broker(agsh)
                spared.result("get_session")
                assert f"event {seq} was " in agsh.cli("audit", "verify").stdout
                assert agsh.cli("ps", "--all").returncode == agsh.cli("kill", run_id).returncode == 0
                sql(agsh, "UPDATE events SET body = ? WHERE seq = ?", body, seq)
    assert is_intact(agsh)
    figure("damaged events, each named by verify while another run went on", rounds)


def test_a_damaged_page_stops_no_other_run(agsh, tree, seed, figure):
    chance, rounds, path = random.Random(seed), 10, agsh.state / "log.sqlite"
    with Session(agsh, tree(), BUDGETED) as hit, Session(agsh, tree(), BUDGETED) as spared:
        spared.result("report", text="y" * 4000)
        for _ in range(200):
            hit.result("report", text="x" * 200)
        for _ in range(20):
            spared.result("report", text="y" * 200)
        for _ in range(rounds):
            agsh.stop()
            sql(agsh, "PRAGMA wal_checkpoint(TRUNCATE)")
            places = [found.start() // 1024 * 1024 for found in re.finditer(b"x" * 200, path.read_bytes())]
            place = chance.choice(sorted(set(places))[5:-5])
            with path.open("r+b") as file:
                sound = os.pread(file.fileno(), 1024, place)
                os.pwrite(file.fileno(), bytes(1024), place)
            verified = agsh.cli("audit", "verify")
            assert verified.returncode == 1 and re.search(r"event \d+ cannot be read", verified.stdout), verified
            tail = agsh.cli("audit", "tail")
            assert tail.returncode == 2 and int(tail.stdout.splitlines()[-1].split()[0]) > 440, tail.stderr
            assert len(agsh.runs()) == 2 and agsh.run(tree(), BUDGETED, "true").returncode == 0
            spared.result("get_session")
            agsh.stop()
            with path.open("r+b") as file:
                os.pwrite(file.fileno(), sound, place)
        assert is_intact(agsh)
    figure("zeroed pages of the log, likewise", rounds)


def test_every_command_gives_up_on_a_stopped_broker(agsh, tree, figure):
    with Session(agsh, tree(), BUDGETED) as session:
        run = session.result("get_session")["run_id"]
        commands = ["ps", f"kill {run}", f"pause {run}", f"resume {run}", "audit tail", "audit verify", "audit status"]
        commands += ["requests", "approve a", "refuse a", "revoke a", "secret list", "identity list", "trigger list"]
        commands += ["inbox", "chat show", f"replay {run}", f"learn {run}", f"diff {run} {run}"]
        broker = agsh.services()["broker"]
        os.kill(broker, signal.SIGSTOP)
        started = [agsh.start(*command.split(), stderr=subprocess.PIPE) for command in commands]
        for command, process in zip(commands, started, strict=True):
            assert "broker has not answered for 20 s" in process.communicate(timeout=180)[1], command
            assert process.returncode == 2, command
        agsh.stop()
    figure("commands that gave up on a stopped broker", len(commands))


def test_a_result_says_so_when_the_kernels_reports_are_late(agsh, tree):
    with Session(agsh, tree(), BUDGETED) as session:
        assert "limits_hit" not in session.shell("true")
        enforcer = agsh.services()["enforcer"]
        os.kill(enforcer, signal.SIGSTOP)
        try:
            assert "`denials` may lack some" in session.shell("true")["limits_hit"][0]
        finally:
            os.kill(enforcer, signal.SIGCONT)


def test_a_reader_that_stalls_for_longer_than_the_deadline_is_not_cut_off(agsh, tree):
    with Session(agsh, tree(), BUDGETED) as session:
        for _ in range(1000):
            session.result("report", text="x" * 4000)
    tail = agsh.start("audit", "tail", "--json")
    lines = [tail.stdout.readline()]
    time.sleep(25)
    assert len([*lines, *tail.stdout]) > 2000 and tail.wait() == 0


@pytest.mark.parametrize("across_a_restart", [False, True])
def test_a_clock_that_is_a_year_ahead_makes_retention_drop_nothing(agsh, tree, across_a_restart):
    agsh.configure('retention.max_age = "100s"')
    with Clock(agsh) as clock:
        assert agsh.run(tree(), BUDGETED, "true").returncode == 0
        before = agsh.events()
        clock.set(YEAR)
        if across_a_restart:
            kill_broker(agsh)
        assert agsh.run(tree(), BUDGETED, "true").returncode == 0
        time.sleep(3)
        clock.set(0)
        assert agsh.events()[: len(before)] == before and not agsh.events(kind="log_pruned")
        assert agsh.events()[-1]["time"][:4] > before[0]["time"][:4]


def test_events_from_a_wrong_clock_do_not_hold_retention_up(agsh, tree):
    agsh.configure('retention.max_age = "2s"')
    with Clock(agsh) as clock:
        clock.set(YEAR)
        assert agsh.run(tree(), BUDGETED, "true").returncode == 0
        clock.set(0)
        assert agsh.run(tree(), BUDGETED, "true").returncode == 0
        eventually(lambda: not agsh.events(kind="run_started"), "both runs have aged out")


def test_the_broker_gives_memory_back_after_a_burst(agsh, tree, figure):
    def resident():
        return of_the_broker(agsh, "status", "RssAnon") >> 10

    workspace = tree({"large": "x" * (1 << 20)})
    with Session(agsh, workspace, BUDGETED) as staying:
        before = resident()
        sessions = [Session(agsh, workspace, BUDGETED) for _ in range(6)]
        for session in sessions:
            for index in range(16):
                arguments = {"path": f"copy-{index}", "content": "y" * (1 << 20)}
                session.begin("tools/call", {"name": "write_file", "arguments": arguments})
        for session in sessions:
            assert not any(session.receive()["result"].get("isError") for _ in range(16))
            for _ in range(24):
                session.shell("cat large")
        peak = resident()
        for session in sessions:
            session.close()
        assert peak > before + 64
        eventually(lambda: resident() < before + 8, "the memory is given back")
        staying.result("get_session")
    figure("the broker's heap in MiB before, in and after a burst", (before, peak, resident()))


def is_indexed(agsh):
    """Whether each whole segment is in the search index. The next broker would read any other in the background."""
    [(head,)] = sql(agsh, "SELECT seq FROM head")
    whole = (head + 1) // SEGMENT_EVENTS
    return whole == 0 or sql(agsh, "SELECT count(*) FROM segments", file="search-index.sqlite") == [(whole,)]


def test_a_restart_reads_no_more_after_many_calls_than_after_few(agsh, tree, figure):
    read = {}
    with Session(agsh, tree(), BUDGETED) as session:
        for calls in (1000, 20_000):
            with busy(session) as answered:
                eventually(lambda calls=calls, answered=answered: len(answered) >= calls, "the calls are made")
            behind = "SELECT (SELECT seq FROM head) - value FROM marks WHERE name LIKE '%.checkpoint.through'"
            eventually(lambda behind=behind: any(gap <= 1000 for (gap,) in sql(agsh, behind)), "there is a checkpoint")
            eventually(lambda: is_indexed(agsh), "the search index has caught up")
            agsh.stop()
            for file in agsh.state.glob("*.sqlite"):
                sql(agsh, "PRAGMA wal_checkpoint(TRUNCATE)", file=file.name)
            agsh.runs()
            session.result("get_session")
            read[calls] = of_the_broker(agsh, "io", "rchar") >> 10
    assert read[20_000] < read[1000] + 1024
    figure("KiB that a new broker reads, by the calls of a live run", read)
