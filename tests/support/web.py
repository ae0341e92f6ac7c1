"""Servers on loopback for the tests of egress: HTTPS with its own CA, DNS, and a site's proxy."""

import base64
import contextlib
import gzip
import json
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import urllib.parse
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

from support.agsh import PATIENCE

PNG = b"\x89PNG\r\n\x1a\n" + bytes(100)


def certify(directory, *names):
    """Makes a CA and a server's certificate. Returns the CA's file and the server's TLS context."""
    ca, leaf = Path(directory) / "ca", Path(directory) / "leaf"
    alternatives = ",".join(f"IP:{name}" if name[0].isdigit() else f"DNS:{name}" for name in names)
    extensions = ["-addext", f"subjectAltName={alternatives}", "-addext", "basicConstraints=CA:FALSE"]
    for path, more in [(ca, []), (leaf, ["-CA", f"{ca}.pem", "-CAkey", f"{ca}.key", *extensions])]:
        new = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
        files = ["-subj", f"/CN={path.name}", "-keyout", f"{path}.key", "-out", f"{path}.pem"]
        subprocess.run(["/usr/bin/openssl", *new, *files, *more], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{leaf}.pem", f"{leaf}.key")
    return Path(f"{ca}.pem"), context


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    # Clients that hang up are what many tests are about.
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Site(BaseHTTPRequestHandler):
    """The last segment of a path chooses the answer, unless the server has a file or a repository for it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        path, _, self.raw_query = self.path.partition("?")
        self.query = dict(urllib.parse.parse_qsl(self.raw_query))
        self.body = self.read_body()
        request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=self.body)
        request.peer = self.client_address
        self.server.requests.append(request)
        self.echo = (self.headers["Authorization"] or self.headers["X-Api-Key"] or "nothing").encode()
        if path in self.server.files:
            self.reply(*self.server.files[path])
        elif ".git/" in path:
            self.git(path)
        else:
            getattr(self, "on_" + path.rsplit("/")[-1], self.on_plain)()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, body, headers=None, status=200, phrase=None):
        """`body` is bytes, or pieces to send as chunks."""
        self.send_response(status, phrase)
        whole = isinstance(body, bytes)
        framing = {"Content-Length": len(body)} if whole else {"Transfer-Encoding": "chunked"}
        for name, value in {**framing, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        for piece in [] if whole else body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(body if whole else b"0\r\n\r\n")

    def on_plain(self):
        self.reply(b"hello\n")

    def on_redirect(self):
        target = self.query.get("to", self.path).replace("ECHO", urllib.parse.quote(self.echo))
        self.reply(b"", {"Location": target}, int(self.query.get("status", 302)))

    def on_echo(self):
        """Quotes the credential everywhere, and in every way, that a server might."""
        token = self.echo.split()[-1]
        spellings = [self.echo, json.dumps(token.decode()).encode(), urllib.parse.quote_plus(token).encode()]
        spellings += [base64.b64encode(before + token) for before in (b"", b"a", b"ab")] + [token.hex().encode()]
        body, headers = b"start " + b" ".join(spellings) + b" end", {"X-Seen": self.echo.decode()}
        encoding = self.query.get("encoding")
        if encoding:
            headers["Content-Encoding"] = encoding
            body = {"gzip": gzip.compress, "deflate": zlib.compress}.get(encoding, bytes)(body)
        pieces = [body[at : at + 1] for at in range(len(body))] if "bytewise" in self.query else body
        self.reply(pieces, headers, phrase=self.echo.decode())

    def on_image(self):
        self.reply(PNG)

    def on_large(self):
        self.reply(b"0123456789abcde\n" * 65536 for _ in range(int(self.query["mib"])))

    def on_bomb(self):
        member = gzip.compress(b"a" * (16 << 20))
        self.reply([member * 64], {"Content-Encoding": "gzip"})

    def on_events(self):
        def events():
            yield b"data: first " + self.echo + b"\n\n"
            self.server.go_on.wait(PATIENCE)
            yield b"data: second\n\n"

        self.reply(events(), {"Content-Type": "text/event-stream"})

    def until_hung_up(self, write):
        with contextlib.suppress(OSError):
            write()
        self.server.hung_up.append(self.path)
        self.close_connection = True

    def on_hung(self):
        self.until_hung_up(self.rfile.read)

    def on_slow(self):
        self.until_hung_up(lambda: self.reply(iter(lambda: threading.Event().wait(0.1) or b".", None)))

    def on_endless(self):
        self.until_hung_up(lambda: self.reply(iter(lambda: b"more\n" * 20_000, None)))

    def git(self, path):
        if self.headers["Authorization"] != self.server.git_login:
            self.reply(b"who are you?\n", {"WWW-Authenticate": 'Basic realm="git"'}, 401)
            return
        variables = {
            "GIT_PROJECT_ROOT": str(self.server.git_root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": self.raw_query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
        }
        done = subprocess.run(["/usr/bin/git", "http-backend"], input=self.body, env=variables, capture_output=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        self.reply(body, headers, int(headers.pop("Status", "200")[:3]))


class WebServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, context, address=("127.0.0.1", 0)):
        super().__init__(address, Site)
        self.context, self.port = context, self.server_address[1]
        self.url = f"{'https' if context else 'http'}://127.0.0.1:{self.port}"
        self.requests, self.hung_up, self.files, self.go_on = [], [], {}, threading.Event()

    def server_bind(self):
        # The base class would look its own name up.
        socketserver.TCPServer.server_bind(self)

    def finish_request(self, request, address):
        with self.context.wrap_socket(request, server_side=True) if self.context else request as connection:
            super().finish_request(connection, address)


class SiteProxy(socketserver.ThreadingTCPServer):
    """Notes each CONNECT, and leads all of them to one port."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.target, self.requests = self.server_address[1], port, []

    def finish_request(self, client, _):
        self.requests.append(client.recv(4096).decode())
        with socket.create_connection(("127.0.0.1", self.target)) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self.copy, args=[server, client], daemon=True).start()
            self.copy(client, server)

    @staticmethod
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)


class NameServer(socketserver.UDPServer):
    """`zone` gives each name a list of addresses, or the name that it is an alias of."""

    def __init__(self, address, zone):
        super().__init__((address, 53), None)
        self.zone, self.asked = zone, []

    def finish_request(self, request, peer):
        packet, sock = request
        labels, at = [], 12
        while packet[at]:
            labels.append(packet[at + 1 : at + 1 + packet[at]].decode())
            at += 1 + packet[at]
        name, wanted = ".".join(labels), struct.unpack_from("!H", packet, at + 1)[0]
        self.asked.append(name)
        records = []
        while isinstance(found := self.zone.get(name), str):
            records.append((name, 5, spell(found)))
            name = found
        for address in found or []:
            kind, family = (28, socket.AF_INET6) if ":" in address else (1, socket.AF_INET)
            records += [(name, kind, socket.inet_pton(family, address))] if kind == wanted else []
        head = packet[:2] + struct.pack("!5H", 0x8180 if found else 0x8183, 1, len(records), 0, 0)
        answers = [spell(owner) + struct.pack("!HHIH", kind, 1, 60, len(data)) + data for owner, kind, data in records]
        sock.sendto(head + packet[12 : at + 5] + b"".join(answers), peer)


def spell(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


def rule(url, methods=("GET",), **more):
    """One [[net.http]] of a manifest."""
    keys = {"url": url, "methods": list(methods), **more}
    return "[[net.http]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def spellings(secret):
    """What must not be found where a secret must not be."""
    data = secret.encode()
    encoded = [base64.b64encode(before + data)[4:-4] for before in (b"", b"a", b"ab")]
    return [data, data.hex().encode(), urllib.parse.quote_plus(secret).encode(), *encoded]


def leaks(secret, data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return [spelling for spelling in spellings(secret) if spelling in data]
