"""Reaches the human door over TCP."""

import http.client
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from support.agsh import PATIENCE, eventually


class Daemon:
    """`agsh daemon` with TCP listeners. `http` and `grpc` are where they turned out to be."""

    def __init__(self, agsh, *flags, **options):
        self.agsh = agsh
        log = agsh.scratch / "daemon.log"
        with log.open("w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": stderr}
            self.process = agsh.start("daemon", "--on-demand", *flags, **streams, **options)
        eventually(lambda: "ready at" in log.read_text() or self.process.poll() is not None, "the services are ready")
        said = log.read_text()
        assert self.process.poll() is None, said
        urls = dict(re.findall(r"serving (.+) at (\S+)", said))
        self.http = urls.get("the board")
        self.grpc = urlsplit(urls.get("gRPC", "")).netloc

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.agsh.stop()
        self.process.wait(PATIENCE)


def issue(agsh, *args, **options):
    """A new token, with its `secret`."""
    [issued] = agsh.json_lines("identity", "token", "--json", *args, **options)
    return SimpleNamespace(secret=issued["secret"], **issued["token"])


def bearer(token):
    return {"Authorization": f"Bearer {token.secret}"}


def begin(url, method, path, headers=(), body=None, tls=None):
    """Makes a request, and returns the response with its body unread."""
    address = urlsplit(url).netloc
    if tls:
        connection = http.client.HTTPSConnection(address, timeout=PATIENCE, context=tls)
    else:
        connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request(method, path, data, {"Content-Type": "application/json", "Connection": "close", **dict(headers)})
    return connection.getresponse()


def request(*args, **options):
    with begin(*args, **options) as response:
        text = response.read().decode()
    is_json = response.headers.get_content_type() == "application/json"
    return SimpleNamespace(status=response.status, headers=response.headers, body=json.loads(text) if is_json else text)


def log_in(url, token, tls=None):
    """The headers that a browser would send from then on."""
    reply = request(url, "POST", "/api/v1/login", {"Origin": url}, {"token": token.secret}, tls)
    assert reply.status == 200, reply.body
    return {"Origin": url, "Cookie": reply.headers["Set-Cookie"].split(";")[0], "X-CSRF-Token": reply.body["csrf"]}


def server_events(response):
    """Each server-sent event of a response, as its name and its data."""
    fields = {}
    for line in response:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        fields[name] = value
        if line == b"\n" and "data" in fields:
            yield fields["event"], json.loads(fields.pop("data"))


def grpc_modules(directory):
    """The messages and stubs that protoc makes of the schema."""
    if "agsh.v1.agsh_pb2" not in sys.modules:
        from grpc_tools import protoc

        source = Path(os.environ["AGSH_REPO"]) / "agsh-user/proto"
        outputs = [f"--python_out={directory}", f"--grpc_python_out={directory}"]
        assert protoc.main(["protoc", f"-I{source}", *outputs, "agsh/v1/agsh.proto"]) == 0
        sys.path.insert(0, str(directory))
    return [importlib.import_module(f"agsh.v1.agsh_pb2{suffix}") for suffix in ("", "_grpc")]
