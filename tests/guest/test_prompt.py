"""The prompt under the kernel's hooks: a held lookup, and a request for a file. `host/test_prompt.py` has the rest."""

import socket

import pytest

from support.agsh import populate
from support.terminal import Terminal

pytestmark = [pytest.mark.long, pytest.mark.slow("newest")]

READY = r"Type a number and Enter:$"
MANIFEST = 'version = 1\nextends = ["engineer"]\nnet.connect = ["declared.test:1", "127.0.0.9:*"]\n'
ASK = """
import json, subprocess, sys
server = subprocess.Popen(["agsh", "mcp"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
def send(method, **params):
    print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), file=server.stdin)
    while "id" not in (reply := json.loads(server.stdout.readline())): pass
    return reply["result"].get("structuredContent")
send("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "test", "version": "1"})
arguments = {"manifest": {"fs": {"read": [sys.argv[1]]}}, "reason": "It has the \\x1b[2Jplan."}
asked = send("tools/call", name="request_capability", arguments=arguments)
print(send("tools/call", name="get_request", arguments={"id": asked["id"], "wait_seconds": 170})["status"])
print(open(sys.argv[1]).read())
"""


@pytest.fixture
def desk(agsh, tree):
    workspace = tree({"agsh.toml": MANIFEST, "ask.py": ASK})
    terminal = Terminal(workspace)
    yield terminal, workspace
    terminal.tmux("kill-server")


def answer(terminal, command, digit):
    terminal.enter(f"agsh run --user alice --manifest agsh.toml -- {command}; echo status $?")
    shown = terminal.expect(f"(?s).*{READY}")[0]
    terminal.enter(digit)
    return shown


def test_a_lookup_is_held_until_the_answer(desk):
    terminal, _ = desk
    with open("/etc/hosts", "a") as hosts:
        hosts.write("127.0.0.9 new.test\n")
    with socket.create_server(("127.0.0.9", 0)) as server:
        connect = f"bash -c 'echo >/dev/tcp/new.test/{server.getsockname()[1]}'"
        assert "new.test" in answer(terminal, connect, "4")
        terminal.expect(r"status 1\n")
        answer(terminal, connect, "2")
        terminal.expect(r"status 0\n")


def test_a_request_that_is_granted_always_is_in_force_at_once_and_in_the_manifest(desk, tree):
    terminal, workspace = desk
    plan = populate(tree(), {"plan": "the plan"}) / "plan"
    shown = answer(terminal, f"python3 ask.py {plan}", "3")
    assert str(plan) in shown and "The agent says: It has the" in shown
    terminal.expect(r"approved\nthe plan\nstatus 0\n")
    assert str(plan) in (workspace / "agsh.toml").read_text()
