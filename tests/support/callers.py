"""Every kind of caller, with a way for each to reach each door of a guest's services."""

import contextlib
import itertools
import os
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc
from google.protobuf.descriptor_pool import Default
from google.protobuf.message_factory import GetMessageClass

from support.agsh import PATIENCE, as_user
from support.human_door import bearer, begin, request

# Each local caller is also the holder of a token with every scope.
PEOPLE = {"user": "alice", "other": "bob", "auditor": "carol", "approver": "dave", "root": "root"}
SCOPES = ["runs:read", "runs:control", "events:read", "requests:read", "requests:decide"]
SCOPES += ["secrets:read", "secrets:write", "messages:read", "messages:write"]
SCOPES += ["triggers:read", "triggers:write", "chat", "metrics:read", "changes:read"]

OK, HIDDEN, DENIED, UNKNOWN = "ok", "hidden", "denied", "unknown"
CODES = {
    grpc.StatusCode.NOT_FOUND: HIDDEN,
    grpc.StatusCode.PERMISSION_DENIED: DENIED,
    grpc.StatusCode.UNAUTHENTICATED: UNKNOWN,
}
STATUSES = {200: OK, 404: HIDDEN, 403: DENIED, 401: UNKNOWN}

# For a Probe. It passes on what it is sent, so that the connection to agsh is the run's own.
RELAY = """
import _thread
def pipe(source, sink):
    try:
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        pass
def serve(server, port):
    while True:
        near, far = server.accept()[0], socket.socket()
        far.connect(("127.0.0.1", port))
        for ends in [(near, far), (far, near)]:
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _thread.start_new_thread(pipe, ends)
def relay(port):
    server = socket.create_server(("127.0.0.1", 0))
    _thread.start_new_thread(serve, (server, port))
    return server.getsockname()[1]
"""


@contextlib.contextmanager
def acting_as(name):
    """A Unix socket that is connected meanwhile is that user's."""
    user, groups = as_user(name), os.getgroups()
    os.setgroups(user["extra_groups"])
    os.setegid(user["group"])
    os.seteuid(user["user"])
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)


class Caller:
    """`role` is a key of PEOPLE, or else the verdict that this caller gets everywhere."""

    def __init__(self, role, address, http=None, token=None):
        self.role, self.http, self.token = role, http, token
        self.is_local = address.startswith("unix:")
        self.headers = bearer(token) if token else {}
        self.channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        if self.is_local:
            with acting_as(PEOPLE[role]):
                self.rpc("agsh.v1.Runs/List")

    def open(self, name, /, **fields):
        """Starts a call, and returns an iterator over its answers."""
        method = method_of(name)
        asked, answer = (GetMessageClass(kind) for kind in (method.input_type, method.output_type))
        call = self.channel.stream_stream(f"/{name}", asked.SerializeToString, answer.FromString)
        metadata = [(key.lower(), value) for key, value in self.headers.items()]
        return call(iter([asked(**fields)]), PATIENCE, metadata)

    def rpc(self, name, /, first_only=False, **fields):
        """Makes a call. A stream's answer is a list."""
        answers = list(itertools.islice(self.open(name, **fields), 1 if first_only else None))
        return answers if method_of(name).server_streaming else answers[0]

    def route(self, method, path, body=None):
        if method == "GET" and path.endswith("/stream"):
            with begin(self.http, method, path, self.headers) as stream:
                return SimpleNamespace(status=stream.status, body=None)
        return request(self.http, method, path, {"Origin": self.http, **self.headers}, body)


def method_of(name):
    # The two versions of reflection have the same messages.
    return Default().FindMethodByName(name.replace("/", ".").replace("reflection.v1.", "reflection.v1alpha."))


def relayed(probe, daemon):
    """The addresses at which a run passes connections on to the gRPC listener and to the board."""
    ports = [urlsplit(url).port for url in (f"//{daemon.grpc}", daemon.http)]
    grpc_port, http_port = probe.value(f"[relay(port) for port in {ports}]", after=RELAY)
    return f"127.0.0.1:{grpc_port}", f"http://127.0.0.1:{http_port}"
