"""MCP over Streamable HTTP: who gets in, and the official conformance suite."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from support.agsh import PATIENCE, eventually, is_alive
from support.mcp_http import begin, call, node, node_module, serving_mcp
from support.session import FILES, MANIFEST, MIB, pid_in
from support.web import PNG, certify, serving

APP = "https://app.example.org"


@pytest.fixture(scope="module")
def door(agsh, tree):
    workspace = tree(FILES)
    with serving_mcp(agsh, workspace, MANIFEST, "--allow-origin", f"{APP}:443/") as door:
        door.workspace = workspace
        yield door


def test_only_this_runs_token_gets_in(agsh, tree, door):
    with serving_mcp(agsh, tree(), MANIFEST) as other:
        assert other.run_id in call(other).text
        for wrong in [None, "Bearer", f"Bearer {other.token}", f"Bearer {door.token[:-1]}", f"Basic {door.token}"]:
            refused = call(door, "make_dir", {"path": "in"}, Authorization=wrong)
            assert (refused.status, refused.headers["WWW-Authenticate"][:6]) == (401, "Bearer")
    assert not (door.workspace / "in").exists()
    assert door.run_id in call(door, Authorization=f"bearer {door.token}").text
    assert door.token not in json.dumps(agsh.events(door.run_id))


def test_only_listed_origins_and_loopback_names_get_in(door):
    for origin in ["https://other.example.org", f"{APP}:8443", "http://localhost:1", "null", ""]:
        assert call(door, Origin=origin).status == call(door, Origin=origin, Authorization=None).status == 403
    assert call(door, Host="rebound.example.org").status == 403
    admitted = call(door, Origin=APP, Host="localhost")
    assert (admitted.status, admitted.headers["Access-Control-Allow-Origin"]) == (200, APP)


def test_silent_strangers_do_not_keep_the_client_out(door):
    place = urlsplit(door.url)
    with contextlib.ExitStack() as stack:
        oldest, *_ = (stack.enter_context(socket.create_connection((place.hostname, place.port))) for _ in range(200))
        assert call(door).status == 200 and oldest.recv(1) == b""


def test_a_request_is_as_large_as_on_stdio(door):
    assert '"created":true' in call(door, "write_file", {"path": "big", "content": "\n" * 4 * MIB}).text
    refused = call(door, "write_file", {"path": "big", "content": "x" * 40 * MIB})
    assert (refused.status, json.loads(refused.text)["id"]) == (413, 1) and "16 MiB" in refused.text


def test_a_client_with_a_session_gets_each_error_under_its_id_and_goes_on(door):
    headers = {"Authorization": f"Bearer {door.token}", "Content-Type": "application/json"}
    headers["Accept"] = "application/json, text/event-stream"

    def post(method, params, number):
        body = f'{{"jsonrpc": "2.0", "method": "{method}", "params": {params}, "id": {number}}}'
        with contextlib.closing(http.client.HTTPConnection(urlsplit(door.url).netloc)) as connection:
            connection.request("POST", "/mcp", body, headers)
            response = connection.getresponse()
            assert response.status == 200
            return response.headers, response.read().decode()

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    headers["Mcp-Session-Id"] = post("initialize", json.dumps(hello), 1)[0]["Mcp-Session-Id"]
    for number, value in enumerate([json.dumps("x" * 16 * MIB), "[" * 999 + "]" * 999, r'"\ud800"'], 2):
        reply = json.loads(post("tools/call", f'{{"name": "report", "arguments": {{"text": {value}}}}}', number)[1])
        assert reply["id"] == number and "error" in reply
    assert door.run_id in post("tools/call", '{"name": "get_session"}', 9)[1]


def test_hanging_up_cancels_a_call_and_the_session_goes_on(door):
    call(door, "set_env", {"name": "KEPT", "value": "1"})
    with contextlib.closing(begin(door, "exec_command", {"argv": ["sh", "-c", "echo $$ > pid; exec sleep 999"]})):
        pid = pid_in(door.workspace / "pid")
    eventually(lambda: not is_alive(pid), "the command is gone")
    assert '"env":["KEPT"]' in call(door).text


def test_the_server_and_its_run_end_together(agsh, tree):
    with serving_mcp(agsh, tree(), MANIFEST) as killed, serving_mcp(agsh, tree(), MANIFEST) as stopped:
        assert agsh.cli("kill", killed.run_id).returncode == 0
        assert killed.process.wait(PATIENCE) == 0 and call(stopped).status == 200
    assert agsh.events(stopped.run_id, "run_ended")[0]["reason"] == "client_gone"


def test_beyond_loopback_it_takes_tls(agsh, tree, tmp_path):
    refused = agsh.cli("mcp", *agsh.flags(tree(), MANIFEST), "--http", "0.0.0.0:0")
    assert (refused.returncode, refused.stdout) == (125, "") and "--tls-cert" in refused.stderr
    ca, _ = certify(tmp_path, "127.0.0.1")
    with serving_mcp(
        agsh, tree(), MANIFEST, "--tls-cert", tmp_path / "leaf.pem", "--tls-key", tmp_path / "leaf.key"
    ) as door:
        assert door.url.startswith("https://")
        assert door.run_id in call(door, context=ssl.create_default_context(cafile=ca), Host="agsh.example.org").text


# The suite calls tools of its own naming. Real verbs stand in for them.
STAND_INS = {
    "test_simple_text": ("read_file", {"path": "a"}),
    "test_image_content": ("read_file", {"path": "image", "base64": True}),
    "test_audio_content": ("read_file", {"path": "sound", "base64": True}),
    "test_error_handling": ("read_file", {"path": ".env"}),
    "test_tool_with_progress": (
        "exec_command",
        {"argv": ["sh", "-c", "for n in 1 2 3 4 5 6; do echo $n; sleep 0.4; done"]},
    ),
}
BOTH_ERAS = ["tools-list", "server-sse-multiple-streams", "dns-rebinding-protection"] + [
    f"tools-call-{what}" for what in ["simple-text", "image", "audio", "error", "with-progress"]
]
SCENARIOS = {
    "2025-11-25": ["server-initialize", "ping", *BOTH_ERAS],
    "2026-07-28": ["server-stateless", "caching", "http-header-validation", *BOTH_ERAS],
}

# Checks within those that need prompts, resources, a tool that samples, or a tool that changes the list of tools.
INAPPLICABLE = {
    "sep-2549-prompts-list-caching-hints",
    "sep-2549-resources-list-caching-hints",
    "sep-2549-resources-templates-list-caching-hints",
    "sep-2575-server-rejects-undeclared-capability",
    "sep-2575-missing-capability-http-400",
    "sep-2575-server-sends-tools-list-changed-on-subscription",
}


class Relay(BaseHTTPRequestHandler):
    """Adds the token, which the suite cannot send, and puts the stand-ins in. Replies pass unchanged."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = json.loads(body)
            verb, arguments = STAND_INS[message["params"]["name"]]
            message["params"].update(name=verb, arguments=arguments)
            body = json.dumps(message).encode()
            headers.update({"mcp-name": verb} if "mcp-name" in headers else {})
        headers.update({"authorization": f"Bearer {self.server.door.token}", "content-length": str(len(body))})
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.server.door.url).netloc)) as door:
            door.request(self.command, self.path, body, headers)
            response = door.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError, http.client.HTTPException):
                while piece := response.read1():
                    self.wfile.write(piece)

    do_GET = do_POST = do_DELETE = relay


@pytest.mark.parametrize("version", SCENARIOS)
def test_the_conformance_suites_scenarios_for_a_tools_server_pass(agsh, tree, tmp_path, version):
    workspace = tree({**FILES, "image": PNG, "sound": b"RIFF\x24\0\0\0WAVEfmt " + bytes(28)})
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Relay)) as relay:
        origin = f"http://127.0.0.1:{relay.server_address[1]}"
        with serving_mcp(agsh, workspace, MANIFEST, "--allow-origin", origin) as relay.door:
            suite = [node(), node_module("@modelcontextprotocol/conformance/dist/index.js"), "server"]
            flags = ["--url", f"{origin}/mcp", "--requirements", version, "--output-dir", tmp_path]
            done = subprocess.run([*suite, *flags], env=agsh.env, capture_output=True, text=True, timeout=PATIENCE)
    for scenario in SCENARIOS[version]:
        [results] = list(tmp_path.glob(f"*{scenario}-2*/checks.json")) or pytest.fail(done.stdout + done.stderr)
        checks = [check for check in json.loads(results.read_text()) if check["id"] not in INAPPLICABLE]
        faults = {
            check["id"]: check.get("errorMessage") for check in checks if check["status"] in ["FAILURE", "WARNING"]
        }
        assert faults == {} and any(check["status"] == "SUCCESS" for check in checks), scenario
