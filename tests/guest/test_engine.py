"""Engines, the loop, plans and triggers under the kernel's hooks, with a scripted model."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from support import families, plans
from support.agsh import eventually
from support.children import decide
from support.model import Turn, calling, scripted_model
from support.triggers import Triggers

pytestmark = [pytest.mark.long, pytest.mark.slow("oldest")]

ENGINEER = 'extends = ["engineer"]\n'


@pytest.fixture(scope="module")
def model():
    with scripted_model() as server:
        yield server


@pytest.fixture
def started(agsh):
    """Gives the runs that have started since the test did. The whole log would take long to read."""
    start = agsh.status()["head_seq"] + 1
    return lambda: [event["run_id"] for event in agsh.events(kind="run_started", start=start)]


def denied(agsh, run_id):
    return {(denial["operation"], denial["target"]) for denial in agsh.denials(run_id)}


def test_an_engine_has_the_verbs_and_the_model_and_no_other_way_out(agsh, model, tree, started):
    workspace = tree({"a": "text"})
    model.play(calling("exec_command", argv=["cat", "a"]), Turn(lambda order: order["messages"][-1]["content"]))
    script = f"cat a; echo > /dev/tcp/127.0.0.1/{model.port}; echo > /dev/tcp/example.org/443; agsh agent Read."
    done = agsh.run(workspace, ENGINEER + model.line + 'engine.exec.allow = ["/usr/bin"]', "bash", "-c", script)
    assert json.loads(done.stdout)["stdout"] == "text" and len(model.requests) == 2
    run, engine = started()[-2:]
    assert denied(agsh, engine) == {("read", f"{workspace}/a"), ("connect", f"127.0.0.1:{model.port}")}
    assert all(lookup["denial"] for lookup in agsh.events(engine, "name_lookup")) and denied(agsh, run) == set()
    assert "example.org" in done.stderr and agsh.runs() == []


@pytest.mark.parametrize("kind", ["grandchild", "engine"])
def test_descendants_of_a_killed_run_are_logged_as_killed(agsh, tree, kind):
    caller, runs = families.start(agsh, tree(), kind)
    decide(agsh, "kill", runs[0])
    assert families.endings(agsh, caller, runs) == [("killed", None)] * len(runs)


def test_a_plan_waits_for_the_services_and_its_tasks_are_killed_with_it(agsh, tree):
    workspace = tree()
    plan = plans.ENGINEER + plans.task("first", "echo 1 >> ran; until test -e go; do sleep 0.5; done")
    plan += plans.task("second", "echo 2 >> ran; exec sleep 999", after="first")
    caller = agsh.start(*plans.words(agsh, workspace, plan), stderr=subprocess.PIPE)
    eventually(lambda: plans.noted(workspace), "the first has started")
    agsh.stop(signal.SIGKILL)
    (workspace / "go").touch()
    assert any("waiting to start more" in line for line in caller.stderr)
    agsh.runs()
    eventually(lambda: plans.noted(workspace) == [1, 2], "the second has started")
    runs = [run["run_id"] for run in agsh.runs()]
    decide(agsh, "kill", runs[0])
    assert families.endings(agsh, caller, runs) == [("killed", None)] * 2


@pytest.mark.one_kernel("newest")
def test_a_trigger_runs_a_plan_as_its_user_with_the_groups_that_are_still_theirs(agsh, tree, started):
    plan = 'version = 1\n[[task]]\nname = "t"\nrole = "reviewer"\ncommand = ["sh", "-c", "id -nG; touch new"]\n'
    workspace, groups = tree({"plan.toml": plan}), Path("/etc/group")
    before, triggers = groups.read_text(), Triggers(agsh, workspace, ENGINEER)
    groups.write_text(before + "kept:*:2201:alice\nleft:*:2202:alice\n")
    triggers.add("job", "--webhook", "--plan", workspace / "plan.toml")
    groups.write_text(before + "kept:*:2201:alice\nleft:*:2202:\njoined:*:2203:alice\n")
    triggers.do("fire", "job")
    last = triggers.last("job")
    groups.write_text(before)
    assert last["exit_code"] == 1 and "\nalice kept\n" in last["output"] and not (workspace / "new").exists()
    assert ("write", f"{workspace}/new") in denied(agsh, started()[-1])
    [warrant] = agsh.state.glob("warrants/2001/*")
    assert [(path.owner(), path.stat().st_mode & 0o77) for path in (warrant, *warrant.parents[:2])] == [("root", 0)] * 3
    triggers.do("remove", "job")
