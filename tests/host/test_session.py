"""What a run remembers between calls, and how it is started from a task file."""

import hashlib
import json

from support.agsh import PATIENCE
from support.session import FILES, MANIFEST, Session, kill_broker

SECRET = "value-that-stays-out-of-the-log"


def test_set_env_reaches_later_commands_and_jobs(agsh, tree):
    with Session(agsh, tree({"bin/mine": '#!/bin/sh\necho "$A|${LANG-unset}"'})) as mcp:
        mcp.result("set_env", name="A", value="$HOME é\n")
        mcp.result("set_env", name="PATH", value=f"{mcp.workspace}/bin")
        assert mcp.result("set_env", name="LANG") == {"name": "LANG", "set": False}
        assert mcp.result("exec_command", argv=["mine"])["stdout"] == "$HOME é\n|unset\n"
        job_id = mcp.result("start_job", argv=["mine"])["job_id"]
        assert mcp.result("get_job", job_id=job_id, wait_seconds=PATIENCE)["output"] == "$HOME é\n|unset\n"
        assert mcp.result("get_session")["env"] == ["A", "PATH"]


def test_a_commands_own_variables_last_for_that_command_and_stay_out_of_the_log(agsh, tree):
    with Session(agsh, tree({"bin/mine": '#!/bin/sh\necho "$A|$B"'}), MANIFEST, "--record=arguments") as mcp:
        mcp.result("set_env", name="A", value="session")
        mcp.result("set_env", name="B", value="kept")
        env = {"A": SECRET, "PATH": f"{mcp.workspace}/bin"}
        assert mcp.result("exec_command", argv=["mine"], env=env)["stdout"] == f"{SECRET}|kept\n"
        job_id = mcp.result("start_job", argv=["mine"], env=env)["job_id"]
        assert mcp.result("get_job", job_id=job_id, wait_seconds=PATIENCE)["output"] == f"{SECRET}|kept\n"
        assert mcp.result("exec_command", argv=["bin/mine"])["stdout"] == "session|kept\n"
        for wrong, said in [
            ({f"A={SECRET}": ""}, "a name is"),
            ({"AGSH_HOME": SECRET}, "agsh's to set"),
            ({f"V{number}": "" for number in range(257)}, "256 variables"),
            (f"A={SECRET}", "in `env`"),
        ]:
            assert said in mcp.error("exec_command", argv=["true"], env=wrong)
    assert SECRET not in str(agsh.events())


def test_set_env_refuses_what_no_program_could_get(mcp):
    for name, value, said in [
        ("A=b", "", "a name is"),
        ("", "", "a name is"),
        ("AGSH_RUN_ID", "x", "agsh's to set"),
        ("A", "a\0b", "NUL"),
        ("A", "x" * (128 << 10), "131070 bytes"),
    ]:
        assert said in mcp.error("set_env", name=name, value=value)
    for number in range(8):
        mcp.result("set_env", name=f"V{number}", value="x" * 120_000)
    assert "over its limit" in mcp.error("set_env", name="V8", value="x" * 120_000)
    assert mcp.shell("echo ${#V7} ${#V8}")["stdout"] == "120000 0\n"


def test_the_session_survives_the_death_of_the_broker(install, tree):
    agsh = install()
    with Session(agsh, tree(FILES), MANIFEST, "--scope", "issue:42") as mcp:
        mcp.result("set_cwd", path="sub")
        mcp.result("set_env", name="TOKEN", value=SECRET)
        mcp.error("set_env", name=f"TOKEN={SECRET}")
        job_id, before = mcp.job("echo before; cat"), mcp.result("get_session")
        handle = mcp.result("list_dir")["handle"]
        kill_broker(agsh)
        assert mcp.result("get_session") == before and (before["env"], before["scope"]) == (["TOKEN"], {"issue": "42"})
        assert mcp.shell("cat b; echo $TOKEN")["stdout"] == f"inner{SECRET}\n"
        mcp.result("write_job", job_id=job_id, input="after", close=True)
        assert mcp.result("get_job", job_id=job_id, wait_seconds=PATIENCE)["output"] == "before\nafter"
        assert "repeat the call" in mcp.error("get_result", handle=handle)
        history = mcp.result("get_history")["calls"]
        assert [call["call_id"] for call in history] == list(range(1, 12)) and history[0]["verb"] == "set_cwd"
        stored = b"".join(path.read_bytes() for path in agsh.state.parent.rglob("*") if path.is_file())
    assert b"TOKEN" in stored and SECRET.encode() not in stored
    assert hashlib.sha256(SECRET.encode()).hexdigest().encode() not in stored


RECONNECT = """
import json, subprocess
def call(verb, **arguments):
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"name": verb, "arguments": arguments, "_meta": meta}
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    return json.loads(subprocess.check_output(["agsh", "mcp"], input=request, text=True))["result"]["structuredContent"]
call("set_cwd", path="sub"), call("set_env", name="A", value="1")
print(json.dumps([call("exec_command", argv=["sh", "-c", "cat b; echo $A"]), call("get_session"), call("get_history")]))
"""


def test_the_session_survives_a_clients_reconnect(agsh, tree):
    flags = ["--role", "engineer", "--scope", "issue:42", "--workspace", tree(FILES), *agsh.run_flags]
    done = agsh.cli("run", *flags, "--", "python3", "-c", RECONNECT)
    assert done.returncode == 0, done.stderr
    command, session, history = json.loads(done.stdout)
    assert (command["stdout"], session["scope"], len(history["calls"])) == ("inner1\n", {"issue": "42"}, 4)


def test_the_history_has_outcomes_and_reports_and_pages_backwards(agsh, mcp):
    mcp.refusal("read_file", path=".env")
    mcp.pipe({"tool": "exec_command", "args": {"argv": ["echo", "hi"]}})
    report = mcp.result("report", kind="decision", text="Use \x1b[31mtabs.")
    last = mcp.result("get_history", limit=1)
    assert [(call["call_id"], call["target"], call["args"]["kind"]) for call in last["calls"]] == [
        (report["call_id"], "Use \x1b[31mtabs.", "decision")
    ]
    earlier = mcp.result("get_history", before=report["call_id"], steps=True)
    assert [(call["verb"], call["outcome"], call.get("parent_call_id")) for call in earlier["calls"]] == [
        ("read_file", "denied", None),
        ("pipeline", "ok", None),
        ("exec_command", "ok", 2),
    ]
    assert last["more"] and "more" not in earlier and earlier["calls"][2]["args"] == {"argv": ["echo", "hi"]}
    assert "4096 bytes at most" in mcp.error("report", text="x" * 4097)
    shown = agsh.cli("audit", "tail", "--run", mcp.result("get_session")["run_id"]).stdout
    assert "tabs." in shown and "\x1b" not in shown
