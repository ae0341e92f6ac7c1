"""Real programs inside a run, through its proxy, against servers that these tests start on loopback."""

import base64
import contextlib
import gzip
import io
import json
import os
import shutil
import socket
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.agsh import PATIENCE, eventually, populate
from support.mcp_client import Mcp
from support.session import kill_broker
from support.web import SiteProxy, WebServer, leaks, rule, serving
from support.web_site import TOKEN, open_web, peak_memory, set_secret

ROLES = 'extends = ["engineer", "python", "node"]\n'


def named(url):
    return url.replace("127.0.0.1", "localhost")


@pytest.fixture(scope="module")
def web(install, new_directory, tree):
    with contextlib.ExitStack() as stack:
        web = open_web(stack, install(), new_directory())
        set_secret(web.agsh, "api", TOKEN, "--origin", web.url, "--origin", named(web.url))
        web.plain = stack.enter_context(serving(WebServer(None)))
        web.workspace = tree()
        web.manifest = (
            ROLES
            + 'env.set = { API_TOKEN = "${secret:api}" }\n'
            + f'net.connect = ["127.0.0.1:{web.other.port}"]\nnet.listen = ["127.0.0.1:0"]\n'
            + rule(f"{web.url}/api/**", ["GET", "PUT"], secret="api")
            + rule(f"{named(web.url)}/api/**", secret="api")
            + rule(f"{web.plain.url}/open/**")
        )
        web.mcp = stack.enter_context(Mcp(web.agsh.start("mcp", *web.agsh.flags(web.workspace, web.manifest))))
        web.shell = lambda script: web.mcp.result("exec_command", argv=["bash", "-c", script])
        yield web


@pytest.fixture
def sent(web):
    web.server.requests = web.plain.requests = []
    return web.server.requests


def output(web, script):
    done = web.shell(script)
    assert done["exit_code"] == 0, done["stderr"]
    return done["stdout"]


def wheel():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return data.getvalue()


PROGRAMS = {
    "curl": ("curl -sS {url}/a", "hello"),
    "Python": ("/usr/bin/python3 -c 'import urllib.request as u; print(u.urlopen(\"{url}/a\").read())'", "hello"),
    "pip": ("/usr/bin/python3 $(echo /usr/share/python-wheels/pip-*.whl)/pip download -i {url}/pip tiny", "Saved"),
    "npm": ("npm view --fetch-retries 0 --registry {url}/npm tiny version", "1.2.3"),
    "cargo": ("CARGO_HOME=$TMPDIR ./cargo search --index sparse+{url}/cargo/ tiny", "4.5.6"),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_is_authenticated_with_no_setting_of_its_own(web, sent, program):
    # Through any proxy, npm holds a certificate for an address against the name `localhost`.
    url = f"{named(web.url) if program == 'npm' else web.url}/api"
    versions = {"name": "tiny", "dist-tags": {"latest": "1.2.3"}, "versions": {"1.2.3": {"version": "1.2.3"}}}
    crates = {"crates": [{"name": "tiny", "max_version": "4.5.6"}], "meta": {"total": 1}}
    web.server.files = {
        "/api/pip/tiny/": (b'<a href="tiny-1.0-py3-none-any.whl">tiny</a>', {"Content-Type": "text/html"}),
        "/api/pip/tiny/tiny-1.0-py3-none-any.whl": (wheel(),),
        "/api/npm/tiny": (json.dumps(versions).encode(),),
        "/api/cargo/config.json": (json.dumps({"dl": url, "api": url}).encode(),),
        "/api/api/v1/crates": (json.dumps(crates).encode(),),
    }
    if program == "cargo":
        # The toolchain may lie where the run's user cannot go.
        shutil.copy(Path(os.environ["AGSH_TOOLCHAIN"]) / "bin/cargo", web.workspace)
    script, expected = PROGRAMS[program]
    assert expected in output(web, script.format(url=url))
    assert {request.headers["Authorization"] for request in sent} == {f"Bearer {TOKEN}"}


def test_the_environment_has_a_placeholder_and_the_runs_files_no_key(web):
    assert output(web, "echo $API_TOKEN $AGSH_SECRET_API") == "agsh-placeholder-api agsh-placeholder-api\n"
    assert leaks(TOKEN, output(web, "env")) == []
    assert output(web, "grep -- -BEGIN $SSL_CERT_FILE | sort -u") == "-----BEGIN CERTIFICATE-----\n"


def test_a_refusal_is_a_403_that_explains_itself(web, sent):
    done = web.shell(f"curl -s -w '%{{http_code}}' -X DELETE {web.url}/api/a")
    assert done["stdout"].startswith(f"agsh denied DELETE {web.url}/api/a: no rule grants this. There the run may")
    assert done["stdout"].endswith("\n403") and sent == []
    assert [denial["target"] for denial in done["denials"]] == [f"DELETE {web.url}/api/a"]


def test_a_host_that_no_rule_names_is_refused_at_connect_and_in_the_footer(web):
    done = web.agsh.run(web.workspace, web.manifest, "curl", "-sSv", "https://undeclared.test/")
    assert "403 Forbidden" in done.stderr and "Agsh-Error: agsh denied connect to undeclared.test:443" in done.stderr
    assert done.stderr.endswith('add to the manifest: net.connect = ["undeclared.test:443"]\n')


def test_the_host_header_cannot_name_another_site(web, sent):
    output(web, f"curl -sSf -H 'Host: other.test' -H 'Connection: Authorization' -H 'Upgrade: h2c' {web.url}/api/a")
    assert (sent[0].headers["Host"], sent[0].headers["Upgrade"]) == (f"127.0.0.1:{web.server.port}", None)
    assert sent[0].headers["Authorization"] == f"Bearer {TOKEN}"


def test_what_net_connect_grants_passes_unopened(web):
    assert output(web, f"curl -sS {web.other.url}/a") == "hello\n"
    assert "Authorization" not in web.other.requests[-1].headers


def test_plain_http_on_loopback_obeys_its_rule_and_the_runs_own_server_is_reached(web, sent):
    script = f"curl -s -o /dev/null -o /dev/null -w '%{{http_code}} ' {web.plain.url}/open/a {web.plain.url}/closed"
    assert output(web, script) == "200 403 " and [request.path for request in sent] == ["/open/a"]
    program = """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.handle_request).start()
print(urllib.request.urlopen(f"http://localhost:{server.server_port}/").status)
"""
    assert output(web, f"/usr/bin/python3 -c '{program}'") == "200\n"


@pytest.mark.parametrize("query", ["", "bytewise=1", "encoding=gzip&bytewise=1"])
def test_an_echoed_secret_is_scrubbed(web, query):
    text = output(web, f"curl -sS --include --compressed '{web.url}/api/echo?{query}'")
    assert f"start Bearer {'*' * len(TOKEN)} " in text and text.endswith(" end") and leaks(TOKEN, text) == []


def test_a_connection_is_used_again_and_an_upload_arrives_whole(web, sent):
    output(web, f"head -c 3000000 /dev/zero | curl -sSf -T - {web.url}/api/a --next -sSfI {web.url}/api/b")
    assert [(request.method, len(request.body)) for request in sent] == [("PUT", 3_000_000), ("HEAD", 0)]
    assert sent[0].peer == sent[1].peer


def test_a_body_that_the_server_may_not_read_is_the_last_thing_on_its_connection(web, sent):
    output(web, f"curl -sSf -X GET -d 'DELETE /x HTTP/1.1' {web.url}/api/a --next -sSf {web.url}/api/b")
    assert sent[0].headers["Connection"] == "close" and sent[0].peer != sent[1].peer


def test_an_archive_that_is_compressed_unasked_arrives_as_it_is(web):
    archive = gzip.compress(b"content")
    web.plain.files["/open/a.tar.gz"] = (archive, {"Content-Encoding": "gzip"})
    assert base64.b64decode(output(web, f"curl -sS {web.plain.url}/open/a.tar.gz | base64")) == archive


def test_a_large_download_takes_constant_memory(web):
    before = peak_memory(web.agsh)
    assert output(web, f"curl -sS '{web.url}/api/large?mib=300' | (sleep 1; wc -c)") == f"{300 << 20}\n"
    assert peak_memory(web.agsh) - before < 20


def test_an_event_arrives_before_its_stream_ends(web):
    flags = web.agsh.flags(web.workspace, web.manifest)
    with web.agsh.start("run", *flags, "--", "curl", "-sSN", f"{web.url}/api/events") as run:
        assert run.stdout.readline() == f"data: first Bearer {'*' * len(TOKEN)}\n"
        web.server.go_on.set()
        assert run.stdout.read() == "\ndata: second\n\n"
    assert [event["kind"] for event in web.agsh.events(web.agsh.last_run())[-2:]] == ["http_response", "run_ended"]


def test_another_process_cannot_use_the_runs_proxy(web, sent):
    proxy = urlsplit(output(web, "echo -n $HTTPS_PROXY"))

    def status(password):
        login = base64.b64encode(f"agsh:{password}".encode()).decode()
        with socket.create_connection((proxy.hostname, proxy.port), PATIENCE) as client:
            client.sendall(f"GET {web.url}/api/a HTTP/1.1\r\nProxy-Authorization: Basic {login}\r\n\r\n".encode())
            return client.recv(100).split()[1]

    assert status("guess") == b"407" and sent == []
    assert status(proxy.password) == b"200"


def test_a_run_keeps_its_proxy_and_ca_through_a_restart_and_leaves_neither(web):
    flags = web.agsh.flags(web.workspace, web.manifest)
    script = f"echo $AGSH_RUN_ID; read; curl -sS {web.url}/api/a"
    with web.agsh.start("run", *flags, "--", "bash", "-c", script) as run:
        run_id = run.stdout.readline().strip()
        files = lambda: [*web.agsh.state.glob(f"*/{run_id}*"), *web.agsh.runtime.glob(f"door/trust/{run_id}*")]  # noqa: E731
        assert sorted(path.suffix for path in files()) == [".jks", ".key", ".pem", ".wgetrc"]
        kill_broker(web.agsh)
        assert run.communicate("\n", PATIENCE)[0] == "hello\n"
    eventually(lambda: files() == [], "the run's CA is gone")


def test_the_sites_proxy_and_its_exceptions_and_timeout_are_obeyed(install, new_directory, tree):
    with contextlib.ExitStack() as stack:
        web = open_web(stack, install(), new_directory())
        site = stack.enter_context(serving(SiteProxy(web.server.port)))
        settings = f'ca_file = "{web.ca}"\nproxy = "http://me:p%40ss@127.0.0.1:{site.port}"\nidle_timeout = "8s"'
        # Otherwise the broker would ask this machine's own resolver.
        settings += "\ncheck_proxied_names = false"
        populate(web.agsh.config, {"host.toml": f"[egress]\n{settings}"})
        set_secret(web.agsh, "api", TOKEN, "--origin", "https://api.test")
        manifest = ROLES + rule("https://api.test", secret="api") + rule(web.other.url)
        script = f"curl -s https://api.test/a {web.other.url}/a; curl -s -w '%{{http_code}}' https://api.test/hung"
        done = web.agsh.run(tree(), manifest, "sh", "-c", script)
    assert done.stdout == "hello\nhello\nagsh: the server said nothing for 8 s\n504"
    assert [request.split("\r\n")[0] for request in site.requests] == ["CONNECT api.test:443 HTTP/1.1"] * 2
    assert f"Basic {base64.b64encode(b'me:p@ss').decode()}" in site.requests[0] and leaks(TOKEN, site.requests) == []
    assert web.server.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
