"""Pausing in the Landlock tier. tests/guest/test_callers.py has the freezer of the bpf tier."""

import signal
from pathlib import Path

from support.agsh import eventually
from support.fixtures import agsh_per_module  # noqa: F401
from support.mcp_client import Mcp

ENGINEER = 'extends = ["engineer"]\n'
# One of its processes has left its session, and its parent.
SCRIPT = "(setsid sleep 600 &); echo $AGSH_RUN_ID; cat"


def states(pid):
    """The state of each process from `pid` down."""
    tasks = Path(f"/proc/{pid}/task").iterdir()
    children = [child for task in tasks for child in (task / "children").read_text().split()]
    own = Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0]
    return [own, *(state for child in children for state in states(child))]


def is_as_listed(run):
    """Whether its processes are stopped just if it is listed as paused."""
    return (set(states(run["pid"])) == {"T"}) == (run["state"] == "paused")


def listed(agsh, run_id):
    return next(run for run in agsh.runs() if run["run_id"] == run_id)


def test_a_pause_stops_every_process_and_outlasts_the_services(agsh, tree):
    with agsh.start("run", *agsh.flags(tree(), ENGINEER), "--", "sh", "-c", SCRIPT) as run:
        run_id = run.stdout.readline().strip()
        worker = listed(agsh, run_id)["pid"]
        for done in (agsh.cli("pause", run_id) for _ in range(2)):
            assert (done.returncode, "SIGSTOP" in done.stderr) == (0, True)
        eventually(lambda: set(states(worker)) == {"T"}, "every process has stopped")
        assert len(states(worker)) >= 3

        agsh.stop(signal.SIGKILL)
        assert (listed(agsh, run_id)["state"], set(states(worker))) == ("paused", {"T"})
        assert agsh.cli("resume", run_id).returncode == 0
        assert "T" not in states(worker)
        assert run.communicate("still here")[0] == "still here"
    assert [event["kind"] for event in agsh.events(run_id)] == ["run_started", "run_paused", "run_resumed", "run_ended"]
    assert run.returncode == 0


def test_a_call_waits_until_its_run_is_resumed(agsh, tree):
    with Mcp(agsh.start("mcp", *agsh.flags(tree(), ENGINEER))) as client:
        run_id = client.result("get_session")["run_id"]
        assert agsh.cli("pause", run_id).returncode == 0
        # This verb needs nothing of the worker, and the list is answered after the call has been passed on.
        call = client.begin("tools/call", {"name": "get_session", "arguments": {}})
        client.request("tools/list", {})
        assert agsh.cli("resume", run_id).returncode == 0
        assert client.receive()["id"] == call
    kinds = [event["kind"] for event in agsh.events(run_id)]
    assert kinds[3:7] == ["run_paused", "run_resumed", "call_started", "call_ended"]


def test_children_pause_and_resume_with_their_parent_and_not_against_it(agsh, tree):
    with Mcp(agsh.start("mcp", *agsh.flags(tree(), ENGINEER))) as client:
        parent = client.result("get_session")["run_id"]
        child = client.result("spawn_agent", argv=["sleep", "600"], role="engineer")["run_id"]
        for action, run_id, status, after in [
            ("pause", child, 0, ["running", "paused"]),
            ("resume", child, 0, ["running", "running"]),
            ("pause", parent, 0, ["paused", "paused"]),
            ("resume", child, 1, ["paused", "paused"]),
            ("resume", parent, 0, ["running", "running"]),
        ]:
            assert (agsh.cli(action, run_id).returncode, [run["state"] for run in agsh.runs()]) == (status, after)
            eventually(lambda: is_as_listed(listed(agsh, child)), "the child's processes agree")


def test_a_paused_run_can_be_killed_and_is_then_among_the_past_ones(agsh, tree):
    with agsh.start("run", *agsh.flags(tree(), ENGINEER), "--", "sh", "-c", SCRIPT) as run:
        run_id = run.stdout.readline().strip()
        assert [agsh.cli(action, run_id).returncode for action in ["pause", "kill"]] == [0, 0]
    assert run.returncode == 137
    for action in ["pause", "resume", "kill"]:
        done = agsh.cli(action, run_id)
        assert (done.returncode, f"no live run `{run_id}`" in done.stderr) == (1, True)
    past = agsh.json_lines("ps", "--all", "--json")[0][-1]
    assert (agsh.runs(), past["run_id"], past["state"], past["ending"]["reason"]) == ([], run_id, "ended", "killed")
