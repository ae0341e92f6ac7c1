"""The file verbs, jobs and quotas where the kernel decides. tests/host has the rest of their behaviour."""

import os

import pytest

from support.agsh import PATIENCE
from support.children import ask, decide
from support.mcp_client import Mcp

pytestmark = pytest.mark.slow("newest")

MANIFEST = """extends = ["engineer"]
fs.deny = ["**/.env", "nest/key"]
limits = { memory = "96MiB", processes = 24, call_memory = "128MiB" }
"""
FILES = {"a": "one\r\ntwo\r\n", ".env": "two", "nest/key": "", "nest/z": "", "sub/b": "two"}
EDIT = [{"old": "two", "new": "2\n3"}]


@pytest.fixture(scope="module")
def mcp(agsh, tree):
    workspace = tree(FILES)
    with Mcp(agsh.start("mcp", *agsh.flags(workspace, MANIFEST))) as mcp:
        mcp.workspace = workspace
        yield mcp


def start(mcp, script):
    job_id = mcp.result("start_job", argv=["sh", "-c", script])["job_id"]
    return mcp.result("get_job", job_id=job_id, until="ready", wait_seconds=PATIENCE)


def test_the_file_verbs_work_and_meet_the_kernels_denials(mcp):
    root = mcp.workspace
    found = mcp.result("search_text", pattern="two")
    assert ([line["path"] for line in found["matches"]], found["skipped"]) == ([f"{root}/a", f"{root}/sub/b"], 2)
    os.setxattr(root / "a", "user.note", b"kept")
    inode = (root / "a").stat().st_ino
    mcp.result("edit_file", path="a", edits=EDIT)
    assert ((root / "a").read_bytes(), os.getxattr(root / "a", "user.note")) == (b"one\r\n2\r\n3\r\n", b"kept")
    assert (root / "a").stat().st_ino != inode
    for verb, arguments in [
        ("edit_file", {"path": ".env", "edits": EDIT}),
        ("file_info", {"path": ".env"}),
        ("make_dir", {"path": "sub/.env"}),
        ("move_path", {"path": ".env", "to": "plain"}),
        ("move_path", {"path": "nest", "to": "elsewhere"}),
        ("remove_path", {"path": "nest", "recursive": True}),
    ]:
        assert "fs.deny" in mcp.refusal(verb, **arguments)["rule"], verb
    assert sorted(os.listdir(root)) == [".env", "a", "nest", "sub"] and (root / "nest/z").exists()
    assert "vanishes" in mcp.refusal("move_path", path="sub", to="/tmp/sub")["message"]
    mcp.result("write_file", path="/tmp/sub/b", content="two")
    steps = [
        {"tool": "list_dir", "args": {"path": "/tmp/sub"}},
        {"tool": "for_each", "subtool": "read_file"},
        ".[].content",
    ]
    assert mcp.result("pipeline", pipeline=steps)["result"] == "two"
    mcp.result("exec_command", argv=["ln", "/tmp/sub/b", "/tmp/sub/c"])
    mcp.result("move_path", path="/tmp/sub", to="moved")
    assert ((root / "moved/b").read_text(), (root / "moved/c").stat().st_nlink) == ("two", 2)
    assert mcp.result("remove_path", path="moved", recursive=True)["removed"] == 3


def test_a_file_is_replaced_in_one_step_and_the_log_names_only_that_file(agsh, tree):
    root, outside = tree({"a": "old", "linked": "old", "open": "old"}), tree({"only": "old", "denied": "old"})
    os.link(root / "linked", outside / "cached")
    os.setxattr(root / "a", "user.note", b"kept")
    (root / "a").chmod(0o640)
    manifest = f'extends = ["engineer"]\nfs.write = ["{outside}/only"]\nfs.read = ["{outside}"]'
    with Mcp(agsh.start("mcp", *agsh.flags(root, manifest))) as mcp, open(root / "a") as reader:
        run_id = mcp.result("get_session")["run_id"]
        written = [root / "a", root / "linked", root / "made", outside / "only"]
        for path in written:
            mcp.result("write_file", path=str(path), content="one two")
            mcp.result("edit_file", path=str(path), edits=EDIT)
        assert (reader.read(), (outside / "cached").read_text()) == ("old", "old")
        with open(root / "open", "a"):
            assert "open for writing" in mcp.refusal("write_file", path="open", content="")["message"]
        refused = [str(outside / "denied"), str(outside / "absent"), f"{root}/.envrc"]
        assert [mcp.refusal("write_file", path=path, content="")["target"] for path in refused] == refused
        # A later grant of a directory lets a file be replaced, and one of the file alone brings no denial.
        later = tree({"a": "old"})
        asked = ask(mcp, {"fs": {"write": [str(later), str(outside / "denied")]}})
        decide(agsh, "approve", asked["id"], "--for", "1h")
        inode = (later / "a").stat().st_ino
        for path in [later / "a", outside / "denied"]:
            mcp.result("write_file", path=str(path), content="one 2\n3")
            written.append(path)
    assert (later / "a").stat().st_ino != inode
    assert [path.read_text() for path in written] == ["one 2\n3"] * 6
    assert ((root / "a").stat().st_mode & 0o777, os.getxattr(root / "a", "user.note")) == (0o640, b"kept")
    assert sorted(os.listdir(root)) == ["a", "linked", "made", "open"]
    passes = [event for event in agsh.events(run_id, "kernel_allowed") if event["operation"] == "write"]
    assert {event["target"] for event in passes} == set(map(str, [*written, root / "open"]))
    assert {event["action"] for event in passes if event["target"] == f"{root}/a"} == {"open", "rename_to"}
    assert [denial["target"] for denial in agsh.denials(run_id)] == refused


def test_a_jobs_daemon_has_its_denials_listed_and_is_killed_with_it(mcp):
    job = start(mcp, "(setsid sh -c 'sleep 1; cat .env; echo ready; exec sleep 999' &)")
    assert [denial["target"] for denial in job["denials"]] == [f"{mcp.workspace}/.env"]
    assert not mcp.result("kill_process", job_id=job["job_id"])["running"]
    search = mcp.result("exec_command", argv=["pgrep", "sleep"])
    assert (search["exit_code"], search["denials"]) == (1, [])


@pytest.mark.parametrize(
    ("limit", "script"),
    [
        (
            "processes",
            "perl -e '$| = 1; while (defined($pid = fork)) { sleep 999 unless $pid } print qq(ready); sleep 999'",
        ),
        ("memory", "exec 3> /tmp/fill; rm /tmp/fill; head -c 91M /dev/zero >&3; echo ready; exec sleep 999"),
    ],
)
def test_a_run_whose_cgroup_is_full_can_only_free_something(mcp, limit, script):
    job = start(mcp, script)
    assert mcp.refusal("read_file", path="a")["rule"].startswith(f"limits.{limit}")
    assert not mcp.result("kill_process", job_id=job["job_id"])["running"]
    assert mcp.result("exec_command", argv=["true"])["exit_code"] == 0


def test_call_memory_is_measured_in_the_runs_own_proc(agsh, tree):
    with Mcp(agsh.start("mcp", *agsh.flags(tree(), 'extends = ["reviewer"]\nlimits.call_memory = "16MiB"'))) as mcp:
        assert "limits_hit" not in mcp.result("exec_command", argv=["sleep", "1"])
        done = mcp.result("exec_command", argv=["tail", "/dev/zero"])
    assert (done["exit_code"], done["denials"]) == (137, []) and "limits.call_memory" in done["limits_hit"][0]
