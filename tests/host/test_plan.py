"""Plans: tasks as child runs."""

import json
import os
import pty
import signal
import subprocess

import pytest

from support.agsh import PATIENCE, eventually, is_alive
from support.model import calling
from support.plans import ENGINEER, conduct, noted, task, words
from support.session import pid_in


def test_tasks_run_as_children_in_their_order_and_pass_their_output_on(agsh, model, tree):
    workspace = tree({"m.toml": f'version = 1\nextends = ["engineer"]\n{model.line}'})
    plan = 'manifest = "m.toml"\n' + task("sum up", role="reader", prompt="Sum up.", after=["shout", "list"])
    plan += task("shout", 'echo "$0" | tr a-z A-Z', for_each={"lines_of": "list"}, scope={"word": "${item}"})
    plan += task("list", "printf 'one\\n\\ntwo; x\\n'")
    done = conduct(agsh, workspace, plan)
    expected = "Sum up.\n\nThe task shout [one] gave:\nONE\nThe task shout [two; x] gave:\nTWO; X\nThe task list gave:"
    assert done.returncode == 0 and done.runs["sum up", None]["output"].startswith(expected)
    assert "… list is running" in done.stderr and done.stderr.endswith("agsh: 4 succeeded\n")
    started = {event["run_id"]: event for event in agsh.events(kind="run_started")}
    [parent] = {started[run["run_id"]]["parent_run_id"] for run in done.runs.values()}
    assert started[parent]["command"] == ["agsh", "plan", str(workspace / "plan.toml")]
    assert started[done.runs["shout", "one"]["run_id"]]["scope"] == {"task": "shout", "word": "one"}
    assert "write_file" not in json.dumps(model.orders[0]["tools"]) and len(model.orders) == 1


def test_no_more_run_at_once_than_the_plan_says(agsh, tree):
    # None ends before three have begun.
    script = "touch on$0; until test -e all || test $(ls on* | wc -l) = 3; do sleep 0.05; done;"
    script += "ls on* | wc -l; touch all; sleep 0.2; rm on$0"
    done = conduct(agsh, tree(), ENGINEER + "parallel = 3\n" + task("count", script, for_each=list(range(7))))
    assert done.returncode == 0 and max(int(run["output"]) for run in done.runs.values()) == 3


def test_a_failure_skips_what_waits_for_it_and_nothing_else(agsh, tree):
    plan = ENGINEER + task("writer", role="reviewer", command=["touch", "new"]) + task("next", "true", after="writer")
    plan += task("last", "true", after="next") + task("free", "echo fine") + task("none", "false", for_each=[])
    plan += task("loud", "yes | head -c 2000000")
    workspace = tree()
    done = conduct(agsh, workspace, plan)
    states = {name: run["state"] for (name, _), run in done.runs.items()}
    assert states == {"writer": "failed", "next": "skipped", "last": "skipped", "free": "succeeded", "loud": "failed"}
    assert done.returncode == 1 and not (workspace / "new").exists() and "wrote over 1 MiB" in done.stderr


def test_a_task_that_writes_too_much_is_stopped(agsh, tree):
    plan = ENGINEER + task("out", "yes") + task("err", "yes >&2") + task("no line", "trap '' PIPE; cat /dev/zero")
    plan += task("then quiet", "head -c 1048577 /dev/zero; sleep 999")
    plan += task("at the limits", "yes | head -c 1048576; yes | head -c 16777216 >&2")
    runs = {name: run for (name, _), run in conduct(agsh, tree(), plan).runs.items()}
    within = runs.pop("at the limits")
    assert (within["state"], len(within["output"]), len(within["errors"])) == ("succeeded", 1 << 20, 4096)
    for name, run in runs.items():
        assert (
            run["state"] == "failed" and ("16 MiB of errors" if name == "err" else "1 MiB of output") in run["errors"]
        )
        assert agsh.events(run["run_id"], "run_ended")[0]["reason"] == "killed"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_plan_waits_for_the_services_and_runs_each_task_once(installation, tree, how):
    agsh, workspace = installation, tree()
    script = "echo $0 >> ran; until test -e go; do sleep 0.05; done"
    plan = ENGINEER + "parallel = 2\nbudget.children = 4\n" + task("note", script, for_each=list(range(4)))
    with agsh.start(*words(agsh, workspace, plan), stderr=subprocess.PIPE) as running:
        eventually(lambda: len(noted(workspace)) == 2, "two have started")
        agsh.stop(how)
        (workspace / "go").touch()
        assert any("waiting to start more: agsh's services have stopped" in line for line in running.stderr)
        agsh.runs()
        running.communicate(timeout=PATIENCE)
    assert running.returncode == 0 and noted(workspace) == list(range(4))


def test_the_tasks_share_one_budget(agsh, model, tree):
    model.play(calling("get_session"))
    workspace = tree({"m.toml": f'version = 1\nextends = ["reader"]\n{model.line}'})
    plan = 'manifest = "m.toml"\nparallel = 1\nbudget.tokens = 300\n'
    done = conduct(agsh, workspace, plan + task("think", role="reader", prompt="${item}", for_each=["a", "b"]))
    assert len(model.orders) == 3 and all("budget.tokens = 300" in run["errors"] for run in done.runs.values())


def test_a_plans_engine_is_for_its_tasks(agsh, tree):
    own = tree({"a": "the engine's"})
    manifest = f'version = 1\nextends = ["reader"]\nengine = {{ fs.read = ["{own}"], exec.allow = ["/usr/bin"] }}'
    plan = 'manifest = "m.toml"\n' + task("t", f"cat {own}/a plan.toml", role=[], manifest="m.toml")
    run = conduct(agsh, tree({"m.toml": manifest}), plan).runs["t", None]
    assert run["output"] == "the engine's" and "plan.toml: Permission denied" in run["errors"]


FIRST = task("first", "touch ran")


@pytest.mark.parametrize(
    ("plan", "said"),
    [
        (task("a", "true", after="b") + task("b", "true", after=["first", "a"]), "in a cycle: a → b → a"),
        (task("a", "true", for_each={"lines_of": "a"}), "in a cycle: a → a"),
        (task("a", "true", after="frist"), "did you mean `first`"),
        (task("pusher", "true", role="publisher"), "because of the task pusher: policies/publisher.toml"),
        (task("a", "true", workspace="/srv"), "its parent can read"),
        (task("a", prompt="Go."), "add [model]"),
        (task("a", "true", prompt="Go."), "either `prompt` or `command`"),
        (task("a", "true", role=[]), "granted nothing by default"),
        (task("a", "echo ${item}"), "add `for_each`"),
        (task("a", "true", aftr="first"), "unknown field `aftr`"),
        (task("a", "true", for_each=list(range(256))), "limit of 256 runs"),
        (task("a", "true") + "[budget]\nchildren = 1", "2 runs, over its budget.children"),
        (FIRST, "an earlier task has this name"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_faulty_plan_is_refused_before_anything_starts(agsh, tree, plan, said):
    workspace, before = tree(), agsh.events(kind="run_started")
    done = agsh.cli(*words(agsh, workspace, ENGINEER + FIRST + plan))
    assert done.returncode == 125 and said in done.stderr
    assert agsh.events(kind="run_started") == before and not (workspace / "ran").exists()


def test_a_terminal_shows_what_is_running_and_the_tasks_end_with_the_plan(agsh, tree):
    workspace, (ours, theirs) = tree(), pty.openpty()
    plan = (
        ENGINEER
        + FIRST
        + task("slow", "echo $$ > pid; exec sleep 999", after="first")
        + task("z", "true", after="slow")
    )
    with agsh.start(*words(agsh, workspace, plan), stdin=subprocess.DEVNULL, stderr=theirs) as running:
        shown = b""
        while b"1 succeeded, 1 running, 1 to do" not in shown:
            shown += os.read(ours, 4096)
        pid = pid_in(workspace / "pid")
        running.terminate()
        running.wait(PATIENCE)
    for fd in (ours, theirs):
        os.close(fd)
    assert "✓ first succeeded" in shown.decode() and not is_alive(pid)
    eventually(lambda: agsh.runs() == [], "no run is left")
