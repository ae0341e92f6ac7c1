"""The limits that take many steps or a wait to reach, each with an installation of its own."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

import pytest

from support.agsh import PATIENCE
from support.human_door import Daemon, issue, log_in, request
from support.limits import KIB, MIB, Door, both_sides, capped, complaint, fill, refusal
from support.mcp_client import Mcp

pytestmark = pytest.mark.long

ENGINEER = "extends = ['engineer']\n"


@pytest.fixture
def agsh(installation):
    return capped(installation)


def test_the_identities_of_a_user(agsh):
    with Door(agsh).method("Identities", "Add", "AddIdentityRequest") as add:
        fill(256, lambda number: add(name=f"a{number}", kind="agent"), "RESOURCE_EXHAUSTED: a user may have 256")


def test_the_tokens_of_a_user(agsh):
    with Door(agsh).method("Identities", "IssueToken", "IssueTokenRequest") as add:
        fill(256, lambda _: add(), "RESOURCE_EXHAUSTED: a user may have 256 tokens")
        assert (
            agsh.cli("identity", "revoke", agsh.json_lines("identity", "tokens", "--json")[0][0]["id"]).returncode == 0
        )
        assert add() is None


@pytest.mark.parametrize(("count", "size", "said"), [(256, 4, "256 secrets"), (4, 8 * KIB, "32768 bytes together")])
def test_the_secrets_of_a_user(agsh, run_user, count, size, said):
    with Door(agsh).method("Secrets", "Set", "SetSecretRequest") as add:
        secret = {"origins": ["https://a.test"]}
        fill(count, lambda n: add(secret={"name": f"s{n}", **secret}, value=b"x" * size, user=run_user), said)


def test_the_triggers_of_a_user(agsh, tree):
    flags = [*agsh.flags(tree(), ENGINEER), "--webhook", "--", "true"]
    fill(64, lambda number: complaint(agsh.cli("trigger", "add", f"t{number}", *flags)), "64 triggers")


def test_unread_messages_from_one_user(agsh, tree, account):
    def send(number):
        # A new broker starts the count of the minute again.
        if number % 100 == 99:
            agsh.stop()
            agsh.runs()
        return refusal(mcp.call("send_message", to=me, run_id=run_id, text="x"))

    me = account.pw_name
    manifest = ENGINEER + f"messages = {{ send = ['{me}'], receive = ['{me}'] }}"
    with Mcp(agsh.start("mcp", *agsh.flags(tree(), manifest))) as mcp:
        run_id = mcp.result("get_session")["run_id"]
        fill(256, send, "256 unread messages")
        page = mcp.result("read_messages")
        assert (len(page["messages"]), page["unread"], send(0)) == (32, 224, None)


def test_a_33rd_login_ends_the_oldest(agsh):
    with Daemon(agsh, "--http", "127.0.0.1:0") as daemon:
        token = issue(agsh)
        logins = [log_in(daemon.http, token) for _ in range(30)]
    with Daemon(agsh, "--http", urlsplit(daemon.http).netloc) as daemon:
        statuses = []
        for _ in range(3):
            log_in(daemon.http, token)
            statuses.append([request(daemon.http, "GET", "/api/v1/me", login).status for login in logins[:2]])
    assert statuses == [[200, 200], [200, 200], [401, 200]]


def test_a_connection_that_shows_no_token_is_closed_and_one_that_did_stays(agsh):
    with Daemon(agsh, "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0") as daemon, contextlib.ExitStack() as held:
        token = issue(agsh)
        board, grpc = (("127.0.0.1", int(address.rsplit(":", 1)[1])) for address in (daemon.http, daemon.grpc))
        known, *strangers = (held.enter_context(socket.create_connection(it, PATIENCE)) for it in (board, board, grpc))
        known.sendall(
            f"GET /api/v1/stream HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token.secret}\r\n\r\n".encode()
        )
        strangers[0].sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\nGET /")
        for stranger in strangers:
            stranger.makefile("rb").read()
        issue(agsh)
        assert any(b"token_issued" in line for line in known.makefile("rb"))


def test_the_body_of_an_http_verb(agsh, tree):
    manifest = ENGINEER + "net.http = [{ url = 'https://a.test/', methods = ['GET'] }]"
    with Mcp(agsh.start("mcp", *agsh.flags(tree(), manifest))) as mcp:
        taken, refused = (
            refusal(mcp.call("http_post", url="https://a.test/", body="x" * size)) for size in (8 * MIB, 8 * MIB + 1)
        )
    assert "no rule grants this" in taken and "8388608 bytes" in refused


def test_paths_that_are_mounted_back(agsh, tree):
    root = tree({str(number): "" for number in range(257)})

    def check(count):
        manifest = f"fs.private = ['/tmp']\nfs.read = {[str(root / str(number)) for number in range(count)]}"
        return agsh.cli("check", "--json", agsh.flags("/", manifest)[1], cwd="/usr")

    # Parts of this installation are under /tmp too.
    own = len(json.loads(check(0).stdout)["sealed"]["kept"])
    both_sides(256, lambda count: complaint(check(count - own)), "256 paths")


def test_a_sealed_manifest_that_variables_have_made_large(agsh, tree):
    deep = "/".join(["d" * 250] * 12)
    workspace = tree({f"{deep}/": ""}) / deep

    def attempt(count):
        return complaint(agsh.run(workspace, ENGINEER + f"fs.read = {[str(n) for n in range(count)]}", "true"))

    assert attempt(100) is None
    assert "2097152" in attempt(700)
