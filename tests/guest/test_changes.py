"""Blame and undo with the kernel's events, which tell the run's changes from everyone else's."""

import pytest

from support.changes import ENGINEER, Workspace
from support.children import ask, decide
from support.mcp_client import Mcp
from support.repository import MANIFEST, Repository
from support.web import WebServer, rule, serving

FILES = {"notes": "mine\n", "shared": "", "src/a": "one\n"}


@pytest.fixture
def here(agsh, tree):
    return Workspace(agsh, tree(FILES), "alice")


def session(agsh, here, manifest=ENGINEER):
    return Mcp(agsh.start("mcp", *agsh.flags(here.path, manifest)))


def test_each_event_names_its_call_or_job_and_its_process(agsh, here):
    with serving(WebServer(None)) as server, session(agsh, here, ENGINEER + rule(server.url)) as mcp:
        # The job's process outlives its parent, and works while a later call runs.
        daemon = (
            "mkfifo go done; (setsid sh -c 'read x <go; echo job >>shared; touch late; echo >done' &); echo up; read x"
        )
        job = mcp.result("start_job", argv=["sh", "-c", daemon])["job_id"]
        mcp.result("get_job", job_id=job, until="up", wait_seconds=100)
        mcp.result("write_file", path="shared", content="verb\n")
        script = f"echo >go; read x <done; tee -a shared <notes; curl -sf {server.url}/plain; cat /etc/hostname"
        mcp.result("exec_command", argv=["sh", "-c", script])
        listed = {it["path"].rsplit("/", 1)[1]: it["calls"] for it in mcp.result("list_changes")["changes"]}
        events = agsh.events(mcp.result("get_session")["run_id"])

    def causes(kind, is_meant):
        return [(it["call_id"], it["process"]["name"]) for it in events if it["kind"] == kind and is_meant(it)]

    writers = causes("kernel_allowed", lambda it: it["target"] == f"{here.path}/shared")
    assert writers[0][0] == 3 and writers[-2:] == [(1, "sh"), (4, "tee")]
    assert causes("http_request", lambda _: True) == [(4, "curl")]
    assert causes("kernel_denied", lambda it: it["denial"]["target"] == "/etc/hostname") == [(4, "cat")]
    assert listed["late"] == ["1"] and listed["shared"][-2:] == ["3", "4"]


def test_an_edit_from_outside_while_a_command_runs_is_left_alone(agsh, here):
    script = "sed -i s/one/two/ src/a; sh -c 'echo ready; read x; touch new'; rm shared"
    with agsh.start("run", *agsh.flags(here.path, ENGINEER), "--", "sh", "-c", script) as run:
        assert run.stdout.readline() == "ready\n"
        here.add({"notes": "edited", "mine": ""})
    assert here.blame() == {
        "src/a": ("changed", "sed -i s/one/two/ src/a"),
        "new": ("made", "echo ready; read x; touch new"),
        "shared": ("removed", "rm shared"),
    }
    assert here.listing()["changed_by_others"] == ["mine", "notes"]
    here.undo()
    assert {name: content for name, (_, content) in here.snapshot().items() if content is not None} == {
        "notes": b"edited",
        "mine": b"",
        "shared": b"",
        "src/a": b"one\n",
    }


@pytest.mark.one_kernel("oldest")
def test_a_commit_is_undone(agsh, here):
    repository = Repository(agsh, here.path, "alice", "git init -q -b main --template=; git add src; git commit -qm a")
    before = repository.state(), repository.outside("git show-ref"), here.snapshot()
    here.run("git add -A; git commit -qm b; git switch -qc new; git rm -qr .", manifest=MANIFEST)
    here.undo()
    assert (repository.state(), repository.outside("git show-ref"), here.snapshot()) == before


@pytest.mark.one_kernel("newest")
def test_a_reader_is_recorded_from_its_first_request_and_undoes_only_within_its_rights(agsh, here):
    verbs = '["remove_path", "undo_changes", "request_capability", "get_request"]'
    with session(agsh, here, f'extends = ["base"]\nverbs = {verbs}\nfs.read = ["."]') as mcp:
        grants = [ask(mcp, {"fs": {"write": [name]}})["id"] for name in ["notes", "src"]]
        for grant, name in zip(grants, ["notes", "src/a"], strict=True):
            decide(agsh, "approve", grant)
            mcp.result("remove_path", path=name)
        decide(agsh, "revoke", grants[0])
        done = mcp.result("undo_changes", paths=["."])
    assert done["restored"] == [f"{here.path}/src/a"]
    assert done["left"] == [{"path": f"{here.path}/notes", "why": "this run may not change it"}]
    here.undo()
    assert here.read("notes") == "mine\n"


def test_a_write_through_a_hard_link_is_the_runs(agsh, here):
    before = here.snapshot()
    # Listing the directory again finds the change, of which no event names the path.
    here.run("ln src/a other; sh -c 'echo more >>other; rm other; mv src moved; mv moved src'; ln notes second")
    links = [(it["action"], it["target"]) for it in agsh.events(here.listing()["run_id"], "kernel_allowed")]
    assert links[-2:] == [("link_from", f"{here.path}/notes"), ("link", f"{here.path}/second")]
    here.undo()
    assert here.snapshot() == before
