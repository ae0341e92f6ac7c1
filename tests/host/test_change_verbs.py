"""The verbs by which a run lists and undoes its own changes."""

import pytest

from support.changes import ENGINEER, Workspace, snapshot
from support.children import Child
from support.repository import Repository
from support.session import Session

FILES = {"notes": "mine\n", "src/a": "one\n"}


@pytest.fixture
def mcp(agsh, tree):
    with Session(agsh, tree(FILES), ENGINEER + "budget.children = 2") as session:
        yield session


def changes(mcp, workspace):
    listed = mcp.result("list_changes")["changes"]
    return {it["path"].removeprefix(f"{workspace}/"): (it["change"], *it["calls"]) for it in listed}


def test_an_agent_lists_its_calls_and_undoes_them(agsh, mcp, run_user):
    first = snapshot(mcp.workspace)
    mcp.result("write_file", path="src/a", content="two\n")
    second = snapshot(mcp.workspace)
    mcp.shell("rm notes; echo three >>src/a")
    mcp.result("make_dir", path="out")
    assert changes(mcp, mcp.workspace) == {
        "notes": ("removed", "2"),
        "out": ("made", "3"),
        "src/a": ("changed", "1", "2"),
    }
    assert Workspace(agsh, mcp.workspace, run_user).blame()["notes"] == (
        "removed",
        "exec_command rm notes; echo three >>src/a",
    )
    [left] = mcp.result("undo_changes", call="1")["left"]
    assert left["why"] == "call 2 changed it later; undo that first"
    assert len(mcp.result("undo_changes", before="2")["restored"]) == 3 and snapshot(mcp.workspace) == second
    mcp.result("undo_changes", paths=["."])
    assert snapshot(mcp.workspace) == first and changes(mcp, mcp.workspace) == {}
    assert "give `call`" in mcp.error("undo_changes") and "no call 99" in mcp.error("undo_changes", call="99")


def test_an_edit_between_two_calls_is_not_the_runs(agsh, mcp, run_user):
    here = Workspace(agsh, mcp.workspace, run_user)
    mcp.result("write_file", path="src/a", content="the run's")
    here.add({"notes": "edited", "src/a": "edited"})
    mcp.shell("echo ' further' >>src/a")
    assert changes(mcp, mcp.workspace).keys() == {"src/a"}
    assert here.listing()["changed_by_others"] == ["notes", "src/a"]
    assert mcp.result("undo_changes", paths=["."])["left"][0]["why"] == "someone else has changed it since"
    assert (here.read("notes"), here.read("src/a")) == ("edited", "edited")


def test_a_jobs_changes_belong_to_the_call_that_started_it(mcp):
    job = mcp.job("read word; touch late; echo done; read word")
    mcp.result("write_file", path="other", content="")
    mcp.result("write_job", job_id=job, input="\n")
    mcp.result("get_job", job_id=job, until="done", wait_seconds=100)
    assert changes(mcp, mcp.workspace) == {"late": ("made", "1"), "other": ("made", "2")}


def test_a_child_undoes_only_its_own_calls(agsh, mcp, run_user):
    mcp.result("remove_path", path="notes")
    child = Child(mcp, role="engineer")
    child.result("remove_path", path="src/a")
    assert changes(child, mcp.workspace) == {"src/a": ("removed", f"{child.run_id}/1")}
    assert changes(mcp, mcp.workspace).keys() == {"notes", "src/a"}
    assert Workspace(agsh, mcp.workspace, run_user).blame(child.run_id).keys() == {"src/a"}
    child.result("undo_changes", paths=["."])
    assert snapshot(mcp.workspace).keys() == {"src", "src/a"}


def test_a_run_undoes_only_what_it_may_write_itself(agsh, tree, run_user):
    repository = Repository(agsh, tree(), run_user)
    with repository.session() as mcp:
        assert mcp.result("exec_command", argv=["git", "switch", "-q", "other"])["exit_code"] == 0
        done = mcp.result("undo_changes", paths=["code", ".vscode"])
    assert done["restored"] == [f"{repository.path}/code"]
    assert done["left"] == [{"path": f"{repository.path}/.vscode/tasks.json", "why": "this run may not change it"}]
    assert (repository.read("code"), repository.read(".vscode/tasks.json")) == ("first\n", "other\n")
