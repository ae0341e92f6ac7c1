"""Every way to name a peer or take a port. All peers are servers that these tests start on loopback."""

import contextlib
import os
import socket
import struct
import subprocess
from types import SimpleNamespace

import pytest

from support.agsh import as_user
from support.probe import Probe

MANIFEST = """extends = ["base"]
exec.allow = ["/usr/bin"]
fs.write = ["${{workspace}}"]
[net]
connect = ["localhost:{listed}", "udp://localhost:{listed}", "127.0.1.0/24:{listed}"]
listen = ["127.0.0.1:4200-4209", "[::]:4210", "udp://127.0.0.1:4200", "127.0.0.5:0"]
unix = ["listed.*", "@listed*"]
deny = ["127.0.1.9:*"]
"""

HELPERS = """
def tcp(family=socket.AF_INET): return socket.socket(family)
def udp(family=socket.AF_INET): return socket.socket(family, socket.SOCK_DGRAM)
def unix(kind=socket.SOCK_STREAM): return socket.socket(socket.AF_UNIX, kind)
def v4(family, port): return struct.pack('=H', family) + struct.pack('!H4B8x', port, 127, 0, 0, 1)
def v6(family, port): return struct.pack('=H', family) + struct.pack('!H4x15xB4x', port, 1)
def raw_send(s, name): syscall(SYS_sendto, s.fileno(), b'x', 1, 0, name, len(name))
def raw_connect(s, name): syscall(SYS_connect, s.fileno(), name, len(name))
def send_many(s, *names):
    keep = [ctypes.create_string_buffer(name) for name in names]
    headers = b''.join(struct.pack('PIPNPNi4xI4x', ctypes.addressof(name), 16, 0, 0, 0, 0, 0, 0) for name in keep)
    if syscall(SYS_sendmmsg, s.fileno(), ctypes.create_string_buffer(headers), len(names), 0) < len(names):
        raise OSError(errno.EACCES, 'not all were sent')
"""


def dual_stack(kind, port):
    server = socket.socket(socket.AF_INET6, kind)
    server.bind(("::", port))
    server.setblocking(False)
    return server


@pytest.fixture(scope="module")
def net(agsh, tree):
    workspace = tree()
    with contextlib.ExitStack() as stack:
        ports, datagrams = {"listed": 4300, "unlisted": 4301}, {}
        for name, port in ports.items():
            stack.enter_context(dual_stack(socket.SOCK_STREAM, port)).listen(100)
            datagrams[name] = stack.enter_context(dual_stack(socket.SOCK_DGRAM, port))
            for suffix, kind in [("stream", socket.SOCK_STREAM), ("dgram", socket.SOCK_DGRAM)]:
                for address in (f"{workspace}/{name}.{suffix}", f"\0{name}.{suffix}"):
                    server = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
                    server.bind(address)
                    if kind == socket.SOCK_STREAM:
                        server.listen(100)
                os.chown(f"{workspace}/{name}.{suffix}", 2001, 2001)
        run = stack.enter_context(Probe(agsh, workspace, MANIFEST.format(**ports)))
        assert run.attempt(HELPERS) == "ok"
        yield SimpleNamespace(run=run, ports=ports, datagrams=datagrams)


PEERS = {
    "connect": "tcp().connect(('127.0.0.1', {port}))",
    "connect over IPv6": "tcp(10).connect(('::1', {port}))",
    "a mapped IPv4 address": "tcp(10).connect(('::ffff:127.0.0.1', {port}))",
    "0.0.0.0": "tcp().connect(('0.0.0.0', {port}))",
    "::": "tcp(10).connect(('::', {port}))",
    "a block": "tcp().connect(('127.0.1.77', {port}))",
    "TCP Fast Open": "tcp().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {port}))",
    "connect after a disconnect": "s = udp(); s.connect(('127.0.0.1', 4300)); raw_connect(s, v4(0, 0)); "
    "s.connect(('127.0.0.1', {port}))",
    "sendto": "udp().sendto(b'x', ('127.0.0.1', {port}))",
    "sendto over IPv6": "udp(10).sendto(b'x', ('::1', {port}))",
    "sendto on a connected socket": "s = udp(); s.connect(('127.0.0.1', 4300)); s.sendto(b'x', ('127.0.0.1', {port}))",
    "sendmsg": "udp().sendmsg([b'x'], [], 0, ('127.0.0.1', {port}))",
    "sendmmsg": "send_many(udp(), v4(2, 4300), v4(2, {port}))",
    "AF_UNSPEC on IPv4": "raw_send(udp(), v4(0, {port}))",
    "an IPv4 address on an IPv6 socket": "raw_send(udp(10), v4(2, {port}))",
    "connecting one to an IPv4 address": "raw_connect(udp(10), v4(2, {port}))",
}


@pytest.mark.parametrize("way", PEERS)
def test_only_a_listed_peer_is_reached(net, way):
    assert net.run.attempt(PEERS[way].format(port=net.ports["unlisted"])) == "EACCES"
    with pytest.raises(BlockingIOError):
        net.datagrams["unlisted"].recv(1)
    assert net.run.attempt(PEERS[way].format(port=net.ports["listed"])) == "ok"


def test_a_deny_beats_a_grant_and_a_grant_has_one_protocol(net):
    assert net.run.attempt("tcp().connect(('127.0.1.9', 4300))") == "EACCES"
    assert net.run.attempt("udp().sendto(b'x', ('127.0.1.8', 4300))") == "EACCES"
    assert net.run.attempt("tcp().connect(('127.0.1.8', 4300))") == "ok"


def test_a_bound_socket_that_names_no_address_is_judged_by_its_own(net):
    assert net.run.attempt("s = tcp(); s.bind(('127.0.0.5', 0)); s.connect(('0.0.0.0', 4300))") == "EACCES"
    assert net.run.attempt("s = tcp(); s.bind(('127.0.0.5', 0)); s.connect(('127.0.0.1', 4300))") == "ok"


@pytest.mark.parametrize(
    ("denied", "allowed"),
    [
        ("tcp().bind(('127.0.0.1', 4211))", "tcp().bind(('127.0.0.1', 4209))"),
        ("tcp().bind(('0.0.0.0', 4209))", "tcp().bind(('0.0.0.0', 4210))"),
        ("tcp().bind(('127.0.0.1', 0))", "s = tcp(); s.bind(('127.0.0.5', 0)); s.listen()"),
        ("tcp().bind(('127.0.0.5', 4211))", "tcp().bind(('127.0.0.5', 0))"),
        ("udp().bind(('127.0.0.1', 4201))", "udp().bind(('127.0.0.1', 4200))"),
        ("udp().bind(('0.0.0.0', 4201))", "udp().bind(('0.0.0.0', 0))"),
        ("tcp().listen()", "s = tcp(); s.bind(('127.0.0.1', 4201)); s.listen(); s.close()"),
        (
            "s = tcp(); s.connect(('127.0.0.1', 4300)); raw_connect(s, v4(0, 0)); s.listen()",
            "s = tcp(); s.bind(('127.0.0.1', 4202)); s.listen(); s.close()",
        ),
        (
            "s = tcp(); syscall(SYS_bind, s.fileno(), struct.pack('!2xH12x', 4211), 16)",
            "s = tcp(); syscall(SYS_bind, s.fileno(), struct.pack('!2xH12x', 4210), 16); s.close()",
        ),
    ],
)
def test_only_a_listed_port_is_taken(net, denied, allowed):
    assert (net.run.attempt(denied), net.run.attempt(allowed)) == ("EACCES", "ok")


def test_a_run_reaches_its_own_listeners_and_no_other_in_their_range(net):
    connect = "tcp().connect(('127.0.0.1', 4203))"
    assert net.run.attempt("own = socket.create_server(('127.0.0.1', 4203))") == "ok"
    assert net.run.attempt(connect) == "ok"
    socket.create_connection(("127.0.0.1", 4203)).close()
    assert net.run.attempt("own.close()") == "ok"
    with socket.create_server(("127.0.0.1", 4203)):
        assert net.run.attempt(connect) == "EACCES"


def test_an_own_listener_stands_only_for_its_own_address_and_protocol(net):
    port = net.run.value("own.getsockname()[1]", after="own = socket.create_server(('127.0.0.5', 0))")
    with socket.create_server(("127.0.0.6", port)):
        assert net.run.attempt(f"tcp().connect(('127.0.0.6', {port}))") == "EACCES"
    assert net.run.attempt(f"udp().sendto(b'x', ('127.0.0.5', {port}))") == "EACCES"
    assert net.run.attempt(f"tcp().connect(('127.0.0.5', {port}))") == "ok"
    assert net.run.attempt("own = udp(); own.bind(('127.0.0.1', 4200)); udp().sendto(b'x', own.getsockname())") == "ok"


def test_a_listener_on_all_of_ipv6_stands_for_ipv4_only_if_it_serves_it(net):
    connect = "tcp().connect(('127.0.0.1', 4210))"
    assert net.run.attempt("own = socket.create_server(('::', 4210), family=10)") == "ok"
    with socket.create_server(("127.0.0.1", 4210)):
        assert net.run.attempt(connect) == "EACCES"
    assert (
        net.run.attempt("own.close(); own = socket.create_server(('::', 4210), family=10, dualstack_ipv6=True)") == "ok"
    )
    assert net.run.attempt(connect) == "ok"


def test_a_listener_outlasts_many_that_come_and_go(net):
    churn = "for _ in range(300): socket.create_server(('127.0.0.5', 0)).close()"
    assert net.run.attempt(f"own = socket.create_server(('127.0.0.5', 0))\n{churn}") == "ok"
    assert net.run.attempt("tcp().connect(own.getsockname())") == "ok"


FAMILIES = {
    "MPTCP": (2, 1, 262),
    "SCTP": (2, 1, 132),
    "ping": (2, 2, 1),
    "UDP-Lite": (2, 2, 136),
    "raw": (2, 3, 6),
    "packet": (17, 3, 0),
    "the old packet type": (2, 10, 0),
    "vsock": (40, 1, 0),
    "SMC": (43, 1, 0),
    "kernel crypto": (38, 5, 0),
    "netlink for sockets": (16, 3, 4),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_kinds_of_socket_cannot_be_made(net, family):
    assert net.run.attempt(f"socket.socket{FAMILIES[family]}") == "EAFNOSUPPORT"


def test_the_usual_kinds_can(net):
    assert net.run.attempt("socket.socket(2, 1, 6); socket.socket(10, 2, 17); socket.socketpair()") == "ok"
    assert net.run.value("socket.if_nameindex()") == [[1, "lo"]]


# A loose source route through 127.0.0.2.
ROUTE = bytes([131, 7, 4, 127, 0, 0, 2, 0])
TTL = (0, 2, struct.pack("i", 9))


@pytest.mark.parametrize(
    ("denied", "allowed"),
    [
        ("tcp().setsockopt(1, 25, b'lo')", "tcp().setsockopt(1, socket.SO_REUSEADDR, 1)"),
        ("tcp().setsockopt(1, 62, 1)", "tcp().setsockopt(1, socket.SO_KEEPALIVE, 1)"),
        ("tcp().setsockopt(6, 31, b'smc')", "tcp().setsockopt(6, socket.TCP_NODELAY, 1)"),
        (f"udp().setsockopt(0, 4, {ROUTE})", "udp().setsockopt(0, socket.IP_TTL, 9)"),
        ("udp(10).setsockopt(41, 57, bytes(8))", "udp(10).setsockopt(41, socket.IPV6_UNICAST_HOPS, 9)"),
        ("udp(10).setsockopt(41, 6, bytes(8))", "udp(10).setsockopt(41, socket.IPV6_V6ONLY, 1)"),
        (
            f"udp().sendmsg([b'x'], [{TTL}, (0, 7, {ROUTE})], 0, ('127.0.0.1', 4300))",
            f"udp().sendmsg([b'x'], [{TTL}, {TTL}], 0, ('127.0.0.1', 4300))",
        ),
        (
            f"s = udp(); s.connect(('127.0.0.1', 4300)); s.sendmsg([b'x'], [{TTL}] * 40 + [(0, 7, {ROUTE})])",
            f"s = udp(); s.connect(('127.0.0.1', 4300)); s.sendmsg([b'x'], [{TTL}] * 32)",
        ),
    ],
)
def test_no_packet_is_steered_away_from_its_address(net, denied, allowed):
    assert (net.run.attempt(denied), net.run.attempt(allowed)) == ("EPERM", "ok")


# A kernel may refuse a source route by itself. It lets this option through, and agsh drops every option.
RECORD_ROUTE = bytes([7, 7, 4, 0, 0, 0, 0, 0])
SECOND_MESSAGE = """
keep = [ctypes.create_string_buffer(part) for part in (v4(2, 4300), struct.pack('Nii', 24, 0, 7) + %r)]
name, control = map(ctypes.addressof, keep)
headers = b''.join(struct.pack('PIPNPNi4xI4x', name, 16, 0, 0, control, size, 0, 0) for size in (0, 24))
s = udp()
"""


def test_an_ip_option_in_the_middle_of_a_batch_is_dropped_and_counted(net):
    """The kernel skips the hook for the second message, which has the address of the first."""
    send = "syscall(SYS_sendmmsg, s.fileno(), ctypes.create_string_buffer(headers), 2, 0)"
    assert net.run.value(send, after=SECOND_MESSAGE % RECORD_ROUTE) == 1
    assert net.run.value(send, after=SECOND_MESSAGE.replace("(0, 24)", "(0, 0)") % RECORD_ROUTE) == 2
    assert [event["denied"] for event in net.run.agsh.events(net.run.run_id, "events_lost")] == [1]


def test_a_datagram_must_name_its_address(net):
    assert net.run.attempt("udp().sendto(b'x', ('0.0.0.0', 4300))") == "EACCES"
    assert net.run.attempt("udp(10).connect(('::', 4300))") == "EACCES"
    assert net.run.attempt("udp().sendto(b'x', ('127.0.0.1', 4300))") == "ok"


def test_a_socket_of_another_family_that_is_given_to_a_run_names_no_peer(agsh, tree):
    script = "import socket; socket.socket(fileno=0).bind(('lo', 0))"
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as packets:
        sandboxed = agsh.run(tree(), 'extends = ["engineer"]', "python3", "-SEc", script, stdin=packets)
        assert "Permission denied" in sandboxed.stderr
        subprocess.run(["/usr/bin/python3", "-SEc", script], stdin=packets, check=True, **as_user("alice"))


UNIX_PEERS = {
    "a relative path": "unix().connect('{name}.stream')",
    "an absolute path": "unix().connect(os.path.abspath('{name}.stream'))",
    "a link": "os.symlink('{name}.stream', 'to-{name}'); unix().connect('to-{name}')",
    "a descriptor": "unix().connect('/proc/self/fd/%d' % os.open('{name}.stream', os.O_PATH))",
    "a datagram": "unix(2).sendto(b'x', '{name}.dgram')",
    "a connected datagram socket": "unix(2).connect('{name}.dgram')",
    "one of a pair": "socket.socketpair(type=2)[0].sendto(b'x', '{name}.dgram')",
    "an abstract name": r"unix().connect('\0{name}.stream')",
    "an abstract datagram": r"unix(2).sendto(b'x', '\0{name}.dgram')",
}


@pytest.mark.parametrize("way", UNIX_PEERS)
def test_only_a_listed_unix_socket_is_reached(net, way):
    assert net.run.attempt(UNIX_PEERS[way].format(name="unlisted")) == "EACCES"
    assert net.run.attempt(UNIX_PEERS[way].format(name="listed")) == "ok"


def test_a_unix_socket_cannot_be_given_a_listed_name(net):
    assert net.run.attempt("os.link('unlisted.stream', 'listed.link')") == "EXDEV"
    assert net.run.attempt("os.link('unlisted.stream', 'unlisted.link')") == "ok"
    assert net.run.attempt("os.rename('unlisted.stream', 'listed.moved')") == "EXDEV"
    assert net.run.attempt("os.symlink('unlisted.stream', 'listed.to'); unix().connect('listed.to')") == "EACCES"


@pytest.mark.parametrize("address", ["own.sock", "/tmp/own.sock", "\0own"])
def test_the_runs_own_unix_sockets_need_no_rule(net, address):
    assert (
        net.run.attempt(f"s = unix(); s.bind({address!r}); s.listen(); in_child(lambda: unix().connect({address!r}))")
        == "ok"
    )


def test_a_descriptor_from_outside_is_judged_as_its_file(net, tree):
    inside, outside = net.run.workspace / "file", tree({"file": "f"}) / "file"
    inside.touch()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("\0listed.sender")
        server.listen()
        assert net.run.attempt(r"s = unix(); s.connect('\0listed.sender')") == "ok"
        with server.accept()[0] as connection:
            for path, received in [(outside, 0), (inside, 1)]:
                with open(path) as file:
                    socket.send_fds(connection, [b"x"], [file.fileno()])
                assert net.run.value("len(socket.recv_fds(s, 1, 1)[1])") == received


def test_each_kind_of_denial_is_explained(net):
    for statement in [
        "udp().sendto(b'x', ('127.0.0.1', 4301))",
        "tcp().bind(('127.0.0.1', 4211))",
        r"unix().connect('\0unlisted.stream')",
        "tcp().connect(('127.0.1.9', 4300))",
        "unix(2).connect('unlisted.dgram')",
        "socket.socket(2, 1, 262)",
    ]:
        assert net.run.attempt(statement) != "ok"
    denials = {(d["operation"], d["target"]): d for d in net.run.agsh.denials(net.run.run_id)}
    assert denials["connect", "udp://127.0.0.1:4301"]["suggestion"] == 'net.connect = ["udp://127.0.0.1:4301"]'
    assert denials["listen", "127.0.0.1:4211"]["suggestion"] == 'net.listen = ["127.0.0.1:4211"]'
    assert denials["unix", "@unlisted.stream"]["suggestion"] == 'net.unix = ["@unlisted.stream"]'
    assert 'net.deny "127.0.1.9:*"' in denials["connect", "127.0.1.9:4300"]["rule"]
    assert ("unix", f"{net.run.workspace}/unlisted.dgram") in denials
    assert "only Unix, TCP and UDP" in denials["system", "family 2, type 1, protocol 262"]["message"]
