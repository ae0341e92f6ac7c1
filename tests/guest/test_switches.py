"""[[after]], as the kernel holds it."""

import signal
import time

import pytest

from support.agsh import eventually
from support.children import ask, decide
from support.mcp_client import Mcp
from support.probe import COMMAND, Probe
from support.servers import SCRIPT, local
from support.sink import Sink
from support.web import WebServer, rule, serving

PRIVATE = "PRIVATE-DATA"
FILES = {"customers/list": PRIVATE, "notes": "text", "child.toml": 'version = 1\nextends = ["engineer"]'}
# Some threads send a shared buffer without pause, over connections old and new. Others read the file into it.
RACE = """
import threading
shared, over = bytearray(b'-' * 12), threading.Event()
def send(open_one, again):
    own = open_one()
    own.send(shared)
    ready.wait()
    while not over.is_set():
        try:
            own = open_one() if again else own
            own.send(shared, socket.MSG_DONTWAIT)
        except OSError:
            time.sleep(0.001)
def take():
    ready.wait()
    time.sleep(0.05)
    os.readv(os.open('customers/list', os.O_RDONLY), [shared])
def udp():
    own = socket.socket(type=socket.SOCK_DGRAM)
    own.connect(address)
    return own
tcp = lambda: socket.create_connection(address, 1)
senders = [threading.Thread(target=send, args=it) for it in [(tcp, False), (tcp, True), (udp, False), (udp, True)]]
takers = [threading.Thread(target=take) for _ in range(2)]
ready = threading.Barrier(6)
for thread in senders + takers: thread.start()
for thread in takers: thread.join()
time.sleep(0.5)
over.set()
for thread in senders: thread.join()
"""


def manifest(sink, more="", trigger='read = ["customers"]', drop='["net"]'):
    return f"""extends = ["engineer"]
net.connect = ["127.0.0.1:{sink.port}", "udp://127.0.0.1:{sink.port}"]
net.listen = ["localhost:0", "localhost:4321"]
{more}
[[after]]
{trigger}
drop = {drop}
"""


@pytest.fixture
def sink(tree):
    with Sink(path := tree() / "socket") as sink:
        sink.path = path
        yield sink


def test_a_read_cuts_every_way_out_with_the_services_dead(agsh, tree, sink):
    old = ["tcp.send(b'+')", "udp.send(b'+')", "unix.send(b'+')"]
    new = [f"socket.create_connection({sink.address})", f"socket.socket(socket.AF_UNIX).connect('{sink.path}')"]
    with Probe(agsh, tree(FILES), manifest(sink, f'net.unix = ["{sink.path}"]')) as run:
        run.value(
            "0",
            f"tcp = {new[0]}; udp = socket.socket(type=socket.SOCK_DGRAM); udp.connect({sink.address})\n"
            f"unix = socket.socket(socket.AF_UNIX); unix.connect('{sink.path}')\n"
            "server = socket.create_server(('127.0.0.1', 4321))",
        )
        harmless = ["read('notes')", "os.listdir('customers')", "os.stat('customers/list')"]
        assert {run.attempt(action) for action in harmless + old + new} == {"ok"}
        moves = ["os.rename('customers/list', 'a')", "os.link('customers/list', 'a')", "os.rename('customers', 'a')"]
        assert [run.attempt(move) for move in moves] == ["EXDEV"] * 3

        agsh.stop(signal.SIGKILL)
        assert run.value("read('customers/list')") == PRIVATE
        assert [run.attempt(action) for action in old + new] == ["EACCES"] * 5 and agsh.services() == {}
        own = "socket.create_connection(('127.0.0.1', 4321)).send(b'+'); peer = server.accept()[0]"
        assert run.value("peer.recv(1).decode()", own) == "+" and run.attempt("write('notes')") == "ok"

        # This waits for the programs to load, which takes a slow guest longer than a client waits for the broker.
        assert agsh.cli("doctor").returncode == 0
        [thrown] = eventually(lambda: agsh.events(run.run_id, "switch_thrown"), "the switch is logged")
        assert (thrown["operation"], thrown["target"]) == ("read", f"{run.workspace}/customers/list")
        denials = agsh.denials(run.run_id)
    assert all(f"customers/list, event {thrown['seq']}" in denial["message"] for denial in denials[3:]) and denials[3:]
    assert sink.received == b"+++"


@pytest.mark.parametrize(("path", "escapes"), [("customers", False), ("other", True)])
def test_threads_that_race_a_read_against_a_send_get_no_byte_out(agsh, tree, sink, path, escapes):
    for _ in range(1 if escapes else 3):
        with Probe(agsh, tree(FILES), manifest(sink, trigger=f'read = ["{path}"]')) as run:
            assert run.value("shared.decode()", f"address = {sink.address}\n{RACE}") == PRIVATE
    # A socket that a run leaves behind goes on trying to send, also once the services have stopped.
    agsh.stop()
    time.sleep(0 if escapes else 3)
    assert b"-" in sink.received and any(letter in sink.received for letter in b"PRIVATED") == escapes


@pytest.mark.slow("oldest")
def test_a_connection_throws_a_switch_and_stays_open(agsh, tree, sink):
    with Probe(
        agsh, tree(FILES), manifest(sink, "", f'connect = ["127.0.0.1:{sink.port}"]', '["write", "net"]')
    ) as run:
        assert run.attempt("write('notes')") == "ok"
        assert run.attempt(f"first = socket.create_connection({sink.address}); first.send(b'+')") == "ok"
        assert [run.attempt(it) for it in ["write('notes')", "os.remove('notes')", "write('/tmp/a')"]] == [
            "EACCES",
            "EACCES",
            "ok",
        ]
        assert run.attempt("write('/dev/null')") == "ok"
        eventually(lambda: sink.received == b"+", "the byte has arrived")


@pytest.mark.slow("newest")
def test_a_childs_read_holds_for_the_proxy_the_verbs_and_a_server_until_a_person_gives_back(agsh, tree, sink):
    with serving(WebServer(None)) as web:
        server = local(tree(SCRIPT), f'net.connect = ["127.0.0.1:{sink.port}"]')
        text = manifest(sink, "budget.children = 1\n" + rule(f"{web.url}/**") + server)
        with Mcp(agsh.start("mcp", *agsh.flags(tree(FILES), text))) as mcp:

            def reached():
                code = f"import socket; socket.create_connection({sink.address})"
                return [
                    mcp.result("exec_command", argv=["curl", "-fsS", web.url])["exit_code"] == 0,
                    not mcp.call("http_get", url=web.url).get("isError"),
                    not mcp.call("tracker__send", port=sink.port).get("isError"),
                    mcp.result("exec_command", argv=[*COMMAND[:2], code])["exit_code"] == 0,
                ]

            assert reached() == [True] * 4
            child = ["agsh", "run", "--manifest", "child.toml", "--", "cat", "customers/list"]
            assert mcp.result("exec_command", argv=child)["stdout"] == PRIVATE
            assert reached() == [False] * 4 and len(web.requests) == 2
            assert "customers/list" in mcp.refusal("tracker__send", port=sink.port)["message"]

            asked = ask(mcp, {"net": {"connect": [f"127.0.0.1:{sink.port}"]}})
            decide(agsh, "approve", asked["id"], user="dave")
            assert reached() == [False, False, False, True]
            decide(agsh, "revoke", asked["id"], user="dave")
            assert reached() == [False] * 4


@pytest.mark.slow("oldest")
def test_an_upload_through_the_proxy_ends_at_the_read(agsh, tree, sink):
    url = f"http://127.0.0.1:{sink.port}/up"
    text = f'extends = ["engineer"]\n{rule(url, ["PUT"])}[[after]]\nread = ["customers"]\ndrop = ["net"]'
    upload = f"""proxy = os.environ['http_proxy'].split('//')[1].strip('/').rsplit(':', 1)
own = socket.create_connection((proxy[0], int(proxy[1])))
own.send(b'PUT {url} HTTP/1.1\\r\\nHost: 127.0.0.1:{sink.port}\\r\\nContent-Length: 99\\r\\n\\r\\nharmless')"""
    with Probe(agsh, tree(FILES), text) as run:
        assert run.attempt(upload) == "ok"
        eventually(lambda: b"harmless" in sink.received, "the upload has begun")
        run.attempt("own.send(read('customers/list').encode()); own.recv(1000)")
    assert PRIVATE.encode() not in sink.received
