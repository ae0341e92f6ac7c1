"""The socket verbs, against servers that these tests start on loopback."""

import base64
import contextlib
import os
import socket
from types import SimpleNamespace

import pytest

from support.agsh import PATIENCE
from support.mcp_client import Mcp
from support.session import kill_broker


@pytest.fixture(scope="module")
def net(install, tree):
    agsh, workspace, servers, addresses = install(), tree(), {}, {}
    with contextlib.ExitStack() as stack:
        for name in ("listed", "unlisted"):
            tcp = servers[name, "tcp"] = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=100))
            udp = servers[name, "udp"] = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            unix = servers[name, "unix"] = stack.enter_context(socket.socket(socket.AF_UNIX))
            udp.bind(("127.0.0.1", 0))
            unix.bind(f"{workspace}/{name}")
            unix.listen()
            os.chmod(workspace / name, 0o666)
            addresses[name, "tcp"] = f"localhost:{tcp.getsockname()[1]}"
            addresses[name, "udp"] = f"udp://127.0.0.1:{udp.getsockname()[1]}"
            addresses[name, "unix"] = f"./{name}"
        manifest = (
            f'net.connect = ["{addresses["listed", "tcp"]}", "{addresses["listed", "udp"]}"]\nnet.unix = ["listed"]'
        )
        mcp = stack.enter_context(Mcp(agsh.start("mcp", *agsh.flags(workspace, manifest))))
        yield SimpleNamespace(agsh=agsh, mcp=mcp, servers=servers, addresses=addresses)


def connected(net, kind):
    number = net.mcp.result("open_socket", address=net.addresses["listed", kind])["socket"]
    peer = net.servers["listed", kind].accept()[0]
    peer.settimeout(PATIENCE)
    return number, peer


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_a_stream_carries_text_and_bytes_both_ways_and_ends(net, kind):
    number, peer = connected(net, kind)
    with peer:
        assert net.mcp.result("socket_receive", socket=number, wait_seconds=0) == {"data": "", "closed": False}
        assert net.mcp.result("socket_send", socket=number, data="é") == {"size": 2}
        net.mcp.result("socket_send", socket=number, data="AP8=", base64=True, end=True)
        assert peer.makefile("rb").read() == "é".encode() + b"\x00\xff"
        peer.sendall(b"text")
        assert net.mcp.result("socket_receive", socket=number)["data"] == "text"
        peer.sendall(b"\xff")
        received = net.mcp.result("socket_receive", socket=number)
        assert received["base64"] and base64.b64decode(received["data"]) == b"\xff"
    assert net.mcp.result("socket_receive", socket=number)["closed"]
    net.mcp.result("close_socket", socket=number)
    assert "no socket" in net.mcp.refusal("socket_send", socket=number, data="x")["message"]


def test_a_datagram_is_answered(net):
    number, server = net.mcp.result("open_socket", address=net.addresses["listed", "udp"])["socket"], net.servers
    net.mcp.result("socket_send", socket=number, data="ping")
    data, client = server["listed", "udp"].recvfrom(10)
    server["listed", "udp"].sendto(data.upper(), client)
    assert net.mcp.result("socket_receive", socket=number)["data"] == "PING"
    net.mcp.result("close_socket", socket=number)


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_what_no_rule_grants_is_refused(net, kind):
    refusal = net.mcp.refusal("open_socket", address=net.addresses["unlisted", kind])
    assert refusal["rule"] == "no rule grants this" and refusal["suggestion"].startswith("net.")


def test_an_undeclared_name_is_refused_unresolved(net):
    assert net.mcp.refusal("open_socket", address="db.test:5432")["suggestion"] == 'net.connect = ["db.test:5432"]'


def test_a_socket_outlasts_the_broker(net):
    number, peer = connected(net, "tcp")
    with peer:
        kill_broker(net.agsh)
        net.mcp.result("socket_send", socket=number, data="still here")
        assert peer.recv(100) == b"still here"
    net.mcp.result("close_socket", socket=number)


def test_sockets_and_sends_are_limited(net):
    address = net.addresses["listed", "udp"]
    numbers = [net.mcp.result("open_socket", address=address)["socket"] for _ in range(64)]
    assert "64 sockets" in net.mcp.refusal("open_socket", address=address)["message"]
    assert "nothing was sent" in net.mcp.refusal("socket_send", socket=numbers[0], data="x" * (2 << 20))["message"]
    net.mcp.result("close_socket", socket=numbers[0])
    assert net.mcp.result("open_socket", address=address)["socket"] > numbers[-1]
