"""The human door over TCP: tokens, logins, what a browser must be defended from, and TLS."""

import contextlib
import os
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import grpc
import pytest

from support.agsh import PATIENCE, eventually
from support.children import ask
from support.fixtures import agsh_per_module  # noqa: F401
from support.human_door import Daemon, bearer, begin, issue, log_in, request, server_events
from support.probe import Probe
from support.session import Session, kill_broker

ENGINEER = 'extends = ["engineer"]\n'
ME = "/api/v1/me"
LOOPBACK = ["--http", "127.0.0.1:0", "--grpc", "localhost:0"]


@pytest.fixture(scope="module")
def daemon(agsh):
    with Daemon(agsh, *LOOPBACK) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def token(agsh, daemon):
    return issue(agsh)


def metadata(token):
    return [("authorization", f"Bearer {token.secret}")]


def test_every_answer_has_the_strict_policy(daemon):
    for path, status in [("/", 200), ("/assets/main.js", 200), ("/assets/none", 404), ("/none", 404), (ME, 401)]:
        reply = request(daemon.http, "GET", path)
        policy = dict(rule.split(" ", 1) for rule in reply.headers["Content-Security-Policy"].split("; "))
        assert (reply.status, reply.headers["X-Content-Type-Options"]) == (status, "nosniff")
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'", "'script'"}


def test_a_login_needs_its_cookie_its_csrf_token_and_its_own_origin(daemon, token):
    login, other = log_in(daemon.http, token), log_in(daemon.http, token)

    def status(method, path, **changes):
        headers = {**login, **{name.replace("_", "-"): value for name, value in changes.items()}}
        return request(daemon.http, method, path, {name: value for name, value in headers.items() if value}).status

    for method, path, let_in in [("GET", ME, 200), ("POST", "/api/v1/runs/000000000000/kill", 404)]:
        assert status(method, path) == let_in
        assert status(method, path, Cookie=None) == 401
        planted = f"{login['Cookie'].split('=')[0]}=x; {other['Cookie']}"
        assert status(method, path, Cookie=f"{planted}; {login['Cookie']}") == let_in
        assert [status(method, path, X_CSRF_Token=csrf) for csrf in (None, other["X-CSRF-Token"])] == [403, 403]
        for origin in ["http://127.0.0.1:1", "null", daemon.http.replace("http", "https"), daemon.http + "0"]:
            assert status(method, path, Origin=origin) == 403
        assert status(method, path, Origin=None) == (200 if method == "GET" else 403)


def test_another_site_can_neither_log_in_nor_borrow_the_address(daemon, token):
    def attempt(**headers):
        return request(daemon.http, "POST", "/api/v1/login", headers, {"token": token.secret})

    assert [attempt().status, attempt(Origin="http://site.example").status] == [403, 403]
    assert attempt(Host="site.example", Origin="http://site.example").status == 403
    tunnelled = attempt(Host="localhost:9", Origin="http://localhost:9")
    assert set(tunnelled.headers["Set-Cookie"].split("; ")[1:]) == {"Path=/", "HttpOnly", "SameSite=Strict"}


@pytest.mark.parametrize(("body", "status"), [(b"{", 400), ({"tokn": "x"}, 422), ({"token": "x" * 20_000}, 413)])
def test_a_bad_body_gets_an_error_in_json(daemon, body, status):
    reply = request(daemon.http, "POST", "/api/v1/login", {"Origin": daemon.http}, body)
    assert (reply.status, list(reply.body)) == (status, ["error"])


def test_a_login_outlasts_the_broker_and_ends_with_logging_out(agsh, daemon):
    token = issue(agsh)
    login = log_in(daemon.http, token)
    kill_broker(agsh)
    with begin(daemon.http, "GET", "/api/v1/stream", login) as stream:
        assert request(daemon.http, "POST", "/api/v1/logout", login).status == 200
        assert list(server_events(stream))[-1] == ("end", {"error": "you are not logged in"})
    assert [request(daemon.http, "GET", ME, headers).status for headers in (login, bearer(token))] == [401, 200]
    assert [e["kind"] for e in agsh.events() if e.get("token_id") == token.id] == ["logged_in", "logged_out"]
    stored = b"".join(path.read_bytes() for path in agsh.state.iterdir() if path.is_file())
    secrets = [token.secret, login["Cookie"].split("=")[1], login["X-CSRF-Token"]]
    assert not any(secret.encode() in stored for secret in secrets)


@pytest.mark.parametrize("ending", ["revoked", "expired"])
def test_the_end_of_a_token_ends_its_logins_and_open_streams(agsh, daemon, schema, ending):
    messages, stubs = schema
    with grpc.insecure_channel(daemon.grpc) as channel:
        # On a busy machine a brief token can expire before all is open, and then a longer one is tried.
        for seconds in [2, 10, 60] if ending == "expired" else [3600]:
            token = issue(agsh, "--for", f"{seconds}s")
            with contextlib.suppress(AssertionError, grpc.RpcError):
                login = log_in(daemon.http, token)
                tail = stubs.AuditStub(channel).Tail(messages.TailRequest(follow=True), PATIENCE, metadata(token))
                next(tail)
                if (stream := begin(daemon.http, "GET", "/api/v1/stream", bearer(token))).status == 200:
                    break
        with stream:
            if ending == "revoked":
                agsh.cli("identity", "revoke", token.id)
            name, data = list(server_events(stream))[-1]
        assert (name, ending in data["error"]) == ("end", True)
        with pytest.raises(grpc.RpcError) as end:
            list(tail)
        assert end.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert [request(daemon.http, "GET", ME, headers).status for headers in (login, *[bearer(token)] * 3)] == [401] * 4
    [refusal] = [event for event in agsh.events(kind="token_refused") if event["token_id"] == token.id]
    assert ending in refusal["reason"]


def test_the_stream_resumes_after_the_last_event_seen(agsh, daemon, token):
    last = agsh.settle()
    missed = issue(agsh)
    with begin(daemon.http, "GET", "/api/v1/stream", {**bearer(token), "Last-Event-ID": str(last)}) as stream:
        events = server_events(stream)
        assert next(events) == ("ready", {})
        assert next(events)[1]["token"]["id"] == missed.id
        later = issue(agsh)
        assert next(events)[1]["token"]["id"] == later.id


def test_strangers_hold_a_bounded_number_of_connections(install):
    with Daemon(install(), *LOOPBACK) as daemon, contextlib.ExitStack() as held:
        address = ("127.0.0.1", urlsplit(daemon.http).port)
        *_, last, extra = (held.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(65))
        assert extra.recv(1) == b""
        last.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert last.recv(12) == b"HTTP/1.1 200"


def test_a_run_is_kept_from_the_listeners_even_with_a_token_and_a_grant(install, tree, run_user):
    def get(port):
        head = f"GET {ME} HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer {token.secret}\r\n\r\n".encode()
        return f"s = socket.socket(); s.connect(('127.0.0.1', {port})); s.sendall({head!r}); got = s.recv(12).decode()"

    agsh, manifest = install(), ENGINEER + 'net.connect = ["127.0.0.1:*"]'
    token = issue(agsh)
    with Probe(agsh, tree(), manifest) as earlier, socket.create_server(("127.0.0.1", 0)) as server:
        agsh.stop()
        with Daemon(agsh, *LOOPBACK) as daemon, Probe(agsh, tree(), manifest) as later:
            port = urlsplit(daemon.http).port
            assert earlier.value("got", after=get(port)) == "HTTP/1.0 403"
            assert "run" in agsh.events(kind="token_refused")[0]["reason"]

            why = agsh.cli("why", *later.flags[:4], "connect", f"127.0.0.1:{port}")
            assert (why.returncode, "are for people" in why.stdout) == (1, True)
            assert later.attempt(f"socket.socket().connect({server.getsockname()})") == "ok"
            holds_ports = "the port is held" in " ".join(agsh.events(later.run_id)[0]["not_enforced"])
            if holds_ports:
                assert later.attempt(get(port)) == "EACCES"
            else:
                assert later.value("got", after=get(port)) == "HTTP/1.0 403"

            # Once no run of theirs can reach the port, the user's own connections are taken for theirs again.
            for run in [earlier] if holds_ports else [earlier, later]:
                assert agsh.cli("kill", run.run_id).returncode == 0
            with Probe.outside(run_user) as person:
                assert person.value("got", after=get(port)) == "HTTP/1.0 200"


@pytest.fixture(scope="module")
def certificates(new_directory):
    """Two pairs of a certificate and its key."""
    pairs = [(directory / "cert.pem", directory / "key.pem") for directory in (new_directory(), new_directory())]
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=agsh"
    for cert, key in pairs:
        command = [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
        subprocess.run(command, check=True, capture_output=True)
    return pairs


def test_both_listeners_speak_tls(install, certificates, schema):
    (cert, key), _ = certificates
    messages, stubs = schema
    with Daemon(install(), *LOOPBACK, "--tls-cert", cert, "--tls-key", key) as daemon:
        token, tls = issue(daemon.agsh), ssl.create_default_context(cafile=cert)
        reply = request(daemon.http, "POST", "/api/v1/login", {"Origin": daemon.http}, {"token": token.secret}, tls)
        assert daemon.http.startswith("https://") and reply.headers["Set-Cookie"].startswith("__Host-")
        assert request(daemon.http, "GET", ME, log_in(daemon.http, token, tls), tls=tls).body["uid"] == os.getuid()
        with grpc.secure_channel(daemon.grpc, grpc.ssl_channel_credentials(cert.read_bytes())) as channel:
            assert stubs.AuditStub(channel).Verify(messages.VerifyRequest(), PATIENCE, metadata(token)).intact
        with grpc.insecure_channel(daemon.grpc) as channel, pytest.raises(grpc.RpcError) as plain:
            stubs.AuditStub(channel).Verify(messages.VerifyRequest(), PATIENCE, metadata(token))
        assert plain.value.code() == grpc.StatusCode.UNAVAILABLE


def test_services_that_cannot_listen_as_asked_do_not_start(install, certificates, daemon):
    (cert, key), (_, other_key) = certificates
    agsh = install()
    for flags, cause in [
        (["--http", "0.0.0.0:0"], "needs TLS"),
        (["--grpc", "[::]:0"], "needs TLS"),
        (["--http", daemon.grpc], "Address already in use"),
        (["--http", "127.0.0.1"], "an address and a port"),
        ([*LOOPBACK, "--tls-cert", cert], "--tls-key"),
        ([*LOOPBACK, "--tls-cert", key, "--tls-key", key], "no certificate"),
        ([*LOOPBACK, "--tls-cert", cert, "--tls-key", cert], "no unencrypted private key"),
        ([*LOOPBACK, "--tls-cert", cert, "--tls-key", other_key], "cannot use --tls-cert with --tls-key"),
    ]:
        done = agsh.cli("daemon", "--on-demand", *flags)
        assert done.returncode != 0 and cause in done.stderr, done.stderr
    eventually(lambda: not agsh.services(), "nothing is left running")


def test_whoever_hears_of_a_decision_finds_it_in_the_list(agsh, daemon, token, tree):
    """The board reads the list once for each piece of news, so a stale answer would stay on the page."""
    with Session(agsh, tree()) as run, begin(daemon.http, "GET", "/api/v1/stream", bearer(token)) as stream:
        changes = (data["request"] for _, data in server_events(stream) if "request" in data)
        for number in range(8):
            asked = ask(run, {"net": {"http": [{"url": f"https://a.test/{number}"}]}})["id"]
            with agsh.start("approve", asked):
                next(change for change in changes if change["status"] == "approved")
                listed = request(daemon.http, "GET", "/api/v1/requests", bearer(token)).body
            assert [it["status"] for it in listed if it["id"] == asked] == ["approved"]
