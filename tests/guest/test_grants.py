"""Live grants and children, as the kernel holds them."""

import json
import signal
import socket
import subprocess
import time
from datetime import datetime
from pathlib import Path

import pytest

from support.agsh import eventually
from support.children import ask, decide, history, requests
from support.mcp_client import Mcp
from support.probe import COMMAND, VERBS, Probe, request

pytestmark = pytest.mark.long

MANIFEST = """extends = ["base"]
exec.allow = ["/usr/bin"]
fs.write = ["${workspace}"]
fs.deny = ["**/.env"]
"""
CHILD = 'version = 1\nextends = ["base"]\nexec.allow = ["/usr/bin"]\nfs.read = ["{}"]'


@pytest.fixture(scope="module")
def outside(tree):
    """A directory that no manifest grants, and a server that none does."""
    with socket.create_server(("127.0.0.1", 0), backlog=100) as server:
        yield tree({"doc": "text", "later": "text", "tool": "#!/bin/sh\n"}), server.getsockname()[1]


@pytest.mark.one_kernel("oldest")
def test_a_refusals_text_has_the_request_that_lifts_it(agsh, tree, outside):
    doc, workspace = outside[0] / "doc", tree({".env": "text"})
    with Mcp(agsh.start("mcp", *agsh.flags(workspace, MANIFEST))) as mcp:
        [of_a_command] = mcp.result("exec_command", argv=["cat", str(doc)])["denials"]
        for refusal in [of_a_command, mcp.refusal("read_file", path=".env")]:
            text = refusal["message"].split("call request_capability with ")[1]
            asked = mcp.result("request_capability", **json.JSONDecoder().raw_decode(text)[0])
            decide(agsh, "approve", asked["id"], user="dave")
            assert "new run" not in refusal["message"] and mcp.result("read_file", path=refusal["target"])


@pytest.mark.slow("newest")
def test_denied_requested_approved_allowed_services_killed_expired_denied(agsh, tree, outside):
    directory, port = outside
    actions = [
        f"read('{directory}/doc')",
        f"spawn('{directory}/tool')",
        f"socket.create_connection(('127.0.0.1', {port}))",
    ]
    wanted = {"fs": {"read": [f"{directory}/doc"]}, "exec": {"allow": [f"{directory}/tool"]}}
    with Probe(agsh, tree({"child.toml": CHILD.format(directory / "doc")}), MANIFEST) as run:
        assert run.attempt(VERBS) == "ok"
        assert [run.attempt(action) for action in actions] == ["EACCES"] * 3
        asked = request(run, {**wanted, "net": {"connect": [f"127.0.0.1:{port}"]}})
        longer = request(run, {"fs": {"read": [f"{directory}/later"]}})
        assert [denial["operation"] for denial in requests(agsh)[asked]["denials"]] == ["read", "exec", "connect"]
        decide(agsh, "approve", longer, "--for", "1h", user="dave")

        # Long enough for a slow guest to start a child in.
        decide(agsh, "approve", asked, "--for", "40s", user="dave")
        assert [run.attempt(action) for action in actions] == ["ok"] * 3
        assert run.attempt(f"child = start('agsh', 'run', '--manifest', 'child.toml', '--', *{COMMAND!r})") == "ok"
        child_reads = f"talk(child, ['', {actions[0]!r}])"
        assert run.value(child_reads) == {"value": "text"}
        until = datetime.fromisoformat(requests(agsh)[asked]["until"]).timestamp()

        agsh.stop(signal.SIGKILL)
        assert run.attempt(actions[0]) == "ok"
        time.sleep(max(0, until + 1 - time.time()))
        assert [run.attempt(action) for action in actions] == ["EACCES"] * 3
        assert run.value(child_reads) == {"errno": "EACCES"}
        assert run.attempt(f"read('{directory}/later')") == "ok" and agsh.services() == {}

        events = agsh.events(run.run_id)
        decide(agsh, "revoke", longer, user="alice")
        assert run.attempt(f"read('{directory}/later')") == "EACCES"
    steps = []
    for event in sorted(events, key=lambda event: event["time"]):
        if event["kind"] == "request_changed" and event["request"]["id"] == asked:
            steps.append(event["request"]["status"])
        elif event.get("denial", event) and event.get("denial", event).get("target") == f"127.0.0.1:{port}":
            steps.append((event["kind"], event.get("denial", event)["rule"].split(":")[0]))
    denied = ("kernel_denied", "no rule grants this")
    assert steps == [denied, "pending", "approved", ("kernel_allowed", f"grant {asked}"), "expired", denied]
    assert history(agsh, longer, run.run_id) == ["pending", "approved", "revoked"]


def tables():
    dump = subprocess.check_output(["bpftool", "map", "dump", "pinned", "/sys/fs/bpf/agsh/v1/TABLES"], text=True)
    return dump.count("key:")


@pytest.mark.slow("newest")
def test_an_approval_overrides_a_deny_that_it_names_and_never_the_floor(agsh, tree):
    before, workspace = tables(), tree({".env": "one", "sub/.env": "two"})
    Path("/home/alice/.netrc").write_text("floor")
    with Mcp(agsh.start("mcp", *agsh.flags(workspace, MANIFEST))) as mcp:
        named = mcp.result("request_capability", **mcp.refusal("read_file", path=".env")["request"]["args"])["id"]
        assert requests(agsh)[named]["rights"][1].startswith("# overrides ")
        decide(agsh, "approve", named)
        decide(agsh, "approve", ask(mcp, {"fs": {"read": ["/"]}})["id"])
        assert mcp.result("read_file", path=".env")["content"] == "one"
        assert mcp.result("read_file", path="/etc/fstab")
        script = "cat sub/.env ~/.netrc; echo x >>.env"
        assert len(mcp.result("exec_command", argv=["sh", "-c", script])["denials"]) == 3
        assert tables() == before + 3
    eventually(lambda: tables() == before, "the run's tables are gone")


def test_the_kernel_holds_a_child_to_its_own_manifest_and_its_parents_denies(agsh, tree):
    workspace = tree({"a": "text", ".env": "secret"})
    child = {"extends": ["base"], "exec": {"allow": ["/usr/bin"]}, "fs": {"read": ["."]}}
    with Mcp(agsh.start("mcp", *agsh.flags(workspace, MANIFEST))) as mcp:
        mcp.result("exec_command", argv=["touch", "/tmp/parents"])
        spawned = mcp.result("spawn_agent", argv=["sh", "-c", "cat a; ls /tmp; cat .env; echo >a"], manifest=child)
        done = mcp.result("wait_agent", run_id=spawned["run_id"], wait_seconds=150)
    assert done["output"].startswith("textcat: .env: Permission denied") and done["exit_code"] == 2
    assert [denial["operation"] for denial in done["denials"]] == ["read", "write"]
