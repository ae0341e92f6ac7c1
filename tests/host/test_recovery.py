"""What a new broker makes of the state that the last one left."""

import json
import os
import shutil
import signal

import pytest

from support.agsh import eventually, is_alive
from support.children import ask, decide, history
from support.fixtures import agsh_per_test  # noqa: F401
from support.log import damage, is_intact, left_open, sql
from support.session import Session, kill_broker

BUDGETED = 'extends = ["engineer"]\nbudget.calls = 1000'


@pytest.mark.parametrize("kind", ["run_started", "call_ended", "run_paused"])
def test_a_damaged_event_costs_only_its_own_run(agsh, tree, kind):
    with Session(agsh, tree(), BUDGETED) as hit, Session(agsh, tree(), BUDGETED) as spared:
        hit_id, before = hit.result("get_session")["run_id"], spared.result("get_session")
        decide(agsh, "pause", hit_id)
        decide(agsh, "resume", hit_id)
        seq = agsh.events(hit_id, kind)[0]["seq"]
        damage(agsh, seq)
        kill_broker(agsh)

        assert spared.result("get_session") == {**before, "calls_left": before["calls_left"] - 1}
        assert f"start a new run: event {seq} in the log is damaged" in hit.error("get_session")
        assert {run["run_id"] for run in agsh.runs()} == {hit_id, before["run_id"]}
        verified = agsh.cli("audit", "verify")
        assert verified.returncode == 1 and f"event {seq} was edited" in verified.stdout
        assert agsh.run(tree(), BUDGETED, "true").returncode == 0
        decide(agsh, "kill", hit_id)
        assert before["run_id"] in decide(agsh, "ps", "--all")

        tail = agsh.cli("audit", "tail", "--json")
        seqs = [json.loads(line)["seq"] for line in tail.stdout.splitlines()]
        assert tail.returncode == 2 and f"event {seq} in the log is damaged" in tail.stderr
        assert seqs == [other for other in range(1, seqs[-1] + 1) if other != seq] and seqs[-1] > seq


def test_a_restart_reads_none_of_the_calls_before_a_runs_checkpoint(agsh, tree):
    with Session(agsh, tree({"sub/": ""}), BUDGETED) as session:
        session.result("set_cwd", path="sub")
        session.result("set_env", name="KEPT", value="1")
        early = [session.result("report", text="a step") for _ in range(3)][-1]["call_id"]
        seqs = [event["seq"] for event in agsh.events() if event.get("verb") == "report"]
        kill_broker(agsh)
        eventually(lambda: sql(agsh, "SELECT 1 FROM marks WHERE name LIKE '%.checkpoint.%'"), "there is a checkpoint")
        before = session.result("get_session")
        for seq in seqs:
            damage(agsh, seq)
        kill_broker(agsh)
        assert session.result("get_session") == {**before, "calls_left": before["calls_left"] - 1}
        assert session.result("report", text="next")["call_id"] == early + 3
    eventually(lambda: not sql(agsh, "SELECT 1 FROM marks WHERE name LIKE 'run.%'"), "its marks are gone")


def test_only_a_stop_without_warning_is_logged_as_one(agsh, tree):
    assert agsh.run(tree(), BUDGETED, "true").returncode == 0
    agsh.stop()
    assert not agsh.events(kind="unclean_stop")
    expected = []
    for service in ["broker", "enforcer"]:
        expected.append((agsh.settle(), False))
        pid = agsh.services()[service]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: not is_alive(pid), "it is gone")
    assert [(it["last_seq"], it["rebooted"]) for it in agsh.events(kind="unclean_stop")] == expected


def test_what_a_reboot_cut_short_is_closed(agsh, tree):
    workspace = tree()
    session = Session(agsh, workspace, BUDGETED)
    granted, pending = (ask(session, {"net": {"http": [{"url": f"https://{n}.example/"}]}})["id"] for n in "ab")
    decide(agsh, "approve", granted)
    session.begin_shell("touch begun; sleep 600")
    eventually((workspace / "begun").exists, "a call is under way")
    [run] = agsh.runs()

    agsh.stop(signal.SIGKILL)
    os.kill(run["pid"], signal.SIGTERM)
    eventually(lambda: not is_alive(run["pid"]), "the run is gone")
    session.close()
    shutil.rmtree(agsh.runtime)
    sql(agsh, "UPDATE marks SET value = value + 1 WHERE name = 'running'")

    events = [event for event in agsh.events() if event["kind"] != "head_signed"]
    assert not left_open(events) and is_intact(agsh)
    assert [event["rebooted"] for event in events if event["kind"] == "unclean_stop"] == [True]
    assert (events[-1]["kind"], events[-1]["reason"], events[-1]["uid"]) == ("run_ended", "unknown", run["uid"])
    assert [history(agsh, request)[-1] for request in (granted, pending)] == ["expired", "abandoned"]
    agsh.stop()
    assert not any(event["run_id"] for event in agsh.events(start=events[-1]["seq"] + 1))
