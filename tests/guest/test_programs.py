"""[[programs]] and approvals for one command, as the kernel holds them."""

import signal

import pytest

from support.agsh import eventually
from support.children import decide, requests
from support.mcp_client import Mcp
from support.probe import COMMAND, VERBS, Probe, request
from support.sink import Sink
from support.web import WebServer, rule, serving

FILES = {"src/a": "code", "out/": "", "private": "text"}
# `nice` stands for any program that starts others. The inner interpreter is a daemon, whose parents are gone.
DAEMON = f"""
import subprocess
inner = subprocess.Popen(['nice', 'setsid', '--fork', *{COMMAND!r}], stdin=-1, stdout=-1, text=True, bufsize=1)
def inside(statements, expression='None'):
    print(json.dumps([statements, expression]), file=inner.stdin)
    return json.loads(inner.stdout.readline())
inside('')
"""


@pytest.fixture(scope="module")
def world(agsh, tree):
    with Sink() as sink, serving(WebServer(None)) as web:
        manifest = f"""extends = ["engineer"]
net.connect = ["127.0.0.1:{sink.port}"]
env.set = {{ API_TOKEN = "hunter2", PLAIN = "text" }}
{rule(f"{web.url}/**")}
[[programs]]
match = ["nice **"]
drop = ["net", "secrets"]
fs.deny_write = ["src"]
fs.deny = ["private"]
exec.deny = ["/usr/bin/id"]
"""
        with Probe(agsh, tree(FILES), manifest) as run:
            assert run.attempt(DAEMON) == "ok"
            run.sink, run.web = sink, web
            yield run


def inside(run, statements):
    return run.value(f"inside({statements!r})").get("errno", "ok")


@pytest.mark.parametrize(
    "action",
    [
        "write('src/a')",
        "write('src/new')",
        "read('private')",
        "spawn('/usr/bin/id')",
        "in_child(lambda: write('src/a'))",
        "socket.create_connection(ADDRESS)",
        "socket.socket(socket.AF_UNIX).connect('/run/agsh/door/agent.sock')",
    ],
)
def test_a_daemon_of_the_program_has_lost_what_the_rest_of_the_run_keeps(world, action):
    action = action.replace("ADDRESS", str(world.sink.address))
    assert (inside(world, action), world.attempt(action)) == ("EACCES", "ok")


def test_it_keeps_the_rest_and_each_denial_names_the_rule(agsh, world):
    assert inside(world, "write('out/a'); read('src/a'); write('/tmp/a')") == "ok"
    assert inside(world, "os.remove('src/a')") == "EACCES"
    denial = eventually(lambda: [it for it in agsh.denials(world.run_id) if it["action"] == "remove"], "it is logged")
    assert "programs.fs.deny_write" in denial[0]["rule"] and "`nice **`" in denial[0]["message"]


def test_it_gets_no_secret_variable_and_no_proxy(world):
    variables = world.value("inside('', 'dict(os.environ)')")["value"]
    assert "PLAIN" in variables and "API_TOKEN" not in variables and world.value("os.environ['API_TOKEN']")
    fetch = f"spawn('/usr/bin/curl', '-fsS', '{world.web.url}')"
    assert world.value(f"inside('', {fetch!r})")["value"] != 0 and not world.web.requests
    assert world.value(fetch) == 0


def test_it_can_neither_shed_the_rule_nor_use_a_process_without_it(world):
    outer = world.value("os.getpid()")
    assert world.attempt("server = socket.create_server('/tmp/own', family=socket.AF_UNIX)") == "ok"
    assert world.attempt("inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); inbox.bind('/tmp/inbox')") == "ok"
    datagram = "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'+', '/tmp/inbox')"
    for action, errno in [
        (datagram, "EACCES"),
        ("import resource; resource.prlimit(0, 10, (0, 0))", "EPERM"),
        (f"read('/proc/{outer}/environ')", "EACCES"),
        (f"open('/proc/{outer}/mem', 'rb')", "EACCES"),
        ("socket.socket(socket.AF_UNIX).connect('/tmp/own')", "EACCES"),
    ]:
        assert inside(world, action) == errno, action
    assert inside(world, "read('/proc/self/environ')") == "ok" and world.attempt(datagram) == "ok"
    assert world.attempt("socket.socket(socket.AF_UNIX).connect('/tmp/own')") == "ok"


def test_the_rule_holds_for_a_program_that_starts_with_the_services_dead(agsh, world):
    agsh.stop(signal.SIGKILL)
    assert world.value("[spawn(first, 'touch', 'src/a') for first in ['/usr/bin/nice', '/usr/bin/env']]") == [1, 0]


@pytest.mark.slow("oldest")
def test_an_approval_for_one_command_is_for_its_tree_and_ends_with_it(agsh, tree):
    doc = tree({"doc": "text"}) / "doc"
    again = f"while test ! -e ended; do sleep 0.2; done; cat {doc} >late; touch tried"
    command = ["sh", "-c", f"cat {doc}; setsid --fork sh -c '{again}' >/dev/null 2>&1; read line"]
    with Mcp(agsh.start("mcp", *agsh.flags(workspace := tree(), 'extends = ["engineer"]'))) as mcp:
        asked = mcp.result("request_capability", manifest={"fs": {"read": [str(doc)]}}, reason="Once.", command=command)
        decide(agsh, "approve", asked["id"], user="dave")
        job = mcp.result("start_job", argv=["env", *command])["job_id"]
        assert mcp.result("get_job", job_id=job, until="text", wait_seconds=100)["output"] == "text"
        assert mcp.refusal("read_file", path=str(doc))
        assert mcp.result("exec_command", argv=["cat", str(doc)])["exit_code"] == 1
        assert mcp.result("exec_command", argv=command)["stdout"] == ""
        mcp.result("write_job", job_id=job, input="\n")
        eventually(lambda: requests(agsh, "--all")[asked["id"]]["status"] == "expired", "the approval has ended")
    assert not (workspace / "late").exists() or (workspace / "late").read_text() == ""


@pytest.mark.slow("newest")
def test_what_an_approved_command_leaves_behind_loses_the_right_with_the_services_dead(agsh, tree):
    with Sink() as sink, Probe(agsh, tree(), 'extends = ["engineer"]') as run:
        command = ["setsid", "--fork", "--wait", *COMMAND]
        assert run.attempt(VERBS) == "ok"
        asked = request(run, {"net": {"connect": [f"127.0.0.1:{sink.port}"]}})
        decide(agsh, "approve", asked, "--", *command, user="dave")
        assert run.attempt(DAEMON.replace("'nice', 'setsid', '--fork'", "'setsid', '--fork', '--wait'")) == "ok"
        connect = f"socket.create_connection({sink.address})"
        assert (inside(run, connect), run.attempt(connect)) == ("ok", "EACCES")
        agsh.stop(signal.SIGKILL)
        assert inside(run, connect) == "ok"
        assert run.attempt("inner.kill(); inner.wait()") == "ok"
        assert inside(run, connect) == "EACCES"
