"""HTTP/2, gRPC and WebSockets through a run's proxy, with real clients and servers at both ends."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from support.agsh import PATIENCE, eventually
from support.proxied import proxied_run
from support.web import leaks, rule
from support.web_site import TOKEN, open_web, set_secret

MASKED = f"Bearer {'*' * len(TOKEN)}"


class Calls(grpc.GenericRpcHandler):
    """Messages are plain bytes."""

    def __init__(self):
        self.seen = []

    def service(self, details):
        self.seen.append((details.method, dict(details.invocation_metadata).get("authorization")))
        name = details.method.rsplit("/")[-1]
        if name == "Chat":
            return grpc.stream_stream_rpc_method_handler(lambda requests, _: (b"re: " + it for it in requests))
        return grpc.unary_unary_rpc_method_handler(getattr(self, name.lower()))

    def echo(self, request, context):
        given = dict(context.invocation_metadata()).get("authorization", "")
        context.set_trailing_metadata([("seen", given)])
        return request + given.encode()

    def peer(self, _, context):
        return context.peer().encode()

    def fail(self, _, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

    def compress(self, request, context):
        context.set_compression(grpc.Compression.Gzip)
        return self.echo(request, context)


def echo_messages(socket):
    given = socket.request.headers.get("Authorization", "")
    for message in socket:
        # The secret is split between two frames of one message.
        socket.send(["a" * 70_000 + given[:15], given[15:]] if message == "who" else message)


@pytest.fixture(scope="module")
def web(install, new_directory):
    with contextlib.ExitStack() as stack:
        directory = new_directory()
        web = open_web(stack, install(), directory)
        web.calls = Calls()
        server = grpc.server(ThreadPoolExecutor(8), [web.calls])
        identity = [tuple((directory / f"leaf.{part}").read_bytes() for part in ("key", "pem"))]
        web.grpc = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', grpc.ssl_server_credentials(identity))}"
        web.plain_grpc = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        stack.callback(server.stop, 0)
        sockets = stack.enter_context(serve(echo_messages, "127.0.0.1", 0, ssl=web.context, max_size=None))
        threading.Thread(target=sockets.serve_forever, daemon=True).start()
        web.sockets = f"127.0.0.1:{sockets.socket.getsockname()[1]}"
        origins = [web.url, f"https://{web.grpc}", f"https://{web.sockets}"]
        set_secret(web.agsh, "api", TOKEN, *(f"--origin={origin}" for origin in origins))
        yield web


@pytest.fixture(scope="module")
def run(web, tree):
    rules = [
        rule(f"{web.url}/api/**", ["GET", "POST"], secret="api"),
        rule(f"https://{web.grpc}/test.Open/*", ["POST"], secret="api"),
        rule(f"http://{web.plain_grpc}/test.Open/*", ["POST"]),
        f'[[net.http]]\nurl = "wss://{web.sockets}/live"\nsecret = "api"\n',
        rule(f"https://{web.sockets}/read", secret="api"),
    ]
    with proxied_run(web.agsh, tree(), "".join(rules)) as run:
        yield run


@pytest.fixture
def channel(web, run):
    web.calls.seen.clear()
    trust = grpc.ssl_channel_credentials(Path(run.ca).read_bytes())
    with grpc.secure_channel(web.grpc, trust, [("grpc.http_proxy", run.proxy)]) as channel:
        yield channel


def failure(channel, method):
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(method)(b"", timeout=PATIENCE)
    return raised.value.code(), raised.value.details()


@pytest.mark.parametrize(("flag", "version"), [("--http2", "2"), ("--http1.1", "1.1")])
def test_a_client_of_either_version_reaches_a_server_that_has_only_http_1(web, run, flag, version):
    web.server.requests.clear()
    urls = f"{web.url}/api/[1-30] {web.url}/closed"
    shown = "-o /dev/null -o /dev/null -w '%{http_version} %{http_code}\\n'"
    script = f"curl -sS {flag} -Z -H 'Cookie: a=1' -d body {shown} {urls}"
    assert sorted(run.mcp.shell(script)["stdout"].splitlines()) == [f"{version} 200"] * 30 + [f"{version} 403"]
    sent = {(it.headers["Authorization"], it.headers["Cookie"], it.body) for it in web.server.requests}
    assert (len(web.server.requests), sent) == (30, {(f"Bearer {TOKEN}", "a=1", b"body")})


def test_a_grpc_call_gets_the_secret_and_its_reply_and_trailers_are_scrubbed(web, channel):
    reply, call = channel.unary_unary("/test.Open/Echo").with_call(b"x" * 3_000_000, timeout=PATIENCE)
    assert reply == b"x" * 3_000_000 + MASKED.encode() and dict(call.trailing_metadata()) == {"seen": MASKED}
    assert web.calls.seen == [("/test.Open/Echo", f"Bearer {TOKEN}")]
    assert failure(channel, "/test.Open/Fail") == (grpc.StatusCode.NOT_FOUND, "no such thing")


def test_a_grpc_method_that_no_rule_names_fails_with_the_reason(web, channel):
    code, details = failure(channel, "/test.Closed/Echo")
    assert code == grpc.StatusCode.PERMISSION_DENIED and web.calls.seen == []
    assert details.startswith(f"agsh denied POST https://{web.grpc}/test.Closed/Echo: no rule grants this")


def test_each_message_of_a_grpc_stream_arrives_before_the_next_is_sent(channel):
    answered = threading.Semaphore(0)

    def requests():
        for word in (b"one", b"two", b"three"):
            yield word
            assert answered.acquire(timeout=PATIENCE)

    replies = []
    for reply in channel.stream_stream("/test.Open/Chat")(requests(), timeout=PATIENCE):
        replies.append(reply)
        answered.release()
    assert replies == [b"re: one", b"re: two", b"re: three"]


def test_concurrent_calls_share_one_connection_to_the_server(channel):
    calls = [channel.unary_unary("/test.Open/Peer").future(b"", timeout=PATIENCE) for _ in range(40)]
    assert len({call.result() for call in calls}) == 1


def test_no_secret_hides_in_a_compressed_grpc_message(channel):
    try:
        reply = channel.unary_unary("/test.Open/Compress")(b"x" * 9999, timeout=PATIENCE)
    except grpc.RpcError as error:
        reply = error.details().encode()
    assert leaks(TOKEN, reply) == []


def test_grpc_without_tls_on_loopback_obeys_its_rule(web, run):
    with grpc.insecure_channel(web.plain_grpc, [("grpc.http_proxy", run.proxy)]) as channel:
        assert channel.unary_unary("/test.Open/Echo")(b"plain", timeout=PATIENCE) == b"plain"
        assert failure(channel, "/test.Closed/Echo")[0] == grpc.StatusCode.PERMISSION_DENIED


def open_socket(web, run, path):
    return connect(f"wss://{web.sockets}{path}", ssl=run.context, proxy=run.proxy, max_size=None, open_timeout=PATIENCE)


def test_a_websocket_gets_the_secret_carries_messages_and_is_scrubbed_across_frames(web, run):
    with open_socket(web, run, "/live") as socket:
        assert socket.protocol.extensions == []
        for message in ("text é", b"\0binary", "", "y" * 1_000_000):
            socket.send(message)
            assert socket.recv(PATIENCE) == message
        assert socket.ping().wait(PATIENCE)
        socket.send("who")
        assert socket.recv(PATIENCE) == "a" * 70_000 + MASKED
    with pytest.raises(ConnectionClosed):
        socket.recv(PATIENCE)
    (ended,) = eventually(lambda: [it for it in run.events("http_response") if it["status"] == 101], "it is logged")
    assert (ended["method"], ended["scrubbed"], ended["error"]) == ("WEBSOCKET", 1, "")
    assert min(ended["bytes_sent"], ended["bytes_received"]) > 1_000_000


def test_a_rule_for_reading_opens_no_websocket(web, run):
    with pytest.raises(InvalidStatus) as refused, open_socket(web, run, "/read"):
        pass
    assert refused.value.response.status_code == 403
    assert b'methods = ["WEBSOCKET"]' in refused.value.response.body
    assert "is no HTTP method" in run.mcp.error("http_request", method="WEBSOCKET", url=f"https://{web.sockets}/live")
