"""Child runs: what they may be given, what they inherit, and how they end."""

import json
import os
import signal

import pytest

from support import families
from support.agsh import eventually, is_alive
from support.children import Child, ask, decide, history, requests
from support.session import FILES, MANIFEST, Session, kill_broker, pid_in
from support.web import rule

PARENT = (
    MANIFEST
    + 'net.connect = ["*.a.test:443", "127.0.0.1:9"]\nlimits.wall_time = "1h"\nmessages.send = ["root"]\n'
    + rule("https://b.test/api/**", secret="one")
)
BASE = {"extends": ["base"]}


@pytest.fixture(scope="module")
def parent(agsh, tree):
    with Session(agsh, tree(FILES), PARENT, "--scope", "repo:app") as session:
        session.run_id = session.result("get_session")["run_id"]
        yield session


def finish(parent, child):
    return parent.result("wait_agent", run_id=child["run_id"], wait_seconds=100)


def test_a_child_runs_under_its_own_manifest_with_its_parents_scope_and_limits(agsh, parent):
    script = "cat a; echo x >new; exit 3"
    done = finish(parent, child := parent.result("spawn_agent", argv=["sh", "-c", script], role="reviewer"))
    assert (done["running"], done["exit_code"]) == (False, 3) and done["output"].startswith("text")
    assert "Read-only file system" in done["output"] and not (parent.workspace / "new").exists()
    started = agsh.events(child["run_id"], "run_started")[0]
    assert (started["parent_run_id"], started["scope"]) == (parent.run_id, {"repo": "app"})
    assert json.loads(started["manifest"])["limits"]["wall_time_seconds"] == 3600


def test_a_parent_is_told_how_much_of_a_childs_output_is_no_longer_kept(parent):
    for size, lost in [(1 << 20, None), ((1 << 20) + 5, 5)]:
        child = parent.result("spawn_agent", argv=["sh", "-c", f"yes | head -c {size}"], role="reviewer")
        eventually(lambda child=child: not finish(parent, child)["running"], "the child has ended")
        assert finish(parent, child).get("lost") == lost


def test_a_child_inherits_denies_and_no_grant(parent):
    child = Child(parent, manifest={**BASE, "fs": {"read": ["."]}}, scope={"step": "1"})
    assert child.result("read_file", path=".env.example")["content"] == "sample"
    assert 'fs.deny "**/.env*"' in child.refusal("read_file", path=".env")["rule"]
    assert "write_file" not in child.result("get_capabilities")["verbs"]
    assert child.result("get_session")["scope"] == {"repo": "app", "step": "1"}


def http(**changes):
    return {"net": {"http": [{"url": "https://b.test/api/a", "secret": "one", **changes}]}}


@pytest.mark.parametrize(
    ("inside", "beyond", "example"),
    [
        ({"fs": {"read": ["sub"]}}, {"fs": {"read": ["/srv"]}}, "read of /srv"),
        ({"fs": {"write": ["sub"]}}, {"fs": {"write": ["/usr/share"]}}, "write of /usr/share"),
        ({"exec": {"allow": ["/usr/bin/env"]}}, {"exec": {"allow": ["/usr/include"]}}, "exec of /usr/include"),
        ({"net": {"connect": ["x.a.test:443"]}}, {"net": {"connect": ["**.a.test:443"]}}, "any.any.a.test:443"),
        ({"net": {"connect": ["127.0.0.1:9"]}}, {"net": {"listen": ["127.0.0.1:9"]}}, "listen on 127.0.0.1:9"),
        (http(), http(secret="two"), "GET https://b.test/api/a with the secret two"),
        (http(methods=["HEAD"]), http(methods=["POST"]), "POST https://b.test/api/a"),
        # This tier would open the port, and not hold the deny.
        ({}, {"net": {"connect": ["c.test:22"], "deny": ["c.test:22"]}}, "connect to c.test:22"),
        ({"verbs": ["report"]}, {"verbs": ["read_messages"]}, "calls of read_messages"),
        ({"limits": {"wall_time": "1m"}}, {"limits": {"wall_time": "2h"}}, "limits.wall_time above 3600s"),
        ({"messages": {"send": ["root"]}}, {"messages": {"send": ["daemon"]}}, "messages to daemon"),
    ],
)
def test_a_manifest_beyond_the_parents_is_refused_with_an_example(parent, inside, beyond, example):
    argv = ["agsh", "--version"]
    refusal = parent.refusal("spawn_agent", argv=argv, manifest={**BASE, **beyond})
    assert refusal["operation"] == "spawn" and example in refusal["message"]
    assert finish(parent, parent.result("spawn_agent", argv=argv, manifest={**BASE, **inside}))["exit_code"] == 0


def test_a_workspace_or_scope_beyond_the_parents_is_refused(parent):
    for beyond, cause in [({"workspace": "/var"}, "parent can read"), ({"scope": {"repo": "b"}}, "another repo")]:
        assert cause in parent.refusal("spawn_agent", argv=["true"], role="reader", **beyond)["message"]
    child = parent.result("spawn_agent", argv=["cat", "b"], role="reviewer", workspace="sub")
    assert finish(parent, child)["output"] == "inner"


def test_agsh_run_inside_a_run_starts_a_child_if_the_run_may_have_one(agsh, tree):
    script = "agsh run --role reviewer -- cat a && agsh run --role rust -- true"
    done = agsh.run(tree(FILES), MANIFEST, "sh", "-c", script)
    assert (done.returncode, done.stdout) == (125, "text") and "goes beyond the parent" in done.stderr
    done = agsh.run(tree(FILES), f"autonomy = 1\n{MANIFEST}", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (125, "") and "spawn_agent" in done.stderr


def test_children_spend_the_parents_budgets_even_after_they_and_the_broker_are_gone(agsh, tree):
    with Session(agsh, tree(), MANIFEST + "budget = { calls = 100, children = 2 }") as parent:
        child = Child(parent, role="engineer")
        grandchild = child.result("spawn_agent", argv=["true"], role="engineer")
        assert child.result("wait_agent", run_id=grandchild["run_id"])["exit_code"] == 0
        assert "budget.children (2)" in child.refusal("spawn_agent", argv=["true"], role="engineer")["message"]
        parent.result("kill_process", job_id=child.job_id)
        eventually(lambda: agsh.events(child.run_id, "run_ended"), "the child has ended")
        left = parent.result("get_session")["calls_left"]
        assert left == 100 - len(agsh.events(child.run_id, "call_ended")) - len(parent.events(agsh, "call_ended")) + 1
        kill_broker(agsh)
        assert parent.result("get_session")["calls_left"] == left - 2
        assert "budget.children" in parent.refusal("spawn_agent", argv=["true"], role="engineer")["message"]
        assert not parent.result("wait_agent", run_id=child.run_id)["running"]


@pytest.mark.parametrize("services", ["alive", "dead"])
def test_descendants_pause_and_end_with_their_parent(install, tree, services):
    agsh, workspace = install(), tree()
    nested = "agsh run --role engineer -- " * 2 + "sh -c 'echo $$ >pid; exec sleep 1000'"
    with agsh.start("run", *agsh.flags(workspace, MANIFEST), "--", "sh", "-c", f"{nested} & read line") as run:
        pid, order = pid_in(workspace / "pid"), [run["run_id"] for run in agsh.runs()]
        for word, state in [("pause", "paused"), ("resume", "running")]:
            decide(agsh, word, order[0])
            assert [run["state"] for run in agsh.runs()] == [state] * 3
        if services == "dead":
            agsh.stop(signal.SIGKILL)
        run.stdin.close()
    eventually(lambda: not is_alive(pid), "the grandchild has ended")
    eventually(lambda: agsh.runs() == [], "no run is left")
    assert [event["run_id"] for event in agsh.events(kind="run_ended")] == order[::-1]


@pytest.mark.parametrize("kind", families.KINDS)
def test_descendants_of_a_killed_run_are_logged_as_killed(installation, tree, kind):
    caller, runs = families.start(installation, tree(), kind)
    decide(installation, "kill", runs[0])
    assert families.endings(installation, caller, runs) == [("killed", None)] * len(runs)


def test_a_child_is_killed_with_a_parent_whose_time_is_up(agsh, tree):
    with Session(agsh, tree(), MANIFEST + 'limits.wall_time = "3s"') as parent:
        runs = [parent.result("get_session")["run_id"]]
        runs.append(parent.result("spawn_agent", argv=["sleep", "999"], role="engineer")["run_id"])
        eventually(lambda: agsh.events(runs[0], "run_ended"), "its time is up")
    assert [agsh.events(run, "run_ended")[0]["reason"] for run in runs] == ["wall_time", "killed"]


def test_only_a_child_whose_caller_alone_has_gone_is_logged_so(agsh, tree):
    with Session(agsh, tree()) as parent:
        kept = parent.result("spawn_agent", argv=["sleep", "999"], role="engineer")
        parent.job("agsh run --role engineer -- sh -c 'touch up; exec sleep 999' & echo $! > pid; wait")
        eventually((parent.workspace / "up").exists, "the child has started")
        left = agsh.runs()[-1]
        os.kill(pid_in(parent.workspace / "pid"), signal.SIGKILL)
        eventually(lambda: agsh.events(left["run_id"], "run_ended"), "the child has ended")
    reasons = [agsh.events(child["run_id"], "run_ended")[0]["reason"] for child in (left, kept)]
    assert reasons == ["client_gone", "killed"]


def test_a_child_ends_with_its_parent_even_if_its_caller_lives_on(install, tree):
    agsh, workspace = install(), tree()
    # Killing the worker leaves its processes alone in this tier, and the caller waits for the child.
    script = "agsh run --role engineer -- sh -c 'echo $$ >pid; exec sleep 1000' & wait"
    with agsh.start("run", *agsh.flags(workspace, MANIFEST), "--", "sh", "-c", script):
        pid, worker = pid_in(workspace / "pid"), agsh.runs()[0]["pid"]
        agsh.stop(signal.SIGKILL)
        os.kill(worker, signal.SIGKILL)
    eventually(lambda: not is_alive(pid), "the child has ended")


def test_a_child_cannot_collect_a_standing_approval_by_having_the_same_manifest(install, tree):
    agsh, workspace, more = install(), tree(), {"net": {"http": [{"url": "https://c.test"}]}}
    with Session(agsh, workspace, 'extends = ["engineer"]') as trusted:
        decide(agsh, "approve", ask(trusted, more)["id"], "--standing", "1h")
        digest = trusted.result("get_capabilities")["manifest_sha256"]
    with Session(agsh, workspace, 'extends = ["engineer"]\nfs.read = ["/srv"]') as other:
        child = Child(other, role="engineer")
        assert child.result("get_capabilities")["manifest_sha256"] == digest
        assert ask(child, more)["status"] == "pending"
        assert f"child of {other.result('get_session')['run_id']}" in decide(agsh, "requests")


def test_a_parent_answers_its_child_only_from_what_it_holds(agsh, parent):
    child = Child(parent, manifest={**BASE, "verbs": ["request_capability", "get_request"]})
    held, unheld = ask(child, {"verbs": ["report"]})["id"], ask(child, {"verbs": ["read_messages"]})["id"]
    waiting = parent.result("wait_agent", run_id=child.run_id, offset=child.offset, wait_seconds=100)
    assert waiting["running"] and [request["id"] for request in waiting["requests"]] == [held, unheld]
    assert "calls of read_messages" in parent.refusal("grant_child", id=unheld)["message"]
    assert parent.result("grant_child", id=unheld, refuse=True)["status"] == "refused"
    child.refusal("report", text="Before.")
    assert parent.result("grant_child", id=held, seconds=100)["status"] == "approved"
    assert child.result("report", text="After.") and requests(agsh)[held]["decided_by"] == f"run {parent.run_id}"


def test_what_a_child_has_of_a_grant_ends_with_that_grant(agsh, parent):
    more = {"net": {"http": [{"url": "https://c.test/a"}]}}
    own = ask(parent, more)["id"]
    decide(agsh, "approve", own, "--for", "1h")
    born_with, given = (
        Child(parent, role="base", manifest=more),
        Child(parent, role="reader", manifest={"verbs": ["request_capability", "get_capabilities"]}),
    )
    lent = parent.result("grant_child", id=ask(given, more)["id"], seconds=7200)
    assert lent["until"][:16] <= requests(agsh)[own]["until"][:16]
    holds = lambda: ["net.http" in child.result("get_capabilities")["rules"] for child in (born_with, given)]  # noqa: E731
    assert holds() == [True, True]
    decide(agsh, "revoke", own)
    assert holds() == [False, False]
    eventually(lambda: history(agsh, born_with.run_id) == ["approved", "revoked"], "the log has it")
