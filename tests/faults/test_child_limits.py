"""Plans, pipelines and programs wait at the limits on children, and a start that has given up does not happen later."""

import json
import subprocess

from support.agsh import PATIENCE, eventually
from support.plans import ENGINEER, conduct, noted, task, words
from support.session import MANIFEST, Session

NOTE = "echo $0 >> ran"


def test_plans_wait_at_the_limit_on_starts_in_a_minute(installation, tree, figure):
    failed = 0
    for _ in range(2):
        workspace = tree()
        done = conduct(installation, workspace, ENGINEER + task("note", NOTE, for_each=list(range(160))))
        failed += 160 - len(noted(workspace))
    figure("two plans in a row: tasks that failed, of 320", failed)
    assert failed == 0 and done.returncode == 0


def test_a_plan_and_its_tasks_children_wait_at_the_limit_on_live_descendants(installation, tree):
    workspace = tree()
    child = "agsh run --role engineer -- sh -c 'echo $0 >> ran; until test -e go; do sleep 0.3; done'"
    plan = ENGINEER + task("wide", f"for n in $(seq 70); do {child} $n & done; wait")
    plan += task("until full", "until test $(cat ran | wc -l) = 62; do sleep 0.1; done")
    plan += task("next", "echo $0 >> ran; until test -e go; do sleep 0.3; done", after="until full", for_each=[71, 72])
    with installation.start(*words(installation, workspace, plan), stderr=subprocess.PIPE) as running:
        assert any("waiting to start more: a run may have 64 live descendants" in line for line in running.stderr)
        assert len(installation.runs()) <= 65
        (workspace / "go").touch()
        running.communicate(timeout=PATIENCE)
    assert running.returncode == 0 and noted(workspace) == list(range(1, 73))


def test_a_fan_out_waits_for_room_and_a_call_that_gives_up_starts_nothing_later(installation, tree):
    workspace = tree()
    script = json.dumps(f"{NOTE}; until test -e go; do sleep 0.3; done")
    items = f'range(40) | {{argv: ["sh", "-c", {script}, tostring]}}'
    steps = [
        {"tool": "get_session"},
        items,
        {"tool": "for_each", "subtool": "spawn_agent", "args": {"role": "engineer"}},
    ]
    with Session(installation, workspace, MANIFEST) as mcp:
        mcp.begin("tools/call", {"name": "pipeline", "arguments": {"pipeline": steps}})
        eventually(lambda: len(noted(workspace)) == 32, "the run is at its limit")
        assert "32 jobs at once" in mcp.error("spawn_agent", argv=["sh", "-c", NOTE, "99"], role="engineer")
        (workspace / "go").touch()
        children = mcp.receive()["result"]["structuredContent"]["result"]
        assert [mcp.result("wait_agent", run_id=child["run_id"])["exit_code"] for child in children] == [0] * 40
    assert noted(workspace) == list(range(40))


def test_a_spawn_that_is_cancelled_while_it_waits_starts_nothing_later(installation, tree):
    workspace = tree()
    child = "agsh run --role engineer -- sh -c 'echo $0 >> ran; until test -e go; do sleep 0.3; done'"
    with Session(installation, workspace, MANIFEST) as mcp:
        jobs = lambda: [job["running"] for job in mcp.result("list_jobs")["jobs"]]  # noqa: E731
        mcp.job(f"for n in $(seq 64); do {child} $n & done; wait")
        eventually(lambda: len(noted(workspace)) == 64, "the run is at its limit")
        spawn = {"argv": ["sh", "-c", NOTE, "99"], "role": "engineer"}
        assert "64 live descendants" in mcp.refusal("spawn_agent", **spawn)["message"]
        call = mcp.begin("tools/call", {"name": "spawn_agent", "arguments": spawn})
        eventually(lambda: sum(jobs()) == 2, "its caller waits")
        mcp.send({"method": "notifications/cancelled", "params": {"requestId": call}})
        eventually(lambda: sum(jobs()) == 1, "its caller has ended")
        (workspace / "go").touch()
        eventually(lambda: sum(jobs()) == 0, "the children have ended")
    assert noted(workspace) == list(range(1, 65))
