"""A broker that is stopped gives its MCP clients and the loop an error. One that is only slow does not."""

import contextlib
import json
import os
import signal
import subprocess

from support.agsh import PATIENCE, eventually
from support.mcp_client import Mcp
from support.mcp_http import call, serving_mcp
from support.model import Turn, calling
from support.session import FILES, MANIFEST, MIB, Session, pid_in

SILENT = "silent for 10 s"
LONGER_THAN_THAT = 13
SLEEPER = ["sh", "-c", "echo $$ > pid; exec sleep 999"]


@contextlib.contextmanager
def stopped_broker(agsh):
    broker = agsh.services()["broker"]
    os.kill(broker, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(broker, signal.SIGCONT)


def text_of(reply):
    assert reply["result"]["isError"]
    return reply["result"]["content"][0]["text"]


def test_every_request_gets_an_error_that_says_what_may_have_happened(installation, tree):
    agsh = installation
    with Session(agsh, tree(FILES)) as mcp, Session(agsh, tree()) as large, serving_mcp(agsh, tree(), MANIFEST) as door:
        running = mcp.begin("tools/call", {"name": "exec_command", "arguments": {"argv": SLEEPER}})
        pid_in(mcp.workspace / "pid")
        with stopped_broker(agsh), agsh.start("mcp", stderr=subprocess.PIPE) as starting:
            made = [mcp.begin("tools/call", {"name": "make_dir", "arguments": {"path": f"d{n}"}}) for n in range(500)]
            listed = [mcp.begin("tools/list", {}) for _ in range(20)]
            large.begin("tools/call", {"name": "write_file", "arguments": {"path": "a", "content": "x" * MIB}})
            assert SILENT in call(door).text and SILENT in text_of(large.receive())
            replies = {reply["id"]: reply for reply in (mcp.receive() for _ in [running, *made, *listed])}
            assert starting.wait(PATIENCE) == 125 and SILENT in starting.stderr.read()
        assert all(SILENT in json.dumps(reply) for reply in replies.values())
        assert "may have taken effect" in text_of(replies[running])
        assert sum("the call was not made" in text_of(replies[number]) for number in made) >= len(made) - 1
        assert mcp.result("read_file", path="a")["content"] == "text" and list(mcp.workspace.glob("d*")) == []


def test_the_loop_ends_whether_it_waits_for_a_verb_or_for_the_model(installation, model, tree):
    agsh, workspace = installation, tree()
    model.play(
        lambda order: (
            calling("exec_command", argv=SLEEPER)
            if "Call" in order["messages"][1]["content"]
            else Turn("Slow", then="hang")
        )
    )
    flags = ["agent", *agsh.flags(workspace, MANIFEST + model.line), "--json"]
    with agsh.start(*flags, "Call.") as caller, agsh.start(*flags, "Think.") as thinker:
        pid_in(workspace / "pid")
        assert json.loads(thinker.stdout.readline())["step"] == "text"
        with stopped_broker(agsh):
            for agent, code in [(caller, "verbs_unavailable"), (thinker, "model_unavailable")]:
                failed = next(step for step in map(json.loads, agent.stdout) if step["step"] == "failed")
                assert failed["code"] == code and SILENT in failed["message"]
        assert (caller.wait(PATIENCE), thinker.wait(PATIENCE)) == (1, 1)


def test_a_long_call_a_long_queue_a_slow_model_and_a_pause_are_no_silence(installation, model, tree):
    agsh, workspace = installation, tree()
    model.play(Turn("A slow answer.", then="wait"))
    with (
        Session(agsh, tree(FILES)) as mcp,
        Mcp(agsh.start("run", *agsh.flags(workspace, MANIFEST), "--", "agsh", "mcp")) as inside,
        agsh.start("agent", *agsh.flags(tree(), MANIFEST + model.line), "Think.") as agent,
    ):
        paused = inside.result("get_session")["run_id"]
        waiting = ["sh", "-c", "echo $$ > pid; until test -e go; do sleep 0.05; done"]
        inside.begin("tools/call", {"name": "exec_command", "arguments": {"argv": waiting}})
        pid_in(workspace / "pid")
        assert agsh.cli("pause", paused).returncode == 0
        eventually(lambda: model.orders, "the model is thinking")
        held = {"name": "get_job", "arguments": {"job_id": mcp.job("sleep 999"), "wait_seconds": LONGER_THAN_THAT}}
        calls = [mcp.begin("tools/call", held) for _ in range(64)]
        calls.append(mcp.begin("tools/call", {"name": "get_session"}))
        assert not any(mcp.receive()["result"]["isError"] for _ in calls)
        assert agsh.cli("resume", paused).returncode == 0
        (workspace / "go").touch()
        assert inside.receive()["result"]["structuredContent"]["exit_code"] == 0
        model.go_on.set()
        assert (agent.stdout.read(), agent.wait(PATIENCE)) == ("A slow answer.\n", 0)
