"""The HTTP verbs, against servers that these tests start on loopback."""

import base64
import contextlib
import hashlib
import json
from urllib.parse import quote

import pytest

from support.agsh import eventually
from support.mcp_client import Mcp
from support.web import PNG, WebServer, certify, leaks, rule, serving
from support.web_site import TOKEN, open_web, owner, peak_memory, set_secret


@pytest.fixture(scope="module")
def web(install, new_directory, tree):
    with contextlib.ExitStack() as stack:
        web = open_web(stack, install(), new_directory())
        web.rules = (
            rule(f"{web.url}/api/**", ["GET", "POST", "PUT"], secret="api")
            + rule(f"{web.url}/open/*")
            + rule(f"{web.url}/list?kind=public")
            + rule(f"{web.url}/unset", secret="unset")
            + rule(f"{web.other.url}/open/*", ["*"])
            + rule(f"{web.other.url}/api/*", secret="api")
        )
        web.start = lambda manifest: Mcp(web.agsh.start("mcp", *web.agsh.flags(tree(), manifest)))
        web.mcp = stack.enter_context(web.start(web.rules))
        web.run_id = web.mcp.result("get_session")["run_id"]
        yield web


@pytest.fixture
def sent(web):
    """What either server is sent during the test."""
    web.server.requests = web.other.requests = []
    return web.server.requests


@pytest.mark.parametrize("scope", [{}, {"auth_scope": "api"}])
def test_the_secret_is_added_in_place_of_whatever_the_agent_sent(web, sent, scope):
    reply = web.mcp.result("http_get", url=f"{web.url}/api/a", headers={"authorization": "mine", "Host": "x"}, **scope)
    assert (reply["status"], reply["body"], reply["headers"]["content-length"]) == (200, "hello\n", "6")
    assert sent[0].headers.get_all("Authorization") == [f"Bearer {TOKEN}"]
    assert sent[0].headers.get_all("Host") == [f"127.0.0.1:{web.server.port}"]


def test_a_rule_without_a_secret_adds_none(web, sent):
    assert web.mcp.result("http_get", url=f"{web.url}/open/a")["status"] == 200
    assert "Authorization" not in sent[0].headers


@pytest.mark.parametrize(
    ("flags", "header", "value"),
    [
        (["--username", "me"], "Authorization", "Basic " + base64.b64encode(b"me:pass word").decode()),
        (["--header", "X-Api-Key"], "X-Api-Key", "pass word"),
        (["--scheme", "raw"], "Authorization", "pass word"),
        (["--header", "X-Token", "--scheme", "bearer"], "X-Token", "Bearer pass word"),
    ],
)
def test_a_secret_goes_in_its_own_header_and_a_live_run_gets_a_new_one(web, sent, flags, header, value):
    set_secret(web.agsh, "unset", "pass word\r\n", "--origin", web.url, *flags)
    web.mcp.result("http_get", url=f"{web.url}/unset")
    assert sent[0].headers[header] == value
    assert web.agsh.cli("secret", "remove", "unset", *owner(web.agsh)).returncode == 0
    assert "agsh secret set unset --origin" in web.mcp.refusal("http_get", url=f"{web.url}/unset")["message"]


def test_a_body_is_sent_as_text_or_as_json(web, sent):
    web.mcp.result("http_post", url=f"{web.url}/api/a", body={"title": "é"})
    web.mcp.result("http_request", method="put", url=f"{web.url}/api/a", body="plain")
    seen = [(request.method, request.headers["Content-Type"], request.body.decode()) for request in sent]
    assert seen == [("POST", "application/json", '{"title":"é"}'), ("PUT", "text/plain; charset=utf-8", "plain")]


@pytest.mark.parametrize(
    ("path", "as_sent"),
    [
        ("/api", "/api"),
        ("/open/../api/./a#part", "/api/a"),
        ("/%61pi/group%2Fproject?a=b c", "/%61pi/group%2Fproject?a=b%20c"),
        ("/list?page=2&kind=public", "/list?page=2&kind=public"),
    ],
)
def test_the_url_that_was_checked_is_the_one_that_is_sent(web, sent, path, as_sent):
    web.mcp.result("http_get", url=web.url.replace("https", "HTTPS") + path)
    assert [request.path for request in sent] == [as_sent]


@pytest.mark.parametrize(
    "path",
    [
        *["/apiary", "/api/../admin", "/api/%2e%2E/admin", "/api\\..\\admin", "//api/a", "/open/a/b", "/open/"],
        *["/api/..%2fadmin", "/api/%252e%252e/admin", "/api/..;/admin", "/api/..%5cadmin", "/api/a%00", "/open/a%2fb"],
        *["/list", "/list?kind=private", "/list?kind=public&kind=private", "/list?kind=public&a=b;kind=private"],
    ],
)
def test_no_spelling_leads_out_of_a_rule(web, sent, path):
    web.mcp.refusal("http_get", url=web.url + path)
    assert sent == []


def test_a_refusal_says_what_is_allowed_and_how_to_ask_for_more(web, sent):
    refusal = web.mcp.refusal("http_request", method="DELETE", url=f"{web.url}/api/a?key=hush")
    assert (refusal["operation"], refusal["target"]) == ("http", f"DELETE {web.url}/api/a?key=*")
    assert f"may only: GET,POST,PUT {web.url}/api/**" in refusal["message"]
    asked = {"url": f"{web.url}/api/a", "methods": ["DELETE"], "secret": "api"}
    assert refusal["request"]["args"]["manifest"] == {"net": {"http": [asked]}}
    assert sent == []
    with web.start(refusal["suggestion"]) as widened:
        assert widened.result("http_request", method="DELETE", url=f"{web.url}/api/a")["status"] == 200


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"url": "{other}/api/a"}, "is not bound to"),
        ({"url": "{url}/open/a", "auth_scope": "api"}, "does not name the secret"),
        ({"url": "http://127.0.0.1:{port}/api/a"}, "no rule grants this"),
        ({"url": "https://localhost:{port}/api/a"}, "no rule grants this"),
        ({"url": "https://me:hush@127.0.0.1:{port}/api/a"}, "cannot hold a user"),
        ({"url": "file:///etc/passwd"}, "must start with https://"),
        ({"url": "{url}/api/" + "a" * 9000}, "over the limit"),
        ({"url": "{url}/api/a", "headers": {"X-HTTP-Method_Override": "DELETE"}}, "another request"),
        ({"url": "{url}/api/a", "headers": {"A": "b\r\nHost: c"}}, "line break"),
        ({"url": "{url}/api/a?_method=DELETE"}, "another request"),
        ({"url": "{other}/open/a", "method": "TRACE"}, "never sends TRACE"),
    ],
)
def test_a_request_that_may_not_be_made_is_not_sent(web, sent, arguments, cause):
    url = arguments["url"].format(url=web.url, other=web.other.url, port=web.server.port)
    assert cause in web.mcp.refusal("http_request", **{"method": "GET", **arguments, "url": url})["message"]
    assert sent == []


def test_a_deny_beats_an_http_rule_and_autonomy_caps_secrets(web, sent):
    with web.start(f'net.deny = ["127.0.0.1:{web.other.port}"]\nautonomy = 1\n' + web.rules) as mcp:
        assert "net.deny" in mcp.refusal("http_get", url=f"{web.other.url}/open/a")["rule"]
        assert "autonomy" in mcp.refusal("http_get", url=f"{web.url}/api/a")["message"]
        assert sent == []
        assert mcp.result("http_get", url=f"{web.url}/open/a")["status"] == 200


def test_a_server_with_an_unknown_certificate_gets_no_secret(web, new_directory):
    with serving(WebServer(certify(new_directory(), "127.0.0.1")[1])) as stranger:
        set_secret(web.agsh, "stranger", "never sent", "--origin", stranger.url)
        with web.start(rule(stranger.url, secret="stranger")) as mcp:
            assert "certificate" in mcp.refusal("http_get", url=stranger.url)["message"]
        assert stranger.requests == []


def test_a_redirect_within_the_origin_keeps_the_secret(web, sent):
    reply = web.mcp.result("http_post", url=f"{web.url}/api/redirect?to=b&status=303", body="once")
    assert (reply["status"], reply["url"]) == (200, f"{web.url}/api/b")
    assert (sent[1].method, sent[1].body, sent[1].headers["Authorization"]) == ("GET", b"", f"Bearer {TOKEN}")


@pytest.mark.parametrize("path", ["/open/a", "/api/a"])
def test_a_secret_never_follows_a_redirect_to_another_origin(web, sent, path):
    to = quote(f"{web.other.url}{path}?token=ECHO")
    reply = web.mcp.result("http_get", url=f"{web.url}/api/redirect?to={to}", headers={"Cookie": "mine"})
    assert reply["status"] == 200 and sent[1].path.startswith(path)
    assert not {"Authorization", "Cookie"} & set(sent[1].headers)
    assert leaks(TOKEN, [sent[1].path, reply]) == [] and "7f3a9c51" not in sent[1].path


def test_each_redirect_is_checked_and_they_are_counted(web, sent):
    assert web.mcp.refusal("http_get", url=f"{web.url}/api/redirect?to=/admin")["target"] == f"GET {web.url}/admin"
    assert len(sent) == 1
    assert "10 redirects" in web.mcp.refusal("http_get", url=f"{web.url}/api/redirect")["message"]
    unfollowed = web.mcp.result("http_request", method="GET", url=f"{web.url}/api/redirect", follow_redirects=False)
    assert unfollowed["status"] == 302


@pytest.mark.parametrize("query", ["", "bytewise=1", "encoding=gzip", "encoding=gzip&bytewise=1", "encoding=deflate"])
def test_an_echoed_secret_is_scrubbed(web, query):
    reply = web.mcp.call("http_get", url=f"{web.url}/api/echo?{query}")
    body = reply["structuredContent"]["body"]
    assert body.startswith(f"start Bearer {'*' * len(TOKEN)} ") and body.endswith(" end")
    assert leaks(TOKEN, reply) == []


def test_a_reply_that_cannot_be_scrubbed_is_withheld(web, sent):
    refusal = web.mcp.refusal("http_get", url=f"{web.url}/api/echo?encoding=br", headers={"Range": "bytes=0-3"})
    assert "encoding" in refusal["message"] and leaks(TOKEN, refusal) == []
    assert "Range" not in sent[0].headers


def test_a_binary_body_is_described(web):
    reply = web.mcp.result("http_get", url=f"{web.url}/open/image")
    described = (reply["body"], reply["type"], reply["size"], reply["sha256"])
    assert described == ("", "image/png", len(PNG), hashlib.sha256(PNG).hexdigest())


def test_a_long_body_is_paged(web):
    reply = web.mcp.result("http_get", url=f"{web.url}/open/large?mib=1")
    assert reply["size"] == 1 << 20 and len(reply["body"]) < 1 << 17 and "truncated" not in reply
    page = web.mcp.result("get_result", handle=reply["handle"], field="body", offset=(1 << 20) - 4)
    assert "cde\\n" in json.dumps(page)


@pytest.mark.parametrize("path", ["/api/endless", "/api/bomb"])
def test_an_endless_server_costs_bounded_memory(web, path):
    reply = web.mcp.result("http_get", url=web.url + path)
    assert (reply["size"], reply["truncated"]) == (8 << 20, True)
    assert peak_memory(web.agsh) < 200


@pytest.mark.parametrize("path", ["/api/hung", "/api/slow"])
def test_a_silent_server_costs_one_call_while_others_go_on(web, sent, path):
    with web.start(web.rules) as stuck:
        stuck.begin("tools/call", {"name": "http_get", "arguments": {"url": web.url + path, "timeout_seconds": 8}})
        eventually(lambda: sent, "the server has the request")
        assert web.mcp.result("http_get", url=f"{web.url}/api/a")["status"] == 200
        result = stuck.receive()["result"]
        assert result["isError"] and "8 s" in result["content"][0]["text"]
        eventually(lambda: path in web.server.hung_up, "the connection is closed")
        assert stuck.result("http_get", url=f"{web.url}/api/a")["status"] == 200


def test_get_secret_gives_a_placeholder_for_the_runs_own_secrets_only(web):
    binding = web.mcp.result("get_secret", name="api")
    assert (binding["placeholder"], binding["origins"]) == ("agsh-placeholder-api", [web.url])
    assert leaks(TOKEN, binding) == []
    set_secret(web.agsh, "private", "not for this run", "--origin", "https://private.test")
    told = [web.mcp.refusal("get_secret", name=name)["message"].replace(name, "") for name in ("private", "absent")]
    assert told[0] == told[1]


def test_each_request_is_an_event_without_secret_body_or_query_values(web):
    start = web.agsh.events()[-1]["seq"] + 1
    web.mcp.result("http_post", url=f"{web.url}/api/echo?key=hush1&hush2", body="hush3", headers={"X-Key": "hush4"})
    web.mcp.refusal("http_get", url=f"{web.url}/admin?key=hush5")
    events = web.agsh.events(web.run_id, start=start)
    allowed, response, denied = (event for event in events if event["kind"].startswith("http_"))
    assert (allowed["method"], allowed["url"], allowed["secret"]) == ("POST", f"{web.url}/api/echo?key=*&*", "api")
    assert (response["request_id"], response["status"], response["bytes_sent"]) == (allowed["request_id"], 200, 5)
    assert response["scrubbed"] == 8 and response["address"] == f"127.0.0.1:{web.server.port}"
    assert denied["denial"]["rule"] == "no rule grants this"
    assert "hush" not in json.dumps(events) and leaks(TOKEN, web.agsh.events()) == []
